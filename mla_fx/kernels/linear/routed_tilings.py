"""Launch settings for routed products: a rule for a tile's height, and a table for the rest.

The tables hold what was fastest on an H100. No split-K is needed: there are several experts.
"""

import math
from typing import NamedTuple

from mla_fx.kernels.linear.tilings import Tiling, portable_tile

# Reading and unpacking a tile of weights takes as long as multiplying it by so many rows.
_WEIGHTS_IN_ROWS = 55
_HEIGHTS_SEARCHED = 3

# By height: columns, blocks, warps, stages. Small tiles let several CTAs share an SM.
_MMA = {8: (64, 16, 4, 2), 16: (64, 8, 4, 2), 32: (128, 8, 4, 2), 64: (128, 4, 4, 3)}
_WGMMA = {32: (64, 4, 4, 4), 64: (128, 4, 4, 4), 128: (128, 4, 8, 4), 256: (128, 4, 8, 3)}
_NARROW_MMA = Tiling("mma", 8, 32, 16, 4, 3)  # where wider tiles would leave SMs idle
_PLAIN = {16: (64, 4, 4, 4), 32: (64, 4, 4, 4), 64: (128, 2, 8, 4), 128: (128, 2, 8, 3)}
_PLAIN_BY_COLUMNS = _PLAIN | {16: (128, 4, 8, 3), 32: (128, 4, 8, 3)}  # for runs of 256 bytes


class RoutedShape(NamedTuple):
    experts: int
    rows: int  # of all experts together
    columns: int
    blocks: int
    itemsize: int  # of the activations
    is_packed: bool
    order: str | None  # "k" or "n", along which the weight is dense


def routed_tilings(
    shape: RoutedShape, arch: str, multiprocessors: int, shared_memory: int, gluon: bool
) -> tuple[Tiling, ...]:
    """The most promising first."""
    if not shape.is_packed:
        table = _PLAIN_BY_COLUMNS if shape.order == "n" else _PLAIN
        tiles = [Tiling("portable", rows, *table[rows]) for rows in table]
        tiles = [_fitted(tile, shape.itemsize, arch, shared_memory) for tile in tiles]
    elif gluon and arch.startswith("sm") and shape.itemsize == 2:
        by_height = {rows: Tiling("mma", rows, *_MMA[rows]) for rows in _MMA}
        if arch == "sm90":
            by_height |= {rows: Tiling("wgmma", rows, *_WGMMA[rows]) for rows in _WGMMA}
        ctas = by_height[8].ctas(min(shape.rows, shape.experts), 1, shape.columns)
        if ctas < 2 * multiprocessors:
            by_height[8] = _NARROW_MMA
        tiles = list(by_height.values())
    else:
        tiles = list({portable_tile(rows, arch, shape.itemsize): None for rows in _PLAIN})
    tiles.sort(key=lambda tile: _cost(tile.rows, shape.rows / shape.experts))
    return tuple(tiles[:_HEIGHTS_SEARCHED])


def _cost(height: int, mean_rows: float) -> float:
    """Of four experts, whose rows spread around the mean as they do under even routing."""
    sizes = (mean_rows + spread * math.sqrt(mean_rows) for spread in (-1.5, -0.5, 0.5, 1.5))
    return sum(math.ceil(max(size, 1) / height) for size in sizes) * (height + _WEIGHTS_IN_ROWS)


def _fitted(tile: Tiling, itemsize: int, arch: str, shared_memory: int) -> Tiling:
    """For plain weights. A step takes the same bytes in float32 as in 16 bits."""
    fitting = shared_memory // ((tile.rows + tile.columns) * tile.blocks * 64)
    stages = min(tile.stages, fitting) if arch.startswith("sm") else 2
    return tile._replace(blocks=tile.blocks * 2 // itemsize, stages=stages)
