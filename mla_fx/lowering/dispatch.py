"""The ops' implementations: each takes a call to its executor.

Without CUDA graphs this path costs more than a small kernel, so it is written for speed.
"""

import functools
import operator
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from mla_fx.kernels.common import trials
from mla_fx.lowering import attention_problem, linear_problem
from mla_fx.lowering.registry import PLANS_KEPT, planned
from mla_fx.ops import attention, linear, quantize
from mla_fx.ops.attention_call import AttentionCall, tensors_of
from mla_fx.ops.library import implement
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import Policy, policy_of

_KINDS = enumerate(AttentionCall.__annotations__.values())
_all_but_tensors = operator.itemgetter(
    *(n for n, kind in _KINDS if kind not in (Tensor, Tensor | None))
)


@functools.lru_cache(maxsize=PLANS_KEPT)
def launches_seen(signature: Hashable) -> list[Any]:
    """A place for the launches of such calls. They own no device memory, so eviction is safe."""
    return []


def _attention(*args: Any) -> tuple[Tensor, Tensor]:
    """Layouts that have run before go straight to their launches, where the plan gives any."""
    call = AttentionCall(*args)
    addresses: list[int | None] = []
    signature: list[Hashable] = [_all_but_tensors(call), call[0].get_device()]
    for tensor in tensors_of(call):
        if tensor is None:
            addresses.append(None)
            signature.append(None)
        else:
            addresses.append(address := tensor.data_ptr())
            signature.append((tensor.dtype, tensor.shape, tensor.stride(), address & 15))
    if call.latent_scale is not None and call.rope_scale is not None:
        signature.append(call.latent_scale.data_ptr() == call.rope_scale.data_ptr())
    seen = launches_seen(tuple(signature))
    if seen:
        return seen[0].start(call, addresses)
    executor, plan = planned("attention", attention_problem.describe(call), policy_of(call))
    if not hasattr(plan, "launches") or (launches := plan.launches(call)) is None:
        return executor.run(plan, call)
    if not trials.is_capturing(launches.device):  # else a later call can search and try
        seen.append(launches)
    return launches.start(call, addresses)


def _linear(*args: Any) -> Tensor:
    call = LinearCall(*args)
    executor, plan = planned("linear", linear_problem.describe(call), policy_of(call))
    return executor.run(plan, call)


def _quantize(*args: Any) -> tuple[Tensor, Tensor]:
    call = quantize.QuantizeCall(*args)
    quantize.check(call)
    executor, plan = planned("quantize", call.weight.device, Policy())
    return executor.run(plan, call)


implement(attention.attention, _attention)
implement(linear.linear, _linear)
implement(quantize.quantize, _quantize)
