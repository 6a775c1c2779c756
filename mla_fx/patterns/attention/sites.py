"""Where an attention may be: the product after a softmax, or a fused SDPA op."""

import operator
from collections.abc import Iterable

import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, is_tensor, operation, reach, value_of
from mla_fx.algebra.movement import RULES
from mla_fx.algebra.products import MATMULS, reduced_dim
from mla_fx.algebra.selections import SELECTIONS

aten = torch.ops.aten

FUSED_ATTENTION = (
    aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_fused_attention_overrideable,
)
EXPONENTIALS = (aten.exp, aten.exp2)
LOGARITHMS = (aten.log, aten.log2)
_WEIGHING = (aten.mul, aten.div, *SELECTIONS, aten.split, aten.split_with_sizes)
_SHIFTING = (aten.add, aten.sub, aten.mul, aten.div, aten.neg)


def find_sites(facts: Facts) -> list[Node]:
    return facts.remembered(_find_sites)


def _find_sites(facts: Facts) -> list[Node]:
    """In graph order. A softmax of scores that leaves the graph counts too, to be reported."""
    nodes, sites = list(facts.graph.nodes), set()
    for node in nodes:
        if operation(node) in FUSED_ATTENTION:
            sites.add(node)
        elif operation(node) in EXPONENTIALS and _is_softmax(facts.equals(node)):
            after = list(reach([node], _users, weighs))
            products = [other for other in after if is_product(other)]
            sites.update(products)
            if not products and any(other.op == "output" for other in after):
                before = reach([node], _inputs, _shifts_or_guards)
                sites.update([node] if any(operation(n) is aten.bmm for n in before) else [])
    return [node for node in nodes if node in sites]


def _users(node: Node) -> Iterable[Node]:
    return node.users


def _inputs(node: Node) -> Iterable[Node]:
    return node.all_input_nodes


def _moves(node: Node) -> bool:
    return operation(node) in RULES and operation(node) is not operator.getitem


def weighs(node: Node) -> bool:
    return operation(node) in RULES or operation(node) in _WEIGHING


def _shifts(node: Node) -> bool:
    return _moves(node) or operation(node) in _SHIFTING


def _shifts_or_guards(node: Node) -> bool:
    return _shifts(node) or operation(node) in (*SELECTIONS, aten.maximum, aten.clamp_min)


def _is_softmax(copies: list[Node]) -> bool:
    """Tells it from other exponentials, such as the one in SiLU, or of a weight's scale bytes."""
    sources = [n for n in reach(copies, _inputs, _shifts) if is_tensor(n) and not _shifts(n)]
    if not any(value_of(source).is_floating_point() for source in sources):
        return False
    sums = [node for node in reach(copies, _users, _keeps_terms) if operation(node) is aten.sum]
    if sums:
        return any(reduced_dim(node) is not None for node in sums)
    shifts = reach(copies, _inputs, _shifts_or_guards)
    return any(operation(node) in LOGARITHMS for node in shifts)


def _keeps_terms(node: Node) -> bool:
    """Whether a sum after this node may still be a softmax's denominator."""
    return _moves(node) or operation(node) in (aten.mul, aten.abs, aten.pow, *SELECTIONS)


def is_product(node: Node) -> bool:
    if operation(node) is aten.sum:
        return any(operation(other) is aten.mul for other in reach([node], _inputs, _moves))
    return operation(node) in MATMULS
