"""What is known of expert numbers. Those from `topk` are in range, so guards on them do nothing."""

import operator
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import arguments, is_tensor, operation, value_of
from mla_fx.algebra.movement import RESHAPES, follow, operand, source_of
from mla_fx.algebra.reads import ZERO, Read, Space
from mla_fx.algebra.selections import selection
from mla_fx.ops.experts_call import INDEX_TYPES

aten, prims = torch.ops.aten, torch.ops.prims

_SAME_VALUES = (
    *RESHAPES,
    *(aten.permute, aten.expand, aten.clone, aten.alias, aten.slice, aten.select),
    *(aten.index, aten.index_select, aten.gather),
)
_WITH_POSITIONS = (aten.topk, aten.sort, aten.max, aten.min)  # these yield (values, positions)
_COMPARE = {aten.ge: sympy.Ge, aten.gt: sympy.Gt, aten.le: sympy.Le, aten.lt: sympy.Lt}


class Range(NamedTuple):
    low: sympy.Expr = -sympy.oo
    high: sympy.Expr = sympy.oo

    def is_within(self, space: Space, low: Any, high: Any) -> bool:
        return space.holds(self.low >= low) and space.holds(self.high <= high)


def range_of(space: Space, node: Node) -> Range:
    kind = operation(node)
    if value_of(node).dtype not in INDEX_TYPES:
        return Range()
    if kind in _SAME_VALUES and value_of(source_of(node)).dtype == value_of(node).dtype:
        return range_of(space, source_of(node))
    if kind is prims.convert_element_type:
        before, limits = range_of(space, source_of(node)), torch.iinfo(value_of(node).dtype)
        return before if before.is_within(space, limits.min, limits.max) else Range()
    if (bound := _clamp_bound(space, node)) is not None:
        pick = sympy.Max if kind is aten.clamp_min else sympy.Min
        return Range(*(pick(end, bound) for end in range_of(space, source_of(node))))
    if kind is operator.getitem and operation(chooser := source_of(node)) in _WITH_POSITIONS:
        if node.args[1] == 0:
            return range_of(space, source_of(chooser))
    elif kind in (aten.argmax, aten.argmin):
        chooser = node
    else:
        return Range()
    sizes, dim = space.shape(source_of(chooser)), arguments(chooser)["dim"]
    return Range(ZERO, sizes[dim] - 1) if sizes and dim is not None else Range()


def _clamp_bound(space: Space, node: Node) -> sympy.Expr | None:
    if operation(node) not in (aten.clamp_min, aten.clamp_max) or is_tensor(node.args[1]):
        return None
    return space.number(node.args[1])


def unchanged(space: Space, read: Read) -> Read:
    """The same numbers, before the casts and clamps that leave them as they are."""
    while (read := follow(space, read)).dtype in INDEX_TYPES:
        node, kind = read.node, operation(read.node)
        if kind is prims.convert_element_type:
            widens = (value_of(source_of(node)).dtype, read.dtype) == (torch.int32, torch.int64)
            is_idle = widens or range_of(space, node) != Range()
        elif (bound := _clamp_bound(space, node)) is not None:
            ends = (bound, sympy.oo) if kind is aten.clamp_min else (-sympy.oo, bound)
            is_idle = range_of(space, source_of(node)).is_within(space, *ends)
        else:
            is_idle = False
        if not is_idle or value_of(source_of(node)).dtype not in INDEX_TYPES:
            break
        read = operand(read, source_of(node))
    return read


def always_selected(space: Space, read: Read) -> Read | None:
    """The one side of a `where` that is ever taken, as in `y.masked_fill(ids >= count, 0)`."""
    if (found := selection(read)) is None:
        return None
    test = follow(space, found.choice).node
    if (compare := _COMPARE.get(operation(test))) is None or is_tensor(test.args[1]):
        return None
    if not is_tensor(test.args[0]) or value_of(source_of(test)).dtype not in INDEX_TYPES:
        return None
    claims = [compare(end, space.number(test.args[1])) for end in range_of(space, source_of(test))]
    for kept, wanted in (found.chosen, claims), (found.other, map(sympy.Not, claims)):
        if kept.dtype == read.dtype and all(map(space.holds, wanted)):
            return kept
    return None
