"""The kernels that run on any GPU, and in Triton's interpreter."""

import triton
import triton.language as tl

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
    matrix, first_row, first_column = locate_tile(a, ROWS, COLUMNS)
    row, column = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    if CUDA_ARCH >= 90:
        pdl_wait()
    if ENTRIES == 0:  # noqa: SIM114  # decided at compile time, and the next test at run time
        total = _product(a, matrix, row, column, BLOCKS, 0, CUDA_ARCH, INTERPRETED)
    elif table_is_e2m1(tl.load(a.table + tl.arange(0, ENTRIES)), tl.arange(0, ENTRIES), ENTRIES):
        total = _product(a, matrix, row, column, BLOCKS, 0, CUDA_ARCH, INTERPRETED)
    else:
        total = _product(a, matrix, row, column, BLOCKS, ENTRIES, CUDA_ARCH, INTERPRETED)
    if CUDA_ARCH >= 90:
        pdl_launch_dependents()
    total += load_bias(a, matrix, column[:, None])
    store_tile(a, total, matrix, row[None, :], column[:, None])


@triton.jit
def _product(
    a: Arguments,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    BLOCKS: tl.constexpr,
    ENTRIES: tl.constexpr,
    CUDA_ARCH: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """[columns, rows]. The weight is on the left, where tensor cores want the longer side."""
    x = a.x + matrix * a.x_batch_stride + row[None, :] * a.x_stride
    total = tl.zeros([column.shape[0], row.shape[0]], tl.float32)
    BF16: tl.constexpr = tl.float32 if INTERPRETED else tl.bfloat16  # it has no bf16 arithmetic
    for step in range(a.steps):
        block = (tl.program_id(1) * a.steps + step) * BLOCKS
        weights = _weights(a, matrix, column, block, BLOCKS, ENTRIES, CUDA_ARCH)
        k = block * 32 + tl.arange(0, BLOCKS * 32)[:, None]
        activations = tl.load(x + k, (row[None, :] < a.rows) & (k < a.blocks * 32), 0.0)
        if activations.dtype == tl.bfloat16:
            total = tl.dot(weights.to(BF16), activations.to(BF16), total)
        elif activations.dtype == tl.float32 and ENTRIES == 0:
            total += _product_in_thirds(weights.to(BF16), activations)
        else:
            total = tl.dot(weights.to(x.dtype.element_ty), activations, total, "ieee")
    return total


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
    matrix: tl.tensor,
    column: tl.tensor,
    first_block: tl.tensor,
    BLOCKS: tl.constexpr,
    ENTRIES: tl.constexpr,
    CUDA_ARCH: tl.constexpr,
) -> tl.tensor:
    """[columns, 32 * BLOCKS] in a type that holds them exactly, and zero past the end of K."""
    COLUMNS: tl.constexpr = column.shape[0]
    column = tl.minimum(column, a.columns - 1)[:, None]
    codes = a.codes + matrix * a.codes_batch_stride + column * a.codes_stride
    scales = a.scales + matrix * a.scales_batch_stride + column * a.scales_stride
    block = first_block + tl.arange(0, BLOCKS)[None, :]
    scale = tl.load(scales + block, block < a.blocks, 0).to(tl.int32)
    word = first_block * 4 + tl.arange(0, BLOCKS * 4)[None, :]
    words = tl.load(codes.to(tl.pointer_type(tl.int32)) + word, word < a.blocks * 4, 0)
    words = words.reshape(COLUMNS, BLOCKS, 4, 1)
    byte = tl.arange(0, 4)[None, None, None, :]
    if CUDA_ARCH > 0 and ENTRIES == 0:
        scale = scale_pairs(scale, 0)[:, :, None, None]
        low, high = unpack(words, byte, scale, False, CUDA_ARCH >= 90)
    else:
        byte, scale = words >> 8 * byte & 255, scale_value(scale)[:, :, None, None]
        low = code_value(byte, 0, a.table, ENTRIES) * scale
        high = code_value(byte, 1, a.table, ENTRIES) * scale
    if ENTRIES > 0:  # code 0 need not be zero
        inside = (block < a.blocks)[:, :, None, None]
        low, high = tl.where(inside, low, 0.0), tl.where(inside, high, 0.0)
    return tl.join(low, high).reshape(COLUMNS, BLOCKS * 32)


@triton.jit
def dequantize_kernel(
    a: Arguments, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, ENTRIES: tl.constexpr
) -> None:
    """Writes the weights to `out`, [batch, columns, K]. Here `rows` is K."""
    matrix, first_k, first_column = locate_tile(a, BLOCKS * 32, COLUMNS)
    column = first_column + tl.arange(0, COLUMNS)
    weights = _weights(a, matrix, column, first_k // 32, BLOCKS, ENTRIES, 0)
    k = first_k + tl.arange(0, BLOCKS * 32)[None, :]
    out = a.out + (matrix * a.columns + column[:, None]) * (a.blocks * 32) + k
    inside = (column[:, None] < a.columns) & (k < a.blocks * 32)
    tl.store(out, weights.to(a.out.dtype.element_ty), inside)


@triton.jit
def add_splits_kernel(
    a: Arguments,
    partials: tl.tensor,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds the float32 sums of the splits of K in order, so that every run gives the same bits."""
    matrix, row, first_column = locate_tile(a, 1, COLUMNS)
    column = first_column + tl.arange(0, COLUMNS)
    if PDL:
        pdl_wait()
        pdl_launch_dependents()
    total = tl.zeros([COLUMNS], tl.float32)
    for split in tl.static_range(SPLITS):
        start = ((split * a.batch + matrix) * a.rows + row) * a.columns
        total += tl.load(partials + start + column, column < a.columns, 0.0)
    row += tl.zeros_like(column)  # Triton 3.9's interpreter cannot join a scalar mask to a vector
    store_tile(a, total + load_bias(a, matrix, column), matrix, row, column)
