"""Has Inductor store once what several of our calls read, such as the mask of all layers.

By itself it writes a cheap pointwise tensor again for each call, and may hold all copies at once.
"""

import math

from torch.fx import Graph, Node

from mla_fx import torch_internals
from mla_fx.algebra.facts import Facts, is_tensor, value_of
from mla_fx.rewrites.builder import Builder, can_view, storage_of


def store_shared_arguments(graph: Graph, original: set[Node]) -> None:
    """Only what the rewrites computed, since nothing writes to that."""
    calls = [node for node in graph.nodes if _is_ours(node)]
    builder = Builder(Facts(graph, may_guard=False))
    for node in dict.fromkeys(node for call in calls for node in call.all_input_nodes):
        readers = sorted(filter(_is_ours, node.users))
        if len(readers) < 2 or not is_tensor(node) or _is_view_of(node, original):
            continue
        shape = builder.shape(node)
        if not can_view(value_of(node), [math.prod(shape)], builder.facts):
            continue
        builder.move_to(readers[0])
        flat = builder.reshape(node, [math.prod(shape)])
        stored = builder.reshape(builder.call(torch_internals.force_strides(), flat, [1]), shape)
        for call in readers:
            call.replace_input_with(node, stored)


def _is_view_of(node: Node, others: set[Node]) -> bool:
    sources = (source for source in node.all_input_nodes if is_tensor(source))
    bases = (source for source in sources if storage_of(source) == storage_of(node))
    return node in others or any(_is_view_of(base, others) for base in bases)


def _is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "mla_fx"
