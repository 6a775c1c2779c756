"""Reads keys or values as a linear map of a latent: products, scales, sums and biases.

The walk goes upstream one op at a time. The two terms of a sum are walked until they meet, and the
first tensor behind a product through which every way leads is the latent.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mla_fx.algebra.facts import is_tensor, operation
from mla_fx.algebra.movement import cast_source, follow, operand
from mla_fx.algebra.products import Factor, factor_of, scalings
from mla_fx.algebra.reads import Axis, Group, Read, Space, axes_of
from mla_fx.algebra.terms import Term, apply, axes_in, constant_of, float32, lift
from mla_fx.patterns.attention.linear_maps import (
    Bias,
    Chain,
    Layer,
    Projection,
    Scale,
    Sum,
    matrices_in,
)
from mla_fx.patterns.attention.weights import linear

aten = torch.ops.aten

_MOST_OPS = 96  # enough for a dozen adapters
_WIDEST_LATENT = 512  # a chain is not followed into a wider one, which the kernels would not take


class Projected(NamedTuple):
    """`factor * latent`, along `width`, and then the projection."""

    latent: Read
    width: Axis
    factor: Factor
    projection: Projection


@dataclass(frozen=True)
class _Way:
    """`chain(factor * source)`, where the source runs along `feature`."""

    source: Read
    feature: Group
    factor: Factor
    precision: torch.dtype  # the narrowest type after the source
    chain: Chain = ()
    dtypes: frozenset[torch.dtype] = frozenset()
    products: tuple[Node, ...] = ()


def projected(
    space: Space,
    read: Read,
    feature: Axis,
    key: Group,
    factor: Factor,
    precision: torch.dtype,
    later: Projection | None,
) -> Projected | None:
    """`factor * read` as one more layer, before those of the `later` projection."""
    # Unlike `feature`, this axis may be split, as by a scale for each block of rows.
    index = feature if later else space.axis("head feature", feature.extent)
    walk = _Walk(space, key, () if later else axes_of(index))
    start = walk.to(_Way(read, axes_of(index), factor, precision), read.at({feature: index}))
    way = first = walk.step(start)
    if first is None or (start.source.node is read.node and _only_scales_the_cache(start, first)):
        return None
    while way is not None and not way.products:
        way = walk.step(way)
    if way is None and later and _scales_columns(start, first):
        way = replace(first, products=(read.node,))
    if way is None:
        return None
    (width,) = way.feature
    if later and width.extent > max(feature.extent, _WIDEST_LATENT):
        return None
    later = later or Projection((), axes_of(index), frozenset(), ())
    projection = Projection(
        (Layer(way.chain, int(feature.extent)), *later.layers),
        later.feature,
        way.dtypes | later.dtypes,
        way.products + later.products,
    )
    return Projected(way.source, width, way.factor, projection)


def _only_scales_the_cache(start: _Way, first: _Way) -> bool:
    """The cache's own factor takes such a scale at no cost."""
    is_uniform = all(isinstance(step, Scale) and step.is_uniform for step in first.chain)
    return is_uniform and any(scalings(start.source))


def _scales_columns(start: _Way, first: _Way) -> bool:
    """As SmoothQuant does before its product. Absorbing that saves a copy of the cache."""
    is_scale = bool(first.chain) and all(isinstance(step, Scale) for step in first.chain)
    same_type = first.source.dtype == start.source.dtype == start.precision
    return is_scale and same_type and first.factor == start.factor


class _Walk:
    def __init__(self, space: Space, key: Group, divisible: Group) -> None:
        self.space, self.key, self._divisible = space, key, divisible
        self._ops_left = _MOST_OPS

    def to(self, way: _Way, source: Read) -> _Way:
        source = follow(self.space, source, () if way.feature == self._divisible else way.feature)
        is_narrower = 1 < source.dtype.itemsize < way.precision.itemsize
        return replace(way, source=source, precision=source.dtype if is_narrower else way.precision)

    def step(self, way: _Way) -> _Way | None:
        self._ops_left -= 1
        read = way.source
        if self._ops_left < 0 or not way.feature or not read.dtype.is_floating_point:
            return None
        if not set(way.feature) <= set(read.axes) or not self._by_key(read):
            return None
        if (source := cast_source(read)) is not None:
            return self.to(way, source)
        if operation(read.node) in (aten.add, aten.sub):
            return self._sum(way)
        for scaling in scalings(read):
            if set(way.feature) <= set(scaling.scaled.axes) and self._by_key(scaling.scaled):
                factor = factor_of(self.space, read, *scaling[1:], keep=way.feature)
                if (scaled := self._scaled(way, factor)) is not None:
                    return self.to(scaled, scaling.scaled)
        return self._product(way)

    def _by_key(self, term: Term) -> bool:
        return bool(set(axes_in(term)) & set(self.key))

    def _scaled(self, way: _Way, factor: Factor) -> _Way | None:
        """A scale for each key moves onto the latent."""
        by_key, rest = factor.partition(self.key)
        if set(by_key.axes) & set(way.feature):
            return None
        step = () if rest == Factor() else (Scale(rest.term, way.feature),)
        return replace(way, factor=way.factor * by_key, chain=(*step, *way.chain))

    def _product(self, way: _Way) -> _Way | None:
        found = linear(self.space, way.source, way.feature, self.key, way.precision)
        if found is None or (main := self._scaled(_branch(way), found.factor)) is None:
            return None
        # The graph rounds what a float32 weight yields, so the attention need not be wider.
        types = (matrix.weight.dtype for matrix in matrices_in((found.matrix,)))
        main = replace(
            main,
            feature=(found.width,),
            chain=(found.matrix, *main.chain),
            dtypes=frozenset(way.precision if t == torch.float32 else t for t in types),
            products=(way.source.node,),
        )
        main = self.to(main, found.source)
        if found.addend is None:
            return _joined(main, way)
        return self._added(way, main, self._term(way, found.addend, Factor(found.beta)))

    def _sum(self, way: _Way) -> _Way | None:
        read = way.source
        times = factor_of(self.space, read, read.node.kwargs.get("alpha", 1))
        times *= Factor(-1.0 if operation(read.node) is aten.sub else 1.0)

        def term(argument: Any, times: Factor) -> _Way | Term | None:
            if is_tensor(argument):
                return self._term(way, operand(read, argument), times)
            return (factor_of(self.space, read, argument) * times).term

        first, second = map(term, read.node.args, (Factor(), times))
        first, second = (first, second) if isinstance(first, _Way) else (second, first)
        return self._added(way, first, second) if isinstance(first, _Way) else None

    def _term(self, way: _Way, read: Read, times: Factor) -> _Way | Term | None:
        """A term of a sum: a way to walk, or a bias if it is the same for every key."""
        term = lift(self.space, read, keep=way.feature)
        if not self._by_key(term):
            return _times(float32(term), times)
        scaled = self._scaled(_branch(way), times)
        return scaled and self.to(scaled, read)

    def _added(self, way: _Way, first: _Way, second: _Way | Term | None) -> _Way | None:
        if second is None:
            return None
        if isinstance(second, _Way):
            met = self._met(first, second)
            return met and _joined(met, way)
        if constant_of(second) == 0:
            return _joined(first, way)
        if self._by_key(bias := _times(second, way.factor)):
            return None
        return _joined(replace(first, chain=(*first.chain, Bias(bias, way.feature))), way)

    def _met(self, a: _Way, b: _Way) -> _Way | None:
        while (a.source, a.feature) != (b.source, b.feature):
            a_is_later = b.source.node < a.source.node
            if (further := self.step(a if a_is_later else b)) is None:
                return None
            a, b = (further, b) if a_is_later else (a, further)
        if a.factor != b.factor:
            return None
        return replace(
            a,
            precision=max(a.precision, b.precision, key=lambda dtype: dtype.itemsize),
            chain=(Sum((a.chain, b.chain)),),
            dtypes=a.dtypes | b.dtypes,
            products=a.products + b.products,
        )


def _branch(way: _Way) -> _Way:
    return _Way(way.source, way.feature, way.factor, way.precision)


def _joined(branch: _Way, way: _Way) -> _Way:
    return replace(
        branch,
        chain=branch.chain + way.chain,
        dtypes=branch.dtypes | way.dtypes,
        products=branch.products + way.products,
    )


def _times(term: Term, factor: Factor) -> Term:
    return term if factor == Factor() else apply(aten.mul.Tensor, torch.float32, term, factor.term)
