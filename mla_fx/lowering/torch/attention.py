"""Attention in plain PyTorch, in float32, on any device: a running softmax over tiles of keys."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.torch import attention_tiles
from mla_fx.lowering.torch.attention_cache import Cache, Keys
from mla_fx.lowering.torch.attention_picks import by_token
from mla_fx.lowering.torch.attention_tiles import Block
from mla_fx.ops.attention_call import AttentionCall, lse_shape, output_dtype
from mla_fx.ops.policy import Policy
from mla_fx.torch_internals.names import assert_async

LOG2_E = math.log2(math.e)
LOWEST = torch.finfo(torch.float32).min


class Queries(NamedTuple):
    latent: Tensor  # float32 [requests, tokens x heads, width]
    rope: Tensor
    row_scale: Tensor | None  # [requests, tokens, heads, 1]


class Partial(NamedTuple):
    """A softmax over some keys, before its division. All are [requests, tokens, heads, ...]."""

    top: Tensor  # the largest logit
    total: Tensor  # of the weights, where that logit has weight 1
    out: Tensor


def supports(problem: AttentionProblem, policy: Policy) -> str | None:
    return None


def run(plan: object, call: AttentionCall) -> tuple[Tensor, Tensor]:
    q = call.q_latent
    tokens, heads, width = q.shape
    entries = len(call.latent_cache if call.kv_indices is None else call.kv_indices)
    reject_pages_out_of_range(call)
    # The row after the last takes the results of the padding.
    out = q.new_zeros(tokens + 1, heads, width, dtype=output_dtype(call))
    shape = lse_shape(call)
    lse = q.new_full((tokens + 1, *shape[1:]) if shape[1:] else shape, -math.inf, dtype=torch.float)
    if call.requests > 0 and tokens * heads > 0:
        table = attention_tiles.spans(call, call.kv_indptr, call.kv_stops, entries)
        cache, stray = Cache(call, table.first), None
        if call.indices is not None:
            entries = call.indices.numel()
            call, cache, stray = by_token(call, call.indices, table)
            table = attention_tiles.spans(call, None, None, entries)
        with torch.autocast(q.device.type, enabled=False):
            for block in attention_tiles.blocks(call, table, entries):
                _store(call, block, _attend(call, block, cache), out, lse)
        if stray is not None:
            out[:tokens].masked_fill_(stray[:, None, None], 0)
    return out[:tokens], lse[:tokens]


def reject_pages_out_of_range(call: AttentionCall) -> None:
    table, pages = call.kv_indices, call.latent_cache.shape[0]
    if table is None and call.indices is not None and call.torch_indexing:
        slots = pages // max(call.requests, 1) * call.latent_cache.shape[1]
        table, pages = call.indices.clamp_min(-1).flatten(), slots
    if table is None or not call.torch_indexing:
        return
    bad = (table < -pages) | (table >= pages)
    if call.kv_indptr is not None and call.kv_stops is not None and _may_hold(bad):
        entry = torch.arange(len(table), device=table.device)[:, None]
        bad &= ((entry >= call.kv_indptr[: call.requests]) & (entry < call.kv_stops)).any(1)
    if table.device.type != "cpu":
        assert_async(~bad.any(), "a page number is out of range")
    elif bad.any():
        raise IndexError(f"page {int(table[bad][0])} is out of range for a pool of {pages} pages")


def _may_hold(condition: Tensor) -> bool:
    """Only the CPU looks, since a GPU would have to wait for the answer."""
    return not condition.is_cpu or bool(condition.any())


def _attend(call: AttentionCall, block: Block, cache: Cache) -> Partial:
    queries, found = _queries(call, block), None
    for tile in block.tiles:
        mask = _mask(call, block, tile)
        if mask is not None and not _may_hold(mask.amax() != -math.inf):
            continue
        keys = cache.read(block.requests, tile)
        found = _include(found, _scores(call, block, tile, queries, keys), mask, keys.latent)
        del keys  # the next tile can then reuse its memory
    if found is None:
        out = torch.zeros_like(queries.latent).unflatten(1, (block.token.shape[1], -1))
        top = out.new_full((*out.shape[:-1], 1), -math.inf)
        return Partial(top, torch.zeros_like(top), out)
    return found


def _queries(call: AttentionCall, block: Block) -> Queries:
    tokens, heads, _ = call.q_latent.shape

    def rows(q: Tensor) -> Tensor:
        q = q[:, block.heads]
        if call.qo_indptr is None and isinstance(block.requests, slice):
            share = tokens // call.requests
            by_request = q[: call.requests * share].unflatten(0, (call.requests, share))
            return by_request[block.requests, block.nth].float()
        token = block.token.clamp_max(tokens - 1)
        picked = q.view(torch.uint8)[token].view(q.dtype) if q.element_size() == 1 else q[token]
        return picked.float()

    scale = call.row_scale
    scale = None if scale is None else rows(scale.expand(tokens, heads))[..., None]
    return Queries(rows(call.q_latent).flatten(1, 2), rows(call.q_rope).flatten(1, 2), scale)


def _of_tile(values: Tensor, block: Block, tile: slice) -> Tensor:
    parts = zip((block.requests, block.nth, block.heads), values.shape, strict=False)
    return values[(*(part if size > 1 else slice(None) for part, size in parts), tile)]


def _mask(call: AttentionCall, block: Block, tile: slice) -> Tensor | None:
    """What is added to the scores: minus infinity for a hidden key, and else the bias."""
    bias = None if call.bias is None else _of_tile(call.bias, block, tile)
    if tile.start in block.seen_by_all and tile.stop - 1 in block.seen_by_all:
        return bias
    key = torch.arange(tile.start, tile.stop, device=block.token.device)
    visible = (key >= block.starts[..., None, None]) & (key < block.ends[..., None, None])
    seen = key.new_zeros((), dtype=torch.float32) if bias is None else bias
    return torch.where(visible, seen, -math.inf)


def _scores(call: AttentionCall, block: Block, tile: slice, queries: Queries, keys: Keys) -> Tensor:
    """[requests, tokens, heads, keys]"""
    scores = torch.bmm(queries.latent, keys.latent.mT)
    if keys.rope.shape[2]:
        scores.baddbmm_(queries.rope, keys.rope.mT)
    scores = scores.view(*block.token.shape, -1, scores.shape[2]).mul_(call.scale)
    if queries.row_scale is not None:
        scores *= queries.row_scale
    if call.keep_scores is not None:
        scores.masked_fill_(~_of_tile(call.keep_scores, block, tile), 0)
    if keys.bad_page is not None and _may_hold(keys.bad_page):
        scores.masked_fill_(keys.bad_page[:, None, None], math.nan)
    return scores


def _include(
    before: Partial | None, scores: Tensor, mask: Tensor | None, values: Tensor
) -> Partial:
    """Adds a tile to the softmax. It overwrites `scores` and `before`."""
    top = (scores if mask is None else scores.add_(mask)).amax(-1, keepdim=True)
    if mask is not None and _may_hold(top.isnan()):  # adding is fast, but does not hide a NaN
        top = scores.masked_fill_(mask == -math.inf, -math.inf).amax(-1, keepdim=True)
    if before is not None:
        top = top.maximum(before.top)
    shift = top.clamp_min(LOWEST)
    # On a CPU, `exp` is many times slower than `exp2` where it meets minus infinity.
    weights = scores.sub_(shift).mul_(LOG2_E).exp2_()
    total = weights.sum(-1, keepdim=True)
    out = _weighted_sum(weights.flatten(1, 2), values, mask).unflatten(1, scores.shape[1:3])
    if before is None:
        return Partial(top, total, out)
    decay = before.top.sub_(shift).exp_()
    return Partial(top, total.addcmul_(before.total, decay), out.addcmul_(before.out, decay))


def _weighted_sum(weights: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return torch.bmm(weights, values)
    if weights.is_cpu and math.isfinite((out := torch.bmm(weights, values)).sum()):
        return out
    # A weight of zero does not hide a NaN. Clearing unused slots costs a copy of the tile.
    unseen = (mask == -math.inf).all((1, 2))
    return torch.bmm(weights, values.masked_fill(unseen[..., None], 0))


def _store(call: AttentionCall, block: Block, found: Partial, out: Tensor, lse: Tensor) -> None:
    top, total, sums = found
    sums /= total
    if _may_hold(empty := top == -math.inf):
        sums.masked_fill_(empty, math.nan if call.nan_if_empty else 0)
    out[block.token, block.heads] = sums.to(out.dtype)
    if lse.dim() > 1:
        logs = torch.where(top.isinf(), top, top * LOG2_E + total.log2())
        lse[block.token, block.heads] = (
            torch.cat([logs, top], -1) if call.return_max_logit else logs[..., 0]
        )
