"""Sums of products and scalings, whichever op spells them."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import arguments, is_tensor, operation, value_of
from mla_fx.algebra.movement import Keep, follow_casts, operand, source_of
from mla_fx.algebra.reads import Group, Read, Space
from mla_fx.algebra.terms import Constant, Term, apply, axes_in, constant_of, float32, lift

aten = torch.ops.aten

MATMULS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten._scaled_mm)


class Power(NamedTuple):
    base: Term | Node  # a node is a symbolic number
    exponent: int  # 1 or -1

    @property
    def axes(self) -> Group:
        return () if isinstance(self.base, Node) else axes_in(self.base)


@dataclass(frozen=True)
class Factor:
    """A constant times values that are known only at run time."""

    constant: float = 1.0
    powers: tuple[Power, ...] = ()

    def __mul__(self, other: "Factor") -> "Factor":
        return Factor(self.constant * other.constant, self.powers + other.powers)

    @property
    def axes(self) -> Group:
        return tuple(dict.fromkeys(axis for power in self.powers for axis in power.axes))

    @property
    def term(self) -> Term:
        """The whole product, in float32."""
        total: Term = Constant(self.constant, torch.float32)
        for base, exponent in self.powers:
            target = aten.mul.Tensor if exponent > 0 else aten.div.Tensor
            total = apply(
                target, torch.float32, total, base if isinstance(base, Node) else float32(base)
            )
        return total

    def partition(self, axes: Keep) -> tuple["Factor", "Factor"]:
        """The part that varies along any of `axes`, and the rest."""
        varying = tuple(power for power in self.powers if set(power.axes) & set(axes))
        rest = tuple(power for power in self.powers if power not in varying)
        return Factor(1.0, varying), Factor(self.constant, rest)


def factor_of(
    space: Space, read: Read, argument: Any, exponent: int = 1, keep: Keep = ()
) -> Factor:
    """An argument of the pointwise op at `read`, as a factor or a divisor."""
    if is_tensor(argument):
        argument = lift(space, operand(read, argument), keep=keep)
    elif isinstance(argument, Node) and (number := space.number(argument)).is_number:
        argument = float(number)
    value = constant_of(argument)
    if value is None:
        return Factor(1.0, (Power(argument, exponent),))
    if value == 0 and exponent < 0:
        return Factor(math.copysign(math.inf, value))
    return Factor(float(value) ** exponent)


class Scaling(NamedTuple):
    """One way to see a node as `scaled` times an argument to the power of `exponent`."""

    scaled: Read
    argument: Any
    exponent: int


def scalings(read: Read) -> Iterator[Scaling]:
    node, kind = read.node, operation(read.node)
    if not read.dtype.is_floating_point:
        return
    if kind is aten.neg:
        yield Scaling(operand(read, source_of(node)), -1.0, 1)
    elif kind is aten.mul or (kind is aten.div and not node.kwargs.get("rounding_mode")):
        pairs = [node.args, node.args[::-1]] if kind is aten.mul else [node.args]
        scaled: Any
        for scaled, other in pairs:
            if is_tensor(scaled) and value_of(scaled).is_floating_point():
                yield Scaling(operand(read, scaled), other, 1 if kind is aten.mul else -1)


class Contraction(NamedTuple):
    """`factor * sum(left * right over index) + beta * addend`."""

    left: Read
    right: Read
    index: sympy.Expr
    factor: Factor = Factor()
    addend: Read | None = None
    beta: float = 1.0


def reduced_dim(node: Node) -> int | None:
    """The one dimension that a reduction runs over; dimensions of size 1 aside."""
    if not (sizes := value_of(source_of(node)).shape):
        return None
    dims = arguments(node).get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(len(sizes))
    long = [dim % len(sizes) for dim in dims if not (type(sizes[dim]) is int and sizes[dim] == 1)]
    return long[0] if len(long) == 1 else None


def before_reduction(read: Read, reduction: Node, index: sympy.Expr) -> Read:
    """The elements that a reduction combines into `read`, as `index` runs along `reduced_dim`."""
    source, given = source_of(reduction), arguments(reduction)
    rank, dims = value_of(source).ndim, given.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    indices = list(read.index)
    if not given.get("keepdim"):
        for dim in sorted(dim % rank for dim in dims):
            indices.insert(dim, sympy.Integer(0))
    indices[reduced_dim(reduction)] = index  # type: ignore[index]
    return Read(source, tuple(indices))


def contraction(space: Space, read: Read, name: Hashable) -> Contraction | None:
    """The matmul, or the sum of a product, that yields `read`. `name` keys the summed axis."""
    node, kind = read.node, operation(read.node)
    if kind is aten.sum:
        return _summed_product(space, read, name)
    if kind not in MATMULS:
        return None
    adds = kind in (aten.addmm, aten.baddbmm)
    first: Any
    second: Any
    first, second = node.args[adds : adds + 2]
    *batch, row, column = read.index
    index = space.axis(name, space.shape(first)[-1])
    left, right = Read(first, (*batch, row, index)), Read(second, (*batch, index, column))
    given = arguments(node)
    if kind is aten._scaled_mm:
        scales = given["scale_a"], given["scale_b"]
        blockwise = any(value_of(scale).dtype != torch.float32 for scale in scales) or any(
            value_of(scale).ndim == 2 and space.shape(scale)[dim] != 1
            for scale, dim in zip(scales, (1, 0), strict=True)
        )
        if blockwise or given["scale_result"] is not None or read.dtype.itemsize == 1:
            return None
        factor = factor_of(space, read, scales[0]) * factor_of(space, read, scales[1])
        addend = None if given["bias"] is None else operand(read, given["bias"])
        return Contraction(left, right, index, factor, addend)
    if not adds:
        return Contraction(left, right, index)
    if isinstance(given["beta"], Node):
        return None
    addend = operand(read, given["self"]) if given["beta"] != 0 else None
    alpha = factor_of(space, read, given["alpha"])
    return Contraction(left, right, index, alpha, addend, given["beta"])


def _summed_product(space: Space, read: Read, name: Hashable) -> Contraction | None:
    if (dim := reduced_dim(read.node)) is None:
        return None
    index = space.axis(name, space.shape(source_of(read.node))[dim])
    product, factor = before_reduction(read, read.node, index), Factor()
    while True:
        product = follow_casts(space, product)
        ways = list(scalings(product))
        for way in ways:
            scale = factor_of(space, product, way.argument, way.exponent)
            if not scale.axes:
                product, factor = way.scaled, factor * scale
                break
        else:
            if len(ways) != 2:
                return None
            return Contraction(ways[0].scaled, ways[1].scaled, index, factor)
