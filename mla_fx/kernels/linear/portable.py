"""The kernels that run on any GPU, and in Triton's interpreter."""

import triton
import triton.language as tl

from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from mla_fx.kernels.common.unpack import (
    code_value,
    decode_e8m0,
    scale_factors,
    scale_pairs,
    table_is_e2m1,
    unpack_byte,
)
from mla_fx.kernels.linear.arguments import Arguments
from mla_fx.kernels.linear.tiles import (
    Tile,
    activations_of,
    apply_gate,
    load_bias,
    locate_routed_tile,
    locate_tile,
    matrix_of,
    packed_rows_of,
    rows_of,
    store_tile,
    sum_of_splits,
    weight_rows_of,
)


@triton.jit
def portable_kernel(
    a: Arguments,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    ENTRIES: tl.constexpr,
    CUDA_ARCH: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    pdl_wait(CUDA_ARCH)
    if a.has.routing:
        tile = locate_routed_tile(a, row, COLUMNS)
        if not tile.is_needed:
            return
    else:
        tile = locate_tile(a, ROWS, COLUMNS)
    row = rows_of(a, tile, row)[None, :]
    if ENTRIES == 0:  # noqa: SIM114  # decided at compile time, and the next test at run time
        total = _product(a, tile, row, column, BLOCKS, 0, CUDA_ARCH, INTERPRETED)
    elif table_is_e2m1(tl.load(a.table + tl.arange(0, ENTRIES)), tl.arange(0, ENTRIES), ENTRIES):
        total = _product(a, tile, row, column, BLOCKS, 0, CUDA_ARCH, INTERPRETED)
    else:
        total = _product(a, tile, row, column, BLOCKS, ENTRIES, CUDA_ARCH, INTERPRETED)
    pdl_launch_dependents(CUDA_ARCH)
    total += load_bias(a, tile, column[:, None])
    if a.has.gate:
        total = apply_gate(a, total)
    store_tile(a, tile, total, row, tl.arange(0, total.shape[0])[:, None])


@triton.jit
def _product(
    a: Arguments,
    tile: Tile,
    row: tl.tensor,
    column: tl.tensor,
    BLOCKS: tl.constexpr,
    ENTRIES: tl.constexpr,
    CUDA_ARCH: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """[columns, rows]. The weight is on the left, where tensor cores want the longer side."""
    x = activations_of(a, tile, row)
    total = tl.zeros([column.shape[0], row.shape[1]], tl.float32)
    BF16: tl.constexpr = tl.float32 if INTERPRETED else tl.bfloat16  # it has no bf16 arithmetic
    for step in range(tile.steps):
        block = (tl.program_id(1) * a.steps + step) * BLOCKS
        k = block * 32 + tl.arange(0, BLOCKS * 32)
        if a.scales is None:
            weights = _plain_weights(a, tile, column, k)
        else:
            weights = _weights(a, tile, column, block, BLOCKS, ENTRIES, CUDA_ARCH)
        k = k[:, None]
        activations = tl.load(x + k, (row < a.rows) & (k < a.depth), 0.0)
        if activations.dtype == tl.bfloat16:
            total = tl.dot(weights.to(BF16), activations.to(BF16), total)
        elif activations.dtype == tl.float32 and ENTRIES == 0 and a.scales is not None:
            total += _product_in_thirds(weights.to(BF16), activations)
        else:
            total = tl.dot(weights.to(x.dtype.element_ty), activations, total, "ieee")
    return total


@triton.jit
def _along_k(a: Arguments, k: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    return k * a.k_strides[OPERAND] if a.has.k_strides else k


@triton.jit
def _plain_weights(a: Arguments, tile: Tile, column: tl.tensor, k: tl.tensor) -> tl.tensor:
    row, exists = weight_rows_of(a, tile, column[:, None])
    weights = a.weight + tile.matrix * a.weight_batch_stride + row * a.weight_stride
    return tl.load(weights + _along_k(a, k[None, :], 0), exists & (k[None, :] < a.depth), 0.0)


@triton.jit
def _leading_bits(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _product_in_thirds(weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    """float32 on the bf16 tensor cores: a weight is one bf16 number, and `x` the sum of three.

    It starts from zero, because tensor cores round their sums down and so drift in a long one.
    """
    high = _leading_bits(x)
    rest = tl.where(x == high, 0.0, x - high)  # infinity has no rest
    middle = _leading_bits(rest)
    total = tl.dot(weights, (rest - middle).to(weights.dtype))
    total = tl.dot(weights, middle.to(weights.dtype), total)
    return tl.dot(weights, high.to(weights.dtype), total)


@triton.jit
def _weights(
    a: Arguments,
    tile: Tile,
    column: tl.tensor,
    first_block: tl.tensor,
    BLOCKS: tl.constexpr,
    ENTRIES: tl.constexpr,
    CUDA_ARCH: tl.constexpr,
) -> tl.tensor:
    """[columns, 32 * BLOCKS] in a type that holds them exactly, and zero past the end of K."""
    COLUMNS: tl.constexpr = column.shape[0]
    codes, scales = packed_rows_of(a, tile, column[:, None])
    block, blocks = first_block + tl.arange(0, BLOCKS)[None, :], a.depth // 32
    scale = tl.load(scales + _along_k(a, block, 1), block < blocks, 0).to(tl.int32)
    if not a.has.k_strides:
        word = first_block * 4 + tl.arange(0, BLOCKS * 4)[None, :]
        words = tl.load(codes.to(tl.pointer_type(tl.int32)) + word, word < blocks * 4, 0)
        words, byte = words.reshape(COLUMNS, BLOCKS, 4, 1), tl.arange(0, 4)[None, None, None, :]
    else:  # a word for each byte
        place = first_block * 16 + tl.arange(0, BLOCKS * 16)[None, :]
        words = tl.load(codes + _along_k(a, place, 0), place < blocks * 16, 0).to(tl.int32)
        words, byte = words.reshape(COLUMNS, BLOCKS, 4, 4), 0
    if CUDA_ARCH > 0 and ENTRIES == 0:
        scale = scale_factors(scale_pairs(scale, 0), False)[:, :, None, None]
        low, high = unpack_byte(words, byte, scale, True, CUDA_ARCH >= 90, False)
    else:
        byte, scale = words >> 8 * byte & 255, decode_e8m0(scale)[:, :, None, None]
        low = code_value(byte, 0, a.table, ENTRIES) * scale
        high = code_value(byte, 1, a.table, ENTRIES) * scale
    if ENTRIES > 0:  # code 0 need not be zero
        inside = (block < blocks)[:, :, None, None]
        low, high = tl.where(inside, low, 0.0), tl.where(inside, high, 0.0)
    return tl.join(low, high).reshape(COLUMNS, BLOCKS * 32)


@triton.jit
def dequantize_kernel(
    a: Arguments, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, ENTRIES: tl.constexpr
) -> None:
    """Writes the weights to `out`, [batch, columns, K]. Here `rows` is K."""
    tile = locate_tile(a, BLOCKS * 32, COLUMNS)
    weights = _weights(a, tile, tl.arange(0, COLUMNS), tile.first_row // 32, BLOCKS, ENTRIES, 0)
    column = tile.first_column + tl.arange(0, COLUMNS)[:, None]
    k = tile.first_row + tl.arange(0, BLOCKS * 32)[None, :]
    out = a.out + (tile.matrix * a.columns + column) * a.depth + k
    inside = (column < a.columns) & (k < a.depth)
    tl.store(out, weights.to(a.out.dtype.element_ty), inside)


@triton.jit
def add_splits_kernel(
    a: Arguments,
    partials: tl.tensor,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds the float32 sums of the splits of K. They are small, so 32 bits hold offsets."""
    row, column = tl.program_id(0), tl.arange(0, COLUMNS)
    tile = Tile(matrix_of(a, row, a.rows)[0], 0, tl.program_id(1) * COLUMNS, 0, True)
    inside = tile.first_column + column < a.columns
    place = row * a.columns + tile.first_column + column
    if PDL:
        pdl_wait()
        pdl_launch_dependents()
    bias = load_bias(a, tile, column)
    total = sum_of_splits(partials, place, inside, (a.batch, a.rows, a.columns), SPLITS)
    tl.store(a.out + place, (total + bias).to(a.out.dtype.element_ty), inside)
