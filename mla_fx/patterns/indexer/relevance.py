"""Reads `sum over heads of weight * relu(probe . key)`, with its scales, its bias and its mask."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, arguments, data_users, is_tensor, operation, value_of
from mla_fx.algebra.movement import cast_source, follow, follow_casts, operand, source_of
from mla_fx.algebra.products import (
    Factor,
    Power,
    before_reduction,
    contraction,
    factor_of,
    reduced_dim,
    scalings,
)
from mla_fx.algebra.reads import Group, Read, Refusal, Space, axes_of, position_in
from mla_fx.algebra.selections import selection
from mla_fx.algebra.terms import Apply, Term, constant_of, lift
from mla_fx.ops.indexer import OPERAND_TYPES, SWAMPING
from mla_fx.patterns.attention.conditions import Condition, conditions
from mla_fx.patterns.indexer import sites
from mla_fx.patterns.refusals import Declined, Training, Unrelated

aten = torch.ops.aten

_ENDINGS = (aten.where, aten.index_put, aten.add, aten.mul, aten.div)


@dataclass(frozen=True)
class Indexer:
    """The fields are those of `IndexerCall`."""

    result: Read
    batch: Group
    tokens: Group
    heads: Group
    width: Group
    length: Group
    probes: Read
    keys: Read
    weights: Factor
    probe_scales: Factor
    key_scales: Factor
    key_weights: Factor
    shown: tuple[Condition, ...]
    bias: Term | None
    fill: float | None
    guards: tuple[sympy.Basic, ...]


class _Ending(NamedTuple):
    """`total * factor + bias` where each choice is as wanted, and elsewhere `fill`."""

    total: Read
    factor: Factor
    bias: Term | None
    choices: list[tuple[Term, bool]]
    fill: float | None


def match(facts: Facts, site: Node) -> Indexer:
    """Takes in as much of what follows the sum as the op can do."""
    after = sites.sole_users(site)
    for result in reversed([node for node in after if operation(node) in _ENDINGS]):
        try:
            return _Reader(facts, site, after).solve(result)
        except Refusal:
            continue  # the sum itself is tried last, and gives the reason
    return _Reader(facts, site, after).solve(site)


def diagnose(facts: Facts, site: Node, refusal: Refusal) -> Refusal | None:
    """Every MLP with a relu is a site, so only one whose result is ranked is worth a word."""
    if isinstance(refusal, Unrelated) or not sites.is_ranked(site):
        return None
    if isinstance(refusal, Training):  # no match was tried
        try:
            match(facts, site)
        except Refusal as found:  # the backward reads the scores, for which it is declined
            return refusal if isinstance(found, Declined) else None
    return refusal if type(refusal) is not Refusal else Unrelated(str(refusal))


class _Reader:
    def __init__(self, facts: Facts, site: Node, after: list[Node]) -> None:
        self.space, self.site = Space(facts), site
        self.path = sites.find_sites(facts)[site]
        self.scores = set(map(facts.first_equal, self.path.nodes))
        self.totals = set(map(facts.first_equal, (site, *after)))

    def solve(self, result: Node) -> Indexer:
        return self.space.solve(functools.partial(self._read, result))

    def _read(self, node: Node) -> Indexer:
        space, result = self.space, self.space.whole(node)
        ending = self._ending(result)
        terms, heads, outer = self._sum_over_heads(ending.total)
        rectified, weights = self._unscaled(terms, self.scores)
        scores, inner = self._unscaled(self._before_relu(rectified), self.scores)
        product = contraction(space, scores, "width")
        if product is None or product.addend is not None or not heads:
            raise Unrelated("the relu is not of a plain product")
        left, right = (self._stored(side, product.index) for side in product[:2])
        if {*heads} & {*right[0].axes}:
            left, right = right, left
        (probes, probe_scales), (keys, key_scales) = left, right
        inner *= product.factor * probe_scales * key_scales
        outer *= weights * ending.factor

        in_probes, in_keys = {*probes.axes}, {*keys.axes}
        batch = tuple(axis for axis in result.axes if axis in in_probes & in_keys)
        tokens = tuple(axis for axis in result.axes if axis in in_probes - in_keys)
        length = tuple(axis for axis in result.axes if axis in in_keys - in_probes)
        if not length or {*result.axes} - in_probes - in_keys:
            raise Unrelated("the sum is not one number for each query and key")
        if not (batch or tokens or sites.is_ranked(self.site)):
            raise Unrelated("nothing tells this from an MLP with one output")
        if {*heads} & in_keys:
            raise Refusal("each head has keys of its own; the fused indexer shares them")
        (key_scales, probe_scales), (key_weights, weights) = (
            factor.partition(length) for factor in (inner, outer)
        )
        if {*(key_scales * key_weights).axes} - {*batch, *length}:
            raise Refusal("a factor varies with both the key and the query; apply it after the sum")
        if 0 < probe_scales.constant < math.inf:  # it commutes with the relu
            weights *= Factor(probe_scales.constant)
            probe_scales = Factor(1.0, probe_scales.powers)
        self._check(result, probes, keys)

        key = position_in(length)
        shown = tuple(c for choice in ending.choices for c in conditions(space, key, *choice))
        groups = batch, tokens, heads, axes_of(product.index), length
        factors = weights, probe_scales, key_scales, key_weights
        mask = shown, ending.bias, ending.fill
        return Indexer(result, *groups, probes, keys, *factors, *mask, tuple(space.guards))

    def _check(self, result: Read, probes: Read, keys: Read) -> None:
        types = probes.dtype, keys.dtype, result.dtype, value_of(self.path.product).dtype
        if other := next((dtype for dtype in types if dtype not in OPERAND_TYPES), None):
            raise Refusal(f"it computes with {other}; use bf16, fp16, float32 or FP8 e4m3")
        inside = {*self.path.nodes, self.site}
        if any(user not in inside for node in self.path.nodes for user in data_users(node)):
            raise Declined("other code reads the scores of each head, so they are stored anyway")

    def _is_among(self, node: Any, nodes: set[Node]) -> bool:
        return is_tensor(node) and self.space.facts.first_equal(node) in nodes

    def _ending(self, read: Read) -> _Ending:
        choices, fills, bias = [], set(), None
        while True:
            read = follow(self.space, read)
            if found := self._masked(read):
                read, choice, fill = found
            elif found_sum := self._shifted(read):
                read, addend = found_sum
                if bias is not None:
                    raise Refusal("there are two biases")
                if (hiding := _as_mask(addend)) is None:
                    bias = addend
                    continue
                choice, fill = hiding
            else:
                break
            choices.append(choice)
            fills.add(fill)
            if bias is not None or len(fills) > 1:
                raise Refusal("hidden keys do not all get one value")
        total, factor = self._unscaled(read, self.totals)
        if total.node is not self.space.facts.first_equal(self.site):
            raise Unrelated("the op does not compute what follows the sum")
        return _Ending(total, factor, bias, choices, fills.pop() if fills else None)

    def _masked(self, read: Read) -> tuple[Read, tuple[Term, bool], float] | None:
        if (found := selection(read)) is None:
            return None
        choice, chosen, other = found
        for wanted, kept, rest in ((True, chosen, other), (False, other, chosen)):
            fill = constant_of(lift(self.space, rest, 2))
            if fill is not None and self._is_among(kept.node, self.totals):
                return kept, (lift(self.space, choice), wanted), float(fill)
        return None

    def _shifted(self, read: Read) -> tuple[Read, Term] | None:
        if operation(read.node) is not aten.add or arguments(read.node)["alpha"] != 1:
            return None
        pair: Any = read.node.args[:2]
        for total, addend in (pair, pair[::-1]):
            is_bias = is_tensor(addend) and not self._is_among(addend, self.totals)
            if is_bias and self._is_among(total, self.totals):
                return operand(read, total), lift(self.space, operand(read, addend))
        return None

    def _unscaled(self, read: Read, carriers: set[Node]) -> tuple[Read, Factor]:
        """Goes back through casts and factors, staying among the nodes that carry the scores."""
        factor = Factor()
        while True:
            read = follow_casts(self.space, read)
            ways = [way for way in scalings(read) if self._is_among(way.scaled.node, carriers)]
            if len(ways) != 1 or self._is_among(ways[0].argument, carriers):
                return read, factor
            factor *= factor_of(self.space, read, ways[0].argument, ways[0].exponent)
            read = ways[0].scaled

    def _sum_over_heads(self, total: Read) -> tuple[Read, Group, Factor]:
        space, node = self.space, total.node
        if operation(node) in sites.SUMS:
            if (dim := reduced_dim(node)) is None:
                raise Unrelated("the sum is over several dimensions")
            count = space.shape(source_of(node))[dim]
            head = space.axis("heads", count)
            share = 1 / space.width(count) if operation(node) is aten.mean else 1.0
            return before_reduction(total, node, head), axes_of(head), Factor(share)
        found = contraction(space, total, "heads")
        sides = () if found is None else (found[:2], found[1::-1])
        for terms, weights in sides:
            if found and found.addend is None and not self._is_among(weights.node, self.scores):
                factor = found.factor * Factor(1.0, (Power(lift(space, weights), 1),))
                return terms, axes_of(found.index), factor
        raise Unrelated("the product is not a weighted sum of the scores")

    def _before_relu(self, read: Read) -> Read:
        node, kind = read.node, operation(read.node)
        if kind is aten.relu:
            return operand(read, source_of(node))
        if kind in sites.RECTIFIERS and arguments(node).get("max") is None:
            pair: Any = node.args[:2]
            for scores, floor in (pair, pair[::-1]) if len(pair) == 2 else ():
                value = lift(self.space, operand(read, floor), 2) if is_tensor(floor) else floor
                if constant_of(value) == 0 and self._is_among(scores, self.scores):
                    return operand(read, scores)
        raise Unrelated("the scores do not pass through a relu")

    def _stored(self, read: Read, column: sympy.Expr) -> tuple[Read, Factor]:
        """An operand in its narrowest type, and its scales. No rounding to 16 bits is skipped."""
        space, columns = self.space, {*axes_of(column)}
        read = follow(space, read)
        source = cast_source(read)
        if source and source.dtype in OPERAND_TYPES and source.dtype.itemsize < read.dtype.itemsize:
            return self._stored(source, column)
        for way in scalings(read) if read.dtype == torch.float32 else ():
            scale = factor_of(space, read, way.argument, way.exponent)
            if not columns & {*scale.axes}:
                stored, more = self._stored(way.scaled, column)
                if stored.dtype.itemsize < 4 and {*scale.axes} <= {*stored.axes}:
                    return stored, scale * more
        return read, Factor()


def _as_mask(bias: Term) -> tuple[tuple[Term, bool], float] | None:
    """A bias that is 0 or so low that the relevance is lost in it."""
    if not isinstance(bias, Apply) or bias.operation is not aten.where:
        return None
    choice, chosen, other = bias.inputs
    for wanted, kept, fill in ((True, chosen, other), (False, other, chosen)):
        if constant_of(kept) == 0 and (constant_of(fill) or 0) <= SWAMPING:
            return (choice, wanted), constant_of(fill)
    return None
