"""`quantize_mxfp4`."""

from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx import formats
from mla_fx.ops.library import define


class QuantizeCall(NamedTuple):
    weight: Tensor
    scale_rule: str = "floor"


def checked_device(call: QuantizeCall) -> torch.device:
    weight, scale_rule = call
    if weight.dtype not in formats.FLOAT_TYPES:
        raise TypeError(f"quantize_mxfp4: weight is {weight.dtype}, not bf16, fp16 or float32")
    if weight.dim() == 0 or weight.shape[-1] % formats.BLOCK:
        raise ValueError(
            f"quantize_mxfp4: weight has shape {list(weight.shape)}, but its last size must be a "
            "multiple of 32"
        )
    if scale_rule not in formats.SCALE_RULES:
        raise ValueError(f"quantize_mxfp4: scale_rule is {scale_rule!r}, not 'floor' or 'even'")
    return weight.device


def _fake(call: QuantizeCall) -> tuple[Tensor, Tensor]:
    checked_device(call)
    *rows, depth = call.weight.shape
    codes = call.weight.new_empty(*rows, depth // 2, dtype=torch.uint8)
    return codes, codes.new_empty(*rows, depth // formats.BLOCK)


quantize = define("quantize", QuantizeCall, _fake)


def quantize_mxfp4(weight: Tensor, *, scale_rule: str = "floor") -> tuple[Tensor, Tensor]:
    """uint8 codes [..., K / 2] and E8M0 scales [..., K / 32] for a weight [..., K].

    A block's scale is a power of two near its largest size, over 4. "floor" (OCP's rule) rounds
    that size down, and "even" (AITER's) rounds it up from 1.75 times a power of two. Values round
    to the nearest code, ties to even, and saturate at 6. A block that holds NaN or infinity gets
    scale byte 255, which is NaN.
    """
    if not isinstance(weight, Tensor):
        raise TypeError(f"quantize_mxfp4: weight is a {type(weight).__name__}, not a tensor")
    return quantize(weight.detach(), scale_rule)
