"""The top-k on our Triton kernel."""

from typing import Any

from torch import Tensor

from mla_fx.kernels.indexer.tilings import CHUNKS
from mla_fx.lowering.device import gpu, why_no_triton
from mla_fx.lowering.indexer_problem import TopKProblem
from mla_fx.ops.indexer import TopKCall
from mla_fx.ops.policy import Policy


def supports(problem: TopKProblem, policy: Policy) -> str | None:
    chunk = CHUNKS[-1]
    if problem.length > chunk and problem.k > chunk // 2:
        return f"the kernel picks at most {chunk // 2} of more than {chunk} elements"
    if problem.length > 65535 * chunk:  # chunks are the grid's second dimension
        return f"the kernel takes rows of at most {65535 * chunk} elements"
    return why_no_triton(problem.device, forced=policy.executor == "triton")


def plan(problem: TopKProblem, policy: Policy) -> Any:
    from mla_fx.lowering.triton.indexer_launch import TopKPlan

    return TopKPlan(problem, gpu(problem.device))


def run(plan: Any, call: TopKCall) -> tuple[Tensor, Tensor]:
    return plan.run(call)
