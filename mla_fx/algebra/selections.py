"""Ops that choose between two values for each element: `where`, and writes of one number."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch

from mla_fx.algebra.facts import arguments, is_tensor, operation, value_of
from mla_fx.algebra.movement import Keep, follow, operand, pieces
from mla_fx.algebra.reads import Read, Space
from mla_fx.algebra.terms import Position, Term, apply, constant_of, lift

aten = torch.ops.aten

SELECTIONS = (aten.where, aten.index_put)


class Selection(NamedTuple):
    """`chosen if choice else other`."""

    choice: Read
    chosen: Read
    other: Read


def selection(read: Read) -> Selection | None:
    """The parts of a `where`, or of `x[mask] = number`."""
    if operation(read.node) is aten.where:
        return Selection(*(operand(read, arg) for arg in read.node.args))  # type: ignore[arg-type]
    if operation(read.node) is not aten.index_put:
        return None
    given = arguments(read.node)
    masks = [(dim, mask) for dim, mask in enumerate(given["indices"]) if mask is not None]
    if len(masks) != 1 or given["accumulate"] or value_of(given["values"]).ndim:
        return None
    ((first, mask),) = masks
    if (value_of(mask).dtype, value_of(mask).device) != (torch.bool, value_of(read.node).device):
        return None
    choice = Read(mask, read.index[first : first + value_of(mask).ndim])
    return Selection(choice, Read(given["values"], ()), Read(given["self"], read.index))


def zeroings(space: Space, read: Read, keep: Keep = ()) -> Iterator[tuple[Read, bool, Read]]:
    """The ways to see a read as `kept if choice == wanted else 0`."""
    if (found := selection(read)) is None:
        return
    choice, chosen, other = found
    for wanted, kept, fill in ((True, chosen, other), (False, other, chosen)):
        if constant_of(lift(space, fill, 1, keep)) == 0:
            yield choice, wanted, kept


class SliceFill(NamedTuple):
    """`value if all(bounds) else other`."""

    bounds: tuple[Term, ...]
    value: Term
    other: Read

    @property
    def choice(self) -> Term:
        both = functools.partial(apply, aten.logical_and.default, torch.bool)
        return functools.reduce(both, self.bounds)


def slice_fill(space: Space, read: Read) -> SliceFill | None:
    """`x[i, :, start:stop] = constant`, which is one scatter inside another for each index."""
    if (found := _scatter(space, read)) is None:
        return None
    bounds, written, replaced = found
    other = Read(replaced.node, read.index)
    if constant_of(value := lift(space, _copied(space, written), depth=1)) is not None:
        return SliceFill(bounds, value, other) if bounds else None
    inner = slice_fill(space, follow(space, written))
    if inner is None or follow(space, inner.other) != follow(space, replaced):
        return None
    return SliceFill(bounds + inner.bounds, inner.value, other)


def _copied(space: Space, read: Read) -> Read:
    """What a copy reads, also from another device: a number for a GPU tensor is on the CPU."""
    read = follow(space, read)
    if operation(read.node) is aten.copy and is_tensor(source := arguments(read.node)["src"]):
        return operand(read, source) if value_of(source).dtype == read.dtype else read
    return read


def _scatter(space: Space, read: Read) -> tuple[tuple[Term, ...], Read, Read] | None:
    """Where a scatter writes, and what it writes and replaces there."""
    kind = operation(read.node)
    if kind not in (aten.slice_scatter, aten.select_scatter):
        return None
    given = arguments(read.node)
    dim = given["dim"] % len(read.index)
    before, index, after = read.index[:dim], read.index[dim], read.index[dim + 1 :]
    size = space.shape(read.node)[dim]
    if kind is aten.select_scatter:
        start = space.number(given["index"])
        if not start.is_number:
            return None
        start += size if start < 0 else 0
        stop, written = start + 1, Read(given["src"], (*before, *after))
        replaced = Read(given["self"], (*before, start, *after))
    elif parts := pieces(space, read.node):
        start, stop = parts[1].start, parts[1].stop
        written = Read(given["src"], (*before, sympy.expand(index - start), *after))
        replaced = Read(given["self"], read.index)
    else:
        return None
    if space.facts.is_data_dependent(stop):
        return None

    def test(compare: Any, bound: sympy.Expr) -> Term:
        positions = (Position(sympy.expand(value), torch.int64) for value in (index, bound))
        return apply(compare, torch.bool, *positions)

    lower = [test(aten.ge.Tensor, start)] if start != 0 else []
    upper = [test(aten.lt.Tensor, stop)] if sympy.expand(stop - size) != 0 else []
    return (*lower, *upper), written, replaced
