"""Shares uneven work equally among the programs, on the device.

Laid end to end, the units' costs form one line, which is cut into equal pieces, one for each
worker. A unit that a cut falls into has several parts. Where the costs follow from the lengths,
each worker works them out; else `schedule_kernel` surveys the units first.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.requests import (
    clamp,
    first_token_of,
    first_unit_of,
    keys_of_rows,
    keys_of_token,
    page_named,
    read_entry,
    read_request,
    uniform,
)
from mla_fx.kernels.attention.workspace import RECORD, follow_previous_kernel, records, schedule

LEAST_PIECE = tl.constexpr(2)  # in tiles; a smaller part saves less than its merge costs


class Share(NamedTuple):
    """One program's part of a unit: the stretch from `begin` to `end` of `whole`."""

    request: Any
    first_row: Any  # within the request
    begin: Any
    end: Any
    whole: Any
    tiles: Any  # with a schedule: the keys at which its tiles begin and end
    slot: Any  # for the partial result


class Keys(NamedTuple):
    """Those of a share."""

    first: Any  # of its first tile
    start: Any  # of the range that some row sees
    end: Any


@triton.jit
def _cost_of(start: tl.tensor, end: tl.tensor, v: tl.constexpr) -> tl.tuple:
    """The cost of a unit, and the first key of its first tile. One without keys is never split."""
    first_key = start // v.keys * v.keys
    return tl.where(start < end, tl.cdiv(end - first_key, v.keys) + v.start_cost, 1), first_key


@triton.jit
def schedule_kernel(a: Arguments, v: tl.constexpr) -> None:
    """Axis 0 is the request, and axis 1 strides over its units."""
    follow_previous_kernel(v)
    if v.cuda_arch >= 90:
        tl.extra.cuda.gdc_launch_dependents()
    number = tl.program_id(0)
    next_token = 0
    if a.ptr.qo_indptr is not None:
        number -= 1
        next_token = first_token_of(a, number + 1)
    request = read_request(a, number)
    first_unit = first_unit_of(a, number, request.first_token, v)
    next_unit = first_unit_of(a, number + 1, next_token, v)
    costs, requests, first_keys = schedule(a, v)
    for unit in range(first_unit + tl.program_id(1), next_unit, tl.num_programs(1)):
        first_row = (unit - first_unit) * v.unit_rows
        cost, first_key = 0, 0
        if first_row < request.tokens * v.heads:
            start, end = keys_of_rows(
                a, request, first_row, v.unit_rows, tl.arange(0, v.unit_rows), v
            )
            cost, first_key = _cost_of(start, end, v)
        tl.store(costs + unit, cost)
        tl.store(requests + unit, number)
        tl.store(first_keys + unit, first_key)


@triton.jit
def read_unit(a: Arguments, unit: tl.tensor, v: tl.constexpr) -> tl.tuple:
    """The cost, request and first key of a unit, or of a vector of them."""
    exists = unit < a.size.units
    unit = tl.minimum(unit, a.size.units - 1)
    if v.surveyed:
        costs, requests, first_keys = schedule(a, v)
        cost, first_key = tl.load(costs + unit), tl.load(first_keys + unit)
        request = read_request(a, tl.load(requests + unit))
    else:
        rows = a.size.tokens_each * v.heads
        number, last_row = unit, rows - 1
        if not v.one_unit_each:
            number = unit // tl.cdiv(rows, v.unit_rows)
            last_row = tl.minimum((unit % tl.cdiv(rows, v.unit_rows) + 1) * v.unit_rows, rows) - 1
        request = read_request(a, number)
        start, end = keys_of_token(a, request, last_row // v.heads + unit * 0, v)
        cost, first_key = _cost_of(start, end, v)
    return tl.where(exists, cost, 0), request, first_key


@triton.jit
def span_of(cost: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """The room that a unit takes on the line."""
    return tl.where((cost > 0) & (pitch > 0), pitch, cost)


@triton.jit
def _cut_line(a: Arguments, offsets: tl.tensor, v: tl.constexpr) -> tl.tuple:
    """The length of the line, of a piece, and the pitch: how many workers each unit has, or 0."""
    sums, counts, largest = offsets * 0, offsets * 0, offsets * 0
    for base in range(0, a.size.units, offsets.shape[0]):
        cost = read_unit(a, offsets + base, v)[0]
        sums += cost
        counts += (cost > 0).to(tl.int32)
        largest = tl.maximum(largest, cost)
    total, units = uniform(tl.sum(sums), v), uniform(tl.sum(counts), v)
    piece = tl.maximum(tl.cdiv(total, a.size.workers), LEAST_PIECE)
    # Units of much the same cost get a whole number of workers each, so that none starts twice.
    workers_each = tl.maximum(a.size.workers // tl.maximum(units, 1), 1)
    padded_piece = tl.maximum(tl.cdiv(uniform(tl.max(largest), v), workers_each), LEAST_PIECE)
    pitch = 0
    if (units <= a.size.workers) & (padded_piece <= piece + piece // 32 + v.start_cost):
        total, piece, pitch = units * workers_each, 1, workers_each
    return total, piece, pitch


@triton.jit
def find_piece(a: Arguments, worker: tl.tensor, offsets: tl.tensor, v: tl.constexpr) -> tl.tuple:
    """A piece's length, the pitch, where the worker's piece ends, its first unit and its start."""
    total, piece, pitch = _cut_line(a, offsets, v)
    begin = tl.minimum(worker * piece, total)
    unit, unit_begin, base = 0, 0, 0
    # Only a survey finds units of no cost. Without them, a pitch leaves nothing to search.
    if (pitch > 0) & (not v.surveyed):
        unit, unit_begin, base = begin // pitch, begin // pitch * pitch, a.size.units
    while (unit == base) & (base < a.size.units):
        span = span_of(read_unit(a, offsets + base, v)[0], pitch)
        passed = unit_begin + tl.cumsum(span, 0) <= begin
        unit += uniform(tl.sum(passed.to(tl.int32)), v)
        unit_begin += uniform(tl.sum(tl.where(passed, span, 0)), v)
        base += offsets.shape[0]
    return piece, pitch, tl.minimum(begin + piece, total), unit, unit_begin


@triton.jit
def _stretch_of(
    cost: tl.tensor, begin: tl.tensor, piece: tl.tensor, pitch: tl.tensor, v: tl.constexpr
) -> tl.tuple:
    """How much of the line a unit fills, and the range of its tiles in the piece at `begin`."""
    tiles = tl.maximum(cost - v.start_cost, 0)
    whole, first, stop = cost, begin - v.start_cost, begin + piece - v.start_cost
    if (cost > 0) & (pitch > 0):  # every worker starts once, so they get equal numbers of tiles
        each = tl.maximum(tl.cdiv(tiles, pitch), LEAST_PIECE)
        whole, first, stop = tl.maximum(tl.cdiv(tiles, each), 1), begin * each, (begin + 1) * each
    return whole, clamp(first, 0, tiles), clamp(stop, 0, tiles)


@triton.jit
def scheduled_share(
    a: Arguments,
    piece: tl.tensor,
    pitch: tl.tensor,
    unit: tl.tensor,
    unit_begin: tl.tensor,
    v: tl.constexpr,
) -> Share:
    """This program's part of a unit. A worker that continues a unit tells the combine kernel."""
    worker, member = tl.program_id(0) // v.gang, tl.program_id(0) % v.gang
    cost, request, first_key = read_unit(a, unit, v)
    first_row = (unit - first_unit_of(a, request.number, request.first_token, v)) * v.unit_rows
    begin = worker * piece - unit_begin
    whole, first, stop = _stretch_of(cost, begin, piece, pitch, v)
    if (begin > 0) & (begin < whole) & (member == 0):
        record = records(a, v) + worker * RECORD
        tl.store(record, unit_begin // piece)
        tl.store(record + 1, (unit_begin + whole - 1) // piece - unit_begin // piece + 1)
        tl.store(record + 2, request.first_token * v.heads + first_row)
        tl.store(record + 3, request.tokens * v.heads - first_row)
    slot = (2 * worker + (begin <= 0).to(tl.int32)) * v.gang + member
    end = tl.minimum(begin + piece, whole)
    first_row += member * v.rows
    tiles = first_key + first * v.keys, first_key + stop * v.keys
    return Share(request, first_row, tl.maximum(begin, 0), end, whole, tiles, slot)


@triton.jit
def uniform_share(a: Arguments, v: tl.constexpr) -> Share:
    """Without a schedule each unit has `splits` equal parts, and a program takes one.

    Neighbours read the same keys, which shares L2. Late rows go first, since under a causal mask
    they take longest.
    """
    units_each = 1 if v.one_unit_each else tl.cdiv(a.size.tokens_each * v.heads, v.rows)
    nth = units_each - 1 - tl.program_id(0) % units_each
    part = tl.program_id(0) // units_each % a.size.splits
    number = tl.program_id(0) // units_each // a.size.splits
    slot = (number * units_each + nth) * a.size.splits + part
    return Share(read_request(a, number), nth * v.rows, part, part + 1, a.size.splits, part, slot)


@triton.jit
def keys_of_share(a: Arguments, share: Share, offsets: tl.tensor, v: tl.constexpr) -> Keys:
    start, end = keys_of_rows(a, share.request, share.first_row, v.rows, offsets, v)
    if v.scheduled:
        first, stop = share.tiles
    else:
        first = start // v.keys * v.keys
        tiles_each = tl.cdiv(tl.cdiv(end - first, v.keys), share.whole)
        stop = first + share.end * tiles_each * v.keys
        first += share.begin * tiles_each * v.keys
    return Keys(first, tl.maximum(start, first), tl.minimum(end, stop))


@triton.jit
def has_bad_page(
    a: Arguments, share: Share, keys: Keys, offsets: tl.tensor, v: tl.constexpr
) -> tl.tensor:
    """Whether the share finds a page number out of range; the key loop only clamps them.

    Any share can spoil its unit. So under torch_indexing, where unused entries count too, the
    shares divide the entries among them.
    """
    bad = False
    if a.ptr.kv_indices is not None:
        request = share.request
        if v.torch_indexing:
            first = (request.entries.to(tl.int64) * share.begin // share.whole).to(tl.int32)
            stop = (request.entries.to(tl.int64) * share.end // share.whole).to(tl.int32)
        else:
            first = keys.start // a.size.page_size
            stop = tl.where(keys.start < keys.end, (keys.end - 1) // a.size.page_size + 1, first)
        found = offsets * 0
        # Each step waits for memory, so small pages get long steps. They slow `attend.py` down.
        LOADS: tl.constexpr = 8 if v.by_hand and v.page_size < 8 and not v.one_page_each else 1
        for base in range(first, stop, LOADS * offsets.shape[0]):
            for i in tl.static_range(LOADS):
                entry = base + i * offsets.shape[0] + offsets
                page = page_named(a, read_entry(a, request.first_entry + entry, entry < stop), v)
                found |= ((page < 0) | (page >= a.size.pages)).to(tl.int32)
        bad = tl.max(found, 0) > 0
    return bad
