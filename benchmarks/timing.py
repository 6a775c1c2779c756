"""How every benchmark measures."""

import statistics
import time
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

COLD_BYTES = 250_000_000  # several times the L2 cache
MOST_COPIES = 256
# A capture frees PyTorch's cached memory. Just after gigabytes are freed, reads are 13% slower.
SETTLE_SECONDS = 0.2


def size_in_bytes(tensors):
    return sum(t.nbytes for t in tree_leaves(tensors) if isinstance(t, torch.Tensor))


def cold_copies(args):
    """Enough copies of the arguments that none is still in L2 when its turn comes again."""
    count = min(-(-COLD_BYTES // size_in_bytes(args)), MOST_COPIES)
    return [args] + [tree_map_only(torch.Tensor, torch.clone, args) for _ in range(count - 1)]


def graph_microseconds(fn, copies, replays=15):
    """Median time of a call, from replays of one CUDA graph that calls `fn` on every copy."""
    fn(*copies[0])
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for args in copies:
            fn(*args)
    time.sleep(SETTLE_SECONDS)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for _ in range(3):
        graph.replay()
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [marks[i].elapsed_time(marks[i + 1]) for i in range(replays)]
    return statistics.median(times) * 1000 / len(copies)


def wall_microseconds(fn, args, calls=200, rounds=7):
    """Median wall-clock time of a call, launch overhead included."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(calls):
            fn(*args)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:]) * 1e6


def seconds(fn):
    torch.cuda.synchronize()
    start = time.perf_counter()
    fn()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def kernel_microseconds(fn):
    """The profiler's time on the GPU, by kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fn()
        torch.cuda.synchronize()
    return Counter({event.key: event.self_device_time_total for event in profile.key_averages()})


def peak_extra_bytes(fn, args):
    """The most GPU memory that a call holds beyond its inputs, its output included."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fn(*args)
    return torch.cuda.max_memory_allocated() - before
