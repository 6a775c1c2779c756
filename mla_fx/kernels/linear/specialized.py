"""The warp-specialized kernel for MXFP4 linears with a large weight, on sm90.

One warp starts the copies, which the TMA makes, and each warp group unpacks and multiplies 64
weight rows at its own pace. The activations and scales are those that `reorder_kernel` wrote.
A stage holds one step, which is up to four slices of 128 along K. Gluon's shapes are powers of two,
so a tile of 160 rows is two bands, of 128 and 32, that share the unpacked weights.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mla_fx.kernels.common.mbarriers import mbarriers
from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from mla_fx.kernels.common.renames import barrier, bulk_load
from mla_fx.kernels.common.unpack import scale_factors, scale_pairs, table_is_e2m1, unpack_word
from mla_fx.kernels.linear import layouts
from mla_fx.kernels.linear.arguments import Arguments
from mla_fx.kernels.linear.fragments import store_fragments
from mla_fx.kernels.linear.pipelined import in_every_warp, indices, product_by_table
from mla_fx.kernels.linear.reordering import STRIP, Reordered, scale_tiles
from mla_fx.kernels.linear.tiles import Tile, load_bias, locate_tile, rows_of, store_tile


class Stages(NamedTuple):
    x: Any  # for each band, [slices, rows, 128]
    codes: Any  # [slices * groups, 1, 64, 16] words
    scales: Any  # [slices, 1, columns or more] words
    full: Any
    empty: Any


@gluon.jit
def specialized_kernel(
    a: Arguments,
    reordered: Reordered,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    first_band: tma.tensor_descriptor,
    second_band: tma.tensor_descriptor,  # or None. Triton 3.6 takes no descriptor in a tuple.
    ROWS: gl.constexpr,
    GROUPS: gl.constexpr,
    SLICES: gl.constexpr,
    STAGES: gl.constexpr,
    ENTRIES: gl.constexpr,
    SPLIT: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    SLOTS: gl.constexpr = STAGES * SLICES
    x: gl.tuple = (first_band,)
    if second_band is not None:
        x += (second_band,)
    bands: gl.tuple = ()
    for band in gl.static_range(len(x)):
        bands += (
            gl.allocate_shared_memory(
                x[band].dtype, [SLOTS, x[band].block_shape[0], 128], x[band].layout
            ),
        )
    stages = Stages(
        bands,
        gl.allocate_shared_memory(gl.int32, [SLOTS * GROUPS, 1, 64, 16], codes.layout),
        gl.allocate_shared_memory(gl.int32, [SLOTS, 1, scales.block_shape[1]], scales.layout),
        mbarriers(STAGES, 1),
        mbarriers(STAGES, GROUPS),
    )
    tile = locate_tile(a, ROWS, 64 * GROUPS)
    hopper.fence_async_shared()
    barrier()
    gl.warp_specialize(  # spelled out, since Triton cannot build a list of functions
        [
            (_multiply, (a, reordered, tile, stages, gl.constexpr(0), ENTRIES, SPLIT)),
            (_copy, (a, reordered, tile, stages, x, codes, scales)),
            (_multiply, (a, reordered, tile, stages, gl.constexpr(1), ENTRIES, SPLIT)),
            (_multiply, (a, reordered, tile, stages, gl.constexpr(2), ENTRIES, SPLIT)),
            (_multiply, (a, reordered, tile, stages, gl.constexpr(3), ENTRIES, SPLIT)),
        ][: GROUPS + 1],
        [1, 4, 4, 4][:GROUPS],
        [40, REGISTERS, REGISTERS, REGISTERS][:GROUPS],
    )


@gluon.constexpr_function
def _rows(bands: Any) -> int:
    return sum(band.shape[1] for band in bands)


@gluon.jit
def _next(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    """Dividing the step, as the attention kernel does, costs this short loop up to 8%."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _band(tile: Tile, stages: Stages, band: gl.constexpr) -> Tile:
    first_row = tile.first_row + band * stages.x[0].shape[1]
    return Tile(tile.matrix, first_row, tile.first_column, tile.steps, True)


@gluon.jit
def _copy(
    a: Arguments,
    reordered: Reordered,
    tile: Tile,
    stages: Stages,
    x: gl.tuple,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
) -> None:
    STAGES: gl.constexpr = stages.full.shape[0]
    SLICES: gl.constexpr = stages.scales.shape[0] // STAGES
    matrix, first = tile.matrix.to(gl.int32), gl.program_id(1) * a.steps * SLICES
    # One step's codes arrive while the rest is being reordered. More would hold that up.
    _copy_codes(tile, stages, codes, 0, first)
    pdl_wait()
    stage, phase = 0, 1
    for step in range(tile.steps):
        mbarrier.wait(stages.empty.index(stage), phase)
        if step > 0:
            _copy_codes(tile, stages, codes, stage, first)
        for part in gl.static_range(SLICES):
            full, slot = stages.full.index(stage), stage * SLICES + part
            for band in gl.static_range(len(x)):
                row = matrix * a.rows + _band(tile, stages, band).first_row
                bulk_load(x[band], [row, (first + part) * 128], full, stages.x[band].index(slot))
            scales_place = [matrix * reordered.slices + first + part, tile.first_column]
            bulk_load(scales, scales_place, full, stages.scales.index(slot))
        stage, phase = _next(stage, phase, STAGES)
        first += SLICES


@gluon.jit
def _copy_codes(
    tile: Tile, stages: Stages, codes: tma.tensor_descriptor, stage: gl.tensor, first: gl.tensor
) -> None:
    """Opens a stage, from slice `first`. What lies outside the weight becomes zero."""
    SLICES: gl.constexpr = stages.scales.shape[0] // stages.full.shape[0]
    GROUPS: gl.constexpr = stages.codes.shape[0] // stages.scales.shape[0]
    BYTES: gl.constexpr = _rows(stages.x) * 256 + GROUPS * 64 * 64 + stages.scales.shape[2] * 4
    full, matrix = stages.full.index(stage), tile.matrix.to(gl.int32)
    mbarrier.expect(full, SLICES * BYTES)
    for group in gl.static_range(GROUPS):  # outermost, so that a row's bytes are asked for together
        for part in gl.static_range(SLICES):
            place = [matrix, tile.first_column + group * 64, (first + part) * 16]
            slot = (stage * SLICES + part) * GROUPS + group
            bulk_load(codes, place, full, stages.codes.index(slot))


@gluon.jit
def _multiply(
    a: Arguments,
    reordered: Reordered,
    whole: Tile,
    stages: Stages,
    group: gl.constexpr,
    ENTRIES: gl.constexpr,
    SPLIT: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = stages.x[0].shape[1]
    tile = Tile(whole.matrix, whole.first_row, whole.first_column + group * 64, whole.steps, True)
    bias = load_bias(a, tile, indices(64, ROWS, layouts.accumulator(ROWS, 4, 4, True))[0])
    if ENTRIES > 0:
        table = gl.load(a.table + in_every_warp(ENTRIES))
        is_e2m1 = table_is_e2m1(table, in_every_warp(ENTRIES), ENTRIES)
    if _has_large_scale(a, reordered, tile):
        totals = _product(tile, stages, group, False)
    else:
        totals = _product(tile, stages, group, True)
    pdl_launch_dependents()
    if ENTRIES == 0:  # noqa: SIM114  # decided at compile time, and the next test at run time
        _store_bands(a, tile, stages, totals, bias, SPLIT)
    elif is_e2m1:
        _store_bands(a, tile, stages, totals, bias, SPLIT)
    else:
        _redo_by_table(a, tile, stages, ENTRIES, SPLIT)


@gluon.jit
def _has_large_scale(a: Arguments, reordered: Reordered, tile: Tile) -> gl.tensor:
    strips, chunks = scale_tiles(a, reordered)
    large, first = reordered.large + tile.matrix * strips * chunks, tile.first_column // STRIP
    end = gl.minimum(first + 64 // STRIP, strips) * chunks
    found = in_every_warp(32) * 0
    for start in range(first * chunks, end, 32):
        place = start + in_every_warp(32)
        pdl_wait()  # in the loop, or ptxas would wait before all that precedes it
        found |= gl.load(large + place, place < end, 0)
    return gl.max(found, 0) > 0


@gluon.jit
def _product(tile: Tile, stages: Stages, group: gl.constexpr, FOLDED: gl.constexpr) -> gl.tuple:
    """[64, rows] for each band."""
    STAGES: gl.constexpr = stages.full.shape[0]
    SLICES: gl.constexpr = stages.scales.shape[0] // STAGES
    totals: gl.tuple = ()
    for band in gl.static_range(len(stages.x)):
        totals += (_zeros(stages.x[band].shape[1]),)
    stage, phase = 0, 0
    for _step in range(tile.steps):
        mbarrier.wait(stages.full.index(stage), phase)
        for part in gl.static_range(SLICES):
            slot = stage * SLICES + part
            totals = _add_slice(totals, _weights(stages, slot, group, FOLDED), stages.x, slot)
        barrier()
        mbarrier.arrive(stages.empty.index(stage))
        stage, phase = _next(stage, phase, STAGES)
    return totals


@gluon.jit
def _zeros(ROWS: gl.constexpr) -> gl.tensor:
    return gl.zeros([64, ROWS], gl.float32, layouts.accumulator(ROWS, 4, 4, True))


@gluon.jit
def _add_slice(totals: gl.tuple, w: gl.tensor, bands: gl.tuple, slot: gl.tensor) -> gl.tuple:
    pending: gl.tuple = ()
    held: gl.tuple = ()  # in registers until the products end
    for band in gl.static_range(len(bands)):
        held += (gl.convert_layout(w, gl.DotOperandLayout(0, totals[band].type.layout, 2), True),)
        x = bands[band].index(slot).permute((1, 0))
        pending += (hopper.warpgroup_mma(held[band], x, totals[band], is_async=True),)
    return hopper.warpgroup_mma_wait(0, deps=pending + held)[: len(bands)]


@gluon.jit
def _weights(
    stages: Stages, slot: gl.tensor, group: gl.constexpr, FOLDED: gl.constexpr
) -> gl.tensor:
    """One slice of a warp group's weights, [64, 128], in the order of `reorder_kernel`."""
    GROUPS: gl.constexpr = stages.codes.shape[0] // stages.scales.shape[0]
    by_word: gl.constexpr = gl.SliceLayout(3, layouts.code_bytes(64, 4, 4, False))
    by_block: gl.constexpr = gl.SliceLayout(2, by_word)
    codes = stages.codes.index(slot * GROUPS + group).reshape([64, 16])
    words = codes.load(layouts.weights(64, 4, 4, 4, False)).reshape([64, 4, 4])
    words = gl.convert_layout(words, by_word, assert_trivial=True)
    scales = stages.scales.index(slot).slice(group * 64, 64, 1).load(layouts.scale_row())
    scales = gl.convert_layout(scales.reshape([64]), gl.SliceLayout(1, by_block), True)
    scales = scale_factors(scale_pairs(scales[:, None], indices(64, 4, by_block)[1]), FOLDED)
    w = unpack_word(words, scales[:, :, None], True, FOLDED).to(stages.x[0].dtype)
    return w.reshape([64, 4, 16, 2]).permute(0, 2, 1, 3).reshape([64, 128])


@gluon.jit
def _store_bands(
    a: Arguments, tile: Tile, stages: Stages, totals: gl.tuple, bias: gl.tensor, SPLIT: gl.constexpr
) -> None:
    for band in gl.static_range(len(totals)):
        total = totals[band]
        if a.bias is not None:
            total += gl.convert_layout(bias, total.type.layout, assert_trivial=True)
        _store(a, _band(tile, stages, band), total, SPLIT)


@gluon.jit
def _store(a: Arguments, tile: Tile, total: gl.tensor, SPLIT: gl.constexpr) -> None:
    if SPLIT:
        store_fragments(a, tile, total)
    else:
        if a.out.dtype.element_ty != gl.float32:
            by_rows: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
            total = gl.convert_layout(total.to(a.out.dtype.element_ty), by_rows)
        writing: gl.constexpr = total.type.layout
        column, row = indices(64, total.shape[1], writing)
        store_tile(a, tile, total, rows_of(a, tile, row), column)


@gluon.jit
def _redo_by_table(
    a: Arguments, tile: Tile, stages: Stages, ENTRIES: gl.constexpr, SPLIT: gl.constexpr
) -> None:
    """A few rows at a time, to cost the usual case no registers."""
    BLOCKS: gl.constexpr = 4 * stages.scales.shape[0] // stages.full.shape[0]
    column, row = indices(64, 16, layouts.accumulator(16, 4, 4, True))
    end = gl.minimum(tile.first_row + _rows(stages.x), a.rows)
    for first_row in range(tile.first_row, gl.where(tile.first_column < a.columns, end, 0), 16):
        part = Tile(tile.matrix, first_row, tile.first_column, tile.steps, True)
        total = product_by_table(a, part, rows_of(a, part, row), column, BLOCKS, ENTRIES)
        _store(a, part, total + load_bias(a, part, column), SPLIT)
