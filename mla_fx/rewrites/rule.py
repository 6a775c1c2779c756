"""What the pass needs to know about one kind of rewrite."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from mla_fx.algebra.facts import SYMBOLIC, Facts, as_expr, value_of
from mla_fx.algebra.reads import Refusal
from mla_fx.lowering.registry import Choice, choose
from mla_fx.ops.policy import Policy
from mla_fx.patterns.refusals import Declined
from mla_fx.rewrites.builder import Builder
from mla_fx.torch_internals.names import FakeTensorMode, unset_fake_temporarily

SizeChanges = dict[sympy.Symbol, sympy.Expr]

_GUESSED_SIZE = 2  # for a size that data decides
_ANY_OFFSET = 1 << 48


class Outcome(NamedTuple):
    """Nodes are only added until the pass applies an outcome, so a failure changes nothing."""

    replacements: dict[Node, Node]  # old -> new
    choice: Choice
    details: str
    notes: tuple[str, ...] = ()
    sites: tuple[Node, ...] = ()  # later sites that this rewrite covers too


class Rule(NamedTuple):
    kind: str
    # The nodes worth a closer look, in graph order. This runs on every graph: keep it cheap.
    sites: Callable[[Facts], Iterable[Node]]
    # A frozen match, None where there is nothing to report, or `Refusal` for a miss.
    match: Callable[[Facts, Node], Any]
    rewrite: Callable[[Builder, Any, Policy], Outcome | None]  # None: nothing to do or report
    # What to report of a failed match, or None where the site is something else altogether.
    diagnose: Callable[[Facts, Node, Refusal], Refusal | None] = lambda facts, site, refusal: (
        refusal
    )


def choose_for_a_graph(operation: str, problem: Any, policy: Policy) -> Choice:
    """Declines what only the torch executor could run on a GPU, unless the user forces it."""
    choice = choose(operation, problem, policy)
    if choice.name == "torch" and policy.executor == "auto" and problem.device.type == "cuda":
        raise Declined(
            f"{choice.passed_over['triton']}. Inductor is faster than our torch executor"
        )
    return choice


def size_at_this_call(facts: Facts, number: Any, changes: SizeChanges | None = None) -> int:
    hinted = facts.hint(as_expr(number).xreplace(changes or {}))
    return int(hinted.xreplace(dict.fromkeys(hinted.free_symbols, sympy.Integer(_GUESSED_SIZE))))


def at_this_call(facts: Facts, arguments: Any, changes: SizeChanges | None = None) -> Any:
    """An op's arguments with concrete sizes, from which the report learns the executor."""
    mode = FakeTensorMode()
    buffers: dict[Any, torch.Tensor] = {}  # views of one buffer stay so
    size = functools.partial(size_at_this_call, facts, changes=changes)

    @functools.cache
    def tensor(node: Node) -> torch.Tensor:
        like = value_of(node)
        key = StorageWeakRef(like.untyped_storage()), like.dtype
        with unset_fake_temporarily(), mode:
            if key not in buffers:
                buffers[key] = torch.empty(_ANY_OFFSET, dtype=like.dtype, device=like.device)
            sizes, strides = [*map(size, like.shape)], [*map(size, like.stride())]
            return buffers[key].as_strided(sizes, strides, size(like.storage_offset()))

    def concrete(node: Node) -> Any:
        return size(node) if isinstance(value_of(node), SYMBOLIC) else tensor(node)

    return tree_map_only(Node, concrete, arguments)
