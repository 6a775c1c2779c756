"""The rules for the arithmetic inside a softmax."""

import math
from dataclasses import replace

import torch

from mla_fx.algebra.facts import is_tensor, operation
from mla_fx.algebra.movement import follow_casts, operand, source_of
from mla_fx.algebra.reads import Read, Refusal
from mla_fx.patterns.attention.softmax.evaluation import Foreign, Softmax, rule
from mla_fx.patterns.attention.softmax.forms import (
    Flag,
    Value,
    maximum_with_sink,
    number,
    sum_with_sink,
)
from mla_fx.patterns.attention.softmax.guards import connect

aten, prims = torch.ops.aten, torch.ops.prims

_NEGLIGIBLE = 1e-6  # beside a sum of at least 1; float32 sums err by as much
_BELOW_ANY_SCORE = -1e4
_LEVELS = {"lse"}, {"joint_lse"}
_SHIFTS = Value(peak=1.0), Value(joint_peak=1.0), Value(lse=1.0), Value(joint_lse=1.0)


@rule(aten.exp, aten.exp2)
def _exp(s: Softmax, read: Read) -> Value:
    inner = operand(read, source_of(read.node))
    if s.base is None and s.varies_by_key(inner):
        s.bind(inner, None, is_shifted=False)
    unit = math.log(2) if operation(read.node) is aten.exp2 else 1.0
    return s.form(inner).times(number(unit)).exp()


@rule(aten.log, aten.log2)
def _log(s: Softmax, read: Read) -> Value:
    unit = math.log(2) if operation(read.node) is aten.log2 else 1.0
    return s.argument(read, read.node.args[0]).logarithm().times(number(unit), -1)


@rule(aten.sigmoid)
def _sigmoid(s: Softmax, read: Read) -> Value:
    """`sigmoid(L - Z)` is the keys' share beside a sink."""
    if s.varies_by_key(read):
        raise Foreign(read)
    odds = s.argument(read, read.node.args[0]).times(number(-1)).exp()
    return number(1).times(sum_with_sink(number(1), odds), -1)


@rule(aten.add, aten.sub)
def _add(s: Softmax, read: Read) -> Value:
    a, b = s.arguments(read)
    sign = -1 if operation(read.node) is aten.sub else 1
    times = sign * s.argument(read, read.node.kwargs.get("alpha", 1)).constant
    if_empty = a.if_empty + times * b.if_empty
    if not (a.is_exponential or b.is_exponential):
        s.subtracts_lse |= any(x.logit and y.variables in _LEVELS for x, y in ((a, b), (b, a)))
        return replace(a.plus(b, times), if_empty=if_empty)
    for total, other in ((a, b), (b, a)) if times == 1 else ():
        if other.sink and other.is_exponential:
            return sum_with_sink(total, other)
        if other.is_constant and 0 <= other.constant <= _NEGLIGIBLE and s.is_sum(total):
            return replace(total, if_empty=if_empty)
    raise Refusal(
        "something is added to the softmax's weights or to their sum, such as an epsilon "
        f"above {_NEGLIGIBLE:g}; subtract the maximum, and guard the sum with clamp_min"
    )


@rule(aten.mul, aten.div)
def _multiply(s: Softmax, read: Read) -> Value | Flag:
    if read.dtype == torch.bool:
        return connect(s, read)
    if read.node.kwargs.get("rounding_mode"):
        raise Refusal("the weights are rounded, which is not a softmax")
    if operation(read.node) is aten.mul and (masked := _times_a_mask(s, read)) is not None:
        return masked
    a, b = s.arguments(read)
    return a.times(b, -1 if operation(read.node) is aten.div else 1)


def _times_a_mask(s: Softmax, read: Read) -> Value | None:
    if not (s.trusts_masks and all(map(is_tensor, read.node.args))):
        return None
    sides = [operand(read, argument) for argument in read.node.args]  # type: ignore[arg-type]
    for kept, mask in sides, sides[::-1]:
        mask = follow_casts(s.space, mask)
        if operation(mask.node) is prims.convert_element_type and mask.dtype != torch.bool:
            mask = operand(mask, source_of(mask.node))
        if mask.dtype == torch.bool and (value := s.form(kept)).is_weight:
            if not s.is_a_mask(mask, True):
                return None
            return replace(value, if_empty=value.if_empty * (not s.all_are_hidden))
    return None


@rule(aten.abs, aten.pow)
def _unchanged(s: Softmax, read: Read) -> Value:
    """The `abs` and the power of 1 in a norm of the exponentials."""
    value = s.argument(read, read.node.args[0])
    if not value.is_exponential or read.node.args[1:] not in ((), (1,)):
        raise Foreign(read)
    return value


@rule(aten.neg)
def _negate(s: Softmax, read: Read) -> Value:
    return s.argument(read, read.node.args[0]).times(number(-1))


@rule(aten.reciprocal)
def _reciprocal(s: Softmax, read: Read) -> Value:
    return number(1).times(s.argument(read, read.node.args[0]), -1)


@rule(aten.clamp_min, aten.maximum)
def _at_least(s: Softmax, read: Read) -> Value:
    """A sink that joins the maximum, or a floor that matters only in a row without keys."""
    value, floor = s.arguments(read)
    if value.sink or floor.sink:
        return maximum_with_sink(value, floor)
    value, floor = (floor, value) if value.is_constant else (value, floor)
    is_lowest = floor.constant <= torch.finfo(torch.float32).min
    is_shift = any(map(value.has_form_of, _SHIFTS))
    is_low = is_shift and floor.constant <= _BELOW_ANY_SCORE
    if not floor.is_constant or not (
        is_lowest or is_low or (s.is_sum(value) and floor.constant <= 1)
    ):
        raise Refusal("the softmax is clamped inside, which changes its weights")
    s.has_floor |= is_low and not is_lowest
    return replace(value, if_empty=max(value.if_empty, floor.constant))
