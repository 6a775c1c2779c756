"""AITER's `gemm_a16wfp4`, which quantizes the activations too. This has not run on an AMD GPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_fx.errors import ExecutorError
from mla_fx.formats import as_bytes
from mla_fx.lowering.aiter.allow_list import GEMM_ARCHS, GEMM_ELEMENTS
from mla_fx.lowering.aiter.installation import USE_TRITON, Aiter, aiter_for
from mla_fx.lowering.aiter.releases import GemmShape, why_untrusted
from mla_fx.lowering.aiter.settings import gemm_config, tuned_shape
from mla_fx.lowering.layouts import Layout
from mla_fx.lowering.linear_problem import LinearProblem
from mla_fx.lowering.torch import linear as torch_executor
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import Policy
from mla_fx.torch_internals.names import current_gpu


class Plan(NamedTuple):
    problem: LinearProblem
    aiter: Aiter
    config: dict[str, Any]


def _span(layout: Layout) -> int:
    return sum((size - 1) * step for size, step in zip(layout.shape, layout.strides, strict=True))


def supports(problem: LinearProblem, policy: Policy) -> str | None:
    p, aiter = problem, aiter_for(problem.device)
    if isinstance(aiter, str):
        return aiter
    if aiter.arch not in GEMM_ARCHS:
        return f"AITER's GEMM needs FP4 matrix cores, which {aiter.arch} lacks; {USE_TRITON}"
    if policy.precision != "fast" and not p.quantized_activations:
        return (
            "AITER's GEMM rounds the activations to MXFP4, an error of about 11%; set "
            "mla_fx.precision to 'fast' to allow that"
        )
    if p.x.dtype != torch.bfloat16:
        return f"AITER's GEMM takes bfloat16 activations, not {p.x.dtype}; use bfloat16"
    if len(p.codes.shape) == 3:
        return f"AITER's GEMM takes one weight, not a batch of them; {USE_TRITON}"
    if p.code_table is not None:
        return (
            "AITER's GEMM has E2M1's values built in, and the graph reads them from a tensor; "
            "write the table as a constant, or use mla_fx.nn.MXFP4Linear"
        )
    block = gemm_config(p.rows, p.columns, p.depth)["BLOCK_SIZE_K"]
    if p.depth % block:
        return (
            f"AITER's GEMM reads past the scales unless K is a multiple of {block}, and K is "
            f"{p.depth}; pad K, or {USE_TRITON}"
        )
    if (
        max(max(p.rows, p.columns) * p.depth, *map(_span, (p.x, p.codes, p.scales)))
        >= GEMM_ELEMENTS
    ):
        return "AITER's GEMM has 32-bit offsets, and an operand is too large for them; split it"
    return why_untrusted(aiter, GemmShape(*tuned_shape(p.rows, p.columns, p.depth)), p.device)


def plan(problem: LinearProblem, policy: Policy) -> Plan:
    aiter = aiter_for(problem.device)
    if isinstance(aiter, str):
        raise ExecutorError(aiter)
    return Plan(problem, aiter, gemm_config(problem.rows, problem.columns, problem.depth))


def _with_positive_strides(matrix: Tensor) -> Tensor:
    return matrix.clone(memory_format=torch.contiguous_format) if 0 in matrix.stride() else matrix


def run(plan: Plan, call: LinearCall) -> Tensor:
    p, x = plan.problem, call.x
    if 0 in (p.rows, p.columns, p.depth):
        return torch_executor.run(p, call)
    if p.device.index is not None and p.device.index != current_gpu():
        with torch.cuda.device(p.device):
            return run(plan, call)
    flat = x.dim() == 2
    operands = (
        x if flat else x.reshape(p.rows, p.depth),
        as_bytes(call.codes),
        as_bytes(call.scales),
    )
    dtype = p.out_dtype if call.bias is None else torch.float32  # so that a sum is rounded once
    out = plan.aiter.gemm_a16wfp4(
        *map(_with_positive_strides, operands), dtype=dtype, config=dict(plan.config)
    )
    if call.bias is not None:
        total = out if dtype == p.out_dtype else torch.empty_like(out, dtype=p.out_dtype)
        out = torch.add(out, call.bias, out=total)
    return out if flat else out.view(*x.shape[:-1], p.columns)
