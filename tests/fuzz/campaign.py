"""Runs generated programs against eager: `python -m tests.fuzz.campaign FIRST_SEED COUNT`."""

import argparse
import copy
import gc
import itertools
import random
import sys
import time
import traceback
import warnings
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tests.fuzz import ways
from tests.fuzz.bounds import Bounds
from tests.fuzz.branches import Branches, Collected
from tests.fuzz.experts import Routed
from tests.fuzz.indexers import Indexer
from tests.fuzz.linears import Linear
from tests.fuzz.loops import Ragged, Results
from tests.fuzz.magnitudes import Magnitudes
from tests.fuzz.odd_rows import OddRows
from tests.fuzz.operators import Operator
from tests.fuzz.picks import Blocks, Gathered, Picked
from tests.fuzz.programs import Mutation, Spelling
from tests.fuzz.projections import Projected
from tests.numerics import relative_error

WEIGHTS = {Bounds: 22, OddRows: 20, Operator: 20, Linear: 9, Magnitudes: 8, Results: 7}
WEIGHTS |= {Spelling: 6, Mutation: 5, Ragged: 3, Routed: 9, Projected: 8}
WEIGHTS |= {Indexer: 8, Branches: 4, Picked: 10, Gathered: 4, Blocks: 4, Collected: 3}
KINDS = {kind.__name__: kind for kind in WEIGHTS}
# By the seed's remainder. The others are only traced, which is by far the cheapest.
WAYS = {0: ways.generated, 10: ways.generated, 20: ways.generated_dynamic}
WAYS |= {3: ways.exported, 13: ways.exported, 7: ways.declared, 17: ways.dynamic}
PERIOD = 30


class Fault(NamedTuple):
    what: str
    details: str = ""


class Verdict(NamedTuple):
    rewrites: int
    fault: Fault | None = None
    is_pytorchs: bool = False  # the same goes wrong without the pass


def draw(seed, kinds=tuple(WEIGHTS)):
    """A program, and the way in which it is to be compiled."""
    way = WAYS.get(seed % PERIOD, ways.traced)
    if way is not ways.traced:
        kinds = [kind for kind in kinds if kind is not Operator] or kinds
    (kind,) = random.Random(f"kind {seed}").choices(kinds, [WEIGHTS[kind] for kind in kinds])
    torch.manual_seed(seed)
    if kind is Operator:
        way = surveyed
    elif kind.by_example:
        way = ways.by_example
    elif kind.reads_data and way is ways.traced:
        way = ways.compiled
    return kind(seed), way


def surveyed(case):
    """There is nothing to rewrite, so nothing to compare. The pass must only come through."""
    ways.trace(case.function(), dynamic=case.random.random() < 0.2)(*case.arguments(case.sizes))
    yield from ()


def judge(seed, kinds=tuple(WEIGHTS)):
    rewrites, fault = _run(*draw(seed, kinds), with_the_pass=True)
    if fault is None:
        return Verdict(rewrites)
    control = _run(*draw(seed, kinds), with_the_pass=False)[1]
    return Verdict(rewrites, fault, control is not None and control.what == fault.what)


def _run(case, way, with_the_pass):
    torch.compiler.reset()
    with ways.watching(with_the_pass) as (rewrites, errors):
        try:
            # All calls come first, so that a result which a later call overwrites shows.
            faults = [_compare(case, *call) for call in list(way(case))]
        except Exception as error:
            what = f"the pass raises {type(errors[0]).__name__}" if errors else type(error).__name__
            faults = [Fault(what, traceback.format_exc(-6))]
    if with_the_pass and case.rewrites not in (None, len(rewrites)):
        faults.append(Fault(f"{len(rewrites)} rewrites"))
    return len(rewrites), next(filter(None, faults), None)


def _compare(case, args, result):
    got, want = tree_leaves(result), tree_leaves(case.function()(*copy.deepcopy(args)))
    small = [x.tolist() if x.numel() < 12 else list(x.shape) for x in args if torch.is_tensor(x)]
    for ours, eager in zip(got, want, strict=True):
        try:
            error = relative_error(ours, eager)
        except AssertionError:
            return Fault("wrong shape, NaN or infinity", f"on {small}")
        if ours.dtype != eager.dtype or not error <= case.tolerance:
            return Fault("wrong answer", f"{ours.dtype} with an error of {error:.2g} on {small}")
    if _sharing(got) != _sharing(want):
        return Fault("results share memory", f"{_sharing(got)}, not {_sharing(want)}")
    if case.keeps_strides and _layouts(got) != _layouts(want):
        return Fault("wrong strides or offset", f"{_layouts(got)}, not {_layouts(want)}")
    return None


def _sharing(tensors):
    places = enumerate(x.untyped_storage().data_ptr() for x in tensors if x.numel())
    return [(m, n) for (m, a), (n, b) in itertools.combinations(places, 2) if a == b]


def _layouts(tensors):
    return [
        (x.storage_offset(), [x.stride(dim) for dim in range(x.ndim) if x.size(dim) > 1])
        for x in tensors
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--no-codegen", action="store_true", help="skip the seeds that need it")
    options = parser.parse_args()
    kinds, totals = [KINDS[name] for name in options.kinds], defaultdict(Counter)
    warnings.simplefilter("ignore")  # programs that are left alone are meant to be
    for number, seed in enumerate(range(options.first, options.first + options.count), 1):
        case, way = draw(seed, kinds)
        if options.no_codegen and way in (ways.generated, ways.generated_dynamic):
            continue
        start, verdict = time.process_time(), judge(seed, kinds)
        outcome = "pytorch's own" if verdict.is_pytorchs else "faults" if verdict.fault else "agree"
        for name in ("all", type(case).__name__, way.__name__):
            totals[name].update({"programs": 1, "rewritten": verdict.rewrites > 0, outcome: 1})
            totals[name]["seconds"] += time.process_time() - start
        heading = f"seed {seed}, {type(case).__name__}, {way.__name__}"
        if verdict.is_pytorchs:
            print(f"without the pass too: {heading}: {verdict.fault.what}", flush=True)
        elif verdict.fault:
            print(f"FAULT: {heading}: {verdict.fault.what}", verdict.fault.details, case, sep="\n")
        if number % 100 == 0:
            print(f"after {number}: {_counts(totals['all'])}", flush=True)
            gc.freeze()  # Dynamo collects often, and would walk all that is cached each time
    for name, counts in sorted(totals.items()):
        print(f"{name}: {_counts(counts)}")
    # A broken harness fails without the pass too.
    counts = totals["all"]
    return int(counts["faults"] > 0 or counts["agree"] < counts["programs"] / 2)


def _counts(counts):
    names = "programs", "rewritten", "agree", "pytorch's own", "faults", "seconds"
    return ", ".join(f"{counts[name]:.0f} {name}" for name in names)


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
