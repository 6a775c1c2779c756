import dataclasses
import functools
import os

import pytest
import torch

from benchmarks.programs import attention, contest, generator, suite, workers
from benchmarks.programs.attention import Attention
from tests.numerics import relative_error

PROGRAMS = generator.programs(0)


def test_a_seed_decides_the_programs():
    assert list(generator.programs(0).items()) == list(PROGRAMS.items())
    assert generator.programs(1).keys() != PROGRAMS.keys()


@pytest.mark.parametrize("seed", range(10))
def test_every_seed_has_the_hard_programs_and_every_choice(seed):
    found = list(generator.programs(seed).values())
    assert len(found) >= 60
    assert len(generator.HARD) == 9 and tuple(found[:9]) == generator.HARD
    assert all(program.bytes() <= generator.MOST_BYTES for program in found[9:])
    drawn = [program for program in found[9:] if isinstance(program, Attention)]
    assert {program.mask for program in drawn} == {"unmasked", *attention.MASKS}
    assert {program.cache for program in drawn} == set(attention.CACHES)
    assert {program.layout for program in drawn} == set(attention.LAYOUTS)
    assert {program.spelling for program in drawn} == set(attention.SPELLINGS)


def test_every_program_runs_at_full_size_on_the_meta_device():
    for name, program in PROGRAMS.items():
        with torch.device("meta"):
            args = program.inputs()
        out = program.run(*args)
        assert (out.shape[:-1], out.dtype) == (args[0].shape[:-1], program.dtype), name


def test_the_spellings_of_an_attention_agree():
    for name, program in PROGRAMS.items():
        if isinstance(program, Attention):
            tiny = dataclasses.replace(program.tiny(), dtype=torch.float32)
            args = tiny.inputs()
            for spelling in attention.SPELLINGS:
                other = dataclasses.replace(tiny, spelling=spelling)
                assert relative_error(other.run(*args), tiny.run(*args)) < 1e-5, (name, spelling)


def record(name, ours, peak, executors=()):
    times, peaks = {"mla_fx": ours, "Inductor": 100}, {"mla_fx": peak, "Inductor": 100e6}
    result = contest.Result("fused" if executors else "declined", executors, "", {}, peaks, times)
    return {"name": name, **dataclasses.asdict(result)}


def test_the_summary_lists_the_slow_the_large_and_the_failed():
    found = [
        record("fine", 100, 141e6),
        record("slow", 200, 0, ["triton"]),
        record("large", 6.25, 142e6, ["torch"]),
        {"name": "broken", "failure": "AssertionError: wrong"},
    ]
    head, rest = suite.summary(found).split("Under 0.95x")
    assert (
        "4 programs, 1 declined, 2 fused, 1 failed" in head
        and "least 0.50x, geometric mean 2.00x" in head
    )
    rows = [line.split()[1] for line in rest.splitlines() if line.startswith("|")]
    assert [name for name in rows if name not in ("program", "---")] == ["slow", "large", "broken"]


def test_a_job_that_fails_or_kills_its_process_fails_alone():
    def measuring(*call):
        return functools.partial(functools.partial, *call)

    jobs = {
        "before": measuring(int, "1"),
        "raises": functools.partial(int, "x"),
        "dies": measuring(os._exit, 1),
        "after": measuring(int, "2"),
    }
    found = dict(workers.measured(jobs, processes=1, timeout=300))
    assert (found["before"], found["after"]) == (1, 2)
    assert found["raises"].message.startswith("ValueError")
    assert found["dies"].message.startswith("BrokenProcessPool")
