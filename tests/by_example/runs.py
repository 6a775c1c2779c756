"""Calls what `mla_fx.compile` returns beside eager, and shows what was compiled for it."""

import contextlib
import copy
import warnings
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import mla_fx
from mla_fx.by_example.compiled import by_example_of
from mla_fx.torch_internals import tracing
from tests.graphs import inductor
from tests.numerics import relative_error

H, C, D = 4, 32, 48
NEG = float("-inf")
LENGTHS = (7, 3, 12), (9, 0, 1), (2, 20, 0, 5)
TOKENS = (1, 3, 2), (2, 0, 1), (2, 4, 0, 1)


def attend(q, kv):
    return (q @ kv.mT * 0.2).softmax(-1) @ kv[..., :C]


def offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def decode(lengths):
    return torch.randn(len(lengths), H, D), torch.randn(40, D), offsets(lengths)


def prefill(tokens, lengths):
    return torch.randn(sum(tokens), H, D), torch.randn(40, D), offsets(tokens), offsets(lengths)


@contextlib.contextmanager
def graphs_run_as_they_are():
    """Yields the graphs. Dynamo would take most of a test's time to trace them again."""
    modules = []

    def keep(module, **_):
        module.recompile()
        modules.append(module)
        return module

    with mock.patch.object(tracing, "compile_module", keep), inductor(codegen=False):
        yield modules


class Run(NamedTuple):
    traces: int
    ops: Counter  # of the last graph
    has_conditions: bool
    warnings: list


def agree(got, want, tolerance=2e-5):
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if torch.is_tensor(b):
            assert a.dtype == b.dtype
            assert relative_error(a, b) < tolerance
        else:
            assert a == b


def run(fn, calls, tolerance=2e-5):
    """Asserts eager's results, and eager's writes to the arguments."""
    with graphs_run_as_they_are() as modules, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = mla_fx.compile(fn)
        for args in calls:
            ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
            agree((compiled(*ours), ours), (fn(*theirs), theirs), tolerance)
    nodes = modules[-1].graph.nodes if modules else ()
    ops = Counter(getattr(getattr(n.target, "overloadpacket", None), "__name__", "") for n in nodes)
    told = [str(w.message) for w in caught if w.category is mla_fx.MlaFxWarning]
    traces = by_example_of(compiled).traces
    return Run(traces, ops, len(modules) > traces, told)


def one_call(fn, calls, **keywords):
    """One trace serves all calls, with one attention, and reads nothing on the host."""
    result = run(fn, calls, **keywords)
    assert not result.warnings
    assert (result.traces, result.ops["attention"]) == (1, 1), result
    assert not any(result.ops[op] for op in ("exp", "_softmax", "_local_scalar_dense")), result
    return result
