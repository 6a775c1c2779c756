"""Turns a routed product into up to three launches: the sort, the GEMM and the weighted sum."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from mla_fx.formats import BLOCK
from mla_fx.kernels.linear.tilings import Tiling
from mla_fx.lowering.device import Gpu
from mla_fx.lowering.experts_problem import ExpertsProblem, describe
from mla_fx.lowering.layouts import Layout, has_aligned_rows
from mla_fx.lowering.triton import experts_kernels as kernels
from mla_fx.lowering.triton.gemm_plan import GemmPlan, Schedule
from mla_fx.lowering.triton.linear_launch import trial_operands
from mla_fx.ops.experts_call import ExpertLinearCall
from mla_fx.torch_internals import allocator


class Plan(GemmPlan):
    name = "routed experts"

    def __init__(self, problem: ExpertsProblem, gpu: Gpu, search: bool) -> None:
        super().__init__(problem.device, gpu, search)
        p, given = problem, problem.layouts
        self.problem, self.rows, depth = p, p.tokens * p.top, given.x.shape[-1]
        self.new_out = allocator(p.out_shape, p.out_dtype, p.device)
        self.new_picks = allocator((self.rows, p.out_shape[-1]), p.out_dtype, p.device)
        self.is_empty = 0 in (self.rows, p.out_shape[-1])
        self.copies_x = not has_aligned_rows(given.x)
        x_stride, x_pick_stride, _ = _strides(given.x)
        if len(given.x.shape) == 2:
            x_stride, x_pick_stride = depth if self.copies_x else x_stride, 0
        elif self.copies_x:
            x_stride, x_pick_stride = p.top * depth, depth
        weight, scales, bias = map(_strides, (given.weight, given.scales, given.bias))
        self.strides = 0, x_stride, *weight[:2], *scales[:2], *bias[:2], (weight[2], scales[2])
        choices = _strides(given.experts or given.group_ends)
        self.routing_numbers = p.top, *choices[:2], x_pick_stride
        self.gate = p.swiglu and p.swiglu[1:]

    def tilings(self, gluon: bool) -> tuple[Tiling, ...]:
        return kernels.candidate_tilings(self.problem, self.gpu, gluon)

    def search_key(self) -> Hashable:
        return "expert_linear", *kernels.shape_of(self.problem), self.problem.out_dtype

    def compile(self, tiling: Tiling) -> Schedule:
        p, arch, given = self.problem, self.gpu.arch, self.problem.layouts
        launches = [kernels.product_launch(p, tiling, arch)]
        if is_sorted := kernels.sorts(p, tiling):
            launches.insert(0, kernels.routing_launch(p, tiling, arch))
        if given.routing_weights is not None:
            launches.append(kernels.sum_launch(p, arch))
        steps = tiling.steps(kernels.shape_of(p).blocks)
        sizes = given.weight.shape[0], self.rows, p.out_shape[-1], given.x.shape[-1], steps
        return Schedule(tiling, tuple(launches), (is_sorted * kernels.row_tiles(p, tiling), *sizes))

    def run(self, call: ExpertLinearCall) -> Tensor:
        if self.is_empty:
            return call.x.new_zeros(self.problem.out_shape, dtype=self.problem.out_dtype)
        return super().run(call)

    def launch(self, schedule: Schedule, call: ExpertLinearCall) -> Tensor:
        x, weight, scales, bias, table, experts, group_ends, routing_weights = call[:8]
        stream, launches = self.stream(), iter(schedule.launches)
        sorted_tiles, *sizes = schedule.sizes

        def start(*args: Any) -> None:
            kernel, grid, constants = next(launches)
            kernel(grid, stream, *args, *constants)

        if self.copies_x:
            x = x.clone(memory_format=torch.contiguous_format)
        if table is not None:
            table = table.contiguous()
        tile_experts = tile_rows = None
        if sorted_tiles:
            tile_experts = x.new_empty(sorted_tiles, dtype=torch.int32)
            tile_rows = x.new_empty(sorted_tiles * schedule.tiling.rows, dtype=torch.int32)
        tables = group_ends if experts is None else experts, tile_experts, tile_rows
        routing = *self.pointers(*tables), sorted_tiles, *self.routing_numbers
        if sorted_tiles:
            start(routing, self.rows, len(weight))

        picks = self.new_out() if routing_weights is None else self.new_picks()
        pointers = self.pointers(x, weight, scales, bias, table, picks)
        start((*pointers, *sizes, *self.strides, routing, self.gate, None))
        if routing_weights is None:
            return picks
        out = self.new_out()
        start(*self.pointers(picks, routing_weights, out), out.shape[1], routing_weights.stride())
        return out

    def trial_call(self, tiling: Tiling) -> tuple[GemmPlan, ExpertLinearCall]:
        rows, count = 2 * tiling.rows + 3, 2
        x, codes, scales = trial_operands(tiling, rows, self.device)
        experts = (torch.arange(rows, device=self.device) % 3 == 0).long()
        codes, scales = (tensor.unflatten(0, (count, -1)) for tensor in (codes, scales))
        call = ExpertLinearCall(x / BLOCK, codes, scales, experts=experts, swiglu="halves")
        return Plan(describe(call), self.gpu, search=False), call


def _strides(layout: Layout | None) -> tuple[int, ...]:
    """Three, with zero for a dimension that is absent or of size 1."""
    pairs = [] if layout is None else zip(layout.shape, layout.strides, strict=True)
    return (*(stride * (size > 1) for size, stride in pairs), 0, 0, 0)[:3]
