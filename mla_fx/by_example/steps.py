"""A trace: the code's tensor calls in order, with fake tensors in the place of variables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from mla_fx.by_example.numbers import Assumptions
from mla_fx.torch_internals import tracing

CASTS = {"to", "float", "half", "bfloat16", "long", "int", "cpu", "contiguous"}  # targets, by name


@dataclass(eq=False)
class Step:
    """`result = target(*args, **kwargs)`. Symbolic numbers are sympy's."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    stack: str
    writes: frozenset[StorageWeakRef] = frozenset()

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))


class TokenLoop(NamedTuple):
    index: sympy.Symbol
    length: sympy.Expr
    steps: range  # those of its scope that lie within it


@dataclass(eq=False)
class Scope(Assumptions):
    """The function outside its rolled loops, or one path through the body of such a loop."""

    steps: list[Step] = field(default_factory=list)
    decisions: list[sympy.Basic] = field(default_factory=list)  # the branches that lead this way
    questions: int = 0  # how often it has branched, also where the answer was known
    token_loop: TokenLoop | None = None
    known: dict[Any, Any] = field(default_factory=dict)  # reads that need not be made again
    # What it appends to each list, and whether it does so for each token.
    parts: dict[int, tuple[Tensor, bool]] = field(default_factory=dict)
    carried: dict[sympy.Symbol, sympy.Expr] = field(default_factory=dict)  # to the next iteration


def storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Through tuples, lists, dicts and slices."""
    if type(value) in (tuple, list):  # FX would return lists that cannot change
        return type(value)(mapped(item, change) for item in value)
    if type(value) is dict:
        return {key: mapped(item, change) for key, item in value.items()}
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return mapped(tuple(value), change)
    return map_aggregate(value, change)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


# The steps that depend on data. A loop's body gives them a meaning of its own.


def item(tensor: Tensor) -> Tensor:
    """Its step's result is the symbol for the tensor's value at this time."""
    return tensor.reshape(()).clone()


def row(tensor: Tensor, dim: int, index: Any) -> Tensor:
    return tensor.select(dim, index)


def window(tensor: Tensor, dim: int, start: Any, stop: Any) -> Tensor:
    return torch.ops.aten.slice(tensor, dim, start, stop)


def positions(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def expand_over_tokens(part: Tensor, dim: int, count: Any) -> Tensor:
    """The shape of the tokens' joined results. `part` is one token's, and stands for each."""
    return part.expand([count if d == dim else -1 for d in range(part.ndim)]).contiguous()


class Replay:
    """Runs steps again, on real tensors or under a tracer."""

    def __init__(self, symbols: dict[sympy.Symbol, Any]) -> None:
        self.symbols = symbols
        self.values: dict[int, Tensor] = {}  # by the identity of the fake tensor
        self.items: dict[sympy.Symbol, Tensor] = {}

    def scalar(self, expr: sympy.Basic) -> Any:
        return tracing.compute(expr, self.symbols)

    def resolved(self, value: Any) -> Any:
        def resolve(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return self.values[id(leaf)]
            return self.scalar(leaf) if isinstance(leaf, sympy.Basic) else leaf

        return mapped(value, resolve)

    def run(self, step: Step) -> None:
        tracing.at_line(step.stack)
        # A gather may stand for a slice here, with other strides.
        is_view = step.target is Tensor.view and not isinstance(step.args[-1], torch.dtype)
        target = _view_if_possible if is_view else step.target
        self.bind(step, target(*self.resolved(step.args), **self.resolved(step.kwargs)))

    def bind(self, step: Step, result: Any) -> None:
        if step.target is item:
            self.items[step.result] = result
        else:
            pairs = zip(tensors_in(step.result), tensors_in(result), strict=True)
            self.values |= {id(fake): value for fake, value in pairs}


def _view_if_possible(tensor: Tensor, *sizes: Any, **named: Any) -> Tensor:
    if "dtype" in named:
        return tensor.view(**named)
    return tensor.reshape(*sizes, *named.values())


def writes_of(steps: list[Step]) -> Iterator[StorageWeakRef]:
    return (memory for step in steps for memory in step.writes)
