"""Tells refused latent attention from ordinary attention, and both from a router's softmax."""

import enum
import math
from collections.abc import Iterator

import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, is_tensor, operation
from mla_fx.algebra.products import MATMULS
from mla_fx.algebra.reads import Refusal
from mla_fx.diagnosis.upstream import GATHERS, WRITES, Origins, before, nearest, origins, shape
from mla_fx.patterns.attention.sites import EXPONENTIALS, FUSED_ATTENTION, is_product, weighs
from mla_fx.patterns.refusals import Declined, NoLatent, Training, Unrelated

aten = torch.ops.aten

Pair = tuple[Node, Node]  # queries and keys, as far as that can be told


class Kind(enum.Enum):
    """How the keys and the values are related."""

    LATENT = enum.auto()  # the values are columns of the keys
    PROJECTED = enum.auto()  # both are projected from a latent
    CACHED = enum.auto()  # and then stored
    SELF = enum.auto()  # the queries are projected from the same tensor
    CROSS = enum.auto()  # projected from a tensor that is no narrower than they are
    PARTS = enum.auto()  # they are different parts of one tensor
    TWO_CACHES = enum.auto()  # the values are columns of another tensor as wide as the keys
    SEPARATE = enum.auto()


_ORDINARY = (
    "keys and values are different tensors with no latent in common, so this is ordinary "
    "attention; there is nothing to fuse"
)
_CACHED = (
    "the cache holds keys and values that were expanded from a latent, as different tensors; cache "
    "the latent and not its expansion"
)
_UNABSORBED = (
    "keys and values are different tensors, made from one latent by a projection that could not be "
    "absorbed: each must be made of products, scales, sums and biases alone; apply norms and "
    "rotations before the projection, and turn an adapter's dropout off with model.eval()"
)
_CHANGED = (
    "keys and values are different tensors: both come from one, but one is changed on the way"
)
_TWO_CACHES = (
    "keys and values are read from two caches, though the values are columns of one that is as "
    "wide as the keys; the kernel reads both from one cache, so take the values from the keys' own"
)
_OPAQUE = (
    "flex_attention is opaque to the pass; write latent attention with "
    "scaled_dot_product_attention or a plain softmax (in transformers, attn_implementation='sdpa')"
)


def opaque_sites(facts: Facts) -> Iterator[tuple[Node, Refusal]]:
    for site in facts.graph.nodes:
        if site.op == "call_function" and getattr(site.target, "__name__", "") == "flex_attention":
            queries, keys, values = site.args[:3]
            kind = _kind(facts, [(queries, keys)], values)  # type: ignore[arg-type, list-item]
            is_latent = kind in (Kind.LATENT, Kind.PROJECTED, Kind.CACHED)
            yield site, (Refusal if is_latent else Unrelated)(_OPAQUE)


def diagnose(facts: Facts, site: Node, refusal: Refusal) -> Refusal | None:
    """The refusal to report, or None where the site is no attention."""
    exponential, values = None, None
    if operation(site) in FUSED_ATTENTION:
        queries, keys, values = site.args[:3]
        pairs: list[Pair] = [(queries, keys)]  # type: ignore[list-item]
    else:
        exponential, values = _weights_and_values(site)
        pairs = _scores(exponential) if exponential else []
    if not pairs:  # the scores may have come before a graph break
        is_attention = exponential is not None and _has_heads_or_tokens(site, exponential)
        return _quietly(refusal) if is_attention else None
    if exponential and _is_router(facts, pairs[0][1], values):  # type: ignore[arg-type]
        return None
    if values is None:
        return _quietly(refusal)
    return _told(_kind(facts, pairs, values), refusal)  # type: ignore[arg-type]


def _quietly(refusal: Refusal) -> Refusal | None:
    return None if isinstance(refusal, Training) else Unrelated(refusal)


def _told(kind: Kind, refusal: Refusal) -> Refusal | None:
    if isinstance(refusal, Declined) and kind is not Kind.SELF:
        return refusal
    if kind is Kind.CACHED:
        return Refusal(_CACHED)
    if kind is Kind.TWO_CACHES:
        return Unrelated(_TWO_CACHES)
    is_two_tensors = isinstance(refusal, NoLatent) and not refusal.is_one_tensor
    if kind is Kind.PROJECTED:
        is_unread = isinstance(refusal, NoLatent) and not refusal.is_projected
        return Refusal(_UNABSORBED) if is_unread or is_two_tensors else refusal
    if kind is Kind.LATENT:
        return Unrelated(_CHANGED) if is_two_tensors else refusal
    if kind is Kind.PARTS and not (is_two_tensors or isinstance(refusal, Training)):
        return Unrelated(refusal)
    return Unrelated(_ORDINARY)


def _factors(product: Node) -> list[Node]:
    if operation(product) is aten.sum:
        nodes = nearest(product.all_input_nodes, lambda node: operation(node) is not aten.mul)
        product = next(node for node in nodes if operation(node) is aten.mul)
    is_biased = operation(product) in (aten.addmm, aten.baddbmm)
    return [arg for arg in product.args[is_biased:][:2] if is_tensor(arg)]  # type: ignore[misc]


def _weights_and_values(site: Node) -> tuple[Node | None, Node | None]:
    """The softmax's exponential, and the other factor of the product."""
    if operation(site) in EXPONENTIALS:
        return site, None
    if len(factors := _factors(site)) == 2:
        for weights, values in factors, factors[::-1]:
            for node in nearest([weights], weighs):
                if operation(node) in EXPONENTIALS:
                    return node, values
    return None, None


def _scores(exponential: Node) -> list[Pair]:
    """The nearest products before a softmax, each with its keys last."""
    pairs = []
    for node in nearest([exponential], lambda node: not _ends_the_scores(node)):
        if is_product(node) and len(factors := _factors(node)) == 2:
            logits, scores = shape(exponential), shape(node)
            is_whole = math.prod(logits) == math.prod(scores)  # and not the top few
            is_transposed = is_whole and scores[-2:-1] == logits[-1:] != scores[-1:]
            left, right = factors
            pairs.append((right, left) if is_transposed else (left, right))
    return pairs


def _ends_the_scores(node: Node) -> bool:
    is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    return is_product(node) or is_foreign or operation(node) in FUSED_ATTENTION


def _has_heads_or_tokens(site: Node, exponential: Node) -> bool:
    """A router's weights meet a matrix of their own for each token, or are one matrix."""
    rank = len(shape(exponential))
    return rank > 3 or (rank == 3 and operation(site) in MATMULS and shape(site)[-2] != 1)


def _is_router(facts: Facts, keys: Node, values: Node | None) -> bool:
    """Its keys are a whole weight matrix, which has nothing to do with the values."""
    found = origins(facts, [keys])
    is_part = found.cut or any(operation(node) in GATHERS for node in found.whole)
    if is_part or any(n.op == "call_function" or len(shape(n)) > 2 for n in found.makers):
        return False
    direct = origins(facts, [values] if values else [])
    return not (found.overlaps(direct) or found.overlaps(before(facts, direct)))


def _kind(facts: Facts, pairs: list[Pair], values: Node) -> Kind:
    direct = origins(facts, [values])
    sides = [[origins(facts, [side]) for side in pair] for pair in pairs]
    if any(side.overlaps(direct) for pair in sides for side in pair):
        return Kind.LATENT
    projected_from = before(facts, direct)
    for pair in sides:
        shares = [
            side.overlaps(projected_from) or before(facts, side).overlaps(projected_from)
            for side in pair
        ]
        if all(shares):
            return Kind.SELF
        if any(shares):
            queries, keys = pair if shares[1] else pair[::-1]
            if len(pairs) == 1 and _is_cross_attention(queries, keys, direct):
                return Kind.CROSS
            return Kind.CACHED if _is_stored(direct) else Kind.PROJECTED
    is_shared = any(side.nodes & direct.nodes for pair in sides for side in pair)
    if is_shared:
        return Kind.PARTS
    width = shape(pairs[0][0])[-1]
    is_as_wide = any(n.op == "placeholder" and shape(n)[-1:] == [width] for n in direct.cut)
    return Kind.TWO_CACHES if is_as_wide and width not in shape(values) else Kind.SEPARATE


def _projections(found: Origins) -> list[Node]:
    return [node for node in found.makers if operation(node) in MATMULS]


def _is_cross_attention(queries: Origins, keys: Origins, values: Origins) -> bool:
    """A whole layer, whose keys have no rope part, and whose projections expand nothing."""
    expansions = {*_projections(keys), *_projections(values)}
    has_rope = len(keys.makers) > len(values.makers)
    if has_rope or not (_projections(queries) and _projections(values)):
        return False
    depth = shape(_factors(_projections(values)[0])[0])[-1]
    return sum(shape(node)[-1] for node in expansions) == 2 * depth


def _is_stored(values: Origins) -> bool:
    """Whether what a product made is joined to an input of the graph."""
    joins = any(operation(node) in (aten.cat, *WRITES) for node in values.nodes)
    return joins and any(
        node.op == "placeholder" and len(shape(node)) > 1 for node in values.makers
    )
