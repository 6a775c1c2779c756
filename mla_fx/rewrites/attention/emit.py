"""Emits the op, with the absorbed projections and the softmax's corrections around it."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mla_fx.algebra.facts import value_of
from mla_fx.algebra.products import Factor
from mla_fx.algebra.reads import ZERO, Read, axes_of, extent_of, position_in
from mla_fx.algebra.terms import Position, float32
from mla_fx.formats import FP8_TYPES
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.ops.policy import Policy
from mla_fx.patterns.attention.biases import ValueBias
from mla_fx.patterns.attention.conditions import as_term
from mla_fx.patterns.attention.lse import Statistic
from mla_fx.patterns.attention.match import Attention, Corrections
from mla_fx.rewrites.attention.caches import token_offsets
from mla_fx.rewrites.attention.calls import attend
from mla_fx.rewrites.attention.masks import cut_lengths, filled_keys
from mla_fx.rewrites.attention.projections import bias_of, from_the_latent
from mla_fx.rewrites.attention.queries import query_arguments
from mla_fx.rewrites.builder import Builder, Layout

aten = torch.ops.aten


class Emitted(NamedTuple):
    call: AttentionCall  # of nodes
    output: Read  # over the match's axes
    lse: Read | None  # base 2; of a node that may have the largest logit in a third dimension


def emit(b: Builder, match: Attention, policy: Policy) -> Emitted:
    operands, scales, corrections = match.operands, match.scales, match.corrections
    rows = match.rows
    projection = operands.values.projection
    is_plain = scales.output == Factor() and corrections == Corrections()
    found = query_arguments(b, match) | policy._asdict()
    if match.token_window is not None:
        found["qo_indptr"] = token_offsets(b, match.token_window, match.batch)
    found |= {
        "requests": b.number(extent_of(match.batch)),
        "scale": scales.scores.constant,
        "return_lse": bool(match.lse or corrections.need_lse),
        "return_max_logit": any(wanted.is_largest for wanted in match.lse),
        "nan_if_empty": match.nan_if_empty,
    }
    if projection is None:
        wanted = match.output.dtype if is_plain else torch.float32
    else:  # the graph may scale only what it has projected, so fp16 may not hold the scaled latent
        is_scaled = operands.dtype == torch.float16 and scales.latent != Factor()
        wanted = torch.float32 if is_scaled else operands.dtype
    usual = torch.bfloat16 if value_of(found["q_latent"]).dtype in FP8_TYPES else operands.dtype
    if wanted != usual:  # only float32 is named: see `output_dtype`
        found["out_dtype"] = torch.float32
    call, out, lse = attend(b, match, found)
    if projection is not None:
        is_result = is_plain and wanted == match.output.dtype
        out = from_the_latent(b, match, out, projection, is_result)
    layout = [*rows, (match.feature,)]
    out = _corrected(b, match, out, lse, layout)
    if scales.output != Factor():
        out = b.call(aten.mul.Tensor, out, b.evaluate(scales.output.term, layout))
    if corrections.value_bias is not None:
        bias = _value_bias(b, match, corrections.value_bias, layout)
        out = b.call(aten.add.Tensor, out, _corrected(b, match, bias, lse, layout))
    if corrections.sums_filled_rows:
        out = b.call(aten.mul.Tensor, out, filled_keys(b, match, call.bias))  # type: ignore[arg-type]
    if match.zeroes_absent_keys:
        out = b.where(_has_no_keys(b, match, call), 0.0, out)
    index = tuple(position_in(group) for group in rows)
    return Emitted(call, Read(out, (*index, match.feature)), Read(lse, index) if lse else None)


def _corrected(b: Builder, match: Attention, out: Node, lse: Any, layout: Layout) -> Node:
    corrections = match.corrections
    if corrections.need_lse:
        lse = b.call(
            aten.mul.Tensor, b.call(aten.unsqueeze.default, _column(b, lse, 0), 2), math.log(2)
        )
    levels = [lse]  # the weights are NaN where one of these is NaN or too high
    if corrections.sink is not None:
        levels.append(sink := b.evaluate(float32(corrections.sink), layout))
        margin = b.call(aten.sub.Tensor, lse, sink)
        if corrections.guards_sink:
            is_empty = b.call(aten.eq.Scalar, lse, -math.inf)
            if not corrections.guards_nan_sink:
                is_number = b.call(aten.eq.Tensor, sink, sink)
                is_empty = b.call(aten.logical_and.default, is_empty, is_number)
            margin = b.where(is_empty, -math.inf, margin)
        out = b.call(aten.mul.Tensor, out, b.call(aten.sigmoid.default, margin))
    limit = math.inf
    if corrections.overflows_in is not None:
        limit = math.log(torch.finfo(corrections.overflows_in).max)
        out = b.where(b.call(aten.gt.Scalar, lse, limit), math.nan, out)
    for level in levels if corrections.clears_nan else ():
        out = b.where(b.call(aten.lt.Scalar, level, limit), out, 0.0)
    if corrections.rows_kept:
        out = b.where(b.evaluate(as_term(ZERO, corrections.rows_kept), layout), out, 0.0)
    return out


def _value_bias(b: Builder, match: Attention, bias: ValueBias, layout: Layout) -> Node:
    assert match.operands.values.projection is not None
    values = bias_of(b, match, match.operands.values.projection)
    if bias.factor != Factor():
        values = b.call(aten.mul.Tensor, values, b.evaluate(bias.factor.term, layout))
    if bias.visible is None:
        return values
    visible = b.evaluate(bias.visible, [*match.rows, match.key])
    return b.where(b.call(aten.any.dim, visible, 2, True), values, 0.0)


def _has_no_keys(b: Builder, match: Attention, call: Any) -> Node:
    """`[tokens, 1, 1]`. A product over an empty slice is zero; a mask over all keys gives NaN."""
    requests, tokens = extent_of(match.batch), extent_of(match.rows[0])
    counts = cut_lengths(b, match)
    if call.kv_stops is not None:
        starts = b.narrow(call.kv_indptr, 0, 0, requests)
        counts.append(b.call(aten.sub.Tensor, call.kv_stops, starts))
    if not counts:
        counts.append(b.evaluate(Position(extent_of(match.key), torch.int64), [match.batch], True))
    fewest = functools.reduce(functools.partial(b.call, aten.minimum.default), counts)
    empty = b.reshape(b.call(aten.le.Scalar, fewest, 0), [requests, 1])
    if call.qo_indptr is None:
        return b.reshape(b.expand(empty, [requests, extent_of(match.tokens)]), [tokens, 1, 1])
    first, after = (
        b.reshape(b.narrow(call.qo_indptr, 0, n, requests), [requests, 1]) for n in (0, 1)
    )
    token = b.arange(tokens)
    for owns in (b.call(aten.ge.Tensor, token, first), b.call(aten.lt.Tensor, token, after)):
        empty = b.call(aten.logical_and.default, empty, owns)
    return b.reshape(b.call(aten.any.dim, empty, 0), [tokens, 1, 1])


def in_place_of(b: Builder, read: Read, original: Read) -> Node:
    """The elements of `read`, laid out like the node that `original` reads whole."""
    layout = [axes_of(index) for index in original.index]
    return b.like(b.arrange(read, layout, expand=True), original.node)


def _column(b: Builder, statistics: Node, column: int) -> Node:
    is_alone = value_of(statistics).ndim == 2
    return statistics if is_alone else b.call(aten.select.int, statistics, 2, column)


def statistic(b: Builder, match: Attention, base2: Read, wanted: Statistic) -> Read:
    lse = _column(b, base2.node, int(wanted.is_largest))
    if wanted.with_sink:
        assert match.corrections.sink is not None
        sink = b.evaluate(float32(match.corrections.sink), match.rows)
        if wanted.is_largest:
            lse = b.call(aten.maximum.default, lse, sink)
        else:
            lse = b.inline(torch.logaddexp2, lse, b.call(aten.mul.Tensor, sink, 1 / math.log(2)))
    node = lse
    if not math.isclose(wanted.times, 1.0, rel_tol=1e-7):
        node = b.call(aten.mul.Tensor, node, wanted.times)
    if wanted.plus:
        node = b.call(aten.add.Tensor, node, wanted.plus)
    if wanted.if_empty != wanted.times * -math.inf:
        node = b.where(b.call(aten.eq.Scalar, lse, -math.inf), wanted.if_empty, node)
    return Read(node, base2.index).at(dict(wanted.rows))
