"""Runs a trace: on the example, to learn which way it branches, and for the compiler."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from mla_fx.by_example import steps
from mla_fx.by_example.numbers import expr_of
from mla_fx.by_example.recorder import Recorder
from mla_fx.by_example.steps import Replay, Step, storage
from mla_fx.by_example.vectors import ONCE, Batch, Vectors
from mla_fx.torch_internals import tracing


class Input(NamedTuple):
    place: int  # among the guards
    fake: Tensor
    real: Tensor
    symbols: dict[int, sympy.Symbol]  # of its dynamic dimensions


class Compound:
    """A step's target that takes the whole execution for its argument."""

    def __call__(self, execution: "Execution") -> Any:
        raise NotImplementedError


class Execution(Replay, Vectors):
    def __init__(self, recorder: Recorder, inputs: Sequence[Input], values: Sequence[Tensor]):
        Replay.__init__(self, {})
        sizes: dict[sympy.Symbol, Any] = {}
        for entry, value in zip(inputs, values, strict=True):
            self.values[id(entry.fake)] = value
            sizes |= {symbol: value.shape[dim] for dim, symbol in entry.symbols.items()}
        devices = [value.device for value in values if not value.is_cpu] or [torch.device("cpu")]
        Vectors.__init__(self, recorder.numbers, sizes, devices[0])
        self.symbols |= sizes
        self._requirements = recorder.top.requirements
        self.runs: dict[Compound, Any] = {}
        self.conditions: list[Tensor] = []

    def symbol(self, symbol: sympy.Symbol) -> Batch:
        return self.as_number(Batch(self.items[symbol], ONCE))

    def scalar(self, expr: sympy.Basic) -> Any:
        for symbol in sorted(expr.free_symbols - self.symbols.keys(), key=str):
            if symbol in self.items:
                value = self.items[symbol]
                self.symbols[symbol] = (value.long() if value.dtype == torch.bool else value).item()
            else:
                self.symbols[symbol] = self.scalar(self.numbers.meanings[symbol])
        return super().scalar(expr)

    def run(self, step: Step) -> None:
        if isinstance(step.target, Compound):
            tracing.at_line(step.stack)
            return self.bind(step, step.target(self))
        super().run(step)
        if step.target in (steps.window, steps.positions):
            dim = step.args[1] if step.target is steps.window else 0
            length = self.numbers.meanings.get(expr_of(step.result.shape[dim]))
            self.symbols.setdefault(length, self.values[id(step.result)].shape[dim])
            if length is not None and (length >= 1) in self._requirements:
                tracing.assume(self.values[id(step.result)].shape[dim] >= 1)


class Example:
    """The call that is being traced. It is run only as far as a question needs, and on copies of
    what it writes."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.inputs: list[Input] = []
        self._execution: Execution | None = None
        self._made_for: Any = None
        self._done = 0

    def knows(self, expr: sympy.Basic) -> bool:
        """Whether it is one number for the whole call."""
        recorder, top = self._recorder, self._recorder.top
        known = {*recorder.numbers.sizes, *(extent.shown for extent in top.extents.values())}
        return all(s in known or recorder.items.get(s) is top for s in expr.free_symbols)

    def so_far(self, short_of: Compound | None = None) -> Execution:
        recorder = self._recorder
        end = next((n for n, s in enumerate(recorder.top.steps) if s.target is short_of), None)
        wanted = recorder.top.steps[:end]
        written = [storage(entry.fake) in recorder.written for entry in self.inputs]
        with torch.no_grad():
            if self._execution is None or written != self._made_for or self._done > len(wanted):
                pairs = zip(self.inputs, written, strict=True)
                values = [entry.real.clone() if copy else entry.real for entry, copy in pairs]
                self._execution = Execution(recorder, self.inputs, values)
                self._made_for, self._done = written, 0
            for step in wanted[self._done :]:
                self._execution.run(step)
        self._done = len(wanted)
        return self._execution

    def forget(self) -> None:
        """Its intermediate results would otherwise wait for the garbage collector."""
        self._execution = None

    def pinned(self, expr: sympy.Basic) -> Any:
        """Its value here, which becomes a condition."""
        value = self.so_far().number(expr).data.item()
        is_claim = not isinstance(expr, sympy.Expr)
        claim = (expr if value else sympy.Not(expr)) if is_claim else sympy.Eq(expr, value)
        self._recorder.top.require(claim)
        return value


def all_of(conditions: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.logical_and, conditions)
