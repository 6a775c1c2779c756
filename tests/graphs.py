"""Runs a function through the backend, and shows the graph that the pass left."""

import copy
import dataclasses
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import mla_fx
from mla_fx import backend, graph_pass
from tests.numerics import relative_error


class Function(torch.nn.Module):
    """Export takes only modules. `model` is one whose weights the function uses."""

    def __init__(self, f, model=None):
        super().__init__()
        self.f, self.model = f, model

    def forward(self, *args):
        return self.f(*args)


class Compiled(NamedTuple):
    output: object
    report: mla_fx.Report
    graphs: list

    @property
    def ops(self):
        """How often each op is left, by its short name: "bmm", "exp", "attention"."""
        nodes = [node for graph in self.graphs for node in graph.nodes]
        packets = (getattr(node.target, "overloadpacket", None) for node in nodes)
        return Counter(packet.__name__ for packet in packets if packet is not None)

    def calls(self, name):
        """The arguments, by name, of each call of one of our ops."""
        target = getattr(torch.ops.mla_fx, name).default
        nodes = [node for graph in self.graphs for node in graph.nodes if node.target is target]
        return [mla_fx.algebra.facts.arguments(node) for node in nodes]


def compile_and_run(fn, *args, codegen=False, **keywords):
    """Compile `fn` and call it on copies of `args`. An internal failure of the pass raises.

    Without `codegen` the rewritten graph runs op by op, which saves seconds of C++ compilation.
    """
    graphs, outputs = [], []

    def recording(graph, options):
        report = graph_pass.rewrite_graph(graph, dataclasses.replace(options, strict=True))
        graphs.append(copy.deepcopy(graph))
        return report

    def keep_output(*args):
        outputs.append(fn(*args))

    with mock.patch.object(backend, "rewrite_graph", recording), inductor(codegen):
        report = mla_fx.explain(keep_output, **keywords)(*copy.deepcopy(args))
    return Compiled(outputs[0] if outputs else None, report, graphs)


def inductor(codegen):
    """Inductor whole, or only as far as its graph passes."""
    from torch._inductor import compile_fx

    def interpret(module, inputs, **_):
        def run(args):
            return torch.fx.Interpreter(module).boxed_run(args)

        run._boxed_call = True
        return run

    whole = compile_fx.compile_fx

    def without_codegen(*args, **kwargs):
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return whole(*args, **{**kwargs, "inner_compile": interpret})

    return mock.patch.object(compile_fx, "compile_fx", whole if codegen else without_codegen)


def error_against_eager(output, fn, *args):
    """The worst relative error among the outputs, whose types must be eager's."""
    pairs = list(zip(tree_leaves(output), tree_leaves(fn(*copy.deepcopy(args))), strict=True))
    assert all(got.dtype == want.dtype for got, want in pairs)
    return max(relative_error(got, want) for got, want in pairs)
