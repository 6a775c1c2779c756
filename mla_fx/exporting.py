"""The same rewrites for `torch.export`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from mla_fx import ledger, torch_internals
from mla_fx.algebra.facts import Facts, arguments, value_of
from mla_fx.algebra.reads import Space
from mla_fx.backend import require_a_rewrite
from mla_fx.graph_pass import regions, rewrite_graph
from mla_fx.options import split_options
from mla_fx.report import Report
from mla_fx.rewrites.builder import Builder

aten = torch.ops.aten

# Core ATen keeps these whole, and the patterns read them as Inductor spells them out.
_SPELLED_OUT = (
    aten._softmax,
    aten._log_softmax,
    aten.arange,
    aten._to_copy,
    aten.full_like,
    aten.clamp,
)
# Inductor's clamp is made of these, and core ATen would turn them back into it for ever.
_KEPT_WHOLE = (aten.clamp_min, aten.clamp_max)


def rewrite_exported(
    program: ExportedProgram, options: Mapping[str, Any] | None = None
) -> tuple[ExportedProgram, Report]:
    """A copy of the program with the fused ops in it, for inference, and the report."""
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"Pass the result of torch.export.export, not a {type(program).__name__}.")
    ours, others = split_options(options or {})
    if unknown := others.keys() - {"max_autotune"}:
        raise ValueError(f"Unknown options {sorted(unknown)}. Choices: mla_fx.* and max_autotune.")
    table = torch.export.default_decompositions()
    for op, decomposition in torch_internals.decompositions().items():
        if getattr(op, "overloadpacket", None) in _SPELLED_OUT:
            table[op] = decomposition
    for op in (getattr(packet, name) for packet in _KEPT_WHOLE for name in packet.overloads()):
        table.pop(op, None)
    with torch.no_grad():
        result = program.run_decompositions(table)
    module = result.graph_module
    report = Report(graphs=1)
    for graph in (*regions(module.graph), module.graph):
        _drop_type_checks(graph)
        report.extend(rewrite_graph(graph, ours, may_guard=False))
        _pad_empty_maxima(graph)
        graph.owning_module.recompile()  # type: ignore[union-attr]
    outputs = module.graph.output_node().args[0]
    for spec, output in zip(result.graph_signature.output_specs, outputs, strict=True):  # type: ignore[arg-type]
        if isinstance(output, Node):
            spec.arg = dataclasses.replace(spec.arg, name=output.name)
    _declare_new_sizes(result)
    result.validate()
    if ours.strict:
        require_a_rewrite(report)
    ledger.warn_of_misses(report)
    return result, report


def _pad_empty_maxima(graph: Graph) -> None:
    """A softmax over no keys is empty, but once it is spelled out, its maximum would raise."""
    facts = Facts(graph, may_guard=False)
    space, builder = Space(facts), Builder(facts)
    for maximum in graph.find_nodes(op="call_function", target=aten.amax.default):
        source, dims = arguments(maximum)["self"], arguments(maximum)["dim"]
        is_the_users = maximum.meta.get("original_aten") is aten.amax.default
        if is_the_users or not value_of(source).is_floating_point():
            continue
        sizes, padding = space.shape(source), [0] * 2 * value_of(source).ndim
        for dim in dims if sizes else ():
            padding[-1 - 2 * (dim % len(sizes))] = int(space.may_be_zero(sizes[dim]))
        if any(padding):
            builder.move_to(maximum)
            padded = builder.call(aten.constant_pad_nd.default, source, padding, -math.inf)
            maximum.update_arg(0, padded)


def _declare_new_sizes(program: ExportedProgram) -> None:
    """A merged loop reads its number of rows, and loading needs the range of every symbol."""
    for node in program.graph.nodes:
        if isinstance(size := node.meta.get("val"), torch.SymInt):
            for symbol in node.meta.get("unbacked_bindings") or ():
                program.range_constraints.setdefault(
                    symbol, size.node.shape_env.var_to_range[symbol]
                )


def _drop_type_checks(graph: Graph) -> None:
    """These only repeat the types that were traced, and would keep every intermediate alive."""
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        if check.all_input_nodes[0].op != "placeholder":
            graph.erase_node(check)
