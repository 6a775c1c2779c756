"""The kernels around AITER, at sizes that take several CTAs and steps, and compiled for AMD."""

import math
import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from mla_fx.formats import Format
from mla_fx.kernels.aiter.queries import encode
from mla_fx.lowering.aiter import attention as aiter_executor
from mla_fx.lowering.aiter import launches
from mla_fx.lowering.attention_problem import describe
from mla_fx.lowering.torch import attention as torch_executor
from mla_fx.ops.policy import Policy
from tests.amd.cases import check, make_call, on_gfx950, with_visible
from tests.attention_cases import BF16, FNUZ, FP8, FP32, to_device


@triton.jit
def encode_kernel(values, stored, ELEMENT: tl.constexpr):
    place = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(stored + place, encode(tl.load(values + place), ELEMENT))


@pytest.mark.parametrize("dtype", [FP8, FNUZ, BF16])
def test_rounding_is_pytorchs(dtype, device):
    high = torch.arange(2**16, dtype=torch.int32) << 16
    values = torch.cat([high, high | 0x8000, high | 1]).view(FP32)  # with every tie
    if dtype != BF16:  # the scale keeps finite queries within range
        values = values.where(~values.isfinite() | (values.abs() <= torch.finfo(dtype).max), 0)
    stored = torch.empty(len(values), dtype=BF16 if dtype == BF16 else torch.uint8, device=device)
    encode_kernel[(len(values) // 4096,)](values.to(device), stored, Format.of(dtype).element)
    want = values if dtype == BF16 else values.where(values.isfinite(), math.nan)
    got = stored.cpu().view(dtype).float()
    torch.testing.assert_close(got, want.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def cache(paging, lengths=(70, 0, 16, 7), **fields):
    return make_call(list(lengths), cache=FP8, paging=paging, page_size=3, **fields)


def bounded():
    return cache("dense")._replace(
        kv_lens=torch.tensor([2**40, -3, 16, 9]),
        key_starts=torch.tensor([-5, 0, 0, 0, 10, 0, 2**40, 0])[::2],
        key_ends=torch.tensor([65], dtype=torch.int32).expand(4),
    )


def slices_with_gaps():
    starts, stops = torch.tensor([9, 5, 0, 40, 0]), torch.tensor([26, 3, 8, 50])
    return cache("indptr")._replace(kv_indptr=starts, kv_stops=stops, kv_lens=None)


def pages_outside_the_pool():
    call = cache("table")
    table = call.kv_indices.view(4, -1)
    table[0, 20], table[1, 0], table[2, 6], table[3, 0] = -1, 10**6, 10**6, 10**6
    return call


def masked_pages_outside_the_pool():
    visible = torch.ones(4, 72, dtype=torch.bool)
    visible[3, :3] = False
    return with_visible(pages_outside_the_pool(), visible)


CALLS = {
    "indptr": lambda: cache("indptr"),
    "drafts": lambda: cache("table", (70, 2, 0, 33), tokens=4, causal=True),
    "picks": lambda: cache("table", picks=40),
    "visible": lambda: with_visible(cache("table"), torch.rand(4, 72) < 0.5),
    "one visible row": lambda: with_visible(bounded(), torch.rand(1, 70) < 0.5),
    **{
        call.__name__: call
        for call in (
            bounded,
            slices_with_gaps,
            pages_outside_the_pool,
            masked_pages_outside_the_pool,
        )
    },
}


@on_gfx950
@pytest.mark.parametrize("name", CALLS)
def test_lists_of_many_steps(amd, name, monkeypatch):
    monkeypatch.setattr(launches, "KEYS_A_STEP", 8)
    monkeypatch.setattr(launches, "CTAS_AN_SM", 1)
    call = CALLS[name]()
    check(amd, call, want=torch_executor.run(None, call._replace(out_dtype=FP32)))


@on_gfx950
@pytest.mark.sweep
def test_more_lists_than_one_step_adds_up(amd):
    check(amd, make_call(torch.randint(4, (260,)).tolist(), cache=amd.fp8, paging="indptr"))


@on_gfx950
def test_one_dynamic_scale_for_all_ctas_and_none_left_from_the_last_call(amd):
    call = make_call([9, 5, 7], 4, cache=amd.fp8, scales="shared")
    for largest in 8.0, 6.0:
        call.q_rope[-1, -1, -1] = -largest
        check(amd, call, "fast")
        assert amd.attentions[-1]["q_scale"].item() == pytest.approx(largest / 448)


@on_gfx950
@pytest.mark.gpu
def test_a_replay_measures_again_with_more_ctas_than_fit_the_gpu(amd):
    requests, keys = 3000, 40
    call = with_visible(make_call([keys] * requests, cache=amd.fp8), torch.rand(requests, keys) < 2)
    call = to_device(call, "cuda")
    kernels = aiter_executor.plan(describe(call), Policy("aiter", "fast")).launches
    kernels.prepare(call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        made = kernels.prepare(call)
    for _ in range(200):
        call.visible.bernoulli_()[..., 0] = True
        call.q_latent.normal_()[torch.randint(requests, ()), 3, 5] = (
            largest := 9 + torch.rand(())
        ).item()
        graph.replay()
        rows = call.visible.flatten().nonzero()[:, 0]
        assert torch.equal(made.kv_indices[: len(rows)].long(), rows)
        assert torch.equal(made.kv_indptr.diff().long(), call.visible.sum((1, 2, 3)))
        assert made.q_scale.item() == pytest.approx(largest.bfloat16().item() / 448)


@pytest.mark.sweep
def test_they_compile_for_amd(request):
    done = subprocess.run(
        [sys.executable, "-m", "tests.amd.targets"],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    shared_memory = [int(line) for line in done.stdout.split()]
    assert len(shared_memory) >= 20 and max(shared_memory) <= 64 * 1024
