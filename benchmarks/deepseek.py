"""DeepSeek models with random weights, and caches that already hold a context."""

import torch
import transformers

from mla_fx.hf import FP8Cache

V2_LITE = {
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "vocab_size": 102400,
}
V3 = {"hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128}


def build(family, sizes, layers, dense_layers, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        **sizes,
        num_hidden_layers=layers,
        first_k_dense_replace=dense_layers,
        max_position_embeddings=163840,
        pad_token_id=0,
        eos_token_id=None,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa", dtype=torch.bfloat16
        )
    return model.eval()


def filled_cache(model, batch, held, capacity, fp8=False):
    """Random latents stand in for a prompt, whose processing is not what is measured."""
    config = model.config
    cache = (FP8Cache if fp8 else transformers.StaticCache)(config, capacity)
    generator = torch.Generator(model.device).manual_seed(1)
    like = {"dtype": model.dtype, "device": model.device, "generator": generator}
    for layer in cache.layers:
        widths = config.kv_lora_rank, config.qk_rope_head_dim
        layer.update(*(torch.randn(batch, 1, held, width, **like) for width in widths))
        if hasattr(layer, "update_indexer"):
            layer.update_indexer(torch.randn(batch, held, config.index_head_dim, **like))
    return cache


def rewind(cache, held):
    for layer in cache.layers:
        layer.cumulative_length.fill_(held)
        if hasattr(layer, "update_indexer"):
            layer.indexer_cumulative_length.fill_(held)


def cache_bytes(cache):
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def require_agreement(got, want, tolerance=0.05):
    error = ((got.float() - want.float()).norm() / want.float().norm()).item()
    if not error < tolerance:
        raise AssertionError(f"relative error {error:.3g} against eager")
