"""Finds a top-k that only makes an attention's mask, so that the order of its picks cannot show."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import (
    Facts,
    arguments,
    as_expr,
    data_users,
    is_tensor,
    operation,
    reach,
    value_of,
)
from mla_fx.algebra.movement import follow, lookup, operand, pieces, source_of
from mla_fx.algebra.reads import Read, Space, axes_of, extent_of, position_in
from mla_fx.algebra.terms import axes_in, is_pointwise, lift
from mla_fx.formats import FLOAT_TYPES
from mla_fx.patterns.attention import sites as attention
from mla_fx.patterns.indexer.sites import inputs, is_elementwise

aten = torch.ops.aten

SCATTERS = (aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_put)
_LOOKUPS = (aten.index, aten.gather, aten.index_select, aten.embedding, aten.searchsorted)


@dataclass(frozen=True)
class TopK:
    copies: tuple[Node, ...]  # the site, and the nodes that equal it
    x: Node
    k: Any
    guards: tuple[sympy.Basic, ...]


class _OrderShows(Exception):
    pass


def find_sites(facts: Facts) -> list[Node]:
    return facts.graph.find_nodes(op="call_function", target=aten.topk.default)


def match(facts: Facts, site: Node) -> TopK | None:
    given, copies = arguments(site), facts.equals(site)
    x = value_of(given["self"])
    if not (given["largest"] and x.ndim and x.dtype in FLOAT_TYPES):
        return None
    if given["dim"] % x.ndim != x.ndim - 1:
        return None
    reached = set(reach(copies, data_users, _carries))
    scatters = {node for node in reached if not _carries(node)}
    if not scatters or any(operation(node) not in SCATTERS for node in scatters):
        return None
    if not any(_masks_an_attention(facts, scatter) for scatter in scatters):
        return None
    guards = []
    for scatter in sorted(scatters):
        space = Space(facts)
        order = _Order(space, facts.first_equal(site), reached - scatters)
        try:
            space.solve(functools.partial(order.check, scatter))
        except _OrderShows:
            return None
        guards += space.guards
    return TopK(tuple(copies), given["self"], given["k"], tuple(guards))


def _carries(node: Node) -> bool:
    return is_elementwise(node) or operation(node) in _LOOKUPS


def _masks_an_attention(facts: Facts, scatter: Node) -> bool:
    """Routers and samplers mask a softmax too, but not one of several heads' dot products."""

    def size(node: Node) -> sympy.Expr:
        return facts.hint(as_expr(value_of(node).numel()))

    for node in reach(
        [scatter], data_users, lambda n: is_elementwise(n) or operation(n) in SCATTERS
    ):
        if operation(node) in (*attention.FUSED_ATTENTION, torch.ops.mla_fx.attention):
            return True
        if operation(node) in attention.EXPONENTIALS and (size(node) > size(scatter)) == sympy.true:
            weighed = {*reach([node], data_users, attention.weighs)} & {
                *attention.find_sites(facts)
            }
            if weighed and any(map(attention.is_product, reach([node], inputs, is_elementwise))):
                return True
    return False


class _Order:
    """Proves that a scatter writes the same, in whatever order the picks come.

    It does if each write depends on one pick, and on that pick's slot in no other way.
    """

    def __init__(self, space: Space, top_k: Node, reached: set[Node]) -> None:
        self.space, self.top_k = space, top_k
        self.reached = set(map(space.facts.first_equal, reached))

    def check(self, scatter: Node) -> None:
        given = arguments(scatter)
        if self._has_picks(given["self"]):
            raise _OrderShows
        if operation(scatter) is aten.index_put:
            indices = [index for index in given["indices"] if index is not None]
            widest = max(indices, key=lambda index: value_of(index).ndim)
            shape = torch.broadcast_shapes(*(value_of(index).shape for index in indices))
            is_mask = any(value_of(index).dtype in (torch.bool, torch.uint8) for index in indices)
            if is_mask or value_of(given["values"]).ndim or self._has_picks(given["values"]):
                raise _OrderShows
            axes = (self.space.axis(dim, self.space.number(n)) for dim, n in enumerate(shape))
            whole = Read(widest, tuple(axes))
            return self._check_writes([operand(whole, index) for index in indices], ())
        index = self.space.whole(given["index"])
        source: Any = given.get("src")
        reads, rows = [index], list(index.index)
        del rows[given["dim"]]
        if is_tensor(source):
            # Sums of integers commute. Else the last of two writes to one place would win.
            is_sum = operation(scatter) is aten.scatter_add or given.get("reduce") in ("sum", "add")
            written = Read(source, index.index)
            if is_sum and not written.dtype.is_floating_point:
                reads.append(written)
            elif self._has_picks(source) or axes_in(lift(self.space, written)):
                raise _OrderShows
        return self._check_writes(reads, tuple(rows))

    def _has_picks(self, node: Node) -> bool:
        return self.space.facts.first_equal(node) in self.reached

    def _check_writes(self, reads: list[Read], rows: tuple[sympy.Expr, ...]) -> None:
        """`rows` are the coordinates of a write that its index does not give."""
        picks: set[tuple[sympy.Expr, ...]] = set()
        others, seen, pending = set(rows), set(), list(reads)
        while pending:
            if (read := follow(self.space, pending.pop())) in seen:
                continue
            seen.add(read)
            node = read.node
            if not self._has_picks(node):
                others.update(axes_in(lift(self.space, read)))
            elif operation(node) is operator.getitem and self._is_top_k(source_of(node)):
                picks.add(read.index)
            elif parts := pieces(self.space, node):
                for values in self._each_piece(read, parts):
                    within = Read(node, rows).at(values).index
                    self._check_writes([each.at(values) for each in reads], within)
                return
            else:
                pending += self._sources(read, others)
        for *row, slot in picks:
            slots = axes_of(slot)
            is_whole = slot == position_in(slots) and extent_of(slots) == self._k
            if len(picks) > 1 or not is_whole or {*slots} & {*axes_of(*others, *row)}:
                raise _OrderShows

    def _is_top_k(self, node: Node) -> bool:
        return self.space.facts.first_equal(node) is self.top_k

    @property
    def _k(self) -> sympy.Expr:
        return self.space.number(value_of(self.top_k)[1].shape[-1])

    def _each_piece(self, read: Read, parts: list[Any]) -> Iterator[dict[Any, sympy.Expr]]:
        """Confines the axis that runs along a concatenation to each of its pieces in turn."""
        along, size = read.index[parts[0].dim], self.space.shape(read.node)[parts[0].dim]
        is_whole = axes_of(along) == (along,) and along.extent == size
        if not is_whole or len([i for i in read.index if along in i.free_symbols]) > 1:
            raise _OrderShows
        for number, piece in enumerate(parts):
            fits = self.space.holds(piece.start >= 0) and self.space.holds(piece.stop <= size)
            if not fits or piece.stop - piece.start == size:
                raise _OrderShows
            if piece.stop != piece.start:
                inside = self.space.axis((read.node, "piece", number), piece.stop - piece.start)
                yield {along: piece.start + inside}

    def _sources(self, read: Read, others: set[sympy.Expr]) -> list[Read]:
        """What an element is made from. The positions at which a table is read go to `others`."""
        node = read.node
        if is_pointwise(node):
            return [operand(read, source) for source in node.all_input_nodes if is_tensor(source)]
        if operation(node) is aten.searchsorted:
            table, sought = node.args[:2]
            if any(self._has_picks(n) for n in node.all_input_nodes if n is not sought):
                raise _OrderShows
            if is_tensor(sought) and table is not sought:
                others.update(read.index[: value_of(source_of(node)).ndim - 1])
                return [Read(sought, read.index)]  # type: ignore[arg-type]
        elif (found := lookup(read)) and not self._has_picks(found.source):
            others.update(found.before, found.after)
            return list(found.indices)
        raise _OrderShows
