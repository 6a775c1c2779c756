"""Rolls an unrolled loop over requests back into one attention.

Dynamo unrolls `for i in range(n)`. Where the iterations' matches differ only in indices that grow
evenly with i, they are one match with i as a further axis: of the batch, or,
where the iterations share their cache, of the heads or the tokens.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import sympy
from torch.fx import Node

from mla_fx.algebra.facts import Facts, reach
from mla_fx.algebra.integers import Integer
from mla_fx.algebra.reads import Axis, Read, Refusal, Space, affine, axes_of, extent_of, position_in
from mla_fx.algebra.terms import Position, axes_in, leaves, term_at
from mla_fx.patterns.attention.collection import Collection, find_collection
from mla_fx.patterns.attention.match import Attention, Corrections, match_attention
from mla_fx.patterns.attention.operands import Side
from mla_fx.patterns.attention.paging import Window, unsliced, window_of
from mla_fx.patterns.attention.sites import find_sites


@dataclass(frozen=True)
class Loop:
    merged: Attention
    request: Axis
    sites: tuple[Node, ...]
    iterations: tuple[Attention, ...]
    # For the output and then each log-sum-exp: what gathers the iterations' results, if anything.
    collections: tuple[Collection | None, ...]


class _Different(Exception):
    """Two iterations differ in more than the request."""


def match_site(facts: Facts, site: Node) -> Attention | Loop:
    first = match_attention(facts, site)
    space = Space(facts, prefix="loop")
    sites, iterations, template = [site], [first], None
    second, dependence = space.axis("request", 2), _Dependence(first)
    for sibling in _independent_repeats(facts, site):
        try:
            other = match_attention(facts, sibling)
            pair = _merged(space, first, other, len(sites), second)
        except (Refusal, _Different):
            break  # it gets its own turn, and its own report
        # Asked of the first pair, or each site of a loop that cannot merge would match all others.
        if template is None and not _is_emittable(
            facts, _with_queries(pair, [first, other], second), second
        ):
            break
        if pair != (template := template or pair) or not dependence.admits(other):
            break
        sites.append(sibling)
        iterations.append(other)
    if len(sites) == 1:
        return first
    request = space.axis("request", len(sites))
    merged = _with_queries(_merged(space, first, iterations[1], 1, request), iterations, request)
    outputs = zip(*(match.outputs for match in iterations), strict=True)
    windows = [_query_window(space, match) for match in iterations]
    collections = tuple(find_collection(facts, list(reads), windows) for reads in outputs)
    assumed: list[Any] = [*iterations, *filter(None, collections)]
    guards = tuple(dict.fromkeys(claim for part in assumed for claim in part.guards))
    merged = replace(merged, output=first.output, lse=first.lse, guards=guards)
    return Loop(merged, request, tuple(sites), tuple(iterations), collections)


def _next_repeats(facts: Facts) -> dict[Node, Node | None]:
    """For each site, the next one from the same call of the same line."""
    found: dict[Node, Node | None] = {}
    latest: dict[str | None, Node] = {}
    for site in reversed(find_sites(facts)):
        trace = site.meta.get("stack_trace")
        found[site], latest[trace] = latest.get(trace), site
    return found


def _independent_repeats(facts: Facts, site: Node) -> Iterator[Node]:
    """The repeats up to one that plainly needs an earlier one, as a model's next layer does."""
    downstream, node, repeat = {site}, site.next, site
    while (repeat := facts.remembered(_next_repeats)[repeat]) is not None:
        while node is not repeat:
            if not downstream.isdisjoint(node.all_input_nodes):
                downstream.add(node)
            node = node.next
        if not downstream.isdisjoint(repeat.all_input_nodes):
            return
        downstream.add(repeat)
        yield repeat


class _Dependence:
    """No query may need a result of the merged op: a log-sum-exp, or through an earlier merge."""

    def __init__(self, first: Attention) -> None:
        self._first = first
        self._queries = self._queries_of(first)
        self._results = [read.node for read in first.outputs]
        self._downstream: set[Node] = set()

    @staticmethod
    def _queries_of(match: Attention) -> set[Node]:
        return {side.query.data.node for side in match.operands.sides}

    def admits(self, other: Attention) -> bool:
        self._queries |= self._queries_of(other)
        self._results += [read.node for read in other.outputs]
        if self._queries == self._queries_of(self._first):
            return True  # the usual loop, over the rows of one tensor
        known = self._downstream

        def users(node: Node) -> list[Node]:
            return [user for user in node.users if user not in known]

        known.update(self._results, list(reach(self._results, users)))
        self._results = []
        return known.isdisjoint(self._queries)


def _query_window(space: Space, match: Attention) -> Window | None:
    found = window_of(space, match.operands.latent.query.data)
    return found[0] if found else None


def _comparable(space: Space, match: Attention) -> Attention:
    """The match without what must differ between iterations, and with its queries unsliced."""
    window, tokens = _query_window(space, match), match.tokens
    if window is not None:
        token = space.axis("token", window.size)
        if len(tokens) != 1 or not isinstance(token, Axis):
            raise _Different

    def side(old: Side | None) -> Side | None:
        if old is None or window is None:
            return old and replace(old, query=replace(old.query, data=old.query.data.dtype))  # type: ignore[arg-type]
        found = window_of(space, old.query.data)
        if found is None or found[0] != window or old.query.data.index[found[1]] != tokens[0]:
            raise _Different
        return replace(
            old, query=replace(old.query, data=unsliced(old.query.data, found[1], token))
        )

    def unnamed(cache: Any) -> Any:
        return replace(
            cache,
            nonzero=(),
            projection=cache.projection and replace(cache.projection, products=()),
        )

    def without_nodes(old: Side | None) -> Any:
        return old and replace(old, cache=unnamed(old.cache))

    operands = match.operands
    latent, rope = (without_nodes(side(s)) for s in (operands.latent, operands.rope))
    return replace(
        match,
        output=replace(match.output, node=None),  # type: ignore[arg-type]
        lse=tuple(replace(x, output=replace(x.output, node=None)) for x in match.lse),  # type: ignore[arg-type]
        operands=replace(operands, latent=latent, rope=rope, values=unnamed(operands.values)),
        token_window=window,
        guards=(),
    )


def _merged(
    space: Space, first: Attention, other: Attention, distance: int, request: Axis
) -> Attention:
    """The match that is `first` at request 0 and `other` at request `distance`."""

    def ragged(match: Attention) -> tuple[Axis, ...]:
        outputs = (axis for lse in match.lse for axis in lse.output.axes)
        axes = (*match.tokens, *match.key, *match.operands.values.key, *outputs)
        return tuple(a for a in axes if space.facts.is_data_dependent(a.extent))

    if len(ragged(first)) != len(ragged(other)):
        raise _Different
    # Each iteration has lengths of its own, and axes to go with them.
    renamed = dict(zip(ragged(other), ragged(first), strict=True))
    renamed |= {theirs.extent: ours.extent for theirs, ours in renamed.items()}

    def general(a: Any, b: Any) -> Any:
        if type(a) is type(b) and a == b:
            return a
        if isinstance(a, sympy.Expr) and isinstance(b, sympy.Expr):
            step = sympy.expand(b.xreplace(renamed) - a) / distance
            is_even = (
                step.is_integer and not axes_of(step) and not space.facts.is_data_dependent(step)
            )
            if not (is_even and space.facts.proves(step >= 0)):
                raise _Different
            return a + step * request
        if type(a) is not type(b):
            raise _Different
        if isinstance(a, tuple) and len(a) == len(b):
            items = [general(x, y) for x, y in zip(a, b, strict=True)]
            return a._make(items) if hasattr(a, "_make") else tuple(items)
        if dataclasses.is_dataclass(a) and not isinstance(a, type):
            names = [field.name for field in dataclasses.fields(a)]
            return type(a)(**{name: general(getattr(a, name), getattr(b, name)) for name in names})
        raise _Different

    return general(_comparable(space, first), _comparable(space, other))


def _with_queries(merged: Attention, iterations: list[Attention], request: Axis) -> Attention:
    """Puts back the queries that `_comparable` left out: as one read if they are, else stacked."""
    window, operands = merged.token_window, merged.operands
    sides: list[Any] = [*operands.sides, None]
    if window is not None:
        data, original = operands.latent.query.data, iterations[0].operands.latent.query.data
        tokens = tuple(axis for axis in data.axes if axis not in original.axes)
        return replace(merged, batch=(request, *merged.batch), tokens=tokens)
    for n, side in enumerate(operands.sides):
        reads = [match.operands.sides[n].query.data for match in iterations]
        steps = [b - a for a, b in zip(reads[0].index, reads[1].index, strict=False)]
        index = tuple(a + step * request for a, step in zip(reads[0].index, steps, strict=False))
        whole = Read(reads[0].node, index)
        is_even = all(step.is_number and step >= 0 for step in steps)
        if is_even and all(whole.at({request: i}) == read for i, read in enumerate(reads)):
            sides[n] = replace(side, query=replace(side.query, data=whole))
        else:
            sides[n] = replace(
                side, query=replace(side.query, data=reads[0], rest=tuple(reads[1:]), loop=request)
            )
    operands = replace(operands, latent=sides[0], rope=sides[1])
    merged = replace(merged, operands=operands)
    if any(request in cache.batch for cache in operands.caches):
        return replace(merged, batch=(request, *merged.batch))
    return _over_one_cache(merged, request)


def _over_one_cache(merged: Attention, loop: Axis) -> Attention:
    """The iterations are heads, unless the keys that a row sees depend on them."""
    mask, projections = merged.mask, [c.projection for c in merged.operands.caches if c.projection]
    bounds = [*mask.ends, *mask.starts, *filter(None, [mask.causal_length])]
    are_heads = not any(loop in bound.axes for bound in bounds)
    if are_heads and (not projections or any(loop in p.axes for p in projections)):
        return replace(merged, heads=(loop, *merged.heads))
    if (length := mask.causal_length) is not None:
        chunk, last = extent_of(merged.tokens), length.at({loop: loop.extent - 1})
        if length == last.plus(Integer(chunk * (loop + 1 - loop.extent))):
            mask = replace(mask, causal_length=last)
        else:
            end = length.plus(Integer(position_in(merged.tokens) + 1 - chunk))
            mask = replace(mask, causal_length=None, ends=(end,))
    return replace(merged, tokens=(loop, *merged.tokens), mask=mask)


def _is_emittable(facts: Facts, merged: Attention, request: Axis) -> bool:
    """Whether the op can express the merged match, with no number that only one iteration has."""
    mask, scales = merged.mask, merged.scales
    cuts = (axis for cut in merged.operands.values.lengths for axis in cut.axes)
    if request not in merged.batch and request in (*scales.latent.axes, *scales.rope.axes, *cuts):
        return False
    for cache in merged.operands.caches:
        if (request in cache.batch) != (request in merged.batch):
            return False
        if cache.paging and request in cache.data.axes:
            return False
        if cache.projection and request in cache.projection.axes and request not in merged.heads:
            return False
        if any(facts.is_data_dependent(axis.extent) for axis in cache.data.axes):
            return False
    bounds = [*mask.ends, *mask.starts, *merged.operands.values.lengths]
    if mask.causal_length not in (None, Integer(extent_of(merged.key))):
        bounds.append(mask.causal_length)  # type: ignore[arg-type]
    factors = (scales.scores, scales.latent_query, scales.rope_query, scales.output)
    terms = [*(bound.term for bound in bounds), *(factor.term for factor in factors)]
    for leaf in (leaf for term in terms for leaf in leaves(term)):
        if isinstance(leaf, Position) and facts.is_data_dependent(affine(leaf.value).offset):
            return False
    terms += filter(None, (mask.bias, mask.keep_scores, merged.corrections.sink))
    if any(facts.is_data_dependent(axis.extent) for axis in axes_in(*terms)):
        return False
    window = merged.token_window
    if window is None:
        return not facts.is_data_dependent(extent_of(merged.tokens))
    follows = term_at(window.start.term, {request: request + 1}) == window.stop.term
    by_request = any(request in factor.axes for factor in factors)
    plain = not (mask.bias or mask.starts) and merged.corrections == Corrections()
    both = mask.causal_length and merged.operands.values.lengths and len(bounds) > 1
    return follows and merged.batch == (request,) and plain and not (by_request or both)
