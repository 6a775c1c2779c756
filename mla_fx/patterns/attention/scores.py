"""Reads the logits as dot products of queries and keys, scaled, shifted and masked."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import is_tensor, operation
from mla_fx.algebra.integers import Integer
from mla_fx.algebra.movement import cast_source, follow, operand
from mla_fx.algebra.products import Factor, contraction, factor_of, scalings
from mla_fx.algebra.reads import Read, Refusal, Space, axes_of
from mla_fx.algebra.selections import Selection, selection, slice_fill
from mla_fx.algebra.terms import (
    Apply,
    Constant,
    Term,
    apply,
    cast,
    constant_of,
    float32,
    lift,
    rounded,
)
from mla_fx.patterns.attention.conditions import Condition, Limit, Test, as_term, conditions

aten, prims = torch.ops.aten, torch.ops.prims

F32 = torch.float32
_SWAMPS_ANY_SCORE = 1e30  # adding a score to a fill this large changes nothing in float32
_DEPTH = 24


class Product(NamedTuple):
    """`factor * sum(query * key over feature)`."""

    query: Read
    key: Read
    feature: sympy.Expr
    factor: Factor
    node: Node


@dataclass(frozen=True)
class Scores:
    """`(sum of products where kept, else 0) + offset` where visible, else minus infinity."""

    products: tuple[Product, ...]
    offset: Term | None = None  # float32
    kept: tuple[Condition, ...] = ()
    visible: tuple[Condition, ...] = ()
    # Like `kept`, where the offset is so large that only a score of NaN or infinity would show.
    swamped: tuple[Condition, ...] = ()
    fills: tuple[float, ...] = ()  # the logits that the graph gives to keys that are not visible


class ScoreReader:
    """`cleared` are the conditions outside which the graph zeroes the weights afterwards."""

    def __init__(self, space: Space, key: sympy.Expr, cleared: tuple[Condition, ...] = ()) -> None:
        self.space, self.key, self.cleared = space, key, cleared
        self._key_axes = set(axes_of(key))
        self._read: dict[Read, Scores | None] = {}
        self._obstacle: Read | None = None

    def logits(self, read: Read) -> Scores:
        scores = self._scores(read, _DEPTH)
        if scores is not None:
            return scores
        if self._obstacle is None or self._obstacle.node.op == "placeholder":
            raise Refusal(
                "the scores are computed outside this graph",
                "; if a graph break lies between the query-key product and the softmax, remove it "
                "(fullgraph=True shows its cause)",
            )
        name = getattr(operation(self._obstacle.node), "__name__", self._obstacle.node.name)
        raise Refusal(
            f"the scores pass through `{name}` before the softmax, and the kernel takes only "
            "scales, biases and masks there; capped or otherwise transformed logits are not fused"
        )

    def _scores(self, read: Read, depth: int) -> Scores | None:
        read = follow(self.space, read)
        if not self._key_axes & set(read.axes) or not read.dtype.is_floating_point:
            return None
        if depth == 0:
            self._obstacle = self._obstacle or read
            return None
        if read not in self._read:
            scores = self._parse(read, depth - 1)
            if scores is not None and scores.offset is not None and read.dtype.itemsize < 4:
                scores = replace(scores, offset=_overflowing(scores.offset, read.dtype))
            self._read[read] = scores and _in_type(scores, read.dtype)
        return self._read[read]

    def _parse(self, read: Read, depth: int) -> Scores | None:
        kind = operation(read.node)
        if (source := cast_source(read)) is not None:
            return self._scores(source, depth)
        if kind in (aten.add, aten.sub):
            first, second = read.node.args
            alpha = factor_of(self.space, read, read.node.kwargs.get("alpha", 1))
            sign = Factor(-1.0 if kind is aten.sub else 1.0)
            return self._sum(read, first, second, alpha * sign, depth)
        if (choice := selection(read)) is not None:
            return self._selected(read, choice, depth)
        if (fill := slice_fill(self.space, read)) is not None:
            scores = self._scores(fill.other, depth)
            return scores and self._filled(scores, fill.choice, False, cast(fill.value, read.dtype))
        if kind in (aten.maximum, aten.clamp_min) and (floored := self._floored(read, depth)):
            return floored
        for way in scalings(read):
            if (scores := self._scores(way.scaled, depth)) is not None:
                return self.scaled(scores, factor_of(self.space, read, way.argument, way.exponent))
        if (product := self._product(read, depth)) is None and kind not in (aten.mul, aten.div):
            self._obstacle = self._obstacle or read
        return product

    def _product(self, read: Read, depth: int) -> Scores | None:
        found = contraction(self.space, read, ("features", read.node))
        if found is None:
            return None
        query, key = found.left, found.right
        if self._key_axes & set(query.axes):
            query, key = key, query
        if self._key_axes & set(query.axes):
            # A batched product may repeat the query for every key.
            query, key = (follow(self.space, side, axes_of(found.index)) for side in (query, key))
            query, key = (key, query) if self._key_axes & set(query.axes) else (query, key)
            if self._key_axes & set(query.axes):
                return None
        scores = Scores((Product(query, key, found.index, found.factor, read.node),))
        if found.addend is None:
            return scores
        other = self._scores(found.addend, depth)
        if other is not None:
            return self._merged(scores, self.scaled(other, Factor(found.beta)))
        return self.shifted(scores, lift(self.space, found.addend), Factor(found.beta))

    def _side(self, read: Read, argument: Any, depth: int) -> Scores | None:
        return self._scores(operand(read, argument), depth) if is_tensor(argument) else None

    def _term(self, read: Read, argument: Any) -> Term:
        if is_tensor(argument):
            return lift(self.space, operand(read, argument))
        return factor_of(self.space, read, argument).term

    def _sum(self, read: Read, first: Any, second: Any, times: Factor, depth: int) -> Scores | None:
        a, b = self._side(read, first, depth), self._side(read, second, depth)
        if b is None:
            return a and self.shifted(a, self._term(read, second), times)
        b = self.scaled(b, times)
        return self._merged(a, b) if a else self.shifted(b, self._term(read, first), Factor())

    def _merged(self, a: Scores, b: Scores) -> Scores:
        if a.kept or b.kept:
            raise Refusal("only a part of the scores is masked; add the parts first, then mask")
        offset = _total(a.offset, b.offset)
        visible, fills = a.visible + b.visible, a.fills + b.fills
        return Scores(a.products + b.products, offset, visible=visible, fills=fills)

    def scaled(self, scores: Scores, factor: Factor) -> Scores:
        if factor == Factor():
            return scores
        if factor.powers or not 0 < factor.constant < math.inf:
            scores = self._softened(scores)  # minus infinity may become plus infinity or NaN
        products = tuple(p._replace(factor=p.factor * factor) for p in scores.products)
        offset = scores.offset and apply(aten.mul.Tensor, F32, scores.offset, factor.term)
        fills = tuple(fill * factor.constant for fill in scores.fills)
        return replace(scores, products=products, offset=offset, fills=fills)

    def shifted(self, scores: Scores, bias: Term, times: Factor) -> Scores:
        keeps_order = not times.powers and 0 < times.constant < math.inf
        added = self._unmasked(bias) if keeps_order else Scores((), float32(bias))
        added = self.scaled(added, times)
        return replace(
            scores,
            offset=_total(scores.offset, added.offset),
            visible=scores.visible + added.visible,
            fills=scores.fills + added.fills,
        )

    def _unmasked(self, bias: Term) -> Scores:
        """An additive mask as what it adds to the visible keys, and which those are."""
        if constant_of(bias) == 0:
            return Scores(())
        if isinstance(bias, Apply) and bias.operation is aten.where:
            choice, *branches = bias.inputs
            for wanted, (kept, fill) in ((True, branches), (False, branches[::-1])):
                visible = conditions(self.space, self.key, choice, wanted)
                if self._hides(level := constant_of(cast(fill, bias.dtype)), visible):
                    return _hidden(self._unmasked(cast(kept, bias.dtype)), visible, level)
        if isinstance(bias, Apply) and bias.operation in (prims.convert_element_type, aten.add):
            parts = [x for x in bias.inputs if not isinstance(x, torch.dtype)]
            floats = all(isinstance(x, Term) and x.dtype.is_floating_point for x in parts)
            if floats and not bias.kwargs and bias.dtype.itemsize > 1:
                total = functools.reduce(self._merged, map(self._unmasked, parts))
                if total.offset is None:
                    return _in_type(total, bias.dtype)
        return Scores((), float32(bias))

    def _hides(self, fill: float | None, visible: tuple[Condition, ...]) -> bool:
        """A finite fill shows only in a row that it fills wholly, unless that is cleared later."""
        if fill is None:
            return False
        return fill == -math.inf or (fill <= -1e8 and set(visible) <= set(self.cleared))

    def _selected(self, read: Read, found: Selection, depth: int) -> Scores | None:
        choice, *branches = found
        sides = [self._scores(branch, depth) for branch in branches]
        if (sides[0] is None) == (sides[1] is None):
            self._obstacle = read if sides[0] else self._obstacle
            return None
        wanted = sides[0] is not None
        scores: Any = sides[not wanted]
        fill = cast(lift(self.space, branches[wanted]), read.dtype)
        return self._filled(scores, lift(self.space, choice), wanted, fill)

    def _floored(self, read: Read, depth: int) -> Scores | None:
        """`max(scores, finfo.min)`, which turns minus infinity into a finite fill."""
        for inner, bound in (read.node.args, read.node.args[::-1]):
            floor = constant_of(self._term(read, bound) if is_tensor(bound) else bound)
            if floor is None or not torch.finfo(F32).min <= floor <= -_SWAMPS_ANY_SCORE:
                continue
            if (scores := self._side(read, inner, depth)) is not None:
                scores = self._softened(scores)
                raised = scores.offset and apply(aten.clamp_min.default, F32, scores.offset, floor)
                return replace(scores, offset=raised)
        return None

    def _filled(self, scores: Scores, choice: Term, wanted: bool, fill: Term) -> Scores:
        """`scores if choice == wanted else fill`."""
        visible = conditions(self.space, self.key, choice, wanted)
        if self._hides(constant_of(fill), visible):
            return _hidden(scores, visible, constant_of(fill))
        return self._overwritten(self._softened(scores), visible, fill)

    def _softened(self, scores: Scores) -> Scores:
        """The same scores, with the hidden keys' minus infinity written into the offset."""
        if not scores.visible:
            return scores
        return self._overwritten(
            replace(scores, visible=()), scores.visible, Constant(-math.inf, F32)
        )

    def _overwritten(self, scores: Scores, kept: tuple[Condition, ...], fill: Term) -> Scores:
        before = scores.offset or Constant(0.0, F32)
        offset = apply(aten.where.self, F32, as_term(self.key, kept), before, float32(fill))
        if abs(constant_of(fill) or 0) >= _SWAMPS_ANY_SCORE:
            return replace(scores, offset=offset, swamped=scores.swamped + kept)
        return replace(scores, offset=offset, kept=scores.kept + kept)


def with_mask_changed(
    space: Space, scores: Scores, key: sympy.Expr, change: Callable[[Term], Term], first: Any = 0
) -> Scores:
    """Reads the mask again, with each of its terms changed. `key` counts from the key `first`."""

    def changed(found: tuple[Condition, ...]) -> tuple[Condition, ...]:
        before = Integer(sympy.sympify(first))
        limits = [c for c in found if isinstance(c, Limit)]
        moved = [
            Limit(c.bound.plus(before, -1), c.is_end, c.as_sum.plus(before, -1)) for c in limits
        ]
        tests = [
            conditions(space, key, change(c.term), c.wanted) for c in found if isinstance(c, Test)
        ]
        return tuple(itertools.chain(moved, *tests))

    kept, visible, swamped = map(changed, (scores.kept, scores.visible, scores.swamped))
    result = replace(scores, offset=None, kept=kept, visible=visible, swamped=swamped)
    if scores.offset is None:
        return result
    return ScoreReader(space, key).shifted(result, change(scores.offset), Factor())


def _hidden(scores: Scores, visible: tuple[Condition, ...], fill: float) -> Scores:
    return replace(scores, visible=scores.visible + visible, fills=(*scores.fills, fill))


def _in_type(scores: Scores, dtype: torch.dtype) -> Scores:
    return replace(scores, fills=tuple(rounded(fill, dtype) for fill in scores.fills))


def _total(a: Term | None, b: Term | None) -> Term | None:
    return (a or b) if a is None or b is None else apply(aten.add.Tensor, F32, a, b)


def _overflowing(offset: Term, dtype: torch.dtype) -> Term:
    """A finite fill can be minus infinity in 16 bits. Inductor would drop a plain cast to them."""
    limits = torch.finfo(dtype)
    edge = limits.max / (2 - limits.eps) * (2 - limits.eps / 2)
    beyond = apply(aten.le.Scalar, torch.bool, offset, -edge)
    return apply(aten.where.self, F32, beyond, Constant(-math.inf, F32), offset)
