"""Runs cases, here or in a child process. `python -m` on this module is that child."""

import collections
import json
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from mla_fx.errors import ExecutorError
from mla_fx.lowering.aiter import installation, releases
from mla_fx.ops.policy import Policy
from mla_fx.selfcheck.cases import Case, cases_for
from mla_fx.selfcheck.timing import Timing, time, timings_for

MOST_DEATHS = 3  # each costs a fresh start of torch and AITER
_MARK = "mla_fx-check: "  # AITER prints to the same stream
_LINES_SHOWN = 8


class Result(NamedTuple):
    name: str
    passed: bool | None  # None for a time, which is not judged
    details: str


def tasks_for(executor: str, device: torch.device, timed: bool) -> list[Case | Timing]:
    return [*cases_for(executor, device), *(timings_for(executor) if timed else ())]


def run_case(case: Case | Timing, executor: str, device: torch.device) -> Result:
    torch.manual_seed(0)
    try:
        with torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
            if isinstance(case, Timing):
                return Result(case.name, None, time(case, executor, device))
            error = case.error(Policy(executor, case.precision), device)
    except Exception as failure:
        if isinstance(case, Timing) and isinstance(failure, ExecutorError):
            return Result(case.name, None, f"declined: {failure}")
        return Result(case.name, False, f"{type(failure).__name__}: {failure}")
    return Result(case.name, error < case.tolerance, f"error {error:.1e} of {case.tolerance:.1e}")


class Child:
    """AITER aborts the process on a call that it dislikes, and so can importing it."""

    def __init__(self, device: torch.device, first_case: int, timed: bool) -> None:
        self.last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_SHOWN)
        arguments = str(device), str(first_case), str(int(timed))
        self.process = subprocess.Popen(**releases.child(__name__, *arguments))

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
        return "\n".join([releases.how_it_ended(self.process.wait()), *self.last_lines])

    def close(self) -> None:
        with self.process:
            self.process.kill()


def check_aiter(device: torch.device, timed: bool) -> Iterator[tuple[bool, Result]]:
    """First whether AITER is usable, then each case. The flag says that the child died of it."""
    names = [case.name for case in tasks_for("aiter", device, timed)]
    done = 0
    for attempt in range(MOST_DEATHS):
        child = Child(device, done, timed)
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


def _be_the_child(device: torch.device, first_case: int, timed: bool) -> None:
    def send(result: Result) -> None:
        print(_MARK + json.dumps(result), flush=True)

    aiter = installation.aiter_for(device)
    if isinstance(aiter, str):
        send(Result("loading AITER", False, aiter))
        return
    send(Result("loading AITER", True, f"AITER {aiter.version}"))
    for case in tasks_for("aiter", device, timed)[first_case:]:
        send(run_case(case, "aiter", device))


if __name__ == "__main__":
    releases.is_being_checked = True
    _be_the_child(torch.device(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "1")
