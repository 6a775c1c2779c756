"""A rewrite pays only if nothing else needs the scores, the weights or the expanded cache."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, data_users, has_effect, operation, reach
from mla_fx.algebra.products import MATMULS
from mla_fx.algebra.reads import Read, Refusal, Space
from mla_fx.patterns.attention.lse import Statistic, find_lse, is_maximum, largest_logit
from mla_fx.patterns.attention.operands import Operands
from mla_fx.patterns.attention.outline import Outline
from mla_fx.patterns.attention.sites import LOGARITHMS

aten = torch.ops.aten


def nodes_read(parts: object) -> set[Node]:
    """The tensors that any part of a match reads."""
    found, seen, pending = set(), set(), [parts]
    while pending:
        if id(part := pending.pop()) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, Read):
            found.add(part.node)
        elif isinstance(part, tuple):
            pending += part
        elif dataclasses.is_dataclass(part):
            pending += vars(part).values()
    return found


def other_consumers(
    space: Space, outline: Outline, operands: Operands, inputs: set[Node]
) -> tuple[Statistic, ...]:
    """The log-sum-exps and largest logits. Any other use of what would be saved is refused."""
    facts, ending = space.facts, outline.output.node
    lse: list[Statistic] = []
    if outline.softmax is not None:
        scores = [twin for p in outline.scores.products for twin in facts.equals(p.node)]

        def may_matter(node: Node) -> bool:
            """After the attention's end, only on the way to a log-sum-exp."""
            return node < ending or operation(node) not in (*LOGARITHMS, *MATMULS)

        region = list(_short_of(scores, facts.equals(ending), may_matter))
        if inputs & {*scores, *region}:
            raise Refusal(
                "a mask or a scale is computed from the scores themselves, so they would be "
                "computed anyway"
            )
        lse = list(find_lse(outline.softmax, outline.scores, region))
        replaced = [*facts.equals(ending), *(found.output.node for found in lse)]
        # Of a chain such as lse / ln 2, only the nodes that something else reads are wanted.
        lse = [found for found in lse if _is_used(facts, [found.output.node], replaced)]
        for maximum in filter(is_maximum, region) if _is_used(facts, scores, replaced) else ():
            is_wanted = _is_used(facts, [maximum], replaced)
            if is_wanted and (found := largest_logit(outline.softmax, outline.scores, maximum)):
                lse.append(found)
                replaced.append(maximum)
        if _is_used(facts, scores, replaced):
            raise Refusal(
                "the scores or the softmax's weights are also used elsewhere, so they would be "
                "computed anyway; return only the output, its log-sum-exp and the largest logit "
                "(in transformers, output_attentions=False)"
            )
    expansions = [n for c in operands.caches if c.projection for n in c.projection.products]
    if _is_used(facts, expansions, [*facts.equals(ending), *(x.output.node for x in lse)]):
        raise Refusal(
            "the expanded keys or values are also stored or used elsewhere, so absorbing would "
            "save nothing; cache the latent and not its expansion"
        )
    return tuple(lse)


def _short_of(
    starts: list[Node], ends: Iterable[Node], passes: Callable[[Node], bool] = lambda node: True
) -> Iterator[Node]:
    """What is computed from the starts' values by a way that avoids the ends."""
    stops = set(ends)

    def users(node: Node) -> list[Node]:
        return [user for user in data_users(node) if user not in stops]

    return reach(starts, users, passes)


def _is_used(facts: Facts, starts: list[Node], ends: list[Node]) -> bool:
    """A live node after all the ends settles it, so the rest of the graph is not walked."""
    live, last = facts.remembered(_live), max(ends)
    return any(has_effect(n) or (n > last and n in live) for n in _short_of(starts, ends))


def _live(facts: Facts) -> set[Node]:
    """The nodes whose values, and not only their sizes, reach an output or an effect."""

    def sources(node: Node) -> list[Node]:
        return [] if operation(node) is aten.sym_size else node.all_input_nodes

    return set(reach(filter(has_effect, facts.graph.nodes), sources))
