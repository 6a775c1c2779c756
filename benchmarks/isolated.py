"""Contenders in processes of their own: they compile side by side, and are timed in turns."""

import contextlib
import multiprocessing
import statistics
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import NamedTuple

import torch

from benchmarks.rows import notice

SPAWN = multiprocessing.get_context("spawn")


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


def in_a_process(function, *args):
    with ProcessPoolExecutor(1, SPAWN) as home:
        return home.submit(function, *args).result()


@contextlib.contextmanager
def _prepared(jobs):
    """Yields each job's process and the future of its number of rounds, once all have compiled."""
    with contextlib.ExitStack() as stack:
        homes = {name: stack.enter_context(ProcessPoolExecutor(1, SPAWN)) for name in jobs}
        preparing = {name: homes[name].submit(_prepare, job) for name, job in jobs.items()}
        wait(preparing.values())
        yield homes, preparing


def one_at_a_time(jobs):
    """As `in_turn`, for contenders of one round that need the GPU's memory to themselves."""
    results, errors = {}, []
    with _prepared(jobs) as (homes, preparing):
        for name, home in homes.items():
            with home:
                try:
                    preparing[name].result()
                    time = home.submit(_call, "microseconds").result()
                    results[name] = time, home.submit(_call, "figures", time).result()
                except Exception as error:  # the others took minutes to compile
                    errors.append(error)
                    traceback.print_exc()
            notice(f"{', '.join(name)}: {results.get(name, 'failed')}")
    if errors:
        raise errors[0]
    return results


def in_turn(jobs):
    """The median time and the figures for each of `jobs`, a dict of makers of a `Contender`."""
    with _prepared(jobs) as (homes, preparing):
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
