"""How a request's keys are picked from a pool: by a table, or by a slice that data bounds."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import arguments, operation, value_of
from mla_fx.algebra.integers import Integer
from mla_fx.algebra.movement import (
    TO_THE_END,
    Keep,
    Lookup,
    follow,
    is_read_from_data,
    lookup,
    source_of,
)
from mla_fx.algebra.reads import Axis, Group, Read, Space, Viewed, axes_of, quotient
from mla_fx.algebra.terms import Position, Term, axes_in, leaves, lift, map_leaves

aten = torch.ops.aten

Index = tuple[sympy.Expr, ...]


@dataclass(frozen=True)
class Window:
    """`[start:stop]` of a dimension, with bounds that were read by `.item()`."""

    start: Integer
    stop: Integer
    size: sympy.Expr


@dataclass(frozen=True)
class Paging:
    """The pool's page is `pool[*indices]`, or without indices the position in `window`.

    With both, the indices are cut by the window, and run along `entry` before the cut.
    """

    page: Group
    indices: tuple[Term, ...] = ()
    sizes: tuple[sympy.Expr, ...] = ()
    wraps: bool = True
    window: Window | None = None
    entry: Group = ()

    @property
    def axes(self) -> Group:
        """The axes of the attention that choose the page."""
        bounds = (*self.window.start.axes, *self.window.stop.axes) if self.window else ()
        return tuple(axis for axis in (*axes_in(*self.indices), *bounds) if axis not in self.entry)


class Paged(NamedTuple):
    pool: Read
    paging: Paging
    windowed: Group  # the axis that a window replaced


def from_items(space: Space, bound: Any, default: sympy.Expr) -> Integer | None:
    """A slice's bound in terms of the tensors that `.item()` read."""
    if bound is None or (isinstance(bound, int) and bound >= TO_THE_END and default != 0):
        return Integer(default)
    rest, total = sympy.expand(space.number(bound)), Integer()
    for symbol in sorted(rest.free_symbols, key=str):
        if not space.facts.is_data_dependent(symbol):
            continue
        item, times = space.facts.items.get(symbol), rest.coeff(symbol)
        if item is None or not times.is_Integer or not symbol.is_integer:
            return None
        tensor = source_of(item)
        if value_of(tensor).dtype not in (torch.int32, torch.int64):
            return None
        term = lift(space, Read(tensor, (sympy.Integer(0),) * value_of(tensor).ndim))
        total = total.plus(Integer(tensors=((term, 1),)), int(times))
        rest = sympy.expand(rest - times * symbol)
    return None if space.facts.is_data_dependent(rest) else total.plus(Integer(rest))


def window_of(space: Space, read: Read) -> tuple[Window, int] | None:
    """The window and its dimension, if the read runs along all of a slice that data bounds."""
    if operation(read.node) is not aten.slice:
        return None
    given = arguments(read.node)
    if given["step"] != 1 or not any(is_read_from_data(space, given[b]) for b in ("start", "end")):
        return None
    dim = given["dim"] % len(read.index)
    index, size = read.index[dim], space.shape(source_of(read.node))[dim]
    if not isinstance(index, Axis) or not space.facts.is_data_dependent(index.extent):
        return None
    start = from_items(space, given["start"], sympy.Integer(0))
    stop = from_items(space, given["end"], size)
    return None if start is None or stop is None else (Window(start, stop, size), dim)


def unsliced(read: Read, dim: int, index: sympy.Expr) -> Read:
    return Read(source_of(read.node), (*read.index[:dim], index, *read.index[dim + 1 :]))


def paged(space: Space, read: Read, feature: Keep, key: Group) -> Paged | None:
    """The read of the pool under a gather or a window."""
    if read.node.target is aten.view.dtype:
        return _field_of_records(space, read, feature, key)
    if (found := window_of(space, read)) is not None:
        window, dim = found
        if read.index[dim] in feature or space.facts.is_data_dependent(window.size):
            return None
        page = space.axis(("page", 0), window.size)
        paging = Paging(axes_of(page), window=window)
        return Paged(unsliced(read, dim, page), paging, axes_of(read.index[dim]))
    gather = lookup(read)
    if gather is None:
        return None
    indices = tuple(Integer.of(lift(space, i, keep=feature)).term for i in gather.indices)
    if any(axis in feature for axis in axes_in(*indices)):
        return None
    source, before, after = gather.source, gather.before, gather.after
    if axes_of(*before) and len(indices) == 1:
        source, before, after = _without_expansion(space, gather)
    # Where each request picks from keys of its own, all requests' keys together are the pool.
    while axes_of(*before) and not any(a in feature or a in key for a in axes_of(before[-1])):
        before, indices = before[:-1], (Position(before[-1], torch.int64), *indices)
    dims = range(len(before), len(before) + len(indices))
    sizes = tuple(space.shape(source)[dim] for dim in dims)
    strides = [space.number(value_of(source).stride(dim)) for dim in dims]
    if any(strides[n - 1] != sizes[n] * strides[n] for n in range(1, len(sizes))):
        return None  # one page number cannot stand for these indices
    pages = tuple(space.axis(("page", n), size) for n, size in enumerate(sizes))
    pool = Read(source, (*before, *pages, *after))
    whole = Paged(pool, Paging(axes_of(*pages), indices, sizes, gather.wraps), ())
    return _with_window(space, whole) or whole


def _field_of_records(space: Space, read: Read, feature: Keep, key: Group) -> Paged | None:
    """`pool[table][..., a:b].view(dtype)` is a read of `pool.view(dtype)`, if that view exists."""
    source = source_of(read.node)
    ratio, rest = divmod(read.dtype.itemsize, value_of(source).itemsize)
    if rest or not read.index:
        return None
    byte = space.axis("byte of an element", ratio)
    columns = (*feature, *axes_of(byte))
    raw = Read(source, (*read.index[:-1], sympy.expand(read.index[-1] * ratio + byte)))
    if (found := paged(space, follow(space, raw, columns), columns, key)) is None:
        return None
    node, (*rows, last) = found.pool.node, found.pool.index
    *strides, step = map(space.number, value_of(node).stride())
    units = (last - byte, space.shape(node)[-1], space.number(value_of(node).storage_offset()))
    whole = [quotient(sympy.expand(number), sympy.Integer(ratio)) for number in (*units, *strides)]
    if None in whole or (step != 1 and ratio > 1) or isinstance(found.pool, Viewed):
        return None
    if set(axes_of(byte)) & set(axes_of(*rows, whole[0])):
        return None
    return found._replace(pool=Viewed(node, (*rows, sympy.expand(whole[0])), read.dtype))


def _without_expansion(space: Space, gather: Lookup) -> tuple[Node, Index, Index]:
    """The source and its other indices, without the copy for each token that `gather` needs."""
    size = space.shape(gather.source)[len(gather.before)]
    picked = space.axis("picked", size)
    read = Read(gather.source, (*gather.before, picked, *gather.after))
    read = follow(space, read, read.axes)
    if isinstance(picked, Axis) and picked in read.index:
        dim = read.index.index(picked)
        if space.shape(read.node)[dim] == size:
            return read.node, read.index[:dim], read.index[dim + 1 :]
    return gather.source, gather.before, gather.after


def _with_window(space: Space, found: Paged) -> Paged | None:
    """For `pool[table[start:stop]]`."""
    table, *others = found.paging.indices
    reads = [leaf for leaf in leaves(table) if axes_in(leaf)]
    if others or len(reads) != 1 or not isinstance(read := reads[0], Read):
        return None
    if (cut := window_of(space, read)) is None:
        return None
    window, dim = cut
    entry = space.axis("entry", window.size)
    whole = follow(space, unsliced(read, dim, entry))
    table = map_leaves(table, lambda leaf: whole if leaf == read else leaf)
    old = found.paging
    paging = Paging(old.page, (table,), old.sizes, old.wraps, window, axes_of(entry))
    return Paged(found.pool, paging, axes_of(read.index[dim]))
