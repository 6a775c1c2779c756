"""`torch.cat` and `torch.stack` of what the iterations of a rolled loop have appended."""

from typing import TYPE_CHECKING, Any, NamedTuple

import sympy
import torch
from torch import Tensor

from mla_fx.by_example.batched_ops import length_in
from mla_fx.by_example.batching import Batcher
from mla_fx.by_example.example import Compound, Example, Execution
from mla_fx.by_example.numbers import expr_of
from mla_fx.by_example.rows import Rows
from mla_fx.by_example.signals import Unroll
from mla_fx.by_example.vectors import REQUEST, TOKEN
from mla_fx.torch_internals import tracing

if TYPE_CHECKING:
    from mla_fx.by_example.rolled import Rolled


class _Part(NamedTuple):
    batcher: Batcher
    level: int
    each: sympy.Expr  # its size along the joined dimension, for one request or token


class Join(Compound):
    def __init__(self, loop: "Rolled", name: int, dim: int, stacks: bool) -> None:
        self._loop, self._name, self._stacks = loop, name, stacks
        parts = [body.scope.parts[name][0] for body in loop.bodies if name in body.scope.parts]
        if not parts:
            raise Unroll("nothing is appended in this call", is_of_this_call=True)
        self._like, self._dim = parts[0], dim % (parts[0].ndim + stacks)
        kinds = {(part.dtype, part.device, *self._sizes(part, 0)) for part in parts}
        others = self._sizes(parts[0], sympy.S.Zero)
        if len(kinds) > 1 or any(map(loop.recorder.numbers.is_data, others)):
            raise Unroll("the results that it joins differ in shape or type")
        self._total: sympy.Expr

    def _sizes(self, part: Tensor, along: Any) -> list[Any]:
        sizes = [expr_of(size) for size in part.shape]
        return [*sizes[: self._dim], along, *sizes[self._dim + (not self._stacks) :]]

    def _parts(self, batchers: list[Batcher]) -> list[_Part]:
        found = []
        for batcher in batchers:
            if (entry := batcher.rows.body.scope.parts.get(self._name)) is not None:
                size = sympy.S.One if self._stacks else expr_of(entry[0].shape[self._dim])
                is_sliced = batcher.rows.numbers.is_data(size)
                if is_sliced:
                    batcher.rows.tokens(length_in(size))
                    size /= length_in(size)
                found.append(_Part(batcher, TOKEN if is_sliced or entry[1] else REQUEST, size))
        return found

    def _counts(self, parts: list[_Part]) -> Tensor:
        """How much each request adds."""
        counts = parts[0].batcher.rows.per(REQUEST, 0)
        for batcher, level, each in parts:
            rows = batcher.rows
            own = rows.per(REQUEST, each * (rows.tokens().pick.length if level == TOKEN else 1))
            counts = own if rows.is_alone else torch.where(rows.is_taken, own, counts)
        return counts

    def prepare(self, example: Example) -> Tensor:
        """The fake result. Its size is taken from the example, if possible as another's size."""
        execution, numbers = example.so_far(self._loop), self._loop.recorder.numbers
        parts = self._parts(self._loop.numbers_of(execution))
        total = int(self._counts(parts).sum())
        tokens = [p.each * p.batcher.rows.tokens().pick.size for p in parts if p.level == TOKEN]
        sizes = *tokens, *(part.each * self._loop.count for part in parts), sympy.Integer(total)
        self._total = next(size for size in sizes if execution.size(size) == total)
        shape = [tracing.compute(n, numbers.sizes) for n in self._sizes(self._like, self._total)]
        with tracing.faking(numbers.mode):
            return self._like.new_empty(shape)

    def __call__(self, execution: Execution) -> Tensor:
        batchers = execution.runs[self._loop]
        parts, total = self._parts(batchers), execution.size(self._total)
        kinds = {(part.level, part.each) for part in parts}
        is_even = len(parts) == len(batchers) and kinds == {(REQUEST, parts[0].each)}
        counts, rows = self._counts(parts), parts[0].batcher.rows
        if not is_even:
            execution.conditions.append(counts.sum() == total)
        values = [self._flat(part) for part in parts]
        if not (is_even or (rows.is_alone and values[0].shape[0] == total)):
            stops, place = counts.cumsum(0), torch.arange(total, device=rows.device)
            request = torch.searchsorted(stops, place, right=True).clamp_max(stops.shape[0] - 1)
            within = place - (stops - counts)[request]
            places = [_firsts(p, rows.size(p.each))[request] + within for p in parts]
            pairs = zip(values, places, strict=True)
            values = [x[n.clamp(0, x.shape[0] - 1).to(x.device)] for x, n in pairs]
        else:
            request = torch.arange(total, device=rows.device) // rows.size(parts[0].each)
        result = values[0]
        for part, value in zip(parts[1:], values[1:], strict=True):
            is_own = part.batcher.rows.is_taken[request].to(value.device)
            result = torch.where(is_own.view(-1, *[1] * (value.ndim - 1)), value, result)
        return result.movedim(0, self._dim).clone(memory_format=torch.contiguous_format)

    def _flat(self, part: _Part) -> Tensor:
        """All rows' results, with the joined dimension first."""
        rows = part.batcher.rows
        value = part.batcher.value(rows.body.outputs[self._name])
        if value.span and value.span.outer != 1:
            raise Unroll("the results that it joins have their tokens within another dimension")
        data = rows.at(part.level, value)
        return data if self._stacks else data.movedim(self._dim + 1, 1).flatten(0, 1)


def _firsts(part: _Part, each: Any) -> Tensor:
    """Where each request's results begin among its path's."""
    rows: Rows = part.batcher.rows
    return each * (rows.tokens().offsets[:-1] if part.level == TOKEN else rows.arange(REQUEST))
