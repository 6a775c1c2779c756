"""What executors plan a linear for."""

import math
from typing import NamedTuple

import torch

from mla_fx.lowering.layouts import Layout, layouts_of
from mla_fx.ops.linear_call import LinearCall, check
from mla_fx.torch_internals import as_the_graph_named_it


class LinearProblem(NamedTuple):
    device: torch.device
    batch: int  # 1 unless the weights are batched
    rows: int  # M
    columns: int  # N
    depth: int  # K
    x: Layout
    codes: Layout
    scales: Layout
    bias: Layout | None
    code_table: Layout | None
    out_dtype: torch.dtype
    quantized_activations: bool


def describe(call: LinearCall) -> LinearProblem:
    check(call)
    x, codes = call.x, call.codes
    rows = x.shape[1] if codes.dim() == 3 else math.prod(x.shape[:-1])
    sizes = math.prod(codes.shape[:-2]), rows, codes.shape[-2], x.shape[-1]
    out_dtype = as_the_graph_named_it(call.out_dtype) or x.dtype
    return LinearProblem(
        x.device, *sizes, *layouts_of(call)[:5], out_dtype, call.quantized_activations
    )  # type: ignore[call-arg]
