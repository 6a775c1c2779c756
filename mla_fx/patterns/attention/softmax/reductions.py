"""The rules for maxima and sums: over the keys, or over a log-sum-exp and the sink."""

import math
import operator
from dataclasses import replace

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import operation
from mla_fx.algebra.movement import follow_casts, operand, source_of
from mla_fx.algebra.products import before_reduction, reduced_dim
from mla_fx.algebra.reads import ONE, ZERO, Read, Refusal, axes_of, extent_of
from mla_fx.algebra.terms import constant_of, lift
from mla_fx.patterns.attention.softmax.evaluation import OTHER_AXIS, Softmax, name_of, rule
from mla_fx.patterns.attention.softmax.forms import (
    Flag,
    Value,
    maximum_with_sink,
    near,
    sum_with_sink,
)

aten = torch.ops.aten


def _surplus(s: Softmax, read: Read, reduction: Node) -> sympy.Expr:
    """How many more columns than keys a reduction runs over."""
    dim = reduced_dim(reduction)
    if dim is None or set(read.axes) & set(axes_of(s.key)):
        raise Refusal(OTHER_AXIS)
    return sympy.expand(s.space.shape(source_of(reduction))[dim] - extent_of(axes_of(s.key)))


def _over_keys(s: Softmax, read: Read, reduction: Node) -> tuple[Read, Read | None]:
    """What a reduction reads at the keys, and in one further column if it has one."""
    if (surplus := _surplus(s, read, reduction)) not in (0, 1):
        raise Refusal(OTHER_AXIS)
    if surplus and s.base is None:
        s.first_key = int(_straddles(s, before_reduction(read, reduction, s.key)))
    first, keys = s.first_key if surplus else 0, extent_of(axes_of(s.key))
    extra = before_reduction(read, reduction, ZERO if first else keys) if surplus else None
    if extra and constant_of(lift(s.space, extra, depth=1)) == -math.inf:
        extra = None  # PyTorch pads a maximum that may be empty
    return before_reduction(read, reduction, s.key + first), extra


def _straddles(s: Softmax, read: Read) -> bool:
    """Whether the columns come from two parts of a `cat`, as they do if the sink is first."""
    read = follow_casts(s.space, read)
    if operation(read.node) in (aten.exp, aten.sub):
        return _straddles(s, operand(read, source_of(read.node)))
    return operation(read.node) is aten.cat


def _stacked(s: Softmax, read: Read, reduction: Node) -> tuple[Value, Value] | None:
    """The two columns of `stack([lse, sink])`."""
    surplus = _surplus(s, read, reduction)
    if surplus == 0 or sympy.expand(surplus + extent_of(axes_of(s.key))) != 2:
        return None
    return s.both(*(before_reduction(read, reduction, column) for column in (ZERO, ONE)))


def _reduced(s: Softmax, inner: Read) -> Value:
    if (value := s.form(inner)).logit <= 0:
        raise Refusal("the weights are not a softmax: they fall as the logits rise")
    return value


@rule(aten.amax, operator.getitem)
def _maximum(s: Softmax, read: Read) -> Value:
    reduction = read.node
    if operation(reduction) is operator.getitem:
        reduction = source_of(read.node)
        if operation(reduction) is not aten.max or read.node.args[1] != 0:
            raise Refusal(f"the weights are not a softmax: they come from `{name_of(read)}`")
    if (pair := _stacked(s, read, reduction)) is not None:
        return maximum_with_sink(*pair)
    inner, extra = _over_keys(s, read, reduction)
    if s.base is None:
        s.bind(inner, extra, is_shifted=True)
    value = _reduced(s, inner)
    if value.is_exponential:
        raise Refusal("the weights are divided by their maximum, which is not a softmax")
    peak = value.plus(Value(logit=-1.0, peak=1.0), value.logit)
    return maximum_with_sink(peak, s.form(extra)) if extra else peak


@rule(aten.sum)
def _sum(s: Softmax, read: Read) -> Value:
    if (pair := _stacked(s, read, read.node)) is not None:
        return sum_with_sink(*pair)
    inner, extra = _over_keys(s, read, read.node)
    value = _reduced(s, inner)
    s.temperature = s.temperature or value.logit
    if not value.is_exponential or not near(value.logit, s.temperature):
        raise Refusal("the weights are not divided by their own sum")
    total = value.plus(Value(logit=-value.logit, lse=1.0))
    total = total if s.has_keys else replace(total, if_empty=0.0)
    return sum_with_sink(total, s.form(extra)) if extra else total


@rule(aten.any)
def _any(s: Softmax, read: Read) -> Flag:
    inner, extra = _over_keys(s, read, read.node)
    if not extra and inner.dtype == torch.bool and s.is_a_mask(inner, True):
        return Flag(True, True, s.has_keys and not s.all_are_hidden)
    flag = s.evaluate(inner)
    if extra or not isinstance(flag, Flag) or not (flag.at_peak or flag.is_uniform):
        raise Refusal("the weights depend on a test over the keys, which is not a softmax")
    return replace(flag, is_uniform=True, if_empty=flag.if_empty and s.has_keys)
