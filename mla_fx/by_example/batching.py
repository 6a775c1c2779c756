"""Runs a rewritten body for all iterations at once.

Each value gains a first dimension over the requests. Where data decides a size, it counts tokens
or keys. Tokens are run one to a row. Keys stay where they lie, and each value notes where the
iteration's own begin. Both are right only for ops that treat each token or key by itself.
"""

import math
import operator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node, map_arg

from mla_fx.algebra.facts import arguments, as_expr, is_tensor, operation, reach, value_of
from mla_fx.algebra.movement import RESHAPES
from mla_fx.algebra.terms import is_pointwise
from mla_fx.by_example import steps
from mla_fx.by_example.batched_ops import (
    FILLS,
    Call,
    aligned,
    data_of,
    generated,
    key_positions,
    length_in,
    refusal,
    resized,
)
from mla_fx.by_example.bodies import Derived, Outer, Pick, Slot
from mla_fx.by_example.ragged_call import ragged_call
from mla_fx.by_example.rows import Rows
from mla_fx.by_example.signals import Unroll
from mla_fx.by_example.vectors import ONCE, TOKEN, Batch, Span
from mla_fx.diagnosis.upstream import shape
from mla_fx.torch_internals import tracing

aten, prims = torch.ops.aten, torch.ops.prims


class Batcher:
    def __init__(self, rows: Rows) -> None:
        self.rows, self._body = rows, rows.body
        self._values: dict[tuple[Node, bool], Any] = {}
        rows.output = lambda name: self.value(self._body.outputs[name])

    def ragged_dim(self, node: Node) -> int | None:
        sizes = shape(node) if is_tensor(node) else []
        dims = [dim for dim, size in enumerate(sizes) if self.rows.numbers.is_data(size)]
        if len(dims) > 1 or (dims and not length_in(sizes[dims[0]]).is_Symbol):
            raise refusal(node)
        return dims[0] if dims else None

    def value(self, node: Node, of_keys: bool = False) -> Any:
        dim = self.ragged_dim(node)
        key = node, of_keys and dim is not None
        if key not in self._values:
            if dim is not None and not of_keys:
                self.rows.tokens(length_in(shape(node)[dim]))
            self._values[key] = self._evaluated(node, dim, key[1])
        return self._values[key]

    def _evaluated(self, node: Node, dim: int | None, of_keys: bool) -> Any:
        kind = operation(node)
        if node.op == "placeholder":
            return self._input(node, of_keys)
        if node.op == "get_attr":
            return Batch(getattr(self._body.module, str(node.target)), ONCE)
        if kind is operator.getitem:
            return self.value(node.all_input_nodes[0])[node.args[1]]
        if kind is torch.ops.mla_fx.attention:
            return ragged_call(self, node)
        if kind in (aten.index, aten._unsafe_index):
            return self._index(node, dim, of_keys)
        tensors = [source for source in node.all_input_nodes if is_tensor(source)]
        if dim is None and any(self.ragged_dim(source) is not None for source in tensors):
            raise refusal(node)
        given = {source: self._argument(node, source, of_keys) for source in node.all_input_nodes}
        batches = [value for value in given.values() if isinstance(value, Batch)]
        level = max((batch.level for batch in batches), default=ONCE)
        tracing.at_line(node.meta.get("stack_trace") or "")
        if dim is None and level == ONCE and not any(map(self.rows.is_data, node.all_input_nodes)):
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: data_of(given[n]))
            return _batched(node.target(*args, **kwargs), ONCE)  # type: ignore[operator]
        if kind is prims.iota and of_keys:
            return key_positions(self.rows, node, self._most_keys(shape(node)[0]))
        ragged = [source for source in tensors if given[source].span]
        is_from_keys = ragged or kind is aten.slice
        if of_keys and (not is_from_keys or any(given[source].level < level for source in ragged)):
            raise refusal(node)  # all keys would be copied for each request
        if kind in FILLS or kind is prims.iota:
            return generated(self.rows, node, dim)
        span = None if dim is None else self._span(node, dim, ragged, given, of_keys)
        if kind in (*RESHAPES, aten.expand):
            source = given[tensors[0]]
            return Batch(resized(self.rows, node, source, span, of_keys), source.level, span)
        return _batched(Call(self.rows, node, given, level, span, of_keys).result(), level, span)

    def _most_keys(self, count: sympy.Expr) -> Any:
        """As many as a request's own table covers, where it is read at `position // page`."""
        graph = self._body.module.graph
        for node in graph.find_nodes(op="call_function", target=aten.index.Tensor):
            table, indices = arguments(node).values()
            if count in shape(index := indices[-1]) and index not in self._body.inputs:
                before = [index, *reach([index], lambda n: n.all_input_nodes, is_pointwise)]
                divisors = (n.args[1] for n in before if operation(n) is aten.div)
                page = math.prod(n for n in divisors if type(n) is int)
                if (entries := self.value(table, of_keys=True)).level > ONCE:
                    return entries.data.shape[len(indices)] * page
        return None

    def _argument(self, user: Node, node: Node, of_keys: bool) -> Any:
        if is_tensor(node):
            return self.value(node, of_keys)
        if self.rows.is_data(node):
            return self.rows.number(as_expr(node)) if is_pointwise(user) else None
        return self.rows.size(as_expr(node))

    def _input(self, node: Node, of_keys: bool) -> Batch:
        rows, name = self.rows, self._body.inputs[node]
        if isinstance(name, Outer):
            return Batch(rows.execution.values[name.tensor], ONCE)
        if isinstance(name, Slot):
            whole = Batch(rows.execution.values[name.tensor], ONCE)
            part = self._picked(whole, name.dim, name.pick, of_keys)
            is_row = name.pick.length is None
            return (
                part._replace(data=part.data.squeeze(name.dim + bool(part.level)))
                if is_row
                else part
            )
        if isinstance(name, Pick):
            places = torch.arange(rows.size(name.size), device=value_of(node).device)
            return self._picked(Batch(places, ONCE), 0, name, of_keys)
        source = self.value(self._body.outputs[name])
        if source.span or of_keys != (name.step.target is steps.positions):
            raise refusal(node)
        if of_keys:
            return Batch(_true_first(source.data), source.level, Span(0, sympy.S.Zero))
        return Batch(rows.at(TOKEN, source), TOKEN, Span(name.step.args[1], sympy.S.Zero))

    def _picked(self, source: Batch, dim: int, pick: Pick, of_keys: bool) -> Batch:
        if (pick.length is not None and source.span) or (source.span and source.span.dim == dim):
            raise Unroll("data slices a tensor twice")
        if pick.length is not None and of_keys:
            return source._replace(span=Span(dim, pick.start))
        index = pick.start if pick.length is None else pick.start + self.rows.token
        data, level, _ = self.rows.take(source, dim, index)
        span = source.span if pick.length is None else Span(dim, sympy.S.Zero)
        return Batch(data.unsqueeze(dim + (level > ONCE)), level, span)

    def _index(self, node: Node, ragged: int | None, of_keys: bool) -> Batch:
        source, indices = arguments(node).values()
        dims = [dim for dim, index in enumerate(indices) if index is not None]
        if len(dims) != 1:
            raise refusal(node)
        rows, dim, table = self.rows, dims[0], indices[dims[0]]
        value, name = self.value(source, of_keys), self._body.inputs.get(table)
        if isinstance(name, Pick):
            return self._picked(value, dim, name, of_keys)
        places = self.value(table, of_keys)
        is_prefix = of_keys and value.span == Span(dim, sympy.S.Zero)
        if (value.span and not is_prefix) or value_of(table).dtype == torch.bool:
            raise refusal(node)
        level, size = max(value.level, places.level), value_of(source).shape[dim]
        if level == ONCE and not places.span:
            return Batch(aten.index(value.data, [None] * dim + [places.data]), ONCE)
        if places.level == ONCE and places.span:
            raise refusal(node)
        index, size = rows.at(level, places), as_expr(size)
        size = aligned(rows.per(level, size), index.ndim) if is_prefix else rows.size(size)
        if not (
            isinstance(name, Derived) and of_keys
        ):  # rows that do not get here may hold anything
            is_valid = (index >= -size) & (index < size)
            is_unused = self._is_unused(table, places, level) if of_keys else False
            rows.require(Batch((is_valid | is_unused).unsqueeze(-1).flatten(1).all(1), level))
            index = torch.where(is_valid, index, 0)
        if is_prefix:
            index = torch.where(index < 0, index + size, index)
        index = index.to(value.data.device)
        if value.level == ONCE:
            data = value.data.movedim(dim, 0)[index]
        else:
            own = rows.at(level, Batch(rows.arange(value.level), value.level))
            data = value.data.movedim(dim + 1, 1)[aligned(own, index.ndim), index]
        moved = range(1, index.ndim)
        span = places.span and places.span._replace(dim=ragged)
        return Batch(data.movedim([*moved], [n + dim for n in moved]), level, span)

    def _is_unused(self, node: Node, value: Batch, level: int) -> Tensor:
        assert value.span is not None
        rows, dim, data = self.rows, value.span.dim, value.data
        first, count = (rows.per(level, n)[:, None] for n in (value.span.start, shape(node)[dim]))
        place = torch.arange(data.shape[dim + 1], device=rows.device) - first
        sizes = [size if n in (0, dim + 1) else 1 for n, size in enumerate(data.shape)]
        return ((place < 0) | (place >= count)).view(-1, *sizes[1:]).to(data.device)

    def _span(self, node: Node, dim: int, ragged: list[Node], given: Any, of_keys: bool) -> Span:
        kind, sizes, found = operation(node), shape(node), set()
        for source in ragged:
            span, old = given[source].span, shape(source)
            ratio = sizes[dim] / old[span.dim]
            if kind in RESHAPES:
                outer = span.outer * math.prod(old[: span.dim]) / math.prod(sizes[:dim])
                span = Span(dim, span.start * ratio, outer)
                is_whole = span.start.is_integer and outer.is_Integer
                if not is_whole or not (sizes[dim] / length_in(sizes[dim]) / outer).is_Integer:
                    raise refusal(node)
            elif ratio != 1 and not (kind is aten.slice and of_keys):
                raise refusal(node)
            found.add(span._replace(dim=dim))
        if len(found) > 1 or (of_keys and any(span.outer != 1 for span in found)):
            raise refusal(node)
        return found.pop() if found else Span(dim, sympy.S.Zero)


def _batched(result: Any, level: int, span: Span | None = None) -> Any:
    if isinstance(result, Tensor):
        return Batch(result, level, span)
    return [Batch(part, level) for part in result]


def _true_first(mask: Tensor) -> Tensor:
    """Along the last dimension: the positions where the mask is true, and then zeros."""
    width = mask.shape[-1]
    targets = torch.where(mask, mask.cumsum(-1) - 1, width)
    places = torch.arange(width, device=mask.device).expand_as(targets)
    return targets.new_zeros(*mask.shape[:-1], width + 1).scatter(-1, targets, places)[..., :width]
