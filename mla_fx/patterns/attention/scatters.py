"""Is this tensor made by marking picks in each of its rows, and which picks?"""

import operator
from typing import Any, NamedTuple

import sympy
import torch

from mla_fx.algebra.facts import arguments, is_tensor, operation
from mla_fx.algebra.integers import WIDE, Integer, as_sum, position
from mla_fx.algebra.movement import operand, source_of
from mla_fx.algebra.products import before_reduction, reduced_dim
from mla_fx.algebra.reads import Group, Read, Space, axes_of, extent_of
from mla_fx.algebra.terms import (
    Apply,
    Constant,
    Position,
    Term,
    apply,
    axes_in,
    cast,
    constant_of,
    lift,
    rounded,
)
from mla_fx.formats import FLOAT_TYPES

aten, prims = torch.ops.aten, torch.ops.prims

_NEVER_WRAP = (torch.bool, torch.int32, torch.int64, *FLOAT_TYPES)  # as counts of picks


class Scatter(NamedTuple):
    """A tensor that holds `picked` at the places `keys` of each row, and else `unpicked`."""

    keys: Term
    nth: Group
    picked: Any
    unpicked: Any
    counts: bool = False  # it holds more where a key is picked again


def read_scatter(space: Space, read: Read, key: sympy.Expr) -> Scatter | None:
    kind, keys = operation(read.node), set(axes_of(key))
    dims = [dim for dim, index in enumerate(read.index) if keys & set(axes_of(index))]
    if len(dims) != 1 or axes_of(first := sympy.expand(read.index[dims[0]] - key)):
        return None
    if kind in (aten.any, aten.sum):
        return _compared(space, read, key) if read.dtype in _NEVER_WRAP else None
    if kind not in (aten.scatter, aten.scatter_add, aten.index_put):
        return None
    (dim,), given, sizes = dims, arguments(read.node), space.shape(read.node)
    if given.get("reduce") or given.get("accumulate"):
        return None
    if kind is aten.index_put:
        index = _picks_of_each_row(space, given["indices"], dim)
    else:
        index = given["index"] if given["dim"] % len(sizes) == dim else None
    if index is None:
        return None
    counts = space.shape(index)
    if (*counts[:dim], sizes[dim], *counts[dim + 1 :]) != sizes or len(counts) != len(sizes):
        return None
    nth = space.axis(("pick", read.node), counts[dim])
    at_pick = (*read.index[:dim], nth, *read.index[dim + 1 :])
    places = _places(
        space, Read(index, at_pick), first, sizes[dim] if kind is aten.index_put else None
    )
    written: Any = given.get("src", given.get("value", given.get("values")))
    if is_tensor(written):
        is_by_pick = kind is not aten.index_put and space.shape(written)
        written = lift(space, Read(written, at_pick) if is_by_pick else space.whole(written))
    picked = constant_of(written)
    unpicked, adds = (
        constant_of(lift(space, Read(given["self"], read.index))),
        kind is aten.scatter_add,
    )
    if picked is None and kind is not aten.index_put and unpicked == 0:
        # Each pick writes whether it is valid. Of two that differ, a scatter may keep either.
        is_valid = _uncast(written)
        if getattr(is_valid, "dtype", None) == torch.bool and (
            adds or are_distinct(space, places, axes_of(nth), key)
        ):
            padding = Constant(-1, places.dtype)
            places, picked = apply(aten.where.self, places.dtype, is_valid, places, padding), 1
    if picked is None or unpicked is None:
        return None
    picked = rounded(picked, read.dtype)
    if adds and not (unpicked == 0 and picked == 1 and read.dtype in _NEVER_WRAP):
        return None
    return Scatter(places, axes_of(nth), picked, unpicked, adds and read.dtype != torch.bool)


def _places(space: Space, index: Read, first: sympy.Expr, wraps_at: sympy.Expr | None) -> Term:
    """The picks as numbers of keys, where the first key has the place `first`."""
    places = lift(space, index)
    if wraps_at is not None:
        size = Position(wraps_at, torch.int64)
        wrapped = apply(aten.add.Tensor, torch.int64, places := cast(places, torch.int64), size)
        is_negative = apply(aten.lt.Scalar, torch.bool, places, 0)
        places = apply(aten.where.self, torch.int64, is_negative, wrapped, places)
    if first != 0:
        offset = Position(first, torch.int64)
        places = apply(aten.sub.Tensor, torch.int64, cast(places, torch.int64), offset)
    return Integer.of(places).term


def _uncast(term: Any) -> Any:
    """The boolean behind casts, which all keep 0 and 1, or else the term itself."""
    inner = term
    while isinstance(inner, Apply) and inner.operation is prims.convert_element_type:
        inner = inner.inputs[0]
    return inner if getattr(inner, "dtype", None) == torch.bool else term


def _picks_of_each_row(space: Space, indices: list[Any], dim: int) -> Any:
    """The picks of `mask[arange(rows)[:, None], picks]`."""
    if None in indices or dim != len(indices) - 1 or indices[dim].meta["val"].dtype not in WIDE:
        return None
    whole = space.whole(indices[dim])
    if any(len(space.shape(index)) > len(indices) for index in indices):
        return None
    rows = [position(space, operand(whole, index)) for index in indices[:dim]]
    return indices[dim] if tuple(rows) == whole.index[:-1] else None


def _compared(space: Space, read: Read, key: sympy.Expr) -> Scatter | None:
    """`picks[..., None] == arange(keys)`, which `one_hot` is too, reduced over the picks."""
    if (dim := reduced_dim(read.node)) is None:
        return None
    nth = space.axis(("pick", read.node), space.shape(source_of(read.node))[dim])
    test = _uncast(lift(space, before_reduction(read, read.node, nth)))
    if not isinstance(test, Apply) or test.operation is not aten.eq:
        return None
    for places, other in test.inputs, test.inputs[::-1]:
        is_key = as_sum(space, other) == Integer(key) and getattr(places, "dtype", None) in WIDE
        if is_key and not set(axes_in(places)) & set(axes_of(key)):
            picked, unpicked = (rounded(x, read.dtype) for x in (1, 0))
            return Scatter(places, axes_of(nth), picked, unpicked, read.dtype != torch.bool)
    return None


def are_distinct(space: Space, keys: Term, nth: Group, key: sympy.Expr) -> bool:
    """Whether no key is picked twice, as by a top-k. Padding may repeat."""

    def is_padding(term: Term) -> bool:
        if (number := as_sum(space, term)) is None or number.tensors or number.axes:
            return False
        beyond = number.position - extent_of(axes_of(key))
        return any(map(space.facts.is_nonnegative, (beyond, -1 - number.position)))

    if isinstance(keys, Apply):
        if keys.operation is prims.convert_element_type and keys.dtype in WIDE:
            return are_distinct(space, keys.inputs[0], nth, key)
        if keys.operation is not aten.where:
            return False
        kept = [branch for branch in keys.inputs[1:] if not is_padding(branch)]
        return len(kept) == 1 and are_distinct(space, kept[0], nth, key)
    if not isinstance(keys, Read) or operation(keys.node) is not operator.getitem:
        return not nth
    ranking = source_of(keys.node)
    if getattr(operation(ranking), "__name__", "") not in ("topk", "top_k", "sort"):
        return not nth
    along = keys.index[arguments(ranking).get("dim", -1)]
    others = axes_of(*(index for index in keys.index if index != along))
    return bool(keys.node.args[1] == 1) and set(nth) <= set(axes_of(along)) - set(others)
