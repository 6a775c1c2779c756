"""Where a linear may be: a product with an operand that is unpacked, or picked from a stack."""

import heapq
from collections.abc import Collection
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import SYMBOLIC, Facts, is_tensor, operation, reach, value_of
from mla_fx.algebra.movement import RESHAPES, RULES, source_of
from mla_fx.algebra.products import MATMULS
from mla_fx.algebra.reads import Space
from mla_fx.algebra.terms import is_pointwise
from mla_fx.formats import CODE_TYPES

aten, prims = torch.ops.aten, torch.ops.prims

# The second is what `transformers` calls for the types that the first cannot be compiled for.
_GROUPED = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
_LOOKUPS = (aten.index, aten._unsafe_index, aten.embedding, aten.gather, aten.index_select)
# One of these must lie between the bytes and the product, or the bytes are not packed nibbles.
_SHIFTS = (aten.__rshift__, aten.bitwise_right_shift)
_UNPACKING = (
    *_SHIFTS,
    *(aten.__and__, aten.bitwise_and, aten.remainder, aten.fmod, aten.floor_divide, aten.floor),
    *_LOOKUPS,
)
_COMBINING = (*MATMULS, aten.mean, aten.amax, aten.var_mean, aten.convolution)
_ON_SCORES = (aten.add, aten.sub, aten.mul, aten.div, aten.where, aten.tanh)
_LONGEST_REGION = 64  # nodes


class Sites(NamedTuple):
    packed: list[Node]  # an operand is unpacked from integers
    plain: list[Node]  # the other routed ones
    routed: set[Node]  # of both


def find_sites(facts: Facts) -> Sites:
    return facts.remembered(_find_sites)


def _find_sites(facts: Facts) -> Sites:
    unpacked, picked = _unpacked(facts)
    products = [node for node in facts.graph.nodes if factors(node)]
    packed = dict.fromkeys(node for node in products if unpacked.intersection(factors(node)))
    routed = {
        node
        for node in products
        if is_grouped(node) or any(f in picked or _is_picked(f) for f in factors(node))
    }
    routed -= {node for site in routed for node in _attention_from(site)}
    return Sites([*packed], [n for n in products if n in routed and n not in packed], routed)


def is_grouped(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.name in _GROUPED


def factors(node: Node) -> list[Node]:
    kind = operation(node)
    if is_grouped(node):
        return list(node.args[:2])  # type: ignore[arg-type]
    if kind in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
        return list(node.args[-2:])  # type: ignore[arg-type]
    if kind is aten.sum and is_tensor(node) and value_of(node).is_floating_point():
        product = node.all_input_nodes[0]
        while operation(product) in (prims.convert_element_type, aten.permute, *RESHAPES):
            product = product.all_input_nodes[0]
        found = product.all_input_nodes if operation(product) is aten.mul else []
        return [factor for factor in found if is_tensor(factor)]
    return []


def combines(node: Node) -> bool:
    is_ours = getattr(node.target, "namespace", None) == "mla_fx"
    return is_ours or operation(node) in _COMBINING or is_grouped(node)


def _moves(node: Node) -> bool:
    return operation(node) in (*RULES, aten.split, aten.split_with_sizes)


def _is_from_a_stack(node: Node) -> bool:
    return operation(node) in _LOOKUPS and value_of(source_of(node)).ndim > 1


def _picks_matrices(node: Node) -> bool:
    has_one_index = operation(node) in _LOOKUPS and len(node.all_input_nodes) == 2
    return has_one_index and value_of(source_of(node)).ndim > 2


def _is_picked(node: Node) -> bool:
    while _moves(node) and isinstance(node.args[0], Node):
        node = node.args[0]
    return _is_from_a_stack(node)


def _unpacked(facts: Facts) -> tuple[set[Node], set[Node]]:
    """The unpacked values, and the bytes and values that are picked from a stack.

    One pass over the graph. They stop counting where they meet activations, but for a router's.
    """
    from_bytes: set[Node] = set()
    unpacked: set[Node] = set()
    picked: set[Node] = set()
    activations: set[Node] = set()
    for node in facts.graph.nodes:
        inputs, kind = node.all_input_nodes, operation(node)
        dtype = value_of(node).dtype if is_tensor(node) else None
        picks = _is_from_a_stack(node) and inputs[0] in from_bytes
        meets = combines(node) or (activations.intersection(inputs) and not picks)
        if dtype not in CODE_TYPES and meets:
            activations.add(node)
            continue
        if dtype not in CODE_TYPES and _picks_matrices(node) and not picks:
            continue  # even if the expert numbers are kept in bytes
        if dtype in CODE_TYPES or from_bytes.intersection(inputs):
            from_bytes.add(node)
        if picks or picked.intersection(inputs):
            picked.add(node)
        splits = kind in _SHIFTS or (kind in _UNPACKING and node in from_bytes)
        if splits or unpacked.intersection(inputs):
            unpacked.add(node)
    return unpacked, picked


def _attention_from(site: Node) -> list[Node]:
    """Both products of an attention whose scores the site makes. Pages of keys are no experts."""

    def keeps_scores(node: Node) -> bool:
        return _moves(node) or operation(node) in _ON_SCORES

    def keeps_weights(node: Node) -> bool:
        return _moves(node) or is_pointwise(node)

    if is_grouped(site):
        return []
    after = reach([site], lambda node: node.users, keeps_scores)
    maxima = [node for node in after if operation(node) in (aten.amax, aten.max)]
    return [site, *reach(maxima, lambda node: node.users, keeps_weights)] if maxima else []


def regions(site: Node, last: Collection[Any], through: Collection[Any] = ()) -> list[list[Node]]:
    """Runs of nodes from the site, of which the graph uses only the last; the shortest first.

    That one is a narrowing cast or an op in `last`. Others may also be views, or in `through`.
    """
    allowed = (*last, *through, prims.convert_element_type, aten.permute, *RESHAPES)
    region, found, pending = [site], [[site]], list[Node]()
    while len(region) < _LONGEST_REGION:
        for user in region[-1].users:
            if user not in pending and not isinstance(value_of(user), SYMBOLIC):
                heapq.heappush(pending, user)  # nodes compare by their place in the graph
        if not pending or operation(pending[0]) not in allowed:
            break
        region.append(node := heapq.heappop(pending))
        if not pending and (operation(node) in last or _narrows(node)):
            found.append(region[:])
    return found


def _narrows(node: Node) -> bool:
    is_cast = operation(node) is prims.convert_element_type
    return is_cast and value_of(node).itemsize < value_of(source_of(node)).itemsize


def sides(facts: Facts, site: Node) -> list[int]:
    """The likelier weight first: one made from packed integers or picked, and then the larger."""

    def promise(side: int) -> tuple[bool, sympy.Expr]:
        node = factors(site)[side]
        size = facts.hint(sympy.Mul(*Space(facts).shape(node)))
        return _comes_from_bytes(node), size if size.is_number else sympy.Integer(0)

    both = range(len(factors(site)))
    if is_grouped(site):
        return [max(both[::-1], key=lambda side: value_of(factors(site)[side]).ndim)]
    return sorted(both[::-1], key=promise, reverse=True)


def _comes_from_bytes(node: Node) -> bool:
    nodes = [node]
    for node in nodes:
        if operation(node) in _UNPACKING and operation(node) is not aten.embedding:
            return True
        if is_tensor(node) and value_of(node).dtype in CODE_TYPES:
            return True
        if operation(node) not in _COMBINING and len(nodes) < 100:
            nodes += [n for n in node.all_input_nodes if n not in nodes]
    return False
