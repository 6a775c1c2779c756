"""The small kernel before the specialized one, which copies the activations and the scales.

Unpacking costs least if a thread takes whole words. That permutes K within each slice of 128, so
the activations are put in the same order. Scales are transposed, so that a slice's lie together
at an aligned address. Both are padded with zeros to whole steps.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from mla_fx.kernels.common.unpack import LEAST_LARGE_SCALE
from mla_fx.kernels.linear.arguments import Arguments
from mla_fx.kernels.linear.tiles import Tile, activations_of, packed_rows_of

# A CTA takes a strip of rows: one slice of the activations, or a chunk of slices of the scales.
STRIP = tl.constexpr(16)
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
def _hand_over(PDL: tl.constexpr) -> None:
    if PDL:  # in this order, so that the next kernel may read all but the copies at once
        pdl_wait()
        pdl_launch_dependents()


@triton.jit
def _reorder_scales(a: Arguments, to: Reordered, cta: tl.tensor, PDL: tl.constexpr) -> None:
    strips, chunks = scale_tiles(a, to)
    strip, first = cta // chunks, cta % chunks * CHUNK
    tile = Tile((strip // strips).to(tl.int64), 0, strip % strips * STRIP, 0, True)
    column, block = tl.arange(0, STRIP)[:, None], first * 4 + tl.arange(0, CHUNK * 4)[None, :]
    source = packed_rows_of(a, tile, column)[1] + block
    slice = first + tl.arange(0, CHUNK)[None, :]
    place = ((tile.matrix * to.slices + slice) * strips + strip % strips) * STRIP + column
    _hand_over(PDL)
    scales = tl.load(source, block < a.depth // 32, 0).to(tl.int32)
    words = tl.sum(scales.reshape(STRIP, CHUNK, 4) << 8 * tl.arange(0, 4)[None, None, :], 2)
    tl.store(to.scales + place, words, slice < to.slices)
    tl.store(to.large + cta, (tl.max(scales) >= LEAST_LARGE_SCALE).to(tl.int32))


@triton.jit
def _reorder_activations(a: Arguments, to: Reordered, cta: tl.tensor, PDL: tl.constexpr) -> None:
    strips, strip = (a.rows + STRIP - 1) // STRIP, cta // to.slices
    tile = Tile((strip // strips).to(tl.int64), 0, 0, 0, True)
    row = strip % strips * STRIP + tl.arange(0, STRIP)[:, None]
    k = (cta % to.slices).to(tl.int64) * 128 + tl.arange(0, 128)[None, :]
    source = activations_of(a, tile, row) + k
    place = (tile.matrix * a.rows + row) * to.slices * 128 + k
    _hand_over(PDL)
    x = tl.load(source, (row < a.rows) & (k < a.depth), 0.0)
    # From (block, word, half, pair) to (word, pair, block, half).
    x = x.reshape(STRIP, 4, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(STRIP, 128)
    tl.store(to.x + place, x, row < a.rows)
