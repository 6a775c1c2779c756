"""Evaluates reads as forms, by one rule for each op, and finds out which are logits and sink."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import sympy
from torch.fx import Node

from mla_fx.algebra.facts import is_tensor, operation
from mla_fx.algebra.movement import follow, follow_casts, operand
from mla_fx.algebra.products import scalings
from mla_fx.algebra.reads import Read, Refusal, Space, axes_of
from mla_fx.algebra.terms import constant_of, lift
from mla_fx.patterns.attention.softmax.forms import Flag, Value, number

OTHER_AXIS = (
    "the softmax does not run over the axis that is then summed with the values; attention "
    "normalises over the keys"
)
MASKED_INSIDE = "a mask is applied inside or after the softmax; mask the scores before it"
_DEEPEST = 60
_MOST_STEPS_TO_A_SINK = 4

Rule = TypeVar("Rule", bound=Callable[["Softmax", Read], Value | Flag])
_RULES: dict[Any, Callable[["Softmax", Read], Value | Flag]] = {}


def rule(*operations: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operations, function))
        return function

    return register


def name_of(read: Read) -> str:
    return getattr(operation(read.node), "__name__", "an input of the graph")


class Foreign(Refusal):
    """A value that is no part of the softmax so far."""

    def __init__(self, read: Read) -> None:
        super().__init__(
            f"the weights are not a plain softmax: they also depend on `{name_of(read)}`; apply "
            "masks and scales to the scores, and turn dropout off"
        )
        self.reads = [read]  # and what is computed from it, the nearest first


class Mask(NamedTuple):
    """A boolean inside the softmax that is taken to equal `wanted` just at the visible keys."""

    choice: Read
    wanted: bool


class Softmax:
    """One softmax, whose logits the first maximum that it meets names.

    With `trusts_masks`, the caller must check that each of `masks` is the one on the scores.
    """

    def __init__(self, space: Space, key: sympy.Expr, trusts_masks: bool = False) -> None:
        self.space, self.key, self.trusts_masks = space, key, trusts_masks
        self.logits: Read | None = None
        self.base: Read | None = None  # the logits before any cast
        self.root: Read | None = None  # and before any constant factors, whose product is `unit`
        self.unit = 1.0
        self.sink: Read | None = None  # a further logit that has no value
        self.temperature: float | None = None
        self.is_shifted = True  # if not, the graph overflows on large logits
        self.subtracts_lse = False  # in one piece, so that a huge logit rounds log(sum) away
        self.has_floor = False  # under its shift, so that a row filled with less has no weights
        self.masks: tuple[Mask, ...] = ()
        self.first_key = 0  # among the columns that a reduction runs over
        self.tested_for_nan: list[Value] = []
        # The odd row for which each value's `if_empty` is worked out.
        self.logit_if_empty = self.sink_if_empty = -math.inf
        self.has_keys = True
        self.known: dict[Read, Value | Flag] = {}
        self._depth = 0

    def weight(self, weights: Value) -> float | None:
        """The constant c if the value is c times the softmax."""
        if self.temperature is None:
            return None
        total = Value(joint_lse=1.0) if self.sink else Value(lse=1.0)
        wanted = Value(logit=self.temperature, constant=weights.constant).plus(total, -1).exp()
        return math.exp(weights.constant) if weights.has_form_of(wanted) else None

    def value(self, read: Read) -> Value:
        """One foreign value is tried as the sink. It is one if it joins the maximum or the sum."""
        try:
            return self.form(read)
        except Foreign as foreign:
            refusals: list[Refusal] = []
            for sink in foreign.reads[:_MOST_STEPS_TO_A_SINK]:
                if self.base is None or self.sink or self.varies_by_key(sink):
                    break
                trial = self.variant(sink=sink)
                try:
                    value = trial.form(read)
                except Refusal as refusal:
                    refusals.append(refusal)
                    continue
                if not value.sink and (value.joint_peak or value.joint_lse):
                    vars(self).update(vars(trial))
                    return value
                refusals.append(foreign)
            raise (*refusals, foreign)[0] from None

    def if_empty(self, read: Read) -> float:
        return self.form(read).if_empty

    def if_only_the_sink(self, read: Read) -> float:
        """A value in a row without keys whose sink is 0. `if_empty` is for minus infinity."""
        return self.variant(sink_if_empty=0.0).if_empty(read)

    def if_nan(self, read: Read) -> float:
        """A value in a row with a logit of NaN, which makes the row's maximum NaN."""
        tested = self.tested_for_nan
        terms = [v for v in tested if v.logit and not (v.lse or v.joint_lse)]
        peaks = [v for v in tested if not v.logit and not v.is_exponential]
        if terms and (peaks or not all(v.peak or v.joint_peak for v in terms)):
            raise Refusal("NaN is cleared key by key inside the softmax; clear the weights instead")
        return self.variant(logit_if_empty=math.nan, sink_if_empty=0.0).if_empty(read)

    def if_no_keys(self, read: Read) -> float:
        """A value where the keys are not hidden but absent, so that any sum over them is 0."""
        return self.variant(has_keys=False, sink_if_empty=0.0).if_empty(read)

    def variant(self, **changes: Any) -> "Softmax":
        other = copy.copy(self)
        vars(other).update({"known": {}, "tested_for_nan": [], **changes})
        return other

    def varies_by_key(self, read: Read) -> bool:
        return bool(set(follow_casts(self.space, read).axes) & set(axes_of(self.key)))

    def form(self, read: Read) -> Value:
        found = self.evaluate(read)
        if not isinstance(found, Value):
            raise Refusal("the weights are multiplied by a test, which is not a softmax")
        return found

    def flag(self, read: Read) -> Flag:
        if not isinstance(found := self.evaluate(read), Flag):
            raise Refusal(MASKED_INSIDE)
        return found

    def argument(self, read: Read, argument: Any) -> Value:
        if is_tensor(argument):
            return self.form(operand(read, argument))
        if isinstance(argument, Node):
            raise Refusal("the softmax is scaled inside by a size; scale the scores before it")
        return number(argument)

    def arguments(self, read: Read) -> tuple[Value, Value]:
        first, second = read.node.args[:2]
        if is_tensor(first) and self._goes_first(operand(read, first)):  # type: ignore[arg-type]
            return self.argument(read, first), self.argument(read, second)
        later = self.argument(read, second)
        return self.argument(read, first), later

    def both(self, first: Read, second: Read) -> tuple[Value, Value]:
        if not self._goes_first(first):
            self.form(second)
        return self.form(first), self.form(second)

    def _goes_first(self, read: Read) -> bool:
        """A row's statistic does, since it names the logits. A sink does not."""
        may_be_sink = operation(follow_casts(self.space, read).node) not in _RULES
        return not self.varies_by_key(read) and bool(self.base or not may_be_sink)

    def evaluate(self, read: Read) -> Value | Flag:
        read = follow_casts(self.space, read)
        if read in (self.base, self.root):
            unit = 1.0 if read == self.base else self.unit
            return Value(logit=1 / unit, if_empty=self.logit_if_empty / unit)
        if read == self.sink:
            return Value(sink=1.0, if_empty=self.sink_if_empty)
        if read not in self.known:
            function = _RULES.get(operation(read.node))
            if function is not None and self._depth < _DEEPEST:
                self._depth += 1
                try:
                    self.known[read] = function(self, read)
                except Foreign as foreign:
                    foreign.reads.append(read)
                    raise
                finally:
                    self._depth -= 1
            elif (constant := constant_of(lift(self.space, read, depth=1))) is not None:
                return number(constant)
            elif self.base is not None and read.node is self.base.node:
                raise Refusal(OTHER_AXIS)
            else:
                raise Foreign(read)
        return self.known[read]

    def bind(self, logits: Read, extra: Read | None, is_shifted: bool) -> None:
        """Name the logits, unless they are a shifted copy of other logits."""
        try:
            self.value(logits)
        except Refusal:
            self.known.clear()
            self.tested_for_nan.clear()
            self.logits, self.base = logits, follow_casts(self.space, logits)
            self.root, self.unit = self._unscaled(self.base)
            self.sink = extra and follow_casts(self.space, extra)
            self.temperature, self.is_shifted = None, is_shifted
            self.has_floor, self.masks = False, ()

    def _unscaled(self, read: Read) -> tuple[Read, float]:
        """A softmax in base 2 may take its log-sum-exp of `logits * ln 2`."""
        for scaled, factor, exponent in scalings(read):
            if isinstance(factor, int | float) and 0 < factor < math.inf:
                root, unit = self._unscaled(follow_casts(self.space, scaled))
                return root, unit * factor**exponent
        return read, 1.0

    def is_a_mask(self, choice: Read, wanted: bool) -> bool:
        """Whether a boolean that is no test of the logits may be the scores' mask. Notes it."""
        if not (self.trusts_masks and self.base and self.varies_by_key(choice)):
            return False
        try:
            self.variant().flag(choice)
        except Refusal:
            self.masks += (Mask(follow(self.space, choice), wanted),)
            return True
        return False

    @property
    def all_are_hidden(self) -> bool:
        """In the odd row. One with a logit of NaN has a visible key."""
        return not math.isnan(self.logit_if_empty)

    def is_sum(self, value: Value) -> bool:
        """Whether it is the sum of exp(S - M), which is at least 1 unless the row is empty."""
        shift = -(self.temperature or 0)
        sums = Value(lse=1.0, peak=shift), Value(joint_lse=1.0, peak=shift)
        sums += (Value(joint_lse=1.0, joint_peak=shift),)  # type: ignore[assignment]
        return any(value.has_form_of(form.exp()) for form in sums)
