"""The one attention that every executor computes."""

from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.torch_internals import as_the_graph_named_it

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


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
    # [pages, page_size, C] and [.., R], any strides. Either both have one floating type (the
    # queries', a 16-bit one under float32 queries, or FP8), or both are MXFP4 codes: uint8
    # [.., C / 2] and [.., R / 2], low nibble first.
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
    # A cache's real value is the stored one times its scale. For floating caches: any floating
    # type, [1, 1] for the tensor or [pages, page_size] for each token; each may be absent. For
    # MXFP4: E8M0 bytes (uint8 or float8_e8m0fnu), [pages, page_size, C / 32] and [.., R / 32].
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
    # is an error.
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


def tensors_of(call: AttentionCall) -> tuple[Tensor | None, ...]:
    """All that a kernel may read, from `q_latent` to `code_table`."""
    return call[:4] + call[5:18]


def output_dtype(call: AttentionCall) -> torch.dtype:
    usual = torch.bfloat16 if call.q_latent.dtype in FP8_DTYPES else call.q_latent.dtype
    return as_the_graph_named_it(call.out_dtype) or usual
