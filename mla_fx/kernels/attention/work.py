"""What one CTA of an attention kernel works on, and what it does with the result."""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.planes import shift_lost_nothing
from mla_fx.kernels.attention.requests import uniform
from mla_fx.kernels.attention.results import write_lse, write_output
from mla_fx.kernels.attention.schedule import (
    WorkItem,
    span_of,
    split_kv_item,
    stream_k_item,
    stream_k_start,
    with_keys,
)
from mla_fx.kernels.attention.softmax import TINY
from mla_fx.kernels.attention.tiles import largest_magnitude
from mla_fx.kernels.attention.workspace import RECORD, STATS, partials, records, stats
from mla_fx.kernels.common.pdl import pdl_wait
from mla_fx.kernels.common.unpack import table_is_e2m1

SCAN_BLOCK = tl.constexpr(512)


@triton.jit
def _attend_to(
    attend: tl.constexpr, a: Arguments, item: WorkItem, scan: tl.tensor, v: tl.constexpr
) -> None:
    if item.first_row < item.request.tokens * v.heads:
        work = with_keys(a, item, scan, v)
        if not v.code_table and not v.shifted and not v.reads_unseen_slots:
            attend(a, work, scan, v)
        else:
            done = True
            if v.code_table:
                values = tl.load(a.ptr.code_table + scan % 16 * a.stride.code_table[0])
                done = table_is_e2m1(values, scan % 16, 16)
            if done:
                done = attend(a, work, scan, v)
            if not done:
                general: tl.constexpr = v.for_any_values
                attend(a, work, scan, general)


@triton.jit
def for_each_item(attend: tl.constexpr, a: Arguments, scan: tl.tensor, v: tl.constexpr) -> None:
    """Calls `attend` on each of this CTA's work items. `scan` counts up to SCAN_BLOCK.

    It returns whether its result stands. If not, it is called again with a slower variant.
    """
    pdl_wait(v.cuda_arch)
    if v.stream_k:
        group = tl.program_id(0) // v.group_size
        quota, even_splits, stop, q_tile, q_tile_begin = stream_k_start(a, group, scan, v)
        if tl.program_id(0) % v.group_size == 0:
            tl.store(records(a, v) + group * RECORD + 1, 0)  # until it finds a Q tile to continue
        while q_tile_begin < stop:
            item = stream_k_item(a, quota, even_splits, q_tile, q_tile_begin, v)
            if item.begin < item.whole:
                _attend_to(attend, a, item, scan, v)
            q_tile += 1
            q_tile_begin += span_of(item.whole, even_splits)
    else:
        _attend_to(attend, a, split_kv_item(a, v), scan, v)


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
def write_item(
    a: Arguments,
    item: WorkItem,
    sums: tl.tuple,
    softmax: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    v: tl.constexpr,
) -> None:
    """The output if the item is a whole Q tile, and else a partial result."""
    top, total, value_scale = softmax
    request = item.request
    wanted = item.first_row + rows < request.tokens * v.heads
    if item.end - item.begin == item.whole:
        row = request.first_token * v.heads + item.first_row + rows
        if_empty = tl.where(request.real & v.nan_if_empty, float("nan"), 0.0)
        for i in tl.static_range(v.chunks):
            column = i * v.chunk_columns + columns
            write_output(a, row, column, wanted, sums[i], value_scale, total, if_empty, v)
        write_lse(a, row, wanted, top, total, v)
    else:
        largest = tl.maximum(largest_magnitude(sums), TINY)
        row = item.slot * v.rows + rows
        pointer = partials(a) + row.to(tl.int64)[:, None] * v.latent_width
        for i in tl.static_range(v.chunks):
            column = i * v.chunk_columns + columns
            mask = wanted[:, None] & (column < v.latent_width)[None, :]
            tl.store(pointer + column[None, :], sums[i] * (1 / largest)[:, None], mask)
        tl.store(stats(a, v) + row * STATS, top)
        tl.store(stats(a, v) + row * STATS + 1, total)
        tl.store(stats(a, v) + row * STATS + 2, largest * value_scale)
