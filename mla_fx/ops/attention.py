"""`mla_attention`, and `torch.ops.mla_fx.attention`, which every rewritten attention becomes."""

import torch
from torch import Tensor

from mla_fx.formats import as_bytes
from mla_fx.ops.attention_call import AttentionCall, format_of, lse_shape, output_dtype
from mla_fx.ops.attention_checks import cache_scales, check_tensors, checked_indptr
from mla_fx.ops.library import define
from mla_fx.ops.policy import check_policy
from mla_fx.torch_internals.direct import is_plain_call, is_plain_context

Scale = Tensor | float | None
_TENSORS = *AttentionCall._fields[:4], "qo_indptr", "kv_indptr", "kv_indices", "kv_lens", "indices"
_PLACES = [*map(AttentionCall._fields.index, (*_TENSORS, "latent_scale", "rope_scale"))]


def _fake(call: AttentionCall) -> tuple[Tensor, Tensor]:
    q = call.q_latent
    out = q.new_empty(q.shape, dtype=output_dtype(call))
    return out, q.new_empty(lse_shape(call), dtype=torch.float32)


attention = define("attention", AttentionCall, _fake)


def mla_attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor | None,
    *,
    scale: float,
    kv_lens: Tensor | None = None,
    indices: Tensor | None = None,
    kv_scale: Scale | tuple[Scale, Scale] = None,
    causal: bool = False,
    return_lse: bool = False,
    check_values: bool = False,
    executor: str = "auto",
    precision: str = "full",
) -> Tensor | tuple[Tensor, Tensor]:
    """Latent attention of ragged requests over a paged cache: [tokens, heads, C].

    q_latent, q_rope: [tokens, heads, C] and [tokens, heads, R].
    latent_cache, rope_cache: [pages, page_size, C] and [.., R], of any strides. MXFP4 caches
        are bytes, half as wide. Beside an FP8 latent, the rope part may be unquantized.
    qo_indptr, kv_indptr: [requests + 1]; where each request's tokens and pages begin.
    kv_indices: the page numbers, or None if the pages are in order.
    scale: the factor on the scores.
    kv_lens: [requests] keys, or None for full pages.
    indices: [tokens, picks], for sparse attention: the keys of its request that each token attends
        to. One that the token cannot see, such as -1, is padding. A repeated one counts twice.
    kv_scale: the factor on the cache, or a pair for its two parts. A number, a tensor of one
        element, [pages, page_size], or for blocks of columns [pages, page_size, blocks]: floats
        or E8M0 bytes for FP8, and E8M0 bytes for MXFP4.
    causal: a request's last token sees all its keys, and each token before it one fewer.
    return_lse: also return the base-2 log-sum-exp, float32 [tokens, heads].
    check_values: check the index tensors' values on a GPU too, which waits for it.
    """
    paging = kv_indptr, kv_indices, kv_lens, indices
    given = q_latent, q_rope, latent_cache, rope_cache, qo_indptr, *paging
    numbers = scale, causal, return_lse, check_values, executor, precision
    scales: tuple = ()
    repeat = None
    if is_plain_context():
        try:
            scales = cache_scales(kv_scale, latent_cache, rope_cache)
        except Exception:
            check_tensors(given)  # if the caches are at fault, this names the cause
            raise
        repeat = attention.seen.find(given + scales, numbers)
    if repeat is None:
        check_tensors(given)
        scales = scales or cache_scales(kv_scale, latent_cache, rope_cache)
        if not isinstance(scale, (int, float)):
            raise TypeError(f"mla_attention: scale is a {type(scale).__name__}, not a number")
        check_policy("mla_attention", executor, precision)
    if check_values or q_latent.is_cpu:
        sizes = q_latent.shape[0], latent_cache.shape[0], latent_cache.shape[1]
        qo_indptr = checked_indptr(qo_indptr, kv_indptr, kv_indices, kv_lens, *sizes)
    if latent_cache.dtype == torch.float4_e2m1fn_x2:
        latent_cache, rope_cache = as_bytes(latent_cache), as_bytes(rope_cache)
    if repeat is not None:
        out, lse = repeat((q_latent, q_rope, latent_cache, rope_cache, qo_indptr, *paging, *scales))
        return (out, lse) if return_lse else out
    latent_scale, rope_scale = scales
    call = AttentionCall(
        q_latent,
        q_rope,
        latent_cache,
        rope_cache,
        qo_indptr.shape[0] - 1,
        qo_indptr=qo_indptr,
        kv_indptr=kv_indptr,
        kv_indices=kv_indices,
        kv_lens=kv_lens,
        indices=indices,
        latent_scale=latent_scale,
        rope_scale=rope_scale,
        scale=scale,
        causal=causal,
        return_lse=return_lse,
        executor=executor,
        precision=precision,
        latent_format=format_of(latent_cache, latent_scale).name,
        rope_format=format_of(rope_cache, rope_scale).name,
    )
    if is_plain_call(given + scales):
        out, lse = attention.directly(*call)
        attention.seen.add(given + scales, numbers, call, _PLACES)
    else:
        out, lse = attention(*call)  # keywords are slow to bind
    return (out, lse) if return_lse else out
