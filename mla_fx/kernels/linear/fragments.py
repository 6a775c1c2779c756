"""The specialized kernel's sums over a split of K, stored in the order that its threads hold them.

A fragment is 64 columns of 8 rows. They lie as [splits, batch, rows / 8, columns / 64, 512].
Only small products are split, so 32 bits hold the offsets.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from mla_fx.kernels.linear.arguments import Arguments
from mla_fx.kernels.linear.pipelined import indices
from mla_fx.kernels.linear.tiles import Tile, load_bias, matrix_of, sum_of_splits


@gluon.jit
def store_fragments(a: Arguments, tile: Tile, total: gl.tensor) -> None:
    """`total` is [64, rows], as `wgmma` left it."""
    OCTETS: gl.constexpr = total.shape[1] // 8
    writing: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0])
    total = total.reshape([4, 2, 8, OCTETS, 4, 2]).permute(3, 0, 2, 4, 1, 5)
    total = gl.convert_layout(total.reshape([OCTETS, 512]), writing, assert_trivial=True)
    octet, place = indices(OCTETS, 512, writing)
    down, across = (a.rows + 7) // 8, (a.columns + 63) // 64
    octet += tile.first_row // 8
    matrix = gl.program_id(1) * a.batch + tile.matrix.to(gl.int32)
    start = ((matrix * down + octet) * across + tile.first_column // 64) * 512
    gl.store(a.out + start + place, total, octet < gl.where(tile.first_column < a.columns, down, 0))


@triton.jit
def add_fragments_kernel(
    a: Arguments,
    partials: tl.tensor,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    down, across = (a.rows + 7) // 8, (a.columns + 63) // 64
    matrix, octet = matrix_of(a, tl.program_id(0), down)
    tile = Tile(matrix, octet * 8, tl.program_id(1) * COLUMNS, 0, True)
    row, column = tile.first_row + tl.arange(0, 8)[:, None], tl.arange(0, COLUMNS)[None, :]
    place = tile.first_column * 8 + tl.arange(0, COLUMNS * 8)
    partials += tl.program_id(0) * across * 512 + place
    if PDL:
        pdl_wait()
        pdl_launch_dependents()
    bias = load_bias(a, tile, column)
    total = sum_of_splits(partials, 0, place < across * 512, (a.batch, down, across, 512), SPLITS)
    total = total.reshape(COLUMNS // 16, 8, 4, 2, 2).permute(2, 4, 0, 3, 1).reshape(8, COLUMNS)
    column += tile.first_column
    out = a.out + (matrix * a.rows + row) * a.columns + column
    tl.store(out, (total + bias).to(a.out.dtype.element_ty), (row < a.rows) & (column < a.columns))
