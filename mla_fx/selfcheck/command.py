"""Prints the machine, the executors and the results."""

import contextlib
import importlib.metadata
import platform
import textwrap
from collections.abc import Iterable, Iterator

import torch

from mla_fx.kernels.common import trials
from mla_fx.lowering.aiter import installation
from mla_fx.lowering.device import gpu, why_no_triton
from mla_fx.ops.policy import EXECUTORS
from mla_fx.selfcheck.running import Result, check_aiter, run_case, tasks_for
from mla_fx.selfcheck.timing import METHOD

_VERDICTS = {True: "ok", False: "FAILED", None: "time"}


def check(device: torch.device, timed: bool = False) -> bool:
    """Whether every usable executor gave right answers."""
    print(f"device    {_describe(device)}")
    print(f"versions  {', '.join(_versions())}")
    results = []
    for executor in EXECUTORS:
        print(flush=True)
        found = (
            _aiter(device, timed) if executor == "aiter" else _in_process(executor, device, timed)
        )
        for result in found:
            first, *rest = result.details.splitlines()
            print(f"  {_VERDICTS[result.passed]:<7}{result.name:<46}{first}")
            print(*(" " * 9 + line + "\n" for line in rest), sep="", end="", flush=True)
            results.append(result.passed)
        for note in trials.notes() if executor == "triton" else ():
            print(textwrap.fill(note, 100, initial_indent="  note   ", subsequent_indent=" " * 9))
    if timed and device.type == "cuda":
        print("\n" + textwrap.fill(METHOD, 100))
    print(f"\n{results.count(True)} passed, {results.count(False)} failed")
    return False not in results


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"cpu ({platform.machine()})"
    facts = f"{gpu(device).arch}, {gpu(device).multiprocessors} multiprocessors"
    return f"{device}: {torch.cuda.get_device_name(device)} ({facts})"


def _versions() -> Iterator[str]:
    yield f"Python {platform.python_version()}"
    yield f"torch {torch.__version__}"
    for name, version in ("CUDA", torch.version.cuda), ("ROCm", torch.version.hip):
        if version:
            yield f"{name} {version}"
    for name in "mla-fx", "triton", "triton-rocm", "pytorch-triton-rocm", "transformers":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # all are optional
            yield f"{name} {importlib.metadata.version(name)}"


def _heading(executor: str, usable: bool, why: str) -> None:
    text = f"{executor}: {'usable' if usable else 'not usable'}. {why}."
    print(textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False), flush=True)


def _in_process(executor: str, device: torch.device, timed: bool) -> Iterable[Result]:
    if executor == "triton" and (reason := why_no_triton(device, forced=False)):
        _heading(executor, False, reason)
        return ()
    why = "It is plain PyTorch" if executor == "torch" else "Each kernel is compiled at first use"
    _heading(executor, True, why)
    return (run_case(case, executor, device) for case in tasks_for(executor, device, timed))


def _aiter(device: torch.device, timed: bool) -> Iterator[Result]:
    if installation.architecture(device) is None:  # then AITER is not imported
        _heading("aiter", False, str(installation.aiter_for(device)))
        return
    results = check_aiter(device, timed)
    died, loading = next(results)
    if died:
        _heading("aiter", False, "Loading it kills the process")
        yield loading
    elif loading.passed:
        _heading("aiter", True, f"{loading.details}, which can take minutes to build its kernels")
    else:
        _heading("aiter", False, loading.details)
    yield from (result for _, result in results)
