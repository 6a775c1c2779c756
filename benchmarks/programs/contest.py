"""One program under our backend and under stock Inductor: compiled, checked, then measured."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

import mla_fx
from benchmarks import timing
from benchmarks.attention import distance
from benchmarks.programs.generator import Program
from benchmarks.rows import OURS
from mla_fx import Report

STOCK = "Inductor"
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 5e-3, torch.float32: 1e-4}


@dataclasses.dataclass
class Result:
    outcome: str  # "fused", "declined" for speed, or "missed"
    executors: list[str]  # of the rewrites
    report: str
    errors: dict[str, float]  # relative L2, against eager
    peak_bytes: dict[str, int]
    microseconds: dict[str, float]


def _inputs(program: Program) -> tuple[Any, ...]:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return program.inputs()


def prepare(program: Program) -> Callable[[], Result]:
    """Compiles and checks. It keeps no tensors, so the GPU is free for the others."""
    before = mla_fx.summary()
    contenders = {
        name: torch.compile(program.run, backend=backend, dynamic=False, fullgraph=True)
        for name, backend in ((OURS, "mla_fx"), (STOCK, "inductor"))
    }
    args = _inputs(program)
    eager, errors = program.run(*args), {}
    for name, fn in contenders.items():
        with torch._dynamo.config.patch(recompile_limit=256):  # all programs share their code
            errors[name] = distance(fn(*args), eager)
        if not errors[name] < TOLERANCES[program.dtype]:
            raise AssertionError(f"{name} is wrong: relative error {errors[name]:.2g}")
    after = mla_fx.summary()
    report = Report(after.rewrites[len(before.rewrites) :], after.misses[len(before.misses) :], 1)
    return functools.partial(_measure, program, contenders, report, errors)


def _measure(
    program: Program,
    contenders: dict[str, Callable[..., Any]],
    report: Report,
    errors: dict[str, float],
) -> Result:
    args, peaks = _inputs(program), {}
    with torch.compiler.set_stance("fail_on_recompile"):
        for name, fn in contenders.items():
            fn(*args)  # cuBLAS may allocate its workspace
            peaks[name] = timing.peak_extra_bytes(fn, args)
        if torch.cuda.is_available():
            times = timing.graphs_in_turn(contenders, timing.cold_copies(args))
        else:
            times = timing.processor_in_turn(contenders, args)
    executors = [rewrite.executor for rewrite in report.rewrites]
    left = "declined" if any(miss.declined for miss in report.misses) else "missed"
    return Result("fused" if executors else left, executors, str(report), errors, peaks, times)
