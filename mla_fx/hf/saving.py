"""Makes `save_pretrained` write a packed model so that it loads again."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightRenaming
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from mla_fx.hf.experts import NAME, PackedExperts
from mla_fx.nn.linear import PackedLayer


@register_quantization_config(NAME)
class PackedConfig(QuantizationConfigMixin):
    """The files say which layers are MXFP4. `others` is the config for any other format."""

    def __init__(self, others: Any = None, key_mapping: Any = None, **_: Any) -> None:
        self.quant_method = NAME
        self.others = others
        self.key_mapping = key_mapping  # which transformers tells no quantizer

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != "key_mapping"}


class _SavedNames(WeightRenaming):
    """Saves codes under the key of the unpacked weight, as Quark does.

    A loader that does not know the format then fails on their shape. Under a key of their own it
    would skip them, and make up random weights.
    """

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__("codes", "weight")
        self.names = names

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return self.names.get(key, key), None

    def reverse_transform(self) -> "_SavedNames":
        return self


def note_packed_layers(model: nn.Module) -> None:
    for owner in _owners_of_configs(model):
        layers = {name: m for name, m in owner.named_modules() if isinstance(m, PackedLayer)}
        if not layers:
            continue
        present = quantization_of(owner.config)
        if present.get("quant_method") != NAME:
            owner.config.quantization_config = PackedConfig(present or None).to_dict()
        if isinstance(owner, PreTrainedModel):
            untie_packed_layers(owner)
            owner._weight_conversions = _conversions_for_saving(owner, layers)


def quantization_of(config: Any) -> dict[str, Any]:
    for each in config, config.get_text_config(decoder=True):
        if found := getattr(each, "quantization_config", None):
            return found if isinstance(found, dict) else found.to_dict()
    return {}


def untie_packed_layers(model: Any) -> None:
    """A packed output layer no longer shares the embedding's weight."""
    for part in model.modules():
        if tied := getattr(part, "all_tied_weights_keys", None):
            keys = part.state_dict().keys()
            kept = {a: b for a, b in tied.items() if a in keys and b in keys}
            if kept != tied:
                part.all_tied_weights_keys, part._tied_weights_keys = kept, dict(kept)


def _owners_of_configs(module: nn.Module) -> Iterator[Any]:
    """The outermost. A wrapper, such as PEFT's, passes on attributes that are not its own."""
    if isinstance(vars(module).get("config"), PreTrainedConfig):
        yield module
    else:
        for child in module.children():
            yield from _owners_of_configs(child)


def _conversions_for_saving(model: Any, layers: dict[str, PackedLayer]) -> list[Any]:
    """The model's own renamings could part codes from their scales, so they are not undone."""
    names: dict[str, str] = {}
    for name, layer in layers.items():
        weight = name if isinstance(layer, PackedExperts) else f"{name}.weight"
        names |= {f"{name}.codes": weight, f"{name}.scales": f"{weight}_scale"}
    if any(isinstance(layer, PackedExperts) for layer in layers.values()):
        return [_SavedNames(names)]

    def splits_experts(conversion: Any) -> bool:
        kinds = set(map(type, getattr(conversion, "operations", ())))
        return kinds - {Concatenate} == {MergeModulelist}

    used = getattr(model, "_weight_conversions", None)
    used = get_model_conversion_mapping(model) if used is None else used
    return [_SavedNames(names), *filter(splits_experts, used)]
