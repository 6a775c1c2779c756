"""Adds nodes to a graph, and turns reads and terms back into tensors.

The pass runs after Inductor's decompositions, so only ops that Inductor lowers may be emitted.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    compute_unbacked_bindings,
    constrain_range,
    statically_known_true,
    sym_eq,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from mla_fx import torch_internals
from mla_fx.algebra.facts import Facts, as_expr, frozen, value_of
from mla_fx.algebra.reads import (
    Axis,
    Group,
    Read,
    Refusal,
    Viewed,
    affine,
    axes_of,
    divide,
    extent_of,
    last_of,
    quotient,
)
from mla_fx.algebra.terms import Constant, Operand, Position, Term
from mla_fx.rewrites.numbers import ARITHMETIC, Holder, holders
from mla_fx.torch_internals.names import OpOverload, enable_python_dispatcher

aten, prims = torch.ops.aten, torch.ops.prims

Layout = Sequence[Group]  # a tensor with one dimension for each group of axes

_UNKNOWN_SIZE = (
    "the fused code would need to know a size that data decides; bound it with torch._check, or "
    "mask instead of slicing"
)


class Builder:
    """Equal calls share one node, so all layers share what they compute from one mask."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._made: dict[Hashable, Node] = {}
        self._added: list[Node] = []
        self._results: dict[StorageWeakRef, Node] = {}  # the memory that replaces the graph's own
        self._site: Node

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """If the body raises, the graph and the builder forget what it added."""
        count = len(self._added)
        try:
            yield
        except BaseException:
            while len(self._added) > count:
                if not (node := self._added.pop())._erased:
                    self.facts.graph.erase_node(node)
            raise

    @contextlib.contextmanager
    def watching(self) -> Iterator[set[Node]]:
        """Afterwards the set holds what the body added."""
        count, added = len(self._added), set[Node]()
        yield added
        added.update(self._added[count:])

    def move_to(self, site: Node) -> None:
        """New nodes go before `site`, on its device and with its source line."""
        self._site = site
        self._example = tree_leaves(value_of(site))[0]

    @property
    def device(self) -> torch.device:
        return self._example.device

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Add a call. Sympy expressions among the arguments become numbers or nodes."""
        args, kwargs = tree_map_only(sympy.Basic, self.number, (args, kwargs))
        args = torch.fx.map_arg(args, _as_the_graph_reads)
        key = target, frozen((args, kwargs))
        if key not in self._made or self._made[key]._erased:
            self._made[key] = self._add(target, *args, **kwargs)
        return self._made[key]

    def _add(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        value, bindings = self._trace(target, *torch.fx.map_arg((args, kwargs), value_of))
        with self.facts.graph.inserting_before(self._site):
            node = self.facts.graph.call_function(target, args, kwargs)
        self._added.append(node)
        node.meta["val"] = value
        if bindings:
            node.meta["unbacked_bindings"] = bindings
        if "stack_trace" in self._site.meta:
            node.meta["stack_trace"] = self._site.meta["stack_trace"]
        if isinstance(target, OpOverload):
            node.meta["original_aten"] = target
        return node

    def _trace(self, target: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """A call's fake value, and the symbol that it binds. Only `.item()` may make one."""
        env = self._example.fake_mode.shape_env
        pending = [] if env is None else env.pending_fresh_unbacked_symbols
        others = pending[:]
        pending.clear()
        try:
            # As in tracing: without the Python dispatcher, some ops fix a symbolic size.
            with self._example.fake_mode, enable_python_dispatcher():
                value = target(*args, **kwargs)
            if pending and target is not aten._local_scalar_dense.default:
                raise Refusal(_UNKNOWN_SIZE)
            return value, compute_unbacked_bindings(env, value) if pending else None
        except GuardOnDataDependentSymNode as error:
            raise Refusal(_UNKNOWN_SIZE) from error
        finally:
            pending[:] = others

    def number(self, expr: sympy.Expr) -> Node | int | float:
        if self.facts.shape_env is not None:
            expr = self.facts.shape_env.replace(expr)
        if expr.is_number:
            return float(expr) if expr.is_Float else int(expr)
        if expr in self._holders:
            holder, dim = self._holders[expr]
            return holder if dim is None else self.call(aten.sym_size.int, holder, dim)
        whole, denominator = expr.as_numer_denom()
        if denominator != 1:
            return self.call(operator.floordiv, whole, denominator)
        if (combine := ARITHMETIC.get(type(expr).__name__)) is None:
            raise Refusal(f"the fused code needs the size {expr}, which no node of the graph has")
        if len(expr.args) == 1:
            return self.call(combine, *expr.args)
        return functools.reduce(lambda a, b: self.call(combine, a, b), expr.args)

    @functools.cached_property
    def _holders(self) -> dict[sympy.Expr, Holder]:
        added = set(self._added)  # a failure may yet erase these
        return holders(node for node in self.facts.graph.nodes if node not in added)

    def inline(self, function: Callable[..., torch.Tensor], *args: Any) -> Node:
        """Add what a function of plain PyTorch computes."""
        nodes = [arg for arg in args if isinstance(arg, Node)]

        def of_tensors(*tensors: torch.Tensor) -> torch.Tensor:
            return function(*torch.fx.map_arg(args, lambda node: tensors[nodes.index(node)]))

        with self._example.fake_mode, enable_python_dispatcher():
            traced = make_fx(of_tensors, torch_internals.decompositions())(*map(value_of, nodes))
        copies = dict(zip(traced.graph.find_nodes(op="placeholder"), nodes, strict=True))
        for node in traced.graph.nodes:
            if node.op == "call_function":
                inputs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self.call(node.target, *inputs[0], **inputs[1])
        return copies[traced.graph.output_node().args[0]]  # type: ignore[index]

    def read_size(self, count: Node) -> Node:
        """`count.item()`, for a count that is not negative."""
        node = self.call(aten._local_scalar_dense.default, count)
        constrain_range(value_of(node), min=0)
        return node

    def shape(self, node: Node) -> list[sympy.Expr]:
        return [as_expr(size) for size in value_of(node).shape]

    def _has_shape(self, node: Node, sizes: Sequence[Any]) -> bool:
        env, wanted = self.facts.shape_env, [sympy.sympify(size) for size in sizes]
        return self.shape(node) == (wanted if env is None else [env.replace(n) for n in wanted])

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        same = value_of(node).dtype == dtype
        return node if same else self.call(prims.convert_element_type.default, node, dtype)

    def on_device(self, node: Node) -> Node:
        """PyTorch lets tables and offsets on the CPU index a tensor on a GPU; a kernel does not."""
        same = value_of(node).device == self.device
        return node if same else self.call(prims.device_put.default, node, self.device)

    def full(self, sizes: Sequence[Any], value: Any, dtype: torch.dtype) -> Node:
        return self.call(aten.full.default, list(sizes), value, dtype=dtype, device=self.device)

    def where(self, condition: Node, chosen: Node | float, other: Node | float) -> Node:
        dtype = value_of(chosen if isinstance(chosen, Node) else other).dtype  # type: ignore[arg-type]
        pair = (x if isinstance(x, Node) else self.full([], x, dtype) for x in (chosen, other))
        return self.call(aten.where.self, condition, *pair)

    def arange(self, count: Any, dtype: torch.dtype = torch.int64) -> Node:
        settings = {"dtype": dtype, "device": self.device, "requires_grad": False}
        return self.call(prims.iota.default, count, start=0, step=1, **settings)

    def permute(self, node: Node, dims: Sequence[int]) -> Node:
        unchanged = list(dims) == sorted(dims)
        return node if unchanged else self.call(aten.permute.default, node, list(dims))

    def expand(self, node: Node, sizes: Sequence[Any]) -> Node:
        if self._has_shape(node, sizes):
            return node
        return self.call(aten.expand.default, node, list(sizes))

    def contiguous(self, node: Node) -> Node:
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def reshape(self, node: Node, sizes: Sequence[Any]) -> Node:
        """A view where the strides allow one, else a copy."""
        if self._has_shape(node, sizes):
            return node
        if not can_view(value_of(node), [sympy.sympify(size) for size in sizes], self.facts):
            node = self.contiguous(node)
        return self.call(aten.view.default, node, list(sizes))

    def narrow(self, node: Node, dim: int, start: Any, count: Any, step: Any = 1) -> Node:
        if start == 0 and step == 1 and self._has_size(node, dim, count):
            return node
        stop = sympy.expand(sympy.sympify(start + (count - 1) * step + 1))
        return self.call(aten.slice.Tensor, node, dim, start, stop, step)

    def _has_size(self, node: Node, dim: int, size: Any) -> bool:
        sizes = self.shape(node)
        sizes[dim] = size
        return self._has_shape(node, sizes)

    def arrange(self, read: Read, layout: Layout, expand: bool = False) -> Node:
        """The elements of a read in a layout, by views where possible.

        A group that the read does not depend on gets size 1, or its extent with `expand`.
        """
        node = read.node
        if isinstance(read, Viewed):
            node = self.call(aten.view.dtype, node, read.dtype)
        present: list[Axis] = []
        for dim in reversed(range(len(read.index))):
            node = self._spread(node, dim, read.index[dim])
            present = [*axes_of(read.index[dim]), *present]
        order = [axis for group in layout for axis in group]
        node = self.permute(node, [present.index(axis) for axis in order if axis in present])
        if len(present) != value_of(node).ndim or not set(present) <= set(order):
            raise ValueError(f"{read} does not fit the layout {layout}")
        used = [group if expand or set(group) & set(present) else () for group in layout]
        axes = [axis for group in used for axis in group]
        if len(axes) != len(present):
            node = self.reshape(node, [axis.extent if axis in present else 1 for axis in axes])
            node = self.expand(node, [axis.extent for axis in axes])
        return self.reshape(node, [extent_of(group) for group in used])

    def _spread(self, node: Node, dim: int, index: sympy.Expr) -> Node:
        """Replace one dimension by a dimension for each axis of its index."""
        steps, offset = affine(index)
        if not steps:
            return self.call(aten.select.int, node, dim, offset)
        (axis, step), sizes = steps[0], self.shape(node)
        if len(steps) == 1:
            return self.narrow(node, dim, offset, axis.extent, step)
        inner = sympy.expand(index - step * axis - offset)
        rows, (row, column) = quotient(sizes[dim], step), divide(offset, step)
        if rows is None or not self.facts.proves(sympy.expand(step - column - last_of(inner)) >= 1):
            # The slab does not tile the dimension: cut it out first.
            rows, row, column = axis.extent, 0, 0
            all_read = sympy.expand(last_of(inner) + 1 - step) == 0
            spare = sympy.expand(sizes[dim] - offset - rows * step)
            overlaps = not self.facts.proves(sympy.expand(step - last_of(inner)) >= 1)
            if overlaps or not (all_read or self.facts.proves(spare >= 0)):
                return self._unfold(node, dim, axis, step, offset, inner)
            node = self.narrow(node, dim, offset, rows * step)
        node = self.reshape(node, [*sizes[:dim], rows, step, *sizes[dim + 1 :]])
        node = self.narrow(node, dim, row, axis.extent)
        return self._spread(node, dim + 1, inner + column)

    def _unfold(
        self, node: Node, dim: int, axis: Axis, step: sympy.Expr, offset: Any, inner: sympy.Expr
    ) -> Node:
        span, rank = last_of(inner) + 1, value_of(node).ndim
        node = self.narrow(node, dim, offset, (axis.extent - 1) * step + span)
        node = self.call(aten.unfold.default, node, dim, span, step)
        node = self.permute(node, [*range(dim + 1), rank, *range(dim + 1, rank)])
        return self._spread(node, dim + 1, inner)

    def evaluate(self, term: Term, layout: Layout, expand: bool = False) -> Node:
        """The values of a term in a layout, with sizes as in `arrange`."""

        @functools.cache
        def visit(term: Term, is_scalar: bool) -> Node:
            groups = () if is_scalar else layout
            if isinstance(term, Read):
                node = self.arrange(term, groups)
                return node if is_scalar else self.on_device(node)
            if isinstance(term, Constant):
                return self.full([1] * len(groups), term.value, term.dtype)
            if isinstance(term, Position):
                return self.cast(self.position(term.value, groups), term.dtype)
            args = (
                visit(arg.term, is_scalar or arg.is_scalar) if isinstance(arg, Operand) else arg
                for arg in term.args
            )
            node = self.cast(self.call(term.target, *args, **dict(term.kwargs)), term.dtype)
            if value_of(node).ndim == len(groups):
                return node
            # Computed from scalars alone, it would count as one in type promotion.
            return self.reshape(self.on_device(node), [1] * len(groups))

        node = self.on_device(visit(term, False))
        return self.expand(node, [extent_of(group) for group in layout]) if expand else node

    def position(self, value: sympy.Expr, layout: Layout) -> Node:
        """An affine expression of the axes, as an int64 tensor."""
        steps, offset = affine(value)
        node = self.call(aten.add.Tensor, self.full([1] * len(layout), 0, torch.int64), offset)
        for axis, step in steps:
            along = self.arrange(Read(self.arange(axis.extent), (axis,)), layout)
            node = self.call(aten.add.Tensor, node, self.call(aten.mul.Tensor, along, step))
        return node

    def like(self, node: Node, original: Node) -> Node:
        """`node` as a result in the place of `original`: later views rely on its strides."""
        want = value_of(original)
        return self.own(self._with_strides_of(self.cast(node, want.dtype), want))

    def own(self, node: Node) -> Node:
        """`node` at the start of memory that no other result shares, as a fresh tensor is."""
        other = self._results.get(storage_of(node))
        if as_expr(value_of(node).storage_offset()) != 0 or (other and not other._erased):
            # Inductor would remove a clone, or a product with 1.
            node = self._add(aten.neg.default, self._add(aten.neg.default, node))
        self._results[storage_of(node)] = node
        return node

    def _with_strides_of(self, node: Node, want: Any) -> Node:
        pairs = zip(want.shape, value_of(node).stride(), want.stride(), strict=True)
        if all(statically_known_true((n == 1) | sym_eq(a, b)) for n, a, b in pairs):
            return node
        strides = [self.facts.hint(as_expr(stride)) for stride in want.stride()]
        known = [n.xreplace(dict.fromkeys(n.free_symbols, 2)) for n in strides]
        order = sorted(range(want.ndim), key=lambda dim: -known[dim])
        node = self.contiguous(self.permute(node, order))
        return self.permute(node, [order.index(dim) for dim in range(want.ndim)])


def _as_the_graph_reads(node: Node) -> Node:
    """A literal through its copy, since Inductor cannot pass a bare constant to our ops."""
    users = node.users if node.op == "get_attr" else ()
    return next((user for user in users if user.target is aten.lift_fresh_copy.default), node)


def storage_of(node: Node) -> StorageWeakRef:
    return StorageWeakRef(value_of(node).untyped_storage())


def can_view(tensor: torch.Tensor, sizes: Sequence[sympy.Expr], facts: Facts) -> bool:
    """Whether a reshape provably needs no copy, decided without adding a guard."""
    blocks: list[tuple[sympy.Expr, sympy.Expr]] = []  # evenly spaced runs: count, inner stride
    for size, stride in zip(map(as_expr, tensor.shape), map(as_expr, tensor.stride()), strict=True):
        if size == 1:
            continue
        if blocks and facts.proves(sympy.Eq(sympy.expand(blocks[-1][1] - size * stride), 0)):
            size *= blocks.pop()[0]
        blocks.append((size, stride))
    env = facts.shape_env
    wanted = [size if env is None else env.replace(size) for size in sizes]
    edges = {sympy.expand(sympy.Mul(*wanted[:count])) for count in range(len(wanted) + 1)}
    counts = [count for count, _ in blocks]
    return all(sympy.expand(sympy.Mul(*counts[:n])) in edges for n in range(1, len(counts)))
