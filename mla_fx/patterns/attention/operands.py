"""Asks the question that defines latent attention: are the values the keys' own latent?"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import sympy
import torch

from mla_fx.algebra.movement import cast_source, follow, pieces
from mla_fx.algebra.products import Factor, factor_of, scalings
from mla_fx.algebra.reads import Axis, Read, Refusal, Space, axes_of
from mla_fx.formats import FLOAT_TYPES, FP8_TYPES, MXFP4
from mla_fx.patterns.attention.cache import Cache, trace
from mla_fx.patterns.attention.outline import Outline
from mla_fx.patterns.attention.scores import Product
from mla_fx.patterns.attention.weights import feature_axis
from mla_fx.patterns.refusals import NoLatent

aten = torch.ops.aten


@dataclass(frozen=True)
class Query:
    data: Read
    feature: Axis
    factor: Factor
    rest: tuple[Read, ...] = ()  # in a merged loop: the later requests' queries, to be stacked
    loop: Axis | None = None  # and the axis along which they are


@dataclass(frozen=True)
class Side:
    """One dot product of the scores."""

    query: Query
    cache: Cache


@dataclass(frozen=True)
class Operands:
    latent: Side
    rope: Side | None
    values: Cache

    @property
    def sides(self) -> tuple[Side, ...]:
        return (self.latent, self.rope) if self.rope else (self.latent,)

    @property
    def caches(self) -> tuple[Cache, ...]:
        return (*(side.cache for side in self.sides), self.values)

    @property
    def dtype(self) -> torch.dtype:
        """The type to compute in: 16 bits unless an input really has more."""
        weights = [dtype for c in self.caches if c.projection for dtype in c.projection.dtypes]
        found = {*(s.query.data.dtype for s in self.sides), *(c.precision for c in self.caches)}
        wide = {dtype for dtype in (*found, *weights) if dtype.itemsize > 1} or {torch.bfloat16}
        if torch.float64 in wide:
            raise Refusal("the inputs are float64; the kernels take bf16, fp16 and float32")
        return wide.pop() if len(wide) == 1 else torch.float32


def candidates(space: Space, outline: Outline) -> Iterator[Operands]:
    """Every reading in which keys and values share a latent, the most fused first."""
    products = outline.scores.products
    if len(products) > 2:
        raise Refusal(
            f"the scores add {len(products)} dot products, and latent attention has at most two: "
            "the latent's and the rope part's"
        )
    if not all(isinstance(product.feature, Axis) for product in products):
        raise Refusal("a dot product of the scores has no single feature axis")
    key = axes_of(outline.key)
    feature = feature_axis(space, int(outline.feature.extent))
    per_token = outline.factor.partition(key)[0]
    read = outline.values.at({outline.feature: feature})
    values = list(trace(space, read, feature, key, per_token))
    # Absorbing is a last resort: a latent that is shared as it stands needs none.
    ordered = sorted(reversed(values), key=lambda cache: cache.projection is not None)
    splits = list(_latent_and_rope(space, outline, {int(c.feature.extent) for c in values}))
    for value in ordered:
        for latent, rope in splits:
            if not (latents := [side for side in latent if _same_latent(side.cache, value)]):
                continue
            ropes = [side for side in rope or () if _fits_beside(side.cache, value)]
            for pair in itertools.product(latents, [None] if rope is None else reversed(ropes)):
                yield Operands(*pair, value)


def _latent_and_rope(
    space: Space, outline: Outline, widths: set[int]
) -> Iterator[tuple[list[Side], list[Side] | None]]:
    """The ways to see the products as a latent part and a rope part, each traced."""
    first, *others = outline.scores.products

    def sides(product: Product, start: int = 0, stop: int | None = None) -> list[Side]:
        stop = space.width(product.feature.extent) if stop is None else stop
        feature = feature_axis(space, stop - start)
        if not isinstance(feature, Axis):
            return []
        cut = {product.feature: feature + start}
        query = _query(space, product.query.at(cut), feature)
        traced = trace(space, product.key.at(cut), feature, axes_of(outline.key), product.factor)
        return [Side(query, cache) for cache in traced]

    whole = sides(first)
    if others:
        second = sides(others[0])
        yield from ((whole, second), (second, whole))
        return
    yield whole, None
    total = space.width(first.feature.extent)
    seams = {seam for side in whole for seam in _seams(space, side.cache)}
    for cut in sorted(seams | widths | {total - width for width in widths}):
        if 0 < cut < total and (cut in seams or cut in widths):
            yield sides(first, 0, cut), sides(first, cut, total)
        if 0 < cut < total and (cut in seams or total - cut in widths):
            yield sides(first, cut, total), sides(first, 0, cut)


def _seams(space: Space, cache: Cache) -> Iterator[int]:
    """Where the keys were put together along their features."""
    for piece in pieces(space, cache.data.node) if not (cache.projection or cache.packed) else ():
        offset = cache.data.index[piece.dim] - cache.feature
        seam = sympy.sympify(piece.start - offset)
        if not axes_of(offset):
            yield space.width(seam)


def _query(space: Space, read: Read, feature: Axis) -> Query:
    """The deepest origin of the queries that has their narrowest type."""
    best = query = Query(follow(space, read, [feature]), feature, Factor())
    while (deeper := _query_step(space, query)) is not None:
        query = replace(deeper, data=follow(space, deeper.data, [feature]))
        dtype = query.data.dtype
        narrower = dtype.itemsize < best.data.dtype.itemsize and dtype in (*FLOAT_TYPES, *FP8_TYPES)
        if narrower or dtype == best.data.dtype:
            best = query
    return best


def _query_step(space: Space, query: Query) -> Query | None:
    if (source := cast_source(query.data)) is not None:
        return replace(query, data=source)
    for way in scalings(query.data):
        factor = factor_of(space, query.data, way.argument, way.exponent, [query.feature])
        if query.feature not in factor.axes:
            return Query(way.scaled, query.feature, query.factor * factor)
    return None


def _layout(cache: Cache) -> tuple[object, ...]:
    return cache.key, cache.paging, cache.lengths


def _same_latent(keys: Cache, values: Cache) -> bool:
    return (keys.data, keys.packed) == (values.data, values.packed) and _layout(keys) == _layout(
        values
    )


def _fits_beside(rope: Cache, latent: Cache) -> bool:
    """The kernel finds a key's two parts in the same slot."""
    same_slots = _layout(rope) == _layout(latent) and rope.slot == latent.slot
    tables = [c.packed.code_table if c.packed else None for c in (rope, latent)]
    if MXFP4 in (rope.format, latent.format) and (rope.format, tables[0]) != (
        latent.format,
        tables[1],
    ):
        return False
    if rope.packed and not latent.packed:
        return False
    return rope.projection is None and same_slots and set(rope.batch) == set(latent.batch)


def why_not_latent(space: Space, outline: Outline) -> Refusal:
    """The refusal where there is no candidate."""
    key = axes_of(outline.key)

    def traced(read: Read, feature: Axis) -> list[Cache]:
        return list(trace(space, read, feature, key, Factor()))

    values = traced(outline.values, outline.feature)
    keys = [cache for p in outline.scores.products for cache in traced(p.key, p.feature)]
    is_one_tensor = bool({c.data.node for c in keys} & {c.data.node for c in values})
    reason = (
        "keys and values come from one tensor, but the values are not the keys' latent: they "
        "must be the first or the last columns of the same keys, with the rope part beside "
        "them shared by all heads"
        if is_one_tensor
        else "keys and values are different tensors"
    )
    is_projected = all(any(cache.projection for cache in side) for side in (keys, values))
    return NoLatent(reason, is_one_tensor, is_projected)
