"""The iterations that take one path: its requests and, where data counts them, their tokens."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from mla_fx.algebra.facts import SYMBOLIC, as_expr, value_of
from mla_fx.by_example.bodies import Body, Pick
from mla_fx.by_example.example import Execution, all_of
from mla_fx.by_example.signals import Unroll
from mla_fx.by_example.vectors import ONCE, REQUEST, TOKEN, Batch, Vectors


class Tokens(NamedTuple):
    """Request i has rows `offsets[i]:offsets[i + 1]` of one tensor, whose rows are the tokens."""

    pick: Pick
    offsets: Tensor
    request: Tensor
    is_owned: Tensor


class Rows(Vectors):
    def __init__(
        self, execution: Execution, body: Body, index: sympy.Symbol, count: sympy.Expr
    ) -> None:
        super().__init__(execution.numbers, execution.sizes, execution.device)
        self.execution, self.body, self.index, self.count = execution, body, index, count
        loop = body.scope.token_loop
        self.token = loop.index if loop else sympy.Symbol("token", integer=True)  # in its request
        self.is_alone = False  # every request takes this path
        self.output: Callable[[Any], Batch]
        self.running: dict[sympy.Symbol, Callable[[], Batch]] = {}
        self._tokens: Tokens | None = None

    def symbol(self, symbol: sympy.Symbol) -> Batch:
        if symbol == self.index:
            return Batch(self.arange(REQUEST), REQUEST)
        if symbol == self.token:
            return Batch(self.arange(TOKEN) - self.tokens().offsets[self.tokens().request], TOKEN)
        if symbol in self.running:
            return self.running[symbol]()
        if symbol in self.execution.items:
            return self.execution.number(symbol)
        return self.as_number(self.output(symbol))

    def is_data(self, node: Node) -> bool:
        """Whether it is a number that data decides."""
        return isinstance(value_of(node), SYMBOLIC) and self.numbers.is_data(as_expr(node))

    def rows(self, level: int) -> Any:
        return self.size(self.count if level == REQUEST else self.tokens().pick.size)

    def arange(self, level: int) -> Tensor:
        return torch.arange(self.rows(level), device=self.device)

    def at(self, level: int, value: Batch) -> Tensor:
        if value.level > level:
            raise Unroll("what is done once a request depends on its tokens")
        if value.level == level:
            return value.data
        if value.level == ONCE:
            return value.data.expand(self.rows(level), *value.data.shape)
        return value.data[self.tokens().request.to(value.data.device)]

    def per(self, level: int, expr: Any) -> Tensor:
        return self.at(level, self.number(expr))

    def tokens(self, length: sympy.Expr | None = None) -> Tokens:
        """`length` is that of a slice of tokens. Without one, a loop runs over them."""
        if self._tokens is None:
            self._tokens = self._find_tokens(length)
        scope = self.body.scope
        if length not in (None, self._tokens.pick.length) and not (
            scope.token_loop and scope.size_of(scope.token_loop.length) == length
        ):
            raise Unroll("one iteration has two sets of tokens")
        return self._tokens

    def _find_tokens(self, length: sympy.Expr | None) -> Tokens:
        if loop := self.body.scope.token_loop:
            rows = (p for p in self.body.picks if p.start.coeff(loop.index) == 1)
            picks = [Pick(p.start - loop.index, loop.length, p.size) for p in rows]
        else:
            picks = [p for p in self.body.picks if length and p.length == length and p.start != 0]
        if not (picks := [pick for pick in picks if not self.numbers.is_data(pick.size)]):
            raise Unroll("the requests' tokens are not slices of one tensor")
        first, count = (self.per(REQUEST, number) for number in picks[0][:2])
        stops, size = first + count, self.size(picks[0].size)
        self.execution.conditions += [
            ((count >= 0) & (first >= 0) & (stops <= size)).all(),
            (stops.roll(1) == first).logical_or(self.arange(REQUEST) == 0).all(),
        ]
        row = torch.arange(size, device=self.device)
        request = torch.searchsorted(stops, row, right=True).clamp_max(self.rows(REQUEST) - 1)
        is_owned = (row >= first[0]) & (row < stops[-1])
        return Tokens(picks[0], torch.cat([first[:1], stops]), request, is_owned)

    @functools.cached_property
    def is_taken(self) -> Tensor:
        """By each request."""
        claims = self.body.scope.decisions or [sympy.true]
        return all_of([self.per(REQUEST, claim) for claim in claims])

    def active(self, level: int) -> Tensor | None:
        """None if all are."""
        found = [] if self.is_alone else [self.at(level, Batch(self.is_taken, REQUEST))]
        found += [self.tokens().is_owned] if level == TOKEN else []
        return all_of(found) if found else None

    def require(self, claim: Batch) -> None:
        level = max(claim.level, REQUEST)
        holds, active = self.at(level, claim).to(self.device), self.active(level)
        self.execution.conditions.append((holds if active is None else holds | ~active).all())

    def as_view(self, data: Tensor, dim: int, index: sympy.Expr) -> Batch | None:
        """The rows at an index, if they are evenly spaced: `[rows, ...]` without `dim`."""
        step, first = index.coeff(self.index), index.xreplace({self.index: sympy.S.Zero})
        is_even = step.is_Integer and step > 0 and index == first + step * self.index
        if is_even and not self.numbers.is_data(first):
            span = self.size(step * (self.count - 1) + 1)
            if self.size(first) >= 0 and self.size(first) + span <= data.shape[dim]:
                rows = data.narrow(dim, self.size(first), span).movedim(dim, 0)
                return Batch(rows[:: int(step)], REQUEST)
        if index.has(self.token) and index == self.tokens().pick.start + self.token:
            is_whole = data.shape[dim] == self.rows(TOKEN)
            return Batch(data.movedim(dim, 0), TOKEN) if is_whole else None
        return None

    def take(self, value: Batch, dim: int, index: sympy.Expr) -> Batch:
        """Without `dim`. A condition, or the slice's own bounds, keep the index in range."""
        if value.level == ONCE and (view := self.as_view(value.data, dim, index)):
            return view
        chosen = self.number(index)
        level, data = max(value.level, chosen.level), value.data
        size = data.shape[dim + (value.level > ONCE)]
        places = self.at(level, chosen).clamp(0, size - 1).to(data.device)
        if value.level == ONCE:
            rows = data.movedim(dim, 0)
            return Batch(rows[places] if level else rows[places[None]][0], level)
        own = self.at(level, Batch(self.arange(value.level), value.level)).to(data.device)
        return Batch(data.movedim(dim + 1, 1)[own, places], level)
