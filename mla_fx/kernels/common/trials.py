"""Tries what rests on Triton's unstable parts, once, on a release or GPU that we have not run.

Gluon is experimental and the fast launcher is private, so any release may break them. Each has a
slower stand-in. This module imports Triton only when there is something to try.
"""

import concurrent.futures
import os
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mla_fx import disk_cache
from mla_fx.errors import MlaFxWarning

T = TypeVar("T")

# The test suite has passed with these, so they are spared the trials' compile time.
TESTED = {"sm90": ("3.6.0",)}
TOLERANCE = 2**-6  # between two kernels that each round to bf16


class Subject(NamedTuple):
    name: str
    stand_in: str
    operation: str | None  # "attention", "linear", or None for both


class Place(NamedTuple):
    device: torch.device
    arch: str


_failures: dict[tuple[Subject, Place], str | None] = {}


def gluon_is_on() -> bool:
    setting = os.environ.get("MLA_FX_GLUON") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"MLA_FX_GLUON is {setting!r}, but must be 0 or 1")
    return setting == "1"


def is_capturing(device: torch.device) -> bool:
    """No trial can run then, so what is planned during a CUDA graph's capture is not kept."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def passes(subject: Subject, place: Place, trial: Callable[[], None]) -> bool | None:
    """Whether `trial` ends without an error, or None if that cannot be found out now."""
    import triton

    if (subject, place) not in _failures and triton.__version__ not in TESTED.get(place.arch, ()):
        key = disk_cache.key_of((subject.name, place.arch), place.device)
        failure = disk_cache.recall(key).get("failure")
        if not isinstance(failure, str):
            if is_capturing(place.device):
                return None
            disk_cache.remember(key, failure=(failure := _run(trial, place.device)))
        _record(subject, place, failure)
    return not _failures.get((subject, place))


def tuned(
    subject: Subject, place: Place, trial: Callable[[], None], build: Callable[[], T]
) -> T | None:
    """A Gluon kernel from `build`, or None where the portable one must run."""
    if not gluon_is_on() or not passes(subject, place, trial):
        return None
    try:
        return build()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # ptxas can fail on one variant of a kernel that passed
        _record(subject, place, _summary(error))
        return None


def require_agreement(tuned: Tensor, portable: Tensor) -> None:
    error = ((tuned.float() - portable.float()).norm() / portable.float().norm()).item()
    if not error < TOLERANCE:
        raise ArithmeticError(f"it differs from the portable kernel by {error:.2g}")


def notes(operation: str | None = None) -> tuple[str, ...]:
    """Why an operation, or any, may run slower in this process than it could."""
    found = [] if gluon_is_on() else ["MLA_FX_GLUON=0 selects the portable kernels"]
    for (subject, _), failure in list(_failures.items()):
        if failure and (operation is None or subject.operation in (None, operation)):
            found.append(failure)
    return tuple(dict.fromkeys(found))


def _run(trial: Callable[[], None], device: torch.device) -> str:
    """In a thread, which has none of the caller's fake mode, autocast, stream or memory pool."""

    def on_the_device() -> None:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            trial()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(on_the_device).exception()
    if isinstance(error, torch.OutOfMemoryError):  # that says nothing about the subject
        raise error
    return "" if error is None else _summary(error)


def _summary(error: BaseException) -> str:
    while error.__cause__ is not None:  # Triton wraps an error once for each calling function
        error = error.__cause__
    lines = " ".join(str(error).strip().splitlines()[-3:])
    return f"{type(error).__name__}: {' '.join(lines.split())[:300]}"


def _record(subject: Subject, place: Place, failure: str) -> None:
    import triton

    message = failure and (
        f"{subject.name} fails with Triton {triton.__version__} on {place.arch} ({failure}), so "
        f"{subject.stand_in} takes its place; please report it"
    )
    is_news = message and message not in _failures.values()
    _failures[subject, place] = message
    if is_news:
        warnings.warn(f"mla_fx: {message}", MlaFxWarning, stacklevel=1)
