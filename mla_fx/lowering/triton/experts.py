"""Routed products on our Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from mla_fx.lowering.device import gpu, why_no_triton
from mla_fx.lowering.experts_problem import ExpertsProblem
from mla_fx.lowering.layouts import has_aligned_rows
from mla_fx.ops.experts_call import ExpertLinearCall
from mla_fx.ops.policy import Policy

LARGEST_SIZE = 2**30  # offsets are 64-bit, but sizes and places among padded rows are 32-bit
MOST_SORTED_EXPERTS = 2048  # one CTA counts the rows of them all
MOST_ROWS_AN_EXPERT = 64  # up to which plain weights run faster here than in `grouped_mm`


def supports(problem: ExpertsProblem, policy: Policy) -> str | None:
    weight = problem.layouts.weight
    if max(problem.tokens * problem.top, *weight.shape) > LARGEST_SIZE:
        return "a size is over 2 ** 30; split the operands"
    if problem.layouts.group_ends is not None and weight.shape[0] > MOST_SORTED_EXPERTS:
        return f"there are more than {MOST_SORTED_EXPERTS} groups; give each row's expert instead"
    return why_no_triton(problem.device, forced=policy.executor == "triton")


def why_grouped_mm_is_faster(problem: ExpertsProblem) -> str | None:
    """Only sm90 and sm100 have a kernel for it, in bf16. Elsewhere the host visits each expert."""
    weight, rows = problem.layouts.weight, problem.tokens * problem.top
    has_kernel = weight.dtype == torch.bfloat16 and gpu(problem.device).arch in ("sm90", "sm100")
    if has_kernel and rows > MOST_ROWS_AN_EXPERT * weight.shape[0]:
        return f"at {rows // weight.shape[0]} rows an expert, PyTorch's grouped_mm is as fast"
    return None


def weight_order(problem: ExpertsProblem) -> str | None:
    """The size along which the weight can be read 16 bytes at a time: "k", "n" or neither."""
    weight, scales = problem.layouts.weight, problem.layouts.scales
    if scales is not None:
        has_dense_scales = scales.strides[2] == 1 or scales.shape[2] == 1
        return "k" if has_aligned_rows(weight) and has_dense_scales else None
    if has_aligned_rows(weight):
        return "k"
    shape, strides = ([sizes[i] for i in (0, 2, 1)] for sizes in weight[:2])
    return "n" if has_aligned_rows(weight._replace(shape=shape, strides=strides)) else None


def notes(problem: ExpertsProblem) -> tuple[str, ...]:
    if problem.device.type != "cuda" or weight_order(problem):
        return ()
    return ("the experts are read one value at a time; store them dense, and aligned to 16 bytes",)


def plan(problem: ExpertsProblem, policy: Policy) -> Any:
    from mla_fx.lowering.triton.experts_launch import Plan

    return Plan(problem, gpu(problem.device), policy.autotune)


def run(plan: Any, call: ExpertLinearCall) -> Tensor:
    return plan.run(call)
