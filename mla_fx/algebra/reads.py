"""Symbolic indices: `tensor[index expression]`, with each expression affine in some axes.

An axis is a loop variable that runs from 0 to its extent. Where a reshape would need `i // n` and
`i % n`, the axis itself is split in two and the match starts again, so indices stay affine and
"does not depend on the head" is a question about free symbols.
"""

import functools
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, as_expr, value_of

ZERO, ONE = sympy.Integer(0), sympy.Integer(1)

# Axes are named in the order that a match meets them, so equal layers ask equal questions.
memoised = functools.lru_cache(maxsize=8192)

T = TypeVar("T")


class Refusal(Exception):
    """The graph is not the pattern. The message gives the cause and, if there is one, a remedy."""

    def __init__(self, reason: object, break_advice: str = "") -> None:
        super().__init__(f"{reason}{break_advice}")
        # The message's end, which holds only if Dynamo broke the graph.
        self.break_advice: str = getattr(reason, "break_advice", break_advice)


class Axis(sympy.Symbol):
    __slots__ = ("extent",)
    extent: sympy.Expr


Group = tuple[Axis, ...]  # axes that together run along one dimension, outermost first


@memoised
def _axis(name: str, extent: sympy.Expr) -> Axis:
    # sympy shares symbols of one name, and two graphs' `s0` may differ in their assumptions.
    axis = Axis(f"{name}<{sympy.srepr(extent)}>", integer=True, nonnegative=True)
    axis.extent = extent
    return axis


class Affine(NamedTuple):
    steps: tuple[tuple[Axis, sympy.Expr], ...]  # each axis with its coefficient, largest first
    offset: sympy.Expr


@memoised
def affine(index: sympy.Expr) -> Affine:
    index = sympy.expand(index)
    axes = [symbol for symbol in index.free_symbols if isinstance(symbol, Axis)]
    steps = [(axis, index.coeff(axis)) for axis in axes]
    steps.sort(key=lambda step: (-_magnitude(step[1]), step[0].name))
    return Affine(tuple(steps), index.xreplace(dict.fromkeys(axes, ZERO)))


def _magnitude(size: sympy.Expr) -> sympy.Expr:
    """Orders steps. Each unknown gets a large value of its own, so that no extent such as `a // b`
    or `a - b` looks like 1 or 0, and an outer axis always has the larger step."""

    def value(part: sympy.Expr) -> sympy.Expr:
        if part.is_number:
            return part
        if part.is_Add or part.is_Mul or part.is_Pow:
            return part.func(*map(value, part.args))
        return sympy.Integer((1 << 32) + zlib.crc32(str(part).encode()))

    return abs(value(size))


def axes_of(*indices: sympy.Expr) -> Group:
    """The axes in these indices, outermost first."""
    return tuple(dict.fromkeys(axis for index in indices for axis, _ in affine(index).steps))


def extent_of(group: Iterable[Axis]) -> sympy.Expr:
    return sympy.Mul(*(axis.extent for axis in group))


@memoised
def flatten(indices: tuple[sympy.Expr, ...], sizes: tuple[sympy.Expr, ...]) -> sympy.Expr:
    flat = ZERO
    for index, size in zip(indices, sizes, strict=True):
        flat = flat * size + index
    return sympy.expand(flat)


def position_in(group: Group) -> sympy.Expr:
    """The index that runs from 0 to the group's extent."""
    return flatten(group, tuple(axis.extent for axis in group))


@memoised
def last_of(index: sympy.Expr) -> sympy.Expr:
    """The largest value that an index with positive coefficients takes."""
    steps, offset = affine(index)
    return sympy.expand(offset + sum(step * (axis.extent - 1) for axis, step in steps))


@memoised
def quotient(size: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr | None:
    """`size / divisor` if that is whole for all values of the symbols."""
    ratio = size / divisor
    if not ratio.is_integer and not ratio.is_number:
        ratio = sympy.cancel(ratio)
    return ratio if ratio.is_integer else None


def divide(offset: sympy.Expr, size: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """`high, low` with `offset == high * size + low`, and as little in `low` as is provable."""
    high = low = ZERO
    for term in sympy.Add.make_args(offset):
        if term.is_number and size.is_number:
            high, low = high + term // size, low + term % size
        elif (whole := quotient(term, size)) is not None:
            high += whole
        else:
            low += term
    return high, low


class _Split(NamedTuple):
    axis: Axis
    inner: sympy.Expr


class _Digits(NamedTuple):
    indices: tuple[sympy.Expr, ...]
    provided: tuple[sympy.Basic, ...]  # no digit carries into the next


@memoised
def _unflatten(flat: sympy.Expr, sizes: tuple[sympy.Expr, ...]) -> _Digits | _Split:
    digits, provided = [], []
    for size in reversed(sizes[1:]):
        steps, offset = affine(flat)
        flat, digit = divide(offset, size)
        for axis, step in steps:
            inner = quotient(size, step)
            if (whole := quotient(step, size)) is not None:
                flat += whole * axis
            elif inner is not None and quotient(axis.extent, inner) not in (None, ONE):
                return _Split(axis, inner)
            else:
                digit += step * axis
        digits.append(digit)
        provided += [affine(digit).offset >= 0, sympy.expand(size - last_of(digit)) >= 1]
    return _Digits((flat, *reversed(digits))[: len(sizes)], tuple(provided))


@dataclass(frozen=True)
class Read:
    """`node[index]`, for every value of the axes in the index."""

    node: Node
    index: tuple[sympy.Expr, ...]

    @property
    def axes(self) -> Group:
        return axes_of(*self.index)

    @property
    def dtype(self) -> torch.dtype:
        return value_of(self.node).dtype

    def at(self, values: Mapping[Axis, sympy.Expr]) -> "Read":
        """The same read, with axes replaced by expressions."""
        pairs = tuple(values.items())
        return replace(self, index=tuple(substitute(index, pairs) for index in self.index))


@dataclass(frozen=True)
class Viewed(Read):
    """`node.view(viewed_as)[index]`, where the graph has no such view. It is never followed."""

    viewed_as: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.viewed_as


@memoised
def substitute(index: sympy.Expr, values: tuple[tuple[Axis, sympy.Expr], ...]) -> sympy.Expr:
    return sympy.expand(index.xreplace({axis: sympy.sympify(value) for axis, value in values}))


class _Refined(Exception):
    """The space changed under a running attempt, whose indices are now stale."""


class Space:
    """The axes of one attempt to match, and what that attempt assumed about sizes.

    The assumptions in `guards` are true of the call being compiled. They become Dynamo guards only
    if the match is used, so a miss costs no recompilation.
    """

    def __init__(self, facts: Facts, prefix: str = "i") -> None:
        self.facts, self._prefix = facts, prefix
        self.guards: list[sympy.Basic] = []
        self._names: dict[Hashable, str] = {}
        self._splits: dict[Axis, sympy.Expr] = {}
        self._widths: dict[sympy.Expr, sympy.Expr] = dict(facts.equal_sizes)

    def solve(self, attempt: Callable[[], T]) -> T:
        """Run `attempt` again until it needs no further axis split and no further width fixed."""
        while True:
            self.guards = [sympy.Eq(symbol, width) for symbol, width in self._widths.items()]
            try:
                return attempt()
            except _Refined:
                continue

    def axis(self, key: Hashable, extent: Any) -> sympy.Expr:
        """An index that runs over `extent`: an axis, the parts it was split into, or 0.

        The same key and extent give the same index.
        """
        name = self._names.setdefault(key, f"{self._prefix}{len(self._names)}")
        return self._resolve(name, sympy.sympify(extent))

    def _resolve(self, name: str, extent: sympy.Expr) -> sympy.Expr:
        if extent == 1:
            return ZERO
        axis = _axis(name, extent)
        if (inner := self._splits.get(axis)) is None:
            return axis
        outer = quotient(extent, inner)
        parts = self._resolve(f"{name}o", outer), self._resolve(f"{name}i", inner)
        return flatten(parts, (outer, inner))

    def whole(self, node: Node) -> Read:
        """A read of every element of a tensor, with axes of its own."""
        sizes = enumerate(self.shape(node))
        return Read(node, tuple(self.axis((node, dim), size) for dim, size in sizes))

    def number(self, argument: Any) -> sympy.Expr:
        expr = as_expr(argument)
        return expr.xreplace(self._widths) if self._widths else expr

    def shape(self, node: Node) -> tuple[sympy.Expr, ...]:
        return tuple(self.number(size) for size in value_of(node).shape)

    def holds(self, claim: sympy.Basic) -> bool:
        """Whether a claim about sizes is provable, or true of this call and then assumed."""
        claim = sympy.sympify(claim)
        if not claim.free_symbols:
            return claim == sympy.true
        hinted = self.facts.hint(claim)
        if hinted == sympy.false:
            return False
        if self.facts.proves(claim):
            return True
        if hinted == sympy.true and self.facts.may_assume(claim):
            self.guards.append(claim)
            return True
        return False

    def may_be_zero(self, size: sympy.Expr) -> bool:
        if self.facts.may_guard:
            return not self.holds(size >= 1)
        return not self.facts.is_nonnegative(size - 1)

    def width(self, size: sympy.Expr) -> int:
        """Specialise on a size, as kernels do on feature widths."""
        if size.is_number:
            return int(size)
        fixed = {symbol: self.facts.hint(symbol) for symbol in size.free_symbols}
        if self.facts.is_data_dependent(size) or not self.may_relate(fixed):
            raise Refusal(f"the feature width {size} is not fixed; make that dimension static")
        self._widths = {symbol: n.xreplace(fixed) for symbol, n in self._widths.items()} | fixed
        raise _Refined

    def may_relate(self, sizes: Mapping[sympy.Symbol, sympy.Expr]) -> bool:
        return all(self.facts.may_assume(sympy.Eq(*pair)) for pair in sizes.items())

    def relate(self, sizes: Mapping[sympy.Symbol, sympy.Expr]) -> None:
        """Assume that some sizes keep following from another, as they do in this call."""
        self._widths.update(sizes)
        raise _Refined

    def unflatten(
        self, flat: sympy.Expr, sizes: Sequence[sympy.Expr], keep: Iterable[Axis] = ()
    ) -> tuple[sympy.Expr, ...] | None:
        """The indices of a flat position, or None if they are not affine or would split `keep`."""
        result = _unflatten(flat, tuple(sizes))
        if isinstance(result, _Digits):
            return result.indices if all(self.holds(claim) for claim in result.provided) else None
        if result.axis in keep or result.axis in self._splits:
            return None
        self._splits[result.axis] = result.inner
        raise _Refined

    def unify(
        self, pattern: Sequence[sympy.Expr], index: Sequence[sympy.Expr]
    ) -> dict[Axis, sympy.Expr] | None:
        """Values for the pattern's axes, within their extents, that turn it into `index`."""
        values: dict[Axis, sympy.Expr] = {}
        for general, special in zip(pattern, index, strict=True):
            axes = axes_of(general)
            flat = sympy.expand(special - affine(general).offset)
            if (digits := self.unflatten(flat, [axis.extent for axis in axes])) is None:
                return None
            values.update(zip(axes, digits, strict=True))
        pairs = tuple(values.items())
        if [substitute(general, pairs) for general in pattern] != list(index):
            return None
        inside = (
            (affine(value).offset >= 0, sympy.expand(axis.extent - last_of(value)) >= 1)
            for axis, value in pairs
        )
        return values if all(self.holds(claim) for pair in inside for claim in pair) else None

    def in_bounds(self, read: Read) -> bool:
        pairs = zip(read.index, self.shape(read.node), strict=True)
        return all(self.holds(sympy.expand(size - last_of(index)) >= 1) for index, size in pairs)
