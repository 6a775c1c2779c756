"""Merges the partial results of split units, in a fixed order.

Each step reads few parts of many columns, or many parts of few. So a unit with a hundred parts
takes little longer than one with two, since it has more programs too.
"""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.results import write_lse, write_output
from mla_fx.kernels.attention.softmax import exp_below
from mla_fx.kernels.attention.workspace import (
    RECORD,
    STATS,
    follow_previous_kernel,
    partials,
    records,
    stats,
)

ROWS = tl.constexpr(4)  # one for each warp, so that no sum crosses warps
MANY_PARTS = tl.constexpr(48)  # up to here wide steps are faster, even several in a row


@triton.constexpr_function
def columns_of_step(parts: int, width: int) -> int:
    return min(16 if parts > MANY_PARTS.value else 256, width)


def steps_of_unit(parts: int, rows: int, width: int) -> int:
    return rows // ROWS.value * (width // columns_of_step(parts, width))


@triton.jit
def _merge(
    a: Arguments,
    unit: tl.tuple,
    first_step: tl.tensor,
    programs: tl.tensor,
    PARTS: tl.constexpr,
    v: tl.constexpr,
) -> None:
    first_slot, parts, first_row, rows = unit
    COLUMNS: tl.constexpr = columns_of_step(PARTS, v.padded_width)
    STEPS_A_ROW: tl.constexpr = v.padded_width // COLUMNS
    for step in range(first_step, tl.cdiv(tl.minimum(rows, v.rows), ROWS) * STEPS_A_ROW, programs):
        top_row, left_column = step // STEPS_A_ROW * ROWS, step % STEPS_A_ROW * COLUMNS
        row, column = tl.arange(0, ROWS) + top_row, tl.arange(0, COLUMNS) + left_column
        top = tl.full([ROWS], float("-inf"), tl.float32)
        total, sums = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for first_part in range(0, parts if PARTS > 4 else 1, PARTS):
            part = tl.arange(0, PARTS)[:, None] + first_part
            slot = first_slot + part
            if v.scheduled:  # a worker's even slot continues a unit, and its odd slot begins one
                slot = first_slot + (2 * part + (part == 0).to(tl.int32)) * v.gang
            # Read as three dimensions, Triton 3.7 and later would deal the parts to the warps.
            flat = tl.arange(0, ROWS * COLUMNS)[None, :]
            at_row, at_column = flat // COLUMNS + top_row, flat % COLUMNS + left_column
            pointers = partials(a) + (slot * v.rows + at_row) * v.latent_width + at_column
            mask = (part < parts) & (at_row < rows) & (at_column < v.latent_width)
            values = tl.load(pointers, mask, 0.0).to(tl.float32).reshape(PARTS, ROWS, COLUMNS)
            source = slot * v.rows + row[None, :]
            present = (part < parts) & (row < rows)[None, :]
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
        write_lse(a, first_row + row, (row < rows) & (left_column == 0), top, total)


@triton.jit
def combine_kernel(a: Arguments, v: tl.constexpr) -> None:
    """Axis 0 is a unit, or with a schedule a program that continued one. Axis 1 adds hands."""
    follow_previous_kernel(v)
    first_step, programs = tl.program_id(1), tl.num_programs(1)
    if v.scheduled:
        worker, member = tl.program_id(0) // v.gang, tl.program_id(0) % v.gang
        record = records(a, v) + worker * RECORD
        # Without parts, the other words were never written, and are not used.
        first_worker, parts = tl.load(record), tl.load(record + 1)
        first_slot = 2 * first_worker * v.gang + member
        first_row = tl.load(record + 2) + member * v.rows
        rows = tl.load(record + 3) - member * v.rows
        first_step += (worker - first_worker - 1) * programs
        programs *= parts - 1
    else:
        parts = a.size.splits
        rows_each = a.size.tokens_each * v.heads
        units_each = tl.cdiv(rows_each, v.rows)
        first_slot = tl.program_id(0) * parts
        skipped = tl.program_id(0) % units_each * v.rows
        first_row = tl.program_id(0) // units_each * rows_each + skipped
        rows = rows_each - skipped
    unit = first_slot, parts, first_row, rows
    if parts > MANY_PARTS:
        _merge(a, unit, first_step, programs, 128, v)
    elif parts > 4:
        _merge(a, unit, first_step, programs, 8, v)
    elif parts > 0:
        _merge(a, unit, first_step, programs, 4, v)
