"""ATen's ops on values that have gained a first dimension. `vmap` would fix its size."""

from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node, map_arg

from mla_fx.algebra.facts import arguments, as_expr, is_tensor, operation, value_of
from mla_fx.algebra.terms import is_pointwise
from mla_fx.by_example.rows import Rows
from mla_fx.by_example.signals import Unroll
from mla_fx.by_example.vectors import ONCE, REQUEST, Batch, Span
from mla_fx.diagnosis.upstream import shape

aten, prims = torch.ops.aten, torch.ops.prims

FILLS = {aten.full: "fill_value", aten.scalar_tensor: "s", aten.empty: ""}
_COPIES = (
    *(aten.clone, aten.alias, aten.detach, aten.copy, aten._to_copy, aten.lift_fresh_copy),
    *(prims.convert_element_type, prims.device_put),
)
_REDUCTIONS: dict[Any, Any] = {
    **{aten.sum: torch.sum, aten.mean: torch.mean, aten.any: torch.any},
    **{aten.amax: torch.amax, aten.amin: torch.amin},
    **{aten.max.default: torch.amax, aten.min.default: torch.amin},
}
_ALONG_A_DIM = (
    *(aten.slice, aten.select, aten.slice_scatter, aten.select_scatter, aten.cat),
    *(aten.cumsum, aten.split_with_sizes, aten.split, aten.topk, aten.sort),
)


def refusal(node: Node) -> Unroll:
    name = getattr(operation(node), "__name__", "slice")
    error = Unroll(f"its `{name}` cannot be run for all iterations at once")
    error.stack = node.meta.get("stack_trace") or error.stack
    return error


def length_in(size: sympy.Expr) -> sympy.Expr:
    """The number of tokens or keys, of which a ragged size is a multiple."""
    return size.as_coeff_Mul()[1]


def data_of(value: Any) -> Any:
    return value.data if isinstance(value, Batch) else value


def aligned(data: Tensor, rank: int, dim: int = -1) -> Tensor:
    while data.ndim < rank:
        data = data.unsqueeze(dim)
    return data


def _sizes(rows: Rows, node: Node) -> list[Any]:
    """With one token."""
    return [rows.size(n / length_in(n) if rows.numbers.is_data(n) else n) for n in shape(node)]


def resized(rows: Rows, node: Node, source: Batch, span: Span | None, of_keys: bool) -> Tensor:
    data, sizes, lead = source.data, _sizes(rows, node), int(source.level > ONCE)
    if of_keys and span and source.span:
        before = _sizes(rows, node.all_input_nodes[0])[source.span.dim]
        sizes[span.dim] = data.shape[source.span.dim + lead] * sizes[span.dim] // before
    if operation(node) is aten.expand:
        return aligned(data, len(sizes) + lead, lead).expand([*data.shape[:lead], *sizes])
    return data.reshape([*data.shape[:lead], *sizes])


def generated(rows: Rows, node: Node, dim: int | None) -> Batch:
    """A fill or an `arange`, whose dimension `dim` runs over tokens."""
    like, given, sizes = value_of(node), arguments(node), _sizes(rows, node)
    span = None if dim is None else Span(dim, sympy.S.Zero)
    if operation(node) is prims.iota:
        step, token = as_expr(given["step"]), 0 if dim is None else rows.token * sizes[0]
        data, level, _ = rows.number(as_expr(given["start"]) + step * token)
        data = data[..., None] + rows.size(step) * torch.arange(sizes[0], device=rows.device)
    elif isinstance(fill := given.get(FILLS[operation(node)], 0), Node):
        data, level, _ = rows.number(as_expr(fill))
        data = aligned(data, data.ndim + len(sizes)).expand([*data.shape, *sizes])
    else:
        data, level = torch.full(sizes, fill, dtype=like.dtype, device=like.device), ONCE
    return Batch(data.to(like.device, like.dtype), level, span)


def key_positions(rows: Rows, node: Node, most: Any) -> Batch:
    """An `arange` over keys, of which no iteration may have more than `most`."""
    like, given = value_of(node), arguments(node)
    if most is None or (given["start"], given["step"]) != (0, 1):
        raise refusal(node)
    count = rows.number(shape(node)[0])
    rows.require(count._replace(data=count.data <= most))
    positions = Batch(torch.arange(most, dtype=like.dtype, device=like.device), ONCE)
    level = max(count.level, REQUEST)
    return Batch(rows.at(level, positions), level, Span(0, sympy.S.Zero))


class Call(NamedTuple):
    """Any other node, with the values of its inputs."""

    rows: Rows
    node: Node
    given: dict[Node, Any]
    level: int
    span: Span | None
    of_keys: bool

    def result(self) -> Any:
        node, kind = self.node, operation(self.node)
        if kind in _COPIES:
            return self._copy()
        if is_pointwise(node):
            args, kwargs = map_arg((node.args, node.kwargs), self._operand)
            return kind(*args, **kwargs).to(value_of(node).dtype)
        if kind is aten.permute:
            dims = [self._dim(dim) for dim in arguments(node)["dims"]]
            return self._whole(node.all_input_nodes[0]).permute(*range(self.level > ONCE), *dims)
        if kind in (aten.mm, aten.bmm, aten.addmm) and not node.kwargs:
            return self._product()
        if kind is torch.ops.mla_fx.linear:
            return self._linear()
        if reduce := _REDUCTIONS.get(kind) or _REDUCTIONS.get(node.target):
            return self._reduction(reduce)
        if kind in _ALONG_A_DIM:
            return self._along_a_dim()
        raise refusal(node)

    def _dim(self, dim: int) -> int:
        if not (rank := value_of(self.node.all_input_nodes[0]).ndim):
            raise refusal(self.node)
        return dim % rank + (self.level > ONCE)

    def _whole(self, source: Node) -> Any:
        value = self.given[source]
        return self.rows.at(self.level, value) if is_tensor(source) else value

    def _operand(self, source: Node) -> Any:
        """Ready to broadcast against the result."""
        value, like = self.given[source], value_of(self.node)
        if value is None:
            raise refusal(self.node)
        if not isinstance(value, Batch) or value.level == ONCE:
            return data_of(value)
        return aligned(self.rows.at(self.level, value).to(like.device), like.ndim + 1, 1)

    def _copy(self) -> Tensor:
        kind, like, first = operation(self.node), value_of(self.node), self.node.all_input_nodes[0]
        if kind is aten.copy:
            data = self._operand(arguments(self.node)["src"]).to(like.device, like.dtype)
            return data.expand_as(self._whole(first))
        data = self._whole(first).to(like.device, like.dtype)
        return data.clone() if kind is aten.clone and not self.of_keys else data

    def _product(self) -> Tensor:
        """A weight that the rows share is not repeated for each."""
        *addend, left, right = map(self._operand, self.node.args)  # type: ignore[arg-type]
        rank = value_of(self.node).ndim
        a, b = ("r" * (x.ndim - rank) + "h" * (rank - 2) for x in (left, right))
        product = torch.einsum(f"{a}mk,{b}kn->{max(a, b, key=len)}mn", left, right)
        return product + addend[0] if addend else product

    def _linear(self) -> Tensor:
        if any(self.given[source].level > ONCE for source in self.node.all_input_nodes[1:]):
            raise refusal(self.node)
        args, kwargs = map_arg((self.node.args, self.node.kwargs), lambda n: self.given[n].data)
        return torch.ops.mla_fx.linear(*args, **kwargs)

    def _reduction(self, reduce: Any) -> Tensor:
        named, source = arguments(self.node), self.node.all_input_nodes[0]
        data, dims, dtype = self._whole(source), named.get("dim"), value_of(self.node).dtype
        dims = [dims] if isinstance(dims, int) else dims or range(value_of(source).ndim or 1)
        data = data if reduce is torch.any else data.to(dtype)
        return reduce(data, [*map(self._dim, dims)], bool(named.get("keepdim"))).to(dtype)

    def _along_a_dim(self) -> Any:
        node, kind, named = self.node, operation(self.node), arguments(self.node)
        dim = self._dim(named["dim"])
        if self.span and kind is not aten.select and dim == self._dim(self.span.dim):
            part = named["src"] if kind is aten.slice_scatter else node.all_input_nodes[0]
            is_prefix = kind is aten.slice and not named["start"] and named["step"] == 1
            is_all = kind in (aten.slice, aten.slice_scatter) and shape(part) == shape(node)
            if is_all or (is_prefix and self.of_keys):
                return self._whole(part).to(value_of(node).dtype)
            raise refusal(node)
        if any(map(self.rows.is_data, node.all_input_nodes)):
            raise refusal(node)
        named = dict(map_arg(named, self._whole), dim=dim)  # type: ignore[call-overload]
        first = [named.pop(name) for name in list(named)[: len(node.args)]]
        return node.target(*first, **named)  # type: ignore[operator]
