"""Integer tensors as sums, in which the position of a key or a token shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.positions import WIDE, arguments_in, fits
from mla_fx.algebra.reads import ZERO, Axis, Group, Space, affine, substitute
from mla_fx.algebra.terms import Apply, Constant, Position, Term, apply, axes_in, cast, term_at

aten, prims = torch.ops.aten, torch.ops.prims

I64, F32 = torch.int64, torch.float32
_FAR = 2.0**62  # beyond any key, with room to add a size


@dataclass(frozen=True)
class Integer:
    """An affine expression of axes and sizes, plus multiples of integer tensors. It never wraps."""

    position: sympy.Expr = ZERO
    tensors: tuple[tuple[Term, int], ...] = ()

    @staticmethod
    def of(term: Term) -> "Integer":
        """The tensor as it is, whatever wrapped on the way to it."""
        while _widens(term):
            term = term.inputs[0]  # type: ignore[union-attr]
        return Integer(ZERO, ((term, 1),))

    def plus(self, other: "Integer", times: int = 1) -> "Integer":
        counts = dict(self.tensors)
        for term, count in other.tensors:
            counts[term] = counts.get(term, 0) + times * count
        position = sympy.expand(self.position + times * other.position)
        return Integer(position, tuple((term, n) for term, n in counts.items() if n))

    def at(self, values: Mapping[Axis, sympy.Expr]) -> "Integer":
        tensors = tuple((term_at(term, values), count) for term, count in self.tensors)
        return Integer(substitute(self.position, tuple(values.items())), tensors)

    @property
    def axes(self) -> Group:
        return axes_in(Position(self.position, I64), *(term for term, _ in self.tensors))

    @property
    def is_tensor(self) -> bool:
        return self.position == 0 and [count for _, count in self.tensors] == [1]

    @property
    def term(self) -> Term:
        """The value. One that is far beyond any key may come out nearer, on the same side."""
        if self.is_tensor:
            return self.tensors[0][0]
        constant, rest = affine(self.position).offset.as_coeff_Add()
        parts, position = list(self.tensors), self.position - constant
        for summand in filter(arguments_in, sympy.Add.make_args(rest)):
            count, number = summand.as_coeff_Mul()
            if count.is_Integer:
                parts.append((Position(number, I64), int(count)))
                position -= summand
        wrapped = (constant + 2**63) % 2**64 - 2**63
        total = _sum(Position(position + wrapped, I64), parts)
        if abs(constant) < _FAR and all(term.dtype != I64 for term, _ in parts):
            return total
        # The sum in int64 is exact wherever the same sum in floating point is not far out.
        rough = _sum(Constant(float(constant), F32), parts)
        is_near = apply(aten.lt.Scalar, torch.bool, apply(aten.abs.default, F32, rough), _FAR)
        far = apply(aten.mul.Tensor, F32, apply(aten.sign.default, F32, rough), _FAR)
        return apply(aten.where.self, I64, is_near, total, cast(far, I64))


def _sum(total: Term, parts: list[tuple[Term, int]]) -> Term:
    for term, count in parts:
        term = cast(term, total.dtype)
        multiple = term if count == 1 else apply(aten.mul.Tensor, total.dtype, term, count)
        total = apply(aten.add.Tensor, total.dtype, total, multiple)
    return total


def _widens(term: Term) -> bool:
    is_cast = isinstance(term, Apply) and term.operation is prims.convert_element_type
    return is_cast and term.inputs[0].dtype in (torch.int32, term.dtype)  # type: ignore[union-attr]


def as_sum(space: Space, value: Any) -> Integer | None:
    """An argument of a pointwise op, or None if it is not a wide integer.

    Without tensors in it the sum is exact. With them, it is if the graph's arithmetic never wraps.
    """
    if isinstance(value, int | Node):
        number = space.number(value)
        return Integer(number) if getattr(number, "is_integer", False) else None
    if getattr(value, "dtype", None) not in WIDE:
        return None
    found = None
    if isinstance(value, Constant | Position):
        found = Integer(sympy.sympify(value.value))
    elif isinstance(value, Apply):
        found = _arithmetic(space, value)
    is_faithful = found is not None and fits(space, found.position, value.dtype)
    return found if is_faithful else Integer.of(value)


def _arithmetic(space: Space, term: Apply) -> Integer | None:
    kind = term.operation
    if kind is prims.convert_element_type:
        found = as_sum(space, term.inputs[0])
        return found if found and (_widens(term) or not found.tensors) else None
    if kind not in (aten.add, aten.sub, aten.mul, aten.neg) or term.kwargs:
        return None
    first, second = (as_sum(space, x) for x in (*term.inputs, 0)[:2])
    if first is None or second is None or len(term.inputs) > 2:
        return None
    if kind is aten.neg:
        return Integer().plus(first, -1)
    if kind is not aten.mul:
        return first.plus(second, 1 if kind is aten.add else -1)
    for scaled, times in ((first, second), (second, first)):
        if not times.tensors and times.position.is_Integer:
            return Integer().plus(scaled, int(times.position))
    return None
