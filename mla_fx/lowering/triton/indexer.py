"""The indexer on our Triton kernel."""

from typing import Any

import torch
from torch import Tensor

from mla_fx.kernels.indexer.tilings import LONGEST_SPAN, MOST_HEADS, MOST_WIDTH, padded
from mla_fx.lowering.device import gpu, why_no_triton
from mla_fx.lowering.indexer_problem import IndexerProblem
from mla_fx.ops.indexer import IndexerCall
from mla_fx.ops.policy import Policy

MOST_KEYS = 65535 * LONGEST_SPAN // 2  # spans are the grid's second dimension


def supports(problem: IndexerProblem, policy: Policy) -> str | None:
    p = problem
    if reason := why_no_triton(p.device, forced=policy.executor == "triton"):
        return reason
    if p.length > MOST_KEYS:
        return f"the kernel takes at most {MOST_KEYS} keys; split them"
    row = padded(p.width) * (8 if product_type(p) == torch.float32 else 2)
    fits = (padded(p.heads) + 32) * row <= gpu(p.device).shared_memory
    if p.heads > MOST_HEADS or p.width > MOST_WIDTH or not fits:
        return f"a token's probes, {p.heads} x {p.width}, are too large for the kernel's tile"
    return None


def product_type(problem: IndexerProblem) -> torch.dtype:
    """The narrowest type of 16 bits or more that holds both the probes and the keys."""
    types = {problem.layouts.probes.dtype, problem.layouts.keys.dtype}
    wide = {dtype for dtype in types if dtype.itemsize > 1} or {torch.float16}
    return wide.pop() if len(wide) == 1 else torch.float32


def plan(problem: IndexerProblem, policy: Policy) -> Any:
    from mla_fx.lowering.triton.indexer_launch import IndexerPlan

    return IndexerPlan(problem, gpu(problem.device), policy.precision)


def run(plan: Any, call: IndexerCall) -> Tensor:
    return plan.run(call)
