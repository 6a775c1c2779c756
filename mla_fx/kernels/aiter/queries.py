"""The queries and scales as AITER takes them.

AITER has one scale for the scores, one for FP8 queries and one for an FP8 cache, and is only known
to work where all are positive. Their signs, and every other factor, go into the queries and the
output. Signs do so exactly; other factors round the queries to bf16 once more.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.aiter.arguments import LATENT, ROPE, Arguments
from mla_fx.kernels.common.unpack import decode_e4m3


class Scales(NamedTuple):
    q: Any  # AITER's two
    kv: Any
    latent: Any  # what is left of the cache's
    rope: Any


@triton.jit
def _scalar(pointer: tl.tensor) -> tl.tensor:
    return tl.full([], 1, tl.float32) if pointer is None else tl.load(pointer).to(tl.float32)


@triton.jit
def _size(scale: tl.tensor) -> tl.tensor:
    return tl.where(scale == 0, 1.0, tl.abs(scale))


@triton.jit
def read_scales(a: Arguments, v: tl.constexpr) -> Scales:
    q = _size(_scalar(a.ptr.row_scale)) if v.keeps_fp8 else _scalar(None)
    latent = _scalar(a.ptr.latent_scale)
    kv = _scalar(None) if a.made.kv_scale is None else _size(latent)
    return Scales(q, kv, tl.div_rn(latent, kv), tl.div_rn(_scalar(a.ptr.rope_scale), kv))


@triton.jit
def write_scales(a: Arguments, scales: Scales, unit: tl.tensor, v: tl.constexpr) -> None:
    q, kv, out = scales.q * unit, scales.kv, scales.latent
    if not v.scales_values:  # a scale of 1 is right whether or not AITER mends that kernel
        q, kv, out = q * kv, _scalar(None), out * kv
    if a.made.q_scale is not None:
        tl.store(a.made.q_scale, q)
    if a.made.kv_scale is not None:
        tl.store(a.made.kv_scale, kv)
    if a.made.out_scale is not None:
        tl.store(a.made.out_scale, out)


@triton.jit
def _load(
    pointer: tl.tensor, strides: tl.tuple, rows: tl.tuple, width: int, element: tl.constexpr
) -> tl.tensor:
    token, head, real = rows
    first = pointer + token * strides[0] + head * strides[1]
    stored = tl.load(first[:, None] + tl.arange(0, width)[None, :] * strides[2], real[:, None], 0)
    return (stored if element == "bfloat16" else decode_e4m3(stored, element)).to(tl.float32)


@triton.jit
def read_queries(
    a: Arguments, scales: Scales, row: tl.tensor, first_token: int, tokens: int, v: tl.constexpr
) -> tl.tuple:
    """A list's rows, which count padded heads, with all that AITER's scales leave over."""
    head = row % v.padded_heads
    real = (head < v.folded_heads) & (row < tokens * v.padded_heads)
    given = (first_token + row // v.padded_heads) * v.folded_heads + head
    rows = (given // v.heads).to(tl.int64), (given % v.heads).to(tl.int64), real
    factor = tl.zeros([v.rows], tl.float32) + a.size.query_scale
    if a.ptr.row_scale is not None:
        offset = rows[0] * a.stride.row_scale[0] + rows[1] * a.stride.row_scale[1]
        factor *= tl.div_rn(tl.load(a.ptr.row_scale + offset, real, 0).to(tl.float32), scales.q)
    latent = _load(a.ptr.q_latent, a.stride.q_latent, rows, LATENT, v.q_latent_element)
    rope = _load(a.ptr.q_rope, a.stride.q_rope, rows, ROPE, v.q_rope_element)
    return latent * (factor * scales.latent)[:, None], rope * (factor * scales.rope)[:, None]


@triton.jit
def largest_finite(x: tl.tensor) -> tl.tensor:
    """AITER's own quantizer lets one infinite query spoil all the others."""
    return tl.max(tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0))


@triton.jit
def encode(x: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even. A cast would not: GPUs lack the other maker's FP8."""
    bits = x.to(tl.int32, bitcast=True)
    if element == "bfloat16":
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        stored = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        BIAS: tl.constexpr = 7 if element == "float8_e4m3fn" else 8
        size = bits & 0x7FFFFFFF
        normal = (size - ((127 - BIAS) << 23) + 0x7FFFF + (size >> 20 & 1)) >> 20
        # The sum's last place is that of a subnormal FP8 number.
        subnormal = (tl.abs(x) + 2.0 ** (21 - BIAS)).to(tl.int32, bitcast=True) & 15
        code = tl.where(size < (128 - BIAS) << 23, subnormal, normal)
        if element == "float8_e4m3fn":
            code = tl.where(code < 0x7F, code | bits >> 24 & 0x80, 0x7F)
        else:  # its NaN is where minus zero would be
            code = tl.where(code < 0x80, tl.where(code > 0, code | bits >> 24 & 0x80, 0), 0x80)
        stored = code.to(tl.uint8)
    return stored
