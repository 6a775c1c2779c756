"""What executors may know of a routed product when they plan."""

import math
from typing import Any, NamedTuple

import torch

from mla_fx.lowering.layouts import layouts_of
from mla_fx.ops.experts_call import ExpertLinearCall, Swiglu, check, out_shape, swiglu_of
from mla_fx.torch_internals import as_the_graph_named_it


class ExpertsProblem(NamedTuple):
    device: torch.device
    tokens: int
    top: int  # rows for each token
    layouts: Any  # the `ExpertLinearCall`, with a `Layout` for each tensor
    swiglu: Swiglu | None
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype


def describe(call: ExpertLinearCall) -> ExpertsProblem:
    call = call._replace(out_dtype=as_the_graph_named_it(call.out_dtype))
    check(call)
    x, top = call.x, 1 if call.experts is None else math.prod(call.experts.shape[1:])
    results = out_shape(call), call.out_dtype or x.dtype
    return ExpertsProblem(x.device, x.shape[0], top, layouts_of(call), swiglu_of(call), *results)
