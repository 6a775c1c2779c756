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

from mla_fx.kernels.common.renames import async_load, barrier
from mla_fx.kernels.linear import layouts
from mla_fx.kernels.linear.arguments import (
    Arguments,
    code_value,
    load_bias,
    locate_tile,
    pdl_launch_dependents,
    pdl_wait,
    scale_value,
    store_tile,
    table_is_e2m1,
)
from mla_fx.kernels.linear.unpack import scale_pairs, unpack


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
    matrix, first_row, first_column = locate_tile(a, ROWS, COLUMNS)
    stages = (
        gl.allocate_shared_memory(
            gl.int32, [STAGES, COLUMNS, BLOCKS * 4], layouts.shared_codes(BLOCKS, WGMMA)
        ),
        gl.allocate_shared_memory(
            gl.int32, [STAGES, COLUMNS, BLOCKS], layouts.shared_scales(BLOCKS)
        ),
        gl.allocate_shared_memory(
            a.x.dtype.element_ty,
            [STAGES, ROWS, BLOCKS * 32],
            layouts.shared_activations(ROWS, BLOCKS, WGMMA),
        ),
    )
    sources = _sources(a, matrix, first_row, first_column, ROWS, COLUMNS, BLOCKS)
    reading: gl.constexpr = layouts.weights(COLUMNS, BLOCKS, 1, WARPS, WGMMA)
    column, block = _indices(COLUMNS, BLOCKS, reading)
    scale_byte = _scale_address(a, matrix, first_column + column, block).to(gl.int32) & 3
    together: gl.constexpr = layouts.slices_together(BLOCKS // 4, COLUMNS, ROWS, WARPS)
    writing: gl.constexpr = layouts.results(WARPS) if WGMMA else gl.SliceLayout(0, together)
    column, row = _indices(COLUMNS, ROWS, writing)
    row, column = first_row + row, first_column + column

    if SM90:
        pdl_wait()
    # Small loads go first. Behind the copies, they would wait until every stage had arrived.
    bias = load_bias(a, matrix, column)
    if ENTRIES > 0:
        entry = gl.arange(0, ENTRIES, gl.BlockedLayout([max(ENTRIES // 32, 1)], [32], [WARPS], [0]))
        table = gl.load(a.table + entry)
    for step in gl.static_range(STAGES - 1):
        _fetch(a, stages, sources, step)
    if ENTRIES > 0:
        is_e2m1 = table_is_e2m1(table, entry, ENTRIES)
    total = _product(a, stages, sources, scale_byte, WGMMA, SM90)
    if SM90:
        pdl_launch_dependents()
    async_copy.wait_group(0)

    if WGMMA:
        total = gl.convert_layout(total, writing)
    else:
        total = gl.sum(gl.convert_layout(total, together), 0)
    if ENTRIES > 0:  # noqa: SIM102  # decided at compile time, and the next test at run time
        if not is_e2m1:
            total = _product_by_table(a, matrix, row, column, BLOCKS, ENTRIES)
    store_tile(a, total + bias, matrix, row, column)


@gluon.jit
def _indices(HEIGHT: gl.constexpr, WIDTH: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    down = gl.arange(0, HEIGHT, gl.SliceLayout(1, layout))
    across = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    return down[:, None], across[None, :]


@gluon.jit
def _scale_address(
    a: Arguments, matrix: gl.tensor, column: gl.tensor, block: gl.tensor
) -> gl.tensor:
    start = matrix * a.scales_batch_stride + gl.minimum(column, a.columns - 1) * a.scales_stride
    return (a.scales + start + block).to(gl.int64)


@gluon.jit
def _sources(
    a: Arguments,
    matrix: gl.tensor,
    first_row: gl.tensor,
    first_column: gl.tensor,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    BLOCKS: gl.constexpr,
) -> gl.tuple:
    """What each thread copies at the first step. Columns past the end repeat the last one."""
    WARPS: gl.constexpr = gl.num_warps()
    first_block = gl.program_id(1) * a.steps * BLOCKS

    column, word = _indices(COLUMNS, BLOCKS * 4, layouts.copying(BLOCKS * 4, 4, WARPS))
    column = gl.minimum(first_column + column, a.columns - 1)
    codes = a.codes + matrix * a.codes_batch_stride + column * a.codes_stride + first_block * 16
    codes = codes.to(gl.pointer_type(gl.int32)) + word

    # An asynchronous copy moves four aligned bytes at least, so each scale comes with its word.
    column, block = _indices(COLUMNS, BLOCKS, layouts.copying(BLOCKS, 1, WARPS))
    scales = _scale_address(a, matrix, first_column + column, first_block + block)
    scales = (scales & -4).to(gl.pointer_type(gl.int32))

    row, k = _indices(ROWS, BLOCKS * 32, layouts.copying(BLOCKS * 32, 8, WARPS))
    row += first_row
    x = a.x + matrix * a.x_batch_stride + row * a.x_stride + first_block * 32 + k
    return codes, scales, x, word, block, k, row < a.rows, a.blocks - first_block


@gluon.jit
def _fetch(a: Arguments, stages: gl.tuple, sources: gl.tuple, step: gl.tensor) -> None:
    """Starts one step's copies, as one group. What lies past the end of K becomes zero."""
    codes, scales, x, word, block, k, row_exists, blocks = sources
    BLOCKS: gl.constexpr = stages[1].shape[2]
    if step < a.steps:
        stage, done = step % stages[0].shape[0], step * BLOCKS
        left = blocks - done
        async_load(stages[0].index(stage), codes + done * 4, word < left * 4)
        async_load(stages[1].index(stage), scales + step * (BLOCKS // 4), block < left)
        async_load(stages[2].index(stage), x + done * 32, row_exists & (k < left * 32))
    async_copy.commit_group()


@gluon.jit
def _product(
    a: Arguments,
    stages: gl.tuple,
    sources: gl.tuple,
    scale_byte: gl.tensor,
    WGMMA: gl.constexpr,
    SM90: gl.constexpr,
) -> gl.tensor:
    """[columns, rows] from `wgmma`, or [slices, columns, rows] from `mma.sync`."""
    STAGES: gl.constexpr = stages[0].shape[0]
    COLUMNS: gl.constexpr = stages[1].shape[1]
    BLOCKS: gl.constexpr = stages[1].shape[2]
    ROWS: gl.constexpr = stages[2].shape[1]
    mma: gl.constexpr = layouts.accumulator(ROWS, BLOCKS, gl.num_warps(), WGMMA)
    left: gl.constexpr = gl.DotOperandLayout(0, mma, 2)
    if WGMMA:
        total = gl.zeros([COLUMNS, ROWS], gl.float32, mma)
        for step in range(a.steps):
            async_copy.wait_group(STAGES - 2)
            barrier()
            w = _weights(stages, step % STAGES, scale_byte, WGMMA, SM90)
            w = gl.convert_layout(w.reshape([COLUMNS, BLOCKS * 32]), left, assert_trivial=True)
            x = stages[2].index(step % STAGES).permute((1, 0))
            pending = warpgroup_mma(w, x, total, is_async=True)
            _fetch(a, stages, sources, step + STAGES - 1)
            total, w = warpgroup_mma_wait(0, deps=[pending, w])
    else:
        SLICES: gl.constexpr = BLOCKS // 4
        total = gl.zeros([SLICES, COLUMNS, ROWS], gl.float32, mma)
        for step in range(a.steps):
            _fetch(a, stages, sources, step + STAGES - 1)
            async_copy.wait_group(STAGES - 1)
            barrier()
            w = _weights(stages, step % STAGES, scale_byte, WGMMA, SM90)
            x = (
                stages[2]
                .index(step % STAGES)
                .load(layouts.activations(ROWS, BLOCKS, gl.num_warps()))
            )
            # Within a slice, name K (byte, block, nibble): the order that the lanes already have.
            w = w.reshape([COLUMNS, SLICES, 4, 16, 2]).permute(1, 0, 3, 2, 4)
            x = x.reshape([ROWS, SLICES, 4, 16, 2]).permute(1, 3, 2, 4, 0)
            w = gl.convert_layout(w.reshape([SLICES, COLUMNS, 128]), left, assert_trivial=True)
            x = gl.convert_layout(
                x.reshape([SLICES, 128, ROWS]), gl.DotOperandLayout(1, mma, 2), assert_trivial=True
            )
            total = mma_v2(w, x, total)
    return total


@gluon.jit
def _weights(
    stages: gl.tuple,
    stage: gl.tensor,
    scale_byte: gl.tensor,
    WGMMA: gl.constexpr,
    SM90: gl.constexpr,
) -> gl.tensor:
    """One step's weights in the activations' type: [columns, blocks, 4 words, 4 bytes, 2]."""
    COLUMNS: gl.constexpr = stages[1].shape[1]
    BLOCKS: gl.constexpr = stages[1].shape[2]
    by_byte: gl.constexpr = layouts.code_bytes(COLUMNS, BLOCKS, gl.num_warps(), WGMMA)
    by_word: gl.constexpr = gl.SliceLayout(3, by_byte)
    by_block: gl.constexpr = gl.SliceLayout(2, by_word)

    words = stages[0].index(stage).load(layouts.weights(COLUMNS, BLOCKS, 4, gl.num_warps(), WGMMA))
    words = gl.convert_layout(words.reshape([COLUMNS, BLOCKS, 4]), by_word, assert_trivial=True)
    scales = scale_pairs(stages[1].index(stage).load(scale_byte.type.layout), scale_byte)
    scales = gl.convert_layout(scales, by_block, assert_trivial=True)[:, :, None, None]
    byte = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, by_byte))))
    low, high = unpack(words[:, :, :, None], byte[None, None, None, :], scales, not WGMMA, SM90)
    return gl.join(low, high).to(stages[2].dtype)


@gluon.jit
def _product_by_table(
    a: Arguments,
    matrix: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    BLOCKS: gl.constexpr,
    ENTRIES: gl.constexpr,
) -> gl.tensor:
    """The rare table that is not E2M1. One byte at a time, to cost the usual case no registers."""
    row, column = gl.minimum(row, a.rows - 1), gl.minimum(column, a.columns - 1)
    x = a.x + matrix * a.x_batch_stride + row * a.x_stride
    codes = a.codes + matrix * a.codes_batch_stride + column * a.codes_stride
    scales = a.scales + matrix * a.scales_batch_stride + column * a.scales_stride
    first_block = gl.program_id(1) * a.steps * BLOCKS
    total = gl.zeros_like(row + column, dtype=gl.float32)
    for i in range(first_block * 16, gl.minimum(first_block + a.steps * BLOCKS, a.blocks) * 16):
        byte = gl.load(codes + i).to(gl.int32)
        scale = scale_value(gl.load(scales + i // 16).to(gl.int32))
        for half in gl.static_range(2):
            weight = (code_value(byte, half, a.table, ENTRIES) * scale).to(x.dtype.element_ty)
            total += weight.to(gl.float32) * gl.load(x + 2 * i + half).to(gl.float32)
    return total
