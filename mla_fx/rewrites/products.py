"""What the rewrites of linears and of routed products both put around their op."""

import torch
from torch.fx import Node

from mla_fx.algebra.reads import Group, Read, axes_of, extent_of, position_in
from mla_fx.patterns.experts.match import RoutedMatch
from mla_fx.patterns.linear import LinearMatch
from mla_fx.rewrites.builder import Builder

aten = torch.ops.aten


def read_of(node: Node, layout: list[Group]) -> Read:
    return Read(node, tuple(position_in(group) for group in layout))


def arrange(builder: Builder, read: Read, layout: list[Group]) -> Node:
    """Most operands already lie as they should, and need not be split into blocks and joined."""
    whole = builder.shape(read.node) == [extent_of(group) for group in layout]
    if whole and read == read_of(read.node, layout):
        return read.node
    return builder.arrange(read, layout, expand=True)


def scale_and_add(
    builder: Builder, out: Node, match: LinearMatch | RoutedMatch, layout: list[Group]
) -> Node:
    if match.factor.constant != 1:
        out = builder.call(aten.mul.Tensor, out, match.factor.constant)
    for base, exponent in match.factor.powers:
        factor = base if isinstance(base, Node) else builder.evaluate(base, layout)
        out = builder.call(aten.mul.Tensor if exponent == 1 else aten.div.Tensor, out, factor)
    if match.addend is None:
        return out
    addend = builder.arrange(match.addend, layout)
    return builder.call(aten.add.Tensor, out, addend, alpha=match.beta)


def as_result(builder: Builder, out: Read, result: Read) -> Node:
    new = arrange(builder, out, [axes_of(index) for index in result.index])
    return builder.like(new, result.node)
