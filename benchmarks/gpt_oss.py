"""gpt-oss with random weights, and a checkpoint of it in the format of the published one."""

import torch
import transformers
from huggingface_hub import save_torch_state_dict

# The config's defaults are those of gpt-oss-120b.
SIZES_20B = {"num_hidden_layers": 24, "num_local_experts": 32}
SHARD_BYTES = 5 * 10**9
SCALE_BYTES = 119, 121  # the weights then have about the spread of a fresh model's


def build(sizes, device):
    torch.manual_seed(0)
    config = transformers.GptOssConfig(**sizes, pad_token_id=0, eos_token_id=None)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def write_checkpoint(model, folder):
    """The experts are drawn afresh, as `blocks` [E, N, K / 32, 16] and `scales` [E, N, K / 32]."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        if tensor.ndim != 3:
            tensors[name] = tensor
            continue
        count, depth, columns = tensor.shape
        shape, like = (count, columns, depth // 32), {"dtype": torch.uint8, "device": model.device}
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **like)
        tensors[f"{name}_scales"] = torch.randint(*SCALE_BYTES, shape, **like)
    save_torch_state_dict(tensors, folder, max_shard_size=SHARD_BYTES)
    kept = "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"
    model.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
