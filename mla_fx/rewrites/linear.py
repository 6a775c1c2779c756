"""A matched MXFP4 linear becomes one `mla_fx::linear`, unless it is routed."""

import dataclasses

import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, is_tensor, reach, value_of
from mla_fx.algebra.products import Factor
from mla_fx.algebra.reads import Group, Read, Refusal, extent_of, position_in
from mla_fx.diagnosis.linear import diagnose
from mla_fx.formats import FLOAT_TYPES
from mla_fx.lowering.linear_problem import LinearProblem, describe
from mla_fx.lowering.triton.linear import why_no_gain
from mla_fx.ops.linear import linear
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import Policy
from mla_fx.patterns import linear as pattern
from mla_fx.patterns.experts.match import RoutedMatch
from mla_fx.patterns.experts.match import match as routed_match
from mla_fx.patterns.linear import LinearMatch
from mla_fx.patterns.linear_sites import combines, find_sites
from mla_fx.patterns.refusals import Declined
from mla_fx.rewrites import experts
from mla_fx.rewrites.builder import Builder
from mla_fx.rewrites.products import arrange, as_result, read_of, scale_and_add
from mla_fx.rewrites.rule import Outcome, Rule, at_this_call, choose_for_a_graph
from mla_fx.rewrites.stock_time import freed_by

aten = torch.ops.aten


def _match(facts: Facts, site: Node) -> LinearMatch | RoutedMatch | None:
    """Picks that the routed op cannot take are made among the packed bytes, before a linear."""
    try:
        routed = site in find_sites(facts).routed and routed_match(facts, site, is_packed=True)
    except Refusal as refusal:
        if (plain := pattern.match(facts, site)) is None:
            raise
        return dataclasses.replace(plain, why_not_routed=str(refusal))
    return routed or pattern.match(facts, site)


def rewrite(builder: Builder, match: LinearMatch | RoutedMatch, policy: Policy) -> Outcome:
    if isinstance(match, RoutedMatch):
        return experts.rewrite(builder, match, policy)
    for guard in match.guards:
        builder.facts.guard(guard)
    batch = [match.batch] if match.batch else []
    weight, result, bias = match.weight, match.result, _bias(match)
    complete = match.factor == Factor() and match.addend is bias
    x = arrange(builder, match.x, [*batch, match.rows, match.depth])
    call = (  # in the order of LinearCall
        builder.cast(x, match.dtype),
        _packed(builder, match, weight.codes, weight.code_axes),
        _packed(builder, match, weight.scales, weight.scale_axes),
        bias and arrange(builder, bias, [*batch, match.columns]),
        weight.code_table,
        None if complete and result.dtype == match.dtype else torch.float32,
        match.quantized_activations,
    )
    problem = describe(LinearCall(*at_this_call(builder.facts, call)))
    choice = choose_for_a_graph("linear", problem, policy)
    out, layout = builder.call(linear, *call, *policy), [*batch, match.rows, match.columns]
    if not complete:
        out = scale_and_add(builder, out, match, layout)
    is_judged = policy.executor == "auto" and choice.name == "triton"
    if is_judged and (cause := why_no_gain(problem, lambda: _stays_expanded(builder.facts, match))):
        raise Declined(f"fusing would gain nothing: {cause}")
    replacements = {result.node: as_result(builder, read_of(out, layout), result)}
    return Outcome(replacements, choice, _details(match), _notes(match, problem))


def _stays_expanded(facts: Facts, match: LinearMatch) -> bool:
    """Whether more than linears use the unpacked weight. Our op must be in the graph already."""
    codes = match.weight.codes

    def ends_the_unpacking(replaced: list[Node]) -> bool:
        sources = (source for node in freed_by(replaced) for source in node.all_input_nodes)
        return any(
            is_tensor(source) and value_of(source).dtype == codes.dtype for source in sources
        )

    def is_linear(site: Node) -> bool:
        try:
            return site in find_sites(facts).packed and _match(facts, site) is not None
        except Refusal:  # it is reported when that site's turn comes
            return False

    if ends_the_unpacking([match.result.node]):
        return False
    uses = reach([codes.node], lambda node: () if combines(node) else node.users)
    return not ends_the_unpacking([match.result.node, *filter(is_linear, uses)])


def _bias(match: LinearMatch) -> Read | None:
    """The addend, if the kernel can add it."""
    addend = match.addend
    if addend is None or match.factor != Factor() or match.beta != 1:
        return None
    return addend if addend.dtype in FLOAT_TYPES and not {*addend.axes} & {*match.rows} else None


def _packed(builder: Builder, match: LinearMatch, read: Read, along_k: Group) -> Node:
    if match.gather is not None:
        indices, among = match.gather.indices, match.gather.axes
        others = tuple(axis for axis in read.axes if axis not in among)
        everything = arrange(builder, read, [among, others])
        chosen = builder.call(
            aten.index.Tensor, everything, [builder.arrange(indices, [indices.axes])]
        )
        read = Read(chosen, (position_in(indices.axes), position_in(others)))
    batch = [match.batch] if match.batch else []
    return arrange(builder, read, [*batch, match.columns, along_k])


def _details(match: LinearMatch) -> str:
    features = (
        (f"a batch of {extent_of(match.batch)}", match.batch),
        ("bias", _bias(match)),
        ("a code table read at run time", match.weight.code_table is not None),
        ("packed weights gathered first", match.gather is not None),
        ("activations already MXFP4", match.quantized_activations),
    )
    dtype = str(match.dtype).removeprefix("torch.")
    m, n, k = map(extent_of, (match.rows, match.columns, match.depth))
    return ", ".join([f"M={m}, N={n}, K={k}", dtype, *(text for text, has in features if has)])


def _notes(match: LinearMatch, problem: LinearProblem) -> tuple[str, ...]:
    if match.why_not_routed:
        return (f"the picked experts are copied at each call: {match.why_not_routed}",)
    if problem.codes.strides[-1] == 1:
        return ()
    return ("the packed weight is copied at each call; store it as contiguous [N, K / 2] bytes",)


LINEAR = Rule("mxfp4_linear", lambda facts: find_sites(facts).packed, _match, rewrite, diagnose)
