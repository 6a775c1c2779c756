"""The experts of `transformers` models, in both of the forms that compile."""

import pytest
import torch

from tests.expert_graphs import FORCED, assert_routed

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
SIZES |= {"num_key_value_heads": 2, "num_hidden_layers": 1, "num_experts_per_tok": 2}
DEEPSEEK = {"n_routed_experts": 8, "moe_intermediate_size": 32, "first_k_dense_replace": 0}
QWEN = {"num_experts": 8, "moe_intermediate_size": 32}
FAMILIES = {
    "deepseek_v2": DEEPSEEK,
    "gpt_oss": {"num_local_experts": 8},
    "deepseek_v3": {**DEEPSEEK, "n_group": 2, "topk_group": 1},
    "mixtral": {},
    "qwen2_moe": {**QWEN, "shared_expert_intermediate_size": 32},
    "qwen3_moe": QWEN,
    "granitemoe": {},
}
QUICK = ("deepseek_v2", "gpt_oss")


def block_of(family, form, dtype, device):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModel.from_config(config, experts_implementation=form, dtype=dtype)
    (block,) = (m for m in model.to(device).eval().modules() if hasattr(m, "experts"))
    for weight in block.parameters():
        weight.normal_(std=0.3)
    return lambda x: out[0] if isinstance(out := block(x), tuple) else out


@pytest.mark.parametrize("form", ["batched_mm", "grouped_mm"])
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in QUICK else pytest.mark.sweep) for f in FAMILIES]
)
def test_a_layer_is_two_calls(family, form, device):
    block = block_of(family, form, torch.bfloat16, device)
    fused = ["shared halves", "routing_weights"]
    if family == "gpt_oss":
        fused = ["shared bias interleaved", "bias routing_weights"]
    x = torch.randn(2, 3, 64, device=device).bfloat16()
    compiled = assert_routed(block, x, fused=fused, left=None, **FORCED)
    assert not {"bmm", "_grouped_mm", "sort", "histc", "index", "clamp_max"} & {*compiled.ops}


def test_the_fallback_that_fp16_compiles_to(device):
    block = block_of("mixtral", "grouped_mm", torch.float16, device)
    x = torch.randn(2, 3, 64, device=device).half()
    assert_routed(block, x, fused=["shared halves", "routing_weights"], left=None, **FORCED)
