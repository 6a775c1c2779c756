"""Routed products in plain PyTorch. It visits only the experts in use, which the host must know."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from mla_fx.lowering import linear_problem
from mla_fx.lowering.experts_problem import ExpertsProblem
from mla_fx.lowering.torch import linear
from mla_fx.lowering.torch.unpacking import pair_table, unpack_mxfp4
from mla_fx.ops.experts import PackedBackwardCall
from mla_fx.ops.experts_call import ExpertLinearCall
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import Policy


def supports(problem: ExpertsProblem, policy: Policy) -> str | None:
    return None


def run(problem: ExpertsProblem, call: ExpertLinearCall) -> Tensor:
    p, x = problem, call.x
    y = x.new_zeros(p.tokens * p.top, p.out_shape[-1], dtype=p.out_dtype)
    for expert, rows in _rows_by_expert(call, len(y), x.is_cpu):
        token = rows // p.top
        product = _product(call, expert, x[token] if x.dim() == 2 else x[token, rows % p.top])
        y[rows] = p.swiglu(product.float()).to(y.dtype) if p.swiglu else product
    if call.routing_weights is None:
        return y.view(p.out_shape)
    total = y.new_zeros(p.out_shape, dtype=torch.float32)
    for pick in range(p.top):
        total.addcmul_(y[pick :: p.top], call.routing_weights[:, pick, None])
    return total.to(y.dtype)


def _product(call: ExpertLinearCall, expert: int, x: Tensor) -> Tensor:
    weight, bias = call.weight[expert], None if call.bias is None else call.bias[expert]
    if call.scales is None:
        x = x.to(call.out_dtype or x.dtype)
        return linear.vendor_product(x[None], weight.to(x.dtype), bias)[0]
    # The gate would magnify a rounding, and packed weights pass through float32 anyway.
    dtype = torch.float32 if call.swiglu else call.out_dtype
    one = LinearCall(x, weight, call.scales[expert], bias, call.code_table, dtype)
    return linear.run(linear_problem.describe(one), one)


def packed_backward(call: PackedBackwardCall) -> Tensor:
    gradient, depth = call.gradient.flatten(0, -2), 2 * call.weight.shape[2]
    out = gradient.new_zeros(len(gradient), depth)
    pairs = pair_table(call.code_table, gradient.device)
    for expert, rows in _rows_by_expert(call, len(gradient), strict=False):
        weight = unpack_mxfp4(call.weight[expert], call.scales[expert], pairs).to(out.dtype)
        out[rows] = linear.vendor_product(gradient[rows][None], weight.mT, None)[0]
    return out.view(*call.gradient.shape[:-1], depth)


def _rows_by_expert(
    call: ExpertLinearCall | PackedBackwardCall, rows: int, strict: bool
) -> Iterator[tuple[int, Tensor]]:
    """Each expert in use, with its rows. Unless `strict`, bad routing fares as in the kernels."""
    count = len(call.weight)
    if call.experts is not None:
        numbers = call.experts.flatten()
        outside = (numbers < -count) | (numbers >= count)
        if strict and outside.any():
            raise IndexError(
                f"expert_linear: experts holds {numbers[outside][0]}, but there are {count} experts"
            )
        numbers = torch.where(outside, count, numbers % count)
        order, ends = numbers.argsort(stable=True), numbers.bincount()[:count].cumsum(0)
    else:
        assert call.group_ends is not None
        order = torch.arange(rows, device=call.weight.device)
        ends = call.group_ends.clamp(0, rows).cummax(0).values
        if strict and not torch.equal(ends, call.group_ends):
            raise IndexError(
                f"expert_linear: group_ends is {call.group_ends.tolist()}, "
                f"but must rise from 0 to at most {rows}, the rows of x"
            )
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start < end:
            yield expert, order[start:end]
