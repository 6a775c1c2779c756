"""Pointwise code as an expression for one element.

A term shows what an element really depends on, whatever was broadcast on the way, and can be
emitted again in another layout.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.constants import real_tensors
from mla_fx.algebra.facts import arguments, is_tensor, operation, value_of
from mla_fx.algebra.movement import RULES, Keep, follow, operand
from mla_fx.algebra.reads import Axis, Group, Read, Space, Viewed, axes_of, substitute
from mla_fx.torch_internals.names import OpOverload, unset_fake_temporarily

aten, prims = torch.ops.aten, torch.ops.prims

COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


@dataclass(frozen=True)
class Constant:
    value: bool | int | float
    dtype: torch.dtype


@dataclass(frozen=True)
class Position:
    """An element of an `arange`: a number that follows from the axes and the sizes."""

    value: sympy.Expr
    dtype: torch.dtype


class Operand(NamedTuple):
    """A tensor argument. One without dimensions counts for less in type promotion."""

    term: "Term"
    is_scalar: bool


@dataclass(frozen=True)
class Apply:
    """A pointwise op. Its arguments are `Operand`s, symbolic numbers (nodes) and plain values."""

    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    dtype: torch.dtype

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:  # shared subterms would otherwise be hashed once for each path
        return hash((self.target, self.args, self.kwargs))

    @property
    def operation(self) -> Any:
        return self.target.overloadpacket

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The arguments, with each `Operand` unwrapped to its term."""
        return tuple(arg.term if isinstance(arg, Operand) else arg for arg in self.args)


Term = Read | Constant | Position | Apply


def apply(target: Any, dtype: torch.dtype, *args: Any) -> Apply:
    """A new term. Its tensor arguments must already have the types that make it `dtype`."""
    operands = (Operand(arg, False) if isinstance(arg, Term) else arg for arg in args)
    return Apply(target, tuple(operands), (), dtype)


def cast(term: Term, dtype: torch.dtype) -> Term:
    if term.dtype == dtype:
        return term
    return apply(prims.convert_element_type.default, dtype, term, dtype)


def float32(term: Term) -> Term:
    """The term in float32 and on the device; a scalar may have been on the CPU."""
    if (value := constant_of(term)) is not None:
        return Constant(float(value), torch.float32)
    if axes_in(term):
        return cast(term, torch.float32)
    return apply(aten.mul.Tensor, torch.float32, Constant(1.0, torch.float32), Operand(term, True))


def is_pointwise(node: Node) -> bool:
    target = node.target
    if node.op != "call_function" or not isinstance(target, OpOverload):
        return False
    if not is_tensor(node) or any(isinstance(value, Node) for value in node.kwargs.values()):
        return False
    if target is aten.view.dtype:
        return value_of(node).itemsize == value_of(node.all_input_nodes[0]).itemsize
    if target is prims.convert_element_type.default:
        return True
    random = torch.Tag.nondeterministic_seeded in target.tags
    moves = operation(node) in RULES
    return torch.Tag.pointwise in target.tags and not (random or moves or target._schema.is_mutable)


def lift(space: Space, read: Read, depth: int = 12, keep: Keep = ()) -> Term:
    """The term for a read, at most `depth` pointwise ops deep."""

    @functools.cache
    def visit(read: Read, depth: int) -> Term:
        read = follow(space, read, keep)
        node = read.node
        if isinstance(read, Viewed):
            return read
        if (leaf := _generated(space, read)) is not None:
            return leaf
        if depth == 0 or not is_pointwise(node):
            return read

        def lifted(arg: Any) -> Any:
            if not is_tensor(arg):
                return space.facts.first_equal(arg) if isinstance(arg, Node) else arg
            return Operand(visit(operand(read, arg), depth - 1), value_of(arg).ndim == 0)

        args = tuple(lifted(arg) for arg in node.args)
        if operation(node) in COMPARISONS:
            args = _as_compared(*args), _as_compared(*reversed(args))
        return Apply(node.target, args, tuple(node.kwargs.items()), read.dtype)

    return visit(read, depth)


def _as_compared(arg: Any, other: Any) -> Any:
    """An integer without dimensions takes the other side's type, even if that is narrower."""
    if isinstance(arg, Operand) and isinstance(other, Operand) and arg.is_scalar > other.is_scalar:
        types = arg.term.dtype, other.term.dtype
        if not any(
            dtype.is_floating_point or dtype.is_complex or dtype == torch.bool for dtype in types
        ):
            return Operand(cast(arg.term, other.term.dtype), True)
    return arg


def _generated(space: Space, read: Read) -> Constant | Position | None:
    node, kind = read.node, operation(read.node)
    if kind is prims.iota:
        start, step = (space.number(node.kwargs[name]) for name in ("start", "step"))
        return Position(sympy.expand(start + step * read.index[0]), read.dtype)
    if kind in (aten.full, aten.scalar_tensor):
        value = arguments(node)["fill_value" if kind is aten.full else "s"]
        if not isinstance(value, Node):
            return Constant(rounded(value, read.dtype), read.dtype)
        is_index = read.dtype == torch.int64 and isinstance(value_of(value), torch.SymInt)
        return Position(space.number(value), read.dtype) if is_index else None
    tensor = space.facts.constant(node)
    if tensor is not None and all(index.is_number for index in read.index):
        with unset_fake_temporarily():
            return Constant(tensor[tuple(map(int, read.index))].item(), read.dtype)
    return None


def rounded(value: Any, dtype: torch.dtype) -> Any:
    """The number that a tensor of this type holds: -1e9 is minus infinity in fp16."""
    wide = torch.float64 if isinstance(value, float) else torch.int64
    with unset_fake_temporarily():
        return torch.tensor(value, dtype=wide, device="cpu").to(dtype).item()


def constant_of(argument: Any) -> Any:
    """The value of a Python number or a constant term, casts applied; else None."""
    if isinstance(argument, Apply) and argument.operation is prims.convert_element_type:
        value = constant_of(argument.inputs[0])
        return None if value is None else rounded(value, argument.dtype)
    if isinstance(argument, Constant):
        return argument.value
    return argument if isinstance(argument, bool | int | float) else None


def folded(term: Term, known: Mapping[Term, Any]) -> Any:
    """What eager PyTorch makes of a term whose leaves are constants or `known`; else None."""

    def compute(term: Term, is_scalar: bool) -> torch.Tensor | None:
        if (value := known.get(term, constant_of(term))) is not None:
            return torch.tensor(value if is_scalar else [value], dtype=term.dtype, device="cpu")
        if not isinstance(term, Apply) or any(isinstance(arg, Node) for arg in term.args):
            return None
        args = [compute(*arg) if isinstance(arg, Operand) else arg for arg in term.args]
        if any(arg is None for arg in args):
            return None
        result = term.target(*args, **dict(term.kwargs)).to(term.dtype)
        return result.reshape(() if is_scalar else (1,))

    with real_tensors():
        result = compute(term, True)
        return None if result is None else result.item()


def leaves(term: Term) -> Iterator[Read | Constant | Position]:
    seen, pending = set(), [term]
    while pending:
        if (term := pending.pop()) in seen:
            continue
        seen.add(term)
        if isinstance(term, Apply):
            pending += [arg.term for arg in reversed(term.args) if isinstance(arg, Operand)]
        else:
            yield term


def axes_in(*terms: Term) -> Group:
    """The axes that the terms depend on."""
    indices: list[sympy.Expr] = []
    for leaf in (leaf for term in terms for leaf in leaves(term)):
        if isinstance(leaf, Read):
            indices += leaf.index
        elif isinstance(leaf, Position):
            indices.append(leaf.value)
    return axes_of(*indices)


def map_leaves(term: Term, change: Callable[[Any], Term]) -> Term:
    @functools.cache
    def visit(term: Term) -> Term:
        if not isinstance(term, Apply):
            return change(term)
        args = (a._replace(term=visit(a.term)) if isinstance(a, Operand) else a for a in term.args)
        return dataclasses.replace(term, args=tuple(args))

    return visit(term)


def term_at(term: Term, values: Mapping[Axis, sympy.Expr]) -> Term:
    """The term with axes replaced by expressions."""

    def change(leaf: Term) -> Term:
        if isinstance(leaf, Position):
            return Position(substitute(leaf.value, tuple(values.items())), leaf.dtype)
        return leaf.at(values) if isinstance(leaf, Read) else leaf

    return map_leaves(term, change)
