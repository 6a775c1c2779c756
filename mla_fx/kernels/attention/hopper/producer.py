"""The warp group that fills the tiles of `wide.py`: by copying, or by dequantizing."""

# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.hopper.rings import GROUP_WARPS, TAKEN, Shared, at, wait_for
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

PIECES_AHEAD = gl.constexpr(2)  # of a quantized tile, that wait in registers
LINE_WORDS = gl.constexpr(64)
PREFETCH = gl.constexpr(gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0]))


@gluon.constexpr_function
def _word_layout(bits: int) -> gl.BlockedLayout:
    """A thread unpacks 16 values. Four threads a row then store them without bank conflicts."""
    if bits > 8:
        return row_layout(64, GROUP_WARPS.value)
    return gl.BlockedLayout([1, bits], [8, 4], [GROUP_WARPS.value, 1], [1, 0])


@gluon.jit
def _tile(item: WorkItem, step: gl.tensor, v: gl.constexpr) -> gl.tuple:
    return first_key_of(item, step, v), down(v.keys, _word_layout(v.latent.bits))


@gluon.constexpr_function
def _prefetch_ptx(run: int) -> str:
    """Of one line, or of a `run` of bytes. The copy engine fetches that, beside the loads."""
    fetch = f"cp.async.bulk.prefetch.L2.global [$1], {run}" if run else "prefetch.global.L2 [$1]"
    return f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; @p {fetch}; mov.b32 $0, 0; }}"


@gluon.jit
def _into_l2(pointers: gl.tensor, mask: gl.tensor, run: gl.constexpr = 0) -> None:
    operands = [pointers.to(gl.int64), mask.to(gl.int32)]
    gl.inline_asm_elementwise(_prefetch_ptx(run), "=r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def _prefetch(a: Arguments, slots: Slots, v: gl.constexpr) -> None:
    """The pieces in registers are too few to hide the latency of DRAM."""
    for i in gl.static_range(v.chunks + (v.rope_width > 0)):
        offsets = across(
            max((v.rope_words if i == v.chunks else v.chunk_words) // LINE_WORDS, 1), PREFETCH
        )
        pointers, mask = words_of_chunk(a, slots, offsets, i, v, LINE_WORDS)
        _into_l2(pointers, mask)


@gluon.jit
def _prefetch_unheld(a: Arguments, slots: Slots, v: gl.constexpr) -> None:
    """Beside three stages, a chunk with two is freed too late to wait for DRAM."""
    offsets = across(8, _word_layout(v.latent.bits))
    pointers, mask = words_of_chunk(a, slots, offsets, v.held_chunks, v, v.chunk_words // 8)
    run: gl.constexpr = 2 * (v.latent_width - v.held_chunks * v.chunk_words)
    _into_l2(pointers, mask & (offsets == 0)[None, :], run)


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
def _hand_over(shared: Shared, step: gl.tensor, chunk: gl.constexpr, by_key: gl.tuple) -> None:
    """What the threads have stored themselves."""
    for i in gl.static_range(len(by_key) if chunk == len(shared.full) - 1 else 0):
        at(shared.by_key[i], step).store(by_key[i].to(gl.float32))
    barrier()
    mbarrier.arrive(at(shared.full[chunk], step))


@gluon.jit
def copy_tiles(a: Arguments, item: WorkItem, shared: Shared, v: gl.constexpr) -> None:
    found = look_up(a, item, _tile(item, 0, v), v)
    for step in range(tiles_of(item, v)):
        slots = find_slots(a, item, _tile(item, step, v), found, v)
        by_key = _by_key(a, item, slots, found, v)
        found = look_up(a, item, _tile(item, step + 1, v), v)
        if v.held_chunks > 0:
            mbarrier.wait(shared.queries_are.index(TAKEN), 0, step == 2)
        for chunk in gl.static_range(v.chunks):
            if chunk > 0 and chunk == v.held_chunks and step > 1:
                _prefetch_unheld(a, slots, v)
            wait_for(shared.empty[chunk], step, 1)
            tile = at(shared.tiles[chunk], step)
            if chunk == 0 and v.rope_width > 0:
                copy_chunk(a, slots, at(shared.tiles[v.chunks], step), v.chunks, GROUP_WARPS, v)
            copy_chunk(a, slots, tile, chunk, GROUP_WARPS, v)
            hopper.async_copy.mbarrier_arrive(at(shared.full[chunk], step), increment_count=False)
        if len(by_key) > 0:
            _hand_over(shared, step, v.chunks - 1, by_key)


@gluon.jit
def dequantize_tiles(a: Arguments, item: WorkItem, shared: Shared, v: gl.constexpr) -> None:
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
        next_key = first_key_of(item, step + 1, v)
        _prefetch(a, find_slots(a, item, (next_key, ahead), following, v), v)
        fetched: gl.tuple = ()
        for i in gl.static_range(min(PIECES_AHEAD, ROPE + small.chunks)):
            fetched += (_fetch_piece(a, slots, i, small),)
        following = look_up(a, item, (next_key + v.keys, ahead), v)
        found = look_up(a, item, _tile(item, step + 1, v), v)

        for chunk in gl.static_range(v.chunks):
            wait_for(shared.empty[chunk], step, 1)
            tile = at(shared.tiles[chunk], step)
            for i in gl.static_range(
                ROPE + chunk * EACH if chunk else 0, ROPE + (chunk + 1) * EACH
            ):
                if i < ROPE:
                    at(shared.tiles[v.chunks], step).store(_values(a, fetched[i], v.rope, v))
                else:
                    columns = tile.slice((i - ROPE) % EACH * COLUMNS, COLUMNS, 1)
                    columns.store(_values(a, fetched[i], v.latent, v))
                if i + PIECES_AHEAD < ROPE + small.chunks:
                    fetched += (_fetch_piece(a, slots, i + PIECES_AHEAD, small),)
            if not v.scorer_fences:
                hopper.fence_async_shared()
            _hand_over(shared, step, chunk, by_key)
