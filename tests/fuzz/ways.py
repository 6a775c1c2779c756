"""The ways into the pass. Each yields, for some calls, their arguments and what they returned."""

import contextlib
import copy
import dataclasses
from unittest import mock

import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func

import mla_fx
from mla_fx import backend, exporting, graph_pass, torch_internals
from mla_fx.by_example import rolled
from mla_fx.options import split_options
from tests.by_example.runs import graphs_run_as_they_are
from tests.fuzz.cases import Sizes
from tests.graphs import Function, inductor

CALLS = 6  # they cost far less than tracing


@contextlib.contextmanager
def watching(with_the_pass):
    """Yields the rewrites that are made within, and the errors that the pass raises."""
    rewrites, errors, real = [], [], graph_pass.rewrite_graph

    def rewrite(graph, options, **keywords):
        if not with_the_pass:
            return mla_fx.Report()
        try:
            report = real(graph, dataclasses.replace(options, strict=True), **keywords)
        except Exception as error:
            errors.append(error)
            raise
        rewrites.extend(report.rewrites)
        return report

    with (
        mock.patch.object(backend, "rewrite_graph", rewrite),
        mock.patch.object(exporting, "rewrite_graph", rewrite),
        mock.patch.object(rolled, "rewrite_graph", rewrite),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield rewrites, errors


def _calls(case, compiled, all_sizes):
    for sizes in all_sizes:
        args = case.arguments(sizes)
        if {0, 1} & {*sizes} and sizes != case.sizes and not _runs_eagerly(case, args):
            continue
        yield args, compiled(*copy.deepcopy(args))


def _runs_eagerly(case, args):
    try:
        case.function()(*copy.deepcopy(args))
    except (IndexError, RuntimeError):  # a maximum or a view of no elements; a top-k of too few
        return False
    return True


def _other_sizes(case, *others):
    """One token stays one, since PyTorch specialises on it."""
    tokens = case.sizes.tokens
    return [case.sizes] * 2 + [Sizes(b, t if tokens > 1 else 1, k) for b, t, k in others]


def trace(function, dynamic=False):
    """The graph that Inductor would hand to the pass, without Dynamo's or Inductor's own time."""

    def compiler(module, inputs):
        backend.rewrite_graph(module.graph, split_options({})[0])
        module.recompile()
        return make_boxed_func(module)

    table = torch_internals.decompositions()
    return aot_function(
        function,
        compiler,
        decompositions=table,
        keep_inference_input_mutations=True,
        dynamic=dynamic,
    )


def traced(case):
    yield from _calls(case, trace(case.function()), [case.sizes] * CALLS)


def _compile(case, **keywords):
    """Not through our backend, which would fall back to stock Inductor where that trips."""
    options = mla_fx.inductor_options()
    return torch.compile(case.function(), options=options, fullgraph=True, **keywords)


def compiled(case, codegen=False):
    with inductor(codegen):
        function = _compile(case, dynamic=False)
        yield from _calls(case, function, [case.sizes] * CALLS)


def by_example(case):
    with graphs_run_as_they_are():
        yield from _calls(case, mla_fx.compile(case.function()), [case.sizes] * 4)


def dynamic(case, codegen=False):
    with inductor(codegen):
        function = _compile(case, dynamic=True)
        yield from _calls(case, function, _other_sizes(case, (2, 2, 2), (5, 3, 19), (4, 6, 3)))


def declared(case):
    """With ranges that the user declared, and that no guard may cut."""
    dims = case.dynamic_dims()
    with inductor(codegen=False):
        function = _compile(case)

        def marked(*args):
            for tensor, names in zip(args, dims, strict=True):
                for dim in names:
                    torch._dynamo.mark_dynamic(tensor, dim, min=2, max=300)
            return function(*args)

        yield from _calls(case, marked, _other_sizes(case, (2, 2, 2), (5, 40, 9)))


def exported(case):
    """Export traces as if sizes were at least 2, and then takes 0 and 1."""
    sizes = {name: torch.export.Dim(name, max=99) for name in Sizes._fields}
    shapes = tuple({d: sizes[n] for d, n in names.items()} for names in case.dynamic_dims())
    program = torch.export.export(
        Function(case.function()), case.arguments(case.sizes), dynamic_shapes=(shapes,)
    )
    program, report = mla_fx.rewrite_exported(program)
    function, others = program.module(), [(2, 1, 4), (1, 1, 1), (4, 3, 1), (5, 1, 9)]
    if report.rewrites:  # an exported softmax that stays is spelled out, and takes no empty row
        others += [(2, 2, 0), (0, 2, 3), (2, 0, 3)]
    yield from _calls(case, function, _other_sizes(case, *others))


def generated(case):
    yield from compiled(case, codegen=True)


def generated_dynamic(case):
    yield from dynamic(case, codegen=True)
