"""The compilation that the pass is a part of, by whichever way it was started."""

from typing import Any

import sympy
import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv, StrictMinMaxConstraint


def _traced() -> Any:
    """What Dynamo has made of the frame that this thread is compiling, if it is compiling one."""
    try:
        return InstructionTranslator.current_tx().output
    except AttributeError:  # torch has no other way to ask
        return None


def dynamo_module() -> GraphModule | None:
    traced = _traced()
    return traced and traced.graph.owning_module


def ends_in_graph_break() -> bool:
    reason = getattr(_traced(), "compile_subgraph_reason", None)
    return reason is not None and reason.graph_break


def is_region(graph: Graph) -> bool:
    """A nested compile region, or a branch of `cond`. Inductor passes these before their graph."""
    nodes = (*graph.find_nodes(op="placeholder"), graph.output_node())
    return _traced() is not None and not all("desc" in node.meta for node in nodes)


def declared_sizes(shape_env: ShapeEnv | None) -> dict[sympy.Symbol, bool]:
    """The sizes that the user marked dynamic, and whether with a range."""
    found: dict[sympy.Symbol, bool] = {}
    for tracked in getattr(shape_env, "tracked_fakes", None) or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for dim, constraint in enumerate(constraints):
            size = tracked.fake.shape[dim]
            if constraint and not constraint.warn_only and isinstance(size, torch.SymInt):
                has_range = isinstance(constraint, StrictMinMaxConstraint)
                for symbol in size.node.expr.free_symbols:
                    found[symbol] = found.get(symbol, False) or has_range
    return found


def scratch() -> dict[str, Any]:
    """A dictionary that lasts as long as this compilation."""
    context = TracingContext.try_get()
    return {} if context is None else vars(context).setdefault("mla_fx", {})


def store_in_the_cache_entry(note: object) -> None:
    """Has `note` pickled into this graph's entry in the AOTAutograd cache.

    A hit there skips the pass, and unpickling the note is all that we see of it.
    """
    scratch()["note"] = note
    attach_the_note()


def attach_the_note() -> None:
    """A training graph's entry is begun only after the pass, so this is called again then."""
    entry = getattr(TracingContext.try_get(), "fw_metadata", None)
    if entry is not None and "note" in scratch():
        entry.mla_fx = scratch()["note"]
