"""Small `transformers` models with random weights: one dense layer, then one with experts."""

import inspect

import torch
import transformers

# The keyword for a cache, which transformers is renaming.
_FORWARD = inspect.signature(transformers.DeepseekV3ForCausalLM.forward)
CACHE = "cache" if "cache" in _FORWARD.parameters else "past_key_values"

_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GROUPED = {**_EXPERTS, "n_group": 1, "topk_group": 1}
_DEEPSEEK = {**_GROUPED, "first_k_dense_replace": 1}

# Every family that caches a latent.
FAMILIES = {
    "axk1": _DEEPSEEK,
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe_lite": {**_GROUPED, "mlp_layer_types": ["dense", "sparse"]},
    "kimi_linear": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "linear_num_heads": 2,
        "linear_head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "longcat_flash": {
        "num_layers": 1,
        "n_routed_experts": 4,
        "moe_topk": 2,
        "zero_expert_num": 2,
        "ffn_hidden_size": 64,
        "expert_ffn_hidden_size": 32,
    },
    "minicpm3": {},
    "mistral4": _DEEPSEEK,
    "youtu": {},
}
SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}


def small_model(family, dtype=torch.float32, attention="sdpa", **settings):
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **settings})
    mapping = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = (
        transformers.AutoModelForCausalLM
        if type(config) in mapping
        else transformers.AutoModelForPreTraining
    )
    model = auto.from_config(config, attn_implementation=attention)
    for name, weight in model.named_parameters():
        if name.endswith("q_a_layernorm.weight"):
            weight.data *= 3  # random weights attend almost evenly, which hides a wrong scale
    return model.to(dtype).eval()


def left_padded(batch=2, length=24):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, : length // 2] = 0
    return {"input_ids": torch.randint(3, 128, (batch, length)) * mask, "attention_mask": mask}


VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
SPARSE = {"deepseek_v32": (5, 18), "glm_moe_dsa": (5, 27), "axk2": (5, 27), "hy_v4": (5, 27)}


def sparse_model(family, **changes):
    sizes = SIZES | {"num_hidden_layers": 1, "index_topk": 8, "index_n_heads": 2}
    settings = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(settings).float().eval()
