"""A matched routed product becomes one `mla_fx::expert_linear`."""

import math
import operator
from typing import Any

import sympy
import torch

from mla_fx.algebra.facts import Facts
from mla_fx.algebra.products import Factor
from mla_fx.algebra.reads import Group, Read, extent_of
from mla_fx.diagnosis.linear import diagnose_plain_experts
from mla_fx.lowering.experts_problem import ExpertsProblem, describe
from mla_fx.lowering.triton.experts import (
    LARGEST_SIZE,
    MOST_ROWS_AN_EXPERT,
    notes,
    why_grouped_mm_is_faster,
)
from mla_fx.ops.experts import routed_product
from mla_fx.ops.experts_call import ExpertLinearCall
from mla_fx.ops.policy import Policy
from mla_fx.patterns.experts import match as pattern
from mla_fx.patterns.experts.match import RoutedMatch
from mla_fx.patterns.linear_sites import find_sites
from mla_fx.patterns.mxfp4 import Dequantized
from mla_fx.patterns.refusals import Declined
from mla_fx.rewrites.builder import Builder
from mla_fx.rewrites.products import arrange, as_result, read_of, scale_and_add
from mla_fx.rewrites.rule import Outcome, Rule, at_this_call, choose_for_a_graph, size_at_this_call

aten = torch.ops.aten

MOST_ROWS_A_PICK = 128
NARROWEST = 16  # the side of a tile
# The torch executor spends on visiting an expert what copying this many weights takes.
WEIGHTS_A_VISIT, MOST_SMALL_EXPERTS = 1 << 17, 32


def rewrite(builder: Builder, match: RoutedMatch, policy: Policy) -> Outcome:
    if policy.executor == "aiter":  # it has no such op, and is forced for the rest of the model
        policy = policy._replace(executor="auto")
    for guard in match.guards:
        builder.facts.guard(guard)
    picks = [match.tokens, match.top] if match.top else [match.tokens]
    complete = match.factor == Factor() and match.addend is None
    call = _call(builder, match, picks, policy)
    if not complete or match.result.dtype != match.dtype:
        call = call._replace(out_dtype=torch.float32)
    problem = describe(at_this_call(builder.facts, call))
    choice = choose_for_a_graph("expert_linear", problem, policy)
    may_decline = policy.executor == "auto" and not isinstance(match.stack.weight, Dequantized)
    if may_decline and (cause := _why_no_gain(builder.facts, match, problem)):
        raise Declined(f"fusing would gain nothing: {cause}")

    columns = tuple(axis for axis in match.stack.columns if axis in match.result.axes)
    layout = [*(picks[:1] if match.is_summed else picks), columns]
    out = builder.call(routed_product, *call)
    if not complete:
        out = scale_and_add(builder, out, match, layout)
    if match.sorting and match.sorted_row is not None:
        unsorted, layout = read_of(out, layout), [match.sorted_row, columns]
        order = builder.call(operator.getitem, match.sorting.sort, 1)
        out = builder.call(aten.index.Tensor, arrange(builder, unsorted, layout), [order])
    new = as_result(builder, read_of(out, layout), match.result)
    return Outcome({match.result.node: new}, choice, _details(match), notes(problem))


def _call(
    builder: Builder, match: RoutedMatch, picks: list[Group], policy: Policy
) -> ExpertLinearCall:
    weight, among, columns, depth = match.stack
    rows = picks if {*match.top} & {*match.x.axes} else picks[:1]
    x = builder.cast(arrange(builder, match.x, [*rows, depth]), match.dtype)
    given: dict[str, Any] = {"x": x, "group_ends": match.group_ends}
    reads: dict[str, tuple[Read | None, list[Group]]] = {
        "bias": (match.bias, [among, columns]),
        "experts": (match.experts, picks),
        "routing_weights": (match.shares, picks),
    }
    if isinstance(weight, Dequantized):
        reads["weight"] = weight.codes, [among, columns, weight.code_axes]
        reads["scales"] = weight.scales, [among, columns, weight.scale_axes]
        given["code_table"] = weight.code_table
    else:
        reads["weight"] = weight, [among, columns, depth]
    for name, (read, layout) in reads.items():
        given[name] = read and builder.on_device(arrange(builder, read, layout))
    if match.is_summed and match.shares is None:
        given["routing_weights"] = builder.full([*map(extent_of, picks)], 1, torch.float32)
    call = ExpertLinearCall(**given, **policy._asdict())
    if (gate := match.gate) is None:
        return call
    return call._replace(
        swiglu="halves" if gate.half == columns[0] else "interleaved",
        swiglu_alpha=gate.alpha,
        swiglu_limit=None if gate.limit == math.inf else gate.limit,
        swiglu_offset=gate.offset,
    )


def _why_no_gain(facts: Facts, match: RoutedMatch, problem: ExpertsProblem) -> str | None:
    """For 16-bit weights. Packed ones always gain, since the graph would expand them."""
    count, columns, depth = problem.layouts.weight.shape
    rows, on_a_cpu = extent_of((*match.tokens, *match.top)), problem.device.type == "cpu"
    if match.experts is None or match.sorting:
        if on_a_cpu:
            return "PyTorch's grouped_mm copies no expert either"
        if cause := why_grouped_mm_is_faster(problem):
            return cause
        # A graph that is compiled for a decode step may meet a prompt next.
        if why_grouped_mm_is_faster(problem._replace(tokens=LARGEST_SIZE)):
            _keep(facts, rows <= MOST_ROWS_AN_EXPERT * count)
        return None
    picks = extent_of(match.experts.axes)
    if (each := size_at_this_call(facts, rows / picks)) > MOST_ROWS_A_PICK:
        return f"beside a product of {each} rows, copying their weight costs little"
    visits = min(size_at_this_call(facts, picks), count)
    copied = size_at_this_call(facts, picks) * columns * depth
    is_slow = on_a_cpu and visits > MOST_SMALL_EXPERTS and copied < visits * WEIGHTS_A_VISIT
    if is_slow or min(columns, depth) < NARROWEST:
        return f"weights of {columns} x {depth} cost less to copy than to visit one by one"
    _keep(facts, rows / picks <= MOST_ROWS_A_PICK)
    return None


def _keep(facts: Facts, claim: sympy.Basic) -> None:
    """Has the graph judged again once the claim stops holding, where that is allowed."""
    if facts.hint(claim) == sympy.true and facts.may_assume(claim):
        facts.guard(claim)


def _details(match: RoutedMatch) -> str:
    weight, among, columns, depth = match.stack
    features = (
        ("bias", match.bias),
        ("gate", match.gate),
        ("weighted sum", match.is_summed),
        ("rows in groups", match.group_ends),
        ("rows taken before their sort", match.sorting),
        ("a code table read at run time", isinstance(weight, Dequantized) and weight.code_table),
    )
    tokens, top, count, n, k = map(extent_of, (match.tokens, match.top, among, columns, depth))
    sizes = f"M={tokens}, N={n}, K={k}, top {top} of {count} experts"
    dtype = str(match.dtype).removeprefix("torch.")
    return ", ".join([sizes, dtype, *(text for text, has in features if has)])


EXPERTS = Rule(
    "expert_linear",
    lambda facts: find_sites(facts).plain,
    pattern.match,
    rewrite,
    diagnose_plain_experts,
)
