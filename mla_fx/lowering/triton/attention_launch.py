"""Turns a call into kernel launches. All but the addresses is worked out once for each layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_fx.kernels.attention.arguments import Sizes, Tiling
from mla_fx.kernels.attention.combine import merge_steps
from mla_fx.kernels.attention.schedule import LEAST_QUOTA
from mla_fx.kernels.attention.tilings import choose_splits
from mla_fx.kernels.attention.workspace import workspace_words
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.device import Gpu
from mla_fx.lowering.torch import attention as torch_executor
from mla_fx.lowering.triton.attention_kernels import Kernels, compile_kernels, declare
from mla_fx.ops.attention_call import READ_BY_KERNELS, AttentionCall, lse_shape
from mla_fx.torch_internals import Allocator, allocator
from mla_fx.torch_internals.direct import getter
from mla_fx.torch_internals.names import current_gpu, current_raw_stream

REGISTERS = 65536  # of an SM
MOST_CTAS_AN_SM = 4


class Launches(NamedTuple):
    """They serve every call whose tensors have the same layouts."""

    device: torch.device
    kernels: list[tuple[Any, tuple[int, int]]]  # each with its grid
    present: Callable[[AttentionCall], tuple]  # the tensors that the kernels read
    spread: Callable[[list], tuple]  # their addresses, each to its place in `Tensors`
    strides: Any
    sizes: Sizes
    out: Allocator
    lse: Allocator
    workspace: Allocator | None

    def start(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        device, kernels, present, spread, strides, sizes, new_out, new_lse, new_workspace = self
        index = device.index
        if index is not None and index != current_gpu():
            with torch.cuda.device(index):
                return self.start(call)
        out, lse = new_out(), new_lse()
        workspace = new_workspace() if new_workspace else out  # unused, so any address will do
        if index is None:  # the interpreter takes tensors for pointers
            torch_executor.reject_pages_out_of_range(call)
            stream, pointers = 0, [*present(call)]
            results: tuple = out, lse, workspace
        else:
            stream, pointers = current_raw_stream(index), [*map(Tensor.data_ptr, present(call))]
            results = out.data_ptr(), lse.data_ptr(), workspace.data_ptr()
        arguments = spread(pointers), strides, sizes, results
        for kernel, grid in kernels:
            kernel(grid, stream, arguments, None)
        return out, lse


def prepare(p: AttentionProblem, gpu: Gpu, tiling: Tiling) -> Launches | None:
    """Compiles the kernels and loads them onto the current device. None if they do not fit."""
    if (kernels := compile_kernels(p, gpu, tiling)) is None:
        return None
    call, requests, entries = p.call, p.call.requests, p.entries
    tokens = call.q_latent.shape[0]
    pages, page_size, _ = call.latent_cache.shape
    sizes = Sizes(
        requests=requests,
        tokens=tokens,
        tokens_each=tokens // requests if p.picks is None else 1,
        entries=entries,
        entries_each=entries // requests,
        pages=pages,
        page_size=page_size,
        picks=p.picks or 0,
        scale=call.scale,
    )
    partition = _stream_k if kernels.variant.stream_k else _split_kv
    grids, sizes = partition(p, kernels, sizes, _load(kernels, gpu))
    v = kernels.variant
    words = workspace_words(sizes, v.rows, v.latent_width * p.out_dtype.itemsize)
    present = [name for name in READ_BY_KERNELS if getattr(call, name) is not None]
    return Launches(
        p.device,
        grids,
        getter([*map(AttentionCall._fields.index, present)]),
        # A kernel ignores what stands for an absent tensor.
        getter([present.index(name) if name in present else 0 for name in READ_BY_KERNELS]),
        declare(p)[1],
        sizes,
        out=allocator(call.q_latent.shape, p.out_dtype, p.device),
        lse=allocator(lse_shape(call), torch.float32, p.device),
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
    owners = sizes.tokens if v.sparse else sizes.requests
    q_tiles = owners * -(-sizes.tokens_each * v.heads // v.rows)
    tiles = -(-(sizes.picks or sizes.entries_each * sizes.page_size) // v.keys)
    splits = choose_splits(q_tiles, tiles, ctas, v.start_cost)
    if problem.call.qo_indptr and v.nan_if_empty:
        splits = 1  # a merge cannot tell a token of no request, which is zero, from an empty row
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
    entries = sizes.entries if problem.call.kv_indptr else sizes.entries_each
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
