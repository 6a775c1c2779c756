"""Where a tensor's elements come from."""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, as_expr, is_tensor, operation, value_of
from mla_fx.algebra.movement import RULES
from mla_fx.algebra.terms import is_pointwise

aten = torch.ops.aten

_NEARBY = 200  # nodes: further than any dequantization, and not down all of a model's layers
_PARTS = (operator.getitem, aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind)
GATHERS = (aten.index, aten._unsafe_index, aten.index_select, aten.embedding, aten.gather)
WRITES = (aten.index_put, aten.slice_scatter, aten.select_scatter, aten.scatter, aten.index_copy)


def nearest(starts: Iterable[Node], passes: Callable[[Node], bool]) -> list[Node]:
    """The starts and the nearest tensors before them, through the nodes that `passes`."""
    nodes = list(dict.fromkeys(starts))
    seen = set(nodes)
    for node in itertools.islice(nodes, _NEARBY):
        inputs = [n for n in node.all_input_nodes if n not in seen] if passes(node) else []
        seen.update(inputs)
        nodes += inputs
    return [node for node in nodes if is_tensor(node)]


class Origins(NamedTuple):
    """The tensors that others are made from element by element, back to the last products."""

    whole: set[Node]
    cut: set[Node]  # only a part of these is read
    makers: list[Node]  # where the way ends: products, inputs, and ops that we do not know

    @property
    def nodes(self) -> set[Node]:
        return self.whole | self.cut

    def overlaps(self, other: "Origins") -> bool:
        """Two different parts of one tensor, such as a fused QKV projection, do not."""
        return bool(self.whole & other.nodes or self.cut & other.whole)


def origins(facts: Facts, starts: Iterable[Node]) -> Origins:
    found = Origins(set(), set(), [])
    pending = [(node, False) for node in starts]
    for start, is_cut in itertools.islice(pending, _NEARBY):
        node = facts.first_equal(start)
        if node in found.whole or (is_cut and node in found.cut):
            continue
        if operation(node) not in (None, operator.getitem) and not _tensors(node):
            continue  # equal zeros are no shared cache
        (found.cut if is_cut else found.whole).add(node)
        if not (sources := _sources(node)) and node not in found.makers:
            found.makers.append(node)
        pending += [(source, is_cut or operation(node) in _PARTS) for source in sources]
    return found


def before(facts: Facts, found: Origins) -> Origins:
    """The origins of what the last products read."""
    return origins(facts, (source for maker in found.makers for source in _tensors(maker)))


def _tensors(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if is_tensor(source)]


def _sources(node: Node) -> list[Node]:
    """Not the scales, masks and tables, which unrelated tensors share too."""
    kind, inputs = operation(node), _tensors(node)
    if kind is operator.getitem:
        return node.all_input_nodes[:1]
    if kind in GATHERS:
        return inputs[:1] if value_of(inputs[0]).ndim > 1 else inputs[1:]
    if kind in WRITES:
        return [source for source in inputs if value_of(source).dtype == value_of(node).dtype]
    if kind in RULES or kind in _PARTS or kind is torch.ops.prims.rev:
        return inputs
    if is_pointwise(node):
        data = [source for source in inputs if value_of(source).dtype != torch.bool]
        return [source for source in data if shape(source) == shape(node)] or data
    return []


def shape(node: Node) -> list[sympy.Expr]:
    """In sympy, so that comparing adds no guard."""
    return [as_expr(size) for size in value_of(node).shape]
