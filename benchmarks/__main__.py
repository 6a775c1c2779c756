"""Runs the benchmark suites beside their peers, and writes JSON and a chart."""

import argparse
import dataclasses
import importlib
import json
import multiprocessing
import os
import pathlib
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata

import torch

from benchmarks import presentation
from benchmarks.programs import suite as programs
from benchmarks.rows import notice, run_job
from benchmarks.timing import graph_microseconds

GPU_SUITES = (
    "attention",
    "indexer",
    "linear",
    "experts",
    "ops",
    "models",
    "whole_models",
    "programs",
)
CPU_SUITES = ("models", "whole_models", "programs")
PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "flashinfer-python",
    "sgl-flash-mla",
    "humming-kernels",
)


def copy_rate():
    """Bytes read plus bytes written each microsecond, by a plain copy."""
    source = torch.randn(1 << 28, device="cuda")
    # In a CUDA graph `copy_` would run on the slower copy engine, so a kernel copies.
    return 2 * source.nbytes / graph_microseconds(torch.neg, [(source,)])


def machine():
    packages = reversed([*metadata.distributions()])  # the first on the path is the one imported
    installed = {package.name.replace("_", "-"): package.version for package in packages}
    found = {name: installed[name] for name in PACKAGES if name in installed}
    if not torch.cuda.is_available():
        return {"device": f"CPU, {torch.get_num_threads()} threads", "versions": found}
    rate = copy_rate()
    torch.cuda.empty_cache()  # for the workers
    return {"device": torch.cuda.get_device_name(), "versions": found, "copy_rate": rate}


def warm_up(suites, only, processes):
    jobs = [job for suite in suites for job in getattr(suite, "warm_up_jobs", lambda _: [])(only)]
    notice(f"compiling: {len(jobs)} jobs")
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(run_job, job) for job in jobs]:
            if error := future.exception():  # the suite meets it again, or skips that peer
                notice(f"a warm-up job failed: {error!r}")


def options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(GPU_SUITES)}; default: all")
    parser.add_argument("--only", help="a regular expression for groups of rows, or for programs")
    parser.add_argument("--out", type=pathlib.Path, default="build/benchmarks", help="a folder")
    parser.add_argument("--jobs", type=int, default=cores(), help="processes that compile")
    group = parser.add_argument_group("programs")
    group.add_argument("--seed", type=int, default=0, help="draws the programs")
    group.add_argument("--timeout", type=float, default=300, help="seconds for one program")
    group.add_argument("--tiny", action="store_true", help="shrink them; always so without a GPU")
    given = parser.parse_args()
    usable = GPU_SUITES if torch.cuda.is_available() else CPU_SUITES
    if refused := set(given.suites) - set(usable):
        parser.error(f"{', '.join(refused)}: this machine can run {', '.join(usable)}")
    if given.jobs < 1:
        parser.error("--jobs must be at least 1")
    given.suites = given.suites or usable
    given.tiny |= not torch.cuda.is_available()
    return given


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def run_rows(names, given, described):
    """Returns whether a suite failed."""
    suites = [importlib.import_module(f"benchmarks.{name}") for name in names]
    results, failed = {**described, "rows": []}, False
    warm_up(suites, given.only, given.jobs)
    for suite in suites:
        try:
            with torch.no_grad():
                for row in suite.rows(given.only):
                    notice(f"measured {row.group}: {row.shape}")
                    results["rows"].append(dataclasses.asdict(row))
                    (given.out / "results.json").write_text(json.dumps(results, indent=1))
        except Exception:  # the other suites' figures are still worth having
            traceback.print_exc()
            failed = True
        torch.compiler.reset()
        torch.cuda.empty_cache()
    print(presentation.tables(results))
    presentation.chart(results, given.out / "chart.png")
    return failed


def run_programs(given, described):
    """Returns whether a program failed."""
    found = []
    results = {**described, "seed": given.seed, "tiny": given.tiny, "programs": found}
    size = ", shrunk to tiny sizes" * given.tiny
    print(f"{presentation.machine(described)}. Seed {given.seed}{size}; times in microseconds.\n")
    for record in programs.records(given.only, given.seed, given.jobs, given.timeout, given.tiny):
        if not found:
            print(programs.HEADING)
        print(programs.line(record), flush=True)
        found.append(record)
        (given.out / "programs.json").write_text(json.dumps(results, indent=1))
    print(f"\n{programs.summary(found)}", flush=True)
    return any("failure" in record for record in found)


def main():
    given = options()
    given.out.mkdir(parents=True, exist_ok=True)
    described, failed = machine(), False
    if others := [name for name in given.suites if name != "programs"]:
        failed |= run_rows(others, given, described)
    if "programs" in given.suites:
        failed |= run_programs(given, described)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
