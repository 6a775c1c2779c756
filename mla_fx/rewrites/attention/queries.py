"""The op's queries, and the absorbed projections before and after it.

fp16 ends at 65,504, and moving a factor or a weight makes numbers that the graph never had. So in
fp16 each row is first divided by a power of two, which loses nothing, and multiplied by it later.
"""

import functools
from typing import Any

import torch
from torch.fx import Node

from mla_fx.algebra.facts import arguments, as_expr, value_of
from mla_fx.algebra.products import Factor
from mla_fx.algebra.reads import Axis, Read
from mla_fx.formats import dequantize_mxfp4
from mla_fx.patterns.attention.cache import Projection
from mla_fx.patterns.attention.match import Attention
from mla_fx.patterns.attention.operands import FP8, Side
from mla_fx.rewrites.attention.caches import factor_tensor, no_features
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
        unit = b.call(aten.div.Tensor, _power_of_two_above(b, size), _LARGEST_QUERY)
        parts = [b.call(aten.div.Tensor, part, unit) for part in parts]
        unit = b.call(aten.select.int, unit, 2, 0)
        row_scale = unit if row_scale is None else b.call(aten.mul.Tensor, row_scale, unit)
    if len(dtypes) > 1 or not dtypes <= set(FP8) or operands.dtype == F32:
        parts = [b.cast(part, operands.dtype) for part in parts]
    rope = parts[1] if operands.rope else no_features(b, parts[0])
    return {"q_latent": parts[0], "q_rope": rope, "row_scale": row_scale}


def _query(b: Builder, match: Attention, side: Side, factor: Factor) -> Node:
    layout = [*match.rows, (side.query.feature,)]
    if side.query.rest:
        one_request = [layout[0][1:], *layout[1:]]
        reads = side.query.data, *side.query.rest
        query = b.call(aten.cat.default, [b.arrange(r, one_request, expand=True) for r in reads])
    else:
        query = b.arrange(side.query.data, layout, expand=True)
    if factor != Factor():
        query = b.call(aten.mul.Tensor, b.cast(query, F32), b.evaluate(factor.term, layout))
    if (projection := side.cache.projection) is None:
        return query
    if projection.bias is not None:  # it cancels, unless it is NaN or infinite
        bias = b.evaluate(projection.bias, [*match.rows, (projection.feature,)])
        query = b.call(aten.add.Tensor, b.cast(query, F32), b.call(aten.sub.Tensor, bias, bias))
    return project(b, match, query, projection, projection.feature, side.cache.feature)


def project(
    b: Builder,
    match: Attention,
    rows: Node,
    projection: Projection,
    before: Axis,
    after: Axis,
    may_overflow: bool = True,
) -> Node:
    """`[tokens, heads, before]` times each head's own matrix; float32 if fp16 may overflow."""
    dtype = match.operands.dtype
    read = projection.weight
    if projection.is_packed:
        given = arguments(projection.product)
        packed = given["codes"], given["scales"], value_of(given["x"]).dtype, given["code_table"]
        read = Read(b.inline(dequantize_mxfp4, *packed), read.index)
    weight = b.cast(b.arrange(read, [match.heads, (before,), (after,)], expand=True), dtype)
    if dtype != torch.float16 or not may_overflow:
        return _by_head(b, b.cast(rows, dtype), weight)
    # A row whose sizes add up to 1 gives nothing larger than the largest weight.
    rows = b.cast(rows, F32)
    total = b.call(aten.sum.dim_IntList, b.call(aten.abs.default, rows), [2], True)
    unit = _power_of_two_above(b, total)
    product = _by_head(b, b.cast(b.call(aten.div.Tensor, rows, unit), dtype), weight)
    return b.call(aten.mul.Tensor, b.cast(product, F32), unit)


def _by_head(b: Builder, rows: Node, weight: Node) -> Node:
    by_head = b.permute(rows, [1, 0, 2])
    if b.device.type == "cpu" and as_expr(value_of(weight).stride(1)) == 1:
        # The CPU's bmm copies a sliced weight, and far more slowly if it must transpose it.
        flipped = (b.permute(operand, [0, 2, 1]) for operand in (weight, by_head))
        return b.permute(b.call(aten.bmm.default, *flipped), [2, 0, 1])
    return b.permute(b.call(aten.bmm.default, by_head, weight), [1, 0, 2])


def _power_of_two_above(b: Builder, size: Node) -> Node:
    exponent = b.call(aten.ceil.default, b.call(aten.log2.default, size))
    exponent = b.call(aten.clamp_max.default, b.call(aten.clamp_min.default, exponent, -60), 100)
    return b.call(aten.exp2.default, exponent)
