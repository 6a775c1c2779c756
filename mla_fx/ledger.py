"""The record of every graph compiled in this process, and the warnings that follow from it."""

import logging
import re
import threading
import warnings
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import GraphModule

from mla_fx.errors import MlaFxWarning
from mla_fx.report import Miss, Report, source_line, with_fallbacks
from mla_fx.torch_internals import compilation

log = logging.getLogger("mla_fx")

_lock = threading.Lock()
_reports: dict[object, Report] = {}
_told: set[tuple[str, str]] = set()


def summary() -> Report:
    """The report of every graph compiled in this process, also of those from a disk cache."""
    total = Report()
    with _lock:
        for report in _reports.values():
            total.extend(report)
    return with_fallbacks(total)


def record(report: Report) -> None:
    """Enters the graph that is being compiled, and has a hit in the disk cache do the same."""
    _enter(report)
    has_sites = bool(report.rewrites or report.misses)
    compilation.store_in_the_cache_entry(_Note(report, _source_lines() if has_sites else []))


def _enter(report: Report) -> None:
    """The cache reads entries until one's guards hold, so a compilation's last report counts."""
    with _lock:
        _reports[compilation.scratch().setdefault("key", object())] = report
    log.info("%s", report)
    warn_of_misses(report)


def warn_of_misses(report: Report) -> None:
    for miss in report.misses:
        cause = miss.source, re.sub(r"\d+", "", miss.reason)  # whatever the sizes
        if miss.mendable and cause not in _told:
            warn(miss)
            _told.add(cause)


def warn(miss: Miss) -> None:
    """As a warning of the user's own line."""
    file, _, line = miss.source.rpartition(":")
    text = f"mla_fx left this {miss.kind} unfused: {miss.reason}"
    warnings.warn_explicit(text, MlaFxWarning, file, int(line))


@dataclass
class _Note:
    report: Report
    lines: list[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_from_the_cache, (self.report, self.lines)

    def __deepcopy__(self, memo: Any) -> "_Note":
        return self


def _read_from_the_cache(report: Report, lines: list[str]) -> _Note:
    """The cache ignores source lines, so an equal graph from other lines may have made it."""
    if compilation.dynamo_module() is not None:
        moved = dict(zip(lines, _source_lines() if lines else [], strict=False))

        def here(entries: list[Any]) -> list[Any]:
            return [replace(e, source=moved.get(e.source, e.source)) for e in entries]

        _enter(replace(report, rewrites=here(report.rewrites), misses=here(report.misses)))
    return _Note(report, lines)


def _source_lines() -> list[str]:
    root = compilation.dynamo_module()
    modules = [m for m in root.modules() if isinstance(m, GraphModule)] if root else []
    calls = (node for m in modules for node in m.graph.nodes if node.op.startswith("call"))
    return [source_line(node) for node in calls]
