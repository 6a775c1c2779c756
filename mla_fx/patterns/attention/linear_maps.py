"""An up-projection as a chain of steps, which run from the latent to the keys or the values."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from mla_fx.algebra.reads import Group
from mla_fx.algebra.terms import Term, axes_in


@dataclass(frozen=True)
class Matrix:
    """`sum(weight * x over before)`, along `after`."""

    weight: Term
    before: Group
    after: Group
    is_packed: bool = False  # `weight` then indexes the [N, K] weight of our own MXFP4 linear
    factors: "Chain" = ()  # the same map, where the graph forms the weight from cheaper ones

    @property
    def heads(self) -> Group:
        return tuple(a for a in axes_in(self.weight) if a not in (*self.before, *self.after))


@dataclass(frozen=True)
class Scale:
    term: Term  # float32
    feature: Group

    @property
    def is_uniform(self) -> bool:
        """Whether all features have the same, so that it commutes with a matrix."""
        return not set(self.feature) & set(axes_in(self.term))


@dataclass(frozen=True)
class Bias:
    term: Term  # float32; what the cache's factor does to it is already in it
    feature: Group


@dataclass(frozen=True)
class Sum:
    branches: tuple["Chain", ...]


Step = Matrix | Scale | Bias | Sum
Chain = tuple[Step, ...]


def steps_in(chain: Chain, factored: bool = True) -> Iterator[Matrix | Scale | Bias]:
    """The steps at any depth: as we run them, or without `factored` as the graph does."""
    for step in chain:
        if isinstance(step, Sum):
            for branch in step.branches:
                yield from steps_in(branch, factored)
        elif isinstance(step, Matrix) and step.factors and factored:
            yield from steps_in(step.factors)
        else:
            yield step


def matrices_in(chain: Chain, factored: bool = True) -> list[Matrix]:
    return [step for step in steps_in(chain, factored) if isinstance(step, Matrix)]


@dataclass(frozen=True)
class Layer:
    """A chain whose result, of `width` features, is all that the later layers read."""

    chain: Chain
    width: int


@dataclass(frozen=True)
class Projection:
    layers: tuple[Layer, ...]
    feature: Group  # of the keys or the values
    dtypes: frozenset[torch.dtype]  # the precision that the weights bring to the attention
    products: tuple[Node, ...]  # what the graph computes for every key, and absorbing saves

    @property
    def chain(self) -> Chain:
        return tuple(step for layer in self.layers for step in layer.chain)

    @property
    def has_bias(self) -> bool:
        return any(isinstance(step, Bias) for step in steps_in(self.chain))

    @property
    def weight_axes(self) -> Group:
        return tuple(dict.fromkeys(a for matrix in matrices_in(self.chain) for a in matrix.heads))

    @property
    def axes(self) -> Group:
        steps = steps_in(self.chain)
        return axes_in(*(s.weight if isinstance(s, Matrix) else s.term for s in steps))
