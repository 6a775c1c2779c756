"""Where a CTA's tile lies in the operands, and the epilogue. All GEMM kernels use these.

A plain linear's tile is a run of rows. A routed one's is any rows that share an expert: they are
gathered from `x` and scattered to `out`, and the main loop does not know the difference.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.linear.arguments import Arguments
from mla_fx.kernels.linear.routing import expert_of


class Tile(NamedTuple):
    matrix: Any  # with routing the expert, and `batch` for the rows that have none
    first_row: Any  # with sorted routing, a place in `tile_rows`
    first_column: Any  # of `out`
    steps: Any
    is_needed: Any


@triton.jit
def locate_tile(a: Arguments, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    """Without routing. Neighbouring CTAs share a tile of weights."""
    cta = tl.program_id(0)
    row_tiles, column_tiles = (a.rows + ROWS - 1) // ROWS, (a.columns + COLUMNS - 1) // COLUMNS
    weight_tile = cta // row_tiles
    matrix = (weight_tile // column_tiles).to(tl.int64)
    first_column = weight_tile % column_tiles * COLUMNS
    return Tile(matrix, cta % row_tiles * ROWS, first_column, a.steps, cta >= 0)


@triton.jit
def matrix_of(a: Arguments, number: tl.tensor, each: tl.tensor) -> tl.tuple:
    """The quotient and remainder, where every matrix has `each`. Small kernels feel a division."""
    matrix = number * 0
    if a.batch > 1:
        matrix = number // each
    return matrix, number - matrix * each


@triton.jit
def locate_routed_tile(a: Arguments, row: tl.tensor, COLUMNS: tl.constexpr) -> Tile:
    """`row` counts a tile's rows. Neighbouring CTAs share a tile of rows."""
    ROWS: tl.constexpr = row.shape[0]
    WIDTH: tl.constexpr = COLUMNS // 2 if a.has.gate else COLUMNS
    column_tiles = (a.columns + WIDTH - 1) // WIDTH
    number = tl.program_id(0) // column_tiles
    if a.has.sorted_rows:
        first_row = number * ROWS
        expert = tl.load(a.routing.tile_experts + number)
        is_needed = expert >= 0
    else:
        # There is a tile for each row. The first of an expert's rows takes the others near it.
        first_row = number // ROWS * ROWS
        expert = expert_of(a.routing, number, a.rows, a.batch)
        earlier = expert_of(a.routing, first_row + row, number, a.batch)
        is_needed = tl.sum((earlier == expert).to(tl.int32), 0) == 0
    steps = tl.where(expert < a.batch, a.steps, 0)
    first_column = tl.program_id(0) % column_tiles * WIDTH
    return Tile(expert.to(tl.int64), first_row, first_column, steps, is_needed)


@triton.jit
def rows_of(a: Arguments, tile: Tile, row: tl.tensor) -> tl.tensor:
    """The rows of `out` for a tile's rows: `a.rows` or more where there is none."""
    row += tile.first_row
    if a.has.sorted_rows:
        row = tl.load(a.routing.tile_rows + row)
    elif a.has.routing:
        row = tl.where(expert_of(a.routing, row, a.rows, a.batch) == tile.matrix, row, a.rows)
    return row


@triton.jit
def activations_of(a: Arguments, tile: Tile, row: tl.tensor) -> tl.tensor:
    """Where the rows of `x` start, for the result of `rows_of`."""
    if a.has.routing:
        start = row // a.routing.top * a.x_stride + row % a.routing.top * a.routing.x_pick_stride
    else:
        start = tile.matrix * a.x_batch_stride + row * a.x_stride
    return a.x + start


@triton.jit
def weight_rows_of(a: Arguments, tile: Tile, column: tl.tensor) -> tl.tuple:
    """The weight's rows for a tile's columns, and whether they exist."""
    if not a.has.gate:
        row = tile.first_column + column
        exists = row < a.columns
    elif a.has.interleaved_gate:
        row = 2 * tile.first_column + column
        exists = row < 2 * a.columns
    else:
        row = (
            tile.first_column
            + column // (2 * a.has.gate_run) * a.has.gate_run
            + column % a.has.gate_run
        )
        exists = row < a.columns
        row += column // a.has.gate_run % 2 * a.columns
    return row, exists


@triton.jit
def packed_rows_of(a: Arguments, tile: Tile, column: tl.tensor) -> tl.tuple:
    """Where the codes and the scales start. Columns past the end repeat the first one."""
    row, exists = weight_rows_of(a, tile, column)
    row = tl.where(exists, row, tile.first_column)
    codes = a.weight + tile.matrix * a.weight_batch_stride + row * a.weight_stride
    return codes, a.scales + tile.matrix * a.scales_batch_stride + row * a.scales_stride


@triton.jit
def load_bias(a: Arguments, tile: Tile, column: tl.tensor) -> tl.tensor:
    if a.bias is None:
        bias = 0.0
    else:
        row, exists = weight_rows_of(a, tile, column)
        address = a.bias + tile.matrix * a.bias_batch_stride + row * a.bias_stride
        if a.has.routing:  # Triton 3.9's interpreter cannot join a scalar mask to a vector
            exists &= tile.matrix + 0 * row < a.batch
        bias = tl.load(address, exists, 0.0)
    return bias


@triton.jit
def sum_of_splits(
    partials: tl.tensor, place: tl.tensor, inside: tl.tensor, size: tl.tuple, SPLITS: tl.constexpr
) -> tl.tensor:
    """In order, so that every run gives the same bits. `size` is the shape of one split."""
    total = tl.load(partials + place, inside)
    for split in tl.static_range(1, SPLITS):
        start = split
        for dim in tl.static_range(len(size)):
            start *= size[dim]
        total += tl.load(partials + start + place, inside)
    return total


@triton.jit
def apply_gate(a: Arguments, total: tl.tensor) -> tl.tensor:
    """[columns, rows] to [columns / 2, rows]. The clamps keep NaN, as PyTorch's do."""
    WIDTH: tl.constexpr = total.shape[0] // 2
    ROWS: tl.constexpr = total.shape[1]
    pairs = total.reshape([WIDTH // a.has.gate_run, 2, a.has.gate_run, ROWS]).permute(0, 2, 3, 1)
    gate, up = pairs.reshape([WIDTH, ROWS, 2]).split()
    limit = a.gate.limit
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate / (1 + tl.exp(-a.gate.alpha * gate)) * (up + a.gate.offset)


@triton.jit
def store_tile(
    a: Arguments, tile: Tile, total: tl.tensor, row: tl.tensor, column: tl.tensor
) -> None:
    """`row`, from `rows_of`, and the tile's `column` broadcast to the float32 `total`."""
    column += tile.first_column
    matrix = 0 if a.has.routing else tl.program_id(1) * a.batch + tile.matrix
    out = a.out + (matrix * a.rows + row.to(tl.int64)) * a.columns + column
    tl.store(out, total.to(a.out.dtype.element_ty), (row < a.rows) & (column < a.columns))
