"""Recognises a softmax by algebra, however it is written out.

Weights are a softmax if their form (see `forms`) comes to exp(t * S - L), or to exp(S - L') with a
sink. A log-sum-exp is a multiple of L or of L'.
"""

import copy
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import is_tensor, operation
from mla_fx.algebra.movement import follow_casts, operand, source_of
from mla_fx.algebra.products import before_reduction, reduced_dim
from mla_fx.algebra.reads import ZERO, Read, Refusal, Space, axes_of, extent_of
from mla_fx.algebra.selections import SELECTIONS, selection
from mla_fx.algebra.terms import constant_of, lift
from mla_fx.patterns.attention.forms import Flag, Value, near, number

aten = torch.ops.aten

_OTHER_AXIS = (
    "the softmax does not run over the axis that is then summed with the values; attention "
    "normalises over the keys"
)
_MASKED_INSIDE = "a mask is applied inside or after the softmax; mask the scores before it"
_OTHER_SINK = "a further logit joins the softmax, but is not shifted and scaled like the others"
_DEEPEST = 60
_NEGLIGIBLE = 1e-6  # beside a sum of at least 1; float32 sums err by as much


_COMPARISONS = {
    aten.eq: operator.eq,
    aten.ne: operator.ne,
    aten.gt: operator.gt,
    aten.ge: operator.ge,
    aten.lt: operator.lt,
    aten.le: operator.le,
}


class _Foreign(Refusal):
    """A value that is no part of the softmax so far."""

    def __init__(self, read: Read) -> None:
        super().__init__(
            f"the weights are not a plain softmax: they also depend on `{_name(read)}`; apply "
            "masks and scales to the scores, and turn dropout off"
        )
        self.read = read


class Softmax:
    """Evaluates reads as forms in one softmax's logits, which the first maximum it meets names."""

    def __init__(self, space: Space, key: sympy.Expr) -> None:
        self.space, self.key = space, key
        self.logits: Read | None = None
        self.base: Read | None = None  # the logits before any cast
        self.sink: Read | None = None  # a further logit that has no value
        self.temperature: float | None = None
        self.is_shifted = True  # if not, the graph overflows on large logits
        self.subtracts_lse = False  # in one piece, so that a huge logit rounds log(sum) away
        self._tested_for_nan: list[Value] = []
        self._depth = 0
        self._first_key = 0  # among the columns that a reduction runs over
        # The odd row for which each value's `if_empty` is worked out.
        self._logit_if_empty = self._sink_if_empty = -math.inf
        self._has_keys = True
        self._values: dict[Read, Value | Flag] = {}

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
            return self._value(read)
        except _Foreign as foreign:
            if self.base is None or self.sink or set(foreign.read.axes) & set(axes_of(self.key)):
                raise
            trial = self._variant(sink=foreign.read)
            value = trial._value(read)
            if value.sink or not (value.joint_peak or value.joint_lse):
                raise
            vars(self).update(vars(trial))
            return value

    def if_only_the_sink(self, read: Read) -> float:
        """A value in a row without keys whose sink is 0. `if_empty` is for minus infinity."""
        return self._variant(_sink_if_empty=0.0)._value(read).if_empty

    def if_nan(self, read: Read) -> float:
        """A value in a row with a logit of NaN, which makes the row's maximum NaN."""
        tested = self._tested_for_nan
        terms = [v for v in tested if v.logit and not (v.lse or v.joint_lse)]
        peaks = [v for v in tested if not v.logit and not v.is_exponential]
        if terms and (peaks or not all(v.peak or v.joint_peak for v in terms)):
            raise Refusal("NaN is cleared key by key inside the softmax; clear the weights instead")
        return self._variant(_logit_if_empty=math.nan, _sink_if_empty=0.0)._value(read).if_empty

    def if_no_keys(self, read: Read) -> float:
        """A value where the keys are not hidden but absent, so that any sum over them is 0."""
        return self._variant(_has_keys=False, _sink_if_empty=0.0)._value(read).if_empty

    def _variant(self, **changes: Any) -> "Softmax":
        other = copy.copy(self)
        vars(other).update(changes, _values={}, _tested_for_nan=[])
        return other

    def _value(self, read: Read) -> Value:
        found = self._evaluate(read)
        if not isinstance(found, Value):
            raise Refusal("the weights are multiplied by a test, which is not a softmax")
        return found

    def _flag(self, read: Read) -> Flag:
        if not isinstance(found := self._evaluate(read), Flag):
            raise Refusal(_MASKED_INSIDE)
        return found

    def _argument(self, read: Read, argument: Any) -> Value:
        if is_tensor(argument):
            return self._value(operand(read, argument))
        if isinstance(argument, Node):
            raise Refusal("the softmax is scaled inside by a size; scale the scores before it")
        return number(argument)

    def _evaluate(self, read: Read) -> Value | Flag:
        read = follow_casts(self.space, read)
        if read == self.base:
            return Value(logit=1.0, if_empty=self._logit_if_empty)
        if read == self.sink:
            return Value(sink=1.0, if_empty=self._sink_if_empty)
        if read not in self._values:
            rule = _RULES.get(operation(read.node))
            if rule is not None and self._depth < _DEEPEST:
                self._depth += 1
                try:
                    self._values[read] = rule(self, read)
                finally:
                    self._depth -= 1
            elif (constant := constant_of(lift(self.space, read, depth=1))) is not None:
                return number(constant)
            elif self.base is not None and read.node is self.base.node:
                raise Refusal(_OTHER_AXIS)
            else:
                raise _Foreign(read)
        return self._values[read]

    def _bind(self, logits: Read, extra: Read | None, is_shifted: bool) -> None:
        """Name the logits, unless they are a shifted copy of other logits."""
        try:
            self.value(logits)
        except Refusal:
            self._values.clear()
            self._tested_for_nan.clear()
            self.logits, self.base = logits, follow_casts(self.space, logits)
            self.sink = extra and follow_casts(self.space, extra)
            self.temperature, self.is_shifted = None, is_shifted

    def _over_keys(self, read: Read, reduction: Node) -> tuple[Read, Read | None]:
        """What a reduction reads at the keys, and in one further column if it has one."""
        keys, dim = extent_of(axes_of(self.key)), reduced_dim(reduction)
        if dim is None or set(read.axes) & set(axes_of(self.key)):
            raise Refusal(_OTHER_AXIS)
        surplus = sympy.expand(self.space.shape(source_of(reduction))[dim] - keys)
        if surplus not in (0, 1):
            raise Refusal(_OTHER_AXIS)
        if surplus and self.base is None:
            self._first_key = int(self._straddles(before_reduction(read, reduction, self.key)))
        first = self._first_key if surplus else 0
        extra = before_reduction(read, reduction, ZERO if first else keys) if surplus else None
        if extra and constant_of(lift(self.space, extra, depth=1)) == -math.inf:
            extra = None  # PyTorch pads a maximum that may be empty
        return before_reduction(read, reduction, self.key + first), extra

    def _straddles(self, read: Read) -> bool:
        """Whether the columns come from two parts of a `cat`, as they do if the sink is first."""
        read = follow_casts(self.space, read)
        if operation(read.node) in (aten.exp, aten.sub):
            return self._straddles(operand(read, source_of(read.node)))
        return operation(read.node) is aten.cat

    def _reduced(self, inner: Read) -> Value:
        if (value := self._value(inner)).logit <= 0:
            raise Refusal("the weights are not a softmax: they fall as the logits rise")
        return value

    def _maximum(self, read: Read) -> Value:
        reduction = read.node
        if operation(reduction) is operator.getitem:
            reduction = source_of(read.node)
            if operation(reduction) is not aten.max or read.node.args[1] != 0:
                raise Refusal(f"the weights are not a softmax: they come from `{_name(read)}`")
        inner, extra = self._over_keys(read, reduction)
        if self.base is None:
            self._bind(inner, extra, is_shifted=True)
        value = self._reduced(inner)
        if value.is_exponential:
            raise Refusal("the weights are divided by their maximum, which is not a softmax")
        peak = value.plus(Value(logit=-1.0, peak=1.0), value.logit)
        return _maximum_with_sink(peak, self._value(extra)) if extra else peak

    def _sum(self, read: Read) -> Value:
        inner, extra = self._over_keys(read, read.node)
        value = self._reduced(inner)
        self.temperature = self.temperature or value.logit
        if not value.is_exponential or not near(value.logit, self.temperature):
            raise Refusal("the weights are not divided by their own sum")
        total = value.plus(Value(logit=-value.logit, lse=1.0))
        total = total if self._has_keys else replace(total, if_empty=0.0)
        return _sum_with_sink(total, self._value(extra)) if extra else total

    def _exp(self, read: Read) -> Value:
        inner = operand(read, source_of(read.node))
        if self.base is None:
            self._bind(inner, None, is_shifted=False)
        unit = math.log(2) if operation(read.node) is aten.exp2 else 1.0
        return self._value(inner).times(number(unit)).exp()

    def _log(self, read: Read) -> Value:
        unit = math.log(2) if operation(read.node) is aten.log2 else 1.0
        return self._argument(read, read.node.args[0]).logarithm().times(number(unit), -1)

    def _pair(self, read: Read) -> tuple[Value, Value]:
        """Both arguments. The one that is a row's statistic goes first: it names the logits."""
        first, second = read.node.args[:2]
        key = set(axes_of(self.key))
        source = operand(read, first) if isinstance(first, Node) and is_tensor(first) else None
        is_statistic = source is not None and not key & set(follow_casts(self.space, source).axes)
        if is_statistic and (self.base or not self._may_be_sink(source)):  # type: ignore[arg-type]
            return self._argument(read, first), self._argument(read, second)
        later = self._argument(read, second)
        return self._argument(read, first), later

    def _may_be_sink(self, read: Read) -> bool:
        return operation(follow_casts(self.space, read).node) not in _RULES

    def _add(self, read: Read) -> Value:
        a, b = self._pair(read)
        sign = -1 if operation(read.node) is aten.sub else 1
        times = sign * self._argument(read, read.node.kwargs.get("alpha", 1)).constant
        if_empty = a.if_empty + times * b.if_empty
        if not (a.is_exponential or b.is_exponential):
            self.subtracts_lse |= any(
                x.logit and y.variables == {"lse"} for x, y in ((a, b), (b, a))
            )
            return replace(a.plus(b, times), if_empty=if_empty)
        for total, other in ((a, b), (b, a)) if times == 1 else ():
            if other.sink and other.is_exponential:
                return _sum_with_sink(total, other)
            if other.is_constant and 0 <= other.constant <= _NEGLIGIBLE and self._is_sum(total):
                return replace(total, if_empty=if_empty)
        raise Refusal(
            "something is added to the softmax's weights or to their sum, such as an epsilon "
            f"above {_NEGLIGIBLE:g}; subtract the maximum, and guard the sum with clamp_min"
        )

    def _is_sum(self, value: Value) -> bool:
        """Whether it is the sum of exp(S - M), which is at least 1 unless the row is empty."""
        shift = -(self.temperature or 0)
        sums = Value(lse=1.0, peak=shift), Value(joint_lse=1.0, joint_peak=shift)
        return any(value.has_form_of(form.exp()) for form in sums)

    def _multiply(self, read: Read) -> Value | Flag:
        if read.dtype == torch.bool:
            return self._connect(read)
        if read.node.kwargs.get("rounding_mode"):
            raise Refusal("the weights are rounded, which is not a softmax")
        a, b = self._pair(read)
        return a.times(b, -1 if operation(read.node) is aten.div else 1)

    def _unchanged(self, read: Read) -> Value:
        """The `abs` and the power of 1 in a norm of the exponentials."""
        value = self._argument(read, read.node.args[0])
        if not value.is_exponential or read.node.args[1:] not in ((), (1,)):
            raise _Foreign(read)
        return value

    def _negate(self, read: Read) -> Value:
        return self._argument(read, read.node.args[0]).times(number(-1))

    def _reciprocal(self, read: Read) -> Value:
        return number(1).times(self._argument(read, read.node.args[0]), -1)

    def _at_least(self, read: Read) -> Value:
        """A sink that joins the maximum, or a floor that matters only in an empty row."""
        value, floor = self._pair(read)
        if value.sink or floor.sink:
            return _maximum_with_sink(*((value, floor) if floor.sink else (floor, value)))
        lowest = floor.constant <= torch.finfo(torch.float32).min
        if not floor.is_constant or not ((self._is_sum(value) and floor.constant <= 1) or lowest):
            raise Refusal("the softmax is clamped inside, which changes its weights")
        return replace(value, if_empty=max(value.if_empty, floor.constant))

    def _where(self, read: Read) -> Value:
        if (found := selection(read)) is None:
            raise _Foreign(read)
        chosen, other = self._value(found.chosen), self._value(found.other)
        flag = self._flag(found.choice)  # last: the branches name the logits
        if not flag.is_uniform:
            raise Refusal(_MASKED_INSIDE)
        if_empty = (chosen if flag.if_empty else other).if_empty
        return replace(chosen if flag.at_peak else other, if_empty=if_empty)

    def _compare(self, read: Read) -> Flag:
        """A test against a bound that no value of a row with finite logits reaches."""
        compare, (first, second) = _COMPARISONS[operation(read.node)], read.node.args
        if first is second and compare in (operator.eq, operator.ne):
            is_nan = self._is_nan(read)
            return is_nan if compare is operator.ne else is_nan.negated()
        subject = follow_casts(self.space, operand(read, first))  # type: ignore[arg-type]
        magnitude = operation(subject.node) is aten.abs
        value = self._value(operand(subject, source_of(subject.node)) if magnitude else subject)
        bound = self._argument(read, second)
        positive = bound.constant == 0 and self._is_positive(value)
        if value.sink or not bound.is_constant or not (math.isinf(bound.constant) or positive):
            raise Refusal("the weights are compared with a threshold, which is not a softmax")
        if_empty = compare(abs(value.if_empty) if magnitude else value.if_empty, bound.constant)
        return Flag(compare(1.0, bound.constant), value.is_exponential or not value.logit, if_empty)

    def _is_positive(self, value: Value) -> bool:
        """Beside a sink, the keys' share can underflow."""
        return self._is_sum(value) if self.sink else value.is_exponential and not value.logit

    def _is_nan(self, read: Read) -> Flag:
        value = self._argument(read, read.node.args[0])
        self._tested_for_nan.append(value)
        return Flag(False, True, math.isnan(value.if_empty))

    def _is_infinite(self, read: Read) -> Flag:
        if (value := self._argument(read, read.node.args[0])).sink:
            raise Refusal("the sink is tested inside the softmax; change it before the softmax")
        return Flag(False, value.is_exponential or not value.logit, math.isinf(value.if_empty))

    def _not(self, read: Read) -> Flag:
        return self._flag(operand(read, source_of(read.node))).negated()

    def _connect(self, read: Read) -> Flag:
        a, b = (self._flag(operand(read, node)) for node in read.node.args)  # type: ignore[arg-type]
        either = operation(read.node) in (aten.logical_or, aten.bitwise_or)
        join = operator.or_ if either else operator.and_
        uniform = a.is_uniform and b.is_uniform
        return Flag(join(a.at_peak, b.at_peak), uniform, join(a.if_empty, b.if_empty))

    def _any(self, read: Read) -> Flag:
        inner, extra = self._over_keys(read, read.node)
        flag = self._evaluate(inner)
        if extra or not isinstance(flag, Flag) or not (flag.at_peak or flag.is_uniform):
            raise Refusal("the weights depend on a test over the keys, which is not a softmax")
        return replace(flag, is_uniform=True, if_empty=flag.if_empty and self._has_keys)


def _maximum_with_sink(peak: Value, sink: Value) -> Value:
    """`max(M + r, Z + r) = M' + r`, for any rest r."""
    rest = sink.plus(Value(sink=1.0), -1)
    if sink.is_exponential or not peak.has_form_of(rest.plus(Value(peak=1.0))):
        raise Refusal(_OTHER_SINK)
    either = peak.if_empty, sink.if_empty
    if_empty = math.nan if any(map(math.isnan, either)) else max(either)
    return replace(rest.plus(Value(joint_peak=1.0)), if_empty=if_empty)


def _sum_with_sink(total: Value, sink: Value) -> Value:
    """`exp(L + r) + exp(Z + r) = exp(L' + r)`, for any rest r."""
    rest = sink.plus(Value(sink=1.0), -1)
    if not sink.is_exponential or not total.has_form_of(rest.plus(Value(lse=1.0))):
        raise Refusal(_OTHER_SINK)
    return replace(rest.plus(Value(joint_lse=1.0)), if_empty=total.if_empty + sink.if_empty)


def _name(read: Read) -> str:
    return getattr(operation(read.node), "__name__", "an input of the graph")


_RULES: dict[Any, Callable[[Softmax, Read], Value | Flag]] = {
    **dict.fromkeys((aten.amax, operator.getitem), Softmax._maximum),
    aten.sum: Softmax._sum,
    **dict.fromkeys((aten.exp, aten.exp2), Softmax._exp),
    **dict.fromkeys((aten.log, aten.log2), Softmax._log),
    **dict.fromkeys((aten.add, aten.sub), Softmax._add),
    **dict.fromkeys((aten.mul, aten.div), Softmax._multiply),
    **dict.fromkeys((aten.abs, aten.pow), Softmax._unchanged),
    aten.neg: Softmax._negate,
    aten.reciprocal: Softmax._reciprocal,
    **dict.fromkeys((aten.clamp_min, aten.maximum), Softmax._at_least),
    **dict.fromkeys(SELECTIONS, Softmax._where),
    **dict.fromkeys(_COMPARISONS, Softmax._compare),
    aten.isnan: Softmax._is_nan,
    aten.isinf: Softmax._is_infinite,
    **dict.fromkeys((aten.logical_not, aten.bitwise_not), Softmax._not),
    **dict.fromkeys(
        (aten.logical_and, aten.bitwise_and, aten.logical_or, aten.bitwise_or), Softmax._connect
    ),
    aten.any: Softmax._any,
}
