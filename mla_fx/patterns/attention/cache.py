"""Traces keys or values back to what is stored, one transformation at a time.

Each step yields a valid way to read the operand, so where the deepest one does not suit the
kernel, a shallower one does, at the price of a copy.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, is_tensor, operation, reach, value_of
from mla_fx.algebra.integers import Integer
from mla_fx.algebra.movement import RESHAPES, RULES, cast_source, follow
from mla_fx.algebra.products import Factor, Power, factor_of, scalings
from mla_fx.algebra.reads import Axis, Group, Read, Refusal, Space, Viewed, axes_of, position_in
from mla_fx.algebra.selections import zeroings
from mla_fx.algebra.terms import Term, axes_in, is_pointwise, lift, map_leaves
from mla_fx.formats import CODE_TYPES, FP8_TYPES, MXFP4, Format
from mla_fx.patterns.attention.blocks import scaled_blocks
from mla_fx.patterns.attention.conditions import Condition, conditions
from mla_fx.patterns.attention.linear_maps import Projection
from mla_fx.patterns.attention.paging import Paging, paged, unsliced, window_of
from mla_fx.patterns.attention.projection import projected
from mla_fx.patterns.mxfp4 import Dequantized, dequantization

aten = torch.ops.aten

_NEAREST_NODES = 400


@dataclass(frozen=True)
class Cache:
    """`factor * data`, zero outside `nonzero`, and then projected."""

    data: Read
    feature: Axis
    key: Group  # runs over the slots of a request, which may be more than the attention sees
    factor: Factor
    precision: torch.dtype  # the narrowest type on the way
    is_rescaled: bool = False  # a factor was applied before the cast to `precision`
    nonzero: tuple[Condition, ...] = ()
    paging: Paging | None = None
    lengths: tuple[Integer, ...] = ()  # slices that cut the slots down to the keys
    projection: Projection | None = None
    packed: Dequantized | None = None  # `data` then holds codes, which have scales for blocks
    format: Format | None = None  # of those
    unpacked_type: torch.dtype | None = None  # the narrowest that the graph gives their values

    @property
    def columns(self) -> Group:
        """The axes along one stored key."""
        return self.packed.code_axes if self.packed else (self.feature,)

    @property
    def slot(self) -> Group:
        """The key's axes that run within a page."""
        return tuple(axis for axis in self.key if axis in self.data.axes)

    @property
    def is_sliced(self) -> bool:
        """Whether data decides the number of keys, which may then be zero."""
        return bool(self.paging and self.paging.window) or any(cut.tensors for cut in self.lengths)

    @property
    def batch(self) -> Group:
        axes = self.paging.axes if self.paging else self.data.axes
        return tuple(axis for axis in axes if axis not in (*self.key, *self.columns))


def trace(space: Space, read: Read, feature: Axis, key: Group, factor: Factor) -> Iterator[Cache]:
    """Ever deeper ways to read an operand."""
    cache: Cache | None = Cache(read, feature, key, factor, read.dtype)
    while cache is not None:
        cache = replace(cache, data=follow(space, cache.data, cache.columns))
        if cache.packed:
            scales = follow(space, cache.packed.scales, cache.columns)
            cache = replace(cache, packed=cache.packed._replace(codes=cache.data, scales=scales))
        if (dtype := _exact_type(space, cache)).itemsize < cache.precision.itemsize:
            cache = replace(cache, precision=dtype, is_rescaled=False)
        if not set(cache.columns) <= set(cache.data.axes):
            return
        yield cache
        if isinstance(cache.data, Viewed):
            return
        steps = (_widening, _paging) if cache.packed else _STEPS
        cache = next(filter(None, (step(space, cache) for step in steps)), None)


def _cast(space: Space, cache: Cache) -> Cache | None:
    source = cast_source(cache.data)
    return replace(cache, data=source) if source else None


def _scale(space: Space, cache: Cache) -> Cache | None:
    for way in scalings(cache.data):
        factor = factor_of(space, cache.data, way.argument, way.exponent, [cache.feature])
        if cache.feature not in factor.axes:
            rescaled = cache.data.dtype != cache.precision
            return replace(
                cache, data=way.scaled, factor=cache.factor * factor, is_rescaled=rescaled
            )
    return None


def _zeroing(space: Space, cache: Cache) -> Cache | None:
    """`where(live, kv, 0)`, with which careful code keeps NaN in unused slots out."""
    if cache.paging or cache.lengths:
        return None
    for choice, wanted, kept in zeroings(space, cache.data, [cache.feature]):
        if kept.dtype == cache.data.dtype:
            term = lift(space, choice, keep=[cache.feature])
            found = conditions(space, position_in(cache.key), term, wanted)
            return replace(cache, data=kept, nonzero=cache.nonzero + found)
    return None


def _exact_type(space: Space, cache: Cache) -> torch.dtype:
    """Zeroing some elements of an upcast tensor adds no precision."""
    for _, _, kept in zeroings(space, cache.data, cache.columns):
        source = cast_source(follow(space, kept, cache.columns))
        if source is not None and source.dtype.itemsize == 2 < cache.data.dtype.itemsize:
            return source.dtype
    return cache.data.dtype


def _widened(space: Space, read: Read, key: Group) -> tuple[Read, Group, Integer] | None:
    """From `slots[:length]` to all of the slots, where the cut hides the pages or reads data."""
    if len(key) != 1 or key[0] not in read.index:
        return None
    dim = read.index.index(key[0])
    if (found := window_of(space, read)) is not None:
        window, cut = found
        if cut != dim or window.start != Integer():
            return None
        slots = space.axis("slots", window.size)
        return unsliced(read, dim, slots), axes_of(slots), window.stop
    size = space.shape(read.node)[dim]
    if operation(read.node) not in RESHAPES or size == key[0].extent:
        return None
    if space.facts.is_data_dependent(key[0].extent):
        return None
    slots = space.axis("slots", size)
    return read.at({key[0]: slots}), axes_of(slots), Integer(key[0].extent)


def _widening(space: Space, cache: Cache) -> Cache | None:
    if cache.paging or (found := _widened(space, cache.data, cache.key)) is None:
        return None
    data, key, length = found

    def widen(read: Read) -> Read | None:
        other = _widened(space, read, cache.key)
        return other[0] if other and other[1:] == (key, length) else None

    moved = _with_scales_moved(space, cache, widen)
    return moved and replace(moved, data=data, key=key, lengths=(*cache.lengths, length))


def _paging(space: Space, cache: Cache) -> Cache | None:
    if cache.paging or (found := paged(space, cache.data, cache.columns, cache.key)) is None:
        return None
    paging, pool = found.paging, found.pool
    slot = tuple(axis for axis in cache.key if axis in pool.axes)
    outer = cache.key[: len(cache.key) - len(slot)]
    fits = set(pool.axes) <= {*paging.page, *slot, *cache.columns} and (*outer, *slot) == cache.key
    if not fits or set(slot) & set(paging.axes) or (paging.window and found.windowed != outer):
        return None

    def into_pool(read: Read) -> Read | None:
        other = paged(space, read, (), cache.key)
        return other.pool if other and other.paging == paging else None

    moved = _with_scales_moved(space, cache, into_pool)
    return moved and replace(moved, data=pool, paging=paging)


def _with_scales_moved(
    space: Space, cache: Cache, move: Callable[[Read], Read | None]
) -> Cache | None:
    """The scales of each token must move as the data does; None if one cannot."""
    if cache.packed:
        if (scales := move(cache.packed.scales)) is None:
            return None
        cache = replace(cache, packed=cache.packed._replace(scales=scales))
    key = cache.key
    per_token, rest = cache.factor.partition(key)
    failed = False

    def change(leaf: Term) -> Term:
        nonlocal failed
        if not set(axes_in(leaf)) & set(key):
            return leaf
        moved = move(leaf) if isinstance(leaf, Read) else None
        failed |= moved is None
        return leaf if moved is None else lift(space, moved)

    powers = tuple(Power(map_leaves(p.base, change), p.exponent) for p in per_token.powers)  # type: ignore[arg-type]
    return None if failed else replace(cache, factor=rest * Factor(1.0, powers))


def _projection(space: Space, cache: Cache) -> Cache | None:
    if cache.paging or cache.lengths:
        return None
    so_far = cache.data, cache.feature, cache.key, cache.factor, cache.precision
    if (found := projected(space, *so_far, cache.projection)) is None:
        return None
    # The expansion is not rounded once it is absorbed, so the latent's own type counts.
    return replace(
        cache,
        data=found.latent,
        feature=found.width,
        factor=found.factor,
        precision=found.latent.dtype,
        is_rescaled=False,
        projection=found.projection,
    )


def _unpacked_from(node: Node) -> list[Node]:
    unpacks = is_pointwise(node) or operation(node) in (*RULES, aten.index, aten.embedding)
    return node.all_input_nodes if unpacks else []


def stored_types(node: Node) -> set[torch.dtype]:
    """The types of what a tensor is unpacked from by pointwise ops, movement and lookups."""
    sources = itertools.islice(reach([node], _unpacked_from), _NEAREST_NODES)
    return {value_of(source).dtype for source in sources if is_tensor(source)}


def _unpacked(types: tuple[torch.dtype, ...], facts: Facts) -> set[Node]:
    """The nodes that have one of these among their `stored_types`."""

    def users(node: Node) -> list[Node]:
        return [user for user in node.users if _unpacked_from(user)]

    codes = (n for n in facts.graph.nodes if is_tensor(n) and value_of(n).dtype in types)
    return set(reach(codes, users))


_from_codes, _from_fp8 = (functools.partial(_unpacked, types) for types in (CODE_TYPES, FP8_TYPES))


def _fp8_blocks(space: Space, cache: Cache) -> Cache | None:
    if cache.data.node not in space.facts.remembered(_from_fp8):
        return None
    column = space.axis("block column", cache.feature.extent)
    if (
        found := scaled_blocks(space, cache.data.at({cache.feature: column}), axes_of(column))
    ) is None:
        return None
    packed, format = found
    return replace(
        cache, data=packed.codes, packed=packed, format=format, unpacked_type=cache.precision
    )


def _mxfp4(space: Space, cache: Cache) -> Cache | None:
    if cache.data.node not in space.facts.remembered(_from_codes):
        return None
    column = space.axis("packed column", cache.feature.extent)  # the check splits it into blocks
    try:
        packed = dequantization(space, cache.data.at({cache.feature: column}), column)
    except Refusal:
        return None  # the graph's own dequantization then stays, and the report says so
    return replace(
        cache, data=packed.codes, packed=packed, format=MXFP4, unpacked_type=cache.precision
    )


_STEPS = (_cast, _zeroing, _widening, _paging, _projection, _fp8_blocks, _mxfp4, _scale)
