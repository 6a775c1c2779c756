"""The values of small tensors that depend on no input of the graph."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mla_fx.algebra.facts import Facts, is_tensor, operation, value_of
from mla_fx.torch_internals.names import OpOverload, unset_fake_temporarily

aten, prims = torch.ops.aten, torch.ops.prims

LARGEST_TABLE = 256 * 256 * 2  # a pair of values for every code byte and scale byte
_MOST_NODES = 64


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Compute for real, on the CPU, in the middle of a compilation."""
    with unset_fake_temporarily(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        yield


def constant_value(facts: Facts, node: Node) -> Tensor | None:
    """The node's tensor on the CPU, if constants alone decide it."""
    needed = [node]
    for source in needed:
        if len(needed) > _MOST_NODES or not _can_fold(facts, source):
            return None
        needed += [n for n in source.all_input_nodes if n not in needed]

    values: dict[Node, Any] = {}

    def compute(node: Node) -> Any:
        if node in values:
            return values[node]
        if (tensor := facts.constant(node)) is not None:
            values[node] = tensor.cpu()
        elif operation(node) is prims.device_put:
            values[node] = compute(node.all_input_nodes[0])
        else:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), compute)
            on_the_cpu = {"device": torch.device("cpu")} if "device" in kwargs else {}
            values[node] = node.target(*args, **{**kwargs, **on_the_cpu})  # type: ignore[operator]
        return values[node]

    with real_tensors():
        return compute(node)


def _can_fold(facts: Facts, node: Node) -> bool:
    if (tensor := facts.constant(node)) is not None:
        return tensor.numel() <= LARGEST_TABLE
    if is_tensor(node):
        size = value_of(node).numel()
        if not isinstance(size, int) or size > LARGEST_TABLE:
            return False
    target = node.target
    if not isinstance(target, OpOverload):
        return target is operator.getitem
    return (
        target.namespace in ("aten", "prims")
        and not target._schema.is_mutable
        and torch.Tag.nondeterministic_seeded not in target.tags
    )


def as_literal(tensor: Tensor, index: tuple[int, ...]) -> Any:
    """Part of a tensor as hashable Python numbers."""

    def hashable(item: Any) -> Any:
        return tuple(map(hashable, item)) if isinstance(item, list) else item

    with real_tensors():
        part = tensor[index]
        return hashable((part.double() if part.is_floating_point() else part).tolist())


def from_literal(literal: Any) -> Tensor:
    first = literal
    while isinstance(first, tuple) and first:
        first = first[0]
    return torch.tensor(literal, dtype=torch.float64 if isinstance(first, float) else torch.int64)
