"""Plans are made as often as needed and no more, and buffers are neither shared nor lost."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mla_fx.lowering.aiter import attention as aiter_executor
from mla_fx.lowering.aiter import buffers, settings
from mla_fx.lowering.aiter.buffers import BufferCache
from mla_fx.lowering.attention_problem import describe
from mla_fx.ops.attention import attention
from mla_fx.ops.policy import Policy, with_policy
from tests.amd.cases import check, make_call, on_gfx950
from tests.amd.stand_in import FP8
from tests.attention_cases import run, to_device

CPU = torch.device("cpu")


def fp8_call(amd, lengths, **keywords):
    return make_call(lengths, cache=amd.fp8, scales="shared", **keywords)


def planned_for(amd, call, keys):
    """With each request's one key repeated."""
    call = to_device(call, amd.device)
    latent, rope = (pool.expand(-1, keys, -1) for pool in call[2:4])
    return aiter_executor.plan(
        describe(call._replace(latent_cache=latent, rope_cache=rope)), Policy()
    )


def test_one_plan_for_repeated_equal_shapes(amd):
    for lengths in [[20, 20], [24, 24]] * 3:
        check(amd, fp8_call(amd, lengths))
    assert (len(amd.plans), len(amd.attentions)) == (2, 6)
    assert amd.attentions[0]["kv_indices"] is amd.attentions[4]["kv_indices"]


def test_shapes_that_share_a_bucket_do_not_share_a_plan(amd):
    for length in 65, 66, 67:
        check(amd, fp8_call(amd, [length] * 2))
    assert len(amd.plans) == 3


def test_one_plan_for_full_pages_whatever_their_numbers(amd):
    for _ in range(3):
        call = fp8_call(amd, [16, 16], paging="table", page_size=4)
        check(amd, call._replace(kv_lens=None))
    assert len(amd.plans) == 1


def test_one_plan_a_call_for_changing_lengths_in_the_same_buffers(amd):
    for lengths in [20, 3], [7, 20], [20, 0], [20, 0]:
        check(amd, fp8_call(amd, lengths))
    assert len(amd.plans) == 4
    assert len(amd.calls("get_mla_metadata_info_v1")) == 1


@on_gfx950
def test_bf16_is_persistent_only_for_few_long_requests(amd):
    def mode(requests, keys):
        return planned_for(amd, make_call([1] * requests), keys).launches.route.kernel.mode

    assert mode(1, 60_000) == mode(31, 8192) == "persistent"
    assert mode(1, 59_999) == mode(32, 8192) == "non-persistent"


@pytest.mark.parametrize("requests, splits", [(1, (16, 8)), (16, (16, 8)), (64, (4, 4))])
def test_gfx950_never_gets_16_splits(requests, splits):
    assert tuple(settings.non_persistent_splits(requests, 256, arch) for arch in FP8) == splits


@on_gfx950
@pytest.mark.parametrize(
    "requests, keys, granularity, cap",
    [(4, 1024, 64, -1), (4, 1025, 128, -1), (32, 9, 32, -1), (64, 1024, 16, 8), (65, 9, 16, -1)],
)
def test_the_published_settings_reach_the_planner(amd, requests, keys, granularity, cap):
    planned_for(amd, fp8_call(amd, [1] * requests), keys).metadata.get(None, None, None)
    (plan,) = amd.plans
    assert (plan["kv_granularity"], plan["max_split_per_batch"]) == (granularity, cap)


def test_outputs_are_fresh(amd):
    call = to_device(fp8_call(amd, [20, 20]), amd.device)
    first = attention(*with_policy(call, "aiter"))[0]
    assert attention(*with_policy(call, "aiter"))[0].data_ptr() != first.data_ptr()


def test_buffers_made_in_inference_mode_serve_outside_it(amd):
    with torch.inference_mode():
        check(amd, fp8_call(amd, [20, 3]))
    check(amd, fp8_call(amd, [3, 20]))
    assert len(amd.calls("get_mla_metadata_info_v1")) == 1


def test_a_thread_that_plans_between_anothers_plan_and_kernel(stand_in, monkeypatch, device):
    from mla_fx.lowering.aiter import installation

    both_planned, one_planner = threading.Barrier(2, timeout=60), threading.Lock()

    def plan_and_wait(*args, **keywords):
        with one_planner:
            stand_in.get_mla_metadata_v1(*args, **keywords)
        both_planned.wait()

    aiter = installation.find()._replace(get_mla_metadata_v1=plan_and_wait)
    monkeypatch.setattr(installation, "find", lambda: aiter)
    calls = [make_call(lengths, cache=stand_in.fp8) for lengths in ([20, 3], [9, 20])]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda call: run(to_device(call, device), "aiter"), calls))
    first, second = (set(plan["buffers"]) for plan in stand_in.plans)
    assert not first & second


def test_streams_do_not_share_buffers(amd, monkeypatch):
    for stream in 1, 2, 1:
        monkeypatch.setattr(buffers, "current_stream", lambda device, stream=stream: stream)
        check(amd, fp8_call(amd, [20, 3]))
    one, two, again = (call["work_indptr"] for call in amd.attentions)
    assert one is again and one is not two


def test_memory_is_bounded_while_a_cache_grows(amd, monkeypatch):
    monkeypatch.setattr(buffers.CACHE, "most_entries", 6)
    for length in range(1, 20):
        check(amd, fp8_call(amd, [length]))
    assert len(buffers.CACHE.recent) == 6


def test_a_capture_plans_changing_lengths_inside_the_graph(amd, monkeypatch):
    check(amd, fp8_call(amd, [20, 3]))
    monkeypatch.setattr(buffers, "is_capturing", lambda device: True)
    check(amd, fp8_call(amd, [20, 3]))
    eager, captured = amd.attentions
    assert len(amd.plans) == 2
    assert eager["work_indptr"] is not captured["work_indptr"]
    assert eager["qo_indptr"] is captured["qo_indptr"]  # so the graph need not fill it


class Probe:
    def __init__(self, cache):
        self.cache, self.filled = cache, 0

    def get(self, key, size=4, constant=True):
        def fill(new):
            self.filled += 1

        (buffer,) = self.cache.get(key, CPU, lambda: [(size, torch.uint8)], fill, constant)
        return weakref.ref(buffer)


def test_the_least_recently_used_go_first():
    probe = Probe(BufferCache(most_entries=3, most_bytes=100))
    a, b, c = map(probe.get, "abc")
    probe.get("a"), probe.get("d")
    assert a() is not None and b() is None and c() is not None
    assert probe.get("more than the bound", 101)() is None and a() is not None
    assert probe.get("nearly the bound", 99)() is not None and a() is None


def test_what_a_capture_uses_outlives_eviction(monkeypatch):
    probe = Probe(BufferCache(most_entries=2, most_bytes=100))
    used = probe.get("used")
    with monkeypatch.context() as patch:
        patch.setattr(buffers, "is_capturing", lambda device: True)
        patch.setattr(buffers, "current_stream", lambda device: 7)
        assert probe.get("used")() is used() and probe.filled == 1
    for key in range(5):
        probe.get(key)
    assert used() is not None and probe.get("used")() is used()


def test_a_capture_keeps_nothing_of_its_own_and_pins_within_bounds(monkeypatch):
    probe = Probe(BufferCache(most_entries=2, most_bytes=100))
    for key in range(4):
        warm = probe.get(key)
        with monkeypatch.context() as patch:
            patch.setattr(buffers, "is_capturing", lambda device: True)
            assert probe.get(key)() is (warm() if key < 2 else None)
            assert probe.get("first seen in a capture")() is None
    assert len(probe.cache.pinned) == 2


@pytest.mark.gpu
def test_a_replay_reads_its_buffers_after_eviction():
    cache, device, stream = BufferCache(2, 1 << 20), torch.device("cuda", 0), torch.cuda.Stream()

    def read(value):
        layouts = [(256, torch.int32)]
        return cache.get(value, device, lambda: layouts, lambda b: b[0].fill_(value), True)[0] + 0

    with torch.cuda.stream(stream):
        read(7)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            pinned, recorded = read(7), read(8)
        for value in range(100, 120):
            read(value)
        graph.replay()
        assert len(cache.pinned) == 1 and (pinned == 7).all() and (recorded == 8).all()


@pytest.mark.gpu
def test_kept_buffers_stay_out_of_the_pool_of_reduce_overhead():
    """Inductor raises if a warm-up leaves anything in its pool."""
    cache = BufferCache(2, 1 << 20)

    @torch.library.custom_op("mla_fx_tests::add_kept", mutates_args=())
    def add_kept(x: torch.Tensor) -> torch.Tensor:
        layouts = [(8, torch.float32)]
        return x + cache.get(0, x.device, lambda: layouts, lambda b: b[0].fill_(3), True)[0]

    add_kept.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: add_kept(x), mode="reduce-overhead")
    for step in range(4):
        assert (compiled(torch.full((8,), float(step), device="cuda")) == step + 3).all()
    assert len(cache.pinned) == 1
