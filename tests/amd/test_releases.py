"""A release of AITER that we have not read is asked what it has, and checked before it is used."""

import subprocess
from unittest import mock

import pytest
import torch

from mla_fx.errors import MlaFxWarning
from mla_fx.kernels.common import trials
from mla_fx.lowering.aiter import installation, releases
from mla_fx.lowering.aiter.allow_list import Cell
from mla_fx.ops.attention import attention
from mla_fx.selfcheck import trial
from tests.amd.cases import check, make_call, on_gfx950
from tests.amd.test_declining import refused
from tests.attention_cases import to_device

NEWER = "0.1.28.post1"
pytestmark = on_gfx950


@pytest.fixture
def newer(stand_in, install, monkeypatch, tmp_path):
    stand_in.version = NEWER
    install(stand_in.arch, stand_in.modules())
    monkeypatch.setenv("MLA_FX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials, "_failures", {})
    # Where the tests run on a GPU, it must not count as one that is spared the trials.
    monkeypatch.setattr(trials, "passes", _without_exemption(trials.passes))
    return stand_in


def _without_exemption(passes):
    def ask(subject, place, run):
        with mock.patch.dict(trials.TESTED, clear="AITER" in subject.name):
            return passes(subject, place, run)

    return ask


@pytest.fixture
def children(monkeypatch):
    """Stands for the child processes. Each ends with `children.return_value`."""
    run = mock.Mock(return_value=subprocess.CompletedProcess([], 0, ""))
    monkeypatch.setattr(releases, "subprocess", mock.Mock(run=run))
    return run


@pytest.mark.parametrize(
    "version, is_newer", [("0.1.20.post1", False), ("0.1.21.dev46", True), ("0.2.0", True)]
)
def test_which_are_newer(arch, version, is_newer):
    assert installation.is_newer_than_read(version) == is_newer


def test_the_release_that_was_read_starts_no_child(children, amd):
    check(amd, make_call([9, 4]))
    assert not children.called


def test_each_choice_is_checked_once_and_remembered_on_disk(newer, children, amd, fresh_plans):
    for call in make_call([9, 4]), make_call([5]), make_call([5], heads=12):
        check(amd, call)
    assert children.call_count == 1
    trials._failures.clear(), fresh_plans()  # as in the next process
    check(amd, make_call([9, 4]))
    check(amd, make_call([9, 4], cache=amd.fp8))
    assert children.call_count == 2


def test_heads_that_it_no_longer_has_are_padded_or_declined(newer, children, amd):
    newer.dropped = {32, 48, 128}
    assert check(amd, make_call([9], heads=32, cache=amd.fp8))[3] == 64
    refused(to_device(make_call([9], heads=128, cache=amd.fp8), amd.device), NEWER, "no kernel")


def test_a_full_gpu_is_not_held_against_it(newer, children, amd):
    children.return_value.returncode = releases.OUT_OF_MEMORY
    refused(to_device(make_call([9]), amd.device), "no memory left")
    children.return_value.returncode = 0
    check(amd, make_call([9]))


def test_an_abort_sends_the_call_elsewhere(newer, children, amd):
    children.return_value = subprocess.CompletedProcess([], -6, "cannot find suitable kernel\n")
    with pytest.warns(MlaFxWarning, match="signal 6.*cannot find suitable kernel"):
        refused(to_device(make_call([9]), amd.device), "16 heads x 1", "failed its check")
    assert not amd.log and children.call_count == 1 and NEWER in trials.notes("attention")[-1]


def test_the_child_compares_a_gemm(amd):
    assert trial.compare(torch.device(amd.device), "linear", [4, 64, 256]) is None
    assert len(amd.calls("gemm_a16wfp4")) == 1


@pytest.mark.sweep
def test_a_real_child_finds_a_kernel_that_has_changed(newer, amd, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from tests.amd.stand_in import StandIn\n"
        f"aiter = StandIn('gfx950', {newer.compute_units}, {NEWER!r})\n"
        "aiter._real = lambda name, values, scale: values.float()\n"  # it ignores its scales
        "aiter.take_over()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    check(amd, make_call([9, 4]))
    cell = Cell("persistent", "bf16", "fp8", 16, 1, False)
    with pytest.warns(MlaFxWarning, match=f"{cell}.*differs from the Triton kernel"):
        attention(*to_device(make_call([9, 4], cache=amd.fp8, scales="shared"), amd.device))
    assert len(amd.attentions) == 1
