"""`python -m mla_fx check`."""

import math
import re
import subprocess
import sys

import pytest
import torch

from mla_fx.__main__ import main
from mla_fx.lowering.aiter import allow_list, installation
from mla_fx.lowering.torch import attention as torch_executor
from mla_fx.selfcheck import command, running, timing
from mla_fx.selfcheck.cases import cases_for
from mla_fx.selfcheck.reference import relative_error

CPU = torch.device("cpu")


@pytest.fixture
def quick(monkeypatch):
    """Leaves out the case that calls torch.compile."""
    monkeypatch.setattr(command, "tasks_for", lambda *where: running.tasks_for(*where)[1:])


@pytest.fixture
def amd_child(monkeypatch, tmp_path, quick):
    """`amd_child(source)`: the CPU is a gfx942, and children run `source` on the stand-in first."""

    def prepare(source=""):
        (tmp_path / "sitecustomize.py").write_text(
            "import os\n"
            "os.environ['TRITON_INTERPRET'] = '1'\n"
            "import torch\n"
            "from tests.amd.stand_in import StandIn\n"
            "torch.set_num_threads(1)\n"
            "aiter = StandIn('gfx942')\n"
            f"{source}\n"
            "aiter.take_over()\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(installation, "architecture", lambda device: "gfx942")

    return prepare


def lines(output, start):
    return [line for line in output.splitlines() if line.strip().startswith(start)]


def test_the_command_on_this_machine(request):
    done = subprocess.run(
        [sys.executable, "-m", "mla_fx", "check"],
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"torch {torch.__version__}" in done.stdout and "torch: usable" in done.stdout
    assert ("triton: usable" in done.stdout) == torch.cuda.is_available()
    assert torch.version.hip or "aiter: not usable. AITER needs an AMD GPU" in done.stdout
    assert len(lines(done.stdout, "ok")) >= 4 and done.stdout.endswith(" passed, 0 failed\n")


def test_wrong_answers_and_errors_fail_it(quick, monkeypatch, capsys):
    right = torch_executor.run

    def wrong(plan, call):
        if call.return_lse:
            raise RuntimeError("out of luck")
        return right(plan, call._replace(scale=call.scale * 1.02))

    monkeypatch.setattr(torch_executor, "run", wrong)
    assert main(["check", "--device", "cpu"]) == 1
    output = capsys.readouterr().out
    inexact, *raised = lines(output, "FAILED")
    assert "paged FP8 decode" in inexact
    assert len(raised) == 2 and all("RuntimeError: out of luck" in line for line in raised)
    assert output.endswith("2 passed, 3 failed\n")


def test_nan_and_misplaced_infinities_are_never_within_tolerance():
    want = torch.tensor([[1.0, -math.inf]], dtype=torch.float64)
    assert relative_error(want.float(), want) == 0
    for got in [math.nan, -math.inf], [1.0, 0.0], [1.0]:
        assert math.isnan(relative_error(torch.tensor([got]), want))


@pytest.mark.sweep
def test_an_abort_in_aiter_is_reported_and_the_other_cases_still_run(amd_child, capfd, monkeypatch):
    few = [*allow_list.cells("gfx942")][5:7]  # the first has 8 heads
    monkeypatch.setattr(allow_list, "cells", lambda arch: few)
    amd_child(
        "from mla_fx.lowering.aiter import allow_list\n"
        "cells = allow_list.cells\n"
        "allow_list.cells = lambda arch: [*cells(arch)][5:7]\n"
        "attend = aiter._attend\n"
        "def fussy(q, *rest):\n"
        "    if q.shape[1] == 8:\n"
        "        print('[AITER] cannot find suitable kernel', flush=True)\n"
        "        os.kill(os.getpid(), 9)\n"
        "    return attend(q, *rest)\n"
        "aiter._attend = fussy"
    )
    assert main(["check", "--device", "cpu"]) == 1
    output = capfd.readouterr().out
    (failed,) = lines(output, "FAILED")
    assert "8 heads x 1" in failed and "signal 9" in failed
    assert "aiter: usable. AITER 0.1.20" in output and "cannot find suitable kernel" in output
    reported = re.findall(r"^  (?:ok    |FAILED) (.+?)  ", output.split("triton:")[0], re.MULTILINE)
    assert reported == [case.name for case in cases_for("aiter", CPU)]


def test_times_are_shown_and_not_judged(quick, monkeypatch, capsys, device):
    for name, shapes in ("DECODES", [(16, 2, 64)]), ("WIDE_DECODE", (32, 1, 64)):
        monkeypatch.setattr(timing, name, shapes)
    monkeypatch.setattr(timing, "LINEARS", [(4, 64, 256)])
    assert main(["check", "--time", "--device", device]) == 0
    output = capsys.readouterr().out.split("torch: usable")[1]
    times = lines(output, "time ")
    assert len(times) == 7 and all(re.search(r"\d us +\d+ GB/s$", line) for line in times)
    assert "decode FP8, 16 heads, 2 x 64" in times[2] and "linear 4 x 64 x 256" in times[6]


@pytest.mark.sweep
def test_aiter_is_timed_in_its_child_where_it_has_a_kernel(amd_child, capfd):
    amd_child(
        "from mla_fx.selfcheck import cases, timing\n"
        "cases.cases_for = lambda *where: []\n"
        "timing.DECODES, timing.WIDE_DECODE, timing.LINEARS = [], (16, 1, 8), [(4, 8, 256)]"
    )
    child = running.Child(CPU, 0, timed=True)
    _, *decodes, product = iter(child.next_result, None)
    child.close()
    assert [(r.passed, r.details[-4:]) for r in decodes] == [(None, "GB/s")] * 3
    assert product.passed is None and "declined" in product.details and "gfx942" in product.details


class ScriptedChild:
    """Says that AITER loaded, or why not, and then dies."""

    first_words = None

    def __init__(self, device, first_case, timed):
        self.words = [None, self.first_words]

    def next_result(self):
        return self.words.pop()

    def cause_of_death(self):
        return "the process ended with signal 6 (Aborted)"

    def close(self):
        pass


@pytest.mark.parametrize(
    "first_words, status, failures, said",
    [
        (None, 1, 1, "Loading it kills the process"),
        (running.Result("", False, "AITER is not installed"), 0, 0, "not usable. AITER is not"),
        (running.Result("", True, "AITER 0.1.20"), 1, 4, "not run, after 3 processes had died"),
    ],
)
def test_an_aiter_that_runs_nothing(
    quick, monkeypatch, capsys, first_words, status, failures, said
):
    monkeypatch.setattr(installation, "architecture", lambda device: "gfx942")
    monkeypatch.setattr(running, "Child", ScriptedChild)
    monkeypatch.setattr(ScriptedChild, "first_words", first_words)
    assert main(["check", "--device", "cpu"]) == status
    output = capsys.readouterr().out
    assert said in output and len(lines(output, "FAILED")) == failures


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "required"),
        (["check", "--device", "rocm"], "AMD GPUs are cuda"),
        (["check", "--device", "cuda:99"], "there is no cuda:99"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
