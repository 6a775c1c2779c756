"""Where a symbolic number can be had from: a node that yields it, or arithmetic on others."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import SYMBOLIC, as_expr, value_of

# By the name of the sympy function.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "ToFloat": torch.sym_float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "RoundToInt": round,
}

Holder = tuple[Node, int | None]  # a number, or a dimension of a tensor


def holders(nodes: Iterable[Node]) -> dict[sympy.Expr, Holder]:
    """Where each symbol first shows, and each number that integer arithmetic cannot give."""
    found: dict[sympy.Expr, Holder] = {}
    for node in nodes:
        value = value_of(node)
        shape = value.shape if isinstance(value, torch.Tensor) else ()
        for dim, size in [(None, value), *enumerate(shape)]:
            if isinstance(size, SYMBOLIC) and hasattr(size.node, "expr"):
                expr = as_expr(size)
                if node.op == "placeholder" or expr.is_Atom:
                    found.setdefault(expr, (node, dim))
                elif dim is None and isinstance(size, torch.SymInt) and _is_rounded(expr):
                    found.setdefault(sympy.expand(expr), (node, dim))
    return found


def _is_rounded(expr: sympy.Expr) -> bool:
    name = type(expr).__name__
    return name.endswith("ToInt") or name not in ARITHMETIC
