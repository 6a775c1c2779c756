"""Where an indexer may be: a sum or a product, after a relu, after a product."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, data_users, is_tensor, operation, reach, value_of
from mla_fx.algebra.movement import RULES
from mla_fx.algebra.products import MATMULS
from mla_fx.algebra.terms import is_pointwise

aten = torch.ops.aten

RECTIFIERS = (aten.relu, aten.clamp_min, aten.clamp, aten.maximum)
SUMS = (aten.sum, aten.mean)


class Path(NamedTuple):
    """The scores of each head, from the product that makes them to the site that sums them."""

    product: Node
    nodes: frozenset[Node]


def inputs(node: Node) -> Iterable[Node]:
    return node.all_input_nodes


def is_elementwise(node: Node) -> bool:
    return operation(node) in RULES or is_pointwise(node)


def find_sites(facts: Facts) -> dict[Node, Path]:
    return facts.remembered(_find_sites)


def _find_sites(facts: Facts) -> dict[Node, Path]:
    sites = {}
    for node in facts.graph.nodes:
        if operation(node) not in RECTIFIERS or not value_of(node).is_floating_point():
            continue
        products = [n for n in reach([node], inputs, _scales) if operation(n) in MATMULS]
        sums = [n for n in reach([node], data_users, _scales) if operation(n) in (*SUMS, *MATMULS)]
        if not products:
            continue
        after = {products[0], *reach(products[:1], data_users, _carries)}
        for site in sums:
            between = after.intersection(reach([site], inputs, after.__contains__))
            sites[site] = Path(products[0], frozenset(between))
    return sites


def _scales(node: Node) -> bool:
    return is_tensor(node) and (operation(node) in RULES or operation(node) in (aten.mul, aten.div))


def _carries(node: Node) -> bool:
    return _scales(node) or operation(node) in RECTIFIERS


def sole_users(site: Node) -> list[Node]:
    """The elementwise ops that follow the site one by one, while nothing else reads their input."""
    chain = [site]
    while len(after := data_users(chain[-1])) == 1 and is_elementwise(after[0]):
        chain += after
    return chain[1:]


def is_ranked(site: Node) -> bool:
    after = reach([site], data_users, is_elementwise)
    return any(operation(node) in (aten.topk, aten.sort) for node in after)
