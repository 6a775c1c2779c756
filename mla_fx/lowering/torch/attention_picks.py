"""Sparse attention as a dense one, in which each token is a request and its picks are its keys."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.lowering.torch.attention_cache import Cache
from mla_fx.lowering.torch.attention_tiles import Spans, spans, token_ranges
from mla_fx.ops.attention_call import AttentionCall


class ByToken(NamedTuple):
    call: AttentionCall  # its caches and table have the right shapes, but only `cache` reads them
    cache: Cache
    stray: Tensor  # [tokens]: which belong to no request


def by_token(call: AttentionCall, indices: Tensor, table: Spans) -> ByToken:
    tokens = len(call.q_latent)
    queries, token = (
        spans(call, call.qo_indptr, None, tokens),
        torch.arange(tokens, device=indices.device),
    )
    owner = (torch.searchsorted(queries.first, token, right=True) - 1).clamp_min(0)
    place = token - queries.first[owner]
    stray = (place < 0) | (place >= queries.size[owner])
    _, starts, ends = token_ranges(call, owner, place[:, None], queries, table)
    seen = (indices >= starts) & (indices < ends) & ~stray[:, None]
    bias = seen.new_zeros((), dtype=torch.float32) if call.bias is None else call.bias
    dense = call._replace(
        **dict.fromkeys(
            ("qo_indptr", "kv_indptr", "kv_stops", "kv_lens", "key_starts", "key_ends")
        ),  # type: ignore[arg-type]
        latent_cache=call.latent_cache[:, :1],
        requests=tokens,
        kv_indices=indices.flatten(),
        bias=torch.where(seen[:, None, None], bias, -math.inf),
        causal=False,
    )
    return ByToken(dense, Cache(call, table.first[owner], torch.where(seen, indices, 0)), stray)
