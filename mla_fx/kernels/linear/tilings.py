"""Launch settings for the linear kernels, ranked by a model of their time."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

SPLITS = (1, 2, 4, 8)
_MOST_STAGES = 6
_RESERVED_BYTES = 1024  # of shared memory, for each CTA


class Tiling(NamedTuple):
    kernel: str  # "mma" or "wgmma" for the pipelined kernel, or "portable"
    rows: int
    columns: int
    blocks: int  # of 32 values, in one step along K
    warps: int
    stages: int = 0
    splits: int = 1  # of K, among CTAs

    def ctas(self, batch: int, rows: int, columns: int) -> int:
        """For each split."""
        return batch * -(-rows // self.rows) * -(-columns // self.columns)

    @property
    def step_bytes(self) -> int:
        """Of shared memory, for one stage of the pipelined kernel."""
        return self.blocks * (self.columns * (16 + 4) + self.rows * 64)

    def steps(self, blocks: int) -> int:
        return -(-blocks // (self.blocks * self.splits))


class Shape(NamedTuple):
    batch: int
    rows: int
    columns: int
    blocks: int


# columns, blocks, warps
_MMA = ((16, 16, 4), (16, 32, 8), (32, 16, 4), (32, 16, 8), (32, 32, 8), (64, 16, 4), (64, 32, 8))
_MMA_64_ROWS = ((32, 16, 8), (64, 8, 4), (128, 8, 8), (64, 4, 4))
# rows, columns, blocks, warps
_WGMMA = ((64, 64, 4, 4), (64, 64, 8, 4), (128, 64, 4, 4), (128, 128, 4, 8), (256, 128, 4, 8))


@functools.lru_cache(maxsize=1024)
def tilings(
    shape: Shape, arch: str, multiprocessors: int, shared_memory: int, itemsize: int, gluon: bool
) -> tuple[Tiling, ...]:
    """Every setting worth trying, the most promising first."""
    if itemsize == 4 or not (gluon and arch.startswith("sm")):
        return _portable(shape, arch, multiprocessors, itemsize)
    found = []
    for tiling in _with_splits(_gluon_tiles(shape.rows, arch), shape):
        each = -(-tiling.ctas(*shape[:3]) * tiling.splits // multiprocessors)
        stages, resident = _stages(tiling, each, shared_memory)
        if stages and (tiling.splits == 1 or each <= 2):
            cost = _microseconds(tiling, shape, each, resident)
            found.append((cost, tiling._replace(stages=stages)))
    return tuple(tiling for _, tiling in sorted(found))


def _with_splits(tiles: Iterable[Tiling], shape: Shape) -> Iterator[Tiling]:
    for tile, splits in itertools.product(tiles, SPLITS):
        tiling = tile._replace(splits=splits)
        if tiling.steps(shape.blocks) * tiling.blocks * (splits - 1) < shape.blocks:
            yield tiling  # else the last split would be empty


def _portable(shape: Shape, arch: str, multiprocessors: int, itemsize: int) -> tuple[Tiling, ...]:
    """The most splits that leave an SM few CTAs: two, or eight of the smallest."""
    rows = min(max(_height(shape.rows), 16), 256 // itemsize)
    blocks = 2 if itemsize == 4 and rows > 16 else 4
    stages = 3 if arch.startswith("sm") else 2  # AMD's GPUs have less shared memory
    tiles = [Tiling("portable", rows, 16 * warps, blocks, warps, stages) for warps in (4, 8)]
    room = multiprocessors * (8 if rows == 16 else 2)
    found = [
        tiling
        for tiling in _with_splits(tiles, shape)
        if tiling.splits == 1
        or (tiling.ctas(*shape[:3]) * tiling.splits <= room and tiling.steps(shape.blocks) > 1)
    ]
    return tuple(sorted(found, key=lambda tiling: (tiling.warps, -tiling.splits)))


def _height(rows: int) -> int:
    return 1 << max(rows - 1, 1).bit_length()


def _gluon_tiles(rows: int, arch: str) -> Iterator[Tiling]:
    if rows <= 32:
        yield from (Tiling("mma", max(_height(rows), 8), *tile) for tile in _MMA)
    else:
        yield from (Tiling("mma", 64, *tile) for tile in _MMA_64_ROWS)
        if arch == "sm90":
            yield from (Tiling("wgmma", *tile) for tile in _WGMMA if tile[0] <= _height(rows))


def _stages(tiling: Tiling, ctas_each: int, shared_memory: int) -> tuple[int, int]:
    """How many steps are in flight, or 0 if too few fit, and how many CTAs run side by side."""
    step_bytes = tiling.step_bytes
    fewest = 3 if tiling.kernel == "wgmma" else 2
    stages = min((shared_memory - _RESERVED_BYTES) // 2 // step_bytes, 4)
    if ctas_each == 1 or stages < fewest:
        stages = min(shared_memory // step_bytes, _MOST_STAGES)
    if stages < fewest:
        return 0, 0
    return stages, min(ctas_each, shared_memory // (stages * step_bytes))


def _microseconds(tiling: Tiling, shape: Shape, ctas_each: int, resident: int) -> float:
    """The busiest SM's time. The rates were fitted to 214 timings on an H200."""
    wgmma, steps = tiling.kernel == "wgmma", ctas_each * tiling.steps(shape.blocks)
    depth = steps * tiling.blocks * 32 / 1e6
    few_warps = resident * tiling.warps <= 4  # too few to hide their own latency
    unpacking = depth * tiling.columns * ((22.2 if wgmma else 19.7) + 4.1 * few_warps)
    activations = depth * tiling.rows * 8.8
    products = depth * tiling.rows * tiling.columns * (0.30 if wgmma else 0.44)
    slices = tiling.blocks // 4 if tiling.kernel == "mma" else 1
    results = ctas_each * tiling.rows * tiling.columns * slices * 7.5e-5
    time = unpacking + activations + products + results + 0.1 * steps / resident
    if tiling.splits > 1:
        time += 0.66 + 2.4e-6 * tiling.splits * shape.batch * shape.rows * shape.columns
    return time
