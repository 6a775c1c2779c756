"""Which kernel on the allow-list takes an attention problem, or why none does."""

from typing import NamedTuple

import torch

from mla_fx.lowering.aiter import allow_list
from mla_fx.lowering.aiter.allow_list import FP8_OF, KERNELS, LATENT, ROPE, ROW, Kernel
from mla_fx.lowering.aiter.installation import USE_TRITON
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.ops.attention_call import FP8_DTYPES
from mla_fx.ops.policy import Policy

_LONGEST_DECODE = 4


class Route(NamedTuple):
    kernel: Kernel
    heads: int  # after padding
    # A request's tokens as AITER sees them, or None if qo_indptr decides. Tokens that all see the
    # same keys are one token with more heads.
    tokens: int | None
    keeps_fp8: bool  # the graph's FP8 queries go in as they are


def as_aiter_sees_it(p: AttentionProblem) -> AttentionProblem:
    """A ragged batch with no more tokens than requests is a decode: each token is a request."""
    if p.tokens_per_request is not None or p.tokens > p.requests:
        return p
    return p._replace(tokens_per_request=1, requests=p.tokens, has_kv_stops=True)


def why_unfit(p: AttentionProblem, policy: Policy, arch: str) -> str | None:
    """What rules out every kernel, whatever the heads and tokens."""
    reason = _why_other_format(p, arch) or _why_other_mask(p, policy) or _why_too_large(p)
    if reason is None and policy.executor == "auto" and p.has_kv_stops and not _has_room(p):
        return (
            "AITER needs a list of keys for each request, and these would not fit if requests or "
            "tokens read the same keys; if they do not, set mla_fx.executor to 'aiter'"
        )
    return reason


def _has_room(p: AttentionProblem) -> bool:
    one_token = p.tokens_per_request is not None and (p.tokens_per_request == 1 or not p.causal)
    return one_token and p.requests * p.keys <= allow_list.MOST_SPARE_KEYS


def _why_other_format(p: AttentionProblem, arch: str) -> str | None:
    if (p.latent_width, p.rope_width) != (LATENT, ROPE):
        return (
            f"AITER's kernels take a latent of {LATENT} and a rope part of {ROPE}, not "
            f"{p.latent_width} and {p.rope_width}; {USE_TRITON}"
        )
    if p.cache_dtype in FP8_DTYPES and p.cache_dtype != FP8_OF[arch]:
        return (
            f"AITER on {arch} reads FP8 as {FP8_OF[arch]}, and the cache is {p.cache_dtype}; "
            f"store it as {FP8_OF[arch]}"
        )
    if p.cache_dtype not in (torch.bfloat16, FP8_OF[arch]):
        name = "MXFP4" if p.cache_dtype == torch.uint8 else p.cache_dtype
        return f"AITER has no kernel for a cache in {name}; store it in bfloat16 or {FP8_OF[arch]}"
    for dtype in p.q_dtype, p.q_rope_dtype:
        if dtype not in (torch.bfloat16, *FP8_DTYPES):
            return f"AITER has no kernel for {dtype} queries; run the model in bfloat16"
    if p.out_dtype not in (torch.bfloat16, torch.float32):
        return f"AITER writes bfloat16, which is coarser than {p.out_dtype}; use bfloat16"
    if not (p.joint_cache and p.whole_rows):
        return (
            f"AITER reads each token's latent and rope parts as one row of {ROW}, and this cache "
            f"is not laid out so; keep both in one contiguous [..., {ROW}] buffer"
        )
    if "token" in (p.latent_scale, p.rope_scale):
        return "AITER takes one scale for the whole cache, not one a token; scale it as a tensor"
    return None


def _why_other_mask(p: AttentionProblem, policy: Policy) -> str | None:
    if p.keep_scores is not None:
        return "AITER cannot multiply scores by a mask; hide keys with masked_fill and -inf"
    if p.bias is not None and not (p.bias == "key" and p.has_visible):
        return (
            "AITER cannot add a mask tensor to the scores; give lengths, or a boolean mask that is "
            "the same for all of a request's tokens and heads"
        )
    if p.tokens_per_request == 1:
        return None
    if p.has_key_starts or p.has_key_ends or (p.causal and p.bias is not None):
        return f"AITER's only mask that differs between tokens is the causal one; {USE_TRITON}"
    if p.tokens_per_request is None:
        # The prefill kernel does not split a request's keys, so it would leave a decode idle.
        decodes = policy.executor == "auto" and p.tokens <= _LONGEST_DECODE * p.requests
        if decodes or not p.causal or p.cache_dtype != torch.bfloat16:
            return (
                "AITER's decode needs as many tokens in each request, and here offsets decide; "
                "index the queries by request, as [requests, tokens, heads, width]"
            )
    return None


def _why_too_large(p: AttentionProblem) -> str | None:
    if p.cache_bytes > allow_list.CACHE_BYTES:
        return why_cache_too_large()
    padded_heads = min(max(2 * p.heads, 16), 128)
    for count, most, what in (
        (p.requests, allow_list.MOST_REQUESTS, "requests"),
        (p.tokens * padded_heads, allow_list.MOST_ROWS, "tokens times padded heads"),
        (p.keys, allow_list.MOST_KEYS, "keys"),
    ):
        if count > most:
            return f"AITER takes at most {most} {what}, and this is near or above; split the batch"
    return None


def why_cache_too_large() -> str:
    return f"AITER's offsets wrap in a cache that spans 4 GiB; split the cache, or {USE_TRITON}"


def find_route(p: AttentionProblem, policy: Policy, arch: str, persistent: bool) -> Route | str:
    """The kernel that needs the least padding, and among those the preferred one."""
    heads, tokens = p.heads, p.tokens_per_request
    if tokens is not None and not p.causal:
        heads, tokens = heads * tokens, 1
    cache = "bf16" if p.cache_dtype == torch.bfloat16 else "fp8"
    # The kernel has one scale for all queries and one for the cache. More must go into the queries.
    keeps_fp8 = (
        p.q_dtype == p.q_rope_dtype == FP8_OF[arch]
        and p.row_scale != "row"
        and p.rope_scale == ("latent" if p.latent_scale else None)
    )
    queries = ("fp8", "bf16") if keeps_fp8 or policy.precision == "fast" else ("bf16",)
    mode = "persistent" if persistent else "non-persistent"

    def fits(kernel: Kernel) -> bool:
        lengths = tokens != 1 if kernel.tokens is None else tokens in kernel.tokens
        return arch in kernel.archs and kernel.cache == cache and lengths

    def cost(route: Route) -> tuple[int, ...]:
        kernel = route.kernel
        rank = queries.index(kernel.queries), kernel.mode != mode
        return kernel.mode == "prefill", max(route.heads, 16), *rank, route.heads

    routes = [
        Route(kernel, padded, tokens, keeps_fp8 and kernel.queries == "fp8")
        for kernel in KERNELS
        if fits(kernel) and kernel.queries in queries
        for padded in kernel.heads
        if heads <= padded <= max(2 * heads, 16)
    ]
    count = "varying numbers of" if p.tokens_per_request is None else p.tokens_per_request
    shape = f"{p.heads} heads and {count} token{'s' * (count != 1)} a request"
    problem = f"{shape} over a {p.cache_dtype} cache on {arch}"
    if not routes:
        return f"AITER has no allow-listed kernel for {problem}; {USE_TRITON}"
    routes = [route for route in routes if route.kernel.lse or not p.return_lse]
    if not routes:
        return f"AITER returns no log-sum-exp, which sinks need too, for {problem}; {USE_TRITON}"
    return min(routes, key=cost)
