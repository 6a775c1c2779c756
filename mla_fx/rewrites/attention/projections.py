"""Applies an absorbed up-projection to the rows `[tokens, heads, features]` around the op.

Each step is applied on its own, so a low-rank adapter never becomes a full weight.

fp16 ends at 65,504, and moving a weight makes numbers that the graph never had. So in fp16 each row
is first divided by a power of two, which loses nothing, and multiplied by it later.
"""

import functools
from collections.abc import Iterable

import torch
from torch.fx import Node

from mla_fx.algebra.facts import arguments, as_expr, value_of
from mla_fx.algebra.reads import Read, extent_of
from mla_fx.formats import dequantize_mxfp4
from mla_fx.patterns.attention.linear_maps import Bias, Chain, Matrix, Projection, Scale, Sum
from mla_fx.patterns.attention.match import Attention
from mla_fx.rewrites.builder import Builder

aten = torch.ops.aten

F32 = torch.float32


def onto_the_latent(b: Builder, match: Attention, queries: Node, projection: Projection) -> Node:
    """Queries times the projection's transpose."""
    return _linear(b, match, queries, projection.chain, transposed=True)


def from_the_latent(
    b: Builder, match: Attention, rows: Node, projection: Projection, is_result: bool
) -> Node:
    """The projection short of its bias. A result that overflows here does so in the graph too."""
    steps = [step for step in projection.chain if not isinstance(step, Bias)]
    if is_result and len(steps) == 1 and isinstance(steps[0], Matrix) and not steps[0].factors:
        return _product(b, match, rows, steps[0], transposed=False, may_overflow=False)
    return _linear(b, match, rows, projection.chain, transposed=False)


def bias_of(b: Builder, match: Attention, projection: Projection) -> Node:
    """What the projection makes of a latent of zeros, in float32. Its dimensions may be 1."""

    def affine(rows: Node | None, chain: Chain) -> Node | None:
        for step in chain:
            if isinstance(step, Bias):
                rows = _total(b, [rows, b.evaluate(step.term, [*match.rows, step.feature])])
            elif isinstance(step, Sum):
                rows = _total(b, [affine(rows, branch) for branch in step.branches])
            elif rows is not None:
                if isinstance(step, Matrix):
                    rows = b.expand(rows, [extent_of(g) for g in (*match.rows, step.before)])
                rows = _linear(b, match, rows, (step,), transposed=False)
        return rows

    bias = affine(None, projection.chain)
    assert bias is not None
    return b.cast(bias, F32)


def _total(b: Builder, terms: Iterable[Node | None]) -> Node | None:
    wide = [b.cast(term, F32) for term in terms if term is not None]
    return functools.reduce(functools.partial(b.call, aten.add.Tensor), wide) if wide else None


def _linear(b: Builder, match: Attention, rows: Node, chain: Chain, transposed: bool) -> Node:
    steps = reversed(chain) if transposed else chain
    # Last, a uniform scale joins the kernel that adds or casts the result.
    for step in sorted(steps, key=lambda step: isinstance(step, Scale) and step.is_uniform):
        if isinstance(step, Scale):
            scale = b.evaluate(step.term, [*match.rows, step.feature])
            rows = b.call(aten.mul.Tensor, b.cast(rows, F32), scale)
        elif isinstance(step, Sum):
            terms = [_linear(b, match, rows, branch, transposed) for branch in step.branches]
            rows = _total(b, terms)  # type: ignore[assignment]
        elif isinstance(step, Matrix) and step.factors:
            rows = _linear(b, match, rows, step.factors, transposed)
        elif isinstance(step, Matrix):
            rows = _product(b, match, rows, step, transposed)
    return rows


def _product(
    b: Builder,
    match: Attention,
    rows: Node,
    matrix: Matrix,
    transposed: bool,
    may_overflow: bool = True,
) -> Node:
    """The result is float32 if the weight is, or if fp16 may overflow."""
    term = matrix.weight
    dtype = F32 if term.dtype == F32 and not matrix.is_packed else match.operands.dtype
    if matrix.is_packed:
        assert isinstance(term, Read)
        given = arguments(term.node)
        packed = given["codes"], given["scales"], value_of(given["x"]).dtype, given["code_table"]
        term = Read(b.inline(dequantize_mxfp4, *packed), term.index)
    sides = [matrix.after, matrix.before] if transposed else [matrix.before, matrix.after]
    layout = [match.heads, *sides] if matrix.heads else sides
    weight = b.cast(b.evaluate(term, layout, expand=True), dtype)
    if dtype != torch.float16 or not may_overflow:
        return _by_head(b, b.cast(rows, dtype), weight)
    # A row whose sizes add up to 1 gives nothing larger than the largest weight.
    rows = b.cast(rows, F32)
    total = b.call(aten.sum.dim_IntList, b.call(aten.abs.default, rows), [2], True)
    unit = power_of_two_above(b, total)
    product = _by_head(b, b.cast(b.call(aten.div.Tensor, rows, unit), dtype), weight)
    return b.call(aten.mul.Tensor, b.cast(product, F32), unit)


def _by_head(b: Builder, rows: Node, weight: Node) -> Node:
    """`weight` is a matrix for each head, or one for all."""
    if value_of(weight).ndim == 2:
        tokens, heads, width = b.shape(rows)
        product = b.call(aten.mm.default, b.reshape(rows, [tokens * heads, width]), weight)
        return b.reshape(product, [tokens, heads, b.shape(weight)[1]])
    by_head = b.permute(rows, [1, 0, 2])
    if b.device.type == "cpu" and as_expr(value_of(weight).stride(1)) == 1:
        # The CPU's bmm copies a sliced weight, and far more slowly if it must transpose it.
        flipped = (b.permute(operand, [0, 2, 1]) for operand in (weight, by_head))
        return b.permute(b.call(aten.bmm.default, *flipped), [2, 0, 1])
    return b.permute(b.call(aten.bmm.default, by_head, weight), [1, 0, 2])


def power_of_two_above(b: Builder, size: Node) -> Node:
    exponent = b.call(aten.ceil.default, b.call(aten.log2.default, size))
    exponent = b.call(aten.clamp_max.default, b.call(aten.clamp_min.default, exponent, -60), 100)
    return b.call(aten.exp2.default, exponent)
