"""What the linear kernels take, and the pieces that they all share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Arguments(NamedTuple):
    """Rows of `x` and `codes` start on 16 bytes. Only the bias has a last stride other than 1."""

    x: Any  # [batch, rows, 32 * blocks]
    codes: Any  # [batch, columns, 16 * blocks]
    scales: Any  # [batch, columns, blocks]
    bias: Any  # [batch, columns], or None
    table: Any  # the codes' values, flat, or None
    out: Any  # [splits, batch, rows, columns], contiguous
    batch: Any
    rows: Any
    columns: Any
    blocks: Any
    steps: Any  # that each split of K takes
    x_batch_stride: Any
    x_stride: Any
    codes_batch_stride: Any
    codes_stride: Any
    scales_batch_stride: Any
    scales_stride: Any
    bias_batch_stride: Any
    bias_stride: Any


@triton.jit
def locate_tile(a: Arguments, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This CTA's matrix, first row and first column. Neighbours share a tile of weights."""
    cta = tl.program_id(0)
    row_tiles, column_tiles = (a.rows + ROWS - 1) // ROWS, (a.columns + COLUMNS - 1) // COLUMNS
    weight_tile = cta // row_tiles
    matrix = (weight_tile // column_tiles).to(tl.int64)
    return matrix, cta % row_tiles * ROWS, weight_tile % column_tiles * COLUMNS


@triton.jit
def load_bias(a: Arguments, matrix: tl.tensor, column: tl.tensor) -> tl.tensor:
    if a.bias is None:
        bias = 0.0
    else:
        address = a.bias + matrix * a.bias_batch_stride + column * a.bias_stride
        bias = tl.load(address, column < a.columns)
    return bias


@triton.jit
def store_tile(
    a: Arguments, total: tl.tensor, matrix: tl.tensor, row: tl.tensor, column: tl.tensor
) -> None:
    """`row` and `column` broadcast to the shape of the float32 `total`."""
    out = a.out + ((tl.program_id(1) * a.batch + matrix) * a.rows + row) * a.columns + column
    tl.store(out, total.to(a.out.dtype.element_ty), (row < a.rows) & (column < a.columns))


@triton.jit
def scale_value(byte: tl.tensor) -> tl.tensor:
    """2 ** (byte - 127). The top mantissa bit makes byte 0 subnormal, and byte 255 NaN."""
    ends = (byte == 0) | (byte == 255)
    return ((byte << 23) | (ends.to(tl.int32) << 22)).to(tl.float32, bitcast=True)


@triton.jit
def code_value(
    byte: tl.tensor, half: tl.tensor, table: tl.tensor, ENTRIES: tl.constexpr
) -> tl.tensor:
    """The float32 value of the low (`half` 0) or high (1) nibble, from E2M1 or from a table."""
    nibble = (byte >> (4 * half)) & 15
    if ENTRIES == 0:
        # E2M1 is the middle of float16's bits, with an exponent bias that is 14 smaller.
        bits = ((nibble & 7) << 9) | ((nibble & 8) << 12)
        value = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    elif ENTRIES == 8:
        value = tl.load(table + (nibble & 7)).to(tl.float32) * (1 - 2 * (nibble >> 3))
    elif ENTRIES == 16:
        value = tl.load(table + nibble).to(tl.float32)
    else:
        value = tl.load(table + 2 * byte + half).to(tl.float32)
    return value


@triton.jit
def table_is_e2m1(values: tl.tensor, entry: tl.tensor, ENTRIES: tl.constexpr) -> tl.tensor:
    """`values` is the whole table, and `entry` numbers them."""
    usual = (
        code_value(entry // 2, entry % 2, None, 0)
        if ENTRIES > 16
        else code_value(entry, 0, None, 0)
    )
    return tl.sum((values.to(tl.float32) != usual).to(tl.int32), 0) == 0


@triton.jit
def pdl_wait() -> None:
    """With PDL a kernel may start while the last one ends. It touches no memory before this."""
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_launch_dependents() -> None:
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
    )
