"""Merges the partial results of a Q tile's splits, in a fixed order.

Each step reads few splits of many columns, or many splits of few. So a Q tile with a hundred splits
takes little longer than one with two, since it has more CTAs too.
"""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.results import write_lse, write_output
from mla_fx.kernels.attention.softmax import exp_below
from mla_fx.kernels.attention.workspace import RECORD, STATS, partials, records, stats
from mla_fx.kernels.common.pdl import pdl_wait

ROWS = tl.constexpr(4)  # one for each warp, so that no sum crosses warps
MANY_SPLITS = tl.constexpr(48)  # up to here wide steps are faster, even several in a row


@triton.constexpr_function
def columns_of_step(splits: int, width: int) -> int:
    return min(16 if splits > MANY_SPLITS.value else 256, width)


def merge_steps(splits: int, rows: int, width: int) -> int:
    return rows // ROWS.value * (width // columns_of_step(splits, width))


@triton.jit
def _merge(
    a: Arguments,
    q_tile: tl.tuple,
    first_step: tl.tensor,
    ctas: tl.tensor,
    SPLITS: tl.constexpr,
    v: tl.constexpr,
) -> None:
    first_slot, splits, first_row, rows = q_tile
    COLUMNS: tl.constexpr = columns_of_step(SPLITS, v.padded_width)
    STEPS_A_ROW: tl.constexpr = v.padded_width // COLUMNS
    for step in range(first_step, tl.cdiv(tl.minimum(rows, v.rows), ROWS) * STEPS_A_ROW, ctas):
        top_row, left_column = step // STEPS_A_ROW * ROWS, step % STEPS_A_ROW * COLUMNS
        row, column = tl.arange(0, ROWS) + top_row, tl.arange(0, COLUMNS) + left_column
        top = tl.full([ROWS], float("-inf"), tl.float32)
        total, sums = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for first_split in range(0, splits if SPLITS > 4 else 1, SPLITS):
            split = tl.arange(0, SPLITS)[:, None] + first_split
            slot = first_slot + split
            if v.stream_k:  # a group's even slot continues a Q tile, and its odd slot begins one
                slot = first_slot + (2 * split + (split == 0).to(tl.int32)) * v.group_size
            # Read as three dimensions, Triton 3.7 and later would deal the splits to the warps.
            flat = tl.arange(0, ROWS * COLUMNS)[None, :]
            at_row, at_column = flat // COLUMNS + top_row, flat % COLUMNS + left_column
            pointers = partials(a) + (slot * v.rows + at_row) * v.latent_width + at_column
            mask = (split < splits) & (at_row < rows) & (at_column < v.latent_width)
            values = tl.load(pointers, mask, 0.0).to(tl.float32).reshape(SPLITS, ROWS, COLUMNS)
            source = slot * v.rows + row[None, :]
            present = (split < splits) & (row < rows)[None, :]
            tops = tl.load(stats(a, v) + source * STATS, present, float("-inf"))
            totals = tl.load(stats(a, v) + source * STATS + 1, present, 0.0)
            scales = tl.load(stats(a, v) + source * STATS + 2, present, 0.0)
            new_top = tl.maximum(top, tl.max(tops, 0))
            decay, weights = exp_below(top, new_top), exp_below(tops, new_top[None, :])
            total = total * decay + tl.sum(weights * totals, 0)
            sums = sums * decay[:, None] + tl.sum(values * (weights * scales)[:, :, None], 0)
            top = new_top
        if_empty = float("nan") if v.nan_if_empty else 0.0
        write_output(a, first_row + row, column, row < rows, sums, 1.0, total, if_empty, v)
        write_lse(a, first_row + row, (row < rows) & (left_column == 0), top, total, v)


@triton.jit
def combine_kernel(a: Arguments, v: tl.constexpr) -> None:
    """Grid axis 0 is a Q tile, or a stream-K CTA that continued one. Axis 1 shares its steps."""
    pdl_wait(v.cuda_arch)
    first_step, ctas = tl.program_id(1), tl.num_programs(1)
    if v.stream_k:
        group, rank = tl.program_id(0) // v.group_size, tl.program_id(0) % v.group_size
        record = records(a, v) + group * RECORD
        # Without splits, the other words were never written, and are not used.
        first_group, splits = tl.load(record), tl.load(record + 1)
        first_slot = 2 * first_group * v.group_size + rank
        first_row = tl.load(record + 2) + rank * v.rows
        rows = tl.load(record + 3) - rank * v.rows
        first_step += (group - first_group - 1) * ctas
        ctas *= splits - 1
    else:
        splits = a.size.splits
        rows_each = a.size.tokens_each * v.heads
        q_tiles_each = tl.cdiv(rows_each, v.rows)
        first_slot = tl.program_id(0) * splits
        skipped = tl.program_id(0) % q_tiles_each * v.rows
        first_row = tl.program_id(0) // q_tiles_each * rows_each + skipped
        rows = rows_each - skipped
    q_tile = first_slot, splits, first_row, rows
    if splits > MANY_SPLITS:
        _merge(a, q_tile, first_step, ctas, 128, v)
    elif splits > 4:
        _merge(a, q_tile, first_step, ctas, 8, v)
    elif splits > 0:
        _merge(a, q_tile, first_step, ctas, 4, v)
