"""A finished trace as two compiled graphs: its conditions, and its work."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_flatten, tree_unflatten

from mla_fx.algebra.facts import arguments, is_tensor, value_of
from mla_fx.by_example.example import Execution, all_of
from mla_fx.by_example.numbers import expr_of
from mla_fx.by_example.signals import Untraceable
from mla_fx.by_example.steps import storage
from mla_fx.by_example.trace import Trace
from mla_fx.report import Report
from mla_fx.torch_internals import tracing
from mla_fx.torch_internals.names import DisableTorchFunction, OpOverload

aten = torch.ops.aten

Compiler = Callable[[GraphModule], Callable[..., Any]]


class Program:
    def __init__(self, trace: Trace, for_work: Compiler, for_conditions: Compiler) -> None:
        recorder, inputs = trace.recorder, trace.example.inputs
        self.guards, self.places = trace.sandbox.guards, [entry.place for entry in inputs]
        self._mode = torch.inference_mode if trace.stand_ins.needs_inference_mode else torch.no_grad
        self.report = Report()
        for loop in trace.loops.rolled:
            self.report.extend(loop.report)
        self._written = [n for n, x in enumerate(inputs) if storage(x.fake) in recorder.written]
        leaves, self._structure = tree_flatten(trace.result)
        fakes = [entry.fake for entry in inputs]

        def run(*values: Tensor) -> list[Any]:
            execution, top = Execution(recorder, inputs, values), recorder.top
            for step in top.steps:
                execution.run(step)
            claims = *top.requirements, *recorder.numbers.assumed_by_torch(top)
            conditions = [*execution.conditions, *(execution.number(c).data for c in claims)]
            own = [expr_of(x) if isinstance(x, torch.SymInt) else x for x in leaves]
            return [all_of(conditions) if conditions else None, *execution.resolved(own)]

        module = tracing.trace(run, recorder.numbers.mode, fakes)
        outputs: Any = module.graph.output_node().args[0]
        holds, *results = outputs
        self._dynamic = [_dynamic_dims(fake) for fake in fakes]
        self._shapes = [
            [x.symbols.get(d, sympy.Integer(n)) for d, n in enumerate(x.real.shape)] for x in inputs
        ]
        self._claims = recorder.numbers.guards_on_sizes()
        self._fits = functools.lru_cache(maxsize=1024)(self._sizes_fit)
        self.has_conditions = holds is not None
        if self.has_conditions:
            self._check = _FirstWithMarks(for_conditions(_conditions(module, holds)), self._dynamic)
        given = {node: n for n, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._returned = {
            n: given[x] for n, x in enumerate(results) if isinstance(x, Node) and x in given
        }
        module.graph.output_node().args = (results,)
        module.graph.eliminate_dead_code()
        self._work = _FirstWithMarks(for_work(module), self._dynamic)

    def inputs(self, call: Any) -> list[Tensor] | None:
        """This call's tensors, if the trace holds for all of it but their values."""
        if (found := self.guards.values(call)) is None:
            return None
        tensors = [found[place] for place in self.places]
        if not self._fits(tuple([tensor.shape for tensor in tensors])):
            return None
        return None if self._written and shares_memory(tensors, self._written) else tensors

    def _sizes_fit(self, shapes: Sequence[torch.Size]) -> bool:
        pairs = [p for x in zip(self._shapes, shapes, strict=True) for p in zip(*x, strict=True)]
        values = {expr: sympy.Integer(size) for expr, size in pairs if expr.is_Symbol}
        # PyTorch traces as if a dynamic size were at least 2.
        sizes_fit = all(expr.xreplace(values) == size for expr, size in pairs)
        return (
            sizes_fit
            and all(n > 1 for n in values.values())
            and all(claim.xreplace(values) == sympy.true for claim in self._claims)
        )

    def holds(self, tensors: list[Tensor]) -> Tensor:
        """On the device. Nothing is written."""
        with self._mode():
            return self._check(tensors)[0]

    def run(self, tensors: list[Tensor]) -> Any:
        with self._mode():
            results = list(self._work(tensors))
        for result, given in self._returned.items():
            results[result] = tensors[given]
        return tree_unflatten(results, self._structure)


def shares_memory(tensors: list[Tensor], written: list[int]) -> bool:
    memories = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return any(memories[n] and memories.count(memories[n]) > 1 for n in written)


def _dynamic_dims(fake: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(fake.shape) if expr_of(size).free_symbols]


class _FirstWithMarks:
    """Tells Dynamo which sizes are dynamic, in the call that it compiles."""

    def __init__(self, compiled: Callable[..., Any], dims: list[list[int]]) -> None:
        self._compiled, self._dims = compiled, dims

    def __call__(self, tensors: list[Tensor]) -> Any:
        if self._dims:
            tensors = list(map(tracing.with_dynamic_sizes, tensors, self._dims))
        # The graph names its devices. Under a default one, Dynamo would lose its source lines.
        with DisableTorchFunction():
            results = self._compiled(*tensors)
        self._dims = []
        return results


def _conditions(module: GraphModule, holds: Node) -> GraphModule:
    """All that the conditions need. It writes to copies, and no index of it leaves its tensor."""
    needed, memories = {holds}, set()
    for node in reversed(module.graph.nodes):
        written = tracing.written_by(node.target, node.args, node.kwargs)
        if node in needed or any(storage(value_of(target)) in memories for target in written):
            needed |= {node, *node.all_input_nodes}
            memories |= {storage(value_of(x)) for x in node.all_input_nodes if is_tensor(x)}
    writes = (tracing.written_by(node.target, node.args, node.kwargs) for node in needed)
    changed = {storage(value_of(target)) for written in writes for target in written}
    graph, copies = torch.fx.Graph(), {}
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
    for node in module.graph.nodes:
        if node.op == "placeholder" and storage(value_of(node)) in changed:
            copies[node] = graph.call_function(aten.clone.default, (copies[node],))
        elif node in needed and node.op != "placeholder":
            copies[node] = own = graph.node_copy(node, copies.__getitem__)
            own.meta = copy.copy(node.meta)
            if node.target is aten._local_scalar_dense.default:
                raise Untraceable("a branch tests a part of a tensor that other data selects")
            _keep_in_range(node, own)
    graph.output([copies[holds]])
    return GraphModule(module, graph)


def _keep_in_range(node: Node, own: Node) -> None:
    """A branch may be what guards an index, and all conditions are computed whichever fails."""
    named = arguments(node) if isinstance(node.target, OpOverload) else {}
    if is_tensor(named.get("index")) or is_tensor(named.get("indices")):
        dims = {named.get("index") or named["indices"]: named.get("dim", 0)}
    else:
        dims = {index: dim for dim, index in enumerate(named.get("indices") or ()) if index}
    copies = dict(zip(node.all_input_nodes, own.all_input_nodes, strict=True))
    for index, dim in dims.items():
        if value_of(index).dtype != torch.bool:
            with own.graph.inserting_before(own):
                size = own.graph.call_function(aten.sym_size.int, (own.args[0], dim))
                wrapped = own.graph.call_function(aten.remainder, (copies[index], size))
            own.replace_input_with(copies[index], wrapped)
