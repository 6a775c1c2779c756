"""Compiles the attention kernels for a problem and for the layout of its tensors."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments, Results, Sizes, Tensors, Tiling, Variant
from mla_fx.kernels.attention.attend import attention_kernel
from mla_fx.kernels.attention.combine import combine_kernel
from mla_fx.kernels.attention.schedule import schedule_kernel
from mla_fx.kernels.attention.tilings import MANY_REQUESTS, Workload
from mla_fx.kernels.common.launch import Value, compiled, pointer
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.device import Gpu, cuda_arch

FORMATS = {torch.float8_e4m3fn: "e4m3fn", torch.float8_e4m3fnuz: "e4m3fnuz", torch.uint8: "mxfp4"}
LARGEST_CONSTANT_STRIDE = 2048  # a larger stride between slots may grow with a size


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int  # the address modulo 16


class Kernels(NamedTuple):
    variant: Variant
    schedule: Any  # None if the shapes fix the work
    attend: Any
    combine: Any


def _alignment(layout: Layout) -> int:
    """In bytes, of the start of every row."""
    offsets = zip(layout.shape[:-1], layout.strides[:-1], strict=True)
    strides = [stride * layout.dtype.itemsize for size, stride in offsets if size > 1]
    return math.gcd(16, layout.misalignment, *strides)


def _word_bits(problem: AttentionProblem, layouts: Tensors) -> int:
    if problem.cache_dtype not in FORMATS:
        return 0
    pools = [pool for pool in (layouts.latent, layouts.rope) if pool is not None]
    whole = all(p.strides[2] == 1 and p.shape[2] % 2 == _alignment(p) % 2 == 0 for p in pools)
    return 16 if whole else 8


def declare(problem: AttentionProblem, layouts: Tensors) -> tuple[Arguments, Tensors]:
    """What the kernels may assume of their arguments, and the strides to pass."""
    word_bytes = _word_bits(problem, layouts) // 8
    pointers: list[Any] = []
    declared_strides: list[Any] = []
    given_strides: list[Any] = []
    for name, layout in zip(Tensors._fields, layouts, strict=True):
        if layout is None:
            for found in pointers, declared_strides, given_strides:
                found.append(None)
            continue
        unit, strides = layout.dtype.itemsize, list(layout.strides)
        # Only the tensors that are read in wide loads are specialised on their alignment.
        wide = len(strides) == 3
        alignment = _alignment(layout) if wide else unit
        if name in ("latent", "rope") and word_bytes == 2:
            unit, strides = 2, [strides[0] // 2, strides[1] // 2, 1]
        declared: list[Any] = [Value("i64", alignment // unit)] * (len(strides) - 1)
        may_broadcast = name == "row_scale"  # other tensors never do in their last dimension
        declared.append(1 if strides[-1] == 1 and not may_broadcast else Value("i64"))
        if wide and not name.startswith("q_") and strides[2] == 1:
            # A constant turns a thread's addresses in a tile into offsets from one of them.
            # In a [length, batch, width] cache it would change with the batch.
            spans_pages = layout.shape[0] > 1 and 0 < strides[0] < strides[1]
            if strides[1] <= LARGEST_CONSTANT_STRIDE and not spans_pages:
                declared[1] = strides[1]
        pointers.append(pointer(layout.dtype, alignment))
        declared_strides.append(tuple(declared))
        broadcast = zip(layout.shape, strides, strict=True)
        given_strides.append(tuple(stride if size > 1 else 0 for size, stride in broadcast))
    sizes = Sizes(*[Value("i32")] * len(Sizes._fields))._replace(scale=Value("fp32"))
    floats = pointer(torch.float32, 16)
    results = Results(
        pointer(problem.out_dtype, 16), floats if problem.return_lse else None, floats
    )
    declaration = Arguments(Tensors(*pointers), Tensors(*declared_strides), sizes, results)
    return declaration, Tensors(*given_strides)


def _dot_dtype(problem: AttentionProblem, arch: str) -> Any:
    types = problem.q_dtype, problem.cache_dtype
    if torch.float32 in types:
        return tl.float32
    if torch.float16 in types or FORMATS.get(problem.cache_dtype, "").startswith("e4m3"):
        return tl.float16
    return tl.float32 if arch == "interpreter" else tl.bfloat16  # it has no bf16 arithmetic


def _needs_stream_k(p: AttentionProblem) -> bool:
    """Whether the work of the Q tiles depends on values, other than one request's length."""
    lengths = p.has_kv_indptr or p.has_kv_lens or p.has_key_starts or p.has_key_ends
    return p.tokens_per_request is None or (lengths and p.requests > 1)


def _has_one_scale(p: AttentionProblem) -> bool:
    unscaled = p.latent_scale is None and p.rope_scale is None
    return unscaled or p.rope_width == 0 or p.rope_scale in ("latent", "block")


def _has_windows(p: AttentionProblem) -> bool:
    return p.has_key_starts and p.tokens_per_request != 1


def variant_of(p: AttentionProblem, layouts: Tensors, arch: str, tiling: Tiling) -> Variant:
    page_size = layouts.latent.shape[1]
    stream_k = _needs_stream_k(p)
    tokens, ranges = p.tokens_per_request, p.has_key_starts or p.has_key_ends
    group_size = tiling.group_size if stream_k else 1
    one_scale = _has_one_scale(p)
    by_token = p.bias == "row" and layouts.bias.shape[2] == 1
    return Variant(
        heads=p.heads,
        latent_width=p.latent_width,
        rope_width=p.rope_width,
        q_format=FORMATS.get(p.q_dtype, "float"),
        cache_format=FORMATS.get(p.cache_dtype, "float"),
        word_bits=_word_bits(p, layouts),
        dot_dtype=_dot_dtype(p, arch),
        dot_precision="tf32x3" if arch.startswith("sm") else "ieee",
        page_size=0 if p.one_page_each or page_size & (page_size - 1) else page_size,
        one_page_each=p.one_page_each,
        latent_scale=p.latent_scale,
        rope_scale=None if one_scale else p.rope_scale,
        one_scale=one_scale,
        bias_by_row=p.bias == "row",
        bias_group=math.gcd(p.heads, tiling.rows) if by_token else 1,
        keep_by_row=p.keep_scores == "row",
        windows=_has_windows(p),
        causal=p.causal,
        nan_if_empty=p.nan_if_empty,
        torch_indexing=p.torch_indexing,
        stream_k=stream_k,
        has_prepass=stream_k and (tokens is None or (ranges and tokens > 1)),
        one_q_tile_each=tokens == 1 and p.heads <= tiling.rows * group_size,
        code_table=p.has_code_table,
        cuda_arch=cuda_arch(arch),
        **tiling._replace(group_size=group_size)._asdict(),
    )


def _kernel_of(variant: Variant) -> Any:
    if not variant.gluon:
        return attention_kernel
    from mla_fx.kernels.attention.hopper import narrow, quantized, wide

    if variant.narrow:
        return narrow.narrow_attention_kernel
    if variant.cache_format == "float":
        return wide.wide_attention_kernel
    return quantized.quantized_attention_kernel


def _compile(
    function: Any, declaration: Arguments, variant: Any, arch: str, device: torch.device
) -> Any:
    options: dict[str, Any] = {"num_warps": 4, "num_stages": 1}
    if function not in (schedule_kernel, combine_kernel):
        options = {"num_warps": variant.warps, "num_stages": variant.stages}
        if variant.narrow:
            options["maxnreg"] = 255  # else ptxas saves registers for CTAs that do not fit
        elif variant.gluon and variant.cache_format == "float":
            options["maxnreg"] = 168  # for its three warp groups, which share them out unequally
    if variant.cuda_arch >= 90:
        options["launch_pdl"] = True
    return compiled(function, (declaration, variant), device, arch, **options)


def _is_aligned(layouts: Tensors) -> bool:
    return all(
        pool.strides[2] == 1
        and _alignment(pool) == 16
        and pool.shape[2] * pool.dtype.itemsize % 16 == 0
        for pool in (layouts.latent, layouts.rope)
        if pool is not None
    )


def workload_of(p: AttentionProblem, layouts: Tensors) -> Workload:
    tokens = p.tokens_per_request or -(-p.tokens // p.requests)
    paged, page_size = p.has_kv_indices and not p.one_page_each, layouts.latent.shape[1]
    float32, aligned = torch.float32 in (p.q_dtype, p.cache_dtype), _is_aligned(layouts)
    return Workload(
        rows=tokens * p.heads,
        width=p.latent_width,
        cache_bits=4 if p.cache_dtype == torch.uint8 else 8 * p.cache_dtype.itemsize,
        float32=float32,
        aligned=aligned,
        indirect=paged or p.bias == "key",
        scattered=(paged and (page_size < 64 or page_size.bit_count() > 1)) or p.bias == "key",
        many_requests=p.requests > MANY_REQUESTS,
        suits_gluon=aligned and not float32 and (p.cache_dtype in FORMATS or _has_one_scale(p)),
    )


def compile_kernels(
    problem: AttentionProblem, layouts: Tensors, gpu: Gpu, tiling: Tiling
) -> Kernels | None:
    """None if they do not fit the shared memory. This needs no GPU."""
    declaration, _ = declare(problem, layouts)
    where = gpu.arch, problem.device
    variant = variant_of(problem, layouts, gpu.arch, tiling)
    attend = _compile(_kernel_of(variant), declaration, variant, *where)
    if attend.shared_memory > gpu.shared_memory:
        return None
    schedule = None
    if variant.has_prepass:
        schedule = _compile(schedule_kernel, declaration, variant, *where)
    results = declaration._replace(ptr=None, stride=None)  # type: ignore[arg-type]
    combine = _compile(combine_kernel, results, variant.for_results, *where)
    return Kernels(variant, schedule, attend, combine)
