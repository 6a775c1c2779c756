"""Compiles the kernels of a routed product. This needs no GPU."""

import math

import torch
from triton import next_power_of_2

from mla_fx.formats import BLOCK
from mla_fx.kernels.common.launch import Value, pointer
from mla_fx.kernels.linear.arguments import Arguments, Features, Gate, Routing
from mla_fx.kernels.linear.routed_tilings import RoutedShape, routed_tilings
from mla_fx.kernels.linear.routing import routing_kernel, weighted_sum_kernel
from mla_fx.kernels.linear.tilings import Tiling
from mla_fx.lowering.device import Gpu
from mla_fx.lowering.experts_problem import ExpertsProblem
from mla_fx.lowering.layouts import has_aligned_rows
from mla_fx.lowering.registry import bucket
from mla_fx.lowering.triton.experts import MOST_SORTED_EXPERTS, weight_order
from mla_fx.lowering.triton.linear_kernels import Launch, gemm_launch, pdl_launch

_SUM_COLUMNS = 1024
_SIZE, _STRIDE = Value("i32"), Value("i64")


def shape_of(problem: ExpertsProblem) -> RoutedShape:
    given = problem.layouts
    (experts, columns, _), blocks = given.weight.shape, -(-given.x.shape[-1] // BLOCK)
    rows, is_packed = bucket(problem.tokens * problem.top), given.scales is not None
    itemsize, order = given.x.dtype.itemsize, weight_order(problem)
    return RoutedShape(experts, rows, columns, blocks, itemsize, is_packed, order)


def candidate_tilings(problem: ExpertsProblem, gpu: Gpu, gluon: bool) -> tuple[Tiling, ...]:
    if (scales := problem.layouts.scales) is not None:
        # The pipelined kernel reads scales in aligned words, and must not pass their end.
        last = sum((size - 1) * stride for size, stride in zip(*scales[:2], strict=True))
        gluon &= weight_order(problem) == "k" and (scales.misalignment + last) % 4 == 3
    return routed_tilings(shape_of(problem), *gpu, gluon)


def sorts(problem: ExpertsProblem, tiling: Tiling) -> bool:
    """Rows that fit one tile need no kernel for that."""
    if problem.layouts.group_ends is not None:
        return True
    rows, experts = problem.tokens * problem.top, problem.layouts.weight.shape[0]
    return rows > tiling.rows and experts <= MOST_SORTED_EXPERTS


def row_tiles(problem: ExpertsProblem, tiling: Tiling) -> int:
    """The most that any routing needs. The rows without an expert are a group too."""
    rows, groups = problem.tokens * problem.top, problem.layouts.weight.shape[0] + 1
    if not sorts(problem, tiling):
        return rows
    return min(rows, (rows + groups * (tiling.rows - 1)) // tiling.rows)


def routing_launch(problem: ExpertsProblem, tiling: Tiling, arch: str) -> Launch:
    rows, experts = problem.tokens * problem.top, problem.layouts.weight.shape[0]
    chunk, warps = (256, 4) if rows <= 256 else (1024, 8) if rows <= 2048 else (4096, 16)
    declared = _declare_routing(problem, is_sorted=True), _SIZE, _SIZE
    bins, is_grouped = max(next_power_of_2(experts), 64), problem.layouts.experts is None
    constants, grid = (tiling.rows, bins, chunk, is_grouped), (experts + 1, 1)
    return pdl_launch(routing_kernel, declared, constants, grid, problem.device, arch, warps)


def product_launch(problem: ExpertsProblem, tiling: Tiling, arch: str) -> Launch:
    given, order = problem.layouts, weight_order(problem)
    x, is_packed = given.x, given.scales is not None
    vector = 16 // x.dtype.itemsize
    is_aligned = x.shape[-1] % vector == 0
    x_stride = Value("i64", vector if is_aligned else 1)
    weight_stride = Value("i64", 16 // given.weight.dtype.itemsize if order else 1)
    layout = problem.swiglu and problem.swiglu.layout
    has = Features(
        k_strides=order != "k",
        scale_words=tiling.kernel != "portable" and has_aligned_rows(given.scales, 4),
        routing=True,
        sorted_rows=sorts(problem, tiling),
        gate=layout is not None,
        interleaved_gate=layout == "interleaved",
        gate_run=tiling.columns // 2 if (order, layout) == ("n", "halves") else 1,
    )
    declared = Arguments(
        x=pointer(x.dtype, 16),
        weight=pointer(given.weight.dtype, 16 if order else 1),
        scales=pointer(torch.uint8, 1) if is_packed else None,
        bias=given.bias and pointer(given.bias.dtype, 1),
        table=given.code_table and pointer(given.code_table.dtype, 1),
        out=pointer(problem.out_dtype, 16),
        batch=_SIZE,
        rows=_SIZE,
        columns=_declare_columns(problem),
        depth=Value("i32", BLOCK if is_packed else vector if is_aligned else 1),
        steps=_SIZE,
        x_batch_stride=None,
        x_stride=x_stride,
        weight_batch_stride=weight_stride,
        weight_stride=1 if order == "n" else weight_stride,
        scales_batch_stride=_STRIDE,
        scales_stride=_STRIDE,
        bias_batch_stride=_STRIDE,
        bias_stride=_STRIDE,
        k_strides=(weight_stride, _STRIDE),
        routing=_declare_routing(problem, has.sorted_rows)._replace(x_pick_stride=x_stride),
        gate=Gate(*[Value("fp32")] * 3) if has.gate else None,
        has=has,
    )
    grid = row_tiles(problem, tiling) * -(-given.weight.shape[1] // tiling.columns), 1
    entries = math.prod(given.code_table.shape) if given.code_table else 0
    return gemm_launch(declared, tiling, entries, grid, problem.device, arch)


def sum_launch(problem: ExpertsProblem, arch: str) -> Launch:
    rows, weights = pointer(problem.out_dtype, 16), problem.layouts.routing_weights
    declared = rows, pointer(weights.dtype, 1), rows, _declare_columns(problem), (_STRIDE,) * 2
    grid = problem.tokens * -(-problem.out_shape[-1] // _SUM_COLUMNS), 1
    constants = problem.top, _SUM_COLUMNS
    return pdl_launch(weighted_sum_kernel, declared, constants, grid, problem.device, arch)


def _declare_columns(problem: ExpertsProblem) -> Value:
    return Value("i32", 1 if problem.out_shape[-1] % 8 else 8)


def _declare_routing(problem: ExpertsProblem, is_sorted: bool) -> Routing:
    choices = problem.layouts.experts or problem.layouts.group_ends
    table = pointer(torch.int32, 4) if is_sorted else None
    # As a constant, `top` costs a multiplication for each row instead of a division.
    return Routing(pointer(choices.dtype, 1), table, table, _SIZE, problem.top, *[_STRIDE] * 3)
