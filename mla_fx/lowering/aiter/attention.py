"""Attention on AITER's MLA kernels. This has not run on an AMD GPU."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.errors import ExecutorError
from mla_fx.lowering.aiter import allow_list, routes, settings
from mla_fx.lowering.aiter.allow_list import ALIGNMENT, LATENT, ROW
from mla_fx.lowering.aiter.indices import (
    Listing,
    each_token_a_request,
    kv_buffer,
    list_keys,
    rows_spanned,
    table_entries,
)
from mla_fx.lowering.aiter.installation import Aiter, aiter_for, why_switched_off
from mla_fx.lowering.aiter.metadata import metadata_for
from mla_fx.lowering.aiter.operands import as_integers, prepare
from mla_fx.lowering.aiter.routes import Route
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.registry import planned
from mla_fx.lowering.torch import attention as torch_executor
from mla_fx.lowering.triton import attention as triton_executor
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.ops.policy import Policy


class Plan(NamedTuple):
    problem: AttentionProblem
    policy: Policy
    aiter: Aiter
    small: Route
    large: Route


def _plan_or_reason(problem: AttentionProblem, policy: Policy) -> Plan | str:
    aiter = aiter_for(problem.device)
    if isinstance(aiter, str):
        return aiter
    seen = routes.as_aiter_sees_it(problem)
    if reason := routes.why_unfit(seen, policy, aiter.arch):
        return reason
    small, large = (routes.find_route(seen, policy, aiter.arch, choice) for choice in (False, True))
    if isinstance(small, str):
        return small
    assert isinstance(large, Route)
    return Plan(problem, policy, aiter, small, large)


def supports(problem: AttentionProblem, policy: Policy) -> str | None:
    found = _plan_or_reason(problem, policy)
    return found if isinstance(found, str) else None


def plan(problem: AttentionProblem, policy: Policy) -> Plan:
    found = _plan_or_reason(problem, policy)
    if isinstance(found, str):
        raise ExecutorError(found)
    return found


def run(plan: Plan, call: AttentionCall) -> tuple[Tensor, Tensor]:
    if 0 in (call.requests, call.q_latent.numel(), call.latent_cache.numel(), table_entries(call)):
        return torch_executor.run(None, call)  # there is nothing for a kernel to read
    _check_shapes(call)
    if reason := why_switched_off() or _why_out_of_reach(call.latent_cache):
        return _run_elsewhere(plan, call, reason)
    torch_executor.reject_pages_out_of_range(call)
    with torch.cuda.device_of(call.q_latent):  # AITER's planner looks at the current device
        return _attend(plan, call)


def _check_shapes(call: AttentionCall) -> None:
    tokens, requests = call.q_latent.shape[0], call.requests
    if call.qo_indptr is None and tokens % requests:
        raise ValueError(f"{requests} requests cannot share {tokens} tokens equally")
    if call.kv_indptr is None and table_entries(call) % requests:
        raise ValueError(f"{requests} requests cannot share {table_entries(call)} pages equally")
    if call.qo_indptr is not None and call.qo_indptr.shape != (requests + 1,):
        raise ValueError(f"qo_indptr has shape {list(call.qo_indptr.shape)}, not [{requests + 1}]")
    if call.visible is not None:
        keys = table_entries(call) // requests * call.latent_cache.shape[1]
        if call.visible.shape not in ((1, 1, 1, keys), (requests, 1, 1, keys)):
            shape = list(call.visible.shape)
            raise ValueError(f"visible has shape {shape}, not [{requests}, 1, 1, {keys}]")


def _why_out_of_reach(cache: Tensor) -> str | None:
    """What the problem does not tell: the cache's address and its exact span."""
    if cache.data_ptr() % ALIGNMENT:
        return f"AITER needs a cache aligned to {ALIGNMENT} bytes; give it a buffer of its own"
    if rows_spanned(cache) * ROW * cache.element_size() >= allow_list.CACHE_BYTES:
        return routes.why_cache_too_large()
    return None


def _run_elsewhere(plan: Plan, call: AttentionCall, reason: str) -> tuple[Tensor, Tensor]:
    if plan.policy.executor == "aiter":
        raise ExecutorError(f"mla_fx.executor='aiter' cannot run this attention: {reason}.")
    name = "torch" if triton_executor.supports(plan.problem, plan.policy) else "triton"
    executor, its_plan = planned("attention", plan.problem, plan.policy._replace(executor=name))
    return executor.run(its_plan, call)


def _attend(plan: Plan, call: AttentionCall) -> tuple[Tensor, Tensor]:
    aiter = plan.aiter
    keys = table_entries(call) * call.latent_cache.shape[1]
    route = plan.small if keys < settings.PERSISTENT_FROM_KEYS else plan.large
    if call.qo_indptr is not None and route.tokens == 1:
        call, stray = each_token_a_request(call)
        listing = list_keys(call, 1)._replace(stray=stray)
    else:
        listing = list_keys(call, route.tokens)
    metadata = metadata_for(aiter, route, listing, call.requests, keys)
    operands = prepare(call, route, plan.problem.rope_scale == "latent", aiter.fp8)

    q = as_integers(operands.q)
    if route.tokens == 1:
        q = q.view(call.requests, -1, ROW)
    tokens, heads, _ = q.shape
    if listing.arrange is not None:
        q = q[listing.arrange]
    if heads < route.heads:
        q = torch.nn.functional.pad(q, (0, 0, 0, route.heads - heads))
    # AITER reads the first stride even where there is one token, and torch leaves that one free.
    q = q.as_strided(q.shape, (route.heads * ROW, ROW, 1)).view(operands.q.dtype)
    out = q.new_empty(tokens, route.heads, LATENT, dtype=torch.bfloat16)
    arguments = (
        *(q, kv_buffer(call), out, metadata.qo_indptr, metadata.kv_indptr, listing.kv_indices),
        metadata.kv_last_page_lens,
        route.tokens or tokens,  # for ragged requests a bound, which only sizes the grid
    )
    lse = None
    if route.kernel.mode == "prefill":
        aiter.mla_prefill_fwd(*arguments, sm_scale=operands.sm_scale)
    else:
        _, lse = aiter.mla_decode_fwd(
            *arguments,
            sm_scale=operands.sm_scale,
            q_scale=operands.q_scale,
            kv_scale=operands.kv_scale,
            return_lse=call.return_lse,
            **metadata.keywords,
        )

    out = out[:, :heads].to(plan.problem.out_dtype)
    if operands.out_factor is not None:
        out.mul_(operands.out_factor)
    out = _by_token(out, listing, math.nan if call.nan_if_empty else 0, 0)
    out = out.contiguous().view(call.q_latent.shape)
    if lse is None or not call.return_lse:
        return out, out.new_empty(0, dtype=torch.float32)
    lse = _by_token(lse[:, :heads, None] * math.log2(math.e), listing, -math.inf, -math.inf)
    return out, lse.contiguous().view(out.shape[:2])


def _by_token(results: Tensor, listing: Listing, if_empty: float, if_stray: float) -> Tensor:
    """Puts results back in the tokens' order, and overwrites those that came from padding."""
    if listing.restore is not None:
        results = results[listing.restore]
    for rows, value in (
        (listing.sees_bad_page, math.nan),
        (listing.empty, if_empty),
        (listing.stray, if_stray),
    ):
        if rows is not None:
            results.masked_fill_(rows[:, None, None], value)
    return results
