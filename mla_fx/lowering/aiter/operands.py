"""The queries and scales as AITER takes them.

AITER has one scale for the scores, one for FP8 queries and one for an FP8 cache, and is only known
to work where all are positive. Their signs, and every other factor, go into the queries and the
output. Signs do so exactly; other factors round the queries to bf16 once more.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.lowering.aiter.allow_list import ALIGNMENT, LATENT, ROW
from mla_fx.lowering.aiter.routes import Route
from mla_fx.ops.attention_call import AttentionCall

Factor = Tensor | float | None


class Operands(NamedTuple):
    q: Tensor  # contiguous [tokens, heads, 576]
    sm_scale: float
    q_scale: Tensor | None
    kv_scale: Tensor | None
    out_factor: Tensor | None


def prepare(call: AttentionCall, route: Route, shared_scale: bool, fp8: torch.dtype) -> Operands:
    sm_scale = abs(call.scale) if 0 < abs(call.scale) < math.inf else 1.0
    rows: Factor = None if sm_scale == call.scale else call.scale / sm_scale
    q_scale = kv_scale = None
    if route.keeps_fp8:
        q_scale, sign = _size_and_sign(call.row_scale, call.q_latent)
        rows = _times(rows, sign)
    elif call.row_scale is not None:
        rows = _times(rows, call.row_scale[..., None])

    latent, rope = _scalar(call.latent_scale), _scalar(call.rope_scale)
    if route.kernel.cache == "fp8":
        kv_scale, sign = _size_and_sign(latent, call.q_latent)
        if latent is not None:
            rope = sign if shared_scale else _times(rope, 1 / kv_scale)  # type: ignore[assignment]
        latent = sign

    for_latent = _times(rows, latent)
    for_rope = for_latent if rope is latent else _times(rows, rope)
    q = _scaled_queries(call, for_latent, for_rope)
    if route.kernel.queries == "fp8" and not route.keeps_fp8:
        q, q_scale = _quantize(q, fp8)
    return Operands(
        q.to(fp8 if route.kernel.queries == "fp8" else torch.bfloat16),
        sm_scale,
        q_scale,
        kv_scale,
        latent,
    )


def _scalar(scale: Tensor | None) -> Tensor | None:
    return None if scale is None else scale.float().reshape(1)


def _times(a: Factor, b: Factor) -> Factor:
    return b if a is None else a if b is None else a * b


def _size_and_sign(scale: Tensor | None, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """A positive float32 [1], and the rest: 1, -1, 0 or NaN."""
    if scale is None:
        return like.new_ones(1, dtype=torch.float32), None
    scale = scale.float().reshape(1)
    size = scale.abs().masked_fill_(scale == 0, 1)
    return size, scale / size


def _scaled_queries(call: AttentionCall, for_latent: Factor, for_rope: Factor) -> Tensor:
    q = _joined(call.q_latent, call.q_rope)
    if for_latent is None and for_rope is None:
        return q
    q = q.to(torch.float32, copy=True)
    if for_latent is for_rope:
        return q.mul_(for_latent)  # type: ignore[arg-type]
    for part, factor in (q[..., :LATENT], for_latent), (q[..., LATENT:], for_rope):
        if factor is not None:
            part.mul_(factor)
    return q


def _joined(latent: Tensor, rope: Tensor) -> Tensor:
    if latent.dtype != rope.dtype:
        latent, rope = latent.bfloat16(), rope.bfloat16()
    tokens, heads, _ = latent.shape
    strides = heads * ROW, ROW, 1
    if (
        latent.stride() == rope.stride() == strides
        and latent.untyped_storage() is rope.untyped_storage()
        and rope.storage_offset() - latent.storage_offset() == LATENT
        and latent.data_ptr() % ALIGNMENT == 0
    ):
        return latent.as_strided((tokens, heads, ROW), strides)
    return torch.cat([as_integers(latent), as_integers(rope)], 2).contiguous().view(latent.dtype)


def as_integers(values: Tensor) -> Tensor:
    """The same bits, since not every device can move FP8 about."""
    return values.view(torch.uint8 if values.element_size() == 1 else torch.int16)


def _quantize(q: Tensor, fp8: torch.dtype) -> tuple[Tensor, Tensor]:
    """With one dynamic scale.

    AITER's own quantizer divides by zero if all queries are zero, and lets one infinite query spoil
    all the others.
    """
    q = q.float()
    largest = q.nan_to_num(0, 0, 0).abs_().amax().reshape(1)
    scale = (largest / torch.finfo(fp8).max).clamp_min_(2.0**-60)
    return torch.addcdiv(q * 0, q, scale), scale  # infinity becomes NaN, where a cast may saturate
