"""The op's queries.

Moving a factor makes numbers that the graph never had, and that fp16 may not hold. So there each
row is divided by a power of two, and the op multiplies its scores by that.
"""

import functools
from typing import Any

import torch
from torch.fx import Node

from mla_fx.algebra.facts import value_of
from mla_fx.algebra.products import Factor
from mla_fx.algebra.reads import Read
from mla_fx.formats import FP8_TYPES
from mla_fx.patterns.attention.match import Attention
from mla_fx.patterns.attention.operands import Side
from mla_fx.rewrites.attention.caches import factor_tensor, no_features
from mla_fx.rewrites.attention.projections import bias_of, onto_the_latent, power_of_two_above
from mla_fx.rewrites.builder import Builder

aten = torch.ops.aten

F32 = torch.float32
_LARGEST_QUERY = 2.0**14


def query_arguments(b: Builder, match: Attention) -> dict[str, Any]:
    operands, scales = match.operands, match.scales
    factors = scales.latent_query, scales.rope_query
    parts = [_query(b, match, s, f) for s, f in zip(operands.sides, factors, strict=False)]
    row_scale = None
    if scales.scores.powers:
        row_scale = b.cast(factor_tensor(b, Factor(1.0, scales.scores.powers), match.rows), F32)
    dtypes = {value_of(part).dtype for part in parts}
    if operands.dtype == torch.float16 and F32 in dtypes:
        parts = [b.cast(part, F32) for part in parts]
        sizes = (b.call(aten.amax.default, b.call(aten.abs.default, p), [2], True) for p in parts)
        size = functools.reduce(functools.partial(b.call, aten.maximum.default), sizes)
        unit = b.call(aten.div.Tensor, power_of_two_above(b, size), _LARGEST_QUERY)
        parts = [b.call(aten.div.Tensor, part, unit) for part in parts]
        unit = b.call(aten.select.int, unit, 2, 0)
        row_scale = unit if row_scale is None else b.call(aten.mul.Tensor, row_scale, unit)
    if len(dtypes) > 1 or not dtypes <= set(FP8_TYPES) or operands.dtype == F32:
        parts = [b.cast(part, operands.dtype) for part in parts]
    rope = parts[1] if operands.rope else no_features(b, parts[0])
    return {"q_latent": parts[0], "q_rope": rope, "row_scale": row_scale}


def _query(b: Builder, match: Attention, side: Side, factor: Factor) -> Node:
    layout = [*match.rows, (side.query.feature,)]
    if side.query.rest:
        reads, loop = (side.query.data, *side.query.rest), side.query.loop
        own = [(), *((axis,) for group in layout for axis in group if axis != loop)]
        stacked = b.call(aten.cat.default, [b.arrange(r, own, expand=True) for r in reads])
        query = b.arrange(Read(stacked, (loop, *(axis for (axis,) in own[1:]))), layout)
    else:
        query = b.arrange(side.query.data, layout, expand=True)
    if factor != Factor():
        query = b.call(aten.mul.Tensor, b.cast(query, F32), b.evaluate(factor.term, layout))
    if (projection := side.cache.projection) is None:
        return query
    if projection.has_bias:  # it cancels, unless it is NaN or infinite
        bias = bias_of(b, match, projection)
        query = b.call(aten.add.Tensor, b.cast(query, F32), b.call(aten.sub.Tensor, bias, bias))
    return onto_the_latent(b, match, query, projection)
