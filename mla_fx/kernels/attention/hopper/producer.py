"""The warp group that fills the tiles of `wide.py`: by copying, or by dequantizing."""

# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.hopper.scales import spread_over_blocks
from mla_fx.kernels.attention.hopper.staging import across, copy_chunk, down, row_layout
from mla_fx.kernels.attention.planes import block_scales, unpack
from mla_fx.kernels.attention.schedule import WorkItem
from mla_fx.kernels.attention.tiles import (
    Slots,
    find_slots,
    first_key_of,
    join_planes,
    key_bias,
    look_up,
    read_block_scales,
    read_token_scales,
    tiles_of,
    words_of_chunk,
)
from mla_fx.kernels.common.renames import barrier

WARPS = gl.constexpr(4)
PIECES_AHEAD = gl.constexpr(2)  # of a quantized tile, that wait in registers
PREFETCH_WORDS = gl.constexpr(32)
PREFETCH = gl.constexpr(gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0]))


class Stages(NamedTuple):
    """Two of each. Tile i has stage i % 2."""

    tiles: Any  # for each chunk, of 16-bit values
    by_key: Any  # the bias, the latent's scale and the rope part's, each if it varies over keys
    # mbarriers, for each latent chunk. The rope part goes with the first, and `by_key` with the
    # last. So a tile is scored while it lands, and refilled while it is added up.
    full: Any
    empty: Any


@gluon.constexpr_function
def _word_layout(bits: int) -> gl.BlockedLayout:
    """A thread unpacks 16 values. Four threads a row then store them without bank conflicts."""
    if bits > 8:
        return row_layout(64, WARPS.value)
    return gl.BlockedLayout([1, bits], [8, 4], [WARPS.value, 1], [1, 0])


@gluon.jit
def _tile(item: WorkItem, step: gl.tensor, v: gl.constexpr) -> gl.tuple:
    return first_key_of(item, step, v), down(v.keys, _word_layout(v.latent.bits))


@gluon.jit
def _prefetch(a: Arguments, slots: Slots, v: gl.constexpr) -> None:
    """Into L2. The pieces in registers are too few to hide the latency of DRAM."""
    for i in gl.static_range(v.chunks + (v.rope_width > 0)):
        offsets = across(
            max((v.rope_words if i == v.chunks else v.chunk_words) // PREFETCH_WORDS, 1), PREFETCH
        )
        pointers, mask = words_of_chunk(a, slots, offsets, i, v, PREFETCH_WORDS)
        gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
            "=r,l,r",
            [pointers.to(gl.int64), mask.to(gl.int32)],
            gl.int32,
            False,
            1,
        )


@gluon.jit
def _in_layout(x: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, layout) if len(x.shape) == 1 else x


@gluon.jit
def _fetch_piece(a: Arguments, slots: Slots, piece: gl.constexpr, v: gl.constexpr) -> gl.tuple:
    """Starts the loads of its words and block scales. The rope part comes first."""
    chunk: gl.constexpr = (piece + v.chunks) % (v.chunks + 1) if v.rope_width > 0 else piece
    FORMAT: gl.constexpr = v.rope if chunk == v.chunks else v.latent
    WORDS: gl.constexpr = v.rope_words if chunk == v.chunks else v.chunk_words
    offsets = across(WORDS, _word_layout(v.latent.bits))
    pointers, mask = words_of_chunk(a, slots, offsets, chunk, v)
    words = gl.load(pointers, mask, 0)
    scales = words
    if FORMAT.block > 0:
        BLOCKS: gl.constexpr = WORDS * v.planes // FORMAT.block
        blocks = words.reshape(v.keys, BLOCKS, WORDS // BLOCKS)
        LAYOUT: gl.constexpr = gl.SliceLayout(2, blocks.type.layout)
        ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
        page, places = _in_layout(slots.page, ROWS), _in_layout(slots.offsets, ROWS)
        moved = Slots(page, slots.first, places, _in_layout(slots.seen, ROWS))
        scales = read_block_scales(a, moved, across(BLOCKS, LAYOUT), chunk, v), moved.seen
    return words, scales


@gluon.jit
def _values(a: Arguments, fetched: gl.tuple, format: gl.constexpr, v: gl.constexpr) -> gl.tensor:
    """A piece's columns, in their own order."""
    words, scales = fetched
    if format.block > 0:
        factors = spread_over_blocks(block_scales(scales[0], scales[1], v), words)
    else:
        factors = words
    IN_PAIRS: gl.constexpr = format.element == "float8_e4m3fn"
    planes = unpack(a, words, factors, format, v, IN_PAIRS)
    if format.bits > 8:
        values = planes[0]
    elif IN_PAIRS:  # this moves no register
        halves = [plane.reshape(v.keys, words.shape[1] // 2, 2) for plane in planes]
        pairs = gl.join(halves[0], halves[1]).permute(0, 1, 3, 2)
        values = pairs.reshape(v.keys, 2 * words.shape[1])
    else:
        values = join_planes(planes, v.planes)[0]
    return values


@gluon.jit
def _by_key(
    a: Arguments, item: WorkItem, slots: Slots, found: gl.tuple, v: gl.constexpr
) -> gl.tuple:
    scales = read_token_scales(a, slots, v)
    return (key_bias(item, found, v),) + scales if v.has_key_bias else scales


@gluon.jit
def _await_empty(
    stages: Stages, step: gl.tensor, chunk: gl.constexpr
) -> gl.shared_memory_descriptor:
    mbarrier.wait(stages.empty[chunk].index(step % 2), (step // 2 + 1) % 2)
    return stages.tiles[chunk].index(step % 2)


@gluon.jit
def _hand_over(stages: Stages, step: gl.tensor, chunk: gl.constexpr, by_key: gl.tuple) -> None:
    """What the threads have stored themselves."""
    for i in gl.static_range(len(by_key) if chunk == len(stages.full) - 1 else 0):
        stages.by_key[i].index(step % 2).store(by_key[i].to(gl.float32))
    barrier()
    mbarrier.arrive(stages.full[chunk].index(step % 2))


@gluon.jit
def copy_tiles(a: Arguments, item: WorkItem, stages: Stages, v: gl.constexpr) -> None:
    found = look_up(a, item, _tile(item, 0, v), v)
    for step in range(tiles_of(item, v)):
        slots = find_slots(a, item, _tile(item, step, v), found, v)
        by_key = _by_key(a, item, slots, found, v)
        found = look_up(a, item, _tile(item, step + 1, v), v)
        for chunk in gl.static_range(v.chunks):
            tile = _await_empty(stages, step, chunk)
            if chunk == 0 and v.rope_width > 0:
                copy_chunk(a, slots, stages.tiles[v.chunks].index(step % 2), v.chunks, WARPS, v)
            copy_chunk(a, slots, tile, chunk, WARPS, v)
            hopper.async_copy.mbarrier_arrive(
                stages.full[chunk].index(step % 2), increment_count=False
            )
        if len(by_key) > 0:
            _hand_over(stages, step, v.chunks - 1, by_key)


@gluon.jit
def dequantize_tiles(a: Arguments, item: WorkItem, stages: Stages, v: gl.constexpr) -> None:
    """In pieces that are smaller than the chunks, to fit the registers."""
    small: gl.constexpr = v.in_pieces
    COLUMNS: gl.constexpr = small.chunk_columns
    EACH: gl.constexpr = v.chunk_columns // COLUMNS
    ROPE: gl.constexpr = min(v.rope_width, 1)
    ahead = down(v.keys, PREFETCH)
    found = look_up(a, item, _tile(item, 0, v), v)
    following = look_up(a, item, (first_key_of(item, 1, v), ahead), v)
    for step in range(tiles_of(item, v)):
        slots = find_slots(a, item, _tile(item, step, v), found, v)
        by_key = _by_key(a, item, slots, found, v)
        fetched: gl.tuple = ()
        for i in gl.static_range(min(PIECES_AHEAD, ROPE + small.chunks)):
            fetched += (_fetch_piece(a, slots, i, small),)
        next_key = first_key_of(item, step + 1, v)
        _prefetch(a, find_slots(a, item, (next_key, ahead), following, v), v)
        following = look_up(a, item, (next_key + v.keys, ahead), v)
        found = look_up(a, item, _tile(item, step + 1, v), v)

        for chunk in gl.static_range(v.chunks):
            tile = _await_empty(stages, step, chunk)
            for i in gl.static_range(
                ROPE + chunk * EACH if chunk else 0, ROPE + (chunk + 1) * EACH
            ):
                if i < ROPE:
                    stages.tiles[v.chunks].index(step % 2).store(_values(a, fetched[i], v.rope, v))
                else:
                    columns = tile.slice((i - ROPE) % EACH * COLUMNS, COLUMNS, 1)
                    columns.store(_values(a, fetched[i], v.latent, v))
                if i + PIECES_AHEAD < ROPE + small.chunks:
                    fetched += (_fetch_piece(a, slots, i + PIECES_AHEAD, small),)
            hopper.fence_async_shared()
            _hand_over(stages, step, chunk, by_key)
