"""The attention rule."""

from mla_fx.diagnosis.attention import diagnose
from mla_fx.lowering.attention_problem import describe
from mla_fx.ops.policy import Policy
from mla_fx.patterns.attention.loops import Loop, match_site
from mla_fx.patterns.attention.match import Attention
from mla_fx.patterns.attention.sites import find_sites
from mla_fx.rewrites.attention.emit import emit, in_place_of, statistic
from mla_fx.rewrites.attention.loops import distribute
from mla_fx.rewrites.attention.speed import require_a_gain
from mla_fx.rewrites.attention.summary import copies, details
from mla_fx.rewrites.builder import Builder
from mla_fx.rewrites.rule import Outcome, Rule, at_this_call, choose_for_a_graph


def _rewrite(b: Builder, found: Attention | Loop, policy: Policy) -> Outcome:
    match = found.merged if isinstance(found, Loop) else found
    for claim in match.guards:
        b.facts.guard(claim)
    with b.watching() as added:
        call, output, lse = emit(b, match, policy)
    results = [output, *(statistic(b, match, lse, wanted) for wanted in match.lse if lse)]
    choice = choose_for_a_graph("attention", describe(at_this_call(b.facts, call)), policy)
    summary = details(b.facts, match)
    if isinstance(found, Loop):  # one call for many is always a gain
        replacements = distribute(b, found, results, call.qo_indptr)  # type: ignore[arg-type]
        summary += f", {len(found.sites)} loop iterations merged"
        return Outcome(replacements, choice, summary, copies(match), found.sites)
    pairs = zip(results, match.outputs, strict=True)
    replacements = {old.node: in_place_of(b, result, old) for result, old in pairs}
    if policy.executor == "auto" and choice.name != "aiter":
        require_a_gain(b.facts, match, call, list(replacements), added)
    return Outcome(replacements, choice, summary, copies(match))


ATTENTION = Rule("mla_attention", find_sites, match_site, _rewrite, diagnose)
