"""A release of Triton that we have not run costs speed at worst, and says so."""

# ruff: noqa: E402 (Triton may be absent)

import warnings

import pytest
import torch

triton = pytest.importorskip("triton")

import mla_fx
from mla_fx import formats
from mla_fx.__main__ import main
from mla_fx.formats import Format
from mla_fx.kernels.common import (
    launch,
    trials,
)
from mla_fx.lowering.device import Gpu, gpu
from mla_fx.lowering.linear_problem import describe
from mla_fx.lowering.triton import (
    attention_kernels,
    attention_plan,
    linear_launch,
)
from mla_fx.ops.linear_call import LinearCall
from tests import expert_cases
from tests.attention_cases import BF16, FP8, MXFP4, check, make_call
from tests.kernels import test_expert_kernels
from tests.kernels.test_linear_kernels import assert_right, preferring
from tests.linear_cases import operands

KERNEL = trials.Subject("the kernel", "its twin", "attention")
PLACE = trials.Place(torch.device("cpu"), "sm90")
WIDE = (512, 64)


@pytest.fixture(autouse=True)
def next_release(tmp_path, monkeypatch, fresh_plans):
    monkeypatch.setenv("MLA_FX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials, "TESTED", {})
    monkeypatch.setattr(trials, "_failures", {})


@pytest.fixture
def hopper():
    if gpu(torch.device("cuda")).arch != "sm90":
        pytest.skip("needs the Gluon attention kernels")


def fail():
    raise RuntimeError("outer") from AttributeError("no attribute 'barrier'")


def test_a_trial_runs_once_for_a_release(monkeypatch):
    runs = []
    for version in "4.0.0", "4.0.0", "4.1.0":
        monkeypatch.setattr(triton, "__version__", version)
        trials._failures.clear()  # as in a new process
        for _ in range(2):
            assert trials.tuned(KERNEL, PLACE, lambda: runs.append(triton.__version__), int) == 0
    assert runs == ["4.0.0", "4.1.0"]
    assert trials.notes() == ()


def test_a_failure_is_remembered_and_told_once_a_process():
    for trial in fail, pytest.fail:
        trials._failures.clear()
        with pytest.warns(UserWarning, match="no attribute 'barrier'.*its twin") as told:
            assert [trials.tuned(KERNEL, PLACE, trial, pytest.fail) for _ in range(2)] == [None] * 2
        assert len(told) == 1
    assert "the kernel fails" in trials.notes("attention")[0]
    assert trials.notes("linear") == ()


def test_a_tested_release_has_no_trial_but_may_fail_to_compile(monkeypatch):
    monkeypatch.setattr(trials, "TESTED", {"sm90": (triton.__version__,)})
    assert trials.tuned(KERNEL, PLACE, fail, int) == 0
    with pytest.warns(UserWarning, match="the kernel fails"):
        assert trials.tuned(KERNEL, PLACE, pytest.fail, fail) is None


def test_a_lack_of_memory_is_not_held_against_the_kernel():
    def out_of_memory():
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        trials.passes(KERNEL, PLACE, out_of_memory)
    assert trials.passes(KERNEL, PLACE, int)


def test_a_trial_has_none_of_the_callers_modes():
    with torch.device("meta"), torch.autocast("cpu"):
        assert trials.passes(KERNEL, PLACE, lambda: (torch.eye(2) @ torch.eye(2)).numpy())


def test_the_switch(monkeypatch):
    monkeypatch.setenv("MLA_FX_GLUON", "0")
    assert trials.tuned(KERNEL, PLACE, pytest.fail, pytest.fail) is None
    assert trials.notes("linear") == ("MLA_FX_GLUON=0 selects the portable kernels",)
    monkeypatch.setenv("MLA_FX_GLUON", "off")
    with pytest.raises(ValueError, match="MLA_FX_GLUON is 'off'"):
        trials.gluon_is_on()


def test_explain_and_the_check_say_what_fell_back(device, capsys):
    def attend(q, kv):
        return (q @ kv.mT).softmax(-1) @ kv

    with pytest.warns(mla_fx.MlaFxWarning):
        trials.passes(KERNEL, PLACE, fail)
    args = torch.randn(2, 4, 32, device=device), torch.randn(2, 9, 32, device=device)
    (rewrite,) = mla_fx.explain(attend, options={"mla_fx.executor": "triton"})(*args).rewrites
    assert rewrite.notes == trials.notes() != ()
    assert main(["check", "--device", "cpu"]) == 0
    assert "note   the kernel fails with Triton" in capsys.readouterr().out


@pytest.mark.parametrize("wrong", [1.03, torch.nan])
def test_a_small_disagreement_counts(wrong):
    with pytest.raises(ArithmeticError, match="differs"):
        trials.require_agreement(torch.full((4,), wrong), torch.ones(4))


@pytest.mark.parametrize("cache", [Format.of(BF16), Format.of(FP8), formats.MXFP4], ids=str)
def test_the_small_problem_is_a_valid_call(cache, device):
    check(attention_plan._small_call(4, cache, torch.device("cpu")), "torch", device)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens, cache", [(1, BF16), (4, BF16), (1, MXFP4), (4, FP8)], ids=str)
def test_todays_attention_kernels_pass(tokens, cache, hopper):
    check(make_call([150], tokens, cache=cache, widths=WIDE), "triton", "cuda")
    assert [*trials._failures.values()] == [""] * 3  # the compiler, the launcher and the kernel


@pytest.mark.gpu
@pytest.mark.parametrize("rows, kernel", [(5, "mma"), (256, "wgmma"), (128, "specialized")])
def test_todays_linear_kernels_pass(rows, kernel, hopper):
    with preferring(kernel):
        assert_right(*operands(rows, 3072, 512, device="cuda"))
    assert [*trials._failures.values()] == [""] * 3


def test_the_pipelined_kernel_stands_in_for_the_specialized_one(monkeypatch):
    def try_it(plan, tiling):
        if tiling.kernel == "specialized":
            fail()
        return plan, None

    monkeypatch.setattr(linear_launch.Plan, "trial_call", try_it)
    for name in "prepare", "launch":
        monkeypatch.setattr(linear_launch.Plan, name, lambda *_: torch.ones(1))
    problem = describe(LinearCall(*operands(128, 8192, 4096)))
    plan = linear_launch.Plan(problem, Gpu("sm90", 132, 227 * 1024), search=False)
    assert plan.tilings(gluon=True)[0].kernel == "specialized"
    with pytest.warns(UserWarning, match="so the pipelined one takes its place"):
        assert plan.candidates()[0].kernel == "wgmma"


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 100])
def test_todays_routed_kernels_pass(tokens, hopper):
    test_expert_kernels.assert_right(expert_cases.operands(tokens, 4, 2, 256, 512, device="cuda"))
    assert [*trials._failures.values()] == [""] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["does not compile", "disagrees"])
def test_a_broken_attention_kernel_gives_way(fault, hopper, monkeypatch):
    kernel_of, prepare = attention_kernels._kernel_of, attention_plan.prepare

    def off_by_a_scale(problem, gpu, tiling):
        call = problem.call._replace(scale=problem.call.scale + tiling.gluon)
        return prepare(problem._replace(call=call), gpu, tiling)

    if fault == "disagrees":
        monkeypatch.setattr(attention_plan, "prepare", off_by_a_scale)
    else:
        monkeypatch.setattr(
            attention_kernels, "_kernel_of", lambda v: fail() if v.gluon else kernel_of(v)
        )
    with pytest.warns(UserWarning, match="Gluon attention kernel") as told:
        for length in 150, 151:
            check(make_call([length], widths=WIDE), "triton", "cuda")
    assert len(told) == 1


@pytest.mark.gpu
def test_a_changed_private_launcher_gives_way(monkeypatch):
    probe = launch.probe
    monkeypatch.setattr(launch, "probe", lambda place, fast: fail() if fast else probe(place, fast))
    with pytest.warns(UserWarning, match="private launcher"):
        check(make_call([150], widths=WIDE), "triton", "cuda")
    assert_right(*operands(5, 3072, 512, device="cuda"))


@pytest.mark.gpu
def test_no_trial_runs_during_a_capture(tmp_path):
    args = operands(5, 3072, 512, device="cuda")
    with warnings.catch_warnings(), torch.cuda.graph(torch.cuda.CUDAGraph()):
        warnings.simplefilter("error", UserWarning)
        torch.ops.mla_fx.linear(*args)
    assert not trials._failures
    assert_right(*args)
    assert trials._failures
