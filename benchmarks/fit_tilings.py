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

# M, N, K
SHAPES = (
    (1, 7168, 16384),
    (4, 2880, 512),
    (4, 4096, 4096),
    (2, 20480, 5120),
    (8, 12288, 4096),
    (12, 16384, 6144),
    (16, 2112, 7168),
    (16, 4096, 11008),
    (16, 7168, 16384),
    (28, 4096, 4096),
    (32, 2880, 512),
    (32, 4096, 512),
    (32, 7168, 7168),
    (32, 12288, 12288),
    (40, 5120, 13824),
    (64, 2048, 7168),
    (64, 7168, 2048),
    (64, 8192, 8192),
    (64, 14336, 4096),
    (80, 4096, 11008),
    (128, 576, 7168),
    (128, 3584, 3584),
    (128, 7168, 2048),
    (128, 8192, 8192),
    (192, 12288, 4096),
    (256, 1024, 4096),
    (256, 3072, 1536),
    (256, 4096, 4096),
    (256, 7168, 7168),
    (256, 14336, 5120),
    (320, 4096, 11008),
    (384, 2048, 2048),
    (448, 12288, 1536),
    (512, 256, 16384),
    (512, 1024, 8192),
    (512, 4096, 4096),
    (512, 8192, 8192),
)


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
    """Least squares on relative errors. Tilings near a shape's best count the most."""
    shapes = [tuple(record["shape"]) for record in records]
    work = torch.tensor([work_in(record) for record in records], dtype=torch.float64)
    times = torch.tensor([record["microseconds"] for record in records], dtype=torch.float64)
    same = {shape: torch.tensor([other == shape for other in shapes]) for shape in shapes}
    best = torch.stack([times[same[shape]].min() for shape in shapes])
    weights = (best / times) ** 2 / times
    rates = torch.linalg.lstsq(work * weights[:, None], (times * weights)[:, None]).solution[:, 0]
    losses = []
    for shape, rows in same.items():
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
