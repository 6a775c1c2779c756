"""Traces a `for` loop's body once for each path through it, with a symbolic index.

That stands for all iterations if no path leaves anything to the next one in Python. Two things
may be left: a tensor appended to a list that is then joined, and a running integer.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from mla_fx.by_example import steps, variables
from mla_fx.by_example.example import Example
from mla_fx.by_example.gathers import Gather
from mla_fx.by_example.numbers import expr_of
from mla_fx.by_example.recorder import Recorder
from mla_fx.by_example.rolled import Rolled
from mla_fx.by_example.sandbox import is_traced, is_unchanged
from mla_fx.by_example.signals import Again, Site, Unroll, Untraceable
from mla_fx.by_example.steps import Scope, TokenLoop
from mla_fx.by_example.variables import Collector, Gone

MOST_PATHS = 16

Choices = tuple[bool, ...]


@dataclass
class Lessons:
    """What earlier attempts at this trace have found out."""

    unrolled: dict[Site, Untraceable] = field(default_factory=dict)
    dead_ends: dict[tuple[Site, Choices], Untraceable] = field(default_factory=dict)
    carried: set[tuple[Site, str]] = field(default_factory=set)
    reads_data: bool = False
    aligns_lengths: bool = False


@dataclass
class _Open:
    site: Site
    rolled: Rolled
    pending: list[Choices] = field(default_factory=lambda: [()])
    plan: Choices = ()
    choices: Choices = ()
    is_in_token_loop: bool = False
    unjoined: tuple[Gather, tuple[FrameType, int]] | None = None  # an inner comprehension


class _Appended(NamedTuple):
    """By the one pass through an inner loop."""

    collector: Collector
    part: Tensor
    gather: Gather | None = None


class Loops:
    def __init__(
        self, recorder: Recorder, example: Example, lessons: Lessons, roll: Callable[..., Rolled]
    ) -> None:
        self._recorder, self._example, self._lessons, self._roll = recorder, example, lessons, roll
        self._shapes = recorder.numbers.shapes
        self._shapes.decide = self.decide
        self._open: _Open | None = None
        self._collectors: dict[int, tuple[Collector, Rolled]] = {}
        self._comprehension: tuple[Site, Rolled, tuple[FrameType, int]] | None = None
        self.rolled: list[Rolled] = []

    def learn(self, error: Untraceable) -> bool:
        """Whether another attempt can get around this error."""
        site = error.site if isinstance(error, Unroll) else None
        if site is None and self._open is not None and self._open.choices:
            self._lessons.dead_ends[self._open.site, self._open.choices] = error
            return True
        if site is None and (loop := self._open or self._comprehension) is not None:
            site = loop.site if isinstance(loop, _Open) else loop[0]
        if site is None or site in self._lessons.unrolled:
            return False
        self._lessons.unrolled[site] = error
        return True

    def require_all_closed(self) -> None:
        self._recorder.check()
        if self._comprehension:
            raise Unroll("its list of results is not joined at once", self._comprehension[0])

    def require(self, claim: Any) -> None:
        """Eager would raise an error otherwise."""
        if not self._recorder.numbers.is_data(expr := expr_of(claim)):
            if not claim:
                raise IndexError("out of range")
        else:
            self._recorder.scope.require(expr)

    def decide(self, expr: sympy.Basic) -> Any:
        """The value of a number that Python asks for, as to branch on it."""
        self._recorder.check()
        if self._open is None or self._example.knows(expr):
            with self._recorder.paused():
                return self._example.pinned(expr)
        if not isinstance(expr, sympy.logic.boolalg.Boolean) or expr.is_Symbol:
            raise Unroll("Python needs a number that differs from one iteration to the next")
        loop, scope = self._open, self._recorder.scope
        scope.questions += 1
        for value, claim in ((True, expr), (False, sympy.Not(expr))):
            if _normal(claim) in map(_normal, (*scope.decisions, *scope.requirements)):
                return value
        ends = {
            v: self._lessons.dead_ends.get((loop.site, (*loop.choices, v))) for v in (True, False)
        }
        if (error := ends[True]) and ends[False]:
            raise error
        if ends[True] or ends[False]:
            value = not ends[True]
            loop.rolled.dead_ends.append(ends[not value])  # type: ignore[arg-type]
            scope.require(expr if value else sympy.Not(expr))
        else:
            value = loop.plan[len(loop.choices)] if len(loop.choices) < len(loop.plan) else True
            if len(loop.choices) >= len(loop.plan):
                loop.pending.append((*loop.choices, False))
            scope.decisions.append(expr if value else sympy.Not(expr))
        loop.choices += (value,)
        return value

    def iterate(self, length: Any, get: Callable[[Any], Any]) -> Iterator[Any]:
        frame = sys._getframe(1)
        site, count = variables.site_of(frame) if is_traced(frame) else None, expr_of(length)
        self._recorder.check()
        if site and self._open and not self._example.knows(count):
            yield from self._over_tokens_or_keys(frame, count, get)
        elif site and not self._open and site not in self._lessons.unrolled and length > 0:
            is_data = self._recorder.numbers.is_data(count)
            yield from self._over_requests(
                frame, site, expr_of(int(length)) if is_data else count, get
            )
        else:
            yield from map(get, range(length))

    def _over_requests(
        self, frame: FrameType, site: Site, count: sympy.Expr, get: Callable[[Any], Any]
    ) -> Iterator[Any]:
        self.require_all_closed()
        recorder, rolled = self._recorder, self._roll(site, self._shapes.unknown(), count)
        self._open = loop = _Open(site, rolled)
        recorder.indices.add(rolled.index)
        end, lists = variables.comprehension_end(frame), variables.lists(frame, site, self._append)
        running = {}
        for name, value in variables.live(frame).items():
            if (site, name) in self._lessons.carried and type(value) in (int, torch.SymInt):
                running[name] = symbol = self._shapes.unknown()
                rolled.running[symbol] = expr_of(value)
        while loop.pending:
            if len(rolled.paths) == MOST_PATHS:
                raise Unroll(f"there are more than {MOST_PATHS} ways through its body", site)
            loop.plan, loop.choices = loop.pending.pop(), ()
            recorder.scope = scope = Scope()
            rolled.paths.append(scope)
            for name, symbol in running.items():
                variables.assign(frame, name, self._shapes.number(symbol))
            yield from self._once(frame, site, get(self._shapes.number(rolled.index)), running)
            if loop.unjoined:
                raise Unroll("an inner loop's list is not joined at once")
        recorder.scope, self._open = recorder.top, None
        for name in running:
            variables.assign(frame, name, Gone(site, f"`{name}` is used after the loop"))
        for collector in lists:
            self._collectors[id(collector)] = collector, rolled
            collector.tested = rolled.not_empty
            collector.put_back_if_unused(frame)
        self.rolled.append(rolled)
        if end is None:
            self._close(rolled)
        else:
            self._comprehension = site, rolled, end

    def _close(self, rolled: Rolled) -> None:
        with self._recorder.paused():
            rolled.prepare(self._example)
            step = self._recorder.add(rolled, (), {}, None)
            step.writes = rolled.writes

    def _over_tokens_or_keys(
        self, frame: FrameType, count: sympy.Expr, get: Callable[[Any], Any]
    ) -> Iterator[Any]:
        loop, scope = self._open, self._recorder.scope
        assert loop is not None
        index, first = self._shapes.unknown(), len(scope.steps)
        gather, end = Gather(self._recorder, index, count), variables.comprehension_end(frame)
        earlier, known = (scope.token_loop, loop.is_in_token_loop), {*scope.known}
        scope.token_loop = TokenLoop(index, count, range(first, sys.maxsize))
        lists = variables.lists(frame, loop.site, self._append_for_a_token)
        loop.is_in_token_loop = True
        self._recorder.indices.add(index)
        yield from self._once(frame, None, get(self._shapes.number(index)), {})
        for collector in lists:
            collector.put_back_if_unused(frame)
        new = [x for n, x in scope.known.items() if n not in known and type(x) is _Appended]
        are_its_own = {id(x.collector) for x in new} <= {*map(id, lists)} and not loop.unjoined
        if are_its_own and gather.take_over([appended.part for appended in new]):
            scope.token_loop, loop.is_in_token_loop = earlier
            scope.known |= {id(x.collector): x._replace(gather=gather) for x in new}
            loop.unjoined = end and (gather, end)
        elif earlier[0] or end:
            raise Unroll("data decides the length of more than one plain loop within it")
        else:
            loop.is_in_token_loop = False
            scope.token_loop = TokenLoop(index, count, range(first, len(scope.steps)))

    def _once(
        self, frame: FrameType, site: Site | None, element: Any, running: dict[str, sympy.Symbol]
    ) -> Iterator[Any]:
        """One pass through a body, which must leave the frame as it found it."""
        before = {name: variables.state(value) for name, value in variables.live(frame).items()}
        try:
            yield element
        except GeneratorExit:
            self._recorder.interruption = self._recorder.interruption or Unroll(
                "it leaves the loop early"
            )
            raise
        self._recorder.check()
        for name, value in variables.live(frame).items():
            is_integer = type(value) in (int, torch.SymInt)
            if name in running and is_integer:
                self._recorder.scope.carried[running[name]] = expr_of(value)
            elif not is_unchanged(variables.state(value), before[name]):
                if site and is_integer and (site, name) not in self._lessons.carried:
                    self._lessons.carried.add((site, name))
                    raise Again
                raise Unroll(f"`{name}` passes from one iteration to the next")

    def _append(self, collector: Collector, part: Any) -> None:
        loop, parts = self._open, self._recorder.scope.parts
        if loop is None or id(collector) in self._collectors or not isinstance(part, Tensor):
            raise Unroll("its list of results also takes other things", collector.site)
        if id(collector) in parts:
            raise Unroll("one iteration appends to a list twice")
        self._recorder.check(part)
        parts[id(collector)] = part, loop.is_in_token_loop

    def _append_for_a_token(self, collector: Collector, part: Any) -> None:
        known, loop = self._recorder.scope.known, self._open
        if id(collector) in known or not (loop and loop.is_in_token_loop and torch.is_tensor(part)):
            raise Unroll("its list for the tokens also takes other things")
        known[id(collector)] = _Appended(collector, part)

    def collector_for(self, tensors: Any, frame: FrameType) -> Collector | None:
        """If these are a rolled loop's results."""
        if self._open and self._open.unjoined:
            return self._inner_comprehension(self._open, tensors, frame)
        if self._comprehension is None:
            return tensors if isinstance(tensors, Collector) else None
        site, rolled, end = self._comprehension
        made = (
            [self._recorder.made.get(id(part)) for part in tensors] if type(tensors) is list else []
        )
        paths = [entry and entry.scope for entry in made]
        is_theirs = paths and paths == [path for path in rolled.paths if path in paths]
        if not (is_theirs and variables.is_handed_on(end, frame)):
            self.require_all_closed()
        collector = variables.in_place_of(tensors, frame, Collector(site, self._append))
        for path, part in zip(paths, tensors, strict=True):
            path.parts[id(collector)] = part, False  # type: ignore[union-attr]
        self._collectors[id(collector)], self._comprehension = (collector, rolled), None
        self._close(rolled)
        return collector

    def _inner_comprehension(self, loop: _Open, tensors: Any, frame: FrameType) -> Collector:
        (gather, end), loop.unjoined = loop.unjoined, None  # type: ignore[misc]
        is_its_list = type(tensors) is list and len(tensors) == 1 and torch.is_tensor(tensors[0])
        if not (is_its_list and variables.is_handed_on(end, frame)):
            raise Unroll("an inner loop's list is not joined at once")
        collector = Collector(loop.site, self._append_for_a_token)
        self._recorder.scope.known[id(collector)] = _Appended(collector, tensors[0], gather)
        return variables.in_place_of(tensors, frame, collector)

    def join(self, collector: Collector, dim: int, stacks: bool) -> Tensor:
        scope, call = self._recorder.scope, self._recorder.call
        appended = scope.known.get(id(collector))
        if appended and appended.gather:
            with self._recorder.paused(False):
                return appended.gather.joined(appended.part, dim, stacks)
        is_after_tokens = self._open and not self._open.is_in_token_loop
        if scope.token_loop and is_after_tokens and appended:
            part, length = appended.part, scope.token_loop.length
            part = call(torch.unsqueeze, part, dim) if stacks else part
            scope.require(length >= 1)
            return call(
                steps.expand_over_tokens, part, dim % part.ndim, self._shapes.number(length)
            )
        if self._open is not None:
            raise Unroll("its results are joined within a loop", collector.site)
        return self._collectors[id(collector)][1].join(self._example, id(collector), dim, stacks)


def _normal(claim: sympy.Basic) -> Any:
    """Equal for `a < b` and `b - a >= 1`."""
    if isinstance(claim, sympy.Lt | sympy.Gt | sympy.Le | sympy.Ge):
        gap = sympy.expand(claim.gts - claim.lts)
        if gap.is_integer:
            return gap - int(isinstance(claim, sympy.Lt | sympy.Gt))
    return claim
