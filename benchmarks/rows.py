"""What a benchmark suite yields.

A suite is a module with `rows(only: str | None) -> Iterator[Row]`, where `only` is a regular
expression that a row's group must match. It may also have `warm_up_jobs(only)`, a list of
picklable callables that fill the compilers' disk caches; they run first, in parallel processes.
"""

import sys
from dataclasses import dataclass, field

import torch

OURS = "mla_fx"


@dataclass
class Row:
    group: str  # rows of one group share a geometric mean, such as "decode bf16"
    shape: str
    microseconds: dict[str, float]  # by contender, OURS among them; each answer was checked first
    bytes_moved: int | None = None  # the least that a call must read and write
    figures: dict[str, float] = field(default_factory=dict)  # others: peak memory, errors
    figures_of: dict[str, dict[str, float]] = field(default_factory=dict)  # the same by contender


def notice(message: str) -> None:
    """Progress, or a peer that is skipped."""
    print(message, file=sys.stderr, flush=True)


def run_job(job) -> None:
    """In a worker, which cannot import a function of the package's `__main__`."""
    with torch.no_grad():
        job()
