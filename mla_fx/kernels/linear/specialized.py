"""The warp-specialized kernel for MXFP4 linears with a large weight, on sm90.

One warp starts the copies, which the TMA makes, and each warp group unpacks and multiplies 64
weight rows at its own pace. The activations and scales are those that `reorder_kernel` wrote.
A stage holds one step, which is up to four slices of 128 along K.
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
    x: Any  # [slices, rows, 128]
    codes: Any  # [slices * groups, 1, 64, 16] words
    scales: Any  # [slices, 1, columns or more] words
    full: Any
    empty: Any


@gluon.jit
def specialized_kernel(
    a: Arguments,
    reordered: Reordered,
    x: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    GROUPS: gl.constexpr,
    SLICES: gl.constexpr,
    STAGES: gl.constexpr,
    ENTRIES: gl.constexpr,
    SPLIT: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = x.block_shape[0]
    SLOTS: gl.constexpr = STAGES * SLICES
    stages = Stages(
        gl.allocate_shared_memory(x.dtype, [SLOTS, ROWS, 128], x.layout),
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


@gluon.jit
def _next(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    """Dividing the step, as the attention kernel does, costs this short loop up to 8%."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _copy(
    a: Arguments,
    reordered: Reordered,
    tile: Tile,
    stages: Stages,
    x: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
) -> None:
    STAGES: gl.constexpr = stages.full.shape[0]
    SLICES: gl.constexpr = stages.x.shape[0] // STAGES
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
            x_place = [matrix * a.rows + tile.first_row, (first + part) * 128]
            bulk_load(x, x_place, full, stages.x.index(slot))
            scales_place = [matrix * reordered.slices + first + part, tile.first_column]
            bulk_load(scales, scales_place, full, stages.scales.index(slot))
        stage, phase = _next(stage, phase, STAGES)
        first += SLICES


@gluon.jit
def _copy_codes(
    tile: Tile, stages: Stages, codes: tma.tensor_descriptor, stage: gl.tensor, first: gl.tensor
) -> None:
    """Opens a stage, from slice `first`. What lies outside the weight becomes zero."""
    SLICES: gl.constexpr = stages.x.shape[0] // stages.full.shape[0]
    GROUPS: gl.constexpr = stages.codes.shape[0] // stages.x.shape[0]
    BYTES: gl.constexpr = stages.x.shape[1] * 256 + GROUPS * 64 * 64 + stages.scales.shape[2] * 4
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
    ROWS: gl.constexpr = stages.x.shape[1]
    tile = Tile(whole.matrix, whole.first_row, whole.first_column + group * 64, whole.steps, True)
    bias = load_bias(a, tile, indices(64, ROWS, layouts.accumulator(ROWS, 4, 4, True))[0])
    if ENTRIES > 0:
        table = gl.load(a.table + in_every_warp(ENTRIES))
        is_e2m1 = table_is_e2m1(table, in_every_warp(ENTRIES), ENTRIES)
    if _has_large_scale(a, reordered, tile):
        total = _product(tile, stages, group, False)
    else:
        total = _product(tile, stages, group, True)
    pdl_launch_dependents()
    if a.bias is not None:
        total += bias
    if ENTRIES == 0:  # noqa: SIM114  # decided at compile time, and the next test at run time
        _store(a, tile, total, SPLIT)
    elif is_e2m1:
        _store(a, tile, total, SPLIT)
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
def _product(tile: Tile, stages: Stages, group: gl.constexpr, FOLDED: gl.constexpr) -> gl.tensor:
    STAGES: gl.constexpr = stages.full.shape[0]
    SLICES: gl.constexpr = stages.x.shape[0] // STAGES
    ROWS: gl.constexpr = stages.x.shape[1]
    mma: gl.constexpr = layouts.accumulator(ROWS, 4, 4, True)
    total = gl.zeros([64, ROWS], gl.float32, mma)
    stage, phase = 0, 0
    for _step in range(tile.steps):
        mbarrier.wait(stages.full.index(stage), phase)
        for part in gl.static_range(SLICES):
            slot = stage * SLICES + part
            w = _weights(stages, slot, group, FOLDED)
            w = gl.convert_layout(w, gl.DotOperandLayout(0, mma, 2), assert_trivial=True)
            x = stages.x.index(slot).permute((1, 0))
            pending = hopper.warpgroup_mma(w, x, total, is_async=True)
            total, w = hopper.warpgroup_mma_wait(0, deps=[pending, w])
        barrier()
        mbarrier.arrive(stages.empty.index(stage))
        stage, phase = _next(stage, phase, STAGES)
    return total


@gluon.jit
def _weights(
    stages: Stages, slot: gl.tensor, group: gl.constexpr, FOLDED: gl.constexpr
) -> gl.tensor:
    """One slice of a warp group's weights, [64, 128], in the order of `reorder_kernel`."""
    GROUPS: gl.constexpr = stages.codes.shape[0] // stages.x.shape[0]
    by_word: gl.constexpr = gl.SliceLayout(3, layouts.code_bytes(64, 4, 4, False))
    by_block: gl.constexpr = gl.SliceLayout(2, by_word)
    codes = stages.codes.index(slot * GROUPS + group).reshape([64, 16])
    words = codes.load(layouts.weights(64, 4, 4, 4, False)).reshape([64, 4, 4])
    words = gl.convert_layout(words, by_word, assert_trivial=True)
    scales = stages.scales.index(slot).slice(group * 64, 64, 1).load(layouts.scale_row())
    scales = gl.convert_layout(scales.reshape([64]), gl.SliceLayout(1, by_block), True)
    scales = scale_factors(scale_pairs(scales[:, None], indices(64, 4, by_block)[1]), FOLDED)
    w = unpack_word(words, scales[:, :, None], True, FOLDED).to(stages.x.dtype)
    return w.reshape([64, 4, 16, 2]).permute(0, 2, 1, 3).reshape([64, 128])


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
    BLOCKS: gl.constexpr = 4 * stages.x.shape[0] // stages.full.shape[0]
    column, row = indices(64, 16, layouts.accumulator(16, 4, 4, True))
    end = gl.minimum(tile.first_row + stages.x.shape[1], a.rows)
    for first_row in range(tile.first_row, gl.where(tile.first_column < a.columns, end, 0), 16):
        part = Tile(tile.matrix, first_row, tile.first_column, tile.steps, True)
        total = product_by_table(a, part, rows_of(a, part, row), column, BLOCKS, ENTRIES)
        _store(a, part, total + load_bias(a, part, column), SPLIT)
