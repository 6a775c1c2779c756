"""The op's arguments for a top-k mask: the picks, and the rest of the mask at the picked keys."""

from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from mla_fx.algebra.reads import Read, extent_of
from mla_fx.algebra.terms import Position, axes_in
from mla_fx.patterns.attention.masks import Mask
from mla_fx.patterns.attention.match import Attention
from mla_fx.patterns.attention.padding import padded_picks
from mla_fx.patterns.attention.picks import Picks
from mla_fx.rewrites.attention.caches import from_the_end
from mla_fx.rewrites.attention.masks import (
    hiding_far_below,
    mask_arguments,
    not_empty,
    over_keys,
)
from mla_fx.rewrites.builder import Builder

aten = torch.ops.aten


def pick_arguments(b: Builder, match: Attention, picks: Picks) -> dict[str, Any]:
    """Where minus infinity hides the keys that are not picked."""
    mask = match.mask
    limits = replace(mask, bias=None, keep_scores=None, visible=None)
    found = mask_arguments(b, replace(match, mask=limits))
    if limits == mask and picks.are_distinct and isinstance(picks.keys, Read):
        rows = [(*match.batch, *match.tokens), picks.nth]
        return found | {"indices": b.evaluate(picks.keys, rows, expand=True)}
    indices = _each_once(b, match, picks)
    if mask.visible is not None and not set(axes_in(mask.visible)) & set(match.heads):
        visible = _at_picks(b, match, over_keys(b, match, mask.visible), indices)
        indices = b.where(visible, indices, -1)
    elif mask.bias is not None:
        bias = _at_picks(b, match, over_keys(b, match, mask.bias), indices)
        bias = b.where(b.call(aten.ge.Scalar, indices, 0), bias, -torch.inf)
        found["bias"] = _by_token(b, hiding_far_below(b, match, bias))
    if mask.keep_scores is not None:
        keep = over_keys(b, match, mask.keep_scores)
        found["keep_scores"] = _by_token(b, _at_picks(b, match, keep, indices))
    return found | {"indices": _as_the_op_takes_them(b, indices)}


def filled_arguments(
    b: Builder, match: Attention, picks: Picks
) -> tuple[dict[str, Any], dict[str, Any], Node]:
    """For a finite fill: the masks of a sparse and a dense call, and which tokens need the latter.

    Those are the few whose picks are all filled too. The dense call skips all others.
    """
    assert picks.is_picked is not None
    dense, indices = mask_arguments(b, match), _each_once(b, match, picks)
    bias = b.narrow(dense["bias"], 3, 0, extent_of(match.key))
    is_filled = b.inline(_sees_others, bias, over_keys(b, match, picks.is_picked))
    sizes = [extent_of(match.batch), extent_of(match.tokens)]
    is_filled = b.reshape(b.expand(is_filled, sizes), [sizes[0] * sizes[1]])
    sparse = {
        name: _by_token(b, _at_picks(b, match, dense[name], indices))
        for name in ("bias", "keep_scores")
        if dense[name] is not None
    }
    sparse["indices"] = _as_the_op_takes_them(b, indices)
    return sparse, dense | {"key_ends": b.where(is_filled, dense["key_ends"], 0)}, is_filled


def is_gathered(match: Attention) -> bool:
    """Whether each token gathers single keys, and a boolean mask hides some of them."""
    cache, mask = match.operands.values, match.mask
    if not cache.paging or cache.paging.window or cache.slot or cache.lengths or match.tokens:
        return False
    if mask.visible is None or set(axes_in(mask.visible)) & set(match.heads):
        return False
    return mask == Mask(bias=mask.bias, visible=mask.visible)


def as_picks_from_the_pool(b: Builder, match: Attention, paged: dict[str, Any]) -> dict[str, Any]:
    """Hidden keys become padding, which spares the bias and the kernels that make it."""
    paging, visible, layout = (
        match.operands.values.paging,
        match.mask.visible,
        [match.batch, match.key],
    )
    assert paging is not None and visible is not None
    slots, (*owners, index) = b.shape(paged["latent_cache"])[0], paging.indices
    # Either one pool serves all tokens, or each request picks from keys of its own.
    requests = paging.sizes[0] if owners else 1
    in_order = [Position(axis, torch.int64) for axis in match.batch[:1] if axis.extent == requests]
    if owners in ([], in_order) and (picks := padded_picks(index, visible)):
        indices = b.evaluate(picks, layout, expand=True)
    else:
        pages = b.reshape(paged["kv_indices"], [*map(extent_of, layout)])
        pages, requests = from_the_end(b, b.cast(pages, torch.int64), slots), 1
        inside = b.call(aten.ge.Scalar, pages, 0), b.call(aten.lt.Scalar, pages, slots)
        shown, beyond = (
            b.where(b.evaluate(visible, layout), pages, -1),
            b.full([1], slots, torch.int64),
        )
        indices = b.cast(
            b.where(b.call(aten.logical_and.default, *inside), shown, beyond), torch.int32
        )
    pools = {
        name: b.reshape(paged[name], [requests, slots / requests, *b.shape(paged[name])[2:]])
        for name in ("latent_cache", "rope_cache", "latent_scale", "rope_scale")
        if paged[name] is not None and b.shape(paged[name])[0] == slots
    }
    return (
        paged
        | pools
        | {"requests": b.number(sympy.sympify(requests)), "kv_indices": None, "indices": indices}
    )


def _sees_others(bias: Tensor, is_picked: Tensor) -> Tensor:
    return ((bias != -torch.inf) & ~is_picked).any(3).any(2)


def _each_once(b: Builder, match: Attention, picks: Picks) -> Node:
    """[requests, tokens, 1, picks], with -1 for padding. A mask counts a repeated pick once."""
    keys = b.evaluate(picks.keys, [match.batch, match.tokens, (), picks.nth], expand=True)
    inside = b.call(aten.ge.Scalar, keys, 0), b.call(aten.lt.Scalar, keys, extent_of(match.key))
    keys = b.cast(b.where(b.call(aten.logical_and.default, *inside), keys, -1), torch.int32)
    return keys if picks.are_distinct else b.inline(_without_repeats, keys)


def _without_repeats(keys: Tensor) -> Tensor:
    keys = keys.sort(-1).values
    before = torch.nn.functional.pad(keys, (1, 0), value=-1)[..., :-1]
    return torch.where(keys == before, -1, keys)


def _at_picks(b: Builder, match: Attention, values: Node, indices: Node) -> Node:
    """Inductor computes pointwise `values` only where they are gathered."""
    requests, tokens, _, count = b.shape(indices)
    values = not_empty(b, match, values, 0)
    _, _, heads, keys = b.shape(values)
    places = b.cast(b.call(aten.clamp_min.default, indices, 0), torch.int64)
    places = b.expand(places, [requests, tokens, heads, count])
    return b.call(aten.gather.default, b.expand(values, [requests, tokens, heads, keys]), 3, places)


def _by_token(b: Builder, values: Node) -> Node:
    requests, tokens, heads, count = b.shape(values)
    return b.reshape(values, [requests * tokens, 1, heads, count])


def _as_the_op_takes_them(b: Builder, indices: Node) -> Node:
    requests, tokens, _, count = b.shape(indices)
    return b.reshape(indices, [requests * tokens, count])
