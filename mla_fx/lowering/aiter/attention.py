"""Attention on AITER's MLA kernels. This has not run on an AMD GPU."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from mla_fx.errors import ExecutorError
from mla_fx.kernels.aiter import ROW
from mla_fx.lowering.aiter import releases, routes
from mla_fx.lowering.aiter.installation import Aiter, aiter_for, why_switched_off
from mla_fx.lowering.aiter.listing import Listing, listing_of
from mla_fx.lowering.aiter.metadata import Metadata
from mla_fx.lowering.aiter.routes import Route
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.device import gpu, why_no_triton
from mla_fx.lowering.torch import attention as torch_executor
from mla_fx.lowering.triton import attention as triton_executor
from mla_fx.ops.attention import attention
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.ops.policy import Policy, policy_of
from mla_fx.torch_internals.names import current_gpu

if TYPE_CHECKING:
    from mla_fx.lowering.aiter.launches import Launches


class Plan(NamedTuple):
    aiter: Aiter
    launches: "Launches"
    metadata: Metadata
    sm_scale: float


def _route_or_reason(p: AttentionProblem, policy: Policy) -> tuple[Aiter, Listing, Route] | str:
    aiter = aiter_for(p.device)
    if isinstance(aiter, str):
        return aiter
    listing = listing_of(p)
    route = routes.find_route(p, listing, policy, aiter)
    if isinstance(route, str):
        return route
    if p.device.type == "cuda" and (reason := why_no_triton(p.device, forced=False)):
        return reason
    return releases.why_untrusted(aiter, route.cell, p.device) or (aiter, listing, route)


def supports(problem: AttentionProblem, policy: Policy) -> str | None:
    found = _route_or_reason(problem, policy)
    return found if isinstance(found, str) else None


def plan(problem: AttentionProblem, policy: Policy) -> Plan | None:
    """None if there is nothing for a kernel to read."""
    from mla_fx.lowering.aiter.launches import Launches

    p, call = problem, problem.call
    if 0 in (call.requests, p.entries, p.picks, *call.q_latent.shape, *call.latent_cache.shape):
        return None
    _check_shapes(p)
    if isinstance(found := _route_or_reason(p, policy), str):
        raise ExecutorError(found)
    aiter, listing, route = found
    sm_scale = abs(call.scale) if 0 < abs(call.scale) < math.inf else 1.0
    launches = Launches(p, listing, route, gpu(p.device), call.scale / sm_scale)
    return Plan(aiter, launches, Metadata(p, listing, route, aiter), float(sm_scale))


def _check_shapes(p: AttentionProblem) -> None:
    call = p.call
    tokens, requests = call.q_latent.shape[0], call.requests
    if call.qo_indptr is None and tokens % requests:
        raise ValueError(f"{requests} requests cannot share {tokens} tokens equally")
    if call.kv_indptr is None and p.entries % requests:
        raise ValueError(f"{requests} requests cannot share {p.entries} pages equally")
    if call.qo_indptr is not None and call.qo_indptr.shape != (requests + 1,):
        raise ValueError(f"qo_indptr has shape {list(call.qo_indptr.shape)}, not [{requests + 1}]")
    if call.indices is not None and call.indices.shape != (tokens, p.picks):
        raise ValueError(f"indices has shape {list(call.indices.shape)}, not [{tokens}, picks]")
    if call.visible is not None:
        keys = p.picks or p.entries // requests * call.latent_cache.shape[1]
        rows = tokens if p.picks else requests
        if call.visible.shape not in ((1, 1, 1, keys), (rows, 1, 1, keys)):
            shape = list(call.visible.shape)
            raise ValueError(f"visible has shape {shape}, not [{rows}, 1, 1, {keys}]")


def run(plan: Plan | None, call: AttentionCall) -> tuple[Tensor, Tensor]:
    if plan is None:
        return torch_executor.run(None, call)
    aiter, launches, metadata, sm_scale = plan
    listing, route, index = launches.listing, launches.route, launches.problem.device.index
    if reason := why_switched_off():  # AITER reads its switches at each call
        return _run_elsewhere(launches.problem, call, reason)
    if index is None:
        torch_executor.reject_pages_out_of_range(call)
    elif index != current_gpu():  # AITER's planner looks at the current device
        with torch.cuda.device(index):
            return run(plan, call)

    made = launches.prepare(call)
    indices, keywords = metadata.get(made.qo_indptr, made.kv_indptr, made.kv_indices)
    rows = call.latent_cache.as_strided((listing.rows_spanned, 1, 1, ROW), (ROW, ROW, ROW, 1))
    out, lse = launches.aiter_out(), None
    # For ragged requests the last is a bound, which only sizes the grid.
    arguments = made.q, rows, out, *indices, listing.tokens_each or listing.tokens
    if route.kernel.mode == "prefill":
        aiter.mla_prefill_fwd(*arguments, sm_scale=sm_scale)
    else:
        _, lse = aiter.mla_decode_fwd(
            *arguments,
            sm_scale=sm_scale,
            q_scale=made.q_scale,
            kv_scale=made.kv_scale,
            return_lse=route.cell.lse,
            **keywords,
        )
    return launches.finish(made, out, lse)


def _run_elsewhere(p: AttentionProblem, call: AttentionCall, reason: str) -> tuple[Tensor, Tensor]:
    if call.executor == "aiter":
        raise ExecutorError(f"mla_fx.executor='aiter' cannot run this attention: {reason}.")
    name = "torch" if triton_executor.supports(p, policy_of(call)) else "triton"
    return attention(*call._replace(executor=name))
