"""Which kernel on the allow-list takes an attention problem, or why none does."""

from typing import NamedTuple

import torch

from mla_fx.formats import FP8_TYPES, Format
from mla_fx.kernels.aiter import LATENT, ROPE, ROW
from mla_fx.lowering.aiter import allow_list, releases, settings
from mla_fx.lowering.aiter.allow_list import ALIGNMENT, KERNELS, Cell, Kernel
from mla_fx.lowering.aiter.installation import USE_TRITON, Aiter
from mla_fx.lowering.aiter.listing import Listing
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.ops.policy import Policy

_LONGEST_DECODE = 4


class Route(NamedTuple):
    kernel: Kernel
    cell: Cell
    heads: int  # after padding
    q_dtype: torch.dtype
    keeps_fp8: bool  # the graph's FP8 queries are not rounded again


def find_route(p: AttentionProblem, listing: Listing, policy: Policy, aiter: Aiter) -> Route | str:
    return (
        _why_other_format(p, aiter)
        or _why_other_mask(p, listing, policy)
        or _why_too_large(p, listing, policy)
        or _best_route(p, listing, policy, aiter)
    )


def _why_other_format(p: AttentionProblem, aiter: Aiter) -> str | None:
    if (p.latent_width, p.rope_width) != (LATENT, ROPE):
        return (
            f"AITER's kernels take a latent of {LATENT} and a rope part of {ROPE}, not "
            f"{p.latent_width} and {p.rope_width}; {USE_TRITON}"
        )
    for part in p.latent, p.rope:
        if reason := _why_not_named(part, aiter):
            return reason
    for dtype in p.call.q_latent.dtype, p.call.q_rope.dtype:
        if dtype not in (torch.bfloat16, *FP8_TYPES):
            return f"AITER has no kernel for {dtype} queries; run the model in bfloat16"
    if p.out_dtype not in (torch.bfloat16, torch.float32):
        return f"AITER writes bfloat16, which is coarser than {p.out_dtype}; use bfloat16"
    pool = p.call.latent_cache
    *steps, (_, step) = zip(pool.shape, pool.strides, strict=True)
    if not p.joint_cache or step != 1 or any(size > 1 and n % ROW for size, n in steps):
        return (
            f"AITER reads each token's latent and rope parts as one row of {ROW}, and this cache "
            f"is not laid out so; keep both in one contiguous [..., {ROW}] buffer, as "
            "mla_fx.hf.JointCache does"
        )
    if pool.misalignment:
        return f"AITER needs a cache aligned to {ALIGNMENT} bytes; give it a buffer of its own"
    return None


def _why_not_named(part: Format, aiter: Aiter) -> str | None:
    types = torch.bfloat16, aiter.fp8
    if any(part in (Format.of(dtype), Format.of(dtype, "float", "tensor")) for dtype in types):
        return None
    if part.dtype in types:
        given = f"one a {part.group}" if part.scale == "float" and not part.block else part.name
        return f"AITER takes one scale for the whole cache, not {given}; scale it as a tensor"
    if part.dtype in FP8_TYPES:
        return (
            f"AITER on {aiter.arch} reads FP8 as {aiter.fp8}, and the cache is {part.dtype}; "
            f"store it as {aiter.fp8}"
        )
    return f"AITER has no kernel for a cache in {part}; store it in bfloat16 or {aiter.fp8}"


def _why_other_mask(p: AttentionProblem, listing: Listing, policy: Policy) -> str | None:
    if p.keep_scores is not None:
        return "AITER cannot multiply scores by a mask; hide keys with masked_fill and -inf"
    if p.bias is not None and not (p.bias == "key" and p.call.visible):
        return (
            "AITER cannot add a mask tensor to the scores; give lengths, or a boolean mask that is "
            "the same for all of a request's tokens and heads"
        )
    if p.call.return_max_logit:
        return f"AITER returns no largest logit; {USE_TRITON}"
    if p.picks and policy.executor == "auto" and listing.lists > _LONGEST_DECODE * p.call.requests:
        return f"AITER would list each token's picks, which suits only a decode; {USE_TRITON}"
    if p.tokens_per_request == 1 or listing.by_token:
        return None
    if p.call.key_starts or p.call.key_ends or (p.call.causal and p.bias is not None):
        return f"AITER's only mask that differs between tokens is the causal one; {USE_TRITON}"
    if p.tokens_per_request is None:
        # The prefill kernel does not split a request's keys, so it would leave a decode idle.
        decodes = policy.executor == "auto" and listing.tokens <= _LONGEST_DECODE * listing.lists
        if decodes or not p.call.causal or p.latent.dtype != torch.bfloat16:
            return (
                "AITER's decode needs as many tokens in each request, and here offsets decide; "
                "index the queries by request, as [requests, tokens, heads, width]"
            )
    return None


def _why_too_large(p: AttentionProblem, listing: Listing, policy: Policy) -> str | None:
    padded_heads = min(max(2 * listing.heads, 16), 128)
    keys = max(p.entries * p.call.latent_cache.shape[1], listing.slots, listing.rows_spanned // 4)
    for count, most, what in (
        (listing.lists, allow_list.MOST_REQUESTS, "requests"),
        (listing.tokens * padded_heads, allow_list.MOST_ROWS, "tokens times padded heads"),
        (keys, allow_list.MOST_KEYS, "keys"),
    ):
        if count > most:
            return f"AITER takes at most {most} {what}, and this has {count}; split the batch"
    if listing.may_overflow and policy.executor == "auto":
        return (
            "AITER needs a list of keys for each request, and these would not fit if requests or "
            "tokens read the same keys; if they do not, set mla_fx.executor to 'aiter'"
        )
    return None


def _best_route(p: AttentionProblem, listing: Listing, policy: Policy, aiter: Aiter) -> Route | str:
    """The kernel that needs the least padding, and among those the preferred one."""
    call, heads, tokens = p.call, listing.heads, listing.tokens_each
    cache = "bf16" if p.latent.dtype == torch.bfloat16 else "fp8"
    # The kernel has one scale for all queries and one for the cache. More must go into the queries.
    keeps_fp8 = (
        call.q_latent.dtype == call.q_rope.dtype == aiter.fp8
        and (call.row_scale is None or call.row_scale.shape == (1, 1))
        and p.shares_scale
    )
    queries = ("fp8", "bf16") if keeps_fp8 or policy.precision == "fast" else ("bf16",)
    persistent = settings.prefers_persistent(listing.lists, listing.slots)
    mode = "persistent" if persistent else "non-persistent"

    def fits(kernel: Kernel) -> bool:
        lengths = tokens != 1 if kernel.tokens is None else tokens in kernel.tokens
        return aiter.arch in kernel.archs and kernel.cache == cache and lengths

    def route(kernel: Kernel, padded: int) -> Route:
        lse, fp8 = call.return_lse or False not in kernel.lse, kernel.queries == "fp8"
        cell = Cell(*kernel[:3], padded, tokens if kernel.tokens else None, lse)
        return Route(kernel, cell, padded, aiter.fp8 if fp8 else torch.bfloat16, keeps_fp8 and fp8)

    def cost(route: Route) -> tuple[int, ...]:
        kernel = route.kernel
        rank = queries.index(kernel.queries), kernel.mode != mode
        return kernel.mode == "prefill", max(route.heads, 16), *rank, route.heads

    routes = [
        route(kernel, padded)
        for kernel in KERNELS
        if fits(kernel) and kernel.queries in queries
        for padded in kernel.heads
        if heads <= padded <= max(2 * heads, 16)
    ]
    count = "varying numbers of" if p.tokens_per_request is None else p.tokens_per_request
    shape = f"{p.heads} heads and {count} token{'s' * (count != 1)} a request"
    problem = f"{shape} over a {p.latent.dtype} cache on {aiter.arch}"
    if not routes:
        return f"AITER has no allow-listed kernel for {problem}; {USE_TRITON}"
    if not (routes := [route for route in routes if route.cell.lse in route.kernel.lse]):
        return f"AITER returns no log-sum-exp, which sinks need too, for {problem}; {USE_TRITON}"
    is_large = listing.rows_spanned * ROW * p.latent.dtype.itemsize >= allow_list.CACHE_BYTES
    if not (routes := [route for route in routes if route.kernel.large or not is_large]):
        return f"AITER's offsets wrap past 4 GiB for {problem}; split the cache, or {USE_TRITON}"
    for found in sorted(routes, key=cost):
        if releases.is_offered(aiter, found.cell, (found.q_dtype, p.latent.dtype)):
            return found
    return f"AITER {aiter.version} says that it has no kernel for {problem}; {USE_TRITON}"
