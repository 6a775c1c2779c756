"""A matched indexer becomes one `mla_fx::indexer`, and a top-k of a mask `mla_fx::top_k`."""

import functools
import math
from typing import Any

import torch
from torch.fx import Node

from mla_fx.algebra.products import Factor
from mla_fx.algebra.reads import Group, extent_of, position_in
from mla_fx.algebra.terms import Term, cast
from mla_fx.errors import ExecutorError
from mla_fx.formats import FLOAT_TYPES
from mla_fx.lowering.indexer_problem import describe_indexer, describe_top_k
from mla_fx.lowering.registry import Choice
from mla_fx.ops.indexer import IndexerCall, TopKCall, indexer, top_k
from mla_fx.ops.policy import Policy
from mla_fx.patterns.attention.conditions import Limit, as_term
from mla_fx.patterns.indexer import picks, relevance, sites
from mla_fx.patterns.indexer.picks import TopK
from mla_fx.patterns.indexer.relevance import Indexer
from mla_fx.patterns.refusals import Declined
from mla_fx.rewrites.builder import Builder
from mla_fx.rewrites.products import arrange, as_result, read_of
from mla_fx.rewrites.rule import Outcome, Rule, at_this_call, choose_for_a_graph

aten = torch.ops.aten


def rewrite_indexer(builder: Builder, match: Indexer, policy: Policy) -> Outcome:
    m, policy = match, _without_aiter(policy)
    for guard in m.guards:
        builder.facts.guard(guard)
    by_head, by_key = [m.batch, m.tokens, m.heads], [m.batch, m.length]
    layout = [m.batch, m.tokens, m.length]

    def factor(factor: Factor, layout: list[Group]) -> Node | None:
        return None if factor == Factor() else builder.evaluate(factor.term, layout, expand=True)

    given: dict[str, Any] = {
        "probes": arrange(builder, m.probes, [*by_head, m.width]),
        "keys": arrange(builder, m.keys, [*by_key, m.width]),
        "weights": builder.evaluate(m.weights.term, by_head, expand=True),
        "probe_scales": factor(m.probe_scales, by_head),
        "key_scales": factor(m.key_scales, by_key),
        "key_weights": factor(m.key_weights, by_key),
        "fill": None if m.fill == -math.inf else m.fill,
    }
    call = IndexerCall(**given, **_mask(builder, m, layout), **policy._asdict())
    choice = _choose("indexer", describe_indexer(at_this_call(builder.facts, call)), policy)
    new = as_result(builder, read_of(builder.call(indexer, *call), layout), m.result)
    return Outcome({m.result.node: new}, choice, _details(m, call))


def _mask(builder: Builder, match: Indexer, layout: list[Group]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    limits = [condition for condition in match.shown if isinstance(condition, Limit)]
    for name, is_end, tighter in (("starts", False, aten.maximum), ("ends", True, aten.minimum)):
        bounds = [cast(limit.bound.term, torch.int64) for limit in limits if limit.is_end == is_end]
        if nodes := [builder.evaluate(bound, layout[:2], expand=True) for bound in bounds]:
            given[name] = functools.reduce(functools.partial(builder.call, tighter.default), nodes)
    terms: dict[str, Term] = {}
    if others := tuple(condition for condition in match.shown if condition not in limits):
        terms["visible"] = as_term(position_in(match.length), others)
    if (bias := match.bias) is not None:
        terms["bias"] = bias if bias.dtype in FLOAT_TYPES else cast(bias, torch.float32)
    return given | {name: builder.evaluate(t, layout, expand=True) for name, t in terms.items()}


def _details(match: Indexer, call: IndexerCall) -> str:
    groups = match.batch, match.tokens, match.heads, match.width, match.length
    sizes = "batch {}, {} tokens, {} heads of {}, {} keys".format(*map(extent_of, groups))
    features = (
        ("scaled keys", call.key_scales or call.key_weights),
        ("a range of keys for each token", call.starts or call.ends),
        ("mask", call.visible),
        ("bias", call.bias),
    )
    dtype = str(match.keys.dtype).removeprefix("torch.")
    return ", ".join([sizes, dtype, *(text for text, has in features if has is not None)])


def rewrite_top_k(builder: Builder, match: TopK, policy: Policy) -> Outcome | None:
    """Without the kernel, PyTorch's own top-k is the best there is, and nothing was missed."""
    policy = _without_aiter(policy)
    if policy.executor != "triton" and (policy.executor, builder.device.type) != ("auto", "cuda"):
        return None
    call = TopKCall(match.x, match.k, *policy)  # type: ignore[arg-type]
    choice = _choose("top_k", describe_top_k(at_this_call(builder.facts, call)), policy)
    for guard in match.guards:
        builder.facts.guard(guard)
    new = builder.call(top_k, *call)
    details = f"{builder.shape(match.x)[-1]} keys, of which only the set of picks is used"
    return Outcome(dict.fromkeys(match.copies, new), choice, details, sites=match.copies)


def _without_aiter(policy: Policy) -> Policy:
    """Forcing AITER is about the operations that it has."""
    return policy._replace(executor="auto") if policy.executor == "aiter" else policy


def _choose(operation: str, problem: Any, policy: Policy) -> Choice:
    try:
        return choose_for_a_graph(operation, problem, policy)
    except ExecutorError as error:  # the forced executor may still run the attention
        raise Declined(str(error)) from error


INDEXER = Rule(
    "sparse_indexer", sites.find_sites, relevance.match, rewrite_indexer, relevance.diagnose
)
TOP_K = Rule("top_k", picks.find_sites, picks.match, rewrite_top_k, lambda *_: None)
