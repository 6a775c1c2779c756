"""`mla_fx.compile`, and what each call of its result does."""

import functools
import logging
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from mla_fx import ledger, torch_internals
from mla_fx.backend import require_a_rewrite
from mla_fx.by_example.guards import Guards
from mla_fx.by_example.program import Program
from mla_fx.by_example.signals import Missed, Unroll, Untraceable, line_of
from mla_fx.by_example.trace import Call, Trace, trace
from mla_fx.errors import ExecutorError, MlaFxWarning, NothingRewritten
from mla_fx.options import split_options
from mla_fx.report import Miss, Report, line_in
from mla_fx.torch_internals import tracing

MOST_TRACES = 8

log = logging.getLogger("mla_fx")

_tracing = threading.RLock()  # PyTorch's tracers keep global state
_made: "weakref.WeakKeyDictionary[Any, ByExample]" = weakref.WeakKeyDictionary()

_OVER_THE_LIMIT = (
    f"mla_fx.compile has traced `{{}}` {MOST_TRACES} times, and runs it as it is wherever those "
    "traces do not hold. Its branches, Python arguments or globals change too often"
)


def compile(model: Any = None, **keywords: Any) -> Any:
    """`torch.compile` with our backend, also for code that reads and branches on index tensors.

    It takes a function or a module and the keywords of `torch.compile`, and is a decorator too.
    """
    if keywords.pop("backend", "mla_fx") != "mla_fx":
        raise ValueError("mla_fx.compile compiles with the backend 'mla_fx' only")
    split_options(keywords.get("options") or {})
    if model is None:
        return functools.partial(compile, **keywords)
    if (earlier := by_example_of(model)) is not None:
        model = earlier.model
    compiled: Any = torch.compile(model, backend="mla_fx", **keywords)
    if keywords.get("disable") or compiled is model:
        return compiled
    is_module = isinstance(model, torch.nn.Module)
    by_dynamo = compiled.forward if is_module else compiled
    by_example = ByExample(model, keywords, by_dynamo, "mla_fx", ledger.record)

    @functools.wraps(model.forward if is_module else model, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return model(*args, **kwargs)
        return by_example(*args, **kwargs)

    _made[call] = by_example
    if is_module:
        compiled.forward = call
    return compiled if is_module else call


def by_example_of(model: Any) -> "ByExample | None":
    """If `compile` returned this."""
    function = vars(model).get("forward") if isinstance(model, torch.nn.Module) else model
    return _made.get(function) if isinstance(function, type(compile)) else None


class _Verdict(NamedTuple):
    """What runs the calls that pass these guards, for which tracing has failed."""

    guards: Guards
    settings: Any
    run: Callable[..., Any]


class ByExample:
    def __init__(
        self,
        model: Any,
        keywords: dict[str, Any],
        by_dynamo: Callable[..., Any],
        backend: Any,
        listener: Callable[[Report], None],
    ) -> None:
        self.model, self.keywords = model, keywords
        self._by_dynamo, self._backend, self._listener = by_dynamo, backend, listener
        given = torch_internals.options_with_mode(keywords.get("mode"), keywords.get("options"))
        self._options, self._given = split_options(given)[0], given
        self._programs: list[tuple[Any, Program]] = []
        self._verdicts: list[_Verdict] = []
        self._shapes: dict[int, torch.Size] = {}  # as first seen, by place
        self._is_dynamos = self._has_warned = False
        self.traces = 0
        self.failure = ""  # of a trace that had read no data yet

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_dynamos or tracing.is_switched_off():
            return self._by_dynamo(*args, **kwargs)
        call, settings = (self.model, args, kwargs), tracing.settings()
        programs = [program for theirs, program in self._programs if theirs == settings]
        if (found := _first_that_holds(programs, call)) is not None:
            return found()
        for verdict in self._verdicts:
            if verdict.settings == settings and verdict.guards.values(call) is not None:
                return verdict.run(*args, **kwargs)
        if self.traces < MOST_TRACES:
            return self._after_tracing(call, settings)
        if not self._has_warned:
            self._has_warned = True
            name = getattr(self.model, "__name__", type(self.model).__name__)
            warnings.warn(_OVER_THE_LIMIT.format(name), MlaFxWarning, stacklevel=3)
        return self.model(*args, **kwargs)

    def _dynamic(self, place: int, tensor: Tensor) -> list[int]:
        """The first dimension counts requests, tokens or pages. Others, once they have changed."""
        first, wanted = self._shapes.setdefault(place, tensor.shape), self.keywords.get("dynamic")
        if wanted is False or isinstance(tensor, torch.nn.Parameter):
            return []
        pairs = enumerate(zip(first, tensor.shape, strict=False))
        return [dim for dim, (old, new) in pairs if dim == 0 or old != new]

    def _after_tracing(self, call: Call, settings: Any) -> Any:
        with _tracing:
            traced = trace(call, self._options, self._dynamic)
        if not traced.lessons.reads_data:
            self._is_dynamos, self.failure = not self.traces, str(traced.failure or "")
            return self._give_up(traced, settings, self._by_dynamo, call)
        failure = traced.failure
        if failure is None:
            try:
                found = self._compiled(traced, settings, call)
                result = found()
            except (Untraceable, tracing.CompilationError) as error:
                failure = _as_failure(error)
            else:
                return result
        return self._as_it_is(traced, failure, settings, call)

    def _compiled(self, traced: Trace, settings: Any, call: Call) -> Callable[[], Any]:
        def compiler(backend: Any, options: dict[str, Any], module: GraphModule) -> Any:
            dynamic = False if self.keywords.get("dynamic") is False else None
            return tracing.compile_module(module, backend=backend, options=options, dynamic=dynamic)

        is_rewritten = any(loop.report.rewrites for loop in traced.loops.rolled)
        options = self._given | ({"mla_fx.strict": False} if is_rewritten else {})
        try:
            with _tracing, torch.inference_mode(False):
                program = Program(
                    traced,
                    functools.partial(compiler, self._backend, options),
                    functools.partial(compiler, "inductor", {}),
                )
        except Exception as error:
            raise _as_failure(error) from error
        if (found := _first_that_holds([program], call)) is None:
            cause = "in this call, a slice is empty or out of range, or a written tensor is shared"
            raise Unroll(cause, is_of_this_call=True)

        def first_run() -> Any:
            result = found()
            self._programs.insert(0, (settings, program))
            self.traces += 1
            if program.report.rewrites or program.report.misses:
                self._listener(program.report)
            return result

        return first_run

    def _as_it_is(self, traced: Trace, failure: Any, settings: Any, call: Call) -> Any:
        log.debug("tracing by example has failed", exc_info=failure)
        unrolled = [error for error in traced.lessons.unrolled.values() if str(error)]
        if isinstance(failure, Missed):
            report, run = Report(misses=failure.report.misses), self.model
        else:
            causes = [
                *(f"a loop is unrolled, as {e}" for e in unrolled[:1] if str(e) != str(failure)),
                str(failure),
            ]
            reason = f"mla_fx.compile cannot trace it by example: {'; and '.join(causes)}"
            miss = Miss("graph", reason, line_in(failure.stack), mendable=True)
            # Around a branch or two, Dynamo may still fuse the rest.
            is_loop = bool(unrolled or traced.loops.rolled or traced.recorder.objection)
            report = Report(misses=[miss])
            is_dynamos = self.keywords.get("fullgraph") or not is_loop
            # Dynamo would turn a failed `assert` into another error.
            is_assert = isinstance(failure.__cause__, AssertionError)
            run = self._by_dynamo if is_dynamos and not is_assert else self.model
        may_pass = any(getattr(e, "is_of_this_call", False) for e in (failure, *unrolled))
        result = self._give_up(
            traced, settings, run, call, is_final=not (may_pass or self._programs)
        )
        # After the call, whose own error says more.
        if self._options.strict and run is self.model:
            require_a_rewrite(report)
        self._listener(report)
        return result

    def _give_up(
        self, traced: Trace, settings: Any, run: Any, call: Call, is_final: bool = True
    ) -> Any:
        result = run(*call[1], **call[2])
        self.traces += 1
        if is_final:
            self._verdicts.append(_Verdict(traced.sandbox.guards, settings, run))
        return result


def _as_failure(error: BaseException) -> Untraceable:
    if isinstance(error, Untraceable):
        return error
    if isinstance(
        inner := getattr(error, "inner_exception", error), ExecutorError | NothingRewritten
    ):
        raise inner
    heading = str(error).strip().partition("\n")[0]
    failure = Untraceable(f"PyTorch cannot compile the trace ({heading})", line_of(error))
    failure.__cause__ = error
    return failure


def _first_that_holds(programs: list[Program], call: Call) -> Callable[[], Any] | None:
    """All programs' conditions are read together, with one synchronisation."""
    fitting = [(p, tensors) for p in programs if (tensors := p.inputs(call)) is not None]
    unconditional = [entry for entry in fitting if not entry[0].has_conditions]
    if fitting and not unconditional:
        flags = [program.holds(tensors) for program, tensors in fitting]
        holds = torch.stack(flags).tolist() if len(flags) > 1 else [flags[0].item()]
        unconditional = [entry for entry, flag in zip(fitting, holds, strict=True) if flag]
    return next((functools.partial(p.run, tensors) for p, tensors in unconditional), None)
