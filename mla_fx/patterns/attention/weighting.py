"""Reads the weights of a product as a softmax, and finds what it makes of a row without keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mla_fx.algebra.facts import is_tensor
from mla_fx.algebra.movement import follow_casts, operand
from mla_fx.algebra.products import Factor, Scaling, factor_of, scalings
from mla_fx.algebra.reads import Read, Refusal, axes_of
from mla_fx.algebra.selections import zeroings
from mla_fx.algebra.terms import axes_in, lift
from mla_fx.patterns.attention.conditions import Condition, Limit, conditions
from mla_fx.patterns.attention.scores import ScoreReader, Scores
from mla_fx.patterns.attention.softmax import Softmax
from mla_fx.patterns.attention.softmax.forms import Value, divide

_HIGHEST_FILL = -1e6  # after any scale


@dataclass(frozen=True)
class Weighting:
    """`factor * softmax(scores)`, and 0 outside `rows_kept`."""

    scores: Scores
    factor: Factor
    nan_if_empty: bool = False
    rows_kept: tuple[Condition, ...] = ()
    softmax: Softmax | None = None  # absent for a fused op
    guards_sink: bool = False  # a row without keys is zero even if its sink is minus infinity
    guards_nan_sink: bool = False  # or NaN
    clears_nan: bool = False  # a row of weights that would be NaN is zero
    nan_without_keys: bool = False  # an empty product is zero, unless its sum then divides it


class Unnormalised(Refusal):
    """The weights are exponentials whose sum has not divided them, or not yet."""


class WeightReader:
    """Peels what the graph does to the weights after the softmax."""

    def __init__(self, softmax: Softmax) -> None:
        self.space, self.key, self.softmax = softmax.space, softmax.key, softmax
        self.factor = Factor()
        self.cleared: tuple[Condition, ...] = ()
        self.parts: list[tuple[Read, int]] = []  # with exponents; their product is the softmax
        self.met_logits = False
        self.objection: Refusal | None = None  # to what was peeled

    def weights(self, read: Read, depth: int = 4) -> Value:
        read = follow_casts(self.space, read)
        self.softmax = Softmax(self.space, self.key, self.softmax.trusts_masks)
        try:
            value = self.softmax.value(read)
            if not (value.is_exponential and value.logit):
                raise Refusal("the values are weighted by something other than a softmax")
            self.parts = [(read, 1)]
            return value
        except Refusal as refusal:
            self.met_logits |= self.softmax.base is not None
            peeled = self._peeled(read, depth - 1) if depth else None
            if peeled is None:
                raise
            self.objection = self.objection or refusal
            return peeled

    def _inner(self, read: Read, depth: int) -> Value | None:
        try:
            return self.weights(read, depth)
        except Refusal:
            return None  # the caller reports the outermost refusal

    def _peeled(self, read: Read, depth: int) -> Value | None:
        for way in scalings(read):
            if (value := self._inner(way.scaled, depth)) is not None:
                self.factor *= factor_of(self.space, read, way.argument, way.exponent)
                return value
        for choice, wanted, kept in zeroings(self.space, read):
            if (value := self._inner(kept, depth)) is not None:
                self.cleared += self._conditions(choice, wanted)
                return value
        return None

    def _conditions(self, choice: Read, wanted: bool) -> tuple[Condition, ...]:
        return conditions(self.space, self.key, lift(self.space, choice), wanted)

    def _rescaled(self, total: Value, read: Read, way: Scaling) -> Value:
        """The weights times a later factor, which may be the softmax's own denominator."""
        if is_tensor(way.argument):
            part = operand(read, way.argument)
            try:
                total = total.times(self.softmax.value(part), way.exponent)
            except Refusal:
                pass  # not a part of the softmax, so an ordinary factor
            else:
                self.parts.append((part, way.exponent))
                return total
        self.factor *= factor_of(self.space, read, way.argument, way.exponent)
        return total

    def finished(self, total: Value, later: list[tuple[Read, Scaling]]) -> Weighting:
        """`later` is what multiplies or divides the product with the values."""
        softmax = self.softmax
        for read, way in later:
            total = self._rescaled(total, read, way)
        if (weight := softmax.weight(total)) is None:
            raise Unnormalised(
                self.objection
                or "the weights are not divided by their sum over the keys in this graph; divide "
                "either the weights or their product with the values"
            )
        assert softmax.logits is not None and softmax.temperature is not None
        inside = [self._conditions(*mask) for mask in dict.fromkeys(softmax.masks)]
        reader = ScoreReader(self.space, self.key, sum(inside, self.cleared))
        scores = reader.scaled(reader.logits(softmax.logits), Factor(softmax.temperature))
        key_axes = set(axes_of(self.key))
        rows = tuple(c for c in self.cleared if not isinstance(c, Limit))
        rows = tuple(c for c in rows if not key_axes & set(axes_in(c.term)))  # type: ignore[union-attr]
        keys = set(self.cleared) - set(rows)
        masks = [*map(set, inside), *filter(None, [keys])]
        if any(mask != set(scores.visible) or scores.offset is not None for mask in masks):
            raise Refusal(
                "weights are zeroed inside or after the softmax by another mask than the one on "
                "the scores; mask the scores only"
            )
        if softmax.has_floor and scores.offset is not None and not softmax.sink:
            raise Refusal(
                "the maximum has a floor, and a bias or a finite fill may put a whole row below "
                "it; fill with minus infinity, or make the floor float32's lowest number"
            )
        if any(fill > _HIGHEST_FILL for fill in scores.fills if scores.visible):
            raise Refusal("a finite fill is scaled until it may not hide; fill with minus infinity")
        odd = _with_fill(softmax, scores) if inside else softmax
        if self.cleared and self._of_zeros(odd.if_empty) != 0:
            raise Refusal(
                "weights are zeroed before a sum that may be NaN or zero divides them; divide first"
            )
        without_sink = 0.0 if keys else _product(self.parts, odd.if_empty)
        has_sink = softmax.sink and not keys
        if_empty = _product(self.parts, odd.if_only_the_sink) if has_sink else without_sink
        if_nan = _product(self.parts, softmax.if_nan)
        if any(x != 0 and not math.isnan(x) for x in (if_nan, softmax.if_nan(self.parts[0][0]))):
            raise Refusal("weights that are NaN are replaced by another number than zero")
        is_zero = if_empty == 0 and (without_sink == 0 or math.isnan(without_sink))
        if not is_zero and not (math.isnan(if_empty) and math.isnan(without_sink)):
            raise Refusal("a row without keys gets weights that are neither zero nor NaN")
        beside_nan = odd.variant(sink_if_empty=math.nan).if_empty
        if_nan_sink = self._of_zeros(beside_nan) if keys else _product(self.parts, beside_nan)
        return Weighting(
            scores,
            self.factor * Factor(weight),
            if_empty != 0,
            rows,
            softmax,
            guards_sink=bool(softmax.sink) and without_sink == 0,
            guards_nan_sink=bool(softmax.sink) and if_nan_sink == 0,
            clears_nan=if_nan == 0,
            nan_without_keys=self._of_zeros(softmax.if_no_keys) != 0,
        )

    def _of_zeros(self, value: Callable[[Read], float]) -> float:
        """What the softmax's parts after the product with the values make of a zero."""
        return 0.0 * _product(self.parts[1:], value)


def _with_fill(softmax: Softmax, scores: Scores) -> Softmax:
    """The softmax of a row in which every logit is the fill."""
    if len(fills := set(scores.fills)) > 1:
        raise Refusal("a mask inside the softmax meets several fills; fill with minus infinity")
    fill = next(iter(fills), -math.inf)
    return softmax.variant(logit_if_empty=fill / (softmax.temperature or 1))


def _product(parts: list[tuple[Read, int]], value: Callable[[Read], float]) -> float:
    total = 1.0
    for part, exponent in parts:
        total = total * value(part) if exponent > 0 else divide(total, value(part))
    return total
