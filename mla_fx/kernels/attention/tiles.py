"""Finds and reads tiles of the queries and of the cache.

The latent part is cut into chunks of columns, and the rope part is one more. A chunk of a
quantized cache has one plane for each value of a word. The queries are cut into the same planes,
so the products need no shuffle of the cache.
"""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.formats import QUERY_SHIFT, SHIFT, decode_e4m3
from mla_fx.kernels.attention.requests import clamp, keys_of_token, page_named, read_entry
from mla_fx.kernels.attention.schedule import Keys, WorkItem
from mla_fx.kernels.attention.softmax import Rows


@triton.jit
def split_planes(x: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """Plane i has columns i, i + count, ..."""
    planes: tl.tuple = (x,)
    if count > 1:
        planes = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    if count > 2:
        even, odd = split_planes(planes[0], 2), split_planes(planes[1], 2)
        planes = (even[0], odd[0], even[1], odd[1])
    return planes


@triton.jit
def join_planes(planes: tl.tuple, v: tl.constexpr) -> tl.tuple:
    """The chunks that the planes were cut from."""
    chunks: tl.tuple = ()
    for i in tl.static_range(0, len(planes), v.planes):
        if v.planes == 1:
            chunks += (planes[i],)
        elif v.planes == 2:
            chunks += (tl.interleave(planes[i], planes[i + 1]),)
        else:
            even = tl.interleave(planes[i], planes[i + 2])
            chunks += (tl.interleave(even, tl.interleave(planes[i + 1], planes[i + 3])),)
    return chunks


@triton.jit
def columns_of(
    rows: tl.tensor,
    stride: tl.tensor,
    wanted: tl.tensor,
    offsets: tl.tensor,
    chunk: tl.constexpr,
    width: tl.constexpr,
) -> tl.tuple:
    """Pointers to a chunk of the rows, and the mask for their load."""
    column = (offsets + chunk * offsets.shape[0])[None, :]
    mask = wanted[:, None]
    if (chunk + 1) * offsets.shape[0] > width:
        mask &= column < width
    return rows[:, None] + column * stride, mask


@triton.jit
def _read_query(
    pointer: tl.tensor,
    strides: tl.tuple,
    rows: Rows,
    offsets: tl.tensor,
    chunk: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    pointer += rows.token * strides[0] + rows.head * strides[1]
    pointer, mask = columns_of(pointer, strides[2], rows.head >= 0, offsets, chunk, width)
    return tl.load(pointer, mask, 0)


@triton.jit
def read_queries(
    a: Arguments, rows: Rows, columns: tl.tensor, rope_columns: tl.tensor, v: tl.constexpr
) -> tl.tuple:
    """Their chunks. Nothing here waits for the loads."""
    chunks: tl.tuple = ()
    for i in tl.static_range(v.chunks):
        q = _read_query(a.ptr.q_latent, a.stride.q_latent, rows, columns, i, v.latent_width)
        chunks += (q,)
    if v.rope_width > 0:
        q = _read_query(a.ptr.q_rope, a.stride.q_rope, rows, rope_columns, 0, v.rope_width)
        chunks += (q,)
    return chunks


@triton.jit
def query_planes(chunks: tl.tuple, rows: Rows, v: tl.constexpr) -> tl.tuple:
    """The planes of all chunks, and the factor by which each row's scores come out too small."""
    if v.q_format != "float":
        chunks = [decode_e4m3(chunk, v.q_format) for chunk in chunks]
    factor = (rows.head * 0 + 1).to(tl.float32)
    if chunks[0].dtype == tl.bfloat16 and v.dot_dtype == tl.float16:
        # FP8 unpacks to fp16, so a power of two moves each row's largest value to 2^14.
        largest = largest_magnitude(chunks[: v.chunks])
        if v.rope_width > 0:
            largest = tl.maximum(largest, largest_magnitude(chunks[v.chunks :]))
        exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23 & 255) - 14, 1)
        factor = (exponent << 23).to(tl.float32, bitcast=True)
        inverse = (254 - exponent << 23).to(tl.float32, bitcast=True)
        chunks = [chunk.to(tl.float32) * inverse[:, None] for chunk in chunks]
    if v.shifted:  # so queries overflow before they are large enough to miss a vanished key
        chunks = [chunk.to(tl.float32) * QUERY_SHIFT for chunk in chunks]
        factor *= SHIFT / QUERY_SHIFT
    planes: tl.tuple = ()
    for i in tl.static_range(len(chunks)):
        q = chunks[i].to(v.dot_dtype)
        if v.keys_in_pairs:
            q = q.reshape(q.shape[0], q.shape[1] // 4, 2, 2).permute(0, 1, 3, 2).reshape(q.shape)
        planes += split_planes(q, v.planes)
    return planes, factor


@triton.jit
def largest_magnitude(chunks: tl.tuple) -> tl.tensor:
    """Of each row."""
    largest = tl.abs(chunks[0].to(tl.float32))
    for i in tl.static_range(1, len(chunks)):
        largest = tl.maximum(largest, tl.abs(chunks[i].to(tl.float32)))
    return tl.max(largest, 1)


@triton.jit
def _page_size(a: Arguments, v: tl.constexpr) -> tl.tensor:
    return tl.cast(v.page_size if v.page_size > 0 else a.size.page_size, tl.uint32)


@triton.jit
def first_key_of(keys: Keys, step: tl.tensor, v: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(keys.first + step * v.keys, v.keys)


@triton.jit
def _seen_by_some_row(
    a: Arguments, item: WorkItem, keys: Keys, key: tl.tensor, v: tl.constexpr
) -> tl.tensor:
    """One row at a time, which is slow but suits any layout of `key`."""
    request, seen = item.request, key < 0
    for row in range(item.first_row, tl.minimum(item.first_row + v.rows, request.tokens * v.heads)):
        start, end = keys_of_token(a, request, row // v.heads, v)
        sees = (key >= start) & (key < tl.minimum(end, keys.end))
        if a.ptr.bias is not None:
            strides = a.stride.bias
            pointer = a.ptr.bias + request.number.to(tl.int64) * strides[0]
            pointer += row // v.heads * strides[1] + row % v.heads * strides[2]
            sees &= tl.load(pointer + key * strides[3], sees, 0) != float("-inf")
        seen |= sees
    return seen


@triton.jit
def look_up(
    a: Arguments,
    item: WorkItem,
    keys: Keys,
    first_key: tl.tensor,
    offsets: tl.tensor,
    v: tl.constexpr,
) -> tl.tuple:
    """The table entries and the bias of the keys `first_key + offsets`, as they lie in memory.

    Nothing here waits for the loads, so they can be started a step before `find_slots`.
    """
    request, key = item.request, first_key + offsets
    if v.one_page_each:
        page = read_entry(a, request.first_entry, first_key < keys.end)
    elif v.page_size >= v.keys:  # both are powers of two, so one entry serves the tile
        page = read_entry(a, request.first_entry + first_key // v.page_size, first_key < keys.end)
    else:
        entry = request.first_entry + (key.to(tl.uint32) // _page_size(a, v)).to(tl.int32)
        page = read_entry(a, entry, key < keys.end)
    bias = 0.0
    if a.ptr.bias is not None and not v.bias_by_row:
        pointer = a.ptr.bias + request.number.to(tl.int64) * a.stride.bias[0]
        bias = tl.load(pointer + key * a.stride.bias[3], key < keys.end, 0)
    if v.masked_by_row and v.any_values:
        bias = tl.where(_seen_by_some_row(a, item, keys, key, v), bias, float("-inf"))
    return page, bias


@triton.jit
def find_slots(
    a: Arguments,
    keys: Keys,
    first_key: tl.tensor,
    offsets: tl.tensor,
    looked_up: tl.tuple,
    v: tl.constexpr,
) -> tl.tuple:
    """Each key's page and slot, and whether some row sees it, as far as all rows agree.

    A slot is the sum of a scalar and a vector, so that addresses are constant offsets from one.
    """
    page, bias = looked_up
    key = first_key + offsets
    if v.one_page_each:
        slot = first_key.to(tl.int64), offsets
    elif v.page_size >= v.keys:
        slot = (first_key % v.page_size).to(tl.int64), offsets
    else:
        slot = 0, (key.to(tl.uint32) % _page_size(a, v)).to(tl.int64)
    page = clamp(page_named(a, page, v), 0, a.size.pages - 1).to(tl.uint32).to(tl.int64)
    seen = offsets < keys.end - first_key
    if (a.ptr.bias is not None and not v.bias_by_row) or (v.masked_by_row and v.any_values):
        seen &= bias != float("-inf")
    if a.ptr.key_starts is not None:
        seen &= key >= keys.start
    return (page, slot[0], slot[1]), seen


@triton.jit
def _at_slots(pointer: tl.tensor, strides: tl.tuple, slots: tl.tuple) -> tl.tensor:
    page, first_slot, offsets = slots
    return pointer + (page * strides[0] + first_slot * strides[1]) + offsets * strides[1]


@triton.jit
def words_of_chunk(
    a: Arguments,
    slots: tl.tuple,
    seen: tl.tensor,
    offsets: tl.tensor,
    chunk: tl.constexpr,
    v: tl.constexpr,
) -> tl.tuple:
    """Pointers and their mask. Slots that no row sees are not read, and count as zero."""
    rope: tl.constexpr = chunk == v.chunks
    pool = a.ptr.rope if rope else a.ptr.latent
    strides = a.stride.rope if rope else a.stride.latent
    if v.cache_format != "float":
        pool = pool.to(tl.pointer_type(v.word_dtype))
    width: tl.constexpr = (v.rope_width if rope else v.latent_width) // v.planes
    rows = _at_slots(pool, strides, slots)
    return columns_of(rows, strides[2], seen, offsets, chunk % v.chunks, width)


@triton.jit
def read_block_scales(
    a: Arguments,
    slots: tl.tuple,
    seen: tl.tensor,
    offsets: tl.tensor,
    chunk: tl.constexpr,
    v: tl.constexpr,
) -> tl.tensor:
    """The E8M0 bytes of a chunk, [keys, blocks]."""
    rope: tl.constexpr = chunk == v.chunks
    pool = a.ptr.rope_scale if rope else a.ptr.latent_scale
    strides = a.stride.rope_scale if rope else a.stride.latent_scale
    width: tl.constexpr = (v.rope_width if rope else v.latent_width) // 32
    rows = _at_slots(pool, strides, slots)
    pointers, mask = columns_of(rows, strides[2], seen, offsets, chunk % v.chunks, width)
    return tl.load(pointers, mask, 0)


@triton.jit
def _read_scale(
    pointer: tl.tensor, strides: tl.tuple, slots: tl.tuple, seen: tl.tensor, kind: tl.constexpr
) -> tl.tensor:
    scale = 1.0
    if kind == "token":
        scale = tl.load(_at_slots(pointer, strides, slots), seen, 0).to(tl.float32)[None, :]
    elif kind == "tensor":
        scale = tl.load(pointer).to(tl.float32)
    return scale


@triton.jit
def read_scales(a: Arguments, slots: tl.tuple, seen: tl.tensor, v: tl.constexpr) -> tl.tuple:
    """The factors on the latent and the rope scores."""
    latent = _read_scale(a.ptr.latent_scale, a.stride.latent_scale, slots, seen, v.latent_scale)
    return latent, _read_scale(a.ptr.rope_scale, a.stride.rope_scale, slots, seen, v.rope_scale)
