"""Finds the picks behind a top-k mask, so that only the picked keys need be read."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from mla_fx.algebra.reads import Group, Read, Space
from mla_fx.algebra.terms import (
    Apply,
    Constant,
    Term,
    apply,
    axes_in,
    constant_of,
    folded,
    leaves,
    map_leaves,
    rounded,
)
from mla_fx.patterns.attention.conditions import Limit, Test, as_term
from mla_fx.patterns.attention.scatters import are_distinct, read_scatter
from mla_fx.patterns.attention.scores import Scores, with_mask_changed

aten, prims = torch.ops.aten, torch.ops.prims

_HIGHEST_FILL = -6e4  # fp16 has no lower one
_ZERO_TESTS = {(aten.gt, 0), (aten.le, 0), (aten.eq, 0), (aten.ne, 0), (aten.ge, 1), (aten.lt, 1)}
_BOTH = (aten.logical_and, aten.bitwise_and, aten.mul)
_EITHER = (aten.logical_or, aten.bitwise_or)


@dataclass(frozen=True)
class Picks:
    keys: Term  # their numbers, along `nth`. Any that names no key is padding.
    nth: Group
    are_distinct: bool
    # Only where a finite fill hides the other keys. A row that is filled wholly then sees them too.
    is_picked: Term | None = None


def find_picks(space: Space, scores: Scores, key: sympy.Expr) -> Iterator[tuple[Picks, Scores]]:
    """The picks, and the scores with what is left of their mask."""
    shown = as_term(key, tuple(c for c in scores.visible if not isinstance(c, Limit)))
    for leaf in mask_reads(scores):
        if (found := read_scatter(space, leaf, key)) is None:
            continue
        if found.counts and not _only_tested_for_zero(scores, leaf):
            continue
        if any(space.facts.is_data_dependent(a.extent) for a in (*axes_in(found.keys), *leaf.axes)):
            continue
        picks = Picks(found.keys, found.nth, are_distinct(space, found.keys, found.nth, key))
        elsewhere = functools.partial(_value_if, leaf=leaf, value=found.unpicked)
        if elsewhere(shown) is False or elsewhere(scores.offset) == -math.inf:
            yield picks, _with_value(space, scores, key, leaf, found.picked)
        elif (elsewhere(scores.offset, roughly=True) or 0) <= _HIGHEST_FILL:
            is_picked = apply(aten.ne.Scalar, torch.bool, leaf, found.unpicked)
            yield replace(picks, is_picked=is_picked), scores


def mask_reads(scores: Scores) -> list[Read]:
    terms = [c.term for c in scores.visible if isinstance(c, Test)]
    terms += filter(None, [scores.offset])
    return [*dict.fromkeys(x for term in terms for x in leaves(term) if isinstance(x, Read))]


def _with_value(space: Space, scores: Scores, key: sympy.Expr, leaf: Read, value: Any) -> Scores:
    def change(term: Term) -> Term:
        if (known := _value_if(term, leaf, value)) is not None:
            return Constant(known, term.dtype)
        return map_leaves(term, lambda x: Constant(value, x.dtype) if x == leaf else x)

    return with_mask_changed(space, scores, key, change)


def _only_tested_for_zero(scores: Scores, count: Read) -> bool:
    """Whether a key that is picked twice then fares as one that is picked once."""

    @functools.cache
    def visit(term: Term) -> bool:
        if not isinstance(term, Apply):
            return term != count
        is_cast = term.operation is prims.convert_element_type and term.dtype == torch.bool
        is_test = is_cast or (term.operation, constant_of(term.inputs[-1])) in _ZERO_TESTS
        inputs = [x for x in term.inputs if isinstance(x, Term)]
        return (is_test and inputs[0] == count) or all(map(visit, inputs))

    tests = (*scores.visible, *scores.kept, *scores.swamped)
    terms = [c.term if isinstance(c, Test) else c.bound.term for c in tests]
    return all(map(visit, [*terms, *filter(None, [scores.offset])]))


def _value_if(term: Term | None, leaf: Read, value: Any, roughly: bool = False) -> Any:
    """What the leaf's value makes of a term, or None if that depends on more.

    `roughly`, a huge fill outweighs whatever is added to it.
    """

    def hides(number: Any) -> bool:
        return number is not None and number <= (_HIGHEST_FILL if roughly else -math.inf)

    @functools.cache
    def visit(term: Term) -> Any:
        if not isinstance(term, Apply):
            return value if term == leaf else constant_of(term)
        kind, tensors = term.operation, [x for x in term.inputs if isinstance(x, Term)]
        found = [visit(x) for x in tensors]
        if None not in found:
            return folded(term, dict(zip(tensors, found, strict=True)))
        if kind is aten.where and len(found) == 3:
            branches = found[1:] if found[0] is None else [found[1 if found[0] else 2]]
            if len(set(branches)) == 1 or all(map(hides, branches)):
                return None if None in branches else rounded(max(branches), term.dtype)
        elif all(x.dtype == torch.bool for x in (term, *tensors)) and kind in _BOTH + _EITHER:
            return (kind in _EITHER) if (kind in _EITHER) in found else None
        elif kind in (aten.add, aten.minimum) and not term.kwargs:
            return min(filter(hides, found), default=None)
        return None

    return None if term is None else visit(term)
