"""Hands each iteration of a merged loop its part of the one op's results."""

import torch
from torch.fx import Node

from mla_fx.algebra.facts import value_of
from mla_fx.algebra.reads import Read, axes_of
from mla_fx.patterns.attention.collection import Collection
from mla_fx.patterns.attention.loops import Loop
from mla_fx.rewrites.attention.emit import in_place_of
from mla_fx.rewrites.builder import Builder

aten = torch.ops.aten


def distribute(
    b: Builder, loop: Loop, results: list[Read], qo_indptr: Node | None
) -> dict[Node, Node]:
    """`results` holds the output and each log-sum-exp, over the first iteration's axes."""
    replacements = {}
    for n, (result, collection) in enumerate(zip(results, loop.collections, strict=True)):
        # First, so that this one keeps the op's own memory.
        if collection and (whole := _collected(b, loop, result, collection, qo_indptr)):
            replacements[collection.node] = whole
        for i, match in enumerate(loop.iterations):
            original = match.outputs[n]
            if qo_indptr is None:
                part = result.at({loop.request: i})
            else:
                part = _rows_of(b, result, qo_indptr, i, original)
            replacements[original.node] = in_place_of(b, part, original)
    return replacements


def _rows_of(b: Builder, result: Read, qo_indptr: Node, i: int, own: Read) -> Read:
    """A gather, where a slice would have a new unknown size instead of the iteration's own."""
    (token,) = (axis for axis in own.axes if b.facts.is_data_dependent(axis.extent))
    rows = b.call(aten.add.Tensor, b.arange(token.extent), b.call(aten.select.int, qo_indptr, 0, i))
    return Read(b.call(aten._unsafe_index.Tensor, result.node, [rows]), (token, *result.index[1:]))


def _collected(
    b: Builder, loop: Loop, result: Read, collection: Collection, qo_indptr: Node | None
) -> Node | None:
    node, dim = collection.node, collection.dim
    layout = [axes_of(index) for index in collection.part]
    result = result.at(dict(collection.axes))
    if qo_indptr is None:
        layout[dim] = (loop.request, *layout[dim])
        return b.like(b.arrange(result, layout, expand=True), node)
    if not any(b.facts.is_data_dependent(axis.extent) for axis in layout[dim]):
        return None
    layout[dim] = loop.merged.tokens
    whole = b.cast(b.arrange(result, layout, expand=True), value_of(node).dtype)
    first, last = (b.call(aten.select.int, qo_indptr, 0, end) for end in (0, -1))
    if collection.rest is not None:
        token = b.position(loop.merged.tokens[0], layout)
        owned = b.call(aten.ge.Tensor, token, first), b.call(aten.lt.Tensor, token, last)
        return b.like(
            b.where(b.call(aten.logical_and.default, *owned), whole, collection.rest), node
        )
    if any(user.op != "output" for user in node.users):
        return None  # later nodes count on the sum of the iterations' sizes
    # The number of rows is data, so the host must read it; once, not four times a request.
    count = b.read_size(b.call(aten.sub.Tensor, last, first))
    rows = b.call(aten.add.Tensor, b.arange(count), first)
    return b.own(b.call(aten._unsafe_index.Tensor, whole, [None] * dim + [rows]))
