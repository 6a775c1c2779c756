"""Calls that skip PyTorch's dispatcher, and those that must not."""

import concurrent.futures
import functools
import gc
import re
import weakref

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mla_fx.lowering import dispatch
from mla_fx.ops import attention as attention_op
from mla_fx.ops import mla_attention, mxfp4_linear
from mla_fx.torch_internals import direct
from mla_fx.torch_internals.direct import is_plain_call
from tests.attention_cases import FP8, assert_right
from tests.linear_cases import FP32, TOLERANCE, operands, reference
from tests.numerics import relative_error
from tests.ops.test_attention import keywords, ragged


class Dispatched(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


class Called(TorchFunctionMode):
    __torch_function__ = Dispatched.__torch_dispatch__


class Marked(torch.Tensor):
    pass


def test_only_plain_tensors_skip_the_dispatcher(device):
    x = torch.ones(2, device=device)
    assert is_plain_call((x, None))
    with torch.inference_mode():
        assert is_plain_call((x, x + 1))
    for other in x.as_subclass(Marked), x.clone().requires_grad_(), x._neg_view(), 1.0:
        assert not is_plain_call((x, other))
    assert not is_plain_call((x.to("meta"),))
    with forward_ad.dual_level():
        assert not is_plain_call((x,))
    answers = []
    torch.vmap(lambda row: answers.append(is_plain_call((row,))) or row)(x)
    assert answers == [False]


@pytest.mark.parametrize("kind", [Dispatched, Called])
def test_a_mode_sees_the_ops(kind, device):
    mode, args, given = kind(), operands(5, 41, 96, device=device), keywords(ragged(device))
    mode.seen = []
    mla_attention(**given)  # so that the next is a repeat
    with mode:
        mxfp4_linear(*args)
        mla_attention(**given)
    assert {torch.ops.mla_fx.linear.default, torch.ops.mla_fx.attention.default} <= set(mode.seen)


def test_a_profiler_sees_an_eager_call(device):
    args, given = operands(5, 41, 96, device=device), keywords(ragged(device))
    mla_attention(**given)
    with torch.autograd.profiler.profile() as profile:
        mxfp4_linear(*args)
        mla_attention(**given)
    assert {"mla_fx::linear", "mla_fx::attention"} <= {e.name for e in profile.function_events}


def test_a_negated_view_is_no_repeat(device):
    given = keywords(ragged(device))
    want = mla_attention(**given | {"q_rope": -given["q_rope"]})
    mla_attention(**given)
    got = mla_attention(**given | {"q_rope": given["q_rope"]._neg_view()})
    torch.testing.assert_close(got, want)


def test_a_negated_view_is_read_as_its_values(device):
    x, *weight = operands(5, 41, 96, FP32, device)
    got = mxfp4_linear(x._neg_view(), *weight)
    assert relative_error(got, reference(-x, *weight)) < TOLERANCE[FP32]


BAD = {
    "q_rope": lambda t: t[:1],
    "kv_indptr": lambda t: t.float(),
    "kv_indices": lambda t: t.to("meta"),
    "q_latent": lambda t: t.clone().requires_grad_(),
    "latent_cache": lambda t: None,
    "kv_lens": lambda t: t.tolist(),
    "scale": lambda number: torch.tensor(number, dtype=torch.float64),
}


@pytest.mark.parametrize("name", BAD)
def test_a_good_call_does_not_excuse_the_next(name, device):
    given = keywords(call := ragged(device))
    given["return_lse"] = True
    assert_right(call, mla_attention(**given))
    for _ in range(2):
        with torch.enable_grad(), pytest.raises((TypeError, ValueError), match=name):
            mla_attention(**given | {name: BAD[name](given[name])})


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_tensor_after_a_good_call_is_an_exception(device):
    given = keywords(ragged(device))
    mla_attention(**given)
    with pytest.raises(RuntimeError):
        mla_attention(**given | {"q_rope": torch.nested.nested_tensor([*given["q_rope"]])})


def test_values_are_checked_at_each_call(device):
    given = keywords(ragged(device)) | {"check_values": device != "cpu"}
    mla_attention(**given), mla_attention(**given)
    given["kv_indices"][0] = 99
    with pytest.raises(ValueError, match=r"kv_indices\[0\] is 99"):
        mla_attention(**given)


@pytest.fixture
def nothing_seen(monkeypatch):
    monkeypatch.setattr(attention_op.attention.seen, "_groups", {})


def spy(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(name) or function(*args))
    return calls


def test_alternating_calls_are_each_checked_and_planned_once(
    device, monkeypatch, nothing_seen, fresh_plans
):
    checks = spy(monkeypatch, attention_op, "check_tensors")
    plans = spy(monkeypatch, dispatch, "make_plan")
    for _ in range(3):
        for heads, scale in (2, 0.1), (3, 0.1), (2, 0.2):
            call = ragged(device, heads=heads, scale=scale)
            assert_right(call, mla_attention(**keywords(call), return_lse=True))
    assert len(checks) == len(plans) == 3
    fresh_plans()
    mla_attention(**keywords(call), return_lse=True)
    assert len(plans) == 4


def test_a_repeated_call_gets_the_plan_for_its_addresses(device, monkeypatch, nothing_seen):
    call, problems = ragged(device, cache=FP8, scales="token"), []
    executor = type("Executor", (), {"run": lambda plan, call: problems.append(plan) or (0, 0)})
    monkeypatch.setattr(dispatch, "make_plan", lambda _, problem, policy: (executor, problem))
    monkeypatch.setattr(dispatch, "planned", functools.cache(lambda _: []))

    def moved(t, by):
        storage = t.new_empty(t.untyped_storage().nbytes() + by)
        return storage.as_strided(t.shape, t.stride(), t.storage_offset() + by)

    scales = call.latent_scale, call.rope_scale
    shared = scales[0], scales[0].view_as(scales[0])
    for changes in 2 * [
        {},
        {"q_rope": moved(call.q_rope, 1)},
        {"rope_cache": moved(call.rope_cache, 0)},
        {"kv_scale": shared},
    ]:
        mla_attention(**keywords(call) | {"kv_scale": scales} | changes)
    told = [(p.call.q_rope.misalignment, p.joint_cache, p.shares_scale) for p in problems]
    assert told == 2 * [(0, True, False), (2, True, False), (0, False, False), (0, True, True)]


def test_one_tensor_in_two_places_does_not_excuse_the_second(device, nothing_seen):
    call = ragged(device)
    given = keywords(call) | {"qo_indptr": call.kv_indptr}
    mla_attention(**given)
    with pytest.raises(TypeError, match="kv_indptr"):
        mla_attention(**given | {"kv_indptr": call.kv_indptr.float()})


@pytest.mark.parametrize("executor", ["torch", "triton"])
def test_a_repeated_call_reads_its_own_scale(executor, device):
    call = ragged(device, cache=FP8, scales="token")
    for number in 0.5, 0.25:
        scale = torch.full((1, 1), number, device=device)
        for given in number, scale[0, 0]:
            got = mla_attention(
                **keywords(call), kv_scale=given, return_lse=True, executor=executor
            )
            assert_right(call._replace(latent_scale=scale, rope_scale=scale), got)


def test_a_seen_call_keeps_no_tensor_alive(device, nothing_seen):
    given = keywords(ragged(device))
    mla_attention(**given), mla_attention(**given)
    references = [weakref.ref(t) for t in given.values() if torch.is_tensor(t)]
    del given
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_threads_get_their_own_answers_while_seen_calls_are_forgotten(device, monkeypatch):
    monkeypatch.setattr(direct, "LAYOUTS_KEPT", 2)
    calls = [keywords(ragged(device, heads=heads)) for heads in (1, 2, 3, 4)]
    alone = [mla_attention(**given) for given in calls]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = [*pool.map(lambda given: mla_attention(**given), calls * 10)]
    torch.testing.assert_close(together, alone * 10, rtol=0, atol=0)


def sites_of(compiled, *args):
    out, code = run_and_get_code(compiled, *args)
    return out, re.findall(r"linear\.default\.at\((.*?)\)", "".join(code))


def test_compiled_calls_share_a_site_only_with_equal_layouts(device):
    def products(x, codes, scales, bias):
        rows = x[:2], x[2:4], x[::2], x[:3]
        return [
            *(mxfp4_linear(r, codes, scales) for r in rows),
            mxfp4_linear(x[:2], codes, scales, bias),
        ]

    args = *operands(4, 41, 96, FP32, device), torch.randn(41, device=device)
    got, sites = sites_of(torch.compile(products, dynamic=False), *args)
    assert len(sites) == 5 and len(set(sites)) == 4 and "None" not in sites
    torch.testing.assert_close(got, products(*args), rtol=0, atol=0)


def test_a_site_takes_tensors_at_any_address(device):
    x, *weight = operands(4, 41, 96, FP32, device)
    compiled = torch.compile(mxfp4_linear, dynamic=False)
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    for given in x, shifted, x:
        assert relative_error(compiled(given, *weight), reference(x, *weight)) < TOLERANCE[FP32]


def test_a_call_with_dynamic_sizes_has_no_site(device):
    x, *weight = operands(7, 41, 96, FP32, device)
    compiled = torch.compile(mxfp4_linear, dynamic=True)
    assert sites_of(compiled, x, *weight)[1] == ["None"]
    for rows in x, x[:3].clone():
        assert relative_error(compiled(rows, *weight), reference(rows, *weight)) < TOLERANCE[FP32]
