"""Takes apart keys that `cat` joined, where a top-k mask covers one part, as in DeepSeek-V4."""

import functools
from dataclasses import replace
from typing import NamedTuple

import sympy

from mla_fx.algebra.movement import follow, pieces
from mla_fx.algebra.reads import Axis, Group, Read, Space, axes_of
from mla_fx.algebra.terms import Term, lift, map_leaves, term_at
from mla_fx.patterns.attention.cache import Cache
from mla_fx.patterns.attention.masks import Mask, read_mask
from mla_fx.patterns.attention.operands import Operands, Side
from mla_fx.patterns.attention.picks import mask_reads
from mla_fx.patterns.attention.scores import Scores, with_mask_changed


class Part(NamedTuple):
    """An attention over some of the keys."""

    key: Group
    operands: Operands
    mask: Mask


def joined_parts(
    space: Space, scores: Scores, operands: Operands, key: Group, tokens: Group, heads: Group
) -> tuple[Part, ...]:
    """Empty unless a part has picks. The last part is one that has."""
    for cache in operands.caches:
        is_plain = not (cache.paging or cache.lengths or cache.packed)
        if len(key) != 1 or not is_plain or key[0] in cache.factor.axes:
            return ()
    for read in mask_reads(scores):
        spans = [p for p in pieces(space, read.node) if read.index[p.dim] == key[0]]
        sizes = [sympy.expand(span.stop - span.start) for span in spans]
        if not spans or sum(sizes) != key[0].extent or any(map(space.may_be_zero, sizes)):
            continue
        parts = []
        for n, (span, size) in enumerate(zip(spans, sizes, strict=True)):
            own = space.axis(("joined key", n), size)
            moved = {key[0]: own + span.start}
            change = functools.partial(_read_again, space, moved)
            mask = read_mask(
                space, with_mask_changed(space, scores, own, change, span.start), own, tokens, heads
            )
            parts.append(Part(axes_of(own), _moved(space, operands, moved, axes_of(own)), mask))
        if all(part.key for part in parts) and any(part.mask.picks for part in parts):
            return tuple(sorted(parts, key=lambda part: part.mask.picks is not None))
    return ()


def _read_again(space: Space, moved: dict[Axis, sympy.Expr], term: Term) -> Term:
    return map_leaves(term_at(term, moved), lambda x: lift(space, x) if isinstance(x, Read) else x)


def _moved(space: Space, operands: Operands, moved: dict[Axis, sympy.Expr], key: Group) -> Operands:
    def cache(old: Cache) -> Cache:
        return replace(old, data=follow(space, old.data.at(moved), old.columns), key=key)

    latent, *rope = (Side(side.query, cache(side.cache)) for side in operands.sides)
    return Operands(latent, rope[0] if rope else None, cache(operands.values))
