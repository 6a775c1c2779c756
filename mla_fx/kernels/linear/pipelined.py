"""16-bit activations times MXFP4 weights on NVIDIA's tensor cores.

A CTA owns COLUMNS weight rows and ROWS activation rows. Each step along K takes BLOCKS blocks,
which were copied to shared memory some steps earlier, and unpacks them in the registers that the
tensor cores read. It is written in Gluon because Triton would choose layouts that send the
unpacked weights through shared memory again.

For few rows (`mma.sync`), the warps of a CTA share out K and add their sums at the end, so a
narrow tile still fills an SM. For many rows on sm90 (`wgmma`), they share the rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from mla_fx.kernels.common.renames import async_load, barrier
from mla_fx.kernels.common.unpack import (
    code_value,
    decode_e8m0,
    scale_factors,
    scale_pairs,
    table_is_e2m1,
    unpack_byte,
    unpack_word,
    warp_has_large_scale,
)
from mla_fx.kernels.linear import layouts
from mla_fx.kernels.linear.arguments import Arguments
from mla_fx.kernels.linear.tiles import (
    Tile,
    activations_of,
    apply_gate,
    load_bias,
    locate_routed_tile,
    locate_tile,
    packed_rows_of,
    rows_of,
    store_tile,
)


@gluon.jit
def pipelined_kernel(
    a: Arguments,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    BLOCKS: gl.constexpr,
    STAGES: gl.constexpr,
    WGMMA: gl.constexpr,
    ENTRIES: gl.constexpr,
    SM90: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    if a.has.routing:
        if SM90:
            pdl_wait()
        tile = locate_routed_tile(a, in_every_warp(ROWS), COLUMNS)
    else:
        tile = locate_tile(a, ROWS, COLUMNS)
    # An asynchronous copy moves four aligned bytes at least. A loose scale comes with its word.
    RUN: gl.constexpr = 1 if a.has.scale_words else 4
    WORDS: gl.constexpr = BLOCKS // 4 * RUN
    stages = (
        gl.allocate_shared_memory(
            gl.int32, [STAGES, COLUMNS, BLOCKS * 4], layouts.shared_codes(BLOCKS, WGMMA)
        ),
        gl.allocate_shared_memory(
            gl.int32, [STAGES, COLUMNS, WORDS], layouts.shared_scales(WORDS, RUN)
        ),
        gl.allocate_shared_memory(
            a.x.dtype.element_ty,
            [STAGES, ROWS, BLOCKS * 32],
            layouts.shared_activations(ROWS, BLOCKS, WGMMA),
        ),
    )
    sources = _sources(a, tile, ROWS, COLUMNS, BLOCKS, WORDS)
    column, block = indices(COLUMNS, BLOCKS, layouts.weights(COLUMNS, BLOCKS, 1, WARPS, WGMMA))
    scale_byte = _byte_of_scale(a, tile, column, block)
    together: gl.constexpr = layouts.slices_together(BLOCKS // 4, COLUMNS, ROWS, WARPS, a.has.gate)
    writing: gl.constexpr = (
        layouts.results(COLUMNS, WARPS) if WGMMA else gl.SliceLayout(0, together)
    )
    column, row = indices(COLUMNS, ROWS, writing)

    if a.has.routing:
        if not tile.is_needed:  # only now, so that the tile's expert and rows were loaded together
            return
    elif SM90:  # noqa: SIM102  # decided at compile time
        if tile.first_column < a.columns:  # always, but it keeps ptxas from waiting first
            pdl_wait()
    # Small loads go first. Behind the copies, they would wait until every stage had arrived.
    bias = load_bias(a, tile, column)
    if ENTRIES > 0:
        table = gl.load(a.table + in_every_warp(ENTRIES))
    for step in gl.static_range(STAGES - 1):
        _fetch(tile, stages, sources, step)
    if ENTRIES > 0:
        is_e2m1 = table_is_e2m1(table, in_every_warp(ENTRIES), ENTRIES)
    total = _product(tile, stages, sources, scale_byte, WGMMA, SM90)
    if SM90:
        pdl_launch_dependents()
    gated: gl.constexpr = layouts.gated(writing) if a.has.gate else writing
    out_column, out_row = indices(COLUMNS // 2 if a.has.gate else COLUMNS, ROWS, gated)
    out_row = rows_of(a, tile, out_row)
    async_copy.wait_group(0)

    if WGMMA:
        total = gl.convert_layout(total, writing)
    else:
        total = gl.sum(gl.convert_layout(total, together), 0)
    if ENTRIES > 0:  # noqa: SIM102  # decided at compile time, and the next test at run time
        if not is_e2m1:
            total = product_by_table(a, tile, rows_of(a, tile, row), column, BLOCKS, ENTRIES)
    total += bias
    if a.has.gate:
        total = gl.convert_layout(apply_gate(a, total), gated, assert_trivial=True)
    store_tile(a, tile, total, out_row, out_column)


@gluon.jit
def in_every_warp(SIZE: gl.constexpr) -> gl.tensor:
    return gl.arange(0, SIZE, gl.BlockedLayout([max(SIZE // 32, 1)], [32], [gl.num_warps()], [0]))


@gluon.jit
def indices(HEIGHT: gl.constexpr, WIDTH: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    down = gl.arange(0, HEIGHT, gl.SliceLayout(1, layout))
    across = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    return down[:, None], across[None, :]


@gluon.jit
def _byte_of_scale(a: Arguments, tile: Tile, column: gl.tensor, block: gl.tensor) -> gl.tensor:
    """Where in its word a scale lies."""
    start = 0 * column
    if not a.has.scale_words:
        start = packed_rows_of(a, tile, column)[1].to(gl.int64).to(gl.int32)
    return (start + block) & 3


@gluon.jit
def _sources(
    a: Arguments,
    tile: Tile,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    BLOCKS: gl.constexpr,
    WORDS: gl.constexpr,
) -> gl.tuple:
    """What each thread copies at the first step."""
    WARPS: gl.constexpr = gl.num_warps()
    first_block = gl.program_id(1) * a.steps * BLOCKS

    column, word = indices(COLUMNS, BLOCKS * 4, layouts.copying(BLOCKS * 4, 4, WARPS))
    codes = packed_rows_of(a, tile, column)[0] + first_block * 16
    codes = codes.to(gl.pointer_type(gl.int32)) + word
    column, block = indices(COLUMNS, WORDS, layouts.copying(WORDS, 1, WARPS))
    block *= BLOCKS // WORDS
    scales = packed_rows_of(a, tile, column)[1] + first_block + block
    scales = (scales.to(gl.int64) & -4).to(gl.pointer_type(gl.int32))

    row, k = indices(ROWS, BLOCKS * 32, layouts.copying(BLOCKS * 32, 8, WARPS))
    row = rows_of(a, tile, row)
    x = activations_of(a, tile, row) + first_block * 32 + k
    return codes, scales, x, word, block, k, row < a.rows, a.depth // 32 - first_block


@gluon.jit
def _fetch(tile: Tile, stages: gl.tuple, sources: gl.tuple, step: gl.tensor) -> None:
    """Starts one step's copies, as one group. What lies past the end of K becomes zero."""
    codes, scales, x, word, block, k, row_exists, blocks = sources
    BLOCKS: gl.constexpr = stages[0].shape[2] // 4
    if step < tile.steps:
        stage, done = step % stages[0].shape[0], step * BLOCKS
        left = blocks - done
        async_load(stages[0].index(stage), codes + done * 4, word < left * 4)
        async_load(stages[1].index(stage), scales + step * (BLOCKS // 4), block < left)
        async_load(stages[2].index(stage), x + done * 32, row_exists & (k < left * 32))
    async_copy.commit_group()


@gluon.jit
def _product(
    tile: Tile,
    stages: gl.tuple,
    sources: gl.tuple,
    scale_byte: gl.tensor,
    WGMMA: gl.constexpr,
    SM90: gl.constexpr,
) -> gl.tensor:
    """[columns, rows] from `wgmma`, or [slices, columns, rows] from `mma.sync`."""
    STAGES: gl.constexpr = stages[0].shape[0]
    COLUMNS: gl.constexpr = stages[1].shape[1]
    BLOCKS: gl.constexpr = stages[0].shape[2] // 4
    ROWS: gl.constexpr = stages[2].shape[1]
    mma: gl.constexpr = layouts.accumulator(ROWS, BLOCKS, gl.num_warps(), WGMMA)
    if WGMMA:
        left: gl.constexpr = gl.DotOperandLayout(0, mma, 2)
        total = gl.zeros([COLUMNS, ROWS], gl.float32, mma)
        for step in range(tile.steps):
            async_copy.wait_group(STAGES - 2)
            barrier()
            words, scales = _packed(stages, step % STAGES, scale_byte, WGMMA)
            w = _by_bytes(words, scales, False, SM90, False).to(stages[2].dtype)
            w = gl.convert_layout(w.reshape([COLUMNS, BLOCKS * 32]), left, assert_trivial=True)
            x = stages[2].index(step % STAGES).permute((1, 0))
            pending = warpgroup_mma(w, x, total, is_async=True)
            _fetch(tile, stages, sources, step + STAGES - 1)
            total, w = warpgroup_mma_wait(0, deps=[pending, w])
    else:
        total = gl.zeros([BLOCKS // 4, COLUMNS, ROWS], gl.float32, mma)
        for step in range(tile.steps):
            _fetch(tile, stages, sources, step + STAGES - 1)
            async_copy.wait_group(STAGES - 1)
            barrier()
            words, scales = _packed(stages, step % STAGES, scale_byte, WGMMA)
            x = stages[2].index(step % STAGES)
            if warp_has_large_scale(scales):
                total = _mma_step(words, scales, x, total, SM90, False)
            else:
                total = _mma_step(words, scales, x, total, SM90, True)
    return total


@gluon.jit
def _packed(
    stages: gl.tuple, stage: gl.tensor, scale_byte: gl.tensor, WGMMA: gl.constexpr
) -> gl.tuple:
    """One step's codes as [columns, blocks, 4 words], and its scales as [columns, blocks]."""
    COLUMNS: gl.constexpr = scale_byte.shape[0]
    BLOCKS: gl.constexpr = scale_byte.shape[1]
    WARPS: gl.constexpr = gl.num_warps()
    by_word: gl.constexpr = gl.SliceLayout(3, layouts.code_bytes(COLUMNS, BLOCKS, WARPS, WGMMA))
    words = stages[0].index(stage).load(layouts.weights(COLUMNS, BLOCKS, 4, WARPS, WGMMA))
    words = gl.convert_layout(words.reshape([COLUMNS, BLOCKS, 4]), by_word, assert_trivial=True)
    byte = scale_byte.reshape([COLUMNS, stages[1].shape[2], BLOCKS // stages[1].shape[2]])
    scales = stages[1].index(stage).load(gl.SliceLayout(2, byte.type.layout))
    scales = scale_pairs(scales[:, :, None], byte).reshape([COLUMNS, BLOCKS])
    return words, gl.convert_layout(scales, gl.SliceLayout(2, by_word), assert_trivial=True)


@gluon.jit
def _by_bytes(
    words: gl.tensor,
    scales: gl.tensor,
    WHOLE_WORDS: gl.constexpr,
    SM90: gl.constexpr,
    FOLDED: gl.constexpr,
) -> gl.tensor:
    """The weights in K's own order: [columns, blocks, 4 words, 4 pairs, 2]."""
    by_byte: gl.constexpr = words.type.layout.parent
    byte = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, by_byte))))
    words, byte = words[:, :, :, None], byte[None, None, None, :]
    factors = scale_factors(scales, FOLDED)[:, :, None][:, :, :, None]
    low, high = unpack_byte(words, byte, factors, WHOLE_WORDS, SM90, FOLDED)
    return gl.join(low, high)


@gluon.jit
def _mma_step(
    words: gl.tensor,
    scales: gl.tensor,
    shared_x: gl.shared_memory_descriptor,
    total: gl.tensor,
    SM90: gl.constexpr,
    FOLDED: gl.constexpr,
) -> gl.tensor:
    SLICES: gl.constexpr = total.shape[0]
    COLUMNS: gl.constexpr = total.shape[1]
    ROWS: gl.constexpr = total.shape[2]
    # That saves an instruction for each pair of weights, and costs one for each pair of x.
    BY_WORDS: gl.constexpr = COLUMNS * SLICES // gl.num_warps() > ROWS
    if BY_WORDS:
        w = unpack_word(words, scale_factors(scales, FOLDED)[:, :, None], SM90, FOLDED)
    else:
        w = _by_bytes(words, scales, True, SM90, FOLDED)
    w = w.to(shared_x.dtype)
    x = shared_x.load(layouts.activations(ROWS, SLICES * 4, gl.num_warps()))
    if BY_WORDS:  # the order in which `unpack_word` leaves a word's eight values
        x = x.reshape([ROWS, SLICES * 16, 2, 4]).permute(0, 1, 3, 2)
    # Within a slice, name K (pair, block, half): the order that the lanes already have.
    w = w.reshape([COLUMNS, SLICES, 4, 16, 2]).permute(1, 0, 3, 2, 4)
    x = x.reshape([ROWS, SLICES, 4, 16, 2]).permute(1, 3, 2, 4, 0)
    left: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    right: gl.constexpr = gl.DotOperandLayout(1, total.type.layout, 2)
    w = gl.convert_layout(w.reshape([SLICES, COLUMNS, 128]), left, assert_trivial=True)
    x = gl.convert_layout(x.reshape([SLICES, 128, ROWS]), right, assert_trivial=True)
    return mma_v2(w, x, total)


@gluon.jit
def product_by_table(
    a: Arguments,
    tile: Tile,
    row: gl.tensor,
    column: gl.tensor,
    BLOCKS: gl.constexpr,
    ENTRIES: gl.constexpr,
) -> gl.tensor:
    """The rare table that is not E2M1. One byte at a time, to cost the usual case no registers."""
    x = activations_of(a, tile, gl.minimum(row, a.rows - 1))
    codes, scales = packed_rows_of(a, tile, column)
    first_block = gl.program_id(1) * a.steps * BLOCKS
    total = gl.zeros_like(row + column, dtype=gl.float32)
    for i in range(
        first_block * 16, gl.minimum(first_block + tile.steps * BLOCKS, a.depth // 32) * 16
    ):
        byte = gl.load(codes + i).to(gl.int32)
        scale = decode_e8m0(gl.load(scales + i // 16).to(gl.int32))
        for half in gl.static_range(2):
            weight = (code_value(byte, half, a.table, ENTRIES) * scale).to(x.dtype.element_ty)
            total += weight.to(gl.float32) * gl.load(x + 2 * i + half).to(gl.float32)
    return total
