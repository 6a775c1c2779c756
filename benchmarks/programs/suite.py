"""Runs the programs, and says which of them the backend makes slower or larger."""

import dataclasses
import functools
import os
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from benchmarks.programs import contest, generator, workers
from benchmarks.programs.contest import STOCK
from benchmarks.rows import OURS

Record = dict[str, Any]  # a name, and either a failure or the fields of a `contest.Result`

LEAST_RATIO = 0.95
MEMORY_FACTOR, MEMORY_ALLOWANCE = 1.25, 16e6
HEADING = f"| program | outcome | {OURS} | {STOCK} | ratio | peak MB | {STOCK}'s |\n{'| --- ' * 7}|"


def records(only: str | None, seed: int, jobs: int, timeout: float, tiny: bool) -> Iterator[Record]:
    chosen = {
        name: functools.partial(contest.prepare, program.tiny() if tiny else program)
        for name, program in generator.programs(seed).items()
        if re.search(only or "", name)
    }
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already fill the cores
    for name, result in workers.measured(chosen, jobs, timeout):
        if isinstance(result, workers.Failure):
            yield {"name": name, "failure": result.message}
        else:
            yield {"name": name, **dataclasses.asdict(result)}


def ratio(record: Record) -> float:
    """Inductor's time over ours."""
    return record["microseconds"][STOCK] / record["microseconds"][OURS]


def too_large(record: Record) -> bool:
    peaks = record["peak_bytes"]
    return peaks[OURS] > MEMORY_FACTOR * peaks[STOCK] + MEMORY_ALLOWANCE


def line(record: Record) -> str:
    if "failure" in record:
        return f"| {record['name']} | failed: {record['failure'].splitlines()[0]} |{' |' * 5}"
    outcome = ", ".join([record["outcome"], *record["executors"]])
    times = [f"{record['microseconds'][name]:,.1f}" for name in (OURS, STOCK)]
    peaks = [f"{record['peak_bytes'][name] / 1e6:,.1f}" for name in (OURS, STOCK)]
    return f"| {' | '.join([record['name'], outcome, *times, f'{ratio(record):.2f}x', *peaks])} |"


def summary(found: list[Record]) -> str:
    timed = [record for record in found if "failure" not in record]
    counts = Counter(record.get("outcome", "failed") for record in found)
    parts = [
        ", ".join([f"{len(found)} programs", *(f"{n} {kind}" for kind, n in counts.items())]) + "."
    ]
    if timed:
        ratios = [ratio(record) for record in timed]
        mean = statistics.geometric_mean(ratios)
        parts.append(
            f"{STOCK}'s time over ours: least {min(ratios):.2f}x, geometric mean {mean:.2f}x."
        )
    memory = f"Over {MEMORY_FACTOR}x {STOCK}'s peak memory plus {MEMORY_ALLOWANCE / 1e6:g} MB"
    lists = {
        f"Under {LEAST_RATIO}x {STOCK}": [r for r in timed if ratio(r) < LEAST_RATIO],
        memory: [r for r in timed if too_large(r)],
        "Failed": [r for r in found if "failure" in r],
    }
    for title, listed in lists.items():
        parts.append(f"{title}: {len(listed)}.")
        if listed:
            parts.append("\n".join([HEADING, *map(line, listed)]))
    return "\n\n".join(parts)
