"""A loop whose paths are each run once, for all the iterations that take them."""

import functools
import re
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from mla_fx.algebra.facts import MEAN_SIZES, Facts, operation
from mla_fx.algebra.movement import RULES
from mla_fx.algebra.terms import is_pointwise
from mla_fx.by_example import steps
from mla_fx.by_example.batching import Batcher
from mla_fx.by_example.bodies import Body, Slot
from mla_fx.by_example.example import Compound, Example, Execution
from mla_fx.by_example.joining import Join
from mla_fx.by_example.numbers import expr_of
from mla_fx.by_example.recorder import Recorder
from mla_fx.by_example.rows import Rows
from mla_fx.by_example.signals import Missed, Site, Unroll, Untraceable
from mla_fx.by_example.steps import Scope, storage, tensors_in, writes_of
from mla_fx.by_example.stores import store
from mla_fx.by_example.vectors import REQUEST, Batch
from mla_fx.diagnosis.upstream import nearest
from mla_fx.graph_pass import rewrite_graph
from mla_fx.ops.attention import attention
from mla_fx.options import Options
from mla_fx.patterns.attention.sites import find_sites
from mla_fx.report import Report
from mla_fx.torch_internals import tracing

_READS = (steps.item, steps.positions)


@dataclass(eq=False)
class Rolled(Compound):
    recorder: Recorder
    options: Options
    site: Site
    index: sympy.Symbol
    count: sympy.Expr
    paths: list[Scope] = field(default_factory=list)
    running: dict[sympy.Symbol, sympy.Expr] = field(default_factory=dict)  # their first values
    dead_ends: list[Untraceable] = field(default_factory=list)  # why some branches are conditions
    not_empty: set[int] = field(default_factory=set)  # the lists that the code takes not to be
    report: Report = field(default_factory=Report)
    bodies: list[Body] = field(default_factory=list)  # of the paths that are compiled

    @functools.cached_property
    def writes(self) -> frozenset[StorageWeakRef]:
        made = self.recorder.made
        used = (x for path in self.paths for step in path.steps for x in step.tensors)
        outer = {storage(x) for x in used if made[id(x)].scope is self.recorder.top}
        return frozenset(outer.intersection(m for p in self.paths for m in writes_of(p.steps)))

    def prepare(self, example: Example) -> None:
        """Chooses the paths to compile: the example's, and those that cost next to nothing."""
        try:
            self._prepare(example)
        except Unroll as error:
            error.site = self.site
            raise

    def _prepare(self, example: Example) -> None:
        if not any(step.target in _READS for path in self.paths for step in path.steps):
            raise Unroll("")
        bodies = {path: self._body(path) for path in self.paths}
        self.bodies = [body for body in bodies.values() if isinstance(body, Body)]
        execution, left_out = example.so_far(), [b for b in bodies.values() if b not in self.bodies]
        execution.conditions = []
        batchers = self._batchers(execution, self.bodies) if self.bodies else []
        taken = {b.rows.body: b.rows for b in batchers if b.rows.is_taken.any()}
        self._require(batchers)
        if not (taken and all(execution.conditions)):
            causes: list[Any] = [*left_out, *self.dead_ends, "a slice or an index is out of range"]
            raise Unroll(str(causes[0]), is_of_this_call=not left_out)
        for body, rows in taken.items():
            body.module.meta[MEAN_SIZES] = _mean_sizes(rows)
            self._rewrite(body)
        spare = [
            body for body in self.bodies if body not in taken and self._is_cheap(example, body)
        ]
        self.bodies = [body for body in self.bodies if body in (*taken, *spare)]
        self._rehearse(example, self.bodies)

    def _body(self, path: Scope) -> Body | Unroll:
        try:
            return Body(self.recorder, path, set(self.writes))
        except Unroll as error:
            return error  # it matters only if the example takes this path

    def _rewrite(self, body: Body) -> None:
        report = rewrite_graph(body.module.graph, self.options, may_guard=False)
        if any(miss.kind == "mla_attention" for miss in report.misses):
            raise Missed(report)
        count, notes = self.recorder.numbers.hint(self.count), _copies(body)
        for n, rewrite in enumerate(report.rewrites):
            if rewrite.kind == "mla_attention":  # its sizes are those of an imagined iteration
                details = re.sub(r"\d+ (token|key)s \(dynamic\)", r"ragged \1s", rewrite.details)
                if body.scope.token_loop:
                    details = re.sub(r" x \d+ tokens? x ", " x ragged tokens x ", details)
                details = details.replace("1 request ", f"{count} requests ")
                rewrite = replace(rewrite, details=details, notes=rewrite.notes or notes)
            report.rewrites[n] = replace(
                rewrite, details=f"{rewrite.details}, {count} loop iterations merged"
            )
        self.report.extend(report)

    def _is_cheap(self, example: Example, body: Body) -> bool:
        if find_sites(Facts(body.module.graph, may_guard=False)):
            return False
        try:
            self._rehearse(example, [body])
        except Unroll:
            return False  # it stays a condition, and is judged if a call takes it
        return True

    def _rehearse(self, example: Example, bodies: list[Body]) -> None:
        """On fake tensors, to learn now of anything that cannot be batched."""
        execution = Execution(self.recorder, example.inputs, [x.fake for x in example.inputs])
        with tracing.faking(self.recorder.numbers.mode), torch.no_grad():
            for step in self.recorder.top.steps:
                is_item = step.target is steps.item
                execution.bind(step, step.args[0].reshape(()) if is_item else step.result)
            self._run(execution, bodies)

    def __call__(self, execution: Execution) -> None:
        self._run(execution, self.bodies)

    def _run(self, execution: Execution, bodies: list[Body]) -> None:
        batchers = self._batchers(execution, bodies)
        self._require(batchers)
        execution.runs[self] = batchers
        stores = []
        for batcher in batchers:
            for name, node in batcher.rows.body.outputs.items():
                value = batcher.value(node)
                stores += [(batcher.rows, name, value)] if isinstance(name, Slot) else []
        store(stores, [(b.rows, slot) for b in batchers for slot in b.rows.body.slots])

    def _batchers(self, execution: Execution, bodies: list[Body]) -> list[Batcher]:
        paths = [Rows(execution, body, self.index, self.count) for body in bodies]
        running = {symbol: _Running(paths, symbol, first) for symbol, first in self.running.items()}
        for rows in paths:
            rows.is_alone, rows.running = len(paths) == 1, running  # type: ignore[assignment]
        return [Batcher(rows) for rows in paths]

    def _require(self, batchers: list[Batcher]) -> None:
        paths = [batcher.rows for batcher in batchers]
        if paths and len(paths) < len(self.paths):
            is_compiled = functools.reduce(torch.logical_or, [rows.is_taken for rows in paths])
            paths[0].execution.conditions.append(is_compiled.all())
        for name in self.not_empty if paths else ():
            appends = [_appends(rows, name) for rows in paths]
            paths[0].execution.conditions.append(torch.stack(appends).any())
        for rows in paths:
            scope = rows.body.scope
            for claim in (*scope.requirements, *self.recorder.numbers.assumed_by_torch(scope)):
                if not self._holds_for_each_index(rows, claim):
                    rows.require(rows.number(claim))

    def _holds_for_each_index(self, rows: Rows, claim: sympy.Basic) -> bool:
        """An order that is linear in the index holds throughout if it does at both ends."""
        is_order = isinstance(claim, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge)
        ends = [claim.xreplace({self.index: end}) for end in (sympy.S.Zero, self.count - 1)]
        if not is_order or any(map(rows.numbers.is_data, ends)):
            return False
        gap = claim.lhs - claim.rhs
        is_linear = gap.is_polynomial(self.index) and sympy.degree(gap, self.index) <= 1
        return is_linear and all(rows.size(end) for end in ends)

    def join(self, example: Example, name: int, dim: int, stacks: bool) -> Tensor:
        """The `cat` or `stack` of what the iterations have appended to a list."""
        recorder = self.recorder
        own = next(n for n, step in enumerate(recorder.top.steps) if step.target is self)
        try:
            if any(writes_of(recorder.top.steps[own + 1 :])):
                raise Unroll("something is written between the loop and the joining of its results")
            join = Join(self, name, dim, stacks)
            return tensors_in(recorder.add(join, (), {}, join.prepare(example)).result)[0]
        except Unroll as error:
            error.site = self.site
            raise

    def numbers_of(self, execution: Execution) -> list[Batcher]:
        """For questions about sizes, which need none of the loop's work."""
        return self._batchers(execution, self.bodies)


def _mean_sizes(rows: Rows) -> dict[sympy.Expr, int]:
    """Of the example's slices on this path. PyTorch's own hints for them are made up."""
    found = {}
    for extent in rows.body.scope.extents.values():
        lengths = rows.number(extent.shown)
        level = max(lengths.level, REQUEST)
        data, active = rows.at(level, lengths), rows.active(level)
        if (size := expr_of(extent.size)).is_Symbol:
            data = data if active is None else data[active]
            found[size] = max(int(data.sum()) // max(len(data), 1), 1)
    return found


def _appends(rows: Rows, name: int) -> Tensor:
    """Whether each request adds to that list on this path."""
    scope = rows.body.scope
    loop = scope.token_loop if name in scope.parts and scope.parts[name][1] else None
    return rows.is_taken & rows.per(REQUEST, loop.length > 0 if loop else name in scope.parts)


def _copies(body: Body) -> tuple[str, ...]:
    calls = body.module.graph.find_nodes(op="call_function", target=attention)
    caches = nearest([call.args[2] for call in calls], lambda node: operation(node) in RULES)  # type: ignore[misc]
    if any(map(is_pointwise, caches)):
        return ("the loop changes the keys that it gathers, so they are still copied first",)
    return ()


class _Running:
    """An integer that each iteration adds to, or sets for the next one."""

    def __init__(self, paths: list[Rows], symbol: sympy.Symbol, first: sympy.Expr) -> None:
        self._paths, self._symbol, self._first = paths, symbol, first
        self._value: Batch | None = None
        self._is_busy = False

    def __call__(self) -> Batch:
        if self._value is None:
            if self._is_busy:
                raise Unroll("a running number decides its own next value")
            self._is_busy = True
            self._value = Batch(self._computed(), REQUEST)
        return self._value

    def _computed(self) -> Tensor:
        symbol, paths = self._symbol, self._paths
        nexts = [rows.body.scope.carried[symbol] for rows in paths]
        is_sum = any(value.has(symbol) for value in nexts)
        total = paths[0].per(REQUEST, 0)
        for rows, value in zip(paths, nexts, strict=True):
            own = rows.per(REQUEST, sympy.expand(value - symbol) if is_sum else value)
            total = own if rows.is_alone else torch.where(rows.is_taken, own, total)
        first = paths[0].per(REQUEST, self._first)
        if is_sum:
            return first + total.cumsum(0) - total
        return torch.where(paths[0].arange(REQUEST) == 0, first, total.roll(1))
