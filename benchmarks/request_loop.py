"""Cold compile time and speed of `mla_fx.compile` on 256 requests of about 1,024 keys."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import mla_fx

REQUESTS, KEYS, HEADS, LATENT, ROPE, SCALE = 256, 1024, 16, 512, 64, 192**-0.5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADING = "| loop | first call | eager | mla_fx | speed-up | error |\n" + "| --- " * 6 + "|"


def skips_empty_requests(q, pool, indptr, slots):
    out = q.new_zeros(len(q), HEADS, LATENT)
    for i in range(len(q)):
        start, stop = indptr[i].item(), indptr[i + 1].item()
        if start >= stop:
            continue
        kv = pool[slots[start:stop]]
        out[i] = (q[i] @ kv.T * SCALE).float().softmax(-1).to(q.dtype) @ kv[:, :LATENT]
    return out


def also_asserts(q, pool, indptr, slots):
    """Its `assert` is a condition, so each call waits for the device once."""
    assert indptr[-1].item() == len(slots)
    return skips_empty_requests(q, pool, indptr, slots)


LOOPS = {loop.__name__: loop for loop in (skips_empty_requests, also_asserts)}


def inputs(pool):
    lengths = torch.randint(KEYS // 2, KEYS * 3 // 2, [REQUESTS])
    lengths[torch.randint(REQUESTS, [2])] = 0
    indptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    slots = torch.randperm(len(pool))[: indptr[-1]]
    q = torch.randn(REQUESTS, HEADS, LATENT + ROPE).to(pool)
    return q, pool, *(x.to(DEVICE, torch.int32) for x in (indptr, slots))


def seconds(function, calls):
    """By the wall clock, for each call, until its result is there."""
    start = time.perf_counter()
    for args in calls:
        function(*args)
        getattr(torch, DEVICE).synchronize()
    return (time.perf_counter() - start) / len(calls)


class Prepared(NamedTuple):
    loop: Callable
    compiled: Callable
    calls: list
    compiling: float  # seconds
    error: float


def prepare(loop, pool):
    """Compiles for one set of lengths, and checks the answers for four others."""
    first, *calls = (inputs(pool) for _ in range(5))
    compiled, before = mla_fx.compile(loop), len(mla_fx.summary().rewrites)
    compiling = seconds(compiled, [first])
    with torch.compiler.set_stance("fail_on_recompile"):
        pairs = [(compiled(*args).float(), loop(*args).float()) for args in calls]
    errors = [((got - want).norm() / want.norm()).item() for got, want in pairs]
    rewrites = len(mla_fx.summary().rewrites) - before
    assert rewrites == 1 and all(error < 2e-2 for error in errors), (rewrites, errors)
    return Prepared(loop, compiled, calls, compiling, max(errors))


def timed(prepared, rounds):
    loop, compiled, calls, compiling, error = prepared
    eager, ours = (
        statistics.median(seconds(function, calls) for _ in range(rounds)) * 1e6
        for function in (loop, compiled)
    )
    cells = f"{compiling:.1f} s", f"{eager:,.0f} µs", f"{ours:,.0f} µs", f"{eager / ours:.1f}x"
    return f"| {loop.__name__} | {' | '.join(cells)} | {error:.1e} |"


def new_pool():
    torch.manual_seed(0)
    return torch.randn(REQUESTS * KEYS * 5 // 4, LATENT + ROPE, device=DEVICE, dtype=torch.bfloat16)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", help=f"of {', '.join(LOOPS)}; default: all")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    print(HEADING)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        os.environ["TRITON_CACHE_DIR"] = os.path.join(empty, "triton")
        for name in given.loops or LOOPS:
            print(timed(prepare(LOOPS[name], new_pool()), given.rounds), flush=True)


if __name__ == "__main__":
    main()
