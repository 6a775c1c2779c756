"""What an executor is, which there are, how one is chosen, and the cache of their plans."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from mla_fx.errors import ExecutorError
from mla_fx.ops.policy import EXECUTORS, Policy

PLANS_KEPT = 2048  # a plan has a place under its layouts, and one under each site


class Executor(Protocol):
    """A module that runs one operation.

    A problem is a description of a call that holds no tensor and no tensor's values.
    It may have `plan(problem, policy)`, whose result serves all calls of those layouts, on any
    thread and stream. Else the problem is the plan. Importing it must not import Triton or AITER.
    """

    def supports(self, problem: Any, policy: Policy) -> str | None:
        """None if this executor can run the problem, else the cause and the remedy."""

    def run(self, plan: Any, call: Any) -> Any:
        """The op's outputs, freshly allocated."""


class Choice(NamedTuple):
    name: str
    executor: Executor
    passed_over: dict[str, str]  # the executors before it, each with its reason


_registered: defaultdict[str, dict[str, Executor]] = defaultdict(dict)


def register(name: str, **by_operation: Executor) -> None:
    """An executor names only the operations that it has."""
    for operation, executor in by_operation.items():
        _registered[operation][name] = executor


def choose(operation: str, problem: Any, policy: Policy) -> Choice:
    """The forced executor, or the first that supports the problem."""
    executors = _registered[operation]
    names = [name for name in EXECUTORS if name in executors]
    passed_over: dict[str, str] = {}
    reason: str | None = "it has no such operation"
    for name in (name for name in names if policy.executor in ("auto", name)):
        if (reason := executors[name].supports(problem, policy)) is None:
            return Choice(name, executors[name], passed_over)
        passed_over[name] = reason
    usable = [name for name in names if executors[name].supports(problem, policy) is None]
    raise ExecutorError(
        f"mla_fx.executor={policy.executor!r} cannot run this {operation}: {reason}. "
        f"Choices that can: {', '.join(['auto', *usable] if usable else ['none'])}."
    )


@functools.lru_cache(maxsize=PLANS_KEPT)
def planned(signature: Hashable) -> list[Any]:
    """The place for the executor and plan of such calls. A plan owns no device memory."""
    return []


def make_plan(operation: str, problem: Any, policy: Policy) -> tuple[Executor, Any]:
    executor = choose(operation, problem, policy).executor
    return executor, executor.plan(problem, policy) if hasattr(executor, "plan") else problem


def bucket(size: int) -> int:
    """Round up to one of four sizes an octave, so that a growing cache needs few searches."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step
