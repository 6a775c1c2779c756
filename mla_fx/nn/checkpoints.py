"""Finds the MXFP4 weights in a checkpoint, as each producer names and shapes them."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.formats import BLOCK, CODE_TYPES, SCALE_TYPES, as_bytes

# What follows a layer's name in the keys of its codes and of its scales. Longer endings first.
_ENDINGS = (
    (".weight_packed", ".weight_scale"),  # compressed-tensors
    (".weight_blocks", ".weight_scales"),  # gpt-oss, for a plain linear
    (".weight.blocks", ".weight.scales"),
    (".weight", ".weight_scale"),  # Quark
    ("_blocks", "_scales"),  # gpt-oss in transformers
    (".blocks", ".scales"),  # gpt-oss as first published
    (".codes", ".scales"),  # MXFP4Linear
)
# Unquantized modules use these names too, so they count only for bytes.
_ENDINGS_OF_BYTES = (
    (".weight", ".scale"),  # DeepSeek-V4
    (".weight", ".weight_scale_inv"),  # as transformers renames that
    ("_packed", "_scale"),  # the rest are for a stack of experts, which has no ".weight"
    ("", "_scale"),
    ("", "_scale_inv"),
    ("", ".weight_scale"),
)
_OTHER_FORMATS = {
    ".weight_global_scale": "NVFP4",
    ".weight_scale_2": "NVFP4",
    ".weight_zero_point": "an asymmetric format",
    ".weight_shape": "packed integers",
}


class PackedWeight(NamedTuple):
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    keys: tuple[str, ...] = ()  # that it was read from

    @property
    def shape(self) -> list[int]:
        return [*self.codes.shape[:-1], 2 * self.codes.shape[-1]]

    def copy_to(self, device: torch.device | str) -> "PackedWeight":
        codes, scales = (
            tensor.to(device, copy=True, memory_format=torch.contiguous_format)
            for tensor in (self.codes, self.scales)
        )
        return PackedWeight(codes, scales, None if self.bias is None else self.bias.to(device))


class OtherFormat(ValueError):
    """A layer is quantized, but not in MXFP4."""


def packed_weights(
    tensors: Mapping[str, Tensor], *, skip_other_formats: bool = False
) -> dict[str, PackedWeight]:
    """By layer name. What looks packed but is not whole MXFP4 raises."""
    found = {}
    for key in tensors:
        if named := _name_and_scales(tensors, key):
            try:
                found[named[0]] = _read(tensors, named[0], key, named[1])
            except OtherFormat:
                if not skip_other_formats:
                    raise
    return found


def other_tensors(
    tensors: Mapping[str, Tensor], packed: Mapping[str, PackedWeight]
) -> dict[str, Tensor]:
    used = {key for weight in packed.values() for key in weight.keys}
    return {key: tensor for key, tensor in tensors.items() if key not in used}


def _name_and_scales(tensors: Mapping[str, Tensor], key: str) -> tuple[str, str] | None:
    """If `key` holds codes, their layer's name and the key where their scales belong."""
    is_bytes = tensors[key].dtype in CODE_TYPES

    def pairs(endings: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        names = ((key.removesuffix(codes), end) for codes, end in endings if key.endswith(codes))
        return [(name, name + end) for name, end in names]

    usual = pairs(_ENDINGS)[:1]
    for name, scales in usual + (pairs(_ENDINGS_OF_BYTES) if is_bytes else []):
        if scales in tensors and ((name, scales) in usual or tensors[scales].dtype in SCALE_TYPES):
            return name, scales
    if not usual or not (is_bytes or key.endswith(".weight_packed")):
        return None
    present = [pair for pair in pairs(_ENDINGS_OF_BYTES) if pair[1] in tensors]
    return (present or usual)[0]


def find_packed_weight(tensors: Mapping[str, Tensor], name: str) -> PackedWeight:
    own = {
        key: t
        for key, t in tensors.items()
        if key == _bias_key(tensors, name) or _belongs(key, name)
    }
    if (packed := packed_weights(own).get(name)) is None:
        keys = ", ".join(name + ending for ending, _ in _ENDINGS)
        raise ValueError(f"the checkpoint has no packed weight {name}; looked for bytes in {keys}")
    return packed


def _belongs(key: str, name: str) -> bool:
    endings = *(end for pair in _ENDINGS + _ENDINGS_OF_BYTES for end in pair), *_OTHER_FORMATS
    return key.startswith(name) and key.removeprefix(name) in endings


def _bias_key(tensors: Mapping[str, Tensor], name: str) -> str | None:
    keys = f"{name}.bias", f"{name.removesuffix('_weight')}_bias"
    return next((key for key in keys if key in tensors), None)


def _read(
    tensors: Mapping[str, Tensor], name: str, codes_key: str, scales_key: str
) -> PackedWeight:
    for ending, other in _OTHER_FORMATS.items():
        if name + ending in tensors:
            raise OtherFormat(f"{name}{ending} shows that this layer is {other}, not MXFP4")
    if scales_key not in tensors:
        raise ValueError(f"{codes_key} is packed, but its scales {scales_key} are missing")
    codes, scales = tensors[codes_key], tensors[scales_key]
    if codes.dtype not in CODE_TYPES:
        raise OtherFormat(f"{codes_key} is {codes.dtype}, but MXFP4 codes are bytes")
    if scales.dtype not in SCALE_TYPES:
        guess = ", as in NVFP4" if scales.dtype == torch.float8_e4m3fn else ""
        raise OtherFormat(f"{scales_key} is {scales.dtype}{guess}, but MXFP4 scales are E8M0 bytes")

    shapes = f"{codes_key} has shape {list(codes.shape)} and {scales_key} {list(scales.shape)}"
    codes, scales = as_bytes(codes), as_bytes(scales)
    if codes.shape == (*scales.shape, BLOCK // 2) and scales.dim() > 1:
        codes = codes.flatten(-2)
    if scales.dim() not in (2, 3) or codes.shape != (*scales.shape[:-1], scales.shape[-1] * 16):
        raise ValueError(f"{shapes}, but MXFP4 has one scale for each 16 bytes of a row")

    if (bias_key := _bias_key(tensors, name)) is None:
        return PackedWeight(codes, scales, None, (codes_key, scales_key))
    bias = tensors[bias_key]
    if bias.shape != codes.shape[:-1] or not bias.is_floating_point():
        raise ValueError(
            f"{bias_key} is {bias.dtype} {list(bias.shape)}, but the layer needs floating-point "
            f"{list(codes.shape[:-1])}"
        )
    return PackedWeight(codes, scales, bias, (codes_key, scales_key, bias_key))
