"""Integer tensors as sums, in which the position of a key or a token shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, reach
from mla_fx.algebra.reads import (
    ZERO,
    Axis,
    Group,
    Read,
    Space,
    affine,
    axes_of,
    divide,
    last_of,
    substitute,
)
from mla_fx.algebra.terms import (
    Apply,
    Constant,
    Position,
    Term,
    apply,
    axes_in,
    cast,
    lift,
    term_at,
)

aten, prims = torch.ops.aten, torch.ops.prims

I64, F32 = torch.int64, torch.float32
WIDE = (torch.int32, I64)  # narrower types may wrap
_MODEST = 1 << 30
_FAR = 2.0**62  # beyond any key, with room to add a size
_SHIFTS = (aten.__rshift__, aten.bitwise_right_shift)
_MASKS = (aten.__and__, aten.bitwise_and)
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)
_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.neg, *_SHIFTS, *_MASKS, *_DIVISIONS)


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
    if kind not in _ARITHMETIC or "alpha" in dict(term.kwargs) or len(term.inputs) > 2:
        return None
    first, second = (as_sum(space, x) for x in (*term.inputs, 0)[:2])
    if first is None or second is None:
        return None
    if kind is aten.neg:
        return Integer().plus(first, -1)
    if kind in (aten.add, aten.sub):
        return first.plus(second, 1 if kind is aten.add else -1)
    for scaled, times in ((first, second), (second, first)) if kind is aten.mul else ():
        if not times.tensors and times.position.is_Integer:
            return Integer().plus(scaled, int(times.position))
    if first.tensors or second.tensors:
        return None
    left, right = first.position, second.position
    if kind is aten.mul:
        return None if axes_of(left) and axes_of(right) else Integer(sympy.expand(left * right))
    if not right.is_number or right < 0:
        return None
    if kind in _SHIFTS:
        return _digit(space, left, 2**right, 0) if right < 31 else None
    if kind in _MASKS:
        return None if int(right) & int(right + 1) else _digit(space, left, right + 1, 1)
    return _digit(space, left, right, kind in (aten.remainder, aten.fmod)) if right else None


def _digit(space: Space, value: sympy.Expr, base: sympy.Expr, which: int) -> Integer | None:
    """The quotient or the remainder, where nothing carries between them."""
    steps, offset = affine(value)
    if not all(number.is_nonnegative for number in (offset, *(step for _, step in steps))):
        return None
    digits = divide(sympy.expand(value), base)
    carries = not space.holds(sympy.expand(base - last_of(digits[1])) >= 1)
    return None if carries else Integer(digits[which])


def position(space: Space, read: Read) -> sympy.Expr | None:
    """The affine expression that a read equals: `block` for `arange(K)[32 * block + i] // 32`."""
    if read.dtype not in WIDE or read.node not in space.facts.remembered(_from_aranges):
        return None
    found = as_sum(space, lift(space, read, depth=6))
    return None if found is None or found.tensors else found.position


def fits(space: Space, value: sympy.Expr, dtype: torch.dtype) -> bool:
    """Whether the type holds all values of an affine expression, at the sizes of this call."""
    steps, offset = affine(value)
    numbers = [offset, *(step * (axis.extent - 1) for axis, step in steps)]
    hinted = [space.facts.hint(number) for number in numbers]
    first, *spans = (n.xreplace(dict.fromkeys(n.free_symbols, sympy.S.One)) for n in hinted)
    for argument in arguments_in(offset) if steps else ():
        # Unlike a size, it may be huge in the next call, which should then be judged again.
        space.holds(argument <= _MODEST)
        space.holds(argument >= -_MODEST)
    low, high = (first + sum(end(span, 0) for span in spans) for end in (min, max))
    return bool(torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)


def arguments_in(number: sympy.Expr) -> list[sympy.Symbol]:
    """The symbols that stand for a Python integer, and not for the size of an input."""
    return sorted((symbol for symbol in number.free_symbols if not symbol.is_nonnegative), key=str)


def _from_aranges(facts: Facts) -> set[Node]:
    aranges = facts.graph.find_nodes(op="call_function", target=prims.iota.default)
    return {*aranges, *reach(aranges, lambda node: node.users)}
