"""Turns a call into kernel launches. All but the addresses is worked out once for each layout."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from mla_fx.formats import BLOCK, as_bytes
from mla_fx.kernels.linear.tilings import Tiling
from mla_fx.lowering.device import Gpu
from mla_fx.lowering.layouts import Layout
from mla_fx.lowering.linear_problem import LinearProblem, describe
from mla_fx.lowering.registry import bucket
from mla_fx.lowering.torch import linear as torch_executor
from mla_fx.lowering.triton import linear_kernels
from mla_fx.lowering.triton.gemm_plan import GemmPlan, Schedule
from mla_fx.lowering.triton.linear import MOST_FUSED_ROWS, MOST_ROWS_BY_KERNEL
from mla_fx.ops.linear_call import LinearCall
from mla_fx.torch_internals import allocator


class Plan(GemmPlan):
    """A tiling of None expands the weight, and calls the vendor's GEMM."""

    name = "MXFP4 linears"

    def __init__(self, problem: LinearProblem, gpu: Gpu, search: bool) -> None:
        super().__init__(problem.device, gpu, search)
        p = self.problem = problem
        self.out_shape = (*p.x.shape[:-1], p.columns)
        self.new_out = allocator(self.out_shape, p.out_dtype, p.device)
        self.is_empty = 0 in (p.batch, p.rows, p.columns, p.depth)
        # None where the kernels cannot read the tensor as it lies, and get a contiguous copy.
        batched = len(p.codes.shape) == 3
        self.x_strides = _strides(p.x, batched, 16 // p.x.dtype.itemsize)
        self.codes_strides = _strides(p.codes, batched, 16)
        self.scales_strides = _strides(p.scales, batched, 1)
        self.bias_strides = (0, 0) if p.bias is None else (0, *p.bias.strides)[-2:]

    def tilings(self, gluon: bool) -> tuple[Tiling | None, ...]:
        p = self.problem
        fused = linear_kernels.candidate_tilings(p, self.gpu, gluon)
        if p.rows <= MOST_FUSED_ROWS or p.out_dtype != p.x.dtype:
            return fused
        if p.rows <= MOST_ROWS_BY_KERNEL.get(fused[0].kernel, 0):
            return fused[0], None, *fused[1:]
        return None, *fused

    def search_key(self) -> Hashable:
        p = self.problem
        return "linear", p.batch, bucket(p.rows), p.columns, p.depth, p.x.dtype, p.out_dtype

    def compile(self, tiling: Tiling | None) -> Schedule:
        p, arch = self.problem, self.gpu.arch
        if tiling is None:
            sizes = p.batch, p.depth, p.columns, p.depth, 1
            return Schedule(tiling, (linear_kernels.dequantize_launch(p, arch),), sizes)
        launches = [linear_kernels.product_launch(p, tiling, arch)]
        operands = new_partials = None
        if tiling.splits > 1:
            launches.append(linear_kernels.sum_launch(p, tiling, arch))
            size = linear_kernels.partial_sums(p, tiling)
            new_partials = allocator((size,), torch.float32, p.device)
        if tiling.kernel == "specialized":
            launches.append(linear_kernels.reorder_launch(p, tiling, arch))
            operands = linear_kernels.specialized_operands(p, tiling)
        sizes = p.batch, p.rows, p.columns, p.depth, tiling.steps(p.depth // BLOCK)
        return Schedule(tiling, tuple(launches), sizes, operands, new_partials)

    def run(self, call: LinearCall) -> Tensor:
        return torch_executor.run(self.problem, call) if self.is_empty else super().run(call)

    def launch(self, schedule: Schedule, call: LinearCall) -> Tensor:
        p = self.problem
        x, codes, scales, bias, table = call[:5]
        x_strides, codes_strides = self.x_strides, self.codes_strides
        scales_strides = self.scales_strides
        if x_strides is None or x.data_ptr() & 15:
            x, x_strides = _packed(x, p.rows)
        if codes_strides is None or codes.data_ptr() & 15:
            codes, codes_strides = _packed(as_bytes(codes), p.columns)
        # Scales are read in aligned words, and the last word must lie within the storage.
        if scales_strides is None or scales.untyped_storage().nbytes() & 3:
            scales, scales_strides = _packed(as_bytes(scales), p.columns)
        if table is not None:
            table = table.contiguous()

        stream = self.stream()
        numbers: Any = *schedule.sizes, *x_strides, *codes_strides, *scales_strides
        numbers += (*self.bias_strides, None, None, None, None)  # the last are for routed products
        inputs = self.pointers(x, codes, scales, bias, table)

        def start(number: int, out: Any, *more: Any) -> None:
            kernel, grid, constants = schedule.launches[number]
            kernel(grid, stream, (*inputs, out, *numbers), *more, *constants)

        if schedule.tiling is None:
            weight = x.new_empty(*codes.shape[:-1], p.depth)
            start(0, *self.pointers(weight))
            rows = x.reshape(p.batch, p.rows, p.depth)
            return torch_executor.vendor_product(rows, weight, bias).view(self.out_shape)
        out = self.new_out()
        partials = schedule.new_partials() if schedule.new_partials else out
        out_address, partials_address = self.pointers(out, partials)
        if (operands := schedule.operands) is None:
            start(0, partials_address)
        else:
            workspace = operands.new_workspace()
            reordered, product = operands.bind(
                schedule.launches[0], workspace.data_ptr(), inputs[1], codes_strides
            )
            start(-1, out_address, reordered)
            product(stream, (*inputs, partials_address, *numbers))
        if partials is not out:
            start(1, out_address, partials_address)
        return out

    def trial_call(self, tiling: Tiling) -> tuple[GemmPlan, LinearCall]:
        call = LinearCall(*trial_operands(tiling, tiling.rows - 1, self.device))
        return Plan(describe(call), self.gpu, search=False), call


def trial_operands(
    tiling: Tiling, rows: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    dice, columns = torch.Generator().manual_seed(0), 200
    blocks = tiling.splits * (tiling.stages + 2) * tiling.blocks - 1
    x = torch.randn(rows, blocks * BLOCK, generator=dice).bfloat16()
    codes = torch.randint(256, (columns, blocks * BLOCK // 2), generator=dice, dtype=torch.uint8)
    scales = torch.randint(121, 128, (columns, blocks), generator=dice, dtype=torch.uint8)
    scales[0, 0] = 130  # too large to fold
    return x.to(device), codes.to(device), scales.to(device)


def _strides(layout: Layout, batched: bool, multiple: int) -> tuple[int, int] | None:
    """Between matrices and between rows, if the rows are dense, evenly spaced and aligned."""
    *outer, (length, last) = zip(layout.shape, layout.strides, strict=True)
    matrices, matrix_stride = outer.pop(0) if batched else (1, 0)
    outer = [(size, stride) for size, stride in outer if size > 1]
    pairs = zip(outer, outer[1:], strict=False)  # noqa: RUF007
    even = all(stride == size * inner for (_, stride), (size, inner) in pairs)
    found = matrix_stride * (matrices > 1), outer[-1][1] if outer else 0
    aligned = found[0] % multiple == found[1] % multiple == 0
    return found if even and aligned and (last == 1 or length == 1) else None


def _packed(tensor: Tensor, rows: int) -> tuple[Tensor, tuple[int, int]]:
    """A contiguous copy in a storage of whole words, and its strides."""
    size, length = tensor.numel(), tensor.shape[-1]
    copy = tensor.new_empty(size + -size % 4)[:size].view(tensor.shape).copy_(tensor)
    return copy, (rows * length, length)
