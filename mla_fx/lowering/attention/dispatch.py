"""Takes a call to its executor. Layouts that Triton has run before go straight to their launches.

Without CUDA graphs this path costs more than a small kernel, so it is written for speed.
"""

import functools
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from mla_fx.kernels.common import trials
from mla_fx.lowering.attention import triton_executor
from mla_fx.lowering.attention.call import AttentionCall, tensors_of
from mla_fx.lowering.attention.problem import describe
from mla_fx.lowering.executor import PLANS_KEPT, Policy, planned

_FIELDS = len(AttentionCall._fields)
_NUMBERS = slice(AttentionCall._fields.index("scale"), AttentionCall._fields.index("visible"))


@functools.lru_cache(maxsize=PLANS_KEPT)
def launches_seen(signature: Hashable) -> list[Any]:
    """A place for the launches of such calls. They own no device memory, so eviction is safe."""
    return []


def run(*args: Any) -> tuple[Tensor, Tensor]:
    call, policy = AttentionCall(*args[:_FIELDS]), args[_FIELDS:]
    addresses: list[int | None] = []
    signature: list[Hashable] = [call.requests, call[_NUMBERS], policy, call[0].get_device()]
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
    executor, plan = planned("attention", describe(call), Policy(*policy))
    if executor is not triton_executor or (launches := plan.launches(call)) is None:
        return executor.run(plan, call)
    if not trials.is_capturing(launches.device):  # else a later call can search and try
        seen.append(launches)
    return launches.start(call, addresses)
