"""Finds where a loop gathers its results: a `cat`, a `stack`, or writes to slices of one tensor."""

from dataclasses import dataclass

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, arguments, operation, reach, value_of
from mla_fx.algebra.movement import RULES, follow_casts
from mla_fx.algebra.reads import ZERO, Axis, Read, Space
from mla_fx.patterns.attention.paging import Window, from_items

aten = torch.ops.aten

_COLLECTORS = (aten.cat, aten.slice_scatter)


@dataclass(frozen=True)
class Collection:
    """`node` holds the iterations' results one after the other along `dim`."""

    node: Node
    dim: int
    part: tuple[sympy.Expr, ...]  # an index over one iteration's part
    axes: tuple[tuple[Axis, sympy.Expr], ...]  # the first iteration's axes, in terms of `part`
    rest: Node | None  # what the writes leave in place
    guards: tuple[sympy.Basic, ...]


def find_collection(
    facts: Facts, outputs: list[Read], windows: list[Window | None]
) -> Collection | None:
    def passes(node: Node) -> bool:
        return operation(node) in RULES and operation(node) not in _COLLECTORS

    for node in reach([outputs[-1].node], lambda node: node.users, passes):
        if operation(node) in _COLLECTORS:
            space = Space(facts, prefix="part")
            if found := space.solve(lambda: _collection(space, node, outputs, windows)):  # noqa: B023
                return found
    return None


def _collection(
    space: Space, node: Node, outputs: list[Read], windows: list[Window | None]
) -> Collection | None:
    given, rest = arguments(node), None
    dim = given["dim"] % value_of(node).ndim
    if operation(node) is aten.cat:
        parts = list(given["tensors"])
    else:
        parts, rest = [], node
        for window in reversed(windows):
            if operation(rest) is not aten.slice_scatter or _written(space, rest, dim) != window:
                return None
            parts, rest = [arguments(rest)["src"], *parts], arguments(rest)["self"]
    if len(parts) != len(outputs):
        return None

    def size_of(part: Node, output: Read) -> sympy.Expr:
        """A written slice has a size symbol of its own, though its bounds are the queries'."""
        ragged = [a.extent for a in output.axes if space.facts.is_data_dependent(a.extent)]
        return ragged[0] if rest and len(ragged) == 1 else space.shape(part)[dim]

    index = list(space.whole(parts[0]).index)
    index[dim] = space.axis("along", size_of(parts[0], outputs[0]))
    found = []
    for part, output in zip(parts, outputs, strict=True):
        along = space.axis("along", size_of(part, output))
        source = follow_casts(space, Read(part, (*index[:dim], along, *index[dim + 1 :])))
        result = follow_casts(space, output, keep=output.axes)
        axes = space.unify(result.index, source.index) if source.node is result.node else None
        if axes is None:
            return None
        values = [index[dim] if axes[axis] == along else axes[axis] for axis in output.axes]
        found.append(tuple(values))
    if len(set(found)) != 1:
        return None
    places = tuple(zip(outputs[0].axes, found[0], strict=True))
    return Collection(node, dim, tuple(index), places, rest, tuple(space.guards))


def _written(space: Space, scatter: Node, dim: int) -> Window | bool:
    given, size = arguments(scatter), space.shape(scatter)[dim]
    start, stop = from_items(space, given["start"], ZERO), from_items(space, given["end"], size)
    if start is None or stop is None or given["step"] != 1 or given["dim"] != dim:
        return False
    return Window(start, stop, size)
