"""How every benchmark measures."""

import itertools
import statistics
import time
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

COLD_BYTES = 250_000_000  # several times the L2 cache
MOST_COPIES = 256
# A capture frees PyTorch's cached memory. Just after gigabytes are freed, reads are 13% slower.
SETTLE_SECONDS = 0.2
REPLAYS = 15
TURN_SECONDS = 0.1  # for each contender, where they take turns


def size_in_bytes(tensors):
    return sum(t.nbytes for t in tree_leaves(tensors) if isinstance(t, torch.Tensor))


def cold_copies(args, bytes_read=None):
    """Enough copies of the arguments that none is still in L2 when its turn comes again."""
    count = min(-(-COLD_BYTES // (bytes_read or size_in_bytes(args))), MOST_COPIES)
    return [args] + [tree_map_only(torch.Tensor, torch.clone, args) for _ in range(count - 1)]


def _captured(fn, copies):
    fn(*copies[0])
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for args in copies:
            fn(*args)
    return graph


def _replay_microseconds(graphs, warm_up=()):
    """The time of each of `graphs`, replayed back to back after those of `warm_up`."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
    for graph in warm_up:
        graph.replay()
    marks[0].record()
    for graph, mark in zip(graphs, marks[1:], strict=True):
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1000 for start, end in itertools.pairwise(marks)]


def graph_microseconds(fn, copies, replays=REPLAYS):
    """Median time of a call, from replays of one CUDA graph that calls `fn` on every copy."""
    graph = _captured(fn, copies)
    time.sleep(SETTLE_SECONDS)
    return statistics.median(_replay_microseconds([graph] * replays, [graph] * 3)) / len(copies)


def graphs_in_turn(contenders, copies):
    """`graph_microseconds` for a dict of functions. Taking turns, they meet the same clocks."""
    graphs = [_captured(fn, copies) for fn in contenders.values()]
    time.sleep(SETTLE_SECONDS)
    first = statistics.mean(_replay_microseconds(graphs))
    rounds = min(max(int(TURN_SECONDS * 1e6 / first), 3), REPLAYS)
    times = _replay_microseconds(graphs * rounds, graphs)
    return {
        name: statistics.median(times[place :: len(graphs)]) / len(copies)
        for place, name in enumerate(contenders)
    }


def processor_in_turn(contenders, args, rounds=5):
    """Median processor time of a call on the CPU, which other programs disturb little."""

    def one_round(fn):
        calls, start = 0, time.process_time()
        while (spent := time.process_time() - start) < TURN_SECONDS / rounds:
            fn(*args)
            calls += 1
        return spent * 1e6 / calls

    times = [{name: one_round(fn) for name, fn in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(found[name] for found in times) for name in contenders}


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


def kernel_profile():
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])


def microseconds_by_kernel(profile, calls=1):
    events = profile.key_averages()
    return Counter({event.key: event.self_device_time_total / calls for event in events})


def kernel_microseconds(fn, calls=1):
    """The profiler's time on the GPU for a call, by kernel."""
    with kernel_profile() as profile:
        for _ in range(calls):
            fn()
        torch.cuda.synchronize()
    return microseconds_by_kernel(profile, calls)


def peak_extra_bytes(fn, args):
    """The most memory that a call holds beyond its inputs, its output included."""
    if not any(isinstance(t, torch.Tensor) and t.is_cuda for t in tree_leaves(args)):
        return _peak_cpu_bytes(fn, args)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fn(*args)
    return torch.cuda.max_memory_allocated() - before


def _peak_cpu_bytes(fn, args):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        fn(*args)
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))
