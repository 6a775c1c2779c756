"""A matched MXFP4 linear becomes one `mla_fx::linear`."""

import torch
from torch.fx import Node

from mla_fx.algebra.products import Factor
from mla_fx.algebra.reads import Group, Read, axes_of, extent_of, position_in
from mla_fx.formats import FLOAT_TYPES
from mla_fx.lowering.linear_problem import LinearProblem, describe
from mla_fx.lowering.triton.linear import why_no_gain
from mla_fx.ops.linear import linear
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import Policy
from mla_fx.patterns import linear as pattern
from mla_fx.patterns.linear import LinearMatch
from mla_fx.patterns.refusals import Declined
from mla_fx.rewrites.builder import Builder
from mla_fx.rewrites.rule import Outcome, Rule, at_this_call, choose_for_a_graph

aten = torch.ops.aten


def rewrite(builder: Builder, match: LinearMatch, policy: Policy) -> Outcome:
    for guard in match.guards:
        builder.facts.guard(guard)
    batch = [match.batch] if match.batch else []
    weight, result, bias = match.weight, match.result, _bias(match)
    complete = match.factor == Factor() and match.addend is bias
    x = _arrange(builder, match.x, [*batch, match.rows, match.depth])
    call = (  # in the order of LinearCall
        builder.cast(x, match.dtype),
        _packed(builder, match, weight.codes, weight.code_axes),
        _packed(builder, match, weight.scales, weight.scale_axes),
        bias and _arrange(builder, bias, [*batch, match.columns]),
        weight.code_table,
        None if complete and result.dtype == match.dtype else torch.float32,
        match.quantized_activations,
    )
    problem = describe(LinearCall(*at_this_call(builder.facts, call)))
    choice = choose_for_a_graph("linear", problem, policy)
    if policy.executor == "auto" and choice.name == "triton" and (cause := why_no_gain(problem)):
        raise Declined(f"fusing would gain nothing: {cause}")
    out, layout = builder.call(linear, *call, *policy), [*batch, match.rows, match.columns]
    if not complete:
        out = _scale_and_add(builder, out, match, layout)

    everything = Read(out, tuple(position_in(group) for group in layout))
    new = _arrange(builder, everything, [axes_of(index) for index in result.index])
    replacements = {result.node: builder.like(new, result.node)}
    return Outcome(replacements, choice, _details(match), _notes(problem))


def _arrange(builder: Builder, read: Read, layout: list[Group]) -> Node:
    """Most operands already lie as they should, and need not be split into blocks and joined."""
    whole = builder.shape(read.node) == [extent_of(group) for group in layout]
    if whole and read.index == tuple(position_in(group) for group in layout):
        return read.node
    return builder.arrange(read, layout, expand=True)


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
        everything = _arrange(builder, read, [among, others])
        chosen = builder.call(
            aten.index.Tensor, everything, [builder.arrange(indices, [indices.axes])]
        )
        read = Read(chosen, (position_in(indices.axes), position_in(others)))
    batch = [match.batch] if match.batch else []
    return _arrange(builder, read, [*batch, match.columns, along_k])


def _scale_and_add(builder: Builder, out: Node, match: LinearMatch, layout: list[Group]) -> Node:
    if match.factor.constant != 1:
        out = builder.call(aten.mul.Tensor, out, match.factor.constant)
    for base, exponent in match.factor.powers:
        factor = base if isinstance(base, Node) else builder.evaluate(base, layout)
        out = builder.call(aten.mul.Tensor if exponent == 1 else aten.div.Tensor, out, factor)
    if match.addend is None:
        return out
    addend = builder.arrange(match.addend, layout)
    return builder.call(aten.add.Tensor, out, addend, alpha=match.beta)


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


def _notes(problem: LinearProblem) -> tuple[str, ...]:
    if problem.codes.strides[-1] == 1:
        return ()
    return ("the packed weight is copied at each call; store it as contiguous [N, K / 2] bytes",)


LINEAR = Rule("mxfp4_linear", pattern.sites, pattern.match, rewrite)
