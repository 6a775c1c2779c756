"""Runs cases, here or in a child process. `python -m` on this module is that child."""

import collections
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from mla_fx.lowering.aiter import installation
from mla_fx.ops.policy import Policy
from mla_fx.selfcheck.cases import Case, cases_for

MOST_DEATHS = 3  # each costs a fresh start of torch and AITER
_MARK = "mla_fx-check: "  # AITER prints to the same stream
_LINES_SHOWN = 8


class Result(NamedTuple):
    name: str
    passed: bool
    details: str


def run_case(case: Case, executor: str, device: torch.device) -> Result:
    torch.manual_seed(0)
    try:
        with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
            error = case.error(Policy(executor, case.precision), device)
    except Exception as failure:
        return Result(case.name, False, f"{type(failure).__name__}: {failure}")
    return Result(case.name, error < case.tolerance, f"error {error:.1e} of {case.tolerance:.1e}")


class Child:
    """AITER aborts the process on a call that it dislikes, and so can importing it."""

    def __init__(self, device: torch.device, first_case: int) -> None:
        self.last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_SHOWN)
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(device), str(first_case)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )

    def next_result(self) -> Result | None:
        """None once the child has ended."""
        assert self.process.stdout is not None
        self.last_lines.clear()
        for line in self.process.stdout:
            _, mark, message = line.partition(_MARK)
            if mark:
                return Result(*json.loads(message))
            self.last_lines.append(line.rstrip())
        return None

    def cause_of_death(self) -> str:
        code = self.process.wait()
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        return "\n".join([f"the process ended with {how}", *self.last_lines])

    def close(self) -> None:
        with self.process:
            self.process.kill()


def check_aiter(device: torch.device) -> Iterator[tuple[bool, Result]]:
    """First whether AITER is usable, then each case. The flag says that the child died of it."""
    names = [case.name for case in cases_for("aiter", device)]
    done = 0
    for attempt in range(MOST_DEATHS):
        child = Child(device, done)
        try:
            found = child.next_result()
            if found is None:
                yield True, Result("loading AITER", False, child.cause_of_death())
                return
            if attempt == 0 or not found.passed:
                yield False, found
            if not found.passed:
                return
            while done < len(names) and (result := child.next_result()):
                done += 1
                yield False, result
            if done < len(names):
                done += 1
                yield True, Result(names[done - 1], False, child.cause_of_death())
        finally:
            child.close()
        if done == len(names):
            return
    skipped = f"not run, after {MOST_DEATHS} processes had died"
    yield False, Result(f"the other {len(names) - done} cases", False, skipped)


def _be_the_child(device: torch.device, first_case: int) -> None:
    def send(result: Result) -> None:
        print(_MARK + json.dumps(result), flush=True)

    aiter = installation.aiter_for(device)
    if isinstance(aiter, str):
        send(Result("loading AITER", False, aiter))
        return
    send(Result("loading AITER", True, f"AITER {aiter.version}"))
    for case in cases_for("aiter", device)[first_case:]:
        send(run_case(case, "aiter", device))


if __name__ == "__main__":
    _be_the_child(torch.device(sys.argv[1]), int(sys.argv[2]))
