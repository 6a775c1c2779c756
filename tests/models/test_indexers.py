"""The indexers of the sparse families are fused, and their top-k only makes a mask."""

from unittest import mock

import pytest
import transformers

from mla_fx import graph_pass
from mla_fx.rewrites.indexer import INDEXER, TOP_K
from tests.graphs import compile_and_run, error_against_eager
from tests.models.families import left_padded

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "q_lora_rank": 32}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
SIZES |= {"index_topk": 8, "index_n_heads": 16, "initializer_range": 0.1, "pad_token_id": 0}
FAMILIES = {
    "deepseek_v32": {},
    "hy_v4": {"attn_implementation": "eager"},
    "deepseek_v4": {
        "layer_types": ["compressed_sparse_attention"],
        "mlp_layer_types": ["moe"],
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "o_lora_rank": 16,
        "o_groups": 2,
        "sliding_window": 8,
    },
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep
def test_a_prefill_longer_than_the_top_k(family, device):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModel.from_config(config).float().to(device).eval()
    args = [tensor.to(device) for tensor in left_padded(2, 48).values()]

    def f(ids, mask):  # a padding token sees no key, so ties decide its picks
        return model(ids, attention_mask=mask, use_cache=False).last_hidden_state[:, 24:]

    with mock.patch.object(graph_pass, "RULES", [INDEXER, TOP_K]):
        got = compile_and_run(f, *args, options={"mla_fx.executor": "triton"})
    assert [rewrite.kind for rewrite in got.report.rewrites] == ["sparse_indexer", "top_k"]
    assert not got.report.misses and not got.ops["relu"]
    assert error_against_eager(got.output, f, *args) < 1e-5
