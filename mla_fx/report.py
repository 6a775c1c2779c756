"""What was rewritten, and why the rest was not."""

import os
import re
import textwrap
from collections import Counter
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from mla_fx.kernels.common import trials

NOWHERE = "unknown:0"

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_PYTORCH, _OURS = (os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))


@dataclass(frozen=True)
class Rewrite:
    kind: str  # "mla_attention", "sparse_indexer", "top_k", "mxfp4_linear" or "expert_linear"
    executor: str  # "aiter", "triton" or "torch"
    source: str  # file:line
    details: str  # shapes, and what was fused
    notes: tuple[str, ...] = ()  # why not a faster executor, and what stayed outside the op


@dataclass(frozen=True)
class Miss:
    kind: str  # a rewrite's kind, "flex_attention", or "graph" where the whole graph is at fault
    reason: str  # the cause and the remedy
    source: str
    declined: bool = False  # left alone by choice, because it is faster so
    mendable: bool = False  # it is what we fuse, and a change to the code would let us
    break_advice: str = ""  # the end of `reason`, if that holds only where Dynamo broke the graph


@dataclass
class Report:
    rewrites: list[Rewrite] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    graphs: int = 0
    graph_breaks: list[str] = field(default_factory=list)

    def extend(self, other: "Report") -> None:
        self.rewrites += other.rewrites
        self.misses += other.misses
        self.graphs += other.graphs

    def __str__(self) -> str:
        totals = f"{len(self.rewrites)} rewritten, {len(self.misses)} left alone"
        lines = [f"mla_fx: {totals}, in {self.graphs} graph{'s' * (self.graphs != 1)}"]
        for rewrite, count in Counter(self.rewrites).items():
            heading = f"rewrote {rewrite.kind} -> {rewrite.executor}"
            lines += _entry(heading, count, rewrite.source, rewrite.details, *rewrite.notes)
        for miss, count in Counter(self.misses).items():
            lines += _entry(f"missed {miss.kind}", count, miss.source, miss.reason)
        for graph_break in self.graph_breaks:
            lines += _entry("graph break", 1, *graph_break.split(": ", 1))
        return "\n".join(lines)


def with_fallbacks(report: Report) -> Report:
    """Notes where a Gluon kernel is off. That shows only when a graph runs, after the pass."""

    def noted(rewrite: Rewrite) -> Rewrite:
        operation = "attention" if rewrite.kind == "mla_attention" else rewrite.kind.split("_")[-1]
        notes = trials.notes(operation) if rewrite.executor == "triton" else ()
        return replace(rewrite, notes=rewrite.notes + notes)

    return replace(report, rewrites=[*map(noted, report.rewrites)])


def _entry(heading: str, count: int, source: str, *paragraphs: str) -> list[str]:
    times = f" (x{count})" if count > 1 else ""
    wrapped = (textwrap.indent(textwrap.fill(text, 96), "    ") for text in paragraphs)
    return ["", f"{heading}{times}", f"    at {source}", *wrapped]


def is_foreign(file: str) -> bool:
    return not file.startswith((_PYTORCH, _OURS))


def source_line(node: Node) -> str:
    return line_in(node.meta.get("stack_trace") or "")


def line_in(stack: str) -> str:
    """The innermost `file:line` of a stack that is not ours, nor PyTorch's if possible."""
    frames = _FRAME.findall(stack)
    frames = [frame for frame in frames if not frame[0].startswith(_OURS)]
    outside = [frame for frame in frames if not frame[0].startswith(_PYTORCH)]
    return ":".join((outside or frames)[-1]) if frames else NOWHERE
