"""Compiles the attention kernels for a problem and for the layout of its tensors."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from mla_fx.formats import Format
from mla_fx.kernels.attention.arguments import Arguments, Results, Sizes, Tensors, Tiling, Variant
from mla_fx.kernels.attention.attend import attention_kernel
from mla_fx.kernels.attention.combine import combine_kernel
from mla_fx.kernels.attention.schedule import schedule_kernel
from mla_fx.kernels.attention.tilings import tilings
from mla_fx.kernels.common.launch import Value, compiled, pointer
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.device import Gpu, cuda_arch
from mla_fx.lowering.layouts import has_aligned_rows, row_alignment
from mla_fx.ops.attention_call import tensors_of

LARGEST_CONSTANT_STRIDE = 2048  # a larger stride between slots may grow with a size


class Kernels(NamedTuple):
    variant: Variant
    schedule: Any  # None without a pre-pass
    attend: Any
    combine: Any


def _word_bits(p: AttentionProblem) -> int:
    whole = has_aligned_rows(p.call.latent_cache, 2)
    whole &= p.rope.bits > 8 or has_aligned_rows(p.call.rope_cache, 2)
    return 0 if p.latent.bits > 8 else 16 if whole else 8


def declare(problem: AttentionProblem) -> tuple[Arguments, Any]:
    """What the kernels may assume of their arguments, and the strides to pass."""
    word_bytes = _word_bits(problem) // 8
    layouts: Any = Tensors(*tensors_of(problem.call))
    if problem.rope_width == 0:
        layouts = layouts._replace(q_rope=None, rope_cache=None, rope_scale=None)
    absent: dict[str, Any] = dict.fromkeys(Tensors._fields)
    pointers, declared_strides, given_strides = {**absent}, {**absent}, {**absent}
    for name, layout in layouts._asdict().items():
        if layout is None:
            continue
        unit, strides = layout.dtype.itemsize, list(layout.strides)
        # Only the tensors that are read in wide loads are specialised on their alignment.
        wide = len(strides) == 3 or name == "indices"
        alignment = row_alignment(layout) if wide else unit
        if name.endswith("_cache") and unit == 1 and word_bytes == 2:
            unit, strides = 2, [strides[0] // 2, strides[1] // 2, 1]
        declared: list[Any] = [Value("i64", alignment // unit)] * (len(strides) - 1)
        may_broadcast = name == "row_scale"  # other tensors never do in their last dimension
        declared.append(1 if strides[-1] == 1 and not may_broadcast else Value("i64"))
        if len(strides) == 3 and not name.startswith("q_") and strides[2] == 1:
            # A constant turns a thread's addresses in a tile into offsets from one of them.
            # In a [length, batch, width] cache it would change with the batch.
            spans_pages = layout.shape[0] > 1 and 0 < strides[0] < strides[1]
            if strides[1] <= LARGEST_CONSTANT_STRIDE and not spans_pages:
                declared[1] = strides[1]
        pointers[name], declared_strides[name] = pointer(layout.dtype, alignment), tuple(declared)
        broadcast = zip(layout.shape, strides, strict=True)
        given_strides[name] = tuple(stride if size > 1 else 0 for size, stride in broadcast)
    sizes = Sizes(*[Value("i32")] * len(Sizes._fields))._replace(scale=Value("fp32"))
    wants_lse = problem.call.return_lse or problem.call.return_max_logit
    floats = pointer(torch.float32, 16)
    results = Results(pointer(problem.out_dtype, 16), floats if wants_lse else None, floats)
    declaration = Arguments(Tensors(**pointers), Tensors(**declared_strides), sizes, results)
    return declaration, Tensors(**given_strides)


def _dot_dtype(problem: AttentionProblem, arch: str) -> Any:
    latent, rope = problem.latent, problem.rope
    types = problem.call.q_latent.dtype, latent.dtype, rope.dtype
    if torch.float32 in types:
        return tl.float32
    # FP8 unpacks fastest to fp16, which may not hold a scaled value or a bf16 rope part.
    if torch.float16 in types or (latent.bits == rope.bits == 8 and not latent.block):
        return tl.float16
    return tl.float32 if arch == "interpreter" else tl.bfloat16  # it has no bf16 arithmetic


def variant_of(p: AttentionProblem, arch: str) -> Variant:
    """Without a tiling yet."""
    call, page_size, sparse = p.call, p.call.latent_cache.shape[1], p.picks is not None
    tokens = 1 if sparse else p.tokens_per_request
    ranges = bool(call.key_starts or call.key_ends)
    # Whether the work of the Q tiles depends on values, other than one request's length.
    stream_k = tokens is None or (bool(call.kv_indptr or call.kv_lens or ranges) and p.requests > 1)
    stream_k &= not sparse
    return Variant(
        sparse=sparse,
        max_logit=call.return_max_logit,
        heads=p.heads,
        latent_width=p.latent_width,
        rope_width=p.rope_width,
        query=Format.of(call.q_latent.dtype),
        latent=p.latent,
        rope=p.rope,
        one_scale=p.shares_scale or p.rope_width == 0 or p.latent.block > 0,
        word_bits=_word_bits(p),
        aligned=has_aligned_rows(call.latent_cache) and has_aligned_rows(call.rope_cache),
        dot_dtype=_dot_dtype(p, arch),
        dot_precision="tf32x3" if arch.startswith("sm") else "ieee",
        paged=bool(call.kv_indices) and not p.one_page_each,
        page_size=0 if p.one_page_each or page_size & (page_size - 1) else page_size,
        one_page_each=p.one_page_each,
        one_token_each=tokens == 1,
        bias="token" if p.bias == "row" and call.bias.shape[2] == 1 else p.bias,
        keep_by_row=p.keep_scores == "row",
        windows=bool(call.key_starts) and tokens != 1,
        causal=call.causal,
        nan_if_empty=call.nan_if_empty,
        torch_indexing=call.torch_indexing,
        stream_k=stream_k,
        has_prepass=stream_k and ranges and tokens != 1,
        code_table=bool(call.code_table),
        cuda_arch=cuda_arch(arch),
    )


def tilings_for(p: AttentionProblem, arch: str) -> list[Tiling]:
    tokens = p.tokens_per_request or -(-p.tokens // p.requests)
    return tilings(
        arch, variant_of(p, arch), tokens * p.heads, p.requests if p.picks is None else p.tokens
    )


def _kernel_of(variant: Variant) -> Any:
    if not variant.gluon:
        return attention_kernel
    from mla_fx.kernels.attention.hopper.kernel import gluon_attention_kernel

    return gluon_attention_kernel


def _compile(
    function: Any, declaration: Arguments, variant: Any, arch: str, device: torch.device
) -> Any:
    options: dict[str, Any] = {"num_warps": 4, "num_stages": 1}
    if function not in (schedule_kernel, combine_kernel):
        options = {"num_warps": variant.warps, "num_stages": variant.stages}
        if variant.narrow:
            options["maxnreg"] = 255  # else ptxas saves registers for CTAs that do not fit
        elif variant.gluon:
            options["maxnreg"] = 128  # for its four warp groups, which share them out unequally
    options |= {"launch_pdl": True} if variant.cuda_arch >= 90 else {}
    return compiled(function, (declaration, variant), device, arch, **options)


def compile_kernels(problem: AttentionProblem, gpu: Gpu, tiling: Tiling) -> Kernels | None:
    """None if they do not fit the shared memory. This needs no GPU."""
    declaration, _ = declare(problem)
    where = gpu.arch, problem.device
    variant = variant_of(problem, gpu.arch).tiled(tiling)
    attend = _compile(_kernel_of(variant), declaration, variant, *where)
    if attend.shared_memory > gpu.shared_memory:
        return None
    schedule = None
    if variant.has_prepass:
        schedule = _compile(schedule_kernel, declaration, variant, *where)
    results = declaration._replace(ptr=None, stride=None)  # type: ignore[arg-type]
    combine = _compile(combine_kernel, results, variant.for_results, *where)
    return Kernels(variant, schedule, attend, combine)
