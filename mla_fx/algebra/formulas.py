"""Elementwise code as a formula that can be run on every input it may ever get.

A formula goes further than a term: through table lookups, masked writes and short reductions. It
names no node, so equal layers give equal formulas and are evaluated once.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from mla_fx.algebra.constants import LARGEST_TABLE, as_literal, constant_value, from_literal
from mla_fx.algebra.facts import is_tensor, operation, value_of
from mla_fx.algebra.integers import position
from mla_fx.algebra.movement import Lookup, cast_source, follow, lookup, operand, source_of
from mla_fx.algebra.products import before_reduction, reduced_dim
from mla_fx.algebra.reads import Read, Space, affine, flatten
from mla_fx.algebra.selections import selection
from mla_fx.algebra.terms import Constant, is_pointwise, lift

aten, prims = torch.ops.aten, torch.ops.prims

_MOST_STEPS = 400
_LONGEST_REDUCTION = 16


class Table(NamedTuple):
    """All of a small tensor."""

    node: Node


Value = Read | Table


class Use(NamedTuple):
    """An argument. One without dimensions counts for less in type promotion."""

    value: Value | int  # in a formula, the number of an input or of an earlier step
    is_scalar: bool = False


class Step(NamedTuple):
    function: Callable[..., Tensor]
    args: tuple[Any, ...]  # `Use`s and plain values
    dtype: torch.dtype
    kwargs: tuple[tuple[str, Any], ...] = ()


class Formula(NamedTuple):
    inputs: int
    steps: tuple[Step, ...]

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Run on real tensors that broadcast against each other."""
        values = list(inputs)

        def given(arg: Any) -> Any:
            if not isinstance(arg, Use):
                return arg
            value = values[arg.value]  # type: ignore[index]
            return value.reshape(()) if arg.is_scalar else torch.atleast_1d(value)

        for step in self.steps:
            args = [given(arg) for arg in step.args]
            if step.function is aten.ldexp.Tensor:  # it warns where it broadcasts its first input
                args = list(torch.broadcast_tensors(*args))
            value = step.function(*args, **dict(step.kwargs))
            values.append(value.to(step.dtype))
        return values[-1]


class Unknown(Exception):
    """A formula would depend on something that is not among its inputs."""

    def __init__(self, value: Value) -> None:
        self.value = value


class Tracer:
    """`table_shapes` are those in which the caller can take a table that is not a constant."""

    def __init__(self, space: Space, table_shapes: Sequence[tuple[int, ...]] = ()) -> None:
        self.space = space
        self.table_shapes = table_shapes
        self.origin = functools.cache(self._origin)
        self.step = functools.cache(self._step)

    def upstream(self, *reads: Read) -> Iterator[Value]:
        """What the reads are computed from, nearest first, themselves included."""
        found: list[Value] = list(dict.fromkeys(map(self.origin, reads)))
        seen = set(found)
        for value in found:
            yield value
            if len(found) < _MOST_STEPS and (step := self.step(value)) is not None:
                new = [a.value for a in step.args if isinstance(a, Use) and a.value not in seen]
                found += dict.fromkeys(new)  # type: ignore[arg-type]
                seen.update(new)  # type: ignore[arg-type]

    def formula(self, read: Read, inputs: Sequence[Value]) -> Formula:
        numbers: dict[Any, int] = {value: number for number, value in enumerate(inputs)}
        steps: list[Step] = []

        def number(value: Any, depth: int) -> int:
            if value not in numbers:
                if depth > _MOST_STEPS // 4 or (step := self.step(value)) is None:
                    raise Unknown(value)
                args = [
                    arg._replace(value=number(arg.value, depth + 1)) if type(arg) is Use else arg
                    for arg in step.args
                ]
                numbers[value] = len(inputs) + len(steps)
                steps.append(step._replace(args=tuple(args)))
            return numbers[value]

        steps.append(Step(cast, (Use(number(self.origin(read), 0)),), read.dtype))
        return Formula(len(inputs), tuple(steps))

    def _origin(self, read: Read) -> Read:
        """Follow movement, and indexing that only moves: `scales[:, arange(K) // 32]`."""
        read = follow(self.space, read)
        if (found := lookup(read)) is None:
            return read
        places = [position(self.space, index) for index in found.indices]
        if None in places or not all(self.space.holds(affine(p).offset >= 0) for p in places):
            return read
        if any(step.is_negative for place in places for _, step in affine(place).steps):
            return read  # a read only runs forwards
        source = Read(found.source, (*found.before, *places, *found.after))
        return self.origin(source) if self.space.in_bounds(source) else read

    def _use(self, read: Read, node: Node) -> Use:
        return Use(self.origin(operand(read, node)), value_of(node).ndim == 0)

    def _step(self, value: Value) -> Step | None:
        """How a value follows from others, or None where that is not known."""
        node, dtype = value.node, value_of(value.node).dtype
        if (literal := self._literal(value)) is not None:
            return Step(from_literal, (literal,), dtype)
        if isinstance(value, Table):
            return None
        kind = operation(node)
        if kind in (aten.copy, aten._to_copy, prims.convert_element_type):
            source: Any = node.args[kind is aten.copy]
            if is_tensor(source) and value_of(source).device == value_of(node).device:
                return Step(cast, (self._use(value, source),), dtype)
        elif is_pointwise(node):
            return self._pointwise(value)
        elif (found := lookup(value)) is not None:
            return self._table_lookup(found, dtype)
        elif kind is aten.index_put:
            return self._masked_write(value)
        elif kind is aten.bucketize and is_tensor(node.args[0]):
            edges: Any = node.args[1]
            args = self._use(value, source_of(node)), Use(Table(edges))
            return Step(torch.bucketize, args, dtype, tuple(node.kwargs.items()))
        elif kind in (aten.sum, aten.argmin, aten.argmax):
            return self._short_reduction(value)
        return None

    def _literal(self, value: Value) -> Any:
        if isinstance(value, Read):
            if (place := position(self.space, value)) is not None:
                return int(place) if place.is_number else None
            if isinstance(leaf := lift(self.space, value, depth=0), Constant):
                return leaf.value
            if not all(index.is_number for index in value.index):
                return None
        if (tensor := constant_value(self.space.facts, value.node)) is None:
            return None
        return as_literal(tensor, tuple(map(int, value.index)) if isinstance(value, Read) else ())

    def _pointwise(self, read: Read) -> Step | None:
        args = []
        for arg in read.node.args:
            if is_tensor(arg):
                args.append(self._use(read, arg))  # type: ignore[arg-type]
            elif not isinstance(arg, Node):
                args.append(arg)  # type: ignore[arg-type]
            elif (number := self.space.number(arg)).is_Integer:
                args.append(int(number))  # type: ignore[arg-type]
            else:
                return None
        target: Any = read.node.target
        return Step(target, tuple(args), read.dtype, tuple(read.node.kwargs.items()))

    def _masked_write(self, read: Read) -> Step | None:
        """`x[mask] = number`, which is a `where`."""
        found = selection(read)
        if found is None or found.choice.index != read.index:
            return None
        args = (self._use(read, part.node) for part in found)
        return Step(aten.where.self, tuple(args), read.dtype)

    def _short_reduction(self, read: Read) -> Step | None:
        if (dim := reduced_dim(read.node)) is None:
            return None
        size = self.space.shape(source_of(read.node))[dim]
        if not size.is_number or not 0 < size <= _LONGEST_REDUCTION:
            return None
        parts = (before_reduction(read, read.node, sympy.Integer(i)) for i in range(size))
        uses = (Use(self.origin(part)) for part in parts)
        return Step(_reduce, (operation(read.node), *uses), read.dtype)

    def _table_lookup(self, found: Lookup, dtype: torch.dtype) -> Step | None:
        first, shape = len(found.before), self.space.shape(found.source)
        if (
            dtype.is_floating_point
            and tuple(map(self.space.facts.hint, shape)) in self.table_shapes
        ):
            shape = tuple(map(sympy.Integer, map(self.space.width, shape)))
        sizes = shape[first : first + len(found.indices)]
        if not all(size.is_number for size in sizes) or not 0 < math.prod(sizes) <= LARGEST_TABLE:
            return None
        entry = [self.space.axis(("table entry", dim), size) for dim, size in enumerate(sizes)]
        read = Read(found.source, (*found.before, *entry, *found.after))
        entry_axes = Read(found.source, tuple(entry)).axes

        # The further upstream the table is taken, the less is left to compute at each call.
        views: list[tuple[Read, tuple[torch.dtype, ...]]] = [(read, ())]
        while True:
            read, types = views[-1]
            views.append((read := follow(self.space, read, entry_axes), types))
            if (source := cast_source(read)) is None:
                break
            views.append((source, (read.dtype, *types)))
        for read, types in reversed(views):
            if not set().union(*(index.free_symbols for index in read.index)) <= set(entry_axes):
                continue
            table, shape = Table(read.node), self.space.shape(read.node)
            if shape in self.table_shapes or self.step(table) is not None:
                places = _places(read.index, shape, tuple(entry), sizes)
                indices = (Use(self.origin(index)) for index in found.indices)
                return Step(look_up, (Use(table), places, types, found.wraps, *indices), dtype)
        return None


def cast(value: Tensor) -> Tensor:
    return value  # every step ends with a cast to its type


def look_up(
    table: Tensor, places: tuple, types: tuple[torch.dtype, ...], wraps: bool, *indices: Tensor
) -> Tensor:
    """`places` gives each entry's place in the flat table, and `types` the casts on the way."""
    if not wraps and any((index < 0).any() for index in indices):
        raise IndexError("a negative index")
    entries = table.flatten()[from_literal(places)]
    return functools.reduce(Tensor.to, types, entries)[indices]


def _reduce(reduction: Any, *parts: Tensor) -> Tensor:
    return reduction(torch.stack(torch.broadcast_tensors(*parts), -1), -1)


@functools.lru_cache(maxsize=64)
def _places(
    index: tuple[sympy.Expr, ...],
    shape: tuple[sympy.Expr, ...],
    entry: tuple[sympy.Expr, ...],
    sizes: tuple[sympy.Expr, ...],
) -> tuple:
    flat = flatten(index, shape)

    def nested(dim: int, place: int) -> Any:
        if dim == len(entry):
            return place
        step = int(flat.coeff(entry[dim])) if entry[dim] != 0 else 0
        return tuple(nested(dim + 1, place + step * i) for i in range(sizes[dim]))

    return nested(0, int(affine(flat).offset))
