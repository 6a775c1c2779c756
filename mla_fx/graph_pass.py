"""The pass: try each rule at each of its sites, and keep a record."""

import torch
from torch.fx import Graph, GraphModule, Node

from mla_fx.algebra.facts import Facts, arguments, reach
from mla_fx.algebra.reads import Refusal
from mla_fx.diagnosis import attention
from mla_fx.net import failure, safety_net
from mla_fx.ops.policy import Policy
from mla_fx.options import Options
from mla_fx.patterns.refusals import Declined, Training, Unrelated
from mla_fx.report import Miss, Report, Rewrite, source_line
from mla_fx.rewrites.attention.rule import ATTENTION
from mla_fx.rewrites.builder import Builder
from mla_fx.rewrites.cleanup import Cleanup
from mla_fx.rewrites.experts import EXPERTS
from mla_fx.rewrites.indexer import INDEXER, TOP_K
from mla_fx.rewrites.linear import LINEAR
from mla_fx.rewrites.rule import Outcome, Rule

# An indexer and its top-k are read as the user wrote them. Attention may absorb a linear.
RULES: list[Rule] = [INDEXER, TOP_K, ATTENTION, LINEAR, EXPERTS]

OPAQUE = "flex_attention"  # the kind of a miss that no rule looks at

_TRAINING = (
    "this graph records gradients, and the fused ops have no backward; for inference, call the "
    "model under torch.no_grad() or torch.inference_mode()"
)


def rewrite_graph(graph: Graph, options: Options, may_guard: bool = True) -> Report:
    report = Report()
    with safety_net(graph, options, report):
        _pass_on_policy(graph, options.policy)
        for site, refusal in attention.opaque_sites(Facts(graph, may_guard)):
            report.misses += _misses(OPAQUE, site, refusal)
        if is_training(graph):
            report.misses += _left_for_training(graph)
            return report
        original = set(graph.nodes)  # what one rule emits is no site for the next
        for rule in RULES:
            facts = Facts(graph, may_guard)
            if sites := [site for site in rule.sites(facts) if site in original]:
                original -= _apply(rule, facts, sites, options, report)
    return report


def _tangents(graph: Graph) -> list[Node]:
    """An exported program's inputs have the user's names, so the primals must be there too."""
    inputs = graph.find_nodes(op="placeholder")
    is_joint = any(node.name.startswith("primals_") for node in inputs)
    return [node for node in inputs if is_joint and node.name.startswith("tangents_")]


def is_training(graph: Graph) -> bool:
    return bool(_tangents(graph))


def regions(graph: Graph) -> list[Graph]:
    """Those within the graph, at any depth: nested compile regions, and branches of `cond`."""
    modules = graph.owning_module.modules() if graph.owning_module else ()
    return [m.graph for m in modules if isinstance(m, GraphModule) and m.graph is not graph]


def _left_for_training(graph: Graph) -> list[Miss]:
    backward = set(reach(_tangents(graph), lambda node: node.users))

    def misses(graph: Graph) -> list[Miss]:
        facts = Facts(graph)
        sites = [(rule, s) for rule in RULES for s in rule.sites(facts) if s not in backward]
        return [m for rule, s in sites for m in _diagnosed(rule, facts, s, Training(_TRAINING))]

    # A region is there once for each direction, and the backward one repeats the forward.
    return [*misses(graph), *dict.fromkeys(m for region in regions(graph) for m in misses(region))]


def _apply(
    rule: Rule, facts: Facts, sites: list[Node], options: Options, report: Report
) -> set[Node]:
    """Returns the sites declined for speed, about which no other rule need complain."""
    builder, cleanup = Builder(facts), Cleanup(facts)
    covered: set[Node] = set()
    declined: set[Node] = set()
    for site in sites:
        if site in covered:
            continue
        known = len(report.misses)
        try:
            outcome = _attempt(rule, builder, site, options.policy, report)
        except Exception as error:
            report.misses.append(failure(error, options, rule.kind, source_line(site)))
            continue
        if outcome is None:
            declined.update(site for miss in report.misses[known:] if miss.declined)
            continue
        for old, new in outcome.replacements.items():
            old.replace_all_uses_with(new)
        covered.update(outcome.sites)
        notes = (*outcome.notes, *_why_not_faster(outcome, builder.device))
        report.rewrites.append(
            Rewrite(rule.kind, outcome.choice.name, source_line(site), outcome.details, notes)
        )
    cleanup.run()
    return declined


def _attempt(
    rule: Rule, builder: Builder, site: Node, policy: Policy, report: Report
) -> Outcome | None:
    """A refusal becomes a miss. Only a failed match leaves it open what the code is."""
    try:
        match = rule.match(builder.facts, site)
    except Refusal as refusal:
        report.misses += _diagnosed(rule, builder.facts, site, refusal)
        return None
    if match is None:
        return None
    builder.move_to(site)
    try:
        with builder.undone_on_failure():
            return rule.rewrite(builder, match, policy)
    except Refusal as refusal:
        report.misses += _misses(rule.kind, site, refusal)
        return None


def _diagnosed(rule: Rule, facts: Facts, site: Node, refusal: Refusal) -> list[Miss]:
    return _misses(rule.kind, site, rule.diagnose(facts, site, refusal))


def _misses(kind: str, site: Node, refusal: Refusal | None) -> list[Miss]:
    if refusal is None:
        return []
    declined = isinstance(refusal, Declined)
    mendable = not (declined or isinstance(refusal, Unrelated))
    return [Miss(kind, str(refusal), source_line(site), declined, mendable, refusal.break_advice)]


def _why_not_faster(outcome: Outcome, device: torch.device) -> list[str]:
    if device.type != "cuda":
        return []
    reasons = outcome.choice.passed_over.items()
    return [f"not {name}: {why}" for name, why in reasons if name != "aiter" or torch.version.hip]


def _pass_on_policy(graph: Graph, policy: Policy) -> None:
    """Our ops that the user called take the compile options wherever they name none."""
    for node in graph.nodes:
        if getattr(node.target, "namespace", None) != "mla_fx":
            continue
        given = arguments(node)
        for name, value in policy._asdict().items():
            if name not in given or given[name] != Policy._field_defaults[name]:
                continue
            position = list(given).index(name)
            if position < len(node.args):
                node.update_arg(position, value)
            elif value != given[name]:
                node.update_kwarg(name, value)
