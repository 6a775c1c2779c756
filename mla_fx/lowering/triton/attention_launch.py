"""Turns a call into kernel launches. All but the addresses is worked out once for each layout."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from mla_fx.kernels.attention.arguments import Sizes, Tensors, Tiling
from mla_fx.kernels.attention.combine import merge_steps
from mla_fx.kernels.attention.schedule import LEAST_QUOTA
from mla_fx.kernels.attention.tilings import choose_splits
from mla_fx.kernels.attention.workspace import workspace_words
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.device import Gpu
from mla_fx.lowering.torch import attention as torch_executor
from mla_fx.lowering.triton.attention_kernels import (
    Kernels,
    Layout,
    compile_kernels,
    declare,
)
from mla_fx.ops.attention_call import AttentionCall, tensors_of
from mla_fx.torch_internals import Allocator, allocator
from mla_fx.torch_internals.names import current_gpu, current_raw_stream

REGISTERS = 65536  # of an SM
MOST_CTAS_AN_SM = 4


@dataclasses.dataclass(frozen=True)
class Launches:
    """They serve every call whose tensors have the same layouts."""

    device: torch.device
    kernels: list[tuple[Any, tuple[int, int]]]  # each with its grid
    strides: Tensors
    sizes: Sizes
    out: Allocator
    lse: Allocator
    workspace: Allocator | None

    def start(self, call: AttentionCall, addresses: list[int | None]) -> tuple[Tensor, Tensor]:
        index = self.device.index
        if index is not None and index != current_gpu():
            with torch.cuda.device(index):
                return self.start(call, addresses)
        out, lse = self.out(), self.lse()
        workspace = self.workspace() if self.workspace else out  # unused, so any address will do
        if index is None:  # the interpreter takes tensors for pointers
            torch_executor.reject_pages_out_of_range(call)
            stream, pointers = 0, (tensors_of(call), (out, lse, workspace))
        else:
            stream = current_raw_stream(index)
            results = out.data_ptr(), lse.data_ptr(), workspace.data_ptr()
            pointers = tuple(addresses), results  # type: ignore[assignment]
        arguments = pointers[0], self.strides, self.sizes, pointers[1]
        for kernel, grid in self.kernels:
            kernel(grid, stream, arguments, None)
        return out, lse


def addresses_of(call: AttentionCall) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors_of(call)]


def layouts_of(call: AttentionCall) -> Tensors:
    def layout(t: Tensor) -> Layout:
        return Layout(t.dtype, t.shape, t.stride(), t.data_ptr() & 15)

    found = Tensors(*[None if t is None else layout(t) for t in tensors_of(call)])
    no_rope = call.q_rope.shape[2] == 0
    return found._replace(q_rope=None, rope=None, rope_scale=None) if no_rope else found


def prepare(p: AttentionProblem, gpu: Gpu, tiling: Tiling, call: AttentionCall) -> Launches | None:
    """Compiles the kernels and loads them onto the current device. None if they do not fit."""
    layouts, requests = layouts_of(call), call.requests
    tokens, heads, _ = layouts.q_latent.shape
    pages, page_size, _ = layouts.latent.shape
    entries = pages if layouts.kv_indices is None else layouts.kv_indices.shape[0]
    if (kernels := compile_kernels(p, layouts, gpu, tiling)) is None:
        return None
    _, strides = declare(p, layouts)
    bias_tokens, bias_heads = (1, 1) if layouts.bias is None else layouts.bias.shape[1:3]
    sizes = Sizes(
        requests=requests,
        tokens=tokens,
        tokens_each=tokens // requests,
        entries=entries,
        entries_each=entries // requests,
        pages=pages,
        page_size=page_size,
        bias_tokens=bias_tokens,
        bias_heads=bias_heads,
        q_tiles=0,
        splits=1,
        groups=0,
        slots=0,
        scale=call.scale,
    )
    partition = _stream_k if kernels.variant.stream_k else _split_kv
    grids, sizes = partition(p, kernels, sizes, _load(kernels, gpu))
    v = kernels.variant
    words = workspace_words(sizes, v.rows, v.latent_width * p.out_dtype.itemsize)
    return Launches(
        p.device,
        grids,
        strides,
        sizes,
        out=allocator(layouts.q_latent.shape, p.out_dtype, p.device),
        lse=allocator((tokens, heads) if p.return_lse else (0,), torch.float32, p.device),
        workspace=allocator((words,), torch.float32, p.device) if words else None,
    )


def _load(kernels: Kernels, gpu: Gpu) -> int:
    """Loads the kernels, and returns how many attention CTAs the GPU holds at once."""
    for kernel in kernels.schedule, kernels.combine:
        if kernel is not None:
            kernel.load()
    registers = kernels.attend.load()
    if gpu.arch == "interpreter":
        return gpu.multiprocessors
    reserved, register_file = (1024, REGISTERS) if gpu.arch.startswith("sm") else (0, 2 * REGISTERS)
    by_memory = (gpu.shared_memory + reserved) // max(kernels.attend.shared_memory + reserved, 1)
    resident = min(by_memory, register_file // max(registers, 1), MOST_CTAS_AN_SM)
    return max(resident, 1) * gpu.multiprocessors


def _split_kv(
    problem: AttentionProblem, kernels: Kernels, sizes: Sizes, ctas: int
) -> tuple[list, Sizes]:
    v = kernels.variant
    q_tiles = sizes.requests * -(-sizes.tokens_each * v.heads // v.rows)
    tiles = -(-sizes.entries_each * sizes.page_size // v.keys)
    splits = choose_splits(q_tiles, tiles, ctas, v.start_cost)
    grids = [(kernels.attend, (q_tiles * splits, 1))]
    if splits > 1:
        grids.append((kernels.combine, (q_tiles, merge_steps(splits, v.rows, v.padded_width))))
        sizes = sizes._replace(splits=splits, slots=q_tiles * splits)
    return grids, sizes


def _stream_k(
    problem: AttentionProblem, kernels: Kernels, sizes: Sizes, ctas: int
) -> tuple[list, Sizes]:
    v = kernels.variant
    if problem.tokens_per_request is None:
        owners = sizes.requests + 2  # with the two that own the stray tokens
        q_tiles = sizes.tokens * v.heads // v.q_tile_rows + owners
    else:
        owners = sizes.requests
        q_tiles = owners * -(-sizes.tokens_each * v.heads // v.q_tile_rows)
    # A small problem needs few, and their slots would take more memory than its scores.
    entries = sizes.entries if problem.has_kv_indptr else sizes.entries_each
    most_cost = q_tiles * (-(-entries * sizes.page_size // v.keys) + v.start_cost)
    groups = max(min(ctas // v.group_size, -(-most_cost // LEAST_QUOTA.value)), 1)
    # Each split of a Q tile but the first brings this many CTAs to its merge.
    splits = max(groups // q_tiles, 2)
    ctas_each = max(-(-merge_steps(splits, v.rows, v.padded_width) // (splits - 1)), 3)
    grids = [
        (kernels.attend, (groups * v.group_size, 1)),
        (kernels.combine, (groups * v.group_size, ctas_each)),
    ]
    if v.has_prepass:
        grids.insert(0, (kernels.schedule, (owners, min(-(-q_tiles // owners), 1024))))
    return grids, sizes._replace(q_tiles=q_tiles, groups=groups, slots=2 * groups * v.group_size)
