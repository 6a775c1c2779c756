"""Reads one product of an up-projection: what it multiplies, and by which weight."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import sympy
import torch

from mla_fx.algebra.facts import arguments, is_tensor, operation, value_of
from mla_fx.algebra.movement import cast_source, follow, follow_casts, operand, source_of
from mla_fx.algebra.products import MATMULS, Contraction, Factor, contraction, factor_of, scalings
from mla_fx.algebra.reads import ZERO, Axis, Group, Read, Space, extent_of, position_in
from mla_fx.algebra.terms import Term, apply, axes_in, cast, float32, lift
from mla_fx.formats import FP8_TYPES
from mla_fx.patterns.attention.linear_maps import Chain, Matrix, Scale, Sum, matrices_in

aten, prims = torch.ops.aten, torch.ops.prims

_EXACT_IN_16_BITS = (torch.int8, torch.uint8, torch.float8_e5m2, *FP8_TYPES)
_DEEPEST_WEIGHT = 8


class Linear(NamedTuple):
    """`factor * matrix(source along width) + beta * addend`."""

    source: Read
    width: Axis
    matrix: Matrix
    factor: Factor = Factor()
    addend: Read | None = None
    beta: float = 1.0


def feature_axis(space: Space, width: int) -> Axis:
    """Features of equal width share an axis, so that keys and values can compare equal."""
    return space.axis("feature", width)


def linear(
    space: Space, read: Read, feature: Group, key: Group, precision: torch.dtype
) -> Linear | None:
    """The product that yields `read`, if its weight is the same for every key."""
    name = "latent", read.node
    found = _fused_linear(space, read, name) or contraction(space, read, name)
    if found is None or not isinstance(found.index, Axis):
        return None
    source, weight = found.left, found.right
    if _varies(source, feature) and _varies(weight, feature):
        return _by_blocks(space, found, feature, key, precision)
    if _varies(source, feature):
        source, weight = weight, source
    width = feature_axis(space, space.width(found.index.extent))
    column = space.axis("weight column", width.extent)
    weight = weight.at({found.index: column})
    if operation(read.node) is torch.ops.mla_fx.linear:
        matrix = Matrix(weight, (column,), feature, is_packed=True)
    else:
        matrix = _matrix(space, weight, (column,), feature)
        factors = _factors(space, weight, (column,), feature, _DEEPEST_WEIGHT)
        matrix = replace(matrix, factors=factors if len(matrices_in(factors)) > 1 else ())
    if _varies(matrix.weight, key):
        return None
    source = source.at({found.index: width})
    return Linear(source, width, matrix, found.factor, found.addend, found.beta)


def _varies(term: Term, axes: Group) -> bool:
    return bool(set(axes_in(term)) & set(axes))


def _fused_linear(space: Space, read: Read, name: Hashable) -> Contraction | None:
    """Our own MXFP4 linear, or PyTorch's for int8 weights."""
    kind = operation(read.node)
    if kind not in (torch.ops.mla_fx.linear, aten._weight_int8pack_mm):
        return None
    given, x = arguments(read.node), source_of(read.node)
    *rows, column = read.index
    index = space.axis(name, space.shape(x)[-1])
    left = Read(x, (*rows, index))
    if kind is aten._weight_int8pack_mm:
        scales = factor_of(space, read, given["scales"], keep=read.axes)
        return Contraction(left, Read(given["mat2"], (column, index)), index, scales)
    if len(space.shape(given["codes"])) != 2:
        return None
    bias = given["bias"] and Read(given["bias"], (column,))
    return Contraction(left, Read(read.node, (column, index)), index, addend=bias)


def _matrix(space: Space, weight: Read, before: Group, after: Group) -> Matrix:
    """The weight is read in the narrowest type that it has on its way to the product."""
    keep = (*before, *after)
    best = weight = follow(space, weight, keep)
    while (source := cast_source(weight) or _integers_under(weight)) is not None:
        weight = follow(space, source, keep)
        is_usable = weight.dtype.itemsize > 1 or weight.dtype in _EXACT_IN_16_BITS
        if is_usable and weight.dtype.itemsize < best.dtype.itemsize:
            best = weight
    return Matrix(best, before, after)


def _integers_under(read: Read) -> Read | None:
    if operation(read.node) is not prims.convert_element_type or read.dtype.itemsize == 1:
        return None
    source = source_of(read.node)
    is_exact = read.dtype.is_floating_point and value_of(source).dtype in _EXACT_IN_16_BITS
    return operand(read, source) if is_exact else None


def _factors(space: Space, weight: Read, before: Group, after: Group, depth: int) -> Chain:
    """A weight such as `base + up @ down`, as steps that do not form it."""
    whole, keep = (_matrix(space, weight, before, after),), (*before, *after)
    read = follow_casts(space, weight, keep)
    if depth == 0 or not read.dtype.is_floating_point:
        return whole

    def parts(read: Read) -> Chain:
        return _factors(space, read, before, after, depth - 1)

    def scaled(chain: Chain, factor: Factor) -> Chain:
        side = before if set(factor.axes) & set(before) else after
        step = () if factor == Factor() else (Scale(factor.term, side),)
        return (*step, *chain) if side is before else (*chain, *step)

    def is_separable(factor: Factor) -> bool:
        return not (set(factor.axes) & set(before) and set(factor.axes) & set(after))

    found: Chain = ()
    node, kind = read.node, operation(read.node)
    if kind in (aten.add, aten.sub) and all(map(is_tensor, node.args)):
        first, second = (parts(operand(read, arg)) for arg in node.args)  # type: ignore[arg-type]
        times = factor_of(space, read, node.kwargs.get("alpha", 1))
        found = (Sum((first, scaled(second, times * Factor(-1.0 if kind is aten.sub else 1.0)))),)
    elif kind in MATMULS and (product := contraction(space, read, ("rank", node))):
        found = _low_rank(space, product, before, after) if is_separable(product.factor) else ()
        found = found and scaled(found, product.factor)
        if found and product.addend is not None:
            found = (Sum((found, scaled(parts(product.addend), Factor(product.beta)))),)
    for way in scalings(read):
        factor = factor_of(space, read, way.argument, way.exponent, keep)
        if not found and is_separable(factor) and set(keep) <= set(way.scaled.axes):
            found = scaled(parts(way.scaled), factor)
    has_product = any((m.before, m.after) != (before, after) for m in matrices_in(found))
    return found if has_product else whole


def _low_rank(space: Space, product: Contraction, before: Group, after: Group) -> Chain:
    down, up = product.left, product.right
    if _varies(down, after):
        down, up = up, down
    if not isinstance(product.index, Axis) or _varies(down, after) or _varies(up, before):
        return ()
    rank, columns, rows = product.index.extent, extent_of(before), extent_of(after)
    if space.facts.hint(rank * (columns + rows) <= columns * rows) != sympy.true:
        return ()
    inner = space.axis(("rank of", before, after), rank)
    down, up = (side.at({product.index: inner}) for side in (down, up))
    return _matrix(space, down, before, (inner,)), _matrix(space, up, (inner,), after)


def _by_blocks(
    space: Space, outer: Contraction, feature: Group, key: Group, precision: torch.dtype
) -> Linear | None:
    """A product for each block of the latent's columns, which is scaled before they are added."""
    partial, scale = (follow_casts(space, side, feature) for side in (outer.left, outer.right))
    if _varies(scale, key):
        partial, scale = scale, partial
    found = contraction(space, partial, ("latent", partial.node))
    if found is None or found.addend or found.factor != Factor() or outer.addend:
        return None
    source, weight = (found.right, found.left) if _varies(found.left, feature) else found[:2]
    before = outer.index, found.index
    if not isinstance(found.index, Axis) or _varies(source, feature):
        return None
    source = follow_casts(space, source, before)
    if source.at({outer.index: ZERO, found.index: position_in(before)}) != source:
        return None  # the blocks do not lie side by side
    parts = _matrix(space, weight, before, feature).weight, lift(space, scale, keep=feature)
    term: Term = apply(aten.mul.Tensor, torch.float32, *map(float32, parts))
    if _varies(term, key):
        return None
    term = cast(term, precision) if precision == torch.bfloat16 else term
    width = feature_axis(space, space.width(extent_of(before)))
    source = source.at({outer.index: ZERO, found.index: width})
    return Linear(source, width, Matrix(term, before, feature), outer.factor)
