"""MXFP4 linears on our Triton kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mla_fx.lowering.device import gpu, why_no_triton
from mla_fx.lowering.linear_problem import LinearProblem
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import Policy

LARGEST_SIZE = 2**31 - 2**12  # offsets are 64-bit, but sizes and tile numbers are 32-bit
# With more rows, expanding the weight once and calling the vendor's GEMM is faster.
MOST_FUSED_ROWS = 256
MOST_ROWS_BY_KERNEL = {"wgmma": 512, "specialized": 1024}  # these stay ahead for longer


def supports(problem: LinearProblem, policy: Policy) -> str | None:
    if max(problem.rows, problem.columns, problem.depth) > LARGEST_SIZE:
        return "a size is 2 ** 31 or more; split the operands"
    return why_no_triton(problem.device, forced=policy.executor == "triton")


def why_no_gain(problem: LinearProblem, stays_expanded: Callable[[], bool]) -> str | None:
    """Over a graph that expands the weight and calls the vendor's GEMM."""
    p = problem
    if p.out_dtype != p.x.dtype and p.rows > 2 * MOST_FUSED_ROWS:
        return f"at {p.rows} rows the vendor's GEMM is faster, and adds or scales in the same pass"
    if p.rows > MOST_FUSED_ROWS and p.batch * p.columns * p.depth < 2**20:
        return f"beside a product of {p.rows} rows, expanding so small a weight costs little"
    if p.rows > MOST_FUSED_ROWS and stays_expanded():
        return f"the weight is expanded for another use, and at {p.rows} rows the GEMM is as fast"
    tf32 = p.x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if tf32 and 64 < p.rows <= MOST_FUSED_ROWS:
        return "the vendor's GEMM may use TF32, where our kernel keeps all of float32's bits"
    return None


def plan(problem: LinearProblem, policy: Policy) -> Any:
    from mla_fx.lowering.triton.linear_launch import Plan

    return Plan(problem, gpu(problem.device), policy.autotune)


def run(plan: Any, call: LinearCall) -> Tensor:
    return plan.run(call)
