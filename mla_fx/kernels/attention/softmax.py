"""Masks and the online softmax, for one tile of keys.

Index vectors come from the caller, so these functions serve any register layout.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.planes import SHIFT
from mla_fx.kernels.attention.requests import is_key, keys_of_token, read_picks, uniform
from mla_fx.kernels.attention.schedule import WorkItem

LOG2_E = tl.constexpr(1.4426950408889634)
TINY = tl.constexpr(1e-36)


class Rows(NamedTuple):
    """Rows past the request's last repeat that one, so loads need no mask."""

    nth: Any  # token within the request
    token: Any
    head: Any
    start: Any  # of the keys that the row sees
    end: Any


class Softmax(NamedTuple):
    top: Any  # each row's largest logit so far; see also `hopper/lagging.py`
    totals: Any  # of exp(logit - top): [rows, keys] or `by_lane` [rows, 4], summed at the end
    value_scale: Any  # the weighted sums of the values count in multiples of this


@triton.jit
def read_rows(a: Arguments, item: WorkItem, offsets: tl.tensor, v: tl.constexpr) -> Rows:
    row = tl.minimum(item.first_row + offsets, item.request.tokens * v.heads - 1)
    nth = row // v.heads
    start, end = keys_of_token(a, item.request, nth, v)
    return Rows(nth, (item.request.first_token + nth).to(tl.int64), row % v.heads, start, end)


@triton.jit
def score_factor(a: Arguments, rows: Rows, query_factor: tl.tensor) -> tl.tensor:
    factor = query_factor * a.size.scale
    if a.ptr.row_scale is not None:
        strides = a.stride.row_scale
        factor *= tl.load(a.ptr.row_scale + rows.token * strides[0] + rows.head * strides[1])
    return factor


@triton.jit
def _read_mask(
    pointer: tl.tensor,
    strides: tl.tuple,
    item: WorkItem,
    rows: Rows,
    tile: tl.tuple,
    by_row: tl.constexpr,
) -> tl.tensor:
    first_key, offsets = tile
    pointer += item.request.number.to(tl.int64) * strides[0] + first_key * strides[3]
    inside = offsets < item.keys.end - first_key
    if by_row:
        pointer += (rows.nth * strides[1] + rows.head * strides[2])[:, None]
        mask = tl.load(pointer + offsets[None, :] * strides[3], inside[None, :], 0)
    else:
        mask = tl.load(pointer + offsets * strides[3], inside, 0)[None, :]
    return mask


@triton.jit
def read_bias(
    a: Arguments, item: WorkItem, rows: Rows, tile: tl.tuple, v: tl.constexpr
) -> tl.tensor:
    """`tile` is the first key and the offsets from it."""
    bias = 0.0
    if a.ptr.bias is not None:
        bias = _read_mask(a.ptr.bias, a.stride.bias, item, rows, tile, v.bias_by_row)
    if v.sparse:
        nth = tile[0] + tile[1]
        pick = read_picks(a, item.request, nth, nth < item.keys.end)
        bias = tl.where(is_key(item.request, pick)[None, :], bias, float("-inf"))
    return bias


@triton.jit
def common_range(rows: Rows, item: WorkItem, v: tl.constexpr) -> tl.tuple:
    """The keys that lie within every row's range. Tiles inside it need no comparison of bounds."""
    start = tl.max(rows.start, 0) if len(rows.start.shape) == 1 else rows.start
    end = tl.min(rows.end, 0) if len(rows.end.shape) == 1 else rows.end
    return uniform(start, v), uniform(tl.minimum(end, item.keys.end), v)


@triton.jit
def crosses(common: tl.tuple, first_key: tl.tensor, v: tl.constexpr) -> tl.tensor:
    return (first_key < common[0]) | (first_key + v.keys > common[1])


@triton.jit
def masked_logits(
    a: Arguments,
    item: WorkItem,
    rows: Rows,
    tile: tl.tuple,
    scores: tl.tensor,
    bias: tl.tensor,
    at_edge: tl.tensor,
    v: tl.constexpr,
) -> tl.tensor:
    if a.ptr.keep_scores is not None:
        strides = a.stride.keep_scores
        keep = _read_mask(a.ptr.keep_scores, strides, item, rows, tile, v.keep_by_row)
        scores = tl.where(keep != 0, scores, 0.0)
    if a.ptr.bias is not None:
        scores += bias
    if v.has_bias and not v.reads_unseen_slots:  # else a hidden NaN shows in the sums
        scores = tl.where(bias == float("-inf"), float("-inf"), scores)
    if at_edge:
        key, end = tile[0] + tile[1], tl.minimum(rows.end, item.keys.end)
        visible = key[None, :] < (end[:, None] if len(end.shape) == 1 else end)
        if a.ptr.key_starts is not None and not v.sparse:
            visible &= key[None, :] >= rows.start[:, None]
        scores = tl.where(visible, scores, float("-inf"))
    return scores


@triton.jit
def exp_below(x: tl.tensor, top: tl.tensor, in_bits: tl.constexpr = False) -> tl.tensor:
    """exp(x - top). Subtract first: finfo.min times log2(e) would overflow."""
    below = x - tl.where(top == float("-inf"), 0.0, top)
    return tl.exp2(below if in_bits else below * LOG2_E)


@triton.jit
def by_lane(x: tl.tensor) -> tl.tensor:
    """[rows, 4, keys / 4]. After the tensor cores, each of a row's four threads holds one part."""
    pairs = x.reshape(x.shape[0], x.shape[1] // 8, 4, 2)
    return pairs.permute(0, 2, 1, 3).reshape(x.shape[0], 4, x.shape[1] // 4)


@triton.jit
def begin_softmax(a: Arguments, zeros: tl.tensor, ones: tl.tensor, v: tl.constexpr) -> Softmax:
    value_scale = ones
    if v.latent.group == "token":
        value_scale *= TINY
    elif v.latent.group == "tensor":
        value_scale *= tl.load(a.ptr.latent_scale).to(tl.float32)
    elif v.shifted:
        value_scale *= SHIFT
    return Softmax(ones * float("-inf"), zeros, value_scale)


@triton.jit
def advance_softmax(
    old: Softmax, logits: tl.tensor, scale: tl.tensor, v: tl.constexpr, top: tl.tensor = None
) -> tl.tuple:
    """The new state, the weights of this tile's values, and the factor on the sums so far."""
    if top is None:
        top = tl.maximum(old.top, tl.max(logits, 1))
    decay = exp_below(old.top, top, v.in_bits)
    weights = exp_below(logits, top[:, None], v.in_bits)
    if old.totals.shape[1] == v.keys:
        totals = old.totals * decay[:, None] + weights
    else:  # the maximum only changes the layout
        decays = tl.max(by_lane(tl.broadcast_to(decay[:, None], weights.shape)), 2)
        totals = old.totals * decays + tl.sum(by_lane(weights), 2)
    value_scale = old.value_scale
    if v.latent.group == "token":
        # The values' scales go into the weights, which must then be kept within 16 bits.
        weights *= scale
        value_scale = tl.maximum(
            tl.maximum(old.value_scale * decay, tl.max(tl.abs(weights), 1)), TINY
        )
        weights *= (1 / value_scale)[:, None]
        decay = old.value_scale * decay / value_scale
    return Softmax(top, totals, value_scale), weights.to(v.dot_dtype), decay
