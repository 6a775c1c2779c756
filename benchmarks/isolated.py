"""Contenders in processes of their own: they compile side by side, and are timed in turns."""

import contextlib
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch


class Contender(NamedTuple):
    microseconds: Callable[[], float]  # of one round
    figures: Callable[[float], dict]  # is given the median of the rounds
    rounds: int = 1


_contender = None  # this process's


def _prepare(job):
    global _contender
    torch.set_grad_enabled(False)
    _contender = job()
    return _contender.rounds


def _call(name, *args):
    return getattr(_contender, name)(*args)


def in_turn(jobs):
    """The median time and the figures for each of `jobs`, a dict of makers of a `Contender`."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        homes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in jobs}
        preparing = {name: homes[name].submit(_prepare, job) for name, job in jobs.items()}
        rounds = {name: future.result() for name, future in preparing.items()}
        times = {name: [] for name in jobs}
        for finished in range(max(rounds.values())):
            for name in (name for name in jobs if finished < rounds[name]):
                times[name].append(homes[name].submit(_call, "microseconds").result())
        medians = {name: statistics.median(found) for name, found in times.items()}
        return {
            name: (median, homes[name].submit(_call, "figures", median).result())
            for name, median in medians.items()
        }
