"""Attention on our Triton kernels."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.device import gpu, why_no_triton
from mla_fx.ops.attention_call import FP8_DTYPES, AttentionCall
from mla_fx.ops.policy import Policy

if TYPE_CHECKING:
    from mla_fx.lowering.triton.attention_plan import Plan

WIDEST_LATENT = 512
WIDEST_ROPE = 128
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def supports(problem: AttentionProblem, policy: Policy) -> str | None:
    p = problem
    if reason := why_no_triton(p.device, forced=policy.executor == "triton"):
        return reason
    if not 0 < p.latent_width <= WIDEST_LATENT or p.rope_width > WIDEST_ROPE:
        return (
            f"the kernel holds latent widths up to {WIDEST_LATENT} and rope widths up to "
            f"{WIDEST_ROPE}, not {p.latent_width} and {p.rope_width}"
        )
    if p.q_dtype not in FLOATS + FP8_DTYPES or p.out_dtype not in FLOATS:
        return f"the kernel has no {p.q_dtype} queries with {p.out_dtype} output; use bfloat16"
    if p.rope_width and p.q_rope_dtype != p.q_dtype:
        return f"the queries' parts are {p.q_dtype} and {p.q_rope_dtype}; give them one type"
    mixed = {p.q_dtype, p.cache_dtype} == {torch.bfloat16, torch.float16}
    if mixed or p.cache_dtype not in (*FLOATS, *FP8_DTYPES, torch.uint8):
        return f"the kernel reads no {p.cache_dtype} cache under {p.q_dtype} queries; cast one"
    if p.tokens * p.heads >= 2**31:
        return "the kernel numbers tokens times heads in 32 bits; split the batch"
    return None


def plan(problem: AttentionProblem, policy: Policy) -> "Plan":
    from mla_fx.lowering.triton.attention_plan import Plan

    return Plan(problem, gpu(problem.device), searching=policy.autotune)


def run(plan: "Plan", call: AttentionCall) -> tuple[Tensor, Tensor]:
    return plan.run(call)
