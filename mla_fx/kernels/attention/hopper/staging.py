"""Moves queries and tiles into shared memory, and results out of the tensor cores' layout."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.schedule import WorkItem
from mla_fx.kernels.attention.softmax import read_rows
from mla_fx.kernels.attention.tiles import (
    Slots,
    find_slots,
    first_key_of,
    look_up,
    query_planes,
    read_queries,
    words_of_chunk,
)
from mla_fx.kernels.attention.work import sums_stand, write_item
from mla_fx.kernels.common.renames import async_load


@gluon.constexpr_function
def row_layout(rows: int, warps: int) -> gl.BlockedLayout:
    """For global memory: eight threads take 128 bytes of a row."""
    along_rows = min(warps, rows // 4)
    return gl.BlockedLayout([1, 8], [4, 8], [along_rows, warps // along_rows], [1, 0])


@gluon.constexpr_function
def product_layout(columns: int, warps: int) -> gl.NVMMADistributedLayout:
    """Each warp group has 64 rows and an equal part of the columns."""
    groups = warps // 4
    return gl.NVMMADistributedLayout([3, 0], [4, groups], [16, columns // groups, 16])


@gluon.constexpr_function
def _tile_layout(columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(2 * columns, 128), 16)


@gluon.jit
def down(size: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, size, gl.SliceLayout(1, layout))


@gluon.jit
def across(size: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, size, gl.SliceLayout(0, layout))


@gluon.jit
def unknown_zero(first_key: gl.tensor) -> gl.tensor:
    """An index for buffers of one tile. Were it a constant, the compiler would work out dozens
    of wgmma descriptors before the loop, and then spill registers to keep them."""
    return first_key >> 31


@gluon.jit
def allocate(
    dtype: gl.constexpr, tiles: gl.constexpr, rows: gl.constexpr, columns: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [tiles, rows, columns], _tile_layout(columns))


@gluon.jit
def in_buffer(x: gl.tensor) -> gl.shared_memory_descriptor:
    buffer = allocate(x.dtype, 1, x.shape[0], x.shape[1])
    buffer.index(0).store(x)
    return buffer


@gluon.jit
def allocate_tiles(tiles: gl.constexpr, v: gl.constexpr) -> gl.tuple:
    """A buffer of words for each chunk."""
    buffers: gl.tuple = ()
    WORD: gl.constexpr = gl.uint16 if v.latent.bits <= 8 else v.dot_dtype
    for _ in gl.static_range(v.chunks):
        buffers += (allocate(WORD, tiles, v.keys, v.chunk_words),)
    if v.rope_width > 0:
        ROPE_WORD: gl.constexpr = gl.uint16 if v.rope.bits <= 8 else v.dot_dtype
        buffers += (allocate(ROPE_WORD, tiles, v.keys, v.rope_words),)
    return buffers


@gluon.jit
def fetch_queries(a: Arguments, item: WorkItem, v: gl.constexpr) -> gl.tuple:
    layout: gl.constexpr = row_layout(v.rows, v.warps)
    rows = read_rows(a, item, down(v.rows, layout), v)
    columns, rope_columns = across(v.chunk_columns, layout), across(v.rope_columns, layout)
    return read_queries(a, rows, columns, rope_columns, v), rows


@gluon.jit
def stage_queries(fetched: gl.tuple, v: gl.constexpr) -> gl.tuple:
    """A buffer for each plane, and the rows' factors."""
    planes, factor = query_planes(fetched[0], fetched[1], v)
    buffers = [in_buffer(plane) for plane in planes]
    hopper.fence_async_shared()
    return buffers, factor


@gluon.jit
def look_up_tile(a: Arguments, item: WorkItem, step: gl.tensor, v: gl.constexpr) -> gl.tuple:
    offsets = down(v.keys, row_layout(v.keys, v.warps))
    return look_up(a, item, (first_key_of(item, step, v), offsets), v)


@gluon.jit
def copy_chunk(
    a: Arguments,
    slots: Slots,
    tile: gl.shared_memory_descriptor,
    chunk: gl.constexpr,
    warps: gl.constexpr,
    v: gl.constexpr,
) -> None:
    """Asynchronously. Slots that no row sees become zeros."""
    pointers, mask = words_of_chunk(
        a, slots, across(tile.shape[1], row_layout(v.keys, warps)), chunk, v
    )
    async_load(tile, pointers, mask)


@gluon.jit
def refill(
    a: Arguments,
    item: WorkItem,
    step: gl.tensor,
    found: gl.tuple,
    buffers: gl.tuple,
    v: gl.constexpr,
) -> None:
    """One group of copies, which is empty past the last tile."""
    if first_key_of(item, step, v) < item.keys.end:
        tile = first_key_of(item, step, v), down(v.keys, row_layout(v.keys, v.warps))
        slots = find_slots(a, item, tile, found, v)
        for i in gl.static_range(len(buffers)):
            copy_chunk(a, slots, buffers[i].index(step % buffers[i].shape[0]), i, v.warps, v)
    hopper.async_copy.commit_group()


@gluon.jit
def write_chunks(
    a: Arguments, item: WorkItem, chunks: gl.tuple, softmax: gl.tuple, v: gl.constexpr
) -> gl.tensor:
    """Returns whether the result stands."""
    layout: gl.constexpr = chunks[0].type.layout
    softmax = [gl.convert_layout(x, gl.SliceLayout(1, layout)) for x in softmax]
    write_item(a, item, chunks, softmax, down(v.rows, layout), across(v.chunk_columns, layout), v)
    return sums_stand(chunks, v)
