"""Launch rules: which tiles to try on which GPU, and how far to split the keys.

The sm90 rules were measured. The others were chosen from the compiler's reports of registers and
shared memory, and have not run on their hardware.
"""

from collections.abc import Iterator

from mla_fx.kernels.attention.arguments import Tiling, Variant

MANY_REQUESTS = 128  # beyond these, a CTA often ends one and starts another


def tilings(arch: str, v: Variant, rows: int, requests: int) -> list[Tiling]:
    """Best first. The first that fits the shared memory is used. `rows` are a request's."""
    return [
        t._replace(group_size=_group_size(rows, t.rows)) for t in _tilings(arch, v, rows, requests)
    ]


def _tilings(arch: str, v: Variant, rows: int, requests: int) -> Iterator[Tiling]:
    """No rule depends on a length, so a growing cache keeps its kernel."""
    readers, rows = rows, v.heads if v.sparse else rows
    width, bits, float32 = (
        v.latent_width,
        v.latent.bits,
        32 in (v.query.bits, v.latent.bits, v.rope.bits),
    )
    by_key = v.sparse or v.bias == "key"
    indirect = v.paged or by_key  # a tile's load waits for another load
    scattered = (v.paged and v.page_size < 64) or by_key  # each key needs a look-up
    if arch == "interpreter":
        yield Tiling(16, 32, 128, 4, 1)
        return
    if arch == "sm90" and v.aligned and not float32 and (bits < 16 or v.one_scale):
        if rows > 16:
            # With three stages the tensor cores are busier. Up to 64 rows, memory is the limit.
            has_registers = bits == 16 and not (v.bias_by_row or v.keep_by_row)
            yield Tiling(64, 64, 256, 8, 3 if has_registers and readers > 64 else 2, gluon=True)
        elif width * bits > 512:  # a chunk has 64 words
            # With one stage two CTAs fit, and one reads while the other starts.
            one_stage = bits == 4 or (bits == 16 and requests > MANY_REQUESTS)
            yield Tiling(16, 64, 1024 // bits, 4, 1 if one_stage else 2, gluon=True)
    if not float32:
        # In narrower chunks a thread meets fewer keys, and so makes fewer look-ups.
        columns = 128 if bits == 16 or scattered else 256
        if arch == "sm90" and rows > 32:  # wgmma takes 64 rows
            warps = 4 if width <= 256 and bits == 16 else 8
            chunk = 128 if scattered else 256 if bits == 8 else 512
            yield Tiling(64, 64, chunk, warps, 2 + indirect)
        # Unaligned tiles would wait in registers, and spill.
        for ahead in (0,) if not v.aligned else (2, 1) if arch.startswith("sm") else (1,):
            # Triton divides the stages between a load and the one that it waits for.
            stages = 1 + ahead * (2 if indirect and arch.startswith("sm") else 1)
            if rows > 16:
                yield Tiling(32, 64, 256, 8, stages)
            # On sm90, one CTA an SM with large tiles beats two with small ones.
            if bits < 16 or width <= 256 or arch == "sm90":
                yield Tiling(16, 64, columns, 4, stages)
            yield Tiling(16, 32, columns, 4, stages)
        yield Tiling(16, 32, 128, 4, 1)
    yield Tiling(16, 16, 128, 4, 1)


def search_space(by_rule: list[Tiling]) -> list[Tiling]:
    """For autotuning: the rules' tilings, and their neighbours."""
    found = list(by_rule)
    for tiling in [tiling for tiling in found if not tiling.gluon][:2]:
        found.append(tiling._replace(keys=32 if tiling.keys == 64 else 64))
        found.append(tiling._replace(warps=4 if tiling.warps == 8 else 8))
    return list(dict.fromkeys(found))


def _group_size(rows: int, rows_a_cta: int) -> int:
    """As many CTAs as a request keeps busy, up to four."""
    q_tiles = -(-rows // rows_a_cta)
    return next(size for size in (4, 2, 1) if q_tiles % size == 0 or q_tiles >= 8 * size)


def choose_splits(q_tiles: int, tiles: int, ctas: int, start_cost: int) -> int:
    """The splits of each Q tile that finish soonest when `ctas` run at once."""

    def time(splits: int) -> int:
        waves = -(-q_tiles * splits // ctas)
        return waves * (-(-tiles // splits) + start_cost) + (start_cost if splits > 1 else 0)

    most = min(tiles, 3 * ctas // q_tiles)
    return min(range(1, max(most, 1) + 1), key=time)
