"""The rules for the tests and choices with which a softmax guards against rows without keys."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch

from mla_fx.algebra.facts import is_tensor, operation
from mla_fx.algebra.movement import follow_casts, operand, source_of
from mla_fx.algebra.reads import Read, Refusal
from mla_fx.algebra.selections import SELECTIONS, Selection, selection
from mla_fx.patterns.attention.softmax.evaluation import MASKED_INSIDE, Foreign, Softmax, rule
from mla_fx.patterns.attention.softmax.forms import Flag, Value, sum_with_sink

aten = torch.ops.aten

_COMPARISONS = {
    aten.eq: operator.eq,
    aten.ne: operator.ne,
    aten.gt: operator.gt,
    aten.ge: operator.ge,
    aten.lt: operator.lt,
    aten.le: operator.le,
}
_BOTH, _EITHER = (aten.logical_and, aten.bitwise_and), (aten.logical_or, aten.bitwise_or)


@rule(*SELECTIONS)
def _where(s: Softmax, read: Read) -> Value:
    if (found := selection(read)) is None:
        raise Foreign(read)
    if (joined := _logaddexp(s, found)) is not None:
        return joined
    chosen, other = s.form(found.chosen), s.form(found.other)
    for wanted, kept, fill in ((True, chosen, other), (False, other, chosen)):
        is_cleared = kept.is_weight and fill.is_constant and fill.constant == 0
        if is_cleared and s.is_a_mask(found.choice, wanted):
            return replace(kept, if_empty=0.0) if s.all_are_hidden else kept
    flag = s.flag(found.choice)  # last: the branches name the logits
    if not flag.is_uniform:
        raise Refusal(MASKED_INSIDE)
    if_empty = (chosen if flag.if_empty else other).if_empty
    return replace(chosen if flag.at_peak else other, if_empty=if_empty)


def _logaddexp(s: Softmax, found: Selection) -> Value | None:
    """PyTorch's spelling: `a` if both are one infinity, else `max + log1p(exp(min - max))`."""

    def inputs(read: Read, *kinds: Any) -> list[Read]:
        """Raises ValueError, as unpacking too few does, unless the read is of such an op."""
        read = follow_casts(s.space, read)
        node = read.node
        if operation(node) not in kinds or node.kwargs or not all(map(is_tensor, node.args)):
            raise ValueError
        return [follow_casts(s.space, operand(read, arg)) for arg in node.args]  # type: ignore[arg-type]

    try:
        larger, log = inputs(found.other, aten.add)
        smaller, shift = inputs(*inputs(*inputs(log, aten.log1p), aten.exp), aten.sub)
        order, a, b = inputs(larger, aten.where)
        is_infinite, is_equal = inputs(found.choice, *_BOTH)
        tests = inputs(order, aten.ge), inputs(is_equal, aten.eq), inputs(smaller, aten.where)
    except ValueError:
        return None
    if (shift, follow_casts(s.space, found.chosen), *tests) != (
        larger,
        a,
        [a, b],
        [a, b],
        [order, b, a],
    ):
        return None
    first, second = s.both(a, b)
    on_its_own = s.variant(sink=None, known={a: Value(lse=1.0, if_empty=-math.inf)})
    if on_its_own.flag(is_infinite) != Flag(False, True, True):
        return None
    return sum_with_sink(first.exp(), second.exp()).logarithm()


@rule(*_COMPARISONS)
def _compare(s: Softmax, read: Read) -> Flag:
    """A test against a bound that no value of a row with finite logits reaches."""
    compare, (first, second) = _COMPARISONS[operation(read.node)], read.node.args
    if first is second and compare in (operator.eq, operator.ne):
        is_nan = _is_nan(s, read)
        return is_nan if compare is operator.ne else is_nan.negated()
    subject = follow_casts(s.space, operand(read, first))  # type: ignore[arg-type]
    magnitude = operation(subject.node) is aten.abs
    value = s.form(operand(subject, source_of(subject.node)) if magnitude else subject)
    bound = s.argument(read, second)
    positive = bound.constant == 0 and _is_positive(s, value)
    if value.sink or not bound.is_constant or not (math.isinf(bound.constant) or positive):
        raise Refusal("the weights are compared with a threshold, which is not a softmax")
    if_empty = compare(abs(value.if_empty) if magnitude else value.if_empty, bound.constant)
    return Flag(compare(1.0, bound.constant), value.is_exponential or not value.logit, if_empty)


def _is_positive(s: Softmax, value: Value) -> bool:
    """Beside a sink, the keys' share can underflow."""
    return s.is_sum(value) if s.sink else value.is_exponential and not value.logit


@rule(aten.isnan)
def _is_nan(s: Softmax, read: Read) -> Flag:
    value = s.argument(read, read.node.args[0])
    s.tested_for_nan.append(value)
    return Flag(False, True, math.isnan(value.if_empty))


@rule(aten.isinf)
def _is_infinite(s: Softmax, read: Read) -> Flag:
    if (value := s.argument(read, read.node.args[0])).sink:
        raise Refusal("the sink is tested inside the softmax; change it before the softmax")
    return Flag(False, value.is_exponential or not value.logit, math.isinf(value.if_empty))


@rule(aten.logical_not, aten.bitwise_not)
def _not(s: Softmax, read: Read) -> Flag:
    return s.flag(operand(read, source_of(read.node))).negated()


@rule(*_BOTH, *_EITHER)
def connect(s: Softmax, read: Read) -> Flag:
    a, b = (s.flag(operand(read, node)) for node in read.node.args)  # type: ignore[arg-type]
    join = operator.or_ if operation(read.node) in _EITHER else operator.and_
    uniform = a.is_uniform and b.is_uniform
    return Flag(join(a.at_peak, b.at_peak), uniform, join(a.if_empty, b.if_empty))
