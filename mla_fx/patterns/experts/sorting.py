"""Rows that a graph sorts by expert for `grouped_mm`, and puts back afterwards.

The op sorts for itself, so it takes the rows as they were. A sorted row `i` is the row `order[i]`;
`unsorted` reads a tensor at the latter, with the same axes.
"""

import operator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, arguments, is_tensor, operation, value_of
from mla_fx.algebra.integers import position
from mla_fx.algebra.movement import follow, lookup, operand, source_of
from mla_fx.algebra.reads import Group, Read, Space, affine, axes_of, quotient
from mla_fx.ops.experts_call import INDEX_TYPES
from mla_fx.patterns.experts.numbers import always_selected, range_of, unchanged

aten, prims = torch.ops.aten, torch.ops.prims

_COUNT_TYPES = (*INDEX_TYPES, torch.float32, torch.float64)
_MOST_BINS = 1 << 11  # with more, rounding may put a number into its neighbour's bin
_MOST_ROWS = 1 << 24  # that float32 counts exactly


@dataclass(frozen=True)
class Sorting:
    space: Space
    sort: Node

    @property
    def experts(self) -> Node:
        """The number for each row, before sorting."""
        return source_of(self.sort)

    @property
    def rows(self) -> sympy.Expr:
        return self.space.shape(self.experts)[0]

    def _is_result(self, read: Read, which: int) -> bool:
        if operation(read.node) is not operator.getitem or read.node.args[1] != which:
            return False
        return self.space.facts.first_equal(source_of(read.node)) is self.sort

    def _is_order(self, node: Node | None) -> bool:
        if node is None or self.space.shape(node) != (self.rows,):
            return False
        whole = self.space.whole(node)
        read = unchanged(self.space, whole)
        return self._is_result(read, 1) and read.index == whole.index

    def unsorted(self, read: Read, row: sympy.Expr, keep: Group = ()) -> Read | None:
        """What a read along the sorted `row` yields, as a read along the rows before sorting."""
        read = follow(self.space, read, keep)
        if read.dtype in INDEX_TYPES:
            read = unchanged(self.space, read)
        if (kept := always_selected(self.space, read)) is not None:
            return self.unsorted(kept, row, keep)
        if not {*read.axes} & row.free_symbols:
            return read
        if self._is_result(read, 0) and read.index == (row,):
            return Read(self.experts, (row,))
        if (found := lookup(read)) is None or len(found.indices) != 1:
            return None
        if {*axes_of(*found.before, *found.after)} & row.free_symbols:
            return None
        if (place := self._place(found.indices[0], row)) is None:
            return None
        source = Read(found.source, (*found.before, place, *found.after))
        return follow(self.space, source, keep) if self.space.in_bounds(source) else None

    def _place(self, read: Read, row: sympy.Expr) -> sympy.Expr | None:
        """Where `order`, `order // top` or `tokens[order]` points."""
        space, read = self.space, unchanged(self.space, read)
        node = read.node
        if self._is_result(read, 1):
            return row if read.index == (row,) else None
        if operation(node) in (aten.div, aten.floor_divide) and read.dtype in INDEX_TYPES:
            if is_tensor(node.args[1]) or not space.holds((top := space.number(node.args[1])) >= 1):
                return None
            tokens = quotient(self.rows, top)
            if tokens is None or self._place(operand(read, source_of(node)), row) != row:
                return None
            digits = space.unflatten(row, (tokens, top))
            return digits and digits[0]
        before = self.unsorted(read, row) if lookup(read) else None
        if before is None or (place := position(space, before)) is None:
            return None
        steps, offset = affine(place)
        return place if offset.is_nonnegative and all(n.is_positive for _, n in steps) else None

    def restored(self, read: Read) -> tuple[Read, sympy.Expr] | None:
        """Through what undoes the sort: the read of the sorted tensor, and its row."""
        if (scattered := self._scattered(read.node)) is not None:
            return Read(scattered, read.index), read.index[0]
        if (found := lookup(read)) is None or len(found.indices) != 1:
            return None
        inverse = unchanged(self.space, found.indices[0])
        others = axes_of(*found.before, *found.after)
        if not self._inverts(inverse.node) or {*inverse.axes} & {*others}:
            return None
        return Read(found.source, (*found.before, *inverse.index, *found.after)), inverse.index[0]

    def _scattered(self, node: Node) -> Node | None:
        """`values`, if the node is `out` after `out[order] = values`."""
        args: Any = node.args
        if operation(node) is aten.index_put and len(args[1]) == 1:
            order, values = None if arguments(node)["accumulate"] else args[1][0], args[2]
        elif node.target in (aten.scatter.src, aten.index_copy.default) and args[1] == 0:
            order, values = args[2:]
        else:
            return None
        fills = self.space.shape(values) == self.space.shape(node)
        same_type = value_of(values).dtype == value_of(node).dtype
        return values if fills and same_type and self._is_order(order) else None

    def _inverts(self, node: Node) -> bool:
        if value_of(node).ndim != 1:
            return False
        if (values := self._scattered(node)) is not None:
            whole = self.space.whole(values)
            return position(self.space, whole) == whole.index[0]
        if operation(node) is not operator.getitem or node.args[1] != 1:
            return False
        return _ascends(source_of(node)) and self._is_order(source_of(source_of(node)))


def sorting_behind(space: Space, ends: Node) -> Sorting | None:
    """The sort of `ids`, if `ends` is `histc(ids).cumsum(0)` and each number is an expert's."""
    count = space.shape(ends)[0]
    if operation(ends := _before_casts(ends)) is not aten.cumsum:
        return None
    counts = _before_casts(source_of(ends))
    if operation(counts) is not aten.histc or value_of(ends).dtype not in _COUNT_TYPES:
        return None
    bins, low, high = (space.number(arguments(counts)[name]) for name in ("bins", "min", "max"))
    if not (bins == count and low == 0 and (high - count).is_number):
        return None
    if float(high - count) not in (-1, 0) or not space.holds(count <= _MOST_BINS):
        return None
    numbers = _before_casts(source_of(counts))
    if not range_of(space, numbers).is_within(space, 0, count - 1):
        return None
    is_first = operation(numbers) is operator.getitem and numbers.args[1] == 0
    if is_first and _ascends(source_of(numbers)):
        numbers = _before_casts(source_of(source_of(numbers)))
    sort = space.facts.remembered(_sorts).get(space.facts.first_equal(numbers))
    if sort is None or value_of(source_of(sort)).dtype not in INDEX_TYPES:
        return None
    found = Sorting(space, space.facts.first_equal(sort))
    return None if found.rows.is_number and found.rows > _MOST_ROWS else found


def _sorts(facts: Facts) -> dict[Node, Node]:
    """By what they sort."""
    sorts = filter(_ascends, facts.graph.nodes)
    return {facts.first_equal(_before_casts(source_of(sort))): sort for sort in sorts}


def _ascends(node: Node) -> bool:
    is_sort = operation(node) is aten.sort and value_of(source_of(node)).ndim == 1
    return is_sort and not arguments(node)["descending"]


def _before_casts(node: Node) -> Node:
    """Before the casts and views that keep all the numbers, which are small and whole."""
    while operation(node) in (prims.convert_element_type, aten.view, aten.reshape, aten.clone):
        if not {value_of(node).dtype, value_of(source_of(node)).dtype} <= set(_COUNT_TYPES):
            break
        if node.target is aten.view.dtype:
            break
        node = source_of(node)
    return node
