"""Any cache as AITER wants it: a list of rows, since its kernels ignore their page size.

AITER needs a key for each token, so a shorter list is padded with its last key, or with row 0.
Every index that comes from a tensor is clamped, so no value can lead AITER out of bounds.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.aiter.arguments import MOST_MASKED_PARTS, STRAY, Arguments
from mla_fx.kernels.attention.requests import clamp

LISTS_A_STEP = tl.constexpr(256)
READ_AHEAD = tl.constexpr(1024)  # row 0 follows the last list, in case AITER reads past it
BEYOND = tl.constexpr(2**30)  # more than any list's keys. In `counts`, it marks a bad page.


class List(NamedTuple):
    """One list, or a block of them."""

    first_token: Any
    tokens: Any
    stray: Any  # no request owns its token
    first_entry: Any  # of the page table
    start: Any  # of its keys
    end: Any
    overlong: Any  # its request's length is more than its pages hold


class Extent(NamedTuple):
    """Where a list lies in AITER's tensors."""

    first_token: Any
    tokens: Any
    begin: Any
    stop: Any
    length: Any  # without padding
    fits: Any


@triton.jit
def _read(pointer: tl.tensor, strides: tl.tuple, position: tl.tensor, most: tl.tensor) -> tl.tensor:
    return clamp(tl.load(pointer + position.to(tl.int64) * strides[0]), 0, most).to(tl.int32)


@triton.jit
def _first_token(a: Arguments, request: tl.tensor) -> tl.tensor:
    if a.ptr.qo_indptr is None:
        token = request * a.size.request_tokens
    else:
        token = _read(a.ptr.qo_indptr, a.stride.qo_indptr, request, a.size.tokens)
    return token


@triton.jit
def _requests_of(a: Arguments, tokens: tl.tensor) -> tl.tensor:
    """A binary search, which is spared where each request has one token."""
    guess = tl.minimum(tokens, a.size.requests - 1)
    right = (_first_token(a, guess) <= tokens) & (tokens < _first_token(a, guess + 1))
    low, high = tl.where(right, guess, 0), tl.where(right, guess, a.size.requests - 1)
    while tl.max(high - low, 0) > 0:
        middle = (low + high + 1) // 2
        reached = _first_token(a, middle) <= tokens
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, tl.maximum(middle - 1, low))
    return low


@triton.jit
def _read_lists(a: Arguments, number: tl.tensor, request: tl.tensor, v: tl.constexpr) -> List:
    if a.ptr.kv_indptr is None:
        first_entry, entries = request * a.size.entries_each, a.size.entries_each
    else:
        first_entry = _read(a.ptr.kv_indptr, a.stride.kv_indptr, request, a.size.entries)
        if a.ptr.kv_stops is None:
            stop = _read(a.ptr.kv_indptr, a.stride.kv_indptr, request + 1, a.size.entries)
        else:
            stop = _read(a.ptr.kv_stops, a.stride.kv_stops, request, a.size.entries)
        entries = tl.maximum(stop - first_entry, 0)
    slots = entries * a.size.page_size + number * 0
    length = slots
    if a.ptr.kv_lens is not None:
        length = _read(a.ptr.kv_lens, a.stride.kv_lens, request, BEYOND)

    first_token, tokens = number * a.size.tokens_each, number * 0 + a.size.tokens_each
    stray = number < 0
    if v.ragged:
        first_token = _first_token(a, request)
        tokens = tl.maximum(_first_token(a, request + 1) - first_token, 0)
    elif v.by_token:
        last_token = _first_token(a, request + 1) - 1
        stray = (number < _first_token(a, request)) | (number > last_token)
        length = tl.where(stray, 0, length - (last_token - number) * v.causal)

    start, end = number * 0, clamp(length, 0, slots)
    if a.ptr.key_ends is not None:
        end = _read(a.ptr.key_ends, a.stride.key_ends, number, end)
    if a.ptr.key_starts is not None:
        start = _read(a.ptr.key_starts, a.stride.key_starts, number, end)
    overlong = (length > slots) & (slots > 0)
    return List(first_token, tokens, stray, first_entry, start, end, overlong)


@triton.jit
def read_list(a: Arguments, number: tl.tensor, v: tl.constexpr) -> List:
    request = number
    if v.by_token and a.ptr.qo_indptr is None:
        request = number // a.size.request_tokens
    elif v.by_token:
        request = tl.sum(_requests_of(a, number + tl.arange(0, 1)), 0)
    return _read_lists(a, number, request, v)


@triton.jit
def _pages(a: Arguments, entry: tl.tensor, wanted: tl.tensor, v: tl.constexpr) -> tl.tuple:
    """Pages that are safe to read, and which of them stand for one outside the pool."""
    page, bad = entry, tl.zeros(entry.shape, tl.int1)
    if a.ptr.kv_indices is not None:
        named = tl.load(a.ptr.kv_indices + entry.to(tl.int64) * a.stride.kv_indices[0], wanted, 0)
        if v.torch_indexing:
            named = tl.where(named < 0, named + a.size.pages, named)
        page = clamp(named, 0, a.size.pages - 1).to(tl.int32)
        bad = page != named
    return page, bad


@triton.jit
def _rows(a: Arguments, own: List, key: tl.tensor, wanted: tl.tensor, v: tl.constexpr) -> tl.tuple:
    page, bad = _pages(a, own.first_entry + key // a.size.page_size, wanted, v)
    row = page * a.size.page_step + key % a.size.page_size * a.size.slot_step
    return tl.where(wanted, row, 0), bad


@triton.jit
def walk_masked_keys(
    a: Arguments, own: List, part: tl.tensor, destination: tl.tensor, v: tl.constexpr
) -> tl.tensor:
    """Counts a part's visible keys, and lists them if there is a destination."""
    first, end, number = own.start, own.end, own.first_token.to(tl.int64)
    if a.ptr.indices is not None:
        first, end = 0, a.size.picks
    share = tl.cdiv(end - first, a.size.parts)
    base = first + part * share
    stop = tl.minimum(base + share, end)
    count, spoilt = part * 0, tl.zeros([v.keys], tl.int32)
    while base < stop:
        key = base + tl.arange(0, v.keys)
        shown = key < stop
        if a.ptr.visible is not None:
            offset = number * a.stride.visible[0] + key * a.stride.visible[3]
            shown = tl.load(a.ptr.visible + offset, shown, 0) != 0
        if a.ptr.indices is not None:
            offset = number * a.stride.indices[0] + key * a.stride.indices[1]
            pick = tl.load(a.ptr.indices + offset, shown, -1)
            shown = (pick >= own.start) & (pick < own.end)
            key = pick.to(tl.int32)
        row, bad = _rows(a, own, key, shown, v)
        if destination is not None:
            tl.store(destination + count + tl.cumsum(shown.to(tl.int32), 0) - 1, row, shown)
        count += tl.sum(shown.to(tl.int32), 0)
        spoilt |= bad.to(tl.int32)
        base += v.keys
    return count + tl.max(spoilt, 0) * BEYOND


@triton.jit
def _counts(a: Arguments, first: tl.tensor, part: tl.tensor) -> tl.tensor:
    return tl.load(a.made.counts + first * a.size.parts + part, part < a.size.parts, 0)


@triton.jit
def locate(a: Arguments, own: List, number: tl.tensor, part: tl.tensor, v: tl.constexpr) -> Extent:
    """Each CTA adds up the lists before its own, which is quicker than waiting for another."""
    keys, tokens = tl.zeros([LISTS_A_STEP], tl.int64), tl.zeros([LISTS_A_STEP], tl.int64)
    overlong, parts = tl.zeros([LISTS_A_STEP], tl.int32), tl.arange(0, MOST_MASKED_PARTS)
    base = number * 0
    while base < number:
        earlier = tl.minimum(base + tl.arange(0, LISTS_A_STEP), number)
        if v.masked:
            lengths = tl.sum(_counts(a, earlier[:, None], parts[None, :]) % BEYOND, 1)
        else:
            others = _read_lists(a, earlier, _requests_of(a, earlier) if v.by_token else earlier, v)
            lengths = tl.maximum(others.end - others.start, others.tokens)
            tokens += tl.where(earlier < number, others.tokens, 0)
            overlong |= others.overlong.to(tl.int32)
        keys += tl.where(earlier < number, tl.maximum(lengths, 1), 0)
        base += LISTS_A_STEP

    first_token, own_tokens, length = own.first_token, own.tokens, own.end - own.start
    if v.ragged:
        first_token = tl.minimum(tl.sum(tokens, 0), a.size.tokens).to(tl.int32)
        own_tokens = tl.minimum(own_tokens, a.size.tokens - first_token)
    if v.masked:
        length = tl.sum(_counts(a, number, parts) % BEYOND, 0)
    before, size = tl.sum(keys, 0), tl.maximum(tl.maximum(length, own.tokens), 1)
    # Lists that outgrow their room are cut, but keep a key for each token.
    limit = a.size.slots + first_token + number
    begin = tl.minimum(before, limit).to(tl.int32)
    stop = tl.minimum(before + size, limit + own_tokens + 1).to(tl.int32)

    if (part == 0) & (number == a.size.lists - 1):
        if a.made.lists_fit is not None:
            tl.store(a.made.lists_fit, (before + size == stop).to(tl.int32))
        if a.made.lengths_fit is not None:
            tl.store(a.made.lengths_fit, 1 - (tl.max(overlong, 0) | own.overlong.to(tl.int32)))
    return Extent(first_token, own_tokens, begin, stop, length, stop - begin == size)


@triton.jit
def write_list(
    a: Arguments, own: List, at: Extent, number: tl.tensor, part: tl.tensor, v: tl.constexpr
) -> None:
    step = tl.arange(0, v.keys)
    if v.masked:
        parts = tl.arange(0, MOST_MASKED_PARTS)
        before = tl.sum(tl.where(parts < part, _counts(a, number, parts) % BEYOND, 0), 0)
        walk_masked_keys(a, own, part, a.made.kv_indices + at.begin + before, v)
        tl.store(a.made.kv_indices + at.begin, 0, at.length == 0)
    else:
        base = part * v.keys
        while base < at.stop - at.begin:
            place = at.begin + base + step
            key = own.start + clamp(at.length - 1, 0, base + step)
            row, _ = _rows(a, own, key, (place < at.stop) & (key < own.end), v)
            tl.store(a.made.kv_indices + place, row, place < at.stop)
            base += a.size.parts * v.keys

    if part == 0:
        is_last = number == a.size.lists - 1
        if is_last:
            ahead = at.stop + tl.arange(0, READ_AHEAD)
            tl.store(a.made.kv_indices + ahead, 0, ahead < a.size.room)
        if a.made.kv_indptr is not None:
            tl.store(a.made.kv_indptr + number, at.begin)
            tl.store(a.made.kv_indptr + number + 1, at.stop, is_last)
        if v.ragged:
            tl.store(a.made.qo_indptr + number, at.first_token)
            tl.store(a.made.qo_indptr + number + 1, at.first_token + at.tokens, is_last)
            if is_last:
                _mark_strays(a, own.first_token + own.tokens, v)


@triton.jit
def _mark_strays(a: Arguments, owned_end: tl.tensor, v: tl.constexpr) -> None:
    base = owned_end * 0
    owned_start = _first_token(a, base)
    while base < a.size.tokens:
        token = base + tl.arange(0, v.keys)
        stray = (token < owned_start) | ((token >= owned_end) & (token < a.size.tokens))
        tl.store(a.made.places + token, STRAY, stray)
        base += v.keys


@triton.jit
def keys_before_a_bad_page(
    a: Arguments, own: List, number: tl.tensor, v: tl.constexpr
) -> tl.tensor:
    if v.masked:
        bad = tl.max(_counts(a, number, tl.arange(0, MOST_MASKED_PARTS)), 0) >= BEYOND
        found = tl.where(bad, 0, BEYOND)
    elif a.ptr.kv_indices is None:
        found = number * 0 + BEYOND
    else:
        base, stop = own.start // a.size.page_size, tl.cdiv(own.end, a.size.page_size)
        keys = tl.full([2 * v.keys], BEYOND, tl.int32)
        while base < stop:
            entry = base + tl.arange(0, 2 * v.keys)
            _, outside = _pages(a, own.first_entry + entry, entry < stop, v)
            keys = tl.minimum(keys, tl.where(outside, entry * a.size.page_size - own.start, BEYOND))
            base += 2 * v.keys
        found = tl.min(keys, 0)
    return found
