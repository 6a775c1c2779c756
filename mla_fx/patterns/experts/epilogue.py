"""What follows a routed product and can join it: the gate, and the weighted sum over picks."""

import math
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import is_tensor, operation
from mla_fx.algebra.movement import RULES, cast_source, follow, operand, source_of
from mla_fx.algebra.products import (
    Factor,
    before_reduction,
    contraction,
    reduced_dim,
    scalings,
)
from mla_fx.algebra.reads import Axis, Group, Read, Space, axes_of
from mla_fx.algebra.terms import constant_of, lift
from mla_fx.formats import FLOAT_TYPES
from mla_fx.patterns.experts.numbers import always_selected
from mla_fx.patterns.experts.sorting import Sorting

aten = torch.ops.aten

_CEILINGS, _FLOORS = (aten.clamp_max, aten.minimum), (aten.clamp_min, aten.maximum)
# The ops that an epilogue may end with, and the others that it may hold.
ENDS = (aten.add, aten.mul, aten.div, aten.sum, aten.bmm, aten.mm, aten.index, aten.index_put)
WITHIN = (
    *(*RULES, *_CEILINGS, *_FLOORS, aten.split, aten.split_with_sizes, aten.unbind),
    *(aten.where, aten.neg, aten.exp, aten.sigmoid, aten.index_select, aten.index_copy),
)


class Gate(NamedTuple):
    """The op's `Swiglu`. Along `half`, the product holds the gate and then up."""

    half: Axis
    alpha: float
    limit: float
    offset: float


class Epilogue:
    """Walks from a result back towards the product. `region` is all from the site to the result."""

    def __init__(self, space: Space, region: list[Node], sorting: Sorting | None) -> None:
        self.space, self._sorting = space, sorting
        self._site, self._region = region[0], set(region)
        self.gate: Gate | None = None
        self.shares: Read | None = None
        self.summed: Group = ()
        self.restored_row: sympy.Expr | None = None  # where the result is no longer sorted
        self._types: set[torch.dtype] = set()  # that values are rounded to on the way

    def peel(self, result: Read) -> Read | None:
        """The read of the product, with its bias, from which `result` is made."""
        read, self._result = self._unsorted(result), result
        is_site = read.node is self.space.facts.first_equal(self._site)
        if operation(read.node) in (aten.sum, aten.bmm, aten.mm) and not is_site:
            if (rows := self._weighted_sum(read)) is None:
                return None
            read = rows
        return self._gated(read) if operation(read.node) in (aten.mul, aten.div) else read

    def fits(self, product: Read, columns: Group, picks: Group, dtype: torch.dtype) -> bool:
        """Whether the op can do what was peeled off a product with these columns and picks."""
        rows = {*product.axes} - {*columns}
        return (
            self._types <= {dtype, torch.float32}
            and {*self._result.axes} <= {*product.axes}
            and {*self.summed} <= {*picks}
            and (self.shares is None or {*self.shares.axes} <= rows)
            and (self.gate is None or self.gate.half in (columns[0], columns[-1]))
        )

    def _follows_from_product(self, read: Read) -> bool:
        return not self._region.isdisjoint(self.space.facts.equals(read.node))

    def _through(self, read: Read) -> Read:
        while True:
            read = follow(self.space, read)
            self._types.add(read.dtype)
            source = cast_source(read) or always_selected(self.space, read)
            if source is None:
                return read
            read = source

    def _unsorted(self, read: Read) -> Read:
        read = self._through(read)
        if self._sorting and self.restored_row is None and (found := self._sorting.restored(read)):
            read, self.restored_row = self._through(found[0]), found[1]
        return read

    def _weighted_sum(self, read: Read) -> Read | None:
        if self.restored_row is not None:
            return None
        if operation(read.node) is not aten.sum:
            product = contraction(self.space, read, "picks")
            if product is None or product.factor != Factor():
                return None
            index, sides = product.index, [product.left, product.right]
        elif (dim := reduced_dim(read.node)) is None:
            return None
        else:
            index = self.space.axis("picks", self.space.shape(source_of(read.node))[dim])
            terms = self._unsorted(before_reduction(read, read.node, index))
            sides = [way.scaled for way in scalings(terms)]
        if len(sides) != 2:
            return None
        sides = [follow(self.space, side) for side in sides]
        shares, rows = sorted(sides, key=self._follows_from_product)
        if self._follows_from_product(shares) or shares.dtype not in FLOAT_TYPES:
            return None
        self.shares, self.summed = shares, axes_of(index)
        if self._sorting and self.restored_row is not None:
            self.shares = self._sorting.unsorted(shares, self.restored_row)
        return self._unsorted(rows) if self.shares and self.summed else None

    def _gated(self, read: Read) -> Read | None:
        factors = self._factors(read, 1)
        sigmoids = [(f, z) for f in factors if (z := self._sigmoid_argument(*f)) is not None]
        if len(factors) != 3 or len(sigmoids) != 1:
            return None
        sigmoid, (alpha, gate) = sigmoids[0]
        factors.remove(sigmoid)
        if (gate, 1) not in factors:
            return None
        factors.remove((gate, 1))
        ((up, exponent),) = factors
        up, offset = self._with_number(up, (aten.add,)) or (up, 0.0)
        (gate, no_floor, limit), (up, *bounds) = self._clamped(gate), self._clamped(up)
        if exponent != 1 or no_floor != -math.inf or bounds != [-limit, limit] or not limit >= 0:
            return None
        steps = [sympy.expand(b - a) for a, b in zip(gate.index, up.index, strict=False)]
        if gate.node is not up.node or axes_of(*steps) or not any(steps):
            return None
        if not all(self.space.holds(step >= 0) for step in steps):
            return None
        for size, step in zip(self.space.shape(gate.node), steps, strict=True):
            if step != 0:
                self.space.width(size)  # nothing else says that it is even
        half = self.space.axis("gate or up", 2)
        self.gate = Gate(half, alpha, limit, offset)
        return Read(gate.node, tuple(i + n * half for i, n in zip(gate.index, steps, strict=True)))

    def _factors(self, read: Read, exponent: int, depth: int = 3) -> list[tuple[Read, int]]:
        read = self._through(read)
        way = next(scalings(read), None)
        if way is None or not is_tensor(way.argument) or depth == 0:
            return [(read, exponent)]
        return [
            *self._factors(way.scaled, exponent, depth - 1),
            *self._factors(operand(read, way.argument), exponent * way.exponent, depth - 1),
        ]

    def _sigmoid_argument(self, read: Read, exponent: int) -> tuple[float, Read] | None:
        """`alpha` and `gate`, of `sigmoid(alpha * gate)` or `1 / (1 + exp(-alpha * gate))`."""
        if exponent == 1 and operation(read.node) is aten.sigmoid:
            alpha = 1.0
        elif exponent == -1 and (found := self._with_number(read, (aten.add,))) and found[1] == 1:
            read, alpha = found[0], -1.0
            if operation(read.node) is not aten.exp:
                return None
        else:
            return None
        read = self._through(operand(read, source_of(read.node)))
        while True:
            if operation(read.node) is aten.neg:
                read, times = self._through(operand(read, source_of(read.node))), -1.0
            elif found := self._with_number(read, (aten.mul,)):
                read, times = found
            else:
                return (alpha, read) if math.isfinite(alpha) else None
            alpha *= times

    def _clamped(self, read: Read) -> tuple[Read, float, float]:
        low, high = -math.inf, math.inf
        for _ in range(2):
            if high == math.inf and (found := self._with_number(read, _CEILINGS)):
                read, high = found
            if low == -math.inf and (found := self._with_number(read, _FLOORS)):
                read, low = found
        return read, low, high

    def _with_number(self, read: Read, kinds: tuple[Any, ...]) -> tuple[Read, float] | None:
        """The tensor and the constant, if the read is one of these ops on such a pair."""
        node = read.node
        if operation(node) not in kinds or node.kwargs or len(node.args) != 2:
            return None
        tensor: Any
        other: Any
        for tensor, other in node.args, node.args[::-1]:
            if is_tensor(other):
                other = lift(self.space, operand(read, other), depth=1)
            if is_tensor(tensor) and (number := constant_of(other)) is not None:
                return self._through(operand(read, tensor)), float(number)
        return None
