"""Puts what hides keys into the cheapest form that the op takes."""

from dataclasses import dataclass, replace

import sympy
import torch

from mla_fx.algebra.integers import Integer
from mla_fx.algebra.reads import (
    Axis,
    Group,
    Space,
    affine,
    axes_of,
    extent_of,
    last_of,
    position_in,
)
from mla_fx.algebra.terms import Constant, Term, apply, axes_in
from mla_fx.patterns.attention.conditions import Condition, Limit, as_term
from mla_fx.patterns.attention.picks import Picks, find_picks
from mla_fx.patterns.attention.scores import Scores

aten = torch.ops.aten

_Q_TILE_ROWS = 64
_FEW_KEYS = 512  # a small test should show what a real model gets


@dataclass(frozen=True)
class Mask:
    # The last token sees this many keys, and each before it one fewer.
    causal_length: Integer | None = None
    ends: tuple[Integer, ...] = ()
    starts: tuple[Integer, ...] = ()
    bias: Term | None = None
    keep_scores: Term | None = None
    visible: Term | None = None  # where the bias is 0, if it is minus infinity elsewhere
    picks: Picks | None = None  # the rest then counts only at the picked keys


def varying_axes(space: Space, scores: Scores, key: sympy.Expr) -> tuple[set[Axis], set[Axis]]:
    """The axes that the limits and picks depend on, and those that any part of the mask does."""
    picks, scores = next(find_picks(space, scores, key), (None, scores))
    limits = {a for c in scores.visible if isinstance(c, Limit) for a in c.bound.axes}
    limits.update(axes_in(picks.keys) if picks else ())
    tests = [c.term for c in scores.visible if not isinstance(c, Limit)]
    return limits, limits | set(axes_in(*tests, *filter(None, [scores.offset])))


def read_mask(space: Space, scores: Scores, key: sympy.Expr, tokens: Group, heads: Group) -> Mask:
    for picks, rest in find_picks(space, scores, key):
        if not set(axes_in(picks.keys)) & set(heads) and _saves(space, picks, key, tokens, heads):
            return replace(dense_mask(space, rest, key, tokens, heads), picks=picks)
    return dense_mask(space, scores, key, tokens, heads)


def _saves(space: Space, picks: Picks, key: sympy.Expr, tokens: Group, heads: Group) -> bool:
    """Under a dense mask, the tokens of a Q tile share each key. A dynamic length may yet grow."""
    sizes = (extent_of(group) for group in (picks.nth, axes_of(key), tokens, heads))
    count, keys, queries, rows = map(space.facts.hint, sizes)
    if not (last_of(key).is_number and queries.is_number and rows.is_number):
        return True
    sharing = min(queries, max(_Q_TILE_ROWS // rows, 1))
    return bool(keys <= _FEW_KEYS or count * sharing <= keys)


def dense_mask(space: Space, scores: Scores, key: sympy.Expr, tokens: Group, heads: Group) -> Mask:
    limits: list[Limit] = []
    others: list[Condition] = []
    for condition in dict.fromkeys(scores.visible):
        is_limit = isinstance(condition, Limit) and not set(condition.bound.axes) & set(heads)
        # An offset hides the keys far below its row's highest, which must be a visible key's.
        if is_limit and scores.offset is None:
            limits.append(condition)  # type: ignore[arg-type]
        else:
            others.append(condition)
    bias, visible = scores.offset, None
    if others:
        shown, hidden = as_term(key, tuple(others)), Constant(-torch.inf, torch.float32)
        visible = shown if bias is None else None
        bias = apply(
            aten.where.self, torch.float32, shown, bias or Constant(0.0, torch.float32), hidden
        )
    keys = Integer(last_of(key) + 1)
    ends = [end for end in limits if end.is_end and not _at_most(space, keys, end.bound)]
    for end in list(ends):  # one at a time, or two spellings of one bound would remove each other
        if any(other is not end and _implies(space, other, end, tokens) for other in ends):
            ends.remove(end)
    bounds = (limit.bound for limit in limits if not limit.is_end)
    starts = tuple(start for start in bounds if not _at_most(space, start, Integer()))
    kept = scores.kept + scores.swamped
    keep = as_term(key, kept) if kept else None
    if len(ends) == 1 and (length := _causal_length(ends[0], tokens)) is not None:
        return Mask(length, (), starts, bias, keep, visible)
    return Mask(None, tuple(end.bound for end in ends), starts, bias, keep, visible)


def _causal_length(end: Limit, tokens: Group) -> Integer | None:
    """This takes the graph's sum not to wrap from one token of a request to the next."""
    length = end.as_sum.plus(Integer(extent_of(tokens) - 1 - position_in(tokens)))
    if not tokens or set(length.axes) & set(tokens):
        return None
    if length.is_tensor or not length.tensors:
        return length
    return end.bound.at({axis: axis.extent - 1 for axis in tokens})


def _implies(space: Space, tight: Limit, loose: Limit, tokens: Group) -> bool:
    """Sums of tensors may wrap, so they are compared only where a causal mask is to be gained."""
    if _causal_length(tight, tokens) is not None:
        return _at_most(space, tight.as_sum, loose.as_sum)
    return _at_most(space, tight.bound, loose.bound)


def _at_most(space: Space, small: Integer, large: Integer) -> bool:
    gap = large.plus(small, -1)
    steps, least = affine(gap.position)
    if gap.tensors or not all(step.is_number for _, step in steps):
        return False
    least += sum(step * (axis.extent - 1) for axis, step in steps if step < 0)
    return space.facts.is_nonnegative(least)
