"""Finds and reads tiles of the queries and of the cache.

The latent part is cut into chunks of columns, and the rope part is one more. A chunk of a
quantized cache has one plane for each value of a word. The queries are cut into the same planes,
so the products need no shuffle of the cache.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.planes import QUERY_SHIFT, SHIFT
from mla_fx.kernels.attention.requests import (
    clamp,
    is_key,
    keys_of_token,
    page_named,
    read_entry,
    read_picks,
)
from mla_fx.kernels.attention.schedule import WorkItem
from mla_fx.kernels.attention.softmax import Rows
from mla_fx.kernels.common.unpack import decode_e4m3


class Slots(NamedTuple):
    """A slot is the sum of a scalar and a vector, so that addresses are offsets from one."""

    page: Any
    first: Any
    offsets: Any
    seen: Any  # by some row, as far as all rows agree. Other slots are not read, and count as zero.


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
def join_planes(planes: tl.tuple, count: tl.constexpr) -> tl.tuple:
    """The chunks that the planes were cut from."""
    chunks: tl.tuple = ()
    for i in tl.static_range(0, len(planes), count):
        if count == 1:
            chunks += (planes[i],)
        elif count == 2:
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
    step: tl.constexpr = 1,
) -> tl.tuple:
    """Pointers to every `step`th column of a chunk of the rows, and the mask for their load."""
    column = (offsets + chunk * offsets.shape[0])[None, :] * step
    mask = wanted[:, None]
    if (chunk + 1) * offsets.shape[0] * step > width:
        mask &= column < width
    return rows[:, None] + column * stride, mask


@triton.jit
def read_queries(
    a: Arguments, rows: Rows, columns: tl.tensor, rope_columns: tl.tensor, v: tl.constexpr
) -> tl.tuple:
    """Their chunks. Nothing here waits for the loads."""
    chunks: tl.tuple = ()
    for i in tl.static_range(v.chunks + (v.rope_width > 0)):
        strides = a.stride.q_rope if i == v.chunks else a.stride.q_latent
        q = a.ptr.q_rope if i == v.chunks else a.ptr.q_latent
        q += rows.token * strides[0] + rows.head * strides[1]
        offsets = rope_columns if i == v.chunks else columns
        q, mask = columns_of(
            q,
            strides[2],
            rows.head >= 0,
            offsets,
            i % v.chunks,
            v.rope_width if i == v.chunks else v.latent_width,
        )
        chunks += (tl.load(q, mask, 0),)
    return chunks


@triton.jit
def scaled_queries(chunks: tl.tuple, rows: Rows, v: tl.constexpr) -> tl.tuple:
    """The chunks as the products take them, and the factor by which scores come out too small."""
    if v.query.bits == 8:
        chunks = [decode_e4m3(chunk, v.query.element) for chunk in chunks]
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
    return [chunk.to(v.dot_dtype) for chunk in chunks], factor


@triton.jit
def query_planes(loaded: tl.tuple, rows: Rows, v: tl.constexpr) -> tl.tuple:
    """The planes of all `scaled_queries`, and their factor."""
    chunks, factor = scaled_queries(loaded, rows, v)
    planes: tl.tuple = ()
    for i in tl.static_range(len(chunks)):
        q = chunks[i]
        if v.keys_in_pairs and (i < v.chunks or v.rope_planes > 1):
            q = q.reshape(q.shape[0], q.shape[1] // 4, 2, 2).permute(0, 1, 3, 2).reshape(q.shape)
        planes += split_planes(q, v.rope_planes if i == v.chunks else v.planes)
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
def first_key_of(item: WorkItem, step: tl.tensor, v: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(item.keys.first + step * v.keys, v.keys)


@triton.jit
def tiles_of(item: WorkItem, v: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(item.keys.end - item.keys.first, v.keys), 0)


@triton.jit
def _seen_by_some_row(a: Arguments, item: WorkItem, key: tl.tensor, v: tl.constexpr) -> tl.tensor:
    """One row at a time, which is slow but suits any layout of `key`."""
    request, seen = item.request, key < 0
    for row in range(item.first_row, tl.minimum(item.first_row + v.rows, request.tokens * v.heads)):
        start, end = keys_of_token(a, request, row // v.heads, v)
        sees = (key >= start) & (key < tl.minimum(end, item.keys.end))
        if a.ptr.bias is not None:
            strides = a.stride.bias
            pointer = a.ptr.bias + request.number.to(tl.int64) * strides[0]
            pointer += row // v.heads * strides[1] + row % v.heads * strides[2]
            sees &= tl.load(pointer + key * strides[3], sees, 0) != float("-inf")
        seen |= sees
    return seen


@triton.jit
def look_up(a: Arguments, item: WorkItem, tile: tl.tuple, v: tl.constexpr) -> tl.tuple:
    """The table entries or picks, and the bias, of a tile: a first key and offsets from it.

    Nothing here waits for the loads, so they can be started a step before `find_slots`.
    """
    request, first_key, key = item.request, tile[0], tile[0] + tile[1]
    if v.sparse:
        page = read_picks(a, request, key, key < item.keys.end)
    elif (
        v.one_page_each or v.page_size >= v.keys
    ):  # both are powers of two: one entry serves a tile
        nth = 0 if v.one_page_each else first_key // v.page_size
        page = read_entry(a, request.first_entry + nth, first_key < item.keys.end)
    else:
        entry = request.first_entry + (key.to(tl.uint32) // _page_size(a, v)).to(tl.int32)
        page = read_entry(a, entry, key < item.keys.end)
    bias = 0.0
    if a.ptr.bias is not None and not v.bias_by_row:
        pointer = a.ptr.bias + request.number.to(tl.int64) * a.stride.bias[0]
        bias = tl.load(pointer + key * a.stride.bias[3], key < item.keys.end, 0)
    if v.masked_by_row and v.any_values:
        bias = tl.where(_seen_by_some_row(a, item, key, v), bias, float("-inf"))
    return page, bias


@triton.jit
def key_bias(item: WorkItem, found: tl.tuple, v: tl.constexpr) -> tl.tensor:
    """Of a tile that was looked up."""
    pick, bias = found
    return tl.where(is_key(item.request, pick), bias, float("-inf")) if v.sparse else bias


@triton.jit
def find_slots(
    a: Arguments, item: WorkItem, tile: tl.tuple, found: tl.tuple, v: tl.constexpr
) -> Slots:
    first_key, offsets = tile
    page, bias = found
    key = first_key + offsets
    seen = offsets < item.keys.end - first_key
    if v.sparse:
        seen = is_key(item.request, page)
        pick, entry = tl.where(seen, page, 0).to(tl.uint32), item.request.first_entry
        if v.one_page_each:
            page, slot = read_entry(a, entry, True), (0, pick.to(tl.int64))
        else:
            page = read_entry(a, entry + (pick // _page_size(a, v)).to(tl.int32), seen)
            slot = 0, (pick % _page_size(a, v)).to(tl.int64)
    elif v.one_page_each:
        slot = first_key.to(tl.int64), offsets
    elif v.page_size >= v.keys:
        slot = (first_key % v.page_size).to(tl.int64), offsets
    else:
        slot = 0, (key.to(tl.uint32) % _page_size(a, v)).to(tl.int64)
    page = clamp(page_named(a, page, v), 0, a.size.pages - 1).to(tl.uint32).to(tl.int64)
    if (a.ptr.bias is not None and not v.bias_by_row) or (v.masked_by_row and v.any_values):
        seen &= bias != float("-inf")
    if a.ptr.key_starts is not None and not v.sparse:
        seen &= key >= item.keys.start
    return Slots(page, slot[0], slot[1], seen)


@triton.jit
def _at_slots(pointer: tl.tensor, strides: tl.tuple, slots: Slots) -> tl.tensor:
    pointer += slots.page * strides[0] + slots.first * strides[1]
    return pointer + slots.offsets * strides[1]


@triton.jit
def words_of_chunk(
    a: Arguments,
    slots: Slots,
    offsets: tl.tensor,
    chunk: tl.constexpr,
    v: tl.constexpr,
    step: tl.constexpr = 1,
) -> tl.tuple:
    """Pointers and their mask."""
    rope: tl.constexpr = chunk == v.chunks
    pool = a.ptr.rope_cache if rope else a.ptr.latent_cache
    strides = a.stride.rope_cache if rope else a.stride.latent_cache
    if (v.rope.bits if rope else v.latent.bits) <= 8:
        pool = pool.to(tl.pointer_type(v.word_dtype))
    width: tl.constexpr = v.rope_width // v.rope_planes if rope else v.latent_width // v.planes
    rows = _at_slots(pool, strides, slots)
    return columns_of(rows, strides[2], slots.seen, offsets, chunk % v.chunks, width, step)


@triton.jit
def read_block_scales(
    a: Arguments, slots: Slots, offsets: tl.tensor, chunk: tl.constexpr, v: tl.constexpr
) -> tl.tensor:
    """Those of a chunk as they are stored, [keys, blocks]."""
    rope: tl.constexpr = chunk == v.chunks
    pool = a.ptr.rope_scale if rope else a.ptr.latent_scale
    strides = a.stride.rope_scale if rope else a.stride.latent_scale
    width: tl.constexpr = v.rope_width // v.rope.block if rope else v.latent_width // v.latent.block
    rows = _at_slots(pool, strides, slots)
    pointers, mask = columns_of(rows, strides[2], slots.seen, offsets, chunk % v.chunks, width)
    return tl.load(pointers, mask, 0)


@triton.jit
def _read_scale(
    pointer: tl.tensor, strides: tl.tuple, slots: Slots, kind: tl.constexpr
) -> tl.tensor:
    scale = 1.0
    if kind == "token":
        scale = tl.load(_at_slots(pointer, strides, slots), slots.seen, 0).to(tl.float32)[None, :]
    elif kind == "tensor":
        scale = tl.load(pointer).to(tl.float32)
    return scale


@triton.jit
def read_scales(a: Arguments, slots: Slots, v: tl.constexpr) -> tl.tuple:
    """The factors on the latent and the rope scores."""
    latent = _read_scale(a.ptr.latent_scale, a.stride.latent_scale, slots, v.latent.group)
    GROUP: tl.constexpr = None if v.one_scale else v.rope.group
    return latent, _read_scale(a.ptr.rope_scale, a.stride.rope_scale, slots, GROUP)


@triton.jit
def read_token_scales(a: Arguments, slots: Slots, v: tl.constexpr) -> tl.tuple:
    """Those of `read_scales` that vary over the keys, as vectors."""
    scales: tl.tuple = ()
    if v.latent.group == "token":
        scales += (
            tl.load(_at_slots(a.ptr.latent_scale, a.stride.latent_scale, slots), slots.seen, 0),
        )
    if v.rope.group == "token" and not v.one_scale:
        scales += (tl.load(_at_slots(a.ptr.rope_scale, a.stride.rope_scale, slots), slots.seen, 0),)
    return scales
