"""The pass: try each rule at each of its sites, and keep a record."""

import warnings

import torch
from torch.fx import Graph, Node

from mla_fx.lowering.executor import ExecutorError, Policy
from mla_fx.options import Options
from mla_fx.patterns.facts import Facts, arguments, reach
from mla_fx.patterns.indexing import Refusal
from mla_fx.patterns.refusals import Declined
from mla_fx.report import Miss, Report, Rewrite, source_line
from mla_fx.rewrites.attention.rule import ATTENTION
from mla_fx.rewrites.builder import Builder
from mla_fx.rewrites.cleanup import Cleanup
from mla_fx.rewrites.linear import LINEAR
from mla_fx.rewrites.rule import Outcome, Rule

# Attention comes first, because it may absorb a linear.
RULES: list[Rule] = [ATTENTION, LINEAR]

_TRAINING = (
    "this graph records gradients, and the fused ops have no backward; for inference, call the "
    "model under torch.no_grad() or torch.inference_mode()"
)


def rewrite_graph(graph: Graph, options: Options, may_guard: bool = True) -> Report:
    report = Report()
    tangents = [n for n in graph.find_nodes(op="placeholder") if n.name.startswith("tangents")]
    backward = set(reach(tangents, lambda node: node.users, lambda node: True))
    _pass_on_policy(graph, options.policy)
    original = set(graph.nodes)  # what one rule emits is no site for the next
    for rule in RULES:
        facts = Facts(graph, may_guard)
        sites = [site for site in rule.sites(facts) if site in original and site not in backward]
        if tangents:
            report.misses += [Miss(rule.kind, _TRAINING, source_line(site)) for site in sites]
            continue
        if not sites:
            continue
        builder, cleanup = Builder(facts), Cleanup(facts)
        covered: set[Node] = set()
        for site in sites:
            if site not in covered:
                covered.update(_try_site(rule, builder, site, options, report))
        cleanup.run()
    return report


def _try_site(
    rule: Rule, builder: Builder, site: Node, options: Options, report: Report
) -> tuple[Node, ...]:
    """Returns the sites that a rewrite covered."""
    source = source_line(site)
    try:
        match = rule.match(builder.facts, site)
        if match is None:
            return ()
        builder.move_to(site)
        outcome = rule.rewrite(builder, match, options.policy)
    except Refusal as refusal:
        report.misses.append(Miss(rule.kind, str(refusal), source, isinstance(refusal, Declined)))
    except ExecutorError:
        raise
    except Exception as error:
        if options.strict:
            raise
        reason = (
            f"mla_fx failed here ({type(error).__name__}: {error}), so the code runs unchanged; "
            "set mla_fx.strict for the traceback, and please report it"
        )
        warnings.warn(f"{source}: {reason}", stacklevel=1)
        report.misses.append(Miss(rule.kind, reason, source))
    else:
        for old, new in outcome.replacements.items():
            old.replace_all_uses_with(new)
        notes = (*outcome.notes, *_why_not_faster(outcome, builder.device))
        report.rewrites.append(
            Rewrite(rule.kind, outcome.choice.name, source, outcome.details, notes)
        )
        return outcome.sites
    return ()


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
