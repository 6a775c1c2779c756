"""The workspace through which the three kernels talk.

In 32-bit words: a partial result for each slot and row, then `STATS` floats for each of those,
then a `RECORD` for each group of CTAs, then three arrays with an entry for each Q tile.
"""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments, Sizes

STATS = tl.constexpr(3)  # the largest logit, the sum of the weights, the partial result's scale
RECORD = tl.constexpr(4)  # a split Q tile's first group, splits, first row and rows


def workspace_words(sizes: Sizes, rows: int, row_bytes: int) -> int:
    results = sizes.slots * rows * row_bytes // 4 + sizes.slots * rows * STATS.value
    return results + sizes.groups * RECORD.value + 3 * sizes.q_tiles


@triton.jit
def partials(a: Arguments) -> tl.tensor:
    """A 16-bit output has fp16 partial results, each row scaled so that its largest value is 1."""
    pointer = a.result.workspace
    if a.result.out.dtype.element_ty != tl.float32:
        pointer = pointer.to(tl.pointer_type(tl.float16))
    return pointer


@triton.jit
def stats(a: Arguments, v: tl.constexpr) -> tl.tensor:
    values = a.size.slots.to(tl.int64) * (v.rows * v.latent_width)
    return (partials(a) + values).to(tl.pointer_type(tl.float32))


@triton.jit
def records(a: Arguments, v: tl.constexpr) -> tl.tensor:
    return (stats(a, v) + a.size.slots * (v.rows * STATS)).to(tl.pointer_type(tl.int32))


@triton.jit
def schedule(a: Arguments, v: tl.constexpr) -> tl.tuple:
    """Each Q tile's cost, request and first key."""
    costs = records(a, v) + a.size.groups * RECORD
    return costs, costs + a.size.q_tiles, costs + 2 * a.size.q_tiles
