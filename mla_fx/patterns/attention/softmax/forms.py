"""The values inside a softmax, as linear forms and their exponentials.

Let S be the logits, M their maximum over the keys and L = log(sum(exp(t * S))) for a temperature
t. A sink Z is a further logit that has no value; M' and L' are M and L with it, and K is the
larger of L and Z. Every value inside a softmax is linear in these, or the exponential of such a
form.

Each value also carries what floating point makes of it in a row whose logits are all minus
infinity, since spellings differ there.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from mla_fx.algebra.reads import Refusal

_VARIABLES = ("logit", "peak", "lse", "sink", "joint_peak", "joint_lse", "joint_level")
_OTHER_SINK = "a further logit joins the softmax, but is not shifted and scaled like the others"


def near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-9)


def divide(a: float, b: float) -> float:
    return a / b if b else a * math.inf


def _log(a: float) -> float:
    return math.log(a) if a > 0 else -math.inf if a == 0 else math.nan


@dataclass(frozen=True)
class Value:
    """The coefficients of S, M, L, Z, M', L' and K, and a constant."""

    logit: float = 0.0
    peak: float = 0.0
    lse: float = 0.0
    sink: float = 0.0
    joint_peak: float = 0.0
    joint_lse: float = 0.0
    joint_level: float = 0.0
    constant: float = 0.0
    is_exponential: bool = False
    if_empty: float = 0.0

    @property
    def is_constant(self) -> bool:
        return not self.is_exponential and not self.variables

    @property
    def is_weight(self) -> bool:
        """Whether it is 0 at a key whose logit is minus infinity."""
        return self.is_exponential and self.logit > 0

    @property
    def variables(self) -> set[str]:
        return {name for name in _VARIABLES if getattr(self, name)}

    def has_form_of(self, other: "Value") -> bool:
        names = (*_VARIABLES, "constant", "is_exponential")
        return all(near(getattr(self, name), getattr(other, name)) for name in names)

    def plus(self, other: "Value", times: float = 1.0) -> "Value":
        """Adds the linear forms, and leaves the rest as it is."""

        def total(name: str) -> Any:
            a, b = getattr(self, name), times * getattr(other, name)
            return 0.0 if math.isclose(a, -b, rel_tol=1e-7) else a + b

        return replace(self, **{name: total(name) for name in (*_VARIABLES, "constant")})

    def times(self, other: "Value", exponent: int = 1) -> "Value":
        a, b = self.if_empty, other.if_empty
        if_empty = a * b if exponent > 0 else divide(a, b)
        if other.is_constant and not self.is_exponential and other.constant:
            return Value(if_empty=if_empty).plus(self, other.constant**exponent)
        if self.is_constant and not other.is_exponential and exponent > 0:
            return Value(if_empty=if_empty).plus(other, self.constant)
        return replace(self.logarithm().plus(other.logarithm(), exponent).exp(), if_empty=if_empty)

    def exp(self) -> "Value":
        if self.is_exponential:
            raise Refusal("the weights are an exponential of an exponential, not a softmax")
        if_empty = (
            math.exp(min(self.if_empty, 700.0)) if self.if_empty < math.inf else self.if_empty
        )
        return replace(self, is_exponential=True, if_empty=if_empty)

    def logarithm(self) -> "Value":
        if self.is_constant and self.constant > 0:
            return number(math.log(self.constant))
        if not self.is_exponential:
            raise Refusal("the weights are not a softmax: they multiply logits with each other")
        return replace(self, is_exponential=False, if_empty=_log(self.if_empty))


def number(value: float) -> Value:
    return Value(constant=float(value), if_empty=float(value))


def maximum_with_sink(a: Value, b: Value) -> Value:
    """`max(M + r, Z + r) = M' + r` and `max(L + r, Z + r) = K + r`, for any rest r."""
    level, sink = (b, a) if a.sink > b.sink else (a, b)
    rest, either = sink.plus(Value(sink=1.0), -1), (a.if_empty, b.if_empty)
    if_empty = math.nan if any(map(math.isnan, either)) else max(either)
    joins = (Value(peak=1.0), Value(joint_peak=1.0)), (Value(lse=1.0), Value(joint_level=1.0))
    for alone, joint in joins:
        if not sink.is_exponential and level.has_form_of(rest.plus(alone)):
            return replace(rest.plus(joint), if_empty=if_empty)
    raise Refusal(_OTHER_SINK)


def sum_with_sink(a: Value, b: Value) -> Value:
    """`exp(L + r) + exp(Z + r) = exp(L' + r)`, for any rest r. With r = -L the first is 1."""
    total, sink = (b, a) if a.sink > b.sink else (a, b)
    if total.is_constant and total.constant > 0:
        total = total.logarithm().exp()
    rest = sink.plus(Value(sink=1.0), -1)
    if not sink.is_exponential or not total.has_form_of(rest.plus(Value(lse=1.0))):
        raise Refusal(_OTHER_SINK)
    return replace(rest.plus(Value(joint_lse=1.0)), if_empty=a.if_empty + b.if_empty)


@dataclass(frozen=True)
class Flag:
    """A test that guards against empty rows."""

    at_peak: bool  # at the largest logit of a row that is not empty
    is_uniform: bool  # whether it is the same for all keys of such a row
    if_empty: bool

    def negated(self) -> "Flag":
        return Flag(not self.at_peak, self.is_uniform, not self.if_empty)
