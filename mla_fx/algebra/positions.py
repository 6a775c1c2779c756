"""Integer arithmetic on `arange`s, as an expression in the axes."""

from typing import Any

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, operation
from mla_fx.algebra.reads import Read, Space, affine, axes_of, divide, last_of
from mla_fx.algebra.terms import Apply, Constant, Position, lift

aten, prims = torch.ops.aten, torch.ops.prims

WIDE = (torch.int32, torch.int64)  # narrower types may wrap
_MODEST = 1 << 30
_SHIFTS = (aten.__rshift__, aten.bitwise_right_shift)
_MASKS = (aten.__and__, aten.bitwise_and)


def position(space: Space, read: Read) -> sympy.Expr | None:
    """The affine expression that a read equals: `block` for `arange(K)[32 * block + i] // 32`."""
    if read.dtype not in WIDE or read.node not in space.facts.remembered(_from_aranges):
        return None
    return _value(space, lift(space, read, depth=6))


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
    found: set[Node] = set()
    for node in facts.graph.nodes:
        if operation(node) is prims.iota or found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def _value(space: Space, term: Any) -> sympy.Expr | None:
    if type(term) is int:
        return sympy.Integer(term)
    if getattr(term, "dtype", None) not in WIDE or (value := _unbounded(space, term)) is None:
        return None
    return value if fits(space, value, term.dtype) else None


def _unbounded(space: Space, term: Any) -> sympy.Expr | None:
    if isinstance(term, Position | Constant):
        return sympy.sympify(term.value)
    if not isinstance(term, Apply):
        return None
    kind, options = term.operation, dict(term.kwargs)
    if kind is prims.convert_element_type:
        return _value(space, term.inputs[0])
    if len(term.inputs) != 2 or options.get("alpha", 1) != 1:
        return None
    left, right = (_value(space, argument) for argument in term.inputs)
    if left is None or right is None:
        return None
    if kind in (aten.add, aten.sub):
        return left + right if kind is aten.add else left - right
    if kind is aten.mul:
        return None if axes_of(left) and axes_of(right) else sympy.expand(left * right)
    if not right.is_number or right < 0:
        return None
    if kind in _SHIFTS and right < 31:
        return _digit(space, left, 2**right, 0)
    if kind in _MASKS and int(right) & int(right + 1) == 0:
        return _digit(space, left, right + 1, 1)
    if right > 0 and kind in (aten.div, aten.floor_divide, aten.remainder, aten.fmod):
        return _digit(space, left, right, kind in (aten.remainder, aten.fmod))
    return None


def _digit(space: Space, value: sympy.Expr, base: sympy.Expr, which: int) -> sympy.Expr | None:
    """The quotient or the remainder, where nothing carries between them."""
    steps, offset = affine(value)
    if not all(number.is_nonnegative for number in (offset, *(step for _, step in steps))):
        return None
    digits = divide(sympy.expand(value), base)
    return digits[which] if space.holds(sympy.expand(base - last_of(digits[1])) >= 1) else None
