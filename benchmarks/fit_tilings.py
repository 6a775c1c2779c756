"""Fits `MICROSECONDS` of mla_fx/kernels/linear/tilings.py to the times of every tiling."""

import argparse
import functools
import json
import multiprocessing
import pathlib
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.linear import inputs
from benchmarks.rows import notice
from benchmarks.timing import cold_copies, graphs_in_turn
from mla_fx.kernels.linear.tilings import Tiling, Work, work_of
from mla_fx.lowering.device import gpu
from mla_fx.lowering.linear_problem import describe
from mla_fx.lowering.triton.linear_kernels import candidate_tilings, shape_of
from mla_fx.lowering.triton.linear_launch import Plan
from mla_fx.ops.linear_call import LinearCall

ROWS = 1, 4, 8, 12, 16, 24, 32, 40, 64, 80, 112, 128, 192, 256, 320, 448, 512
ROWS_IN_BANDS = (96, 144, 384), (72, 160, 224), (96, 160, 288)
# N, K. The benchmark's untuned shapes have other weights.
WEIGHTS = (
    *((2880, 512), (4096, 512), (256, 16384), (576, 7168), (1024, 4096), (1024, 8192)),
    *((1536, 7168), (2048, 2048), (2048, 7168), (2112, 7168), (3072, 1536), (3584, 3584)),
    *((3584, 18944), (4096, 4096), (4096, 11008), (4096, 12288), (5120, 2880), (5120, 13824)),
    *((5376, 21504), (6144, 16384), (7168, 7168), (7168, 18432), (8192, 2048), (8192, 8192)),
    *((9216, 3072), (12288, 1536), (12288, 12288), (14336, 4096), (14336, 5120), (16384, 6144)),
    *((20480, 5120), (22016, 4096), (27648, 5120), (32768, 512), (36864, 7168)),
)
# M, N, K: each weight with every third count of rows.
SHAPES = [(m, *weight) for i, weight in enumerate(WEIGHTS) for m in ROWS[i % 3 :: 3]]
SHAPES += [(m, *weight) for i, weight in enumerate(WEIGHTS) for m in ROWS_IN_BANDS[i % 3]]


def plan_for(shape, device):
    return Plan(describe(LinearCall(*inputs(*shape, "meta")[:3])), device, search=False)


def fused_tilings(plan):
    return candidate_tilings(plan.problem, plan.gpu, gluon=True)


def compile_one(shape, device, tiling):
    plan_for(shape, device).compile(tiling)


def measure():
    """A record for each shape and tiling."""
    device = gpu(torch.device("cuda"))
    jobs = [(s, device, t) for s in SHAPES for t in fused_tilings(plan_for(s, device))]
    notice(f"compiling {len(jobs)} tilings")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_one, *zip(*jobs, strict=True), chunksize=4))
    for shape in SHAPES:
        calls = [(LinearCall(*args),) for args in cold_copies(inputs(*shape)[:3])]
        plan = Plan(describe(calls[0][0]), device, search=False)
        launches = {
            tiling: functools.partial(plan.launch, plan.prepare(tiling))
            for tiling in fused_tilings(plan)
        }
        for tiling, microseconds in graphs_in_turn(launches, calls).items():
            yield {"shape": shape, "gpu": device, "tiling": tiling, "microseconds": microseconds}


def fit(records):
    """Least squares on relative errors. Tilings near a shape's best count the most.

    Only the order of a shape's tilings matters, so each shape gets a constant of its own.
    """
    shapes = [tuple(record["shape"]) for record in records]
    work = torch.tensor([work_in(record) for record in records], dtype=torch.float64)
    times = torch.tensor([record["microseconds"] for record in records], dtype=torch.float64)
    same = {shape: torch.tensor([other == shape for other in shapes]) for shape in set(shapes)}
    best = torch.stack([times[same[shape]].min() for shape in shapes])
    weights = (best / times) ** 2 / times
    terms = torch.cat([work, torch.stack([*same.values()], 1)], 1) * weights[:, None]
    rates = torch.linalg.lstsq(terms, (times * weights)[:, None]).solution[: len(Work._fields), 0]
    losses = []
    for shape, rows in sorted(same.items()):
        chosen, least = times[rows][(work @ rates)[rows].argmin()].item(), times[rows].min().item()
        losses.append(chosen / least)
        print(f"{shape}: the rule's choice takes {chosen:.2f} us, and the best {least:.2f}")
    print(f"geometric mean: {statistics.geometric_mean(losses):.3f} times the best")
    return Work(*(float(f"{rate:.3g}") for rate in rates))


def work_in(record):
    shape = shape_of(plan_for(record["shape"], record["gpu"]).problem)
    return work_of(Tiling(*record["tiling"]), shape, *record["gpu"][1:])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_tilings", description=__doc__)
    parser.add_argument("times", type=pathlib.Path, help="a JSON file; measured if it is missing")
    path = parser.parse_args().times
    if not path.exists():
        if not torch.cuda.is_available():
            parser.error(f"{path} is missing, and measuring needs an NVIDIA GPU")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(list(measure())))
    print(f"MICROSECONDS = {fit(json.loads(path.read_text()))}")


if __name__ == "__main__":
    main()
