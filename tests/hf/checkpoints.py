"""Small MoE models, and their checkpoints as each producer writes them."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from mla_fx.formats import quantize_mxfp4
from mla_fx.nn.linear import PackedLayer
from tests.linear_cases import weight_of
from tests.models.families import FAMILIES, SIZES
from tests.numerics import relative_error

_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32}
MOES = {
    "aria_text": {"moe_num_experts": 4, "moe_topk": 2, "intermediate_size": 32},
    "dbrx": {
        "d_model": 64,
        "attn_config": {"kv_n_heads": 4, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    # Over ten experts, whose names do not sort as their numbers do.
    "deepseek_v3": {**FAMILIES["deepseek_v3"], **_LATENT, "v_head_dim": 32, "n_routed_experts": 12},
    "deepseek_v4": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "layer_types": ["sliding_attention"] * 2,
        "mlp_layer_types": ["moe"] * 2,
        "swiglu_limit": 0.5,
    },
    "gpt_oss": {**_LOCAL, "head_dim": 16, "initializer_range": 0.4},  # which reaches its clamp
    "granitemoe": {**_LOCAL, "tie_word_embeddings": True},
    "jetmoe": {**_LOCAL, "kv_channels": 16, "num_key_value_heads": 2},
    "llama4_text": {**_LOCAL, "head_dim": 16, "intermediate_size_mlp": 64},
    "longcat_flash": {**FAMILIES["longcat_flash"], **_LATENT, "head_dim": 16, "v_head_dim": 32},
    "mixtral": {**_LOCAL, "hidden_act": "gelu"},  # a gate that the op does not fuse
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
        "head_dim": 16,
    },
}


def small_moe(family, dtype=torch.float32, **settings):
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **MOES[family], **settings})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(0, 0.1)
    return model


def logits(model):
    ids = torch.randint(3, 128, (2, 9), generator=torch.Generator().manual_seed(0))
    return model(ids.to(model.device), use_cache=False).logits.cpu()


def assert_agree(model, wanted, tolerance=1e-5):
    assert relative_error(logits(model), logits(wanted)) < tolerance


def packed_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, PackedLayer)]


def ours(key, codes, scales):
    name = key.removesuffix(".weight")
    return {f"{name}.codes": codes, f"{name}.scales": scales}


def quark(key, codes, scales):
    return {key: codes, f"{key}_scale": scales}


def compressed_tensors(key, codes, scales):
    return {f"{key}_packed": codes, f"{key}_scale": scales}


def gpt_oss(key, codes, scales):
    return {f"{key}_blocks": codes.unflatten(-1, (-1, 16)), f"{key}_scales": scales}


def deepseek_v4(key, codes, scales):
    scales = scales.view(torch.float8_e8m0fnu)
    return {key: codes.view(torch.int8), key.replace(".weight", ".scale"): scales}


def ours_with_e8m0(key, codes, scales):
    return ours(key, codes, scales.view(torch.float8_e8m0fnu))


METHODS = {
    quark: "quark",
    compressed_tensors: "compressed-tensors",
    gpt_oss: "mxfp4",
    deepseek_v4: "fp8",
}
EXPERTS = r"\.experts\..*(weight|proj)$|put_linear\.weight"


def write_packed(model, folder, producer, pattern=EXPERTS):
    """Writes the checkpoint. Returns the model that transformers loads from the same values."""
    model.save_pretrained(folder)
    is_transposed = model.config.model_type in ("gpt_oss", "llama4_text")
    rounded, packed = load_file(folder / "model.safetensors"), {}
    for key, tensor in rounded.items():
        if not re.search(pattern, key):
            packed[key] = tensor.clone()
            continue
        weight = tensor.mT if is_transposed and tensor.dim() == 3 else tensor
        codes, scales = quantize_mxfp4(weight)
        weight.copy_(weight_of(codes, scales))
        packed |= producer(key, codes, scales)
    save_file(rounded, folder / "model.safetensors")
    wanted = type(model).from_pretrained(folder, disable_mmap=True)
    save_file(packed, folder / "model.safetensors")
    if producer in METHODS:
        edit_config(folder, quantization_config={"quant_method": METHODS[producer]})
    return wanted


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(folder, change):
    """`change` takes the tensors and gives new ones. None removes a key."""
    path = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors |= change(tensors)
    save_file({key: t.contiguous().clone() for key, t in tensors.items() if t is not None}, path)


def block_fp8(tensors, pattern, size=32):
    """Changes for `edit_tensors`: FP8 with a scale for each block, and the values they mean."""
    changes, values = {}, {}
    for key in filter(re.compile(pattern).search, tensors):
        rows, columns = tensors[key].shape
        scales = (torch.rand(-(-rows // size), -(-columns // size)) + 1) / 128
        spread = torch.kron(scales, torch.ones(size, size))[:rows, :columns]
        codes = (tensors[key] / spread).to(torch.float8_e4m3fn)
        changes |= {key: codes, f"{key}_scale_inv": scales}
        values[key] = codes.float() * spread
    return changes, values
