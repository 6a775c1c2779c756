"""What executors may know of a call when they plan: no tensor, and no tensor's values."""

from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.lowering.registry import bucket
from mla_fx.ops.attention_call import AttentionCall, output_dtype


class AttentionProblem(NamedTuple):
    device: torch.device
    heads: int
    latent_width: int
    rope_width: int
    tokens_per_request: int | None  # None where qo_indptr decides
    # These four are rounded up by `bucket`.
    requests: int
    tokens: int
    keys: int  # the slots of all requests' pages together, so at least the sum of their lengths
    cache_bytes: int  # the span of the latent pool
    one_page_each: bool  # a dense cache, or one that is only gathered by request
    joint_cache: bool  # each slot's rope part follows its latent part in one buffer
    q_dtype: torch.dtype
    q_rope_dtype: torch.dtype
    cache_dtype: torch.dtype  # uint8 for MXFP4
    out_dtype: torch.dtype
    # Which optional arguments are present, and what their values vary over.
    has_kv_indptr: bool
    has_kv_stops: bool
    has_kv_indices: bool
    has_kv_lens: bool
    has_key_starts: bool
    has_key_ends: bool
    has_code_table: bool
    bias: str | None  # "key", or "row" if it varies over a request's tokens or heads too
    keep_scores: str | None  # likewise
    row_scale: str | None  # "tensor" or "row"
    latent_scale: str | None  # "tensor", "token" or "block" (MXFP4)
    rope_scale: str | None  # likewise, or "latent" if it is the same tensor as latent_scale
    causal: bool
    return_lse: bool
    nan_if_empty: bool
    torch_indexing: bool
    has_visible: bool
    # The latent's features are adjacent, and slots lie whole rows of latent and rope apart.
    whole_rows: bool


def _mask_kind(mask: Tensor) -> str:
    return "key" if mask.shape[1] == 1 and mask.shape[2] == 1 else "row"


def _scale_kind(scale: Tensor, varying: str) -> str:
    return "block" if scale.dim() == 3 else "tensor" if scale.numel() == 1 else varying


def _is_same(a: Tensor, b: Tensor | None) -> bool:
    """Inductor makes a view anew for each argument that it is passed as."""
    return a is b or (
        b is not None
        and a.untyped_storage() is b.untyped_storage()
        and a.storage_offset() == b.storage_offset()
        and (a.dtype, a.shape, a.stride()) == (b.dtype, b.shape, b.stride())
    )


def describe(call: AttentionCall) -> AttentionProblem:
    """Runs at every call, so it is written for speed. Fake and meta tensors will do."""
    q, q_rope, latent, rope, requests = call[:5]
    tokens, heads, latent_width = q.shape
    pages, page_size, stored_width = latent.shape
    strides = latent.stride()
    steps, rope_steps = strides, rope.stride()
    if pages == 1 or page_size == 1:  # a stride along a size of 1 can be anything
        steps, rope_steps = (
            (s[0] * (pages != 1), s[1] * (page_size != 1), s[2]) for s in (steps, rope_steps)
        )
    row = stored_width + rope.shape[2] or 1
    entries = pages if call.kv_indices is None else call.kv_indices.shape[0]
    rope_scale = None
    if call.rope_scale is not None:
        shared = _is_same(call.rope_scale, call.latent_scale)
        rope_scale = "latent" if shared else _scale_kind(call.rope_scale, "token")
    return AttentionProblem(
        q.device,
        heads,
        latent_width,
        q_rope.shape[2],
        tokens // max(requests, 1) if call.qo_indptr is None else None,
        bucket(requests),
        bucket(tokens),
        bucket(entries * page_size),
        bucket(max(pages * strides[0], page_size * strides[1]) * latent.element_size()),
        call.kv_indptr is None and entries == requests,
        steps == rope_steps
        and rope.storage_offset() - latent.storage_offset() == stored_width * strides[2]
        and latent.untyped_storage() is rope.untyped_storage(),
        q.dtype,
        q_rope.dtype,
        latent.dtype,
        output_dtype(call),
        call.kv_indptr is not None,
        call.kv_stops is not None,
        call.kv_indices is not None,
        call.kv_lens is not None,
        call.key_starts is not None,
        call.key_ends is not None,
        call.code_table is not None,
        None if call.bias is None else _mask_kind(call.bias),
        None if call.keep_scores is None else _mask_kind(call.keep_scores),
        None if call.row_scale is None else _scale_kind(call.row_scale, "row"),
        None if call.latent_scale is None else _scale_kind(call.latent_scale, "token"),
        rope_scale,
        call.causal,
        call.return_lse,
        call.nan_if_empty,
        call.torch_indexing,
        call.visible is not None,
        steps[2] == 1 and steps[0] % row == 0 and steps[1] % row == 0,
    )
