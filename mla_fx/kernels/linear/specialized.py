"""The warp-specialized kernel for MXFP4 linears of many rows, on sm90.

One warp group copies, and each of the others unpacks and multiplies 64 weight rows at its own pace.
Unpacking is what takes the time, and costs least if a thread takes whole words. That permutes K, so
a small kernel first puts the activations in the same order, and pads them to whole tiles.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_fx.kernels.common.mbarriers import mbarriers
from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from mla_fx.kernels.common.renames import async_load, barrier
from mla_fx.kernels.common.unpack import scale_pairs, table_is_e2m1, unpack_word
from mla_fx.kernels.linear import layouts
from mla_fx.kernels.linear.arguments import Arguments
from mla_fx.kernels.linear.pipelined import (
    byte_of_scale,
    code_words,
    in_every_warp,
    indices,
    product_by_table,
    scale_words,
)
from mla_fx.kernels.linear.tiles import Tile, load_bias, locate_tile, rows_of, store_tile


@triton.jit
def reorder_kernel(
    a: Arguments, ROWS: tl.constexpr, SLICES: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Writes [row tiles, steps * SLICES, ROWS, 128] to `out`, 16 rows of one slice to a CTA."""
    slices, row_tiles = a.steps * SLICES, (a.rows + ROWS - 1) // ROWS
    cta = tl.program_id(0).to(tl.int64)
    tile = cta // (ROWS // 16) // slices
    down, across = tl.arange(0, 16)[:, None], tl.arange(0, 128)[None, :]
    row = tile % row_tiles * ROWS + cta % (ROWS // 16) * 16 + down
    k = cta // (ROWS // 16) % slices * 128 + across
    if PDL:  # in this order, so that the next kernel may read all but `out` at once
        pdl_wait()
        pdl_launch_dependents()
    x = a.x + tile // row_tiles * a.x_batch_stride + row * a.x_stride + k
    x = tl.load(x, (row < a.rows) & (k < a.depth), 0.0)
    # From (block, word, half, pair) to (word, pair, block, half).
    x = x.reshape(16, 4, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(16, 128)
    tl.store(a.out + (cta * 16 + down) * 128 + across, x)


@gluon.jit
def specialized_kernel(
    a: Arguments,
    reordered: gl.tensor,
    ROWS: gl.constexpr,
    GROUPS: gl.constexpr,
    BLOCKS: gl.constexpr,
    STAGES: gl.constexpr,
    ENTRIES: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    stages = (
        gl.allocate_shared_memory(
            gl.int32, [STAGES * GROUPS, 64, BLOCKS * 4], layouts.shared_codes(BLOCKS, False)
        ),
        gl.allocate_shared_memory(
            gl.int32, [STAGES * GROUPS, 64, BLOCKS], layouts.shared_scales(BLOCKS)
        ),
        gl.allocate_shared_memory(
            a.x.dtype.element_ty,
            [STAGES, ROWS, BLOCKS * 32],
            layouts.shared_activations(ROWS, BLOCKS, True),
        ),
        mbarriers(STAGES, 128),  # full
        mbarriers(STAGES, GROUPS),  # empty
    )
    tile = locate_tile(a, ROWS, 64 * GROUPS)
    barrier()
    gl.warp_specialize(  # spelled out, since Triton cannot build a list of functions
        [
            (_copy, (a, reordered, tile, stages)),
            (_multiply, (a, tile, stages, 0, ENTRIES)),
            (_multiply, (a, tile, stages, 1, ENTRIES)),
            (_multiply, (a, tile, stages, 2, ENTRIES)),
        ][: GROUPS + 1],
        [4, 4, 4][:GROUPS],
        [REGISTERS, REGISTERS, REGISTERS][:GROUPS],
    )


@gluon.jit
def _next(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _copy(a: Arguments, reordered: gl.tensor, tile: Tile, stages: gl.tuple) -> None:
    _, shared_scales, shared_x, full, empty = stages
    STAGES: gl.constexpr = shared_x.shape[0]
    ROWS: gl.constexpr = shared_x.shape[1]
    BLOCKS: gl.constexpr = shared_scales.shape[2]
    first_block = gl.program_id(1) * a.steps * BLOCKS
    code_column, word = indices(64, BLOCKS * 4, layouts.copying(BLOCKS * 4, 4, 4))
    scale_column, block = indices(64, BLOCKS, layouts.copying(BLOCKS, 1, 4))
    codes: gl.tuple = ()
    scales: gl.tuple = ()
    for group in gl.static_range(shared_scales.shape[0] // STAGES):
        codes += (code_words(a, tile, group * 64 + code_column, first_block) + word,)
        scales += (scale_words(a, tile, group * 64 + scale_column, first_block, block),)
    weights = codes, scales, word, block, a.depth // 32 - first_block

    row_tile = tile.matrix * ((a.rows + ROWS - 1) // ROWS) + tile.first_row // ROWS
    first_step = (row_tile * gl.num_programs(1) + gl.program_id(1)) * a.steps
    row, k = indices(ROWS, BLOCKS * 32, layouts.copying(BLOCKS * 32, 8, 4))
    x = reordered + (k // 128 * ROWS + row) * 128 + k % 128

    EARLY: gl.constexpr = 2  # steps whose weights arrive while `x` is being reordered
    for step in range(gl.minimum(tile.steps, EARLY)):
        _copy_weights(stages, weights, step, step)
    pdl_wait()
    stage, phase = 0, 1
    for step in range(tile.steps):
        mbarrier.wait(empty.index(stage), phase)
        if step >= EARLY:
            _copy_weights(stages, weights, stage, step)
        async_load(shared_x.index(stage), x + (first_step + step) * (ROWS * BLOCKS * 32))
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
        stage, phase = _next(stage, phase, STAGES)


@gluon.jit
def _copy_weights(stages: gl.tuple, weights: gl.tuple, stage: gl.tensor, step: gl.tensor) -> None:
    """What lies past the end of K becomes zero."""
    codes, scales, word, block, blocks = weights
    BLOCKS: gl.constexpr = stages[1].shape[2]
    left = blocks - step * BLOCKS
    for group in gl.static_range(len(codes)):
        words = codes[group] + step * (BLOCKS * 4)
        async_load(stages[0].index(stage * len(codes) + group), words, word < left * 4)
    for group in gl.static_range(len(codes)):
        words = scales[group] + step * (BLOCKS // 4)
        async_load(stages[1].index(stage * len(codes) + group), words, block < left)


@gluon.jit
def _weights(
    stages: gl.tuple, slot: gl.tensor, scale_byte: gl.tensor, part: gl.constexpr
) -> gl.tensor:
    """One slice of a warp group's weights, [64, 128], in the order of `reorder_kernel`."""
    codes, scales = stages[0].index(slot), stages[1].index(slot)
    if scales.shape[1] > 4:
        codes, scales = codes.slice(part * 16, 16, 1), scales.slice(part * 4, 4, 1)
    by_word: gl.constexpr = gl.SliceLayout(3, layouts.code_bytes(64, 4, 4, False))
    words = codes.load(layouts.weights(64, 4, 4, 4, False)).reshape([64, 4, 4])
    words = gl.convert_layout(words, by_word, assert_trivial=True)
    scales = scale_pairs(scales.load(scale_byte.type.layout), scale_byte)
    scales = gl.convert_layout(scales, gl.SliceLayout(2, by_word), assert_trivial=True)
    w = unpack_word(words, scales[:, :, None], True).to(stages[2].dtype)
    return w.reshape([64, 4, 16, 2]).permute(0, 2, 1, 3).reshape([64, 128])


@gluon.jit
def _multiply(
    a: Arguments, tile: Tile, stages: gl.tuple, group: gl.tensor, ENTRIES: gl.constexpr
) -> None:
    _, shared_scales, shared_x, full, empty = stages
    STAGES: gl.constexpr = shared_x.shape[0]
    ROWS: gl.constexpr = shared_x.shape[1]
    GROUPS: gl.constexpr = shared_scales.shape[0] // STAGES
    BLOCKS: gl.constexpr = shared_scales.shape[2]
    first = group * 64
    column, block = indices(64, 4, layouts.weights(64, 4, 1, 4, False))
    scale_byte = byte_of_scale(a, tile, first + column, block)
    mma: gl.constexpr = layouts.accumulator(ROWS, BLOCKS, 4, True)
    column, row = indices(64, ROWS, mma)
    bias = load_bias(a, tile, first + column)
    if ENTRIES > 0:
        table = gl.load(a.table + in_every_warp(ENTRIES))
        is_e2m1 = table_is_e2m1(table, in_every_warp(ENTRIES), ENTRIES)

    total = gl.zeros([64, ROWS], gl.float32, mma)
    stage, phase = 0, 0
    for _step in range(tile.steps):
        mbarrier.wait(full.index(stage), phase)
        hopper.fence_async_shared()
        for part in gl.static_range(BLOCKS // 4):
            w = _weights(stages, stage * GROUPS + group, scale_byte, part)
            w = gl.convert_layout(w, gl.DotOperandLayout(0, mma, 2), assert_trivial=True)
            x = shared_x.index(stage)
            if BLOCKS > 4:
                x = x.slice(part * 128, 128, 1)
            pending = hopper.warpgroup_mma(w, x.permute((1, 0)), total, is_async=True)
            total, w = hopper.warpgroup_mma_wait(0, deps=[pending, w])
        barrier()
        mbarrier.arrive(empty.index(stage))
        stage, phase = _next(stage, phase, STAGES)
    pdl_launch_dependents()

    if ENTRIES > 0:  # noqa: SIM102  # decided at compile time, and the next test at run time
        if not is_e2m1:
            rows = rows_of(a, tile, row)
            total = product_by_table(a, tile, rows, first + column, BLOCKS, ENTRIES)
    total += bias
    if a.out.dtype.element_ty != gl.float32:
        writing: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
        total = gl.convert_layout(total.to(a.out.dtype.element_ty), writing)
        column, row = indices(64, ROWS, writing)
    store_tile(a, tile, total, rows_of(a, tile, row), first + column)
