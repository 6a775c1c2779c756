"""Removes what the rewrites made unnecessary."""

import torch
from torch.fx import Node

from mla_fx import torch_internals
from mla_fx.algebra.facts import Facts, has_effect, operation, reach

aten = torch.ops.aten

_SIZE_CHECKS = (aten._assert_scalar, aten.sym_constrain_range, aten.sym_constrain_range_for_size)


class Cleanup:
    """Made before the rewrites, and run after them."""

    def __init__(self, facts: Facts) -> None:
        self._graph, self._items = facts.graph, set(facts.items.values())
        self._size = len(self._graph.nodes)
        self._needed_items = self._items & self._needed() if self._items else set()

    def run(self) -> None:
        if len(self._graph.nodes) == self._size:
            return
        torch_internals.sort_topologically(self._graph)
        if self._needed_items:
            self._drop_checks_of(self._needed_items - self._needed())
        self._graph.eliminate_dead_code(has_effect)
        self._graph.lint()

    def _needed(self) -> set[Node]:
        effects = [
            n for n in self._graph.nodes if operation(n) not in _SIZE_CHECKS and has_effect(n)
        ]
        return set(reach(effects, lambda node: node.all_input_nodes))

    def _drop_checks_of(self, items: set[Node]) -> None:
        """Dynamo checks each size that `.item()` gave. The checks alone would keep the reads."""
        for node in list(reach(items, lambda node: node.users)):
            if operation(node) in _SIZE_CHECKS:
                self._graph.erase_node(node)
