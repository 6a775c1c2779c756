"""`from_pretrained`."""

import copy
import os
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, PreTrainedConfig
from transformers.integrations.peft import maybe_load_adapters
from transformers.modeling_utils import _get_resolved_checkpoint_files

from mla_fx.hf.experts import NAME
from mla_fx.hf.quantizer import fp8_up_projections, is_quantized
from mla_fx.hf.saving import PackedConfig, quantization_of
from mla_fx.nn.checkpoints import other_tensors, packed_weights
from mla_fx.nn.files import INDEX, current_index, read_files
from mla_fx.nn.loading import some

_HUB_KEYWORDS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)
_MAY_HOLD_MXFP4 = None, "compressed-tensors", "fp8", "mxfp4", "mxfp8", "quark", NAME


def from_pretrained(name_or_folder: str | os.PathLike[str], **keywords: Any) -> Any:
    """`from_pretrained` of `transformers`, with its keywords, but MXFP4 weights stay packed.

    Layers in other formats load as they would there, except that a block-FP8 `kv_b_proj` is
    expanded, so that the pass can absorb it. The model is of the class that saved the checkpoint.
    """
    name = os.path.expanduser(name_or_folder)
    hub = {key: keywords.pop(key) for key in _HUB_KEYWORDS if key in keywords}
    _, base, _ = maybe_load_adapters(name, dict(hub))
    config = _read_config(base, hub, keywords)
    model_class = _model_class(config, keywords)
    if keywords.get("gguf_file") or not _take_over(config, base, hub, keywords):
        return model_class.from_pretrained(name, config=config, **hub, **keywords)

    wants_info = keywords.pop("output_loading_info", False)
    # Packed weights are buffers, and would otherwise not follow `device_map` to the disk.
    keywords = {"offload_buffers": True, "use_kernels": False} | keywords
    model, info = model_class.from_pretrained(
        name, config=config, output_loading_info=True, **hub, **keywords
    )
    if missing := sorted(info["missing_keys"]):
        raise ValueError(f"the checkpoint {name} lacks {some(missing)}")
    return (model, info) if wants_info else model


def _read_config(name: str, hub: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """Takes out the keywords that are settings of the config."""
    given = keywords.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given)
    of_the_model = "dtype", "torch_dtype", "quantization_config"
    settings = {key: value for key, value in keywords.items() if key not in of_the_model}
    config, unused = AutoConfig.from_pretrained(
        given or name, return_unused_kwargs=True, **hub, **settings
    )
    for key in settings.keys() - unused.keys() - {"trust_remote_code", "gguf_file"}:
        del keywords[key]
    return config


def _model_class(config: Any, keywords: dict[str, Any]) -> Any:
    if not keywords.get("trust_remote_code"):
        for name in config.architectures or ():
            found = getattr(transformers, name, None)
            if isinstance(config, getattr(found, "config_class", ())):
                return found
    return AutoModelForCausalLM


def _take_over(config: Any, name: str, hub: dict[str, Any], keywords: dict[str, Any]) -> bool:
    """Names our quantizer in the config, if the checkpoint has work for it."""
    theirs = quantization_of(config)
    if (method := theirs.get("quant_method")) not in _MAY_HOLD_MXFP4 or (theirs and not method):
        return False
    if given := keywords.get("quantization_config"):
        if not (method == "fp8" and isinstance(given, FineGrainedFP8Config)):
            return False
        theirs = theirs | {"dequantize": given.dequantize}
    tensors = _read_tensors(config, name, hub, keywords)
    hub["force_download"] = False  # it is done
    packed = packed_weights(tensors, skip_other_formats=method != "mxfp4")
    if not (packed or (method == "fp8" and fp8_up_projections(tensors))):
        return False
    if method == NAME:
        others = theirs.get("others")
    else:  # without a need for it, their quantizer's library is not needed either
        is_mixed = any(is_quantized(*item) for item in other_tensors(tensors, packed).items())
        others = theirs if is_mixed and method not in (None, "mxfp4") else None
    keywords.pop("quantization_config", None)
    config.quantization_config = vars(PackedConfig(others, keywords.get("key_mapping")))
    return True


def _read_tensors(
    config: Any, name: str, hub: dict[str, Any], keywords: dict[str, Any]
) -> dict[str, Tensor]:
    variant, folder = keywords.get("variant"), Path(name, hub.get("subfolder") or "")
    if not (variant or hasattr(config, "transformers_weights")) and current_index(folder):
        config.transformers_weights = INDEX  # or a whole file from an earlier save would win
    files, _ = _get_resolved_checkpoint_files(
        name,
        variant=variant,
        gguf_file=None,
        use_safetensors=keywords.get("use_safetensors"),
        user_agent=None,
        is_remote_code=False,
        transformers_explicit_filename=getattr(config, "transformers_weights", None),
        download_kwargs=hub,
    )
    return read_files(file for file in files if file.endswith(".safetensors"))
