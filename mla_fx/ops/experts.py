"""`expert_linear`, and `torch.ops.mla_fx.expert_linear`, which every routed product becomes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_fx.ops.experts_call import TENSORS, ExpertLinearCall, check, out_shape, swiglu_of
from mla_fx.ops.library import define, no_gradient
from mla_fx.ops.policy import check_policy
from mla_fx.torch_internals import direct


class PackedBackwardCall(NamedTuple):
    """`gradient @ weight[experts]` for packed weights, which are expanded an expert at a time."""

    gradient: Tensor  # [T, N] or [T, top, N]
    weight: Tensor
    scales: Tensor
    code_table: Tensor | None
    experts: Tensor | None
    group_ends: Tensor | None


def _fake(call: ExpertLinearCall) -> Tensor:
    check(call)
    return call.x.new_empty(out_shape(call), dtype=call.out_dtype)


def _fake_backward(call: PackedBackwardCall) -> Tensor:
    return call.gradient.new_empty(*call.gradient.shape[:-1], 2 * call.weight.shape[2])


def _backward(given: dict[str, Any], name: str, gradient: Tensor) -> Tensor:
    """Nothing is kept from the forward pass but its arguments: products are computed again."""
    call = ExpertLinearCall(**given)
    if name == "routing_weights":
        y = routed_product(*call._replace(routing_weights=None))
        return (y.float() * gradient[:, None]).sum(-1)
    if name not in ("x", "bias"):
        return no_gradient(given, name, gradient)
    if call.routing_weights is not None:
        gradient = gradient[:, None] * call.routing_weights[..., None]
    routing = {key: given[key] for key in ("experts", "group_ends", "executor")}
    if swiglu := swiglu_of(call):
        y = routed_product(*ExpertLinearCall(*call[:5], **routing))
        gradient = swiglu.backward(y.float(), gradient)
    if name == "bias":
        return _sum_by_expert(call, gradient.flatten(0, -2).float())
    gradient = gradient.to(call.x.dtype)
    if call.scales is None:
        each = routed_product(*ExpertLinearCall(gradient, call.weight.mT, **routing))
    else:
        each = packed_backward(
            gradient, call.weight, call.scales, call.code_table, call.experts, call.group_ends
        )
    return each.sum(1) if each.dim() > call.x.dim() else each


def _sum_by_expert(call: ExpertLinearCall, rows: Tensor) -> Tensor:
    """A product with ones and zeros, since `index_add` does not repeat exactly on a GPU."""
    count = call.weight.shape[0]
    expert = torch.arange(count, device=rows.device)[:, None]
    if call.experts is not None:
        numbers = call.experts.flatten()
        return ((numbers == expert) | (numbers == expert - count)).float() @ rows
    assert call.group_ends is not None
    row = torch.arange(rows.shape[0], device=rows.device)
    return ((call.group_ends[:, None] <= row).sum(0) == expert).float() @ rows


routed_product = define("expert_linear", ExpertLinearCall, _fake, _backward)
packed_backward = define(
    "expert_linear_backward", PackedBackwardCall, _fake_backward, tags=(torch.Tag.cudagraph_unsafe,)
)


def expert_linear(
    x: Tensor,
    weight: Tensor,
    experts: Tensor | None = None,
    *,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    group_ends: Tensor | None = None,
    routing_weights: Tensor | None = None,
    swiglu: str | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_limit: float | None = None,
    swiglu_offset: float = 0.0,
    executor: str = "auto",
) -> Tensor:
    """Each row times the weight of its expert, which is neither copied nor expanded.

    x: [tokens, K], or [tokens, top, K] with a row for each pick. bf16, fp16 or float32.
    weight: [E, N, K] in x's type, with any strides. With `scales` [E, N, K / 32], it is MXFP4
        codes [E, N, K / 2], as for `mxfp4_linear`.
    experts: [tokens, top] or [tokens]. Negative numbers count from the end. A number out of range
        raises IndexError on the CPU, and gives a row of zeros on a GPU.
    bias: [E, N].
    group_ends: [E], in place of `experts`, for rows sorted by expert: `offs` of `grouped_mm`.
    routing_weights: [tokens, top]. The result is then the weighted sum of a token's rows.
    swiglu: "halves" or "interleaved", for where gate and up lie among the N columns. The result
        has N / 2: `gate * sigmoid(swiglu_alpha * gate) * (up + swiglu_offset)`, with gate at most
        `swiglu_limit`, and up within it on both sides.

    Returns [*experts.shape, N], or [tokens, N] with `routing_weights` or `group_ends`. Gradients
    reach x, the bias and the routing weights.
    """
    tensors = x, weight, scales, bias, None, experts, group_ends, routing_weights
    for name, given in zip(ExpertLinearCall._fields[:TENSORS], tensors, strict=True):
        if not (isinstance(given, Tensor) or (given is None and name not in ("x", "weight"))):
            raise TypeError(f"expert_linear: {name} is a {type(given).__name__}, not a tensor")
    check_policy("expert_linear", executor, "full")
    gate = swiglu, swiglu_alpha, swiglu_limit, swiglu_offset
    return direct.call(routed_product, tensors, *gate, None, executor)
