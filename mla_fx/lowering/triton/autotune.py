"""Times candidate plans on the user's device, and remembers the winner on disk."""

import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from mla_fx import disk_cache

T = TypeVar("T")

ROUNDS = 11
# The first candidate is the rules' choice. Another must win by more than the noise.
MARGIN = 0.97
_FLUSH_BYTES = 256 * 2**20  # more than any last-level cache

_searching = threading.Lock()


def fastest(
    problem: Any, candidates: Sequence[T], run: Callable[[T], Any], device: torch.device
) -> int | None:
    """The index of the fastest candidate, or None if a graph capture rules out a search for now.

    The `repr` of the problem and of the candidates keys the file, so it must be the same in every
    process. `run` is called many times with each candidate, and may write only to fresh memory.
    """
    if len(candidates) == 1:
        return 0
    key = disk_cache.key_of((problem, list(candidates)), device)
    with _searching:  # two searches at once would disturb each other's times
        best = disk_cache.recall(key).get("best")
        if type(best) is int and 0 <= best < len(candidates):
            return best
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        times = measure(candidates, run, device)
        best = min(range(len(times)), key=times.__getitem__)
        best = best if times[best] < MARGIN * times[0] else 0
        disk_cache.remember(key, best=best, seconds=times)
    return best


def measure(candidates: Sequence[T], run: Callable[[T], Any], device: torch.device) -> list[float]:
    """Median seconds. Candidates take turns, so that a drifting clock favours none."""
    for candidate in candidates:
        run(candidate)  # compiles
    timed = _gpu_timer(device) if device.type == "cuda" else _wall_seconds
    rounds = [[timed(run, candidate) for candidate in candidates] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _wall_seconds(run: Callable[[T], Any], candidate: T) -> float:
    start = time.perf_counter()
    run(candidate)
    return time.perf_counter() - start


def _gpu_timer(device: torch.device) -> Callable[[Callable[[Any], Any], Any], float]:
    size = min(_FLUSH_BYTES, torch.cuda.mem_get_info(device)[0] // 2)
    flush = torch.empty(size, dtype=torch.uint8, device=device)

    def seconds(run: Callable[[Any], Any], candidate: Any) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # This empties the cache, and keeps the GPU busy while the host queues the launch.
        for _ in range(4):
            flush.zero_()
        start.record()
        run(candidate)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return seconds
