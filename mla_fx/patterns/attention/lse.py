"""Finds the log-sum-exp and the largest of an attention's logits, where the graph uses them."""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import is_tensor, operation, reach
from mla_fx.algebra.movement import RESHAPES, source_of
from mla_fx.algebra.reads import Axis, Read, Refusal, axes_of
from mla_fx.algebra.terms import rounded
from mla_fx.patterns.attention.scores import Scores
from mla_fx.patterns.attention.sites import LOGARITHMS
from mla_fx.patterns.attention.softmax import Softmax
from mla_fx.patterns.attention.softmax.forms import Value, near

aten, prims = torch.ops.aten, torch.ops.prims

_VIEWS = (*RESHAPES, aten.permute)
_LINEAR = (*_VIEWS, aten.add, aten.sub, aten.mul, aten.div, aten.neg)


@dataclass(frozen=True)
class Statistic:
    """`output = times * lse + plus`, for the base-2 LSE of the row that `rows` names."""

    output: Read
    rows: tuple[tuple[Axis, sympy.Expr], ...]
    times: float
    plus: float
    if_empty: float
    with_sink: bool  # whether the attention's sink counts too
    is_largest: bool = False  # the row's largest logit, in natural units, stands for the LSE


def find_lse(softmax: Softmax, scores: Scores, region: list[Node]) -> Iterator[Statistic]:
    """`region` holds the nodes computed from the scores, short of the attention's output."""
    evaluated = functools.cache(functools.partial(_evaluated, softmax))

    def passes(node: Node) -> bool:
        return _is_linear(node) and evaluated(node) is not None

    for log in (node for node in region if operation(node) in LOGARITHMS):
        for node in (log, *filter(passes, reach([log], lambda node: node.users, passes))):
            # A view stays a view of its base, which is replaced.
            if operation(node) not in _VIEWS and (form := evaluated(node)) is not None:
                yield from filter(None, [_as_statistic(softmax, scores, node, *form)])


def is_maximum(node: Node) -> bool:
    is_first = operation(node) is operator.getitem and node.args[1] == 0
    return operation(source_of(node)) is aten.max if is_first else operation(node) is aten.amax


def largest_logit(softmax: Softmax, scores: Scores, maximum: Node) -> Statistic | None:
    form = _evaluated(softmax, maximum)
    return form and _as_statistic(softmax, scores, maximum, *form)


def _evaluated(softmax: Softmax, node: Node) -> tuple[Softmax, Value] | None:
    own = Softmax(softmax.space, softmax.key, softmax.trusts_masks)
    try:
        return own, own.value(softmax.space.whole(node))
    except Refusal:
        return None  # it then counts as another consumer of the scores


def over_a_finite_fill(lse: Statistic, scores: Scores, may_have_no_keys: bool) -> Statistic:
    """A fill that counted as hiding, since its weights are cleared, is the LSE of a filled row."""
    if not any(map(math.isfinite, scores.fills)):
        return lse
    if len(scores.fills) > 1 or scores.offset or lse.with_sink or may_have_no_keys:
        raise Refusal(
            "the log-sum-exp or the largest logit of a row without keys would show a finite fill; "
            "fill with minus infinity"
        )
    level = lse.times / (1 if lse.is_largest else math.log(2)) * scores.fills[0] + lse.plus
    return replace(lse, if_empty=rounded(level, torch.float32))


def _is_linear(node: Node) -> bool:
    return is_tensor(node) and operation(node) in (*_LINEAR, prims.convert_element_type)


def _as_statistic(
    softmax: Softmax, scores: Scores, node: Node, own: Softmax, value: Value
) -> Statistic | None:
    space, ours, theirs = softmax.space, softmax.root, own.root
    output, is_largest = space.whole(node), value.variables in ({"peak"}, {"joint_peak"})
    if value.is_exponential or not (is_largest or value.variables in ({"lse"}, {"joint_lse"})):
        return None
    if ours is None or theirs is None or ours.node is not theirs.node or not softmax.temperature:
        return None
    temperature = softmax.temperature * softmax.unit / own.unit  # as of their logits
    with_sink = bool(value.joint_lse or value.joint_peak)
    if (with_sink or not is_largest) and not near(own.temperature or is_largest, temperature):
        return None
    rows = space.unify(ours.index, theirs.index)
    if rows is None or any(rows.get(axis) != axis for axis in axes_of(softmax.key)):
        return None
    if not math.isnan(own.if_nan(output)):
        return None
    if not set(own.masks) <= {m._replace(choice=m.choice.at(rows)) for m in softmax.masks}:
        return None
    has_fill = scores.offset is not None or any(map(math.isfinite, scores.fills))
    if has_fill and (own.masks or own.has_floor):
        return None  # a filled row's statistic is then neither the fill nor that of no keys
    if own.sink and (
        not with_sink
        or own.sink != (softmax.sink and softmax.sink.at(rows))
        or not near(own.if_only_the_sink(output), value.constant)
    ):
        return None
    (times,) = (getattr(value, name) for name in value.variables)
    times *= 1 / temperature if is_largest else math.log(2)
    found = output, tuple(rows.items()), times, value.constant, value.if_empty
    return Statistic(*found, with_sink, is_largest)
