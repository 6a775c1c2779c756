"""The small kernel before the specialized one, which copies the activations and the scales.

Unpacking costs least if a thread takes whole words. That permutes K within each slice of 128, so
the activations are put in the same order. Scales are transposed, so that a slice's lie together
at an aligned address. Both are padded with zeros to whole steps.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from mla_fx.kernels.common.unpack import LARGE_SCALE_BIT
from mla_fx.kernels.linear.arguments import Arguments
from mla_fx.kernels.linear.tiles import Tile, activations_of, matrix_of, packed_rows_of

# A CTA takes a strip of rows: one slice of the activations, or a chunk of slices of the scales.
STRIP = tl.constexpr(32)
CHUNK = tl.constexpr(32)


class Reordered(NamedTuple):
    x: Any  # [batch, rows, slices * 128]
    scales: Any  # [batch, slices, strips * STRIP] words
    large: Any  # [batch, strips, chunks]: whether any of the scales is too large to fold
    slices: Any


@triton.jit
def reorder_kernel(a: Arguments, to: Reordered, PDL: tl.constexpr) -> None:
    strips, chunks = scale_tiles(a, to)
    cta = tl.program_id(0)
    if cta < a.batch * strips * chunks:
        _reorder_scales(a, to, cta, PDL)
    else:
        _reorder_activations(a, to, cta - a.batch * strips * chunks, PDL)


@triton.jit
def scale_tiles(a: Arguments, reordered: Reordered) -> tl.tuple:
    """How many strips and chunks a matrix has."""
    return (a.columns + STRIP - 1) // STRIP, (reordered.slices + CHUNK - 1) // CHUNK


@triton.jit
def _hand_over(tile: Tile, PDL: tl.constexpr) -> None:
    """In this order, so that the next kernel may read all but the copies at once."""
    if PDL:  # noqa: SIM102  # decided at compile time
        if tile.is_needed:  # always, but it keeps ptxas from waiting first and dividing later
            pdl_wait()
            pdl_launch_dependents()


@triton.jit
def _reorder_scales(a: Arguments, to: Reordered, cta: tl.tensor, PDL: tl.constexpr) -> None:
    strips, chunks = scale_tiles(a, to)
    matrix, strip = matrix_of(a, cta // chunks, strips)
    tile = Tile(matrix.to(tl.int64), 0, strip * STRIP, 0, strip < strips)
    column, first = tl.arange(0, STRIP)[:, None], cta % chunks * CHUNK
    slice = first + tl.arange(0, CHUNK)[None, :]
    source = packed_rows_of(a, tile, column)[1]
    place = ((tile.matrix * to.slices + slice) * strips + strip) * STRIP + column
    _hand_over(tile, PDL)
    if a.has.scale_words:
        words = tl.load(source.to(tl.pointer_type(tl.int32)) + slice, slice < a.depth // 128, 0)
    else:
        block = first * 4 + tl.arange(0, CHUNK * 4)[None, :]
        scales = tl.load(source + block, block < a.depth // 32, 0).to(tl.int32)
        words = tl.sum(scales.reshape(STRIP, CHUNK, 4) << 8 * tl.arange(0, 4)[None, None, :], 2)
    tl.store(to.scales + place, words, slice < to.slices)
    large = words.to(tl.uint32, bitcast=True) & LARGE_SCALE_BIT * 0x01010101
    tl.store(to.large + cta, (tl.max(large) > 0).to(tl.int32))


@triton.jit
def _reorder_activations(a: Arguments, to: Reordered, cta: tl.tensor, PDL: tl.constexpr) -> None:
    strips = (a.rows + STRIP - 1) // STRIP
    matrix, strip = matrix_of(a, cta // to.slices, strips)
    tile = Tile(matrix.to(tl.int64), 0, 0, 0, strip < strips)
    row = strip * STRIP + tl.arange(0, STRIP)[:, None]
    k = cta % to.slices * 128 + tl.arange(0, 128)[None, :]
    source = activations_of(a, tile, row) + k
    place = (tile.matrix * a.rows + row) * to.slices * 128 + k
    _hand_over(tile, PDL)
    x = tl.load(source, (row < a.rows) & (k < a.depth), 0.0)
    # From (block, word, half, pair) to (word, pair, block, half).
    x = x.reshape(STRIP, 4, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(STRIP, 128)
    tl.store(to.x + place, x, row < a.rows)
