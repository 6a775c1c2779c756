"""`backend="mla_fx"`: stock Inductor with our pass."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from torch.fx import Graph, GraphModule

from mla_fx import torch_internals
from mla_fx.graph_pass import rewrite_graph
from mla_fx.options import Options, split_options
from mla_fx.report import Miss, Report
from mla_fx.rewrites.sharing import store_shared_arguments

log = logging.getLogger("mla_fx")

# The report of the graph that this thread is compiling. Inductor copies the pass, so the pass
# cannot hold it.
_compiling: ContextVar[Report | None] = ContextVar("compiling", default=None)


class NothingRewritten(RuntimeError):
    """`mla_fx.strict` is set, and a graph was left as it was."""


def inductor_options(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Options that add our pass to stock Inductor: `torch.compile(f, options=inductor_options())`.

    `options` may hold `mla_fx.*` options and Inductor's own.
    """
    ours, patches = split_options(options or {})
    theirs = patches.get(torch_internals.HOOK)
    run = functools.partial(_run_pass, ours)
    return {**patches, torch_internals.HOOK: torch_internals.InductorPass(run, repr(ours), theirs)}


def _run_pass(options: Options, graph: Graph) -> None:
    original = set(graph.nodes)
    found = rewrite_graph(graph, options)
    if len(found.rewrites) > 1:
        store_shared_arguments(graph, original)
    found.graphs = 1
    log.info("%s", found)
    if (report := _compiling.get()) is not None:
        report.extend(found)
    elif options.strict:
        require_a_rewrite(found)


def require_a_rewrite(report: Report) -> None:
    if not report.rewrites and not any(miss.declined for miss in report.misses):
        found = report if report.misses else "it has no latent attention and no MXFP4 linear"
        raise NothingRewritten(f"mla_fx.strict: nothing was rewritten in this graph: {found}")


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: Mapping[str, Any] | None,
    needs_report: bool,
) -> tuple[Callable[..., Any], Report]:
    given = {**torch_internals.mode_options(mode), **(options or {})}
    strict = split_options(given)[0].strict
    report, broke = Report(), torch_internals.ends_in_graph_break(module)
    uncached = torch_internals.always_running_the_pass
    token = _compiling.set(report)
    try:
        with uncached() if needs_report or strict else contextlib.nullcontext():
            compiled = torch_internals.compile_with_inductor(
                module, inputs, inductor_options(given)
            )
    finally:
        _compiling.reset(token)
    if given.get("use_joint_graph_passes") is False:
        reason = "mode='lite' and use_joint_graph_passes=False skip our pass; use another mode"
        warnings.warn(f"mla_fx: {reason}", stacklevel=1)
        report.misses.append(Miss("graph", reason, "unknown:0"))
    report.graphs = 1
    # The attention may well lie beyond a graph break.
    if strict and (report.misses or not broke):
        require_a_rewrite(report)
    return compiled, report


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    return compile_graph(module, inputs, mode, options, needs_report=False)[0]


backend.reset = torch_internals.reset_inductor  # type: ignore[attr-defined]
