"""The stack of all the experts' weights, which the op must be able to read where it lies."""

import itertools
from typing import NamedTuple

import sympy
import torch

from mla_fx.algebra.facts import operation, value_of
from mla_fx.algebra.reads import Axis, Group, Read, Refusal, Space, position_in
from mla_fx.patterns.experts.picks import Picks
from mla_fx.patterns.linear import before_widening, depth_of
from mla_fx.patterns.mxfp4 import Dequantized, dequantization
from mla_fx.report import source_line


class Stack(NamedTuple):
    weight: Dequantized | Read
    among: Group  # the experts
    columns: Group
    depth: Group

    def check(self, space: Space, free_axes: set[Axis]) -> None:
        """`free_axes` are those of the product along which neither x nor the routing varies."""
        if not {*self.columns} <= free_axes:
            raise Refusal(
                "the weight varies with the row in another way than by one expert number; stack "
                "the experts along one dimension, and index all their tensors by the same numbers"
            )
        for part, along_k in _parts(self.weight, self.depth):
            if not all(_is_strided(space, part, g) for g in (self.among, self.columns, along_k)):
                raise Refusal("the experts cannot be viewed as one [experts, N, K]; store them so")


def stack_behind(
    picks: Picks, read: Read, summed: Group, dtype: torch.dtype, is_packed: bool, is_grouped: bool
) -> Stack | None:
    """None unless a packed or 16-bit matrix is picked.

    `summed` may run over a token's picks as well as along K.
    """
    weight: Dequantized | Read
    if is_packed:
        weight, depth = _packed(picks, read, summed)
    elif source := read if is_grouped else picks.through(read):
        weight = before_widening(picks.space, source)
        depth = depth_of(weight, _along_k(picks, summed))
    else:
        return None
    parts = _parts(weight, depth)
    own = (axis for part, along_k in parts for axis in part.axes if axis not in along_k)
    columns = tuple(dict.fromkeys(axis for axis in own if axis not in picks.among))
    if picks.count is None or not columns or not depth:
        return None
    if isinstance(weight, Read):
        if weight.dtype == dtype == torch.float32:
            return None
        _check_plain(weight, dtype, is_grouped)
    return Stack(weight, picks.among, columns, depth)


def _parts(weight: Dequantized | Read, depth: Group) -> list[tuple[Read, Group]]:
    """The stored tensors, each with its axes along K."""
    if isinstance(weight, Read):
        return [(weight, depth)]
    return [(weight.codes, weight.code_axes), (weight.scales, weight.scale_axes)]


def _along_k(picks: Picks, summed: Group) -> Group:
    return tuple(axis for axis in summed if not (picks.experts and axis in picks.experts.axes))


def _packed(picks: Picks, read: Read, summed: Group) -> tuple[Dequantized, Group]:
    """Which axes run over picks shows only once the lookup has been met."""
    depth = depth_of(read, summed)
    try:
        return dequantization(picks.space, read, position_in(depth), picks), depth
    except Refusal:
        if (along_k := _along_k(picks, summed)) in (summed, ()):
            raise
    return _packed(picks, read, along_k)


def _check_plain(weight: Read, dtype: torch.dtype, is_grouped: bool) -> None:
    node = weight.node
    if weight.dtype != dtype:
        raise Refusal(
            f"the experts are {weight.dtype}, and the rows {dtype}; use bf16 or fp16 for both"
        )
    # Inductor computes only the picked part of such a tensor, and we would need all of it.
    is_computed = getattr(node.target, "namespace", None) in ("aten", "prims")
    if is_computed and not is_grouped:
        raise Refusal(
            f"the experts come from {operation(node).__name__} ({source_line(node)}) at each call; "
            "store them stacked, in the type of the rows"
        )


def _is_strided(space: Space, read: Read, group: Group) -> bool:
    """Whether a group of axes can be viewed as one dimension."""
    strides = map(space.number, value_of(read.node).stride())
    address = sympy.expand(sum(i * n for i, n in zip(read.index, strides, strict=True)))
    gaps = (
        address.coeff(outer) - address.coeff(inner) * inner.extent
        for outer, inner in itertools.pairwise(group)
    )
    return all(space.holds(sympy.Eq(sympy.expand(gap), 0)) for gap in gaps)
