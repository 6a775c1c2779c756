"""Writes the outputs, from the attention kernel or from the combine kernel."""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.softmax import LOG2_E


@triton.jit
def write_output(
    a: Arguments,
    row: tl.tensor,
    column: tl.tensor,
    wanted: tl.tensor,
    sums: tl.tensor,
    value_scale: tl.tensor,
    total: tl.tensor,
    if_empty: tl.tensor,
    v: tl.constexpr,
) -> None:
    out = tl.where(total[:, None] == 0, if_empty, sums * (value_scale / total)[:, None])
    pointer = a.result.out + row.to(tl.int64)[:, None] * v.latent_width + column[None, :]
    tl.store(pointer, out, wanted[:, None] & (column < v.latent_width)[None, :])


@triton.jit
def write_lse(
    a: Arguments,
    row: tl.tensor,
    wanted: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    v: tl.constexpr,
) -> None:
    if a.result.lse is not None:
        lse = tl.where(top == float("inf"), top, top * LOG2_E + tl.log2(total))
        pointer = a.result.lse + row.to(tl.int64) * (2 if v.max_logit else 1)
        tl.store(pointer, lse, wanted)
        if v.max_logit:  # a maximum drops NaN, which the total keeps
            is_nan = (total != total) & (top != float("inf"))
            tl.store(pointer + 1, tl.where(is_nan, total, top), wanted)
