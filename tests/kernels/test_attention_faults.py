"""Faults that a right answer on a small input does not rule out."""

import concurrent.futures
import math

import pytest
import torch

pytest.importorskip("triton")

from mla_fx.kernels.attention.tilings import choose_splits
from mla_fx.kernels.common import launch
from mla_fx.lowering import dispatch
from mla_fx.lowering.attention_problem import describe
from mla_fx.lowering.registry import PLANS_KEPT, make_plan, planned
from mla_fx.lowering.triton import attention_launch
from mla_fx.ops.attention import attention
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.ops.policy import Policy, with_policy
from tests.attention_cases import (
    BF16,
    FP8,
    MXFP4,
    TOLERANCE,
    assert_right,
    make_call,
    run,
    to_device,
)
from tests.numerics import relative_error

WIDE = (512, 64)
CALLS = {
    "split": lambda: make_call([300, 300], widths=WIDE),
    "scheduled": lambda: make_call([900, 0, 33], paging="indptr", page_size=1, widths=WIDE),
    "prefill": lambda: make_call([400, 70], [9, 2], paging="indptr", causal=True, widths=WIDE),
    "mxfp4": lambda: make_call([200, 70], cache=MXFP4, paging="table", widths=WIDE),
    "fp8": lambda: make_call([200, 9], cache=FP8, scales="token", paging="table", widths=WIDE),
    "fp8 masked": lambda: make_call(
        [330, 301], cache=FP8, scales="token", widths=WIDE, bias=torch.randn(2, 1, 1, 330)
    ),
    "fp8 prefill": lambda: make_call([200], 5, cache=FP8, scales="token", causal=True, widths=WIDE),
}


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.sweep
def test_results_repeat_whatever_fresh_memory_holds(name, device, monkeypatch):
    call, allocator = to_device(CALLS[name](), device), attention_launch.allocator
    monkeypatch.setattr(
        attention_launch, "allocator", lambda *kind: lambda: allocator(*kind)().fill_(fills[-1])
    )
    monkeypatch.setattr(dispatch, "planned", lambda _: [])
    fills, results = [], []
    for fill in (math.nan, 1e-40) * (20 if device == "cuda" else 1):  # 1e-40 is a plausible index
        fills.append(fill)
        results.append(run(call, "triton"))
    assert_right(call, results[0])
    for result in results[1:]:
        assert_equal(result, results[0])


def test_launches_are_reused_only_for_equal_layouts_and_numbers(device):
    first = to_device(make_call([70, 9], cache=FP8, scales="shared", paging="table"), device)
    later = to_device(make_call([20, 66], cache=FP8, scales="shared", paging="table"), device)
    assert_right(first, run(first, "triton"))
    shifted = torch.cat([later.q_latent.flatten()[:1], later.q_latent.flatten()])[1:]
    known = planned.cache_info().misses
    for changes in (
        {},
        {"scale": 0.3},
        {"rope_scale": later.rope_scale * 2},
        {"q_latent": later.q_latent.clone()},
        {"q_latent": shifted.view(later.q_latent.shape)},
    ):
        call = later._replace(**changes)
        assert_right(call, run(call, "triton"))
        assert planned.cache_info().misses == known + bool(changes)
        known += bool(changes)


@pytest.mark.sweep
def test_more_q_tiles_than_one_scan_holds(device):
    lengths = [0] * 511 + [40, 90] + [0] * 30 + [7]
    tokens = [int(length > 0) for length in lengths]
    call = to_device(make_call(lengths, tokens, paging="indptr"), device)
    assert_right(call, run(call, "triton"))


@pytest.mark.parametrize("starts, kernels", [(None, 2), (torch.tensor([0, 9, 3]), 3)])
def test_only_ranges_by_token_need_a_pre_pass(starts, kernels, device):
    call = to_device(make_call([40, 20], [2, 1], paging="indptr", key_starts=starts), device)
    _, plan = make_plan("attention", describe(call), Policy("triton"))
    assert_right(call, plan.run(call))
    assert len(plan.launches.kernels) == kernels


@pytest.mark.parametrize("parts", [12, 40, 130])
@pytest.mark.sweep
def test_a_q_tile_in_many_splits(parts, device, monkeypatch):
    monkeypatch.setattr(attention_launch, "choose_splits", lambda *_: parts)
    call = to_device(make_call([parts * 64 + 1], heads=15, widths=(32, 0)), device)
    assert_right(call, run(call, "triton"))


@pytest.mark.parametrize("units, tiles", [(1, 1), (4, 32), (64, 256), (100, 256), (5000, 8)])
def test_splits_fill_the_gpu_and_bound_the_workspace(units, tiles):
    splits = choose_splits(units, tiles, 264, 4)
    assert 1 <= splits <= tiles
    assert splits == 1 or units * splits <= 3 * 264
    waves = -(-units * splits // 264)
    assert splits == tiles or units * splits >= 0.7 * 264 * waves


def test_a_growing_cache_compiles_nothing_new(device):
    def step(length):
        call = make_call([length] * 2, cache=MXFP4, bias=torch.zeros(2, 1, 1, length))
        run(to_device(call, device), "triton")

    step(2)
    compiled = launch.compiled.cache_info().misses
    for length in (3, 16, 17, 64, 257):
        step(length)
    assert launch.compiled.cache_info().misses == compiled


def test_a_length_first_cache_compiles_nothing_new_as_the_batch_changes(device):
    def step(batch):
        call = make_call([20] * batch, widths=(32, 16), layout="separate")
        latent, rope = (t.transpose(0, 1).contiguous().transpose(0, 1) for t in call[2:4])
        call = to_device(call._replace(latent_cache=latent, rope_cache=rope), device)
        assert_right(call, run(call, "triton"))

    step(2)
    compiled = launch.compiled.cache_info().misses
    for batch in (3, 4, 7):
        step(batch)
    assert launch.compiled.cache_info().misses == compiled


def test_autotuning_keeps_the_answer_and_the_inputs_and_is_remembered(
    device, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLA_FX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("mla_fx.lowering.triton.autotune.ROUNDS", 1)
    original = make_call([70], widths=(32, 0))
    call = to_device(
        AttentionCall(*[x.clone() if torch.is_tensor(x) else x for x in original]), device
    )
    assert_right(original, attention(*with_policy(call, "triton", "full", True)))
    assert_equal([t.cpu() for t in call[:4]], list(original[:4]))
    assert len(list(tmp_path.glob("*.json"))) == 1
    planned.cache_clear()
    monkeypatch.setattr("mla_fx.lowering.triton.autotune.measure", None)
    assert_right(original, attention(*with_policy(call, "triton", "full", True)))


def test_threads_and_streams_share_nothing(device):
    calls = [to_device(make_call([150 + i, 9], paging="indptr"), device) for i in range(3)]
    alone = [run(call, "triton") for call in calls]

    def work(call):
        if device == "cpu":
            return [run(call, "triton")]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            results = [run(call, "triton") for _ in range(200)]
        stream.synchronize()
        return results

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for results, want in zip(pool.map(work, calls), alone, strict=True):
            for result in results:
                assert_equal(result, want)


@pytest.mark.gpu
@pytest.mark.parametrize("executor", ["triton", "torch"])
def test_a_cuda_graph_follows_lengths_and_tables_after_its_plan_is_gone(executor):
    call = make_call([400] * 3, [9, 2, 1], paging="indptr", causal=True, widths=WIDE)
    call = to_device(call, "cuda")
    run(call, executor)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which also fails on any synchronisation
        result = run(call, executor)
    for step in range(4):
        planned.cache_clear()
        torch.cuda.empty_cache()
        call.kv_lens.copy_(torch.randint(0, 401, (3,)))
        call.kv_indices.copy_(torch.randperm(75))
        call.qo_indptr.copy_(torch.tensor([0, step, 2 * step, 12 - step]))
        graph.replay()
        assert_right(call, result)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens, cache", [(1, BF16), (4, BF16), (1, MXFP4)])
def test_pages_beyond_4_gib(tokens, cache):
    small = make_call([200, 70], tokens, cache=cache, paging="table", widths=WIDE)
    small = to_device(small, "cuda")
    pages = len(small.latent_cache)

    def spread(t):
        """The same values, with pages so far apart that the later ones are past 2^32 elements."""
        stride = 2**33 // pages // 1024 * 1024
        storage = torch.empty(stride * pages, dtype=t.dtype, device="cuda")
        return storage.as_strided(t.shape, (stride, *t.stride()[1:])).copy_(t)

    assert_equal(
        run(small._replace(latent_cache=spread(small.latent_cache)), "triton"), run(small, "triton")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("ragged", [False, True])
def test_many_requests_with_queries_and_outputs_past_32_bit_offsets(ragged):
    requests = 2**31 // (16 * 512) + 5
    q = torch.randn(requests, 16, 576, dtype=BF16, device="cuda")
    kv = torch.randn(requests, 2, 576, dtype=BF16, device="cuda")
    indptr = torch.arange(requests + 1, device="cuda") if ragged else None
    parts = q[..., :512], q[..., 512:], kv[..., :512], kv[..., 512:]
    out, _ = run(AttentionCall(*parts, requests, indptr, indptr, scale=0.04), "triton")
    for some in slice(0, 50), slice(65500, 65600), slice(-50, None):
        weights = (q[some].double() @ kv[some].double().mT * 0.04).softmax(-1)
        assert relative_error(out[some], weights @ kv[some, :, :512].double()) < TOLERANCE[BF16]


@pytest.mark.gpu
def test_memory_is_flat_over_10000_steps():
    call = to_device(make_call([10_300] * 2, widths=WIDE), "cuda")

    def step(n):
        latent, rope = call.latent_cache[:, :n], call.rope_cache[:, :n]
        run(call._replace(latent_cache=latent, rope_cache=rope), "triton")

    step(300)
    before = torch.cuda.memory_allocated()
    for length in range(300, 10_300):
        step(length)
    assert torch.cuda.memory_allocated() == before
    assert planned.cache_info().currsize <= PLANS_KEPT
