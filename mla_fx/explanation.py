"""`mla_fx.explain`."""

import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from mla_fx import torch_internals
from mla_fx.backend import compile_graph
from mla_fx.by_example.compiled import ByExample, by_example_of
from mla_fx.options import split_options
from mla_fx.report import NOWHERE, Miss, Report, with_fallbacks
from mla_fx.torch_internals import frames

_one_at_a_time = threading.RLock()  # Dynamo's state is global

_NO_GRAPH = (
    "Dynamo captured no graph: the code has no tensor operations, or compilation is disabled for it"
)
_OR_UNTRACEABLE = ", or it cannot be traced; pass fullgraph=True to see what stops the trace"
_BROKEN_ON_DATA = (
    "Dynamo stopped at code that reads a tensor's values ({}), which can hide an attention. "
)
_BY_EXAMPLE = "For a loop over requests, use mla_fx.compile, which traces such code by example"
_OVER_THE_LIMIT = (
    "`{}` needs more compilations than Dynamo's recompile_limit of {}, so under torch.compile its "
    "later calls run eagerly and unfused, whatever this report lists for them; remove the graph "
    "breaks that have each layer compiled apart, or raise torch._dynamo.config.recompile_limit"
)
_HERE = re.escape(__file__) + r":\d+"


def explain(model: Callable[..., Any], **keywords: Any) -> Callable[..., Report]:
    """`explain(model)(*args)` compiles the model, runs it once and returns the report.

    The keywords are those of `torch.compile`; a compiled model brings its own. The report covers
    every graph that the call ran.
    """
    if keywords.pop("backend", "mla_fx") != "mla_fx":
        raise ValueError("mla_fx.explain reports on the backend 'mla_fx' only")
    split_options(keywords.get("options") or {})
    traced = by_example_of(model)
    plain, inherited = (traced.model, traced.keywords) if traced else frames.uncompiled(model)
    if keywords.keys() & {"mode", "options"}:  # torch.compile takes one of the two
        inherited = {name: inherited[name] for name in inherited.keys() - {"mode", "options"}}
    keywords = inherited | keywords
    whole, definition = bool(keywords.get("fullgraph")), _definition(plain)

    def call(*args: Any, **kwargs: Any) -> Any:
        """Dynamo traces the model from here even if it has skipped the model's own frame."""
        return plain(*args, **kwargs)

    def by_example(*args: Any, **kwargs: Any) -> Report:
        report = Report()

        def by_dynamo(*args: Any, **kwargs: Any) -> None:
            found = run(*args, **kwargs)
            report.extend(found)
            report.graph_breaks = found.graph_breaks

        trial = ByExample(plain, keywords, by_dynamo, _reporting_to(report), report.extend)
        trial(*args, **kwargs)
        cause = "mla_fx.compile cannot trace it by example" + f": {trial.failure}" * bool(
            trial.failure
        )
        report.misses = [
            replace(m, reason=m.reason.replace(_BY_EXAMPLE, cause)) for m in report.misses
        ]
        return with_fallbacks(report)

    def run(*args: Any, **kwargs: Any) -> Report:
        report = Report()
        trial = frames.Trial(_reporting_to(report), keywords)
        try:
            with _one_at_a_time:
                trial.run(call, *args, **kwargs)
        except frames.TRACING_ERRORS as error:
            if not frames.is_about_data(str(error)):
                raise
            cause = str(error).strip().splitlines()[0].split(" (")[0].split(". ")[-1]
            report.misses.append(Miss("graph", _about_data(cause), definition))
            return report
        report.graph_breaks = [re.sub(_HERE, lambda _: definition, b) for b in trial.graph_breaks]
        if not report.graph_breaks:
            report.misses = [
                replace(miss, reason=miss.reason.removesuffix(miss.break_advice), break_advice="")
                for miss in report.misses
            ]
        if not report.graphs:
            reason = _NO_GRAPH + _OR_UNTRACEABLE * (not whole)
            report.misses.append(Miss("graph", reason, definition))
        report.misses += _left_by_dynamo(trial, report.graph_breaks)
        return report if traced else with_fallbacks(report)

    return by_example if traced else run


def _about_data(cause: str) -> str:
    return _BROKEN_ON_DATA.format(cause) + _BY_EXAMPLE


def _left_by_dynamo(trial: frames.Trial, graph_breaks: list[str]) -> Iterator[Miss]:
    for place, cause in (graph_break.split(": ", 1) for graph_break in graph_breaks):
        if frames.is_about_data(cause):
            yield Miss("graph", _about_data(cause), place)
    for code in trial.over_the_limit:
        reason = _OVER_THE_LIMIT.format(code.co_name, trial.recompile_limit)
        yield Miss("graph", reason, f"{code.co_filename}:{code.co_firstlineno}")


def _definition(model: Any) -> str:
    owner = getattr(model, "__self__", model) if inspect.ismethod(model) else model
    function = owner.forward if isinstance(owner, torch.nn.Module) else model
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else NOWHERE


def _reporting_to(total: Report) -> Callable[..., Any]:
    """A backend whose graphs report each time that they run."""

    def explaining(
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        given, report = torch_internals.options_with_mode(mode, options), Report()
        with torch_internals.always_running_the_pass():
            compiled = compile_graph(module, inputs, given, report.extend)
        report.graphs = 1

        @functools.wraps(compiled)
        def run(*args: Any) -> Any:
            total.extend(report)
            return compiled(*args)

        return run

    return explaining
