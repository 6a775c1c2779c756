"""The calls of the op that one attention takes. A dense one takes one."""

import functools
import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mla_fx.algebra.facts import value_of
from mla_fx.ops.attention import attention
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.patterns.attention.match import Attention
from mla_fx.rewrites.attention.caches import cache_arguments
from mla_fx.rewrites.attention.masks import mask_arguments
from mla_fx.rewrites.attention.picks import (
    as_picks_from_the_pool,
    filled_arguments,
    is_gathered,
    pick_arguments,
)
from mla_fx.rewrites.builder import Builder
from mla_fx.torch_internals.data_sizes import unit_dims_to_restride

aten = torch.ops.aten


class Results(NamedTuple):
    call: AttentionCall  # of nodes; of several, the sparse one
    out: Node
    lse: Any  # the op's second output, if the call asks for it


def attend(b: Builder, match: Attention, shared: dict[str, Any]) -> Results:
    """`shared` has the op's arguments that describe neither the cache nor the mask."""
    if match.parts:
        shared_by_parts = shared | {"return_lse": True, "nan_if_empty": False}
        parts = (replace(match, **part._asdict(), parts=()) for part in match.parts)
        merged = functools.reduce(
            functools.partial(_merged, b), (attend(b, part, shared_by_parts) for part in parts)
        )
        if not shared["nan_if_empty"]:
            return merged
        is_empty = b.call(aten.eq.Scalar, _base2(b, merged), -math.inf)
        return merged._replace(out=b.where(is_empty, math.nan, merged.out))
    shared, picks = shared | cache_arguments(b, match), match.mask.picks
    if is_gathered(match):
        return _call(b, as_picks_from_the_pool(b, match, shared))
    if picks is None:
        return _call(b, shared | mask_arguments(b, match))
    if picks.is_picked is None:
        return _call(b, shared | pick_arguments(b, match, picks))
    sparse_mask, dense_mask, is_filled = filled_arguments(b, match, picks)
    sparse, dense = _call(b, shared | sparse_mask), _call(b, shared | dense_mask)

    def chosen(if_filled: Node, otherwise: Node) -> Node:
        rows = b.reshape(is_filled, [*b.shape(is_filled), 1, 1][: value_of(otherwise).ndim])
        return b.where(rows, if_filled, otherwise)

    return Results(
        sparse.call, chosen(dense.out, sparse.out), sparse.lse and chosen(dense.lse, sparse.lse)
    )


def _call(b: Builder, arguments: dict[str, Any]) -> Results:
    call = AttentionCall(**arguments)
    results = b.call(attention, *(_restrided(b, x) if isinstance(x, Node) else x for x in call))
    lse = b.call(operator.getitem, results, 1) if call.return_lse or call.return_max_logit else None
    return Results(call, b.call(operator.getitem, results, 0), lse)


def _restrided(b: Builder, node: Node) -> Node:
    """A view in which dimensions of size 1 have stride 1, where Inductor needs that."""
    if not isinstance(tensor := value_of(node), torch.Tensor):
        return node
    for dim in unit_dims_to_restride(tensor):
        last = tensor.ndim - 1
        node = b.call(aten.unsqueeze.default, b.call(aten.squeeze.dim, node, dim), last)
        node = b.call(aten.permute.default, node, [*range(dim), last, *range(dim, last)])
    return node


def _base2(b: Builder, results: Results) -> Node:
    """The LSE, [tokens, heads, 1]."""
    if results.call.return_max_logit:
        return b.narrow(results.lse, 2, 0, 1)
    return b.call(aten.unsqueeze.default, results.lse, 2)


def _merged(b: Builder, first: Results, second: Results) -> Results:
    """The softmax over the keys of both."""
    out = b.inline(_weighed, first.out, _base2(b, first), second.out, _base2(b, second))
    lse = b.inline(torch.logaddexp2, _base2(b, first), _base2(b, second))
    if not second.call.return_max_logit:
        return Results(second.call, out, b.call(aten.select.int, lse, 2, 0))
    largest = b.narrow(b.call(aten.maximum.default, first.lse, second.lse), 2, 1, 1)
    return Results(second.call, out, b.call(aten.cat.default, [lse, largest], 2))


def _weighed(
    a: torch.Tensor, a_lse: torch.Tensor, b: torch.Tensor, b_lse: torch.Tensor
) -> torch.Tensor:
    lead = torch.where(torch.maximum(a_lse, b_lse) == -math.inf, 0.0, a_lse - b_lse) * math.log(2)
    return (a * lead.sigmoid() + b * (-lead).sigmoid()).to(a.dtype)
