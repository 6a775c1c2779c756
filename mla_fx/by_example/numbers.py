"""The numbers that data decides, as the traced code sees them and as PyTorch's tracer does.

To the code they are unknowns, so each of its branches on them shows. To PyTorch a slice's length
is an ordinary dynamic size, at which every op can be traced.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.utils._pytree import tree_map_only

from mla_fx.algebra.facts import SYMBOLIC
from mla_fx.by_example.signals import Untraceable
from mla_fx.torch_internals.names import FakeTensorMode
from mla_fx.torch_internals.tracing import Shapes

_USUAL_LENGTH = 61  # as a hint, where no size suggests more


class Bound(sympy.Function):
    """`Bound(n, size)`: where Python's slices put the bound n."""

    is_integer = is_nonnegative = True

    @classmethod
    def eval(cls, n: sympy.Expr, size: sympy.Expr) -> sympy.Expr | None:
        return n if n in (0, size) else None


class Length(sympy.Function):
    """`Length(start, stop)`: how many integers lie in that range."""

    is_integer = is_nonnegative = True


def hints_from(least: int) -> range:
    return range(max(least, _USUAL_LENGTH), sys.maxsize)


def expr_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


@dataclass(frozen=True)
class Extent:
    """A size that data decides. `nominal` is what it comes to if no slice is cut short."""

    nominal: sympy.Expr
    exact: sympy.Expr
    shown: sympy.Symbol  # the unknown that the code sees
    size: torch.SymInt


@dataclass(eq=False)
class Assumptions:
    """What one stretch of code takes for granted. A call where it fails is not compiled."""

    requirements: list[sympy.Basic] = field(default_factory=list)
    extents: dict[sympy.Expr, Extent] = field(default_factory=dict)
    integers: dict[sympy.Expr, torch.SymInt] = field(default_factory=dict)
    facts: set[sympy.Expr] = field(default_factory=set)  # never negative, by construction

    def size_of(self, number: sympy.Expr) -> sympy.Expr | None:
        """PyTorch's symbol for the size that is known to equal this number."""
        for extent in self.extents.values():
            is_uncut = sympy.Eq(extent.shown, extent.nominal) in self.requirements
            equal = [extent.shown, extent.exact, *[extent.nominal] * is_uncut]
            if sympy.expand(number) in equal:
                return expr_of(extent.size)
        return None

    def require(self, *claims: sympy.Basic) -> None:
        self.requirements += [c for c in claims if c != sympy.true and c not in self.requirements]


class Numbers:
    def __init__(self) -> None:
        self.shapes = Shapes(specialize_zero_one=True, duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shapes)
        self.sizes: dict[sympy.Symbol, torch.SymInt] = {}  # of the inputs
        self.meanings: dict[sympy.Symbol, sympy.Expr] = {}  # of lengths and of PyTorch's symbols
        self._twins: dict[sympy.Symbol, torch.SymInt] = {}
        self.owners: dict[sympy.Symbol, Assumptions] = {}  # of PyTorch's symbols
        self._hints: dict[sympy.Symbol, sympy.Integer] = {}
        self.are_aligned = False  # the lengths' hints, to 16 but to no width that models have

    def input_size(self, value: int) -> sympy.Symbol:
        """Equal sizes share a symbol: a key's two parts lie in pools of one size."""
        for symbol in self.sizes:
            if self._hints[symbol] == value:
                return symbol
        size = self._size(value)
        self.sizes[expr_of(size)] = size
        return expr_of(size)

    def _size(self, hint: int, may_be_negative: bool = False) -> torch.SymInt:
        size = self.shapes.size(hint, may_be_negative)
        self._hints[expr_of(size)], self._twins[expr_of(size)] = sympy.Integer(hint), size
        return size

    def hint(self, size: Any) -> int:
        return int(expr_of(size).xreplace(self._hints))

    def is_data(self, expr: sympy.Basic) -> bool:
        return not expr.free_symbols <= self.sizes.keys()

    def extent(
        self, scope: Assumptions, nominal: sympy.Expr, exact: sympy.Expr, hints: range
    ) -> Extent:
        """Sizes of one nominal value are taken as equal, which they are if none is cut short."""
        nominal = sympy.expand(nominal)
        known = next((e for e in scope.extents.values() if e.shown == nominal), None)
        if (known := known or scope.extents.get(nominal)) is None:
            taken = {*self._hints.values()}  # PyTorch would take equal hints for equal sizes
            free = (n for n in hints if n not in taken and (n % 32 == 16 or not self.are_aligned))
            size = self._size(next(free, hints[0]))
            known = scope.extents[nominal] = Extent(nominal, exact, self.shapes.unknown(), size)
            self.meanings |= {known.shown: exact, expr_of(size): known.shown}
            self.owners[expr_of(size)] = scope
        elif known.exact != exact:
            scope.require(sympy.Eq(known.shown, exact))
        return known

    def shown(self, value: Any) -> Any:
        """PyTorch's sizes as the code is to see them."""

        def show(size: torch.SymInt) -> Any:
            expr = expr_of(size)
            twins = {symbol: self.meanings[symbol] for symbol in expr.free_symbols & {*self.owners}}
            return self.shapes.number(expr.xreplace(twins)) if twins else size

        if isinstance(value, torch.Size):
            return torch.Size(self.shown(list(value)))
        return tree_map_only(torch.SymInt, show, value)

    def for_torch(self, scope: Assumptions, expr: sympy.Basic, is_size: bool) -> sympy.Basic:
        """One of the code's numbers in PyTorch's symbols."""
        if not self.is_data(expr):
            return expr
        if (found := self._in_extents(scope, expr)) is not None:
            return found
        if not expr.is_integer:
            raise Untraceable("it computes a fraction from a tensor's values, and uses it in an op")
        if is_size:
            times, count = sympy.factor_terms(expr).as_coeff_Mul()
            times, count = abs(times), count * sympy.sign(times)
            scope.require(count >= 0)
            return times * expr_of(self.extent(scope, count, count, hints_from(0)).size)
        if expr not in scope.integers:
            scope.integers[expr] = number = self._size(_USUAL_LENGTH, may_be_negative=True)
            self.meanings[expr_of(number)], self.owners[expr_of(number)] = expr, scope
        return expr_of(scope.integers[expr])

    def _in_extents(self, scope: Assumptions, expr: sympy.Expr) -> sympy.Expr | None:
        """`16 * (stop - start)` is 16 lengths of `x[start:stop]`, if that was not cut short."""
        extents, used = list(scope.extents.values()), list[Extent]()
        shown = {extent.shown for extent in extents}
        for extent in reversed(extents):
            unknowns = expr.free_symbols - shown - self.sizes.keys()
            for symbol in sorted(unknowns & extent.nominal.free_symbols, key=str):
                sign = extent.nominal.coeff(symbol)
                rest = extent.nominal - sign * symbol
                if sign in (1, -1) and not rest.has(symbol):
                    other = sympy.expand(expr.xreplace({symbol: sign * (extent.shown - rest)}))
                    if other.free_symbols - shown - self.sizes.keys() < unknowns:
                        expr, used = other, [*used, extent]
                        break
        if expr.free_symbols - shown - self.sizes.keys():
            return None
        scope.require(*(sympy.Eq(e.shown, e.nominal) for e in used if e.exact != e.nominal))
        return expr.xreplace({extent.shown: expr_of(extent.size) for extent in extents})

    def symbols(self, scope: Assumptions) -> dict[sympy.Symbol, torch.SymInt]:
        """PyTorch's symbols in that stretch of code, by their first names."""
        return self.sizes | {
            n: self._twins[n] for n, owner in self.owners.items() if owner is scope
        }

    def guards_on_sizes(self) -> list[sympy.Basic]:
        return [guard.expr for guard in self.shapes.guards if not self.is_data(guard.expr)]

    def assumed_by_torch(self, scope: Assumptions) -> Iterator[sympy.Basic]:
        """Not that two sizes differ: there PyTorch takes the way that serves any size."""
        for claim in (guard.expr for guard in self.shapes.guards):
            if not any(self.owners.get(symbol) is scope for symbol in claim.free_symbols):
                continue
            is_order = isinstance(claim, sympy.Le | sympy.Ge | sympy.Lt | sympy.Gt)
            if is_order and sympy.expand(claim.gts - claim.lts) in scope.facts:
                continue
            if not claim.has(sympy.Ne):
                yield claim
