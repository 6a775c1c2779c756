"""What executors plan an attention for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_fx.formats import Format
from mla_fx.lowering.layouts import layouts_of
from mla_fx.lowering.registry import bucket
from mla_fx.ops.attention_call import AttentionCall, cache_formats, output_dtype
from mla_fx.torch_internals.names import shares_storage


class AttentionProblem(NamedTuple):
    call: Any  # the `AttentionCall`, with a `Layout` for each tensor. The rest follows from it.
    device: torch.device
    heads: int
    latent_width: int
    rope_width: int
    latent: Format
    rope: Format
    out_dtype: torch.dtype
    tokens_per_request: int | None  # None where qo_indptr decides
    entries: int  # of the page table
    picks: int | None  # of a token, under sparse attention
    # These three are rounded up by `bucket`.
    requests: int
    tokens: int
    keys: int  # the slots of all requests' pages together, so at least the sum of their lengths
    one_page_each: bool  # a dense cache, or one that is only gathered by request
    bias: str | None  # "key", or "row" if it varies over a request's tokens or heads too
    keep_scores: str | None  # likewise
    joint_cache: bool  # each slot's rope part follows its latent part in one buffer
    shares_scale: bool  # the two parts have the same scale, or none


def _mask_kind(mask: Tensor | None) -> str | None:
    return None if mask is None else "key" if mask.shape[1] == mask.shape[2] == 1 else "row"


def _begins_at(tensor: Tensor, offset: int, other: Tensor) -> bool:
    """Inductor makes a view anew for each argument, so tensors are compared by their memory."""
    return (
        other.storage_offset() - tensor.storage_offset() == offset
        and tensor.dtype is other.dtype
        and shares_storage(tensor, other)
    )


def aliasing(call: AttentionCall) -> tuple[bool, bool]:
    """Whether the rope part begins where the latent ends, and both scales begin at one place."""
    latent, first, second = call.latent_cache, call.latent_scale, call.rope_scale
    return _begins_at(latent, latent.shape[2], call.rope_cache), first is second or (
        first is not None and second is not None and _begins_at(first, 0, second)
    )


def describe(call: AttentionCall) -> AttentionProblem:
    layouts, requests = layouts_of(call), call.requests
    tokens, heads, latent_width = call.q_latent.shape
    pages, page_size, _ = call.latent_cache.shape
    entries = pages if call.kv_indices is None else len(call.kv_indices)
    steps = zip(*layouts.latent_cache[:2], layouts.rope_cache.strides, strict=True)
    adjacent, one_place = aliasing(call)
    return AttentionProblem(
        layouts,
        call.q_latent.device,
        heads,
        latent_width,
        call.q_rope.shape[2],
        *cache_formats(call),
        output_dtype(call),
        tokens // max(requests, 1) if call.qo_indptr is None else None,
        entries,
        None if call.indices is None else call.indices.shape[1],
        bucket(requests),
        bucket(tokens),
        bucket(entries * page_size),
        one_page_each=call.kv_indptr is None and entries == requests,
        bias=_mask_kind(call.bias),
        keep_scores=_mask_kind(call.keep_scores),
        joint_cache=adjacent and all(size == 1 or a == b for size, a, b in steps),
        shares_scale=one_place and layouts.latent_scale == layouts.rope_scale,
    )
