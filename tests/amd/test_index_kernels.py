"""The Triton kernels that list keys agree with PyTorch's lists, and compile for AMD."""

import os
import subprocess
import sys

import pytest
import torch

from mla_fx.lowering.aiter.indices import list_with_torch, list_with_triton
from tests.amd.cases import make_call, with_visible
from tests.attention_cases import FP8, to_device

pytest.importorskip("triton")

LENGTHS = [2100, 0, 1024, 7]  # more than two steps, none, exactly one, and a part of one


def cache(paging, **fields):
    return make_call(LENGTHS, cache=FP8, paging=paging, page_size=12, **fields)


def bounded():
    return cache("dense")._replace(
        kv_lens=torch.tensor([2**40, -3, 1024, 9]),
        key_starts=torch.tensor([-5, 0, 0, 0, 1000, 0, 2**40, 0])[::2],
        key_ends=torch.tensor([2090], dtype=torch.int32).expand(4),
    )


def slices_with_gaps():
    starts, stops = torch.tensor([90, 5, -2, 400, 0]), torch.tensor([261, 3, 80, 500])
    return cache("indptr")._replace(kv_indptr=starts, kv_stops=stops, kv_lens=None)


def pages_from_the_end():
    call = cache("indptr", torch_indexing=True, index_dtype=torch.int64)
    call.kv_indices[::3] -= len(call.latent_cache)
    return call


def pages_outside_the_pool():
    call = cache("table")
    table = call.kv_indices.view(4, -1)
    table[0, 170], table[1, 0], table[2, 86], table[3, 0] = -1, 10**6, 10**6, 10**6
    return call


def every_other_slot():
    call = cache("dense")
    return call._replace(latent_cache=call.latent_cache[:, ::2], rope_cache=call.rope_cache[:, ::2])


CALLS = {
    "dense": lambda: cache("dense"),
    "indptr": lambda: cache("indptr"),
    "visible": lambda: with_visible(cache("table"), torch.rand(4, 2100) < 0.5),
    "one visible row": lambda: with_visible(bounded(), torch.rand(1, 2100) < 0.5),
    **{
        call.__name__: call
        for call in (
            *(bounded, slices_with_gaps, every_other_slot),
            *(pages_from_the_end, pages_outside_the_pool),
        )
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_the_lists_are_pytorchs(name, device, monkeypatch):
    call = CALLS[name]()
    want, empty = list_with_torch(call, 1), torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, **kind: empty(*size, **kind).fill_(99))
    got = list_with_triton(to_device(call, device))
    for field in "kv_indptr", "empty", "sees_bad_page":
        mine, theirs = getattr(got, field), getattr(want, field)
        assert mine is theirs is None or (mine.dtype, mine.tolist()) == (
            theirs.dtype,
            theirs.tolist(),
        )
    real = (~want.empty).repeat_interleave(want.kv_indptr.diff())
    assert got.kv_indices.dtype == torch.int32 and real.any()
    assert torch.equal(got.kv_indices.cpu()[: len(real)][real], want.kv_indices[: len(real)][real])
    assert not got.kv_indices[len(real) :][:1024].any()
    assert not got.kv_indices.cpu()[: len(real)][~real].any()


COMPILE = """
from mla_fx.kernels.common.launch import CompiledKernel, Value
from mla_fx.lowering.aiter.index_kernels import KEYS_A_STEP, measure_requests, write_indices

size, i32, i64, u8 = map(Value, ("i32", "*i32", "*i64", "*u8"))
for arch in "gfx942", "gfx950":
    for index, mask in (i64, u8), (None, None):
        for kernel, declared in (
            (measure_requests, (i64, i64, u8, *[index] * 5, mask, *[size] * 4)),
            (write_indices, (i32, i32, u8, i64, i64, index, mask, *[size] * 6, index is i64)),
        ):
            print(CompiledKernel(kernel, (*declared, KEYS_A_STEP), arch).shared_memory)
"""


def test_they_compile_for_amd(request):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    root = request.config.rootpath
    done = subprocess.run(
        [sys.executable, "-c", COMPILE], env=environment, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    shared_memory = [int(line) for line in done.stdout.split()]
    assert len(shared_memory) == 8 and max(shared_memory) <= 64 * 1024
