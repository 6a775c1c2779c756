"""The kernel after AITER: scales and moves its results, and overwrites those of padding."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.aiter.arguments import EMPTY, LATENT, SPOILT
from mla_fx.kernels.aiter.queries import encode

LOG2_E = tl.constexpr(1.4426950408889634)


class Results(NamedTuple):
    """None where it is not needed."""

    aiter_out: Any  # None: AITER has written to `out`
    aiter_lse: Any
    out_scale: Any
    places: Any
    out: Any
    lse: Any


@triton.jit
def finish_kernel(r: Results, tokens: tl.tensor, v: tl.constexpr) -> None:
    row = tl.program_id(0) * v.rows + tl.arange(0, v.rows)
    place = row // v.folded_heads
    inside = place < tokens
    if r.places is not None:
        place = tl.minimum(tl.load(r.places + place, inside, 0), tokens - 1)
    source, column = place * v.padded_heads + row % v.folded_heads, tl.arange(0, LATENT)[None, :]
    scale = tl.full([], 1, tl.float32) if r.out_scale is None else tl.load(r.out_scale)

    if r.aiter_out is None:
        found, changes = r.out, inside & (tl.where(place < 0, 0.0, scale) != 1)
    else:
        found, changes = r.aiter_out, inside
    values = tl.load(
        found + source[:, None] * LATENT + column, (changes & (place >= 0))[:, None], 0
    )
    is_nan = (place == SPOILT) | ((place == EMPTY) & v.nan_if_empty)
    instead = tl.where(is_nan, float("nan"), 0.0)
    values = tl.where((place >= 0)[:, None], values.to(tl.float32) * scale, instead[:, None])
    if r.out.dtype.element_ty == tl.bfloat16:
        values = encode(values, "bfloat16")
    tl.store(r.out + row[:, None] * LATENT + column, values, changes[:, None])

    if r.lse is not None:
        lse = tl.load(r.aiter_lse + source, inside & (place >= 0), -float("inf")) * LOG2_E
        tl.store(r.lse + row, tl.where(place == SPOILT, float("nan"), lse), inside)
