"""Cuts an attention into tiles of requests, tokens, heads and keys, which bound its memory.

Requests of similar size are padded to one batch. Ragged requests are sorted into such batches on
the host, which is the only synchronisation.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.ops.attention_call import AttentionCall


class Budget(NamedTuple):
    floats: int  # of a tile's scores and keys
    rows: int  # tokens times heads, of one request


CPU_BUDGET = Budget(1 << 19, 512)  # it should stay near the processor
GPU_BUDGET = Budget(1 << 25, 4096)


class Spans(NamedTuple):
    """Each request's part of the tokens or of the page table."""

    first: Tensor
    size: Tensor


class Shape(NamedTuple):
    requests: int
    tokens: int
    heads: int
    keys: int


class Batch(NamedTuple):
    requests: slice | Tensor
    tokens: int  # the most that one of them has
    keys: int  # likewise


class Block(NamedTuple):
    """The same tokens and heads of some requests."""

    requests: slice | Tensor
    nth: slice  # of each request's tokens
    heads: slice
    token: Tensor  # [requests, tokens], their numbers; padding has the number after the last
    starts: Tensor  # [requests or 1, tokens or 1]: a token sees only keys starts <= k < ends
    ends: Tensor
    tiles: list[slice]  # they cover the keys that any token sees
    seen_by_all: range


def spans(call: AttentionCall, indptr: Tensor | None, stops: Tensor | None, total: int) -> Spans:
    if indptr is None:
        share = total // call.requests
        first = torch.arange(call.requests, device=call.q_latent.device) * share
        return Spans(first, torch.full_like(first, share))
    first = indptr[: call.requests].long().clamp(0, total)
    stops = indptr[1:] if stops is None else stops
    return Spans(first, (stops.long().clamp(0, total) - first).clamp_min(0))


def blocks(call: AttentionCall, table: Spans, entries: int) -> Iterator[Block]:
    queries = spans(call, call.qo_indptr, None, len(call.q_latent))
    for batch in _batches(call, queries, table, entries):
        shape = _tile_shape(call, batch.tokens, batch.keys)
        for nth in _pieces(0, batch.tokens, shape.tokens):
            block = _block(call, batch, nth, shape.keys, queries, table)
            # Without a mask, the pass cannot tell tokens from heads, so heads may be thousands.
            for heads in _pieces(0, call.q_latent.shape[1], shape.heads):
                yield block._replace(heads=heads)


def _pieces(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def _tile_shape(call: AttentionCall, tokens: int, keys: int) -> Shape:
    """For requests of this size."""
    budget = CPU_BUDGET if call.q_latent.is_cpu else GPU_BUDGET
    heads = min(call.q_latent.shape[1], budget.rows)
    width = call.q_latent.shape[2] + call.q_rope.shape[2]
    tokens = max(min(tokens, budget.rows // heads), 1)
    rows = tokens * heads
    keys = max(min(keys, budget.floats // (rows + width) // 16 * 16), 16)
    requests = max(budget.floats // (keys * (rows + width) + rows * width), 1)
    return Shape(requests, tokens, heads, keys)


def _batches(call: AttentionCall, queries: Spans, table: Spans, entries: int) -> Iterator[Batch]:
    page_size = call.latent_cache.shape[1]
    ragged = call.qo_indptr is not None or call.kv_indptr is not None
    if not ragged or (call.q_latent.is_cuda and torch.cuda.is_current_stream_capturing()):
        # Shapes alone bound each request, though loosely if it is ragged.
        tokens = len(call.q_latent) // (call.requests if call.qo_indptr is None else 1)
        keys = entries // (call.requests if call.kv_indptr is None else 1) * page_size
        for requests in _pieces(0, call.requests, _tile_shape(call, tokens, keys).requests):
            yield Batch(requests, tokens, keys)
        return
    sizes = torch.stack([queries.size, table.size * page_size], 1).cpu()
    octaves = torch.frexp(sizes.double()).exponent
    kinds = octaves[:, 0] * 64 + octaves[:, 1]
    for kind in kinds[sizes[:, 0] > 0].unique():
        members = (kinds == kind).nonzero()[:, 0]
        tokens, keys = sizes[members].amax(0).tolist()
        step = _tile_shape(call, tokens, keys).requests
        for part in members.to(call.q_latent.device).split(step):
            yield Batch(part, tokens, keys)


def token_ranges(
    call: AttentionCall, requests: slice | Tensor, place: Tensor, queries: Spans, table: Spans
) -> tuple[Tensor, Tensor, Tensor]:
    """The numbers of the tokens at some places of some requests, and the keys that they see."""
    tokens = len(call.q_latent)
    token, count = queries.first[requests, None] + place, queries.size[requests, None]
    held = table.size[requests, None] * call.latent_cache.shape[1]
    ends = held if call.kv_lens is None else call.kv_lens[requests, None].long().clamp_min(0)
    if call.causal:
        ends = ends - (count - 1 - place)
    ends = ends.minimum(held)
    if call.qo_indptr is not None:
        padding = (place < 0) | (place >= count)
        token, ends = token.masked_fill(padding, tokens), torch.where(padding, 0, ends)
    if call.key_ends is not None:
        ends = ends.minimum(call.key_ends[token.clamp_max(tokens - 1)])
    starts = token.new_zeros(1, 1)
    if call.key_starts is not None:
        starts = starts.maximum(call.key_starts[token.clamp_max(tokens - 1)])
    return token, starts, ends


def _block(
    call: AttentionCall, batch: Batch, nth: slice, tile_keys: int, queries: Spans, table: Spans
) -> Block:
    requests, place = batch.requests, torch.arange(nth.start, nth.stop, device=call.q_latent.device)
    token, starts, ends = token_ranges(call, requests, place, queries, table)

    if token.is_cpu:  # where looking is free
        first, latest_start, earliest_end, stop = map(int, (*starts.aminmax(), *ends.aminmax()))
        seen_by_all = range(latest_start, earliest_end)
    else:
        aligned = call.causal and call.kv_lens is None and call.qo_indptr is None
        first, stop, seen_by_all = 0, batch.keys - aligned * (batch.tokens - nth.stop), range(0)
    tiles = _pieces(first, stop, tile_keys)
    return Block(requests, nth, slice(None), token, starts, ends, tiles, seen_by_all)
