"""Jobs that are prepared side by side in processes, and then measured one at a time."""

import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from typing import Any, NamedTuple

import torch

from benchmarks.rows import notice

Job = Callable[[], Callable[[], Any]]  # it prepares, and returns the function that measures


class Failure(NamedTuple):
    message: str


_prepared: dict[str, Callable[[], Any]] = {}  # in a worker


def _prepare(name: str, job: Job) -> None:
    torch.set_grad_enabled(False)
    try:
        _prepared[name] = job()
    finally:
        _release_the_gpu()


def _measure(name: str) -> Any:
    try:
        return _prepared.pop(name)()
    finally:
        _release_the_gpu()


def _release_the_gpu() -> None:
    """Raises if a kernel has faulted, which spoils the process for good."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


class _Worker:
    def __init__(self, timeout: float) -> None:
        self._pool = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid)
        self._timeout = timeout
        self.alive = True
        self.holds: list[str] = []

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """The function's result, or a `Failure`."""
        pid = self._pid.result()  # starting does not count against the timeout
        try:
            return self._pool.submit(function, *args).result(self._timeout)
        except futures.TimeoutError:
            os.kill(pid, signal.SIGKILL)
            self.stop()
            return Failure(f"no answer in {self._timeout:g} seconds")
        except Exception as error:
            died = isinstance(error, futures.BrokenExecutor)
            if died or self._pool.submit(_release_the_gpu).exception():
                self.stop()
            notice("".join(traceback.format_exception(error)))
            return Failure(f"{type(error).__name__}: {error}")

    def stop(self) -> None:
        self.alive = False
        self._pool.shutdown(wait=False)  # unloading PyTorch takes seconds, so all do it at once


def _prepare_all(workers: list[_Worker], waiting: deque[tuple[str, Job]]) -> dict[str, Failure]:
    failures = {}

    def serve(worker: _Worker) -> None:
        while worker.alive:
            try:
                name, job = waiting.popleft()
            except IndexError:
                return
            start = time.perf_counter()
            if failure := worker.call(_prepare, name, job):
                failures[name] = failure
            else:
                worker.holds.append(name)
            verb = "failed" if failure else "compiled"
            notice(f"{verb} in {time.perf_counter() - start:.0f} s: {name}")

    with futures.ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(serve, workers))
    return failures


def measured(jobs: Mapping[str, Job], processes: int, timeout: float) -> Iterator[tuple[str, Any]]:
    """Each job's name, and its measurement or a `Failure`.

    Nothing else runs while a job is measured. A job that takes its process with it fails alone:
    the others that the process held are prepared again in a new one.
    """
    left = dict(jobs)
    while left:
        workers = [_Worker(timeout) for _ in range(min(processes, len(left)))]
        try:
            for name, failure in _prepare_all(workers, deque(left.items())).items():
                del left[name]
                yield name, failure
            homes = {name: worker for worker in workers for name in worker.holds}
            for name in list(left):
                if name in homes and homes[name].alive:
                    del left[name]
                    yield name, homes[name].call(_measure, name)
        finally:
            for worker in workers:
                worker.stop()
