"""Attention on our Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from mla_fx.formats import FLOAT_TYPES, FP8_BLOCKS, FP8_TYPES, MXFP4, Format
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.device import gpu, why_no_triton
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.ops.policy import Policy

WIDEST_LATENT = 512
WIDEST_ROPE = 128
_BY_ROW = (), ("float", "tensor"), ("float", "token")
_BY_BLOCK = [(scale, block) for scale in ("float", "e8m0") for block in FP8_BLOCKS]
FORMATS = {
    MXFP4,
    *(Format.of(dtype, *scaling) for dtype in FLOAT_TYPES + FP8_TYPES for scaling in _BY_ROW),
    *(Format.of(dtype, *scaling) for dtype in FP8_TYPES for scaling in _BY_BLOCK),
}


def supports(problem: AttentionProblem, policy: Policy) -> str | None:
    p = problem
    if reason := why_no_triton(p.device, forced=policy.executor == "triton"):
        return reason
    if not 0 < p.latent_width <= WIDEST_LATENT or p.rope_width > WIDEST_ROPE:
        return (
            f"the kernel holds latent widths up to {WIDEST_LATENT} and rope widths up to "
            f"{WIDEST_ROPE}, not {p.latent_width} and {p.rope_width}"
        )
    query = p.call.q_latent.dtype
    if query not in FLOAT_TYPES + FP8_TYPES or p.out_dtype not in FLOAT_TYPES:
        return f"the kernel has no {query} queries with {p.out_dtype} output; use bfloat16"
    if p.rope_width and p.call.q_rope.dtype != query:
        return f"the queries' parts are {query} and {p.call.q_rope.dtype}; give them one type"
    if not {p.latent, p.rope} <= FORMATS or not _fits_beside(p.rope, p.latent):
        return f"the kernel reads no cache of {p.latent.name} beside {p.rope.name}; cast it"
    for part in p.latent, p.rope:
        if {query, part.dtype} == {torch.bfloat16, torch.float16}:
            return f"the kernel reads no {part} cache under {query} queries; cast one"
    if p.tokens * p.heads >= 2**31:
        return "the kernel numbers tokens times heads in 32 bits; split the batch"
    return None


def _fits_beside(rope: Format, latent: Format) -> bool:
    elements = rope.element == latent.element or (latent.bits == 8 and rope.bits > 8)
    return elements and (rope.scale is None or bool(rope.block) == bool(latent.block))


def plan(problem: AttentionProblem, policy: Policy) -> Any:
    from mla_fx.lowering.triton.attention_plan import Plan

    return Plan(problem, gpu(problem.device), searching=policy.autotune)


def run(plan: Any, call: AttentionCall) -> tuple[Tensor, Tensor]:
    return plan.run(call)
