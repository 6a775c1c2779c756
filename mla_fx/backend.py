"""`backend="mla_fx"`: stock Inductor with our pass."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from torch.fx import Graph, GraphModule

from mla_fx import ledger, torch_internals
from mla_fx.errors import NothingRewritten
from mla_fx.graph_pass import OPAQUE, is_training, rewrite_graph
from mla_fx.net import failure, safety_net
from mla_fx.options import Options, split_options
from mla_fx.report import NOWHERE, Miss, Report
from mla_fx.rewrites.sharing import store_shared_arguments
from mla_fx.torch_internals import compilation

# Who takes the report of the graph that this thread is compiling. Inductor copies the pass, so
# the pass cannot hold it.
_listener: ContextVar[Callable[[Report], None]] = ContextVar("listener", default=ledger.record)

_graphs = logging.getLogger("mla_fx.graphs")

_SKIPPED = "mode='lite' and use_joint_graph_passes=False skip our pass; use another mode"


def inductor_options(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Options that add our pass to stock Inductor: `torch.compile(f, options=inductor_options())`.

    `options` may hold `mla_fx.*` options and Inductor's own.
    """
    ours, patches = split_options(options or {})
    theirs = patches.get(torch_internals.HOOK)
    run = functools.partial(_run_pass, ours)
    hook = torch_internals.InductorPass(run, repr(ours), theirs, minds_breaks=ours.strict)
    return {**patches, torch_internals.HOOK: hook}


def _run_pass(options: Options, graph: Graph) -> None:
    original = set(graph.nodes)
    _graphs.debug("before the pass:\n%s", graph)
    report = rewrite_graph(graph, options)
    if len(report.rewrites) > 1:
        with safety_net(graph, options, report):
            store_shared_arguments(graph, original)
    _graphs.debug("after the pass:\n%s", graph)
    if compilation.is_region(graph):
        compilation.scratch().setdefault("regions", Report()).extend(report)
        return
    in_regions = compilation.scratch().pop("regions", Report())
    if not is_training(graph):  # such a graph's report has them already
        report.extend(in_regions)
    _conclude(report, options)


def _conclude(report: Report, options: Options) -> None:
    report.graphs = 1
    # The attention may well lie beyond a graph break.
    has_candidates = any(miss.kind != OPAQUE for miss in report.misses)
    if options.strict and (has_candidates or not compilation.ends_in_graph_break()):
        require_a_rewrite(report)
    _listener.get()(report)


def require_a_rewrite(report: Report) -> None:
    if not report.rewrites and not any(miss.declined for miss in report.misses):
        nothing = "it has no latent attention and no MXFP4 linear, nor routed experts or an indexer"
        found = report if report.misses else nothing
        raise NothingRewritten(f"mla_fx.strict: nothing was rewritten in this graph: {found}")


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any],
    listener: Callable[[Report], None],
) -> Callable[..., Any]:
    """`listener` gets the graph's report, unless a disk cache has the graph."""
    token = _listener.set(listener)
    try:
        compiled = torch_internals.compile_with_inductor(module, inputs, inductor_options(options))
        if options.get("use_joint_graph_passes") is False:
            ledger.warn(miss := Miss("graph", _SKIPPED, NOWHERE))
            _conclude(Report(misses=[miss]), split_options(options)[0])
    finally:
        _listener.reset(token)
    return compiled


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    given = torch_internals.options_with_mode(mode, options)
    rewritten = Report()

    def record(report: Report) -> None:
        ledger.record(report)
        rewritten.extend(report)

    try:
        return compile_graph(module, inputs, given, record)
    except Exception as error:
        if not rewritten.rewrites or torch_internals.is_for_dynamo(error):
            raise
        ours, theirs = split_options(given)
        if ours.strict:
            raise
        # Inductor tripped on a graph that we had changed. It is our fault if it takes the original.
        compiled = torch_internals.compile_with_inductor(module, inputs, theirs)
        miss = failure(error, ours, source=rewritten.rewrites[0].source)
        ledger.record(Report(misses=[miss], graphs=1))
        return compiled


backend.reset = torch_internals.reset_inductor  # type: ignore[attr-defined]
