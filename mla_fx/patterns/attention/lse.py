"""Finds the log-sum-exp of an attention's logits, where the graph computes it too."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import is_tensor, operation, reach
from mla_fx.algebra.movement import RESHAPES
from mla_fx.algebra.reads import (
    Axis,
    Read,
    Refusal,
    Space,
    axes_of,
)
from mla_fx.algebra.terms import rounded
from mla_fx.patterns.attention.forms import Value, near
from mla_fx.patterns.attention.scores import Scores
from mla_fx.patterns.attention.sites import LOGARITHMS
from mla_fx.patterns.attention.softmax import Softmax

aten, prims = torch.ops.aten, torch.ops.prims

_VIEWS = (*RESHAPES, aten.permute)
_LINEAR = (*_VIEWS, aten.add, aten.sub, aten.mul, aten.div, aten.neg)


@dataclass(frozen=True)
class LogSumExp:
    """`output = times * lse + plus`, for the base-2 LSE of the row that `rows` names."""

    output: Read
    rows: tuple[tuple[Axis, sympy.Expr], ...]
    times: float
    plus: float
    if_empty: float
    with_sink: bool  # whether the attention's sink counts too


def find_lse(space: Space, softmax: Softmax, region: list[Node]) -> Iterator[LogSumExp]:
    """`region` holds the nodes computed from the scores, short of the attention's output."""

    @functools.cache
    def evaluated(node: Node) -> tuple[Softmax, Value] | None:
        own = Softmax(space, softmax.key)
        try:
            return own, own.value(space.whole(node))
        except Refusal:
            return None  # it then counts as another consumer of the scores

    def passes(node: Node) -> bool:
        return _is_linear(node) and evaluated(node) is not None

    for log in (node for node in region if operation(node) in LOGARITHMS):
        for node in (log, *filter(passes, reach([log], lambda node: node.users, passes))):
            # A view stays a view of its base, which is replaced.
            if operation(node) not in _VIEWS and (form := evaluated(node)) is not None:
                yield from filter(None, [_as_lse(space, softmax, space.whole(node), *form)])


def over_a_finite_fill(lse: LogSumExp, scores: Scores, may_have_no_keys: bool) -> LogSumExp:
    """A fill that counted as hiding, since its weights are cleared, is the LSE of a filled row."""
    if not any(map(math.isfinite, scores.fills)):
        return lse
    if len(scores.fills) > 1 or scores.offset or lse.with_sink or may_have_no_keys:
        raise Refusal(
            "the log-sum-exp of a row without keys would show a finite fill; fill with minus "
            "infinity"
        )
    level = lse.times / math.log(2) * scores.fills[0] + lse.plus
    return replace(lse, if_empty=rounded(level, torch.float32))


def _is_linear(node: Node) -> bool:
    return is_tensor(node) and operation(node) in (*_LINEAR, prims.convert_element_type)


def _as_lse(
    space: Space, softmax: Softmax, output: Read, own: Softmax, value: Value
) -> LogSumExp | None:
    ours, theirs = softmax.base, own.base
    if value.is_exponential or value.variables not in ({"lse"}, {"joint_lse"}):
        return None
    if ours is None or theirs is None or ours.node is not theirs.node:
        return None
    if not math.isclose(own.temperature or 0, softmax.temperature or 0, rel_tol=1e-6):
        return None
    rows = space.unify(ours.index, theirs.index)
    if rows is None or any(rows.get(axis) != axis for axis in axes_of(softmax.key)):
        return None
    if not math.isnan(own.if_nan(output)):
        return None
    with_sink = bool(value.joint_lse)
    if own.sink and (
        not with_sink
        or own.sink != (softmax.sink and softmax.sink.at(rows))
        or not near(own.if_only_the_sink(output), value.constant)
    ):
        return None
    times = (value.lse or value.joint_lse) * math.log(2)
    return LogSumExp(output, tuple(rows.items()), times, value.constant, value.if_empty, with_sink)
