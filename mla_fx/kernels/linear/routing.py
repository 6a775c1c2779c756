"""The kernels around a routed GEMM: one sorts rows into tiles, and one sums each token's rows."""

import triton
import triton.language as tl

from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from mla_fx.kernels.linear.arguments import Routing


@triton.jit
def expert_of(r: Routing, row: tl.tensor, rows: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """`experts` for a number out of range, and -1 from row `rows` on."""
    address = r.choices + row // r.top * r.choices_stride + row % r.top * r.choices_pick_stride
    number = tl.load(address, row < rows, 0)
    number = tl.where(number < 0, number + experts, number)
    expert = tl.where((number >= 0) & (number < experts), number, experts).to(tl.int32)
    return tl.where(row < rows, expert, -1)


@triton.jit
def routing_kernel(
    r: Routing,
    rows: tl.tensor,
    experts: tl.tensor,
    ROWS: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUPED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A counting sort with a CTA for each expert, and one more for the rows that have none.

    Each CTA counts all rows itself, so none waits for another, and there are no atomics.
    """
    expert, each, place = tl.program_id(0), tl.arange(0, BINS), tl.arange(0, CHUNK)
    if PDL:
        pdl_wait()
        pdl_launch_dependents()
    if GROUPED:
        sizes = _ends(r, each, rows, experts) - _ends(r, each - 1, rows, experts)
    else:
        sizes = tl.zeros([BINS], tl.int32)
        for start in range(0, rows, CHUNK):
            chosen = expert_of(r, start + place, rows, experts)
            sizes += tl.histogram(chosen, BINS, (chosen >= 0) & (chosen < experts))
    earlier = tl.where(each < expert, sizes, 0)
    first_row, first_tile = tl.sum(earlier, 0), tl.sum((earlier + ROWS - 1) // ROWS, 0)
    size = tl.sum(tl.where(each == expert, sizes, 0), 0)
    size = tl.where(expert < experts, size, rows - first_row)
    tiles, tile_rows = (size + ROWS - 1) // ROWS, r.tile_rows + first_tile * ROWS

    if GROUPED:
        for start in range(0, size, CHUNK):
            tl.store(tile_rows + start + place, first_row + start + place, start + place < size)
    else:
        found = 0
        for start in range(0, tl.where(size > 0, rows, 0), CHUNK):
            is_mine = expert_of(r, start + place, rows, experts) == expert
            rank = found + tl.cumsum(is_mine.to(tl.int32), 0) - 1
            tl.store(tile_rows + rank, start + place, is_mine)
            found += tl.sum(is_mine.to(tl.int32), 0)
    padding = size + tl.arange(0, ROWS)
    tl.store(tile_rows + padding, rows, padding < tiles * ROWS)

    tiles_to_mark = tl.where(expert < experts, tiles, r.row_tiles - first_tile)
    for start in range(0, tiles_to_mark, CHUNK):
        tile = start + place
        marks = tl.where(tile < tiles, expert, -1)
        tl.store(r.tile_experts + first_tile + tile, marks, tile < tiles_to_mark)


@triton.jit
def _ends(r: Routing, expert: tl.tensor, rows: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """Clamped, so that they never fall and stay within the rows."""
    ends = tl.load(r.choices + expert * r.choices_stride, (expert >= 0) & (expert < experts), 0)
    return tl.associative_scan(tl.minimum(tl.maximum(ends, 0), rows).to(tl.int32), 0, _larger)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def weighted_sum_kernel(
    picks: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    strides: tl.tuple,
    TOP: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """[tokens, TOP, columns] to [tokens, columns], in order, so that every run gives the same."""
    column_tiles = (columns + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // column_tiles).to(tl.int64)
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    if PDL:
        pdl_wait()
        pdl_launch_dependents()
    total = tl.zeros([COLUMNS], tl.float32)
    for pick in tl.range(TOP, loop_unroll_factor=min(TOP, 16)):
        weight = tl.load(weights + token * strides[0] + pick * strides[1]).to(tl.float32)
        row = tl.load(picks + (token * TOP + pick) * columns + column, column < columns)
        total += weight * row.to(tl.float32)
    tl.store(out + token * columns + column, total.to(out.dtype.element_ty), column < columns)
