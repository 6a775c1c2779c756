"""Turns a call into kernel launches. All but the addresses is worked out once for each layout."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_fx.formats import BLOCK, as_bytes
from mla_fx.kernels.common import trials
from mla_fx.kernels.linear.tilings import Tiling
from mla_fx.lowering.device import Gpu
from mla_fx.lowering.linear_problem import LinearProblem, describe
from mla_fx.lowering.registry import bucket
from mla_fx.lowering.torch import linear as torch_executor
from mla_fx.lowering.triton import autotune, linear_kernels
from mla_fx.lowering.triton.linear import MOST_FUSED_ROWS
from mla_fx.ops.linear_call import Layout, LinearCall
from mla_fx.torch_internals import allocator
from mla_fx.torch_internals.names import current_gpu, current_raw_stream

TILINGS_SEARCHED = 8


class Schedule(NamedTuple):
    tiling: Tiling | None  # None: dequantize, and call the vendor's GEMM
    launches: tuple[linear_kernels.Launch, ...]
    sizes: tuple[int, ...]


class Plan:
    def __init__(self, problem: LinearProblem, gpu: Gpu, search: bool) -> None:
        p = self.problem = problem
        self.gpu = gpu
        self.search = search
        self.schedule: Schedule | None = None
        self.out_shape = (*p.x.shape[:-1], p.columns)
        self.new_out = allocator(self.out_shape, p.out_dtype, p.device)
        self.is_empty = 0 in (p.batch, p.rows, p.columns, p.depth)
        # None where the kernels cannot read the tensor as it lies, and get a contiguous copy.
        batched = len(p.codes.shape) == 3
        self.x_strides = _strides(p.x, batched, 16 // p.x.dtype.itemsize)
        self.codes_strides = _strides(p.codes, batched, 16)
        self.scales_strides = _strides(p.scales, batched, 1)
        self.bias_strides = (0, 0) if p.bias is None else (0, *p.bias.strides)[-2:]

    def candidates(self) -> list[Tiling | None]:
        """Best first. Only a search needs more than one."""
        p, count = self.problem, TILINGS_SEARCHED if self.search else 1
        expands = p.rows > MOST_FUSED_ROWS and p.out_dtype == p.x.dtype
        fused = linear_kernels.candidate_tilings(p, self.gpu, gluon=True)[: count - expands]
        if not all(map(self._is_usable, fused)):
            fused = linear_kernels.candidate_tilings(p, self.gpu, gluon=False)[: len(fused)]
        return [None, *fused] if expands else list(fused)

    def _is_usable(self, tiling: Tiling) -> bool:
        if tiling.kernel == "portable":
            return True
        name = f"the Gluon kernel for MXFP4 linears ({tiling.kernel})"
        subject = trials.Subject(name, "the portable one", "linear")
        place = trials.Place(self.problem.device, self.gpu.arch)
        trial = functools.partial(_try_tiling, tiling, self.gpu, place.device)
        return trials.tuned(subject, place, trial, lambda: self.prepare(tiling)) is not None

    def prepare(self, tiling: Tiling | None) -> Schedule:
        """Compiles the kernels, and loads them onto the current device."""
        p, arch, blocks = self.problem, self.gpu.arch, self.problem.depth // BLOCK
        if tiling is None:
            launches = [linear_kernels.dequantize_launch(p, arch)]
            sizes = p.batch, p.depth, p.columns, blocks, 1
        else:
            launches = [linear_kernels.product_launch(p, tiling, arch)]
            if tiling.splits > 1:
                launches.append(linear_kernels.sum_launch(p, tiling.splits, arch))
            sizes = p.batch, p.rows, p.columns, blocks, tiling.steps(blocks)
        for launch in launches:
            launch.kernel.load()
        return Schedule(tiling, tuple(launches), sizes)

    def run(self, call: LinearCall) -> Tensor:
        device = self.problem.device
        if self.is_empty:
            return torch_executor.run(self.problem, call)
        if device.type == "cuda" and device.index != current_gpu():
            with torch.cuda.device(device):
                return self.run(call)
        return self.launch(self.schedule or self._choose(call), call)

    def _choose(self, call: LinearCall) -> Schedule:
        candidates = self.candidates()
        best: int | None = 0
        if self.search:
            p = self.problem
            kind = p.batch, bucket(p.rows), p.columns, p.depth, p.x.dtype, p.out_dtype
            best = autotune.fastest(
                ("linear", *kind),
                candidates,
                lambda tiling: self.launch(self.prepare(tiling), call),
                p.device,
            )
        schedule = self.prepare(candidates[best or 0])
        if not trials.is_capturing(self.problem.device):  # else a later call can search and try
            self.schedule = schedule
        return schedule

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

        inputs: Any = x, codes, scales, bias, table
        address: Any = _itself
        stream = 0
        if p.device.type == "cuda":
            address, stream = Tensor.data_ptr, current_raw_stream(p.device.index)
            inputs = [None if tensor is None else address(tensor) for tensor in inputs]
        numbers = *schedule.sizes, *x_strides, *codes_strides, *scales_strides, *self.bias_strides

        def start(number: int, out: Tensor, *more: Any) -> Tensor:
            kernel, grid, constants = schedule.launches[number]
            kernel(grid, stream, (*inputs, address(out), *numbers), *more, *constants)
            return out

        if schedule.tiling is None:
            weight = start(0, x.new_empty(*codes.shape[:-1], p.depth))
            rows = x.reshape(p.batch, p.rows, p.depth)
            return torch_executor.vendor_product(rows, weight, bias).view(self.out_shape)
        out = self.new_out()
        if schedule.tiling.splits == 1:
            return start(0, out)
        size = schedule.tiling.splits * p.batch * p.rows * p.columns
        partials = start(0, torch.empty(size, dtype=torch.float32, device=p.device))
        return start(1, out, address(partials))


def _try_tiling(tiling: Tiling, gpu: Gpu, device: torch.device) -> None:
    """Against the portable kernel, with sizes off the tile and more steps than stages."""
    dice, columns = torch.Generator().manual_seed(0), 200
    blocks = tiling.splits * (tiling.stages + 2) * tiling.blocks - 1
    tensors = (
        torch.randn(tiling.rows - 1, blocks * BLOCK, generator=dice).bfloat16(),
        torch.randint(256, (columns, blocks * BLOCK // 2), generator=dice, dtype=torch.uint8),
        torch.randint(121, 128, (columns, blocks), generator=dice, dtype=torch.uint8),
    )
    call = LinearCall(*[tensor.to(device) for tensor in tensors])  # type: ignore[arg-type]
    plan = Plan(describe(call), gpu, search=False)
    portable = linear_kernels.candidate_tilings(plan.problem, gpu, gluon=False)[0]
    trials.require_agreement(*(plan.launch(plan.prepare(t), call) for t in (tiling, portable)))


def _itself(tensor: Tensor) -> Tensor:
    return tensor  # the interpreter takes tensors for pointers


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
