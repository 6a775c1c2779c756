"""Compiles the linear kernels for a problem. This needs no GPU."""

import math
from typing import Any, NamedTuple

import torch

from mla_fx.formats import BLOCK
from mla_fx.kernels.common.launch import Value, compiled, pointer
from mla_fx.kernels.linear.arguments import Arguments, Features
from mla_fx.kernels.linear.portable import add_splits_kernel, dequantize_kernel, portable_kernel
from mla_fx.kernels.linear.reordering import reorder_kernel
from mla_fx.kernels.linear.tilings import Shape, Tiling, tilings
from mla_fx.lowering.device import Gpu, cuda_arch
from mla_fx.lowering.layouts import has_aligned_rows
from mla_fx.lowering.linear_problem import LinearProblem
from mla_fx.lowering.registry import bucket

_SUM_COLUMNS = 1024
_DEQUANTIZE = Tiling("portable", rows=8 * BLOCK, columns=16, blocks=8, warps=4)


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int]
    constants: tuple[None, ...]  # the launcher wants something in each constant's place


def shape_of(problem: LinearProblem) -> Shape:
    return Shape(problem.batch, bucket(problem.rows), problem.columns, problem.depth // BLOCK)


def candidate_tilings(problem: LinearProblem, gpu: Gpu, gluon: bool) -> tuple[Tiling, ...]:
    return tilings(shape_of(problem), *gpu, problem.x.dtype.itemsize, gluon)


def product_launch(problem: LinearProblem, tiling: Tiling, arch: str) -> Launch:
    """With splits, it writes float32 sums without the bias, and `sum_launch` must follow."""
    p, t = problem, tiling
    declared = _declare(p, p.out_dtype) if t.splits == 1 else _declare(p, torch.float32, bias=False)
    grid = t.ctas(p.batch, p.rows, p.columns), t.splits
    if t.kernel in ("mma", "wgmma"):
        declared = declared._replace(has=_features(p))
    if t.kernel != "specialized":
        return gemm_launch(declared, t, _entries(p), grid, p.device, arch)

    from mla_fx.kernels.linear.specialized import specialized_kernel

    # Every thread starts with `each` registers, and the copying warp's group hands on all but 40.
    groups = t.columns // 64
    each = 512 // (groups + 1) // 8 * 8
    registers = each + (each - 40) // groups // 8 * 8
    constants = t.rows, groups, t.blocks // 4, t.stages, _entries(p), t.splits > 1, registers
    options = {"num_warps": 4, "maxnreg": each, **_pdl_option(arch)}
    arguments = declared, *specialized_operands(p, t).declare()
    return _launch(specialized_kernel, arguments, constants, grid, p.device, arch, options)


def specialized_operands(problem: LinearProblem, tiling: Tiling) -> Any:
    from mla_fx.lowering.triton.linear_operands import Operands  # which imports Gluon

    return Operands(problem, tiling)


def reorder_launch(problem: LinearProblem, tiling: Tiling, arch: str) -> Launch:
    """It precedes the specialized kernel."""
    p, operands = problem, specialized_operands(problem, tiling)
    unused = dict.fromkeys(("bias", "table", "out"))
    declared = _declare(p, p.out_dtype)._replace(has=_features(p), **unused), operands.declare()[0]
    return pdl_launch(reorder_kernel, declared, (), (operands.reorder_ctas, 1), p.device, arch)


def gemm_launch(
    declared: Arguments,
    tiling: Tiling,
    table_entries: int,
    grid: tuple[int, int],
    device: torch.device,
    arch: str,
) -> Launch:
    t, options = tiling, {"num_warps": tiling.warps, **_pdl_option(arch)}
    if t.kernel == "portable":
        constants: tuple = t.rows, t.columns, t.blocks, table_entries, cuda_arch(arch)
        constants += (arch == "interpreter",)
        options["num_stages"] = t.stages
        return _launch(portable_kernel, (declared,), constants, grid, device, arch, options)

    from mla_fx.kernels.linear.pipelined import pipelined_kernel

    constants = t.rows, t.columns, t.blocks, t.stages, t.kernel == "wgmma"
    constants += table_entries, _has_pdl(arch)
    if t.kernel == "mma" and t.stages * t.step_bytes > 128 * 1024:
        options["maxnreg"] = 255  # else ptxas may spill, to make room for a CTA that cannot fit
    return _launch(pipelined_kernel, (declared,), constants, grid, device, arch, options)


def pdl_launch(
    function: Any,
    declared: tuple,
    constants: tuple,
    grid: tuple[int, int],
    device: torch.device,
    arch: str,
    warps: int = 4,
) -> Launch:
    """For a small kernel whose last constant says whether it has PDL."""
    options = {"num_warps": warps, **_pdl_option(arch)}
    return _launch(function, declared, (*constants, _has_pdl(arch)), grid, device, arch, options)


def partial_sums(problem: LinearProblem, tiling: Tiling) -> int:
    """How many the splits write. The specialized kernel's fragments pad the rows and columns."""
    p = problem
    return tiling.splits * p.batch * (p.rows + -p.rows % 8) * (p.columns + -p.columns % 64)


def sum_launch(problem: LinearProblem, tiling: Tiling, arch: str) -> Launch:
    p, splits = problem, tiling.splits
    declared = _declare(p, p.out_dtype), pointer(torch.float32, 16)
    if tiling.kernel == "specialized":
        from mla_fx.kernels.linear.fragments import add_fragments_kernel

        grid = p.batch * -(-p.rows // 8), -(-p.columns // 128)
        return pdl_launch(add_fragments_kernel, declared, (splits, 128), grid, p.device, arch)
    grid = p.batch * p.rows, -(-p.columns // _SUM_COLUMNS)
    return pdl_launch(add_splits_kernel, declared, (splits, _SUM_COLUMNS), grid, p.device, arch)


def dequantize_launch(problem: LinearProblem, arch: str) -> Launch:
    p, t = problem, _DEQUANTIZE
    grid = t.ctas(p.batch, p.depth, p.columns), 1
    declared, constants = (_declare(p, p.x.dtype, bias=False),), (t.columns, t.blocks, _entries(p))
    return _launch(dequantize_kernel, declared, constants, grid, p.device, arch, {})


def _features(problem: LinearProblem) -> Features:
    return Features(scale_words=has_aligned_rows(problem.scales, 4))


def _entries(problem: LinearProblem) -> int:
    return 0 if problem.code_table is None else math.prod(problem.code_table.shape)


def _has_pdl(arch: str) -> bool:
    """Whether a kernel may start while the one before it ends."""
    return cuda_arch(arch) >= 90


def _pdl_option(arch: str) -> dict[str, Any]:
    return {"launch_pdl": True} if _has_pdl(arch) else {}  # AMD's compiler has no such option


def _declare(p: LinearProblem, out_dtype: torch.dtype, bias: bool = True) -> Arguments:
    size, x_stride = Value("i32"), Value("i64", 16 // p.x.dtype.itemsize)
    return Arguments(
        x=pointer(p.x.dtype, 16),
        weight=pointer(torch.uint8, 16),
        scales=pointer(torch.uint8, 1),
        bias=pointer(p.bias.dtype, 1) if bias and p.bias is not None else None,
        table=None if p.code_table is None else pointer(p.code_table.dtype, 1),
        out=pointer(out_dtype, 16),
        batch=size,
        rows=size,
        columns=Value("i32", 1 if p.columns % 8 else 8),
        depth=Value("i32", BLOCK),
        steps=size,
        x_batch_stride=x_stride,
        x_stride=x_stride,
        weight_batch_stride=Value("i64", 16),
        weight_stride=Value("i64", 16),
        scales_batch_stride=Value("i64"),
        scales_stride=Value("i64"),
        bias_batch_stride=Value("i64"),
        bias_stride=Value("i64"),
    )


def _launch(
    function: Any,
    declared: tuple,
    constants: tuple,
    grid: tuple[int, int],
    device: torch.device,
    arch: str,
    options: dict[str, Any],
) -> Launch:
    kernel = compiled(function, declared + constants, device, arch, **options)
    return Launch(kernel, grid, (None,) * len(constants))
