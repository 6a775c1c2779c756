"""A loop's numbers for all of its iterations at once, as tensors on the device."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from mla_fx.by_example.numbers import Numbers
from mla_fx.by_example.signals import Untraceable
from mla_fx.torch_internals import tracing

# What a value varies with. Beyond `ONCE`, its first dimension runs over those.
ONCE, REQUEST, TOKEN = range(3)


class Span(NamedTuple):
    """A dimension whose size data decides. Of keys, the tensor holds those of all iterations."""

    dim: int
    start: sympy.Expr  # where the iteration's own begin
    outer: sympy.Expr = sympy.S.One  # how many times the dimension runs through them


class Batch(NamedTuple):
    data: Tensor
    level: int
    span: Span | None = None


def _bound(n: Tensor, size: Tensor) -> Tensor:
    return torch.minimum(torch.where(n < 0, n + size, n).clamp_min(0), size)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "And": operator.and_,
    "Or": operator.or_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "Bound": _bound,
    "Length": lambda start, stop: (stop - start).clamp_min(0),
    "Not": operator.invert,
    "Abs": abs,
    "ToFloat": Tensor.double,
    "CeilToInt": lambda x: x.ceil().long(),
    "FloorToInt": lambda x: x.floor().long(),
    "TruncToInt": Tensor.long,
}
_DIVISIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: a.double() / b),
}


class Vectors:
    def __init__(self, numbers: Numbers, sizes: dict[sympy.Symbol, Any], device: torch.device):
        self.numbers, self.sizes, self.device = numbers, sizes, device
        self._known: dict[sympy.Basic, Batch] = {}

    def symbol(self, symbol: sympy.Symbol) -> Batch:
        raise NotImplementedError

    def at(self, level: int, value: Batch) -> Tensor:
        """With a first dimension for that level, if it is not `ONCE`."""
        return value.data

    def size(self, expr: sympy.Basic) -> Any:
        return tracing.compute(expr, self.sizes)

    def number(self, expr: Any) -> Batch:
        if (expr := sympy.sympify(expr)) not in self._known:
            self._known[expr] = self._evaluated(expr)
        return self._known[expr]

    def _evaluated(self, expr: sympy.Basic) -> Batch:
        name = type(expr).__name__
        if expr.is_Atom and not self.numbers.is_data(expr):
            kind = torch.int64 if expr.is_integer else torch.float64
            kind = kind if isinstance(expr, sympy.Expr) else torch.bool
            return Batch(torch.full((), self.size(expr), dtype=kind, device=self.device), ONCE)
        if expr in self.numbers.meanings:
            return self.number(self.numbers.meanings[expr])
        if expr.is_Symbol:
            return self.symbol(expr)
        # A division by zero would stop the process, even in an iteration that does not get there.
        is_safe = name in _DIVISIONS and not self.numbers.is_data(expr.args[1])
        if (function := _DIVISIONS[name] if is_safe else _FUNCTIONS.get(name)) is None:
            raise Untraceable(f"it applies `{name}` to a number that it has read from a tensor")
        parts = [self.number(part) for part in expr.args]
        level = max(part.level for part in parts)
        values = [part.data if part.level == ONCE else self.at(level, part) for part in parts]
        data = functools.reduce(function, values) if len(values) > 1 else function(*values)
        return Batch(data, level)

    def as_number(self, value: Batch) -> Batch:
        wide = torch.float64 if value.data.is_floating_point() else torch.int64
        return Batch(value.data.to(self.device, wide), value.level)
