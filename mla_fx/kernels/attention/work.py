"""What one program of an attention kernel works on, and what it does with the result."""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.formats import code_table_is_e2m1, shift_lost_nothing
from mla_fx.kernels.attention.requests import uniform
from mla_fx.kernels.attention.results import write_lse, write_output
from mla_fx.kernels.attention.schedule import (
    Share,
    find_piece,
    keys_of_share,
    scheduled_share,
    span_of,
    uniform_share,
)
from mla_fx.kernels.attention.softmax import TINY
from mla_fx.kernels.attention.tiles import largest_magnitude
from mla_fx.kernels.attention.workspace import (
    RECORD,
    STATS,
    follow_previous_kernel,
    partials,
    records,
    stats,
)

SCAN_BLOCK = tl.constexpr(512)


@triton.jit
def _attend_to(
    attend: tl.constexpr, a: Arguments, share: Share, scan: tl.tensor, v: tl.constexpr
) -> None:
    if share.first_row < share.request.tokens * v.heads:
        keys = keys_of_share(a, share, scan, v)
        if not v.code_table and not v.shifted and not v.reads_unseen_slots:
            attend(a, share, keys, scan, v)
        else:
            done = code_table_is_e2m1(a, scan % 16) if v.code_table else True
            if done:
                done = attend(a, share, keys, scan, v)
            if not done:
                general: tl.constexpr = v.for_any_values
                attend(a, share, keys, scan, general)


@triton.jit
def for_each_share(attend: tl.constexpr, a: Arguments, scan: tl.tensor, v: tl.constexpr) -> None:
    """Calls `attend` on each of this program's shares. `scan` counts up to SCAN_BLOCK.

    It returns whether its result stands. If not, it is called again with a slower variant.
    """
    follow_previous_kernel(v)
    if v.scheduled:
        worker = tl.program_id(0) // v.gang
        piece, pitch, stop, unit, unit_begin = find_piece(a, worker, scan, v)
        if tl.program_id(0) % v.gang == 0:
            tl.store(records(a, v) + worker * RECORD + 1, 0)  # until it finds a unit to continue
        while unit_begin < stop:
            share = scheduled_share(a, piece, pitch, unit, unit_begin, v)
            if share.begin < share.whole:
                _attend_to(attend, a, share, scan, v)
            unit += 1
            unit_begin += span_of(share.whole, pitch)
    else:
        _attend_to(attend, a, uniform_share(a, v), scan, v)


@triton.jit
def sums_stand(sums: tl.tuple, v: tl.constexpr) -> tl.tensor:
    """Whether the variant's short cuts did no harm."""
    stand = True
    if v.shifted:
        stand = uniform(shift_lost_nothing(sums), v) == 1
    elif v.reads_unseen_slots:
        total = sums[0]
        for i in tl.static_range(1, len(sums)):
            total += sums[i]
        total = tl.sum(tl.sum(total, 1), 0)
        stand = uniform(total == total, v) == 1
    return stand


@triton.jit
def write_share(
    a: Arguments,
    share: Share,
    sums: tl.tuple,
    softmax: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    v: tl.constexpr,
) -> None:
    """The output if the share is a whole unit, and else a partial result."""
    top, total, unit = softmax
    request = share.request
    wanted = share.first_row + rows < request.tokens * v.heads
    if share.end - share.begin == share.whole:
        row = request.first_token * v.heads + share.first_row + rows
        if_empty = tl.where(request.real & v.nan_if_empty, float("nan"), 0.0)
        for i in tl.static_range(v.chunks):
            column = i * v.chunk_columns + columns
            write_output(a, row, column, wanted, sums[i], unit, total, if_empty, v)
        write_lse(a, row, wanted, top, total)
    else:
        largest = tl.maximum(largest_magnitude(sums), TINY)
        row = share.slot * v.rows + rows
        pointer = partials(a) + row.to(tl.int64)[:, None] * v.latent_width
        for i in tl.static_range(v.chunks):
            column = i * v.chunk_columns + columns
            mask = wanted[:, None] & (column < v.latent_width)[None, :]
            tl.store(pointer + column[None, :], sums[i] * (1 / largest)[:, None], mask)
        tl.store(stats(a, v) + row * STATS, top)
        tl.store(stats(a, v) + row * STATS + 1, total)
        tl.store(stats(a, v) + row * STATS + 2, largest * unit)
