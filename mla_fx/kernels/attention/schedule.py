"""Which CTA takes which KV tiles: split-KV where shapes fix the work, and else stream-K.

Stream-K numbers the iterations of all Q tiles in a row, and gives each group of CTAs an equal quota
of them. A Q tile that spans several quotas has a split in each. Each CTA works out the Q tiles'
costs. Only where their tokens have ranges of their own does `schedule_kernel`, in a pre-pass.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.requests import (
    clamp,
    find_request,
    first_q_tile_of,
    first_token_of,
    is_key,
    keys_of_rows,
    keys_of_token,
    page_named,
    read_entry,
    read_picks,
    read_request,
    read_token,
    uniform,
)
from mla_fx.kernels.attention.workspace import RECORD, records, schedule
from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait

LEAST_QUOTA = tl.constexpr(2)  # in KV tiles; a smaller split saves less than its merge costs


class WorkItem(NamedTuple):
    """One CTA's split of a Q tile: iterations `begin` to `end` of `whole`."""

    request: Any
    first_row: Any  # within the request
    begin: Any
    end: Any
    whole: Any
    keys: Any  # its `Keys`, from `with_keys`. Before that, under stream-K, its tiles' two ends.
    slot: Any  # for the partial result


class Keys(NamedTuple):
    """The keys of a work item."""

    first: Any  # of its first tile
    start: Any  # of the range that some row sees
    end: Any


@triton.jit
def _cost_of(start: tl.tensor, end: tl.tensor, v: tl.constexpr) -> tl.tuple:
    """A Q tile's cost in iterations, and its first KV tile. One without keys is never split."""
    first_key = start // v.keys * v.keys
    return tl.where(start < end, tl.cdiv(end - first_key, v.keys) + v.start_cost, 1), first_key


@triton.jit
def schedule_kernel(a: Arguments, v: tl.constexpr) -> None:
    """Grid axis 0 is the request, and axis 1 strides over its Q tiles."""
    pdl_wait(v.cuda_arch)
    pdl_launch_dependents(v.cuda_arch)
    number = tl.program_id(0)
    next_token = 0
    if a.ptr.qo_indptr is not None:
        number -= 1
        next_token = first_token_of(a, number + 1)
    request = read_request(a, number)
    first_q_tile = first_q_tile_of(a, number, request.first_token, v)
    next_q_tile = first_q_tile_of(a, number + 1, next_token, v)
    costs, requests, first_keys = schedule(a, v)
    for q_tile in range(first_q_tile + tl.program_id(1), next_q_tile, tl.num_programs(1)):
        first_row = (q_tile - first_q_tile) * v.q_tile_rows
        cost, first_key = 0, 0
        if first_row < request.tokens * v.heads:
            start, end = keys_of_rows(
                a, request, first_row, v.q_tile_rows, tl.arange(0, v.q_tile_rows), v
            )
            cost, first_key = _cost_of(start, end, v)
        tl.store(costs + q_tile, cost)
        tl.store(requests + q_tile, number)
        tl.store(first_keys + q_tile, first_key)


@triton.jit
def read_q_tile(a: Arguments, q_tile: tl.tensor, v: tl.constexpr) -> tl.tuple:
    """The cost, request and first key of a Q tile, or of a vector of them."""
    exists = q_tile < a.size.q_tiles
    q_tile = tl.minimum(q_tile, a.size.q_tiles - 1)
    if v.has_prepass:
        costs, requests, first_keys = schedule(a, v)
        cost, first_key = tl.load(costs + q_tile), tl.load(first_keys + q_tile)
        request = read_request(a, tl.load(requests + q_tile))
    elif a.ptr.qo_indptr is not None:
        request = read_request(a, find_request(a, q_tile, v))
        rows = request.tokens * v.heads
        nth = q_tile - first_q_tile_of(a, request.number, request.first_token, v)
        exists &= nth * v.q_tile_rows < rows  # else it is a spare one
        last_row = tl.minimum((nth + 1) * v.q_tile_rows, rows) - 1
        start, end = keys_of_token(a, request, last_row // v.heads, v)
        cost, first_key = _cost_of(start, end, v)
    else:
        rows = a.size.tokens_each * v.heads
        number, last_row = q_tile, rows - 1
        if not v.one_q_tile_each:
            number = q_tile // tl.cdiv(rows, v.q_tile_rows)
            last_row = (
                tl.minimum((q_tile % tl.cdiv(rows, v.q_tile_rows) + 1) * v.q_tile_rows, rows) - 1
            )
        request = read_request(a, number)
        start, end = keys_of_token(a, request, last_row // v.heads + q_tile * 0, v)
        cost, first_key = _cost_of(start, end, v)
    return tl.where(exists, cost, 0), request, first_key


@triton.jit
def span_of(cost: tl.tensor, even_splits: tl.tensor) -> tl.tensor:
    """The iterations that a Q tile counts for."""
    return tl.where((cost > 0) & (even_splits > 0), even_splits, cost)


@triton.jit
def _partition(a: Arguments, offsets: tl.tensor, v: tl.constexpr) -> tl.tuple:
    """All iterations, a group's quota, and the splits of each Q tile if all have as many, or 0."""
    sums, counts, largest = offsets * 0, offsets * 0, offsets * 0
    for base in range(0, a.size.q_tiles, offsets.shape[0]):
        cost = read_q_tile(a, offsets + base, v)[0]
        sums += cost
        counts += (cost > 0).to(tl.int32)
        largest = tl.maximum(largest, cost)
    total, q_tiles = uniform(tl.sum(sums), v), uniform(tl.sum(counts), v)
    quota = tl.maximum(tl.cdiv(total, a.size.groups), LEAST_QUOTA)
    # Q tiles of much the same cost get a whole number of groups each, so that none starts twice.
    groups_each = tl.maximum(a.size.groups // tl.maximum(q_tiles, 1), 1)
    even_quota = tl.maximum(tl.cdiv(uniform(tl.max(largest), v), groups_each), LEAST_QUOTA)
    even_splits = 0
    if (q_tiles <= a.size.groups) & (even_quota <= quota + quota // 32 + v.start_cost):
        total, quota, even_splits = q_tiles * groups_each, 1, groups_each
    return total, quota, even_splits


@triton.jit
def stream_k_start(a: Arguments, group: tl.tensor, offsets: tl.tensor, v: tl.constexpr) -> tl.tuple:
    """The quota, the even splits, the group's last iteration, its first Q tile and its start."""
    total, quota, even_splits = _partition(a, offsets, v)
    begin = tl.minimum(group * quota, total)
    q_tile, q_tile_begin, base = 0, 0, 0
    # Only qo_indptr makes Q tiles of no cost. Without them, even splits leave nothing to search.
    if (even_splits > 0) & (a.ptr.qo_indptr is None):
        q_tile, q_tile_begin, base = (
            begin // even_splits,
            begin // even_splits * even_splits,
            a.size.q_tiles,
        )
    while (q_tile == base) & (base < a.size.q_tiles):
        span = span_of(read_q_tile(a, offsets + base, v)[0], even_splits)
        passed = q_tile_begin + tl.cumsum(span, 0) <= begin
        q_tile += uniform(tl.sum(passed.to(tl.int32)), v)
        q_tile_begin += uniform(tl.sum(tl.where(passed, span, 0)), v)
        base += offsets.shape[0]
    return quota, even_splits, tl.minimum(begin + quota, total), q_tile, q_tile_begin


@triton.jit
def _split_of(
    cost: tl.tensor, begin: tl.tensor, quota: tl.tensor, even_splits: tl.tensor, v: tl.constexpr
) -> tl.tuple:
    """A Q tile's iterations, and the range of its KV tiles within the quota at `begin`."""
    tiles = tl.maximum(cost - v.start_cost, 0)
    whole, first, stop = cost, begin - v.start_cost, begin + quota - v.start_cost
    if (cost > 0) & (even_splits > 0):  # every group starts once, so they get equal KV tiles
        each = tl.maximum(tl.cdiv(tiles, even_splits), LEAST_QUOTA)
        whole, first, stop = tl.maximum(tl.cdiv(tiles, each), 1), begin * each, (begin + 1) * each
    return whole, clamp(first, 0, tiles), clamp(stop, 0, tiles)


@triton.jit
def stream_k_item(
    a: Arguments,
    quota: tl.tensor,
    even_splits: tl.tensor,
    q_tile: tl.tensor,
    q_tile_begin: tl.tensor,
    v: tl.constexpr,
) -> WorkItem:
    """This CTA's split of a Q tile. A group that continues one tells the combine kernel."""
    group, rank = tl.program_id(0) // v.group_size, tl.program_id(0) % v.group_size
    cost, request, first_key = read_q_tile(a, q_tile, v)
    first_row = (
        q_tile - first_q_tile_of(a, request.number, request.first_token, v)
    ) * v.q_tile_rows
    begin = group * quota - q_tile_begin
    whole, first, stop = _split_of(cost, begin, quota, even_splits, v)
    if (begin > 0) & (begin < whole) & (rank == 0):
        record = records(a, v) + group * RECORD
        tl.store(record, q_tile_begin // quota)
        tl.store(record + 1, (q_tile_begin + whole - 1) // quota - q_tile_begin // quota + 1)
        tl.store(record + 2, request.first_token * v.heads + first_row)
        tl.store(record + 3, request.tokens * v.heads - first_row)
    slot = (2 * group + (begin <= 0).to(tl.int32)) * v.group_size + rank
    end = tl.minimum(begin + quota, whole)
    first_row += rank * v.rows
    tiles = first_key + first * v.keys, first_key + stop * v.keys
    return WorkItem(request, first_row, tl.maximum(begin, 0), end, whole, tiles, slot)


@triton.jit
def split_kv_item(a: Arguments, v: tl.constexpr) -> WorkItem:
    """Each Q tile has the same number of equal splits, and a CTA takes one.

    Neighbours read the same keys, which shares L2. Late rows go first, since under a causal mask
    they take longest.
    """
    q_tiles_each = 1 if v.one_q_tile_each else tl.cdiv(a.size.tokens_each * v.heads, v.rows)
    nth = q_tiles_each - 1 - tl.program_id(0) % q_tiles_each
    split = tl.program_id(0) // q_tiles_each % a.size.splits
    number = tl.program_id(0) // q_tiles_each // a.size.splits
    slot = (number * q_tiles_each + nth) * a.size.splits + split
    request = read_token(a, number, v) if v.sparse else read_request(a, number)
    return WorkItem(request, nth * v.rows, split, split + 1, a.size.splits, split, slot)


@triton.jit
def with_keys(a: Arguments, item: WorkItem, offsets: tl.tensor, v: tl.constexpr) -> WorkItem:
    start, end = keys_of_rows(a, item.request, item.first_row, v.rows, offsets, v)
    if v.stream_k:
        first, stop = item.keys
    else:
        first = start // v.keys * v.keys
        tiles_each = tl.cdiv(tl.cdiv(end - first, v.keys), item.whole)
        stop = first + item.end * tiles_each * v.keys
        first += item.begin * tiles_each * v.keys
    found = Keys(first, tl.maximum(start, first), tl.minimum(end, stop))
    return WorkItem(
        item.request, item.first_row, item.begin, item.end, item.whole, found, item.slot
    )


@triton.jit
def has_bad_page(a: Arguments, item: WorkItem, offsets: tl.tensor, v: tl.constexpr) -> tl.tensor:
    """Whether the item finds a page number out of range; the key loop only clamps them.

    Any split can spoil its Q tile. So under torch_indexing, where unused entries count too, the
    splits divide the entries among them.
    """
    bad = False
    if a.ptr.kv_indices is not None or (v.sparse and v.torch_indexing):
        request = item.request
        if v.sparse:
            first, stop = item.keys.start, item.keys.end
        elif v.torch_indexing:
            first = (request.entries.to(tl.int64) * item.begin // item.whole).to(tl.int32)
            stop = (request.entries.to(tl.int64) * item.end // item.whole).to(tl.int32)
        else:
            first = item.keys.start // a.size.page_size
            stop = tl.where(
                item.keys.start < item.keys.end, (item.keys.end - 1) // a.size.page_size + 1, first
            )
        found = offsets * 0
        # Each step waits for memory, so small pages get long steps. They slow `attend.py` down.
        LOADS: tl.constexpr = 8 if v.gluon and v.page_size < 8 and v.paged and not v.sparse else 1
        for base in range(first, stop, LOADS * offsets.shape[0]):
            for i in tl.static_range(LOADS):
                entry = base + i * offsets.shape[0] + offsets
                wanted = entry < stop
                if v.sparse:
                    pick = read_picks(a, request, entry, wanted)
                    if a.ptr.kv_indices is None:
                        found |= (pick >= request.entries.to(tl.int64) * a.size.page_size).to(
                            tl.int32
                        )
                    entry, wanted = pick.to(tl.int32) // a.size.page_size, is_key(request, pick)
                page = page_named(a, read_entry(a, request.first_entry + entry, wanted), v)
                if a.ptr.kv_indices is not None:
                    found |= ((page < 0) | (page >= a.size.pages)).to(tl.int32)
        bad = tl.max(found, 0) > 0
    return bad
