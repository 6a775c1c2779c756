"""Whatever goes wrong in our code, the user's program still compiles, as it was."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node, map_arg

from mla_fx import ledger
from mla_fx.errors import ExecutorError
from mla_fx.options import Options
from mla_fx.report import NOWHERE, Miss, Report

_Snapshot = list[tuple[Node, tuple[Any, ...], dict[str, Any]]]


def failure(error: Exception, options: Options, kind: str = "graph", source: str = NOWHERE) -> Miss:
    """Warns of a fault of ours, and returns its miss. Raises it where the user asked for that."""
    if options.strict or isinstance(error, ExecutorError):
        raise error
    heading = str(error).strip().partition("\n")[0]
    reason = (
        f"mla_fx failed here ({type(error).__name__}: {heading}), so the code runs unchanged; "
        "set mla_fx.strict for the traceback, and please report it"
    )
    ledger.warn(miss := Miss(kind, reason, source))
    return miss


@contextlib.contextmanager
def safety_net(graph: Graph, options: Options, report: Report) -> Iterator[None]:
    """If the body raises, the graph and the report are put back, and the report gains a miss."""
    snapshot: _Snapshot = [(node, node.args, node.kwargs) for node in graph.nodes]
    rewrites = report.rewrites[:]
    try:
        yield
    except Exception as error:
        report.misses.append(failure(error, options))
        report.rewrites = rewrites
        _restore(graph, snapshot)


def _restore(graph: Graph, snapshot: _Snapshot) -> None:
    """An erased node cannot return, so a copy takes its place and its name."""
    present, end = set(graph.nodes), snapshot[-1][0]
    for node in present:
        node.args, node.kwargs = (), {}
    for node in present.difference(node for node, _, _ in snapshot):
        graph.erase_node(node)
    restored: dict[Node, Node] = {}
    for old, args, kwargs in snapshot:
        node = old if old in present else graph.create_node(old.op, old.target, type_expr=old.type)
        node.name, node.meta = old.name, old.meta
        node.args, node.kwargs = map_arg((args, kwargs), restored.__getitem__)
        restored[old] = node
        if node is not end:
            end.prepend(node)
