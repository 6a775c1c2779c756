"""The specialized kernel's sums over a split of K, stored in the order that its threads hold them.

A fragment is 64 columns of 8 rows. They lie as [splits, batch, rows / 8, columns / 64, 512].
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from mla_fx.kernels.linear.arguments import Arguments
from mla_fx.kernels.linear.pipelined import indices
from mla_fx.kernels.linear.tiles import Tile, load_bias, locate_tile, store_tile


@triton.jit
def _find(a: Arguments, tile: Tile, split: tl.tensor, octet: tl.tensor) -> tl.tuple:
    """Where the fragments of a tile's `octet`s of rows start, and whether they exist."""
    down, across = (a.rows + 7) // 8, (a.columns + 63) // 64
    octet += tile.first_row // 8
    number = ((split * a.batch + tile.matrix) * down + octet) * across + tile.first_column // 64
    return number * 512, octet < tl.where(tile.first_column < a.columns, down, 0)


@gluon.jit
def store_fragments(a: Arguments, tile: Tile, total: gl.tensor) -> None:
    """`total` is [64, rows], as `wgmma` left it."""
    OCTETS: gl.constexpr = total.shape[1] // 8
    writing: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [1, 4], [1, 0])
    total = total.reshape([4, 2, 8, OCTETS, 4, 2]).permute(3, 0, 2, 4, 1, 5)
    total = gl.convert_layout(total.reshape([OCTETS, 512]), writing, assert_trivial=True)
    octet, place = indices(OCTETS, 512, writing)
    start, exists = _find(a, tile, gl.program_id(1), octet)
    gl.store(a.out + start + place, total, exists)


@triton.jit
def add_fragments_kernel(
    a: Arguments, partials: tl.tensor, SPLITS: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Adds the splits in order, so that every run gives the same bits."""
    tile, column = locate_tile(a, ROWS, 64), tl.arange(0, 64)[None, :]
    octet, place = tl.arange(0, ROWS // 8)[:, None], tl.arange(0, 512)[None, :]
    if PDL:
        pdl_wait()
        pdl_launch_dependents()
    bias = load_bias(a, tile, column)
    total = tl.zeros([ROWS // 8, 512], tl.float32)
    for split in tl.static_range(SPLITS):
        start, exists = _find(a, tile, split, octet)
        total += tl.load(partials + start + place, exists, 0.0)
    total = total.reshape(ROWS // 8, 4, 8, 4, 2, 2).permute(0, 3, 5, 1, 4, 2).reshape(ROWS, 64)
    store_tile(a, tile, total + bias, tile.first_row + tl.arange(0, ROWS)[:, None], column)
