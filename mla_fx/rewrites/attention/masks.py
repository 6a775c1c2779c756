"""The op's arguments that hide keys."""

import functools
from typing import Any

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.integers import Integer
from mla_fx.algebra.reads import extent_of
from mla_fx.algebra.terms import Term, axes_in
from mla_fx.patterns.attention.match import Attention
from mla_fx.rewrites.attention.caches import from_the_end, window_bounds
from mla_fx.rewrites.builder import Builder

aten = torch.ops.aten

# A key whose bias lies this far below its row's highest has weight 0, whatever its score. Masks
# for fp16 cannot go below -65,504, and neither can its scores differ by much more.
_HIDING_GAP, _FP16_HIDING_GAP = 1e8, 6e4
_ALL = (1 << 31) - 1  # keys
_HUGE = 2.0**29  # float32 then has no room for the logarithm of any number of keys


def mask_arguments(b: Builder, match: Attention) -> dict[str, Any]:
    mask = match.mask
    rows = [(*match.batch, *match.tokens)]

    def per_request(bound: Integer) -> Node:
        return b.evaluate(bound.term, [match.batch], expand=True)

    def per_token(bound: Integer) -> Node:
        return b.evaluate(bound.term, rows, expand=True)

    by_token = [end for end in mask.ends if set(end.axes) & set(match.tokens)]
    lengths = [per_request(end) for end in mask.ends if end not in by_token]
    cuts = cut_lengths(b, match)
    ends, starts = [*map(per_token, by_token)], [*map(per_token, mask.starts)]
    found: dict[str, Any] = {}
    if mask.causal_length is None:
        lengths += cuts
    elif mask.causal_length == Integer(extent_of(match.key)):
        found["causal"], lengths = True, cuts
    else:
        found["causal"], lengths = True, [per_request(mask.causal_length)]
        ends += [_each_token(b, match, b.reshape(cut, [extent_of(match.batch), 1])) for cut in cuts]
    if mask.bias is not None:
        found["bias"], first, last = _bias(b, match, mask.bias)
        starts, ends = [*starts, first], [*ends, last]
    tests = {"keep_scores": mask.keep_scores}
    if mask.visible is not None and set(axes_in(mask.visible)) <= {*match.batch, *match.key}:
        tests["visible"] = mask.visible
    for name, test in tests.items():
        found[name] = test and _over_slots(b, match, over_keys(b, match, test), False)
    for name, bounds, tightest in (
        ("kv_lens", lengths, aten.minimum.default),
        ("key_starts", starts, aten.maximum.default),
        ("key_ends", ends, aten.minimum.default),
    ):
        found[name] = (
            functools.reduce(functools.partial(b.call, tightest), bounds) if bounds else None
        )
    return found


def cut_lengths(b: Builder, match: Attention) -> list[Node]:
    """How many keys of each request the slices `[:n]` leave, if there are any such slices."""
    cache = match.operands.values
    if not cache.lengths:
        return []
    window = cache.paging and cache.paging.window
    if window:
        starts, stops = window_bounds(b, window, match.batch)
        pages = b.call(aten.sub.Tensor, stops, b.narrow(starts, 0, 0, extent_of(match.batch)))
        slots = b.call(aten.mul.Tensor, pages, extent_of(cache.slot))
    else:
        slots = b.full([1], extent_of(cache.key), torch.int64)
    for cut in reversed(cache.lengths):
        length = b.cast(b.evaluate(cut.term, [match.batch], expand=True), torch.int64)
        slots = b.call(aten.minimum.default, from_the_end(b, length, slots), slots)
    return [slots]


def _each_token(b: Builder, match: Attention, bounds: Node) -> Node:
    sizes = [extent_of(match.batch), extent_of(match.tokens)]
    return b.reshape(b.expand(bounds, sizes), [sizes[0] * sizes[1]])


def over_keys(b: Builder, match: Attention, term: Term) -> Node:
    values = b.evaluate(term, [match.batch, match.tokens, match.heads, match.key])
    if set(match.key) & set(axes_in(term)):
        return values
    return b.expand(values, [*b.shape(values)[:3], extent_of(match.key)])


def _over_slots(b: Builder, match: Attention, values: Node, fill: Any) -> Node:
    spare = sympy.expand(extent_of(match.operands.values.key) - extent_of(match.key))
    return values if spare == 0 else b.call(aten.constant_pad_nd.default, values, [0, spare], fill)


def not_empty(b: Builder, match: Attention, values: Node, fill: Any) -> Node:
    """With a further key, where there may be none to take a maximum of."""
    if not match.may_have_no_keys:
        return values
    return b.call(aten.constant_pad_nd.default, values, [0, 1], fill)


def _highest(b: Builder, match: Attention, bias: Node) -> Node:
    return b.call(aten.amax.default, not_empty(b, match, bias, -torch.inf), [3], True)


def filled_keys(b: Builder, match: Attention, bias: Node) -> Node:
    """`[tokens, heads or 1, 1]`: how many keys share a huge highest bias; 1 in other rows."""
    highest = _highest(b, match, bias)
    count = b.call(aten.sum.dim_IntList, b.call(aten.eq.Tensor, bias, highest), [3], True)
    is_huge = b.call(aten.gt.Scalar, b.call(aten.abs.default, highest), _HUGE)
    count = b.where(is_huge, b.cast(count, torch.float32), 1.0)
    requests, tokens, heads = extent_of(match.batch), extent_of(match.tokens), b.shape(count)[2]
    return b.reshape(b.expand(count, [requests, tokens, heads, 1]), [requests * tokens, heads, 1])


def hiding_far_below(b: Builder, match: Attention, bias: Node) -> Node:
    """With minus infinity for the keys that a finite fill hides."""
    if match.mask.visible is not None:
        return bias
    gap = _FP16_HIDING_GAP if match.has_fp16_mask else _HIDING_GAP
    below = b.call(aten.lt.Scalar, b.call(aten.sub.Tensor, bias, _highest(b, match, bias)), -gap)
    return b.where(below, -torch.inf, bias)


def _bias(b: Builder, match: Attention, term: Term) -> tuple[Node, Node, Node]:
    """The bias with its hidden keys at minus infinity, and each token's range of visible keys.

    With the range, a cache that is mostly empty costs only what it holds. All of this is small,
    and shared by every layer that has the same mask.
    """
    bias, keys = hiding_far_below(b, match, over_keys(b, match, term)), extent_of(match.key)
    hidden = b.call(aten.eq.Scalar, bias, -torch.inf)
    position = b.arange(keys)  # in int32, Inductor's GPU code would mix types at a dynamic length
    past_the_end = b.full([1], keys, torch.int64)
    firsts, lasts = b.where(hidden, past_the_end, position), b.where(hidden, -1, position)

    def extreme(reduction: Any, places: Node, fill: int) -> Node:
        if not b.shape(places)[2].is_number:  # an exported program may be given no such rows
            places = b.call(aten.constant_pad_nd.default, places, [0, 0, 0, 1], fill)
        return b.call(reduction, not_empty(b, match, places, fill), [2, 3])

    first = extreme(aten.amin.default, firsts, _ALL)
    ends = b.call(aten.add.Tensor, extreme(aten.amax.default, lasts, -1), 1)
    return (
        _over_slots(b, match, bias, -torch.inf),
        _each_token(b, match, first),
        _each_token(b, match, ends),
    )
