"""Launch settings for the linear kernels, ranked by a model of their time."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

SPLITS = range(1, 9)
_MOST_SPLIT_CTAS = {"mma": 4, "wgmma": 2, "specialized": 2}  # for each SM
_MOST_STAGES = 6
_LEAST_SPECIALIZED_GAIN = 0.5  # microseconds, since without a CUDA graph it costs the host more
_RESERVED_BYTES = 8192  # of shared memory: what each CTA takes anyway, and some for the L1 cache
_EPILOGUE_BYTES = 34  # of the specialized kernel, for each column: a transpose, and barriers


class Tiling(NamedTuple):
    kernel: str  # "mma" or "wgmma" for the pipelined kernel, "specialized" or "portable"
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
    def bands(self) -> tuple[int, ...]:
        """The rows, as one or two powers of two."""
        first = 1 << self.rows.bit_length() - 1
        return tuple(filter(None, (first, self.rows - first)))

    @property
    def padded_columns(self) -> int:
        return _height(self.columns)

    @property
    def step_bytes(self) -> int:
        """Of shared memory, for one stage of a Gluon kernel."""
        if self.kernel == "specialized":
            return self.blocks * (self.columns * 16 + self.padded_columns + self.rows * 64)
        return self.blocks * (self.columns * (16 + 4) + self.rows * 64)

    def steps(self, blocks: int) -> int:
        return -(-blocks // (self.blocks * self.splits))


class Shape(NamedTuple):
    batch: int
    rows: int
    columns: int
    blocks: int


class Work(NamedTuple):
    """What the busiest SM does, or the microseconds that a unit of each takes."""

    mma_weights: float = 0  # millions unpacked
    wgmma_weights: float = 0
    exposed_weights: float = 0  # those of them that too few warps unpack to hide their own latency
    lone_weights: float = 0  # those of `mma` where an SM holds one CTA, and idles at its barriers
    activations: float = 0  # millions copied to shared memory
    mma_products: float = 0  # millions
    wgmma_products: float = 0
    results: float = 0  # thousands
    steps: float = 0  # one after another, each with its barriers
    waves: float = 0  # of CTAs, each of which first waits for memory
    second_kernels: float = 0  # that add the splits
    split_sums: float = 0  # millions, of all SMs
    specialized_weights: float = 0
    specialized_products: float = 0
    specialized_results: float = 0
    tall_products: float = 0  # those past a tile's 64th row, which unpacking no longer hides
    paired_weights: float = 0  # those that only two warp groups unpack, for more than 32 rows
    banded_weights: float = 0  # those that two bands of rows multiply
    reorders: float = 0  # kernels that copy activations and scales for the specialized kernel
    reordered_values: float = 0  # millions, of all SMs


# From `python -m benchmarks.fit_tilings` on an H100. They rank a shape's tilings, and leave out
# the time that all of those share.
MICROSECONDS = Work(
    mma_weights=3.39,
    wgmma_weights=11.8,
    exposed_weights=2.46,
    lone_weights=1.74,
    activations=4.28,
    mma_products=0.61,
    wgmma_products=0.348,
    results=0.0429,
    steps=0.0578,
    waves=1.54,
    second_kernels=0.814,
    split_sums=1.33,
    specialized_weights=15.0,
    specialized_products=0.0912,
    specialized_results=0.0619,
    tall_products=0.0905,
    paired_weights=3.2,
    banded_weights=4.12,
    reorders=1.1,
    reordered_values=0.591,
)

# columns, blocks, warps
_MMA_8_ROWS = ((16, 16, 4), (16, 32, 8), (32, 16, 4), (32, 16, 8))
_MMA = (*_MMA_8_ROWS, (32, 32, 8), (64, 16, 4), (64, 32, 8))
_MMA_64_ROWS = ((32, 16, 8), (64, 8, 4), (128, 8, 8), (64, 4, 4))
# rows, columns, blocks, warps
_WGMMA = ((64, 64, 4, 4), (64, 64, 8, 4), (128, 64, 4, 4), (128, 128, 4, 8), (256, 128, 4, 8))
# By rows: columns, blocks. Registers limit the width of the taller ones.
_SPECIALIZED = {
    32: ((128, 8), (128, 16), (192, 8), (256, 8)),
    64: ((128, 8), (192, 8), (256, 4)),
    80: ((128, 8), (192, 4), (256, 4)),
    96: ((128, 4), (192, 4)),
    128: ((128, 4), (192, 4)),
    160: ((128, 4), (192, 4)),
    192: ((128, 4),),
    256: ((128, 4),),
}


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
        stages = _stages(tiling, each, shared_memory)
        if stages and (tiling.splits == 1 or each <= _MOST_SPLIT_CTAS[tiling.kernel]):
            found.append(tiling._replace(stages=stages))

    def microseconds(tiling: Tiling) -> float:
        work = work_of(tiling, shape, multiprocessors, shared_memory)
        time = sum(amount * rate for amount, rate in zip(work, MICROSECONDS, strict=True))
        return time + work.reorders * _LEAST_SPECIALIZED_GAIN

    return tuple(sorted(found, key=microseconds))


def _with_splits(tiles: Iterable[Tiling], shape: Shape) -> Iterator[Tiling]:
    for tile, splits in itertools.product(tiles, SPLITS):
        tiling = tile._replace(splits=splits)
        if tiling.steps(shape.blocks) * tiling.blocks * (splits - 1) < shape.blocks:
            yield tiling  # else the last split would be empty


def portable_tile(rows: int, arch: str, itemsize: int, warps: int = 4) -> Tiling:
    rows = min(max(_height(rows), 16), 256 // itemsize)
    blocks = 2 if itemsize == 4 and rows > 16 else 4
    stages = 3 if arch.startswith("sm") else 2  # AMD's GPUs have less shared memory
    return Tiling("portable", rows, 16 * warps, blocks, warps, stages)


def _portable(shape: Shape, arch: str, multiprocessors: int, itemsize: int) -> tuple[Tiling, ...]:
    """The most splits that leave an SM few CTAs: two, or eight of the smallest."""
    tiles = [portable_tile(shape.rows, arch, itemsize, warps) for warps in (4, 8)]
    room = multiprocessors * (8 if tiles[0].rows == 16 else 2)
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
    if rows <= 8:
        yield from (Tiling("mma", 8, *tile) for tile in _MMA_8_ROWS)
    elif rows <= 32:
        yield from (Tiling("mma", _height(rows), *tile) for tile in _MMA)
    else:
        yield from (Tiling("mma", 64, *tile) for tile in _MMA_64_ROWS)
        if arch == "sm90":
            yield from (Tiling("wgmma", *tile) for tile in _WGMMA if tile[0] <= _height(rows))
    if arch == "sm90" and rows > 16:
        heights = {-(-rows // height): height for height in reversed(_SPECIALIZED)}
        for tiles, height in heights.items():  # the least that covers the rows with so many tiles
            if tiles > 1 and (height < 64 or (height < 128 and tiles > 4)):
                continue
            for columns, blocks in _SPECIALIZED[height]:
                yield Tiling("specialized", height, columns, blocks, columns // 16)


def _stages(tiling: Tiling, ctas_each: int, shared_memory: int) -> int:
    """How many steps are in flight, or 0 if too few fit."""
    step_bytes = tiling.step_bytes
    if tiling.kernel == "specialized":
        return min((shared_memory - tiling.columns * _EPILOGUE_BYTES) // step_bytes, _MOST_STAGES)
    fewest = 3 if tiling.kernel == "wgmma" else 2
    # An SM holds all its CTAs at once if it can, since one that starts late waits for memory alone.
    steps = (shared_memory - _RESERVED_BYTES) // step_bytes
    resident = min(ctas_each, steps // fewest)
    if resident > 1:
        return max(min(steps // resident, _MOST_STAGES - resident), fewest)
    stages = min(shared_memory // step_bytes, _MOST_STAGES)
    return stages if stages >= fewest else 0


def work_of(tiling: Tiling, shape: Shape, multiprocessors: int, shared_memory: int) -> Work:
    t, wgmma, is_split = tiling, tiling.kernel == "wgmma", tiling.splits > 1
    ctas = -(-t.ctas(*shape[:3]) * t.splits // multiprocessors)
    resident = min(ctas, shared_memory // (t.stages * t.step_bytes))
    steps = ctas * t.steps(shape.blocks)
    depth = steps * t.blocks * 32 / 1e6
    weights, results = depth * t.columns, ctas * t.rows * t.columns / 1e3
    of_any_kernel = Work(
        waves=-(-ctas // resident),
        second_kernels=is_split,
        split_sums=is_split * t.splits * shape.batch * shape.rows * shape.columns / 1e6,
    )
    if t.kernel == "specialized":
        return of_any_kernel._replace(
            specialized_weights=weights,
            specialized_products=weights * t.rows,
            specialized_results=results,
            tall_products=weights * max(t.rows - 64, 0),
            paired_weights=weights * (t.warps == 8 and t.rows > 32),
            banded_weights=weights * (len(t.bands) - 1),
            reorders=1,
            reordered_values=shape.batch * shape.rows * shape.blocks * 32 / 1e6,
        )
    return of_any_kernel._replace(
        mma_weights=weights * (not wgmma),
        wgmma_weights=weights * wgmma,
        exposed_weights=weights * (resident * t.warps <= 4),
        lone_weights=weights * (resident == 1 and not wgmma),
        activations=depth * t.rows,
        mma_products=weights * t.rows * (not wgmma),
        wgmma_products=weights * t.rows * wgmma,
        results=results * (1 if wgmma else t.blocks // 4),
        steps=steps / resident,
    )
