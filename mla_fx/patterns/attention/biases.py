"""The bias of an absorbed up-projection.

On the keys it adds the same to every score of a row, which the softmax cancels. On the values it
passes through the weighted sum, since the weights add up to 1.
"""

import math
from dataclasses import dataclass

import torch

from mla_fx.algebra.products import Factor
from mla_fx.algebra.reads import Refusal, axes_of
from mla_fx.algebra.terms import Term, apply
from mla_fx.patterns.attention.conditions import Test, as_term
from mla_fx.patterns.attention.operands import Operands
from mla_fx.patterns.attention.outline import Outline

aten = torch.ops.aten


@dataclass(frozen=True)
class ValueBias:
    factor: Factor  # over the output's axes
    visible: Term | None  # a row in which this holds for no key has no weights, and gets no bias


def value_bias(outline: Outline, operands: Operands) -> ValueBias | None:
    projection = operands.values.projection
    if projection is None or not projection.has_bias:
        return None
    factor = outline.factor.partition(axes_of(outline.key))[1]
    if outline.nan_if_empty:
        return ValueBias(factor, None)
    visible = outline.scores.visible
    if (offset := outline.scores.offset) is not None:
        visible += (Test(apply(aten.ne.Scalar, torch.bool, offset, -math.inf), True),)
    return ValueBias(factor, as_term(outline.key, visible) if visible else None)


def require_key_bias_to_cancel(outline: Outline, operands: Operands, returns_lse: bool) -> None:
    projection, softmax = operands.latent.cache.projection, outline.softmax
    if projection is None or not projection.has_bias:
        return
    has_level = softmax is not None and (softmax.sink is not None or not softmax.is_shifted)
    if returns_lse or has_level or outline.scores.kept:
        raise Refusal(
            "the keys' projection has a bias, which does not cancel beside a log-sum-exp, a sink, "
            "the largest logit, a finite fill or a softmax that subtracts no maximum; use "
            "bias=False"
        )
