"""Launch rules: which tiles to try on which GPU, and how far to split the keys.

The sm90 rules were measured. The others were chosen from the compiler's reports of registers and
shared memory, and have not run on their hardware.
"""

from collections.abc import Iterator
from typing import NamedTuple

from mla_fx.kernels.attention.arguments import Tiling

MANY_REQUESTS = 128


class Workload(NamedTuple):
    """What the rules depend on. It holds no length, so a growing cache keeps its kernel."""

    rows: int  # of a request
    width: int  # of the latent part
    cache_bits: int
    float32: bool
    aligned: bool  # so that tiles are copied asynchronously, 16 bytes at a time
    indirect: bool  # a tile's load waits for another load: of page numbers, or of a bias
    scattered: bool  # each key needs a look-up of its own
    many_requests: bool  # so that a CTA often ends one and starts another
    suits_gluon: bool


def tilings(arch: str, work: Workload) -> Iterator[Tiling]:
    """Best first. The first that fits the shared memory is used."""
    if arch == "interpreter":
        yield Tiling(16, 32, 128, 4, 1, group_size=_group_size(work, 16))
        return
    if arch == "sm90" and work.suits_gluon:
        if work.rows > 16:
            yield Tiling(64, 64, 512, 8, 1, gluon=True, group_size=_group_size(work, 64))
        elif work.width * work.cache_bits > 512:  # a chunk has 64 words
            # With one stage two CTAs fit, and one reads while the other starts.
            one_stage = work.cache_bits == 4 or (work.cache_bits == 16 and work.many_requests)
            yield Tiling(16, 64, 1024 // work.cache_bits, 4, 1 if one_stage else 2, gluon=True)
    if not work.float32:
        # In narrower chunks a thread meets fewer keys, and so makes fewer look-ups.
        columns = 128 if work.cache_bits == 16 or work.scattered else 256
        if arch == "sm90" and work.rows > 32:  # wgmma takes 64 rows
            warps = 4 if work.width <= 256 and work.cache_bits == 16 else 8
            chunk = 128 if work.scattered else 256 if work.cache_bits == 8 else 512
            yield Tiling(64, 64, chunk, warps, 2 + work.indirect, group_size=_group_size(work, 64))
        # Unaligned tiles would wait in registers, and spill.
        for ahead in (0,) if not work.aligned else (2, 1) if arch.startswith("sm") else (1,):
            # Triton divides the stages between a load and the one that it waits for.
            stages = 1 + ahead * (2 if work.indirect and arch.startswith("sm") else 1)
            if work.rows > 16:
                yield Tiling(32, 64, 256, 8, stages, group_size=_group_size(work, 32))
            # On sm90, one CTA an SM with large tiles beats two with small ones.
            if work.cache_bits < 16 or work.width <= 256 or arch == "sm90":
                yield Tiling(16, 64, columns, 4, stages, group_size=_group_size(work, 16))
            yield Tiling(16, 32, columns, 4, stages, group_size=_group_size(work, 16))
        yield Tiling(16, 32, 128, 4, 1, group_size=_group_size(work, 16))
    yield Tiling(16, 16, 128, 4, 1, group_size=_group_size(work, 16))


def search_space(arch: str, work: Workload) -> list[Tiling]:
    """For autotuning: the rules' tilings, and their neighbours."""
    found = list(tilings(arch, work))
    for tiling in [tiling for tiling in found if not tiling.gluon][:2]:
        found.append(tiling._replace(keys=32 if tiling.keys == 64 else 64))
        found.append(tiling._replace(warps=4 if tiling.warps == 8 else 8))
    return list(dict.fromkeys(found))


def _group_size(work: Workload, rows: int) -> int:
    """As many CTAs as a request keeps busy, up to four."""
    q_tiles = -(-work.rows // rows)
    return next(
        group_size
        for group_size in (4, 2, 1)
        if q_tiles % group_size == 0 or q_tiles >= 8 * group_size
    )


def choose_splits(q_tiles: int, tiles: int, ctas: int, start_cost: int) -> int:
    """The splits of each Q tile that finish soonest when `ctas` run at once."""

    def time(splits: int) -> int:
        waves = -(-q_tiles * splits // ctas)
        return waves * (-(-tiles // splits) + start_cost) + (start_cost if splits > 1 else 0)

    most = min(tiles, 3 * ctas // q_tiles)
    return min(range(1, max(most, 1) + 1), key=time)
