"""Where a request's rows and keys lie.

A row is a token and a head. A Q tile is `q_tile_rows` consecutive rows of one request. Every
index that comes from a tensor is clamped here, so no value can lead a kernel out of bounds.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments

MOST_KEYS = tl.constexpr(2**31 - 2**16)  # leaves room to round up to whole tiles in int32


class Request(NamedTuple):
    number: Any
    real: Any  # false for the tokens before the first request and after the last
    first_token: Any
    tokens: Any
    first_entry: Any  # of the page table
    entries: Any
    length: Any  # int64, as given
    end: Any  # the length, cut to what the pages hold
    start: Any  # with `end`, the keys that a token may pick


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def uniform(x: tl.tensor, v: tl.constexpr) -> tl.tensor:
    """Shows ptxas that a warp agrees on the result of a reduction.

    Else no code after a branch on it gets uniform registers, which wgmma's descriptors need.
    """
    x = tl.cast(x, tl.int32)
    if v.cuda_arch >= 90:
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        x = tl.inline_asm_elementwise(shuffle, "=r,r", [x], tl.int32, False, 1)
    return x


@triton.jit
def _read_index(
    pointer: tl.tensor, strides: tl.tuple, position: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    return clamp(tl.load(pointer + position.to(tl.int64) * strides[0]), low, high).to(tl.int32)


@triton.jit
def first_token_of(a: Arguments, number: tl.tensor) -> tl.tensor:
    """Requests -1 and `requests` own the tokens that qo_indptr leaves out. They have no keys."""
    position = clamp(number, 0, a.size.requests)
    token = _read_index(a.ptr.qo_indptr, a.stride.qo_indptr, position, 0, a.size.tokens)
    return tl.where(number < 0, 0, tl.where(number > a.size.requests, a.size.tokens, token))


@triton.jit
def first_q_tile_of(
    a: Arguments, number: tl.tensor, first_token: tl.tensor, v: tl.constexpr
) -> tl.tensor:
    """One spare Q tile for each ragged request puts this in closed form."""
    if a.ptr.qo_indptr is None:
        q_tile = number * tl.cdiv(a.size.tokens_each * v.heads, v.q_tile_rows)
    else:
        q_tile = first_token * v.heads // v.q_tile_rows + number + 1
    return q_tile


@triton.jit
def _begins_by(a: Arguments, number: tl.tensor, place: tl.tensor, v: tl.constexpr) -> tl.tensor:
    first = first_token_of(a, number)
    if not v.sparse:
        first = first_q_tile_of(a, number, first, v)
    return first <= place


@triton.jit
def find_request(a: Arguments, place: tl.tensor, v: tl.constexpr) -> tl.tensor:
    """The owner of a Q tile, or of a vector of them. Under sparse attention, that of a token.

    Whatever qo_indptr holds, it begins at or before the place, and the next request after it.
    """
    # Where all have as many tokens, as in a decode, this guess leaves nothing to search.
    # Else a vector's guesses have brought qo_indptr into L1, all at once.
    if v.sparse:
        guess = place // tl.maximum(a.size.tokens // a.size.requests, 1)
    else:
        guess = (place * v.q_tile_rows - 1) // (a.size.tokens_each * v.heads + v.q_tile_rows)
    guess = clamp(guess, 0, a.size.requests)
    begun, passed = _begins_by(a, guess, place, v), _begins_by(a, guess + 1, place, v)
    number = tl.where(begun, guess + passed.to(tl.int32), -1)
    after = tl.where(begun, tl.where(passed, a.size.requests, guess) + 1, guess)
    left = after - number
    if len(place.shape) > 0:
        left = uniform(tl.max(left), v)
    while left > 1:
        middle = (number + after) >> 1
        begun = _begins_by(a, middle, place, v)
        number, after = tl.where(begun, middle, number), tl.where(begun, after, middle)
        left -= left >> 1
    return number


@triton.jit
def read_request(a: Arguments, number: tl.tensor) -> Request:
    position = clamp(number, 0, a.size.requests - 1)
    real = position == number
    if a.ptr.qo_indptr is None:
        tokens = a.size.tokens_each if a.ptr.indices is None else a.size.tokens // a.size.requests
        first_token = number * tokens
    else:
        first_token = first_token_of(a, number)
        tokens = tl.maximum(first_token_of(a, number + 1) - first_token, 0)
    if a.ptr.kv_indptr is None:
        first_entry, entries = position * a.size.entries_each, a.size.entries_each
    else:
        total = a.size.entries
        first_entry = _read_index(a.ptr.kv_indptr, a.stride.kv_indptr, position, 0, total)
        if a.ptr.kv_stops is None:
            stop = _read_index(a.ptr.kv_indptr, a.stride.kv_indptr, position + 1, 0, total)
        else:
            stop = _read_index(a.ptr.kv_stops, a.stride.kv_stops, position, 0, total)
        entries = tl.maximum(stop - first_entry, 0)
    entries = tl.where(real, entries, 0)
    held = tl.minimum(entries.to(tl.int64) * a.size.page_size, MOST_KEYS)
    length = held
    if a.ptr.kv_lens is not None:
        length = tl.load(a.ptr.kv_lens + position.to(tl.int64) * a.stride.kv_lens[0])
        length = tl.maximum(length.to(tl.int64), 0)
    end = tl.minimum(length, held).to(tl.int32)
    return Request(number, real, first_token, tokens, first_entry, entries, length, end, end * 0)


@triton.jit
def read_token(a: Arguments, token: tl.tensor, v: tl.constexpr) -> Request:
    """Under sparse attention, a token as a request of its own."""
    if a.ptr.qo_indptr is None:
        number = token // (a.size.tokens // a.size.requests)
    else:
        number = find_request(a, token, v)
    owner = read_request(a, number)
    start, end = _range_of_token(a, owner, token - owner.first_token, v)
    one = token * 0 + 1
    return Request(token, owner.real, token, one, owner.first_entry, owner.entries, end, end, start)


@triton.jit
def keys_of_token(a: Arguments, request: Request, nth: tl.tensor, v: tl.constexpr) -> tl.tuple:
    """The range of keys, or of picks, that the request's nth token sees. `nth` may be a vector."""
    return (request.end * 0, a.size.picks) if v.sparse else _range_of_token(a, request, nth, v)


@triton.jit
def _range_of_token(a: Arguments, request: Request, nth: tl.tensor, v: tl.constexpr) -> tl.tuple:
    start, end = request.end * 0, request.end
    if v.causal:
        end = clamp(request.length - (request.tokens - 1 - nth), 0, end).to(tl.int32)
    token = request.first_token + nth
    if a.ptr.key_ends is not None:
        end = _read_index(a.ptr.key_ends, a.stride.key_ends, token, 0, end)
    if a.ptr.key_starts is not None:
        start = _read_index(a.ptr.key_starts, a.stride.key_starts, token, 0, request.end)
    return start, end


@triton.jit
def keys_of_rows(
    a: Arguments,
    request: Request,
    first_row: tl.tensor,
    rows: tl.constexpr,
    offsets: tl.tensor,
    v: tl.constexpr,
) -> tl.tuple:
    """The least range of keys that holds all that the rows see. `offsets` has at least as many."""
    last_row = tl.minimum(first_row + rows, request.tokens * v.heads) - 1
    if v.sparse or (a.ptr.key_starts is None and a.ptr.key_ends is None):
        start, end = keys_of_token(a, request, last_row // v.heads, v)
    elif v.one_q_tile_each:  # and so one token
        start, end = keys_of_token(a, request, request.tokens * 0, v)
        start, end = tl.where(start < end, start, 0), tl.where(start < end, end, 0)
    else:
        nth = tl.minimum(first_row + offsets, last_row) // v.heads
        starts, ends = keys_of_token(a, request, nth, v)
        end = uniform(tl.max(tl.where(starts < ends, ends, 0)), v)
        start = uniform(tl.minimum(tl.min(tl.where(starts < ends, starts, MOST_KEYS)), end), v)
    return start, end


@triton.jit
def read_entry(a: Arguments, entry: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    if a.ptr.kv_indices is not None:
        entry = tl.load(a.ptr.kv_indices + entry.to(tl.int64) * a.stride.kv_indices[0], wanted, 0)
    return entry


@triton.jit
def page_named(a: Arguments, number: tl.tensor, v: tl.constexpr) -> tl.tensor:
    """The page that a table entry means, which may not exist."""
    if v.torch_indexing:
        number = tl.where(number < 0, number + a.size.pages, number)
    return number


@triton.jit
def read_picks(a: Arguments, request: Request, nth: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    pointer = a.ptr.indices + request.first_token.to(tl.int64) * a.stride.indices[0]
    return tl.load(pointer + nth * a.stride.indices[1], wanted, -1)


@triton.jit
def is_key(request: Request, pick: tl.tensor) -> tl.tensor:
    return (pick >= request.start) & (pick < request.end)
