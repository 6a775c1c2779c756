"""The one attention that every executor computes."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.formats import BLOCK, FLOAT_TYPES, FP8_TYPES, MXFP4, SCALE_TYPES, Format
from mla_fx.ops.library import tensor_fields
from mla_fx.torch_internals import as_the_graph_named_it


class AttentionCall(NamedTuple):
    """The arguments of `torch.ops.mla_fx.attention`, in order.

    For query token t of a request, head h and the request's key k, with caches dequantized:

        score = scale * row_scale[t, h] * (q_latent[t, h] . latent[k] + q_rope[t, h] . rope[k])
        logit = (score if keep_scores[t, h, k] else 0) + bias[t, h, k]
        out[t, h] = sum over the visible k of softmax(logit)[k] * latent[k]

    A key is visible if it lies within the request's pages, `kv_lens`, `causal`, `key_starts` and
    `key_ends`, and its bias is not minus infinity. What a slot holds reaches no output unless
    some row of its request sees it. Index tensors are int32 or int64, of any stride.

    The outputs are `out`, contiguous [tokens, heads, C], and the base-2 log-sum-exp, float32
    [tokens, heads], or [0] unless `return_lse`. A row that sees no key has an LSE of minus
    infinity. So has a token that no request owns, and its output is zero.
    """

    # [tokens, heads, C] and [tokens, heads, R]; R may be 0. bf16, fp16, float32 or FP8.
    q_latent: Tensor
    q_rope: Tensor
    # [pages, page_size, C] and [.., R], any strides. Their elements have one type: the queries', a
    # 16-bit one under float32 queries, FP8, or E2M1 as uint8, half as wide, low nibble first.
    # Beside an FP8 latent, the rope part may have either of the first two.
    latent_cache: Tensor
    rope_cache: Tensor
    requests: int
    # [requests + 1]. None: the requests share the tokens equally.
    qo_indptr: Tensor | None = None
    # Request i owns entries kv_indptr[i]:kv_stops[i] of kv_indices, and kv_stops defaults to
    # kv_indptr[1:]. None: the requests share the entries equally, so a dense [batch, length, C]
    # cache is one page a request.
    kv_indptr: Tensor | None = None
    kv_stops: Tensor | None = None
    # Page numbers, flat. None: every page of the pool, in order.
    kv_indices: Tensor | None = None
    # [requests] tokens, of any value: keys from there on are hidden. None: all that the pages hold.
    kv_lens: Tensor | None = None
    # [tokens], of any value: a token sees only keys key_starts <= k < key_ends of its request.
    key_starts: Tensor | None = None
    key_ends: Tensor | None = None
    # float32 and bool, [requests, tokens a request, heads, keys]; the first three sizes may be 1.
    # Only without qo_indptr and kv_indptr. The bias may be as low as finfo.min, NaN or infinite.
    bias: Tensor | None = None
    keep_scores: Tensor | None = None
    # float32 [tokens, heads]; either size may be 1. Any sign.
    row_scale: Tensor | None = None
    # As the formats' groups say: [1, 1], [pages, page_size], or [pages, page_size, blocks].
    latent_scale: Tensor | None = None
    rope_scale: Tensor | None = None
    # MXFP4 only: the 16 values of the codes, where the graph reads them from a tensor. They are
    # nearly always E2M1's, but any values must give the right answer.
    code_table: Tensor | None = None
    scale: float = 1.0
    # Of a request's n tokens, token i sees keys k < kv_len - (n - 1 - i). kv_len is taken as given,
    # before it is cut to what the pages hold.
    causal: bool = False
    return_lse: bool = False
    # A row that sees no key is NaN, as after a plain softmax, instead of zero.
    nan_if_empty: bool = False
    # Page numbers act as in `pool[table]`: negative ones count from the end, and one out of range
    # is an error. Without kv_indices, so is a pick beyond its request's pages.
    torch_indexing: bool = False
    # bf16, fp16 or float32. None: the queries' type, or bf16 for FP8 queries.
    out_dtype: torch.dtype | None = None
    # bool [requests or 1, 1, 1, keys], only beside a bias that is 0 where this is true and minus
    # infinity elsewhere. It is for executors that can skip keys but cannot add a bias.
    visible: Tensor | None = None
    # The `Policy`. Later arguments follow it, with defaults, so that stored programs still load.
    executor: str = "auto"
    precision: str = "full"
    autotune: bool = False
    # Each is a `Format`'s name. Programs of format version 1 have none: see `format_of`.
    latent_format: str = ""
    rope_format: str = ""
    # [tokens, picks]: a token attends only to these keys of its request, to a repeated one twice.
    # A pick that is no visible key, such as -1, is padding. `bias` and `keep_scores` are then
    # [tokens or 1, 1, heads or 1, picks].
    indices: Tensor | None = None
    # The second output is then [tokens, heads, 2]: the LSE, and the largest logit.
    return_max_logit: bool = False


READ_BY_KERNELS = [name for name in tensor_fields(AttentionCall) if name != "visible"]
_UNSCALED = {dtype: Format.of(dtype) for dtype in (*FLOAT_TYPES, *FP8_TYPES)}
tensors_of = operator.attrgetter(*READ_BY_KERNELS)


def format_of(pool: Tensor, scale: Tensor | None) -> Format:
    """For a caller that gives only tensors."""
    if scale is None and pool.dtype in _UNSCALED:
        return _UNSCALED[pool.dtype]
    if not pool.dtype.is_floating_point or pool.dtype == MXFP4.dtype:
        return MXFP4
    if scale is None:
        return Format.of(pool.dtype)
    if scale.dim() == 3:
        kind = "e8m0" if scale.dtype in SCALE_TYPES else "float"
        return Format.of(pool.dtype, kind, int(pool.shape[2] // max(scale.shape[2], 1)) or BLOCK)
    return Format.of(pool.dtype, "float", "tensor" if scale.numel() == 1 else "token")


def cache_formats(call: AttentionCall) -> tuple[Format, Format]:
    if call.latent_format:
        return Format.named(call.latent_format), Format.named(call.rope_format)
    latent = format_of(call.latent_cache, call.latent_scale)
    return latent, format_of(call.rope_cache, call.rope_scale)


def output_dtype(call: AttentionCall) -> torch.dtype:
    usual = torch.bfloat16 if call.q_latent.dtype in FP8_TYPES else call.q_latent.dtype
    return as_the_graph_named_it(call.out_dtype) or usual


def lse_shape(call: AttentionCall) -> tuple[int, ...]:
    rows = call.q_latent.shape[:2]
    return (*rows, 2) if call.return_max_logit else rows if call.return_lse else (0,)
