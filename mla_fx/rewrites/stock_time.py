"""Roughly how long stock Inductor takes for the nodes that a rewrite removes or adds.

Products take the time. Inductor fuses all else into a kernel that writes a product's operand.
"""

import math
import operator
from collections import Counter
from collections.abc import Iterable

import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, arguments, as_expr, is_tensor, operation, value_of
from mla_fx.algebra.products import MATMULS
from mla_fx.lowering.estimate import Rates, Time
from mla_fx.patterns.attention.sites import FUSED_ATTENTION
from mla_fx.rewrites.rule import SizeChanges, size_at_this_call

aten = torch.ops.aten

_SDPA_ROWS = 64  # of a tile, all of one head


def freed_by(replaced: Iterable[Node]) -> set[Node]:
    """The nodes that nothing needs once `replaced` are gone, those among them."""
    waiting = list(replaced)
    freed, users_gone = set(waiting), Counter[Node]()
    while waiting:
        node = waiting.pop()
        for source in node.all_input_nodes:
            users_gone[source] += 1
            # A fused SDPA has results that nothing reads.
            unused = 0
            if operation(source) in FUSED_ATTENTION:
                unused = sum(not user.users for user in source.users)
            is_last = users_gone[source] + unused >= len(source.users)
            if is_last and source.op == "call_function" and source not in freed:
                freed.add(source)
                waiting.append(source)
    return freed


def time_of(facts: Facts, nodes: set[Node], machine: Rates, changes: SizeChanges) -> Time:
    def sizes(node: Node) -> list[int]:
        return [size_at_this_call(facts, size, changes) for size in value_of(node).shape]

    def size_in_bytes(node: Node) -> int:
        like = value_of(node)
        stored = (
            n for n, step in zip(sizes(node), like.stride(), strict=True) if as_expr(step) != 0
        )
        return math.prod(stored) * like.itemsize

    def origin(node: Node) -> Node:
        while node in nodes and (
            getattr(node.target, "is_view", False) or node.target is operator.getitem
        ):
            node = node.all_input_nodes[0]
        return node

    products = [n for n in nodes if operation(n) in (*MATMULS, *FUSED_ATTENTION)]
    work, written = 0.0, set()
    for node in products:
        is_sdpa = operation(node) in FUSED_ATTENTION
        has_addend = operation(node) in (aten.addmm, aten.baddbmm)
        operands = _tensors(node)[has_addend : has_addend + 2 + is_sdpa]
        moved = sum(map(size_in_bytes, operands if is_sdpa else (*operands, node)))
        first, last = sizes(operands[0]), sizes(operands[-1])
        flops = _sdpa_flops(node, first, last) if is_sdpa else 2 * math.prod(first) * last[-1]
        is_wide = value_of(operands[0]).itemsize > 2
        rate = machine.flops_float32 if is_wide else machine.flops_16_bit
        shorter, longer = sorted([flops / rate, moved / machine.bytes])
        work += longer + shorter / 2  # they overlap only in part
        written |= {origin(operand) for operand in operands}
    written = {node for node in written & nodes if node not in products and is_tensor(node)}
    work += sum(3 * size_in_bytes(node) for node in written) / machine.bytes
    return Time(work, machine.launch * (len(products) + len(written) + bool(products) / 2))


def _tensors(node: Node) -> list[Node]:
    return [arg for arg in node.args if isinstance(arg, Node) and is_tensor(arg)]


def _sdpa_flops(node: Node, query: list[int], value: list[int]) -> float:
    """The softmax counts as 160 more columns, and a mask as many again. Wide heads are slow."""
    *heads, tokens, width = query
    given = arguments(node)
    causal, masked = given["is_causal"], bool(given.get("attn_bias") or given.get("attn_mask"))
    if value_of(_tensors(node)[0]).is_cuda:
        tokens = -(-tokens // _SDPA_ROWS) * _SDPA_ROWS
    scores = math.prod(heads) * tokens * value[-2] / (1 + causal)
    return 2 * scores * (width + value[-1] + 160 * (1 + masked)) * (1 if width <= 256 else 4)
