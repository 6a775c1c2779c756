"""What executors may know of a call when they plan: no tensor, and no tensor's values."""

import functools
import math
from typing import NamedTuple

import torch

from mla_fx.lowering.registry import PLANS_KEPT
from mla_fx.ops.linear_call import Layout, LinearCall, check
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
    """Runs at every call, but checks the arguments only once for each layout."""
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in call[:5]]
    return _describe(call.out_dtype, call.quantized_activations, *layouts)


@functools.lru_cache(maxsize=PLANS_KEPT)
def _describe(out_dtype: torch.dtype | None, quantized: bool, *plain: tuple) -> LinearProblem:
    x, codes, scales = (Layout(*layout) for layout in plain[:3])
    bias, table = (None if layout is None else Layout(*layout) for layout in plain[3:])
    out_dtype = as_the_graph_named_it(out_dtype)
    check(x, codes, scales, bias, table, out_dtype)
    batch = math.prod(codes.shape[:-2])
    rows = x.shape[1] if len(codes.shape) == 3 else math.prod(x.shape[:-1])
    sizes = batch, rows, codes.shape[-2], x.shape[-1]
    tensors = x, codes, scales, bias, table
    return LinearProblem(x.device, *sizes, *tensors, out_dtype or x.dtype, quantized)
