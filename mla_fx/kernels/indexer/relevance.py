"""The indexer's relevance. A CTA keeps the probes of a few tokens, and walks a span of keys.

Keys are the rows of the product and heads its columns, so the sum over heads stays within a warp.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from mla_fx.kernels.common.unpack import decode_e4m3
from mla_fx.ops.indexer import SWAMPING

_SWAMPING = tl.constexpr(SWAMPING)
_SCANNED = tl.constexpr(512)  # keys a step, where there is no product


class Strided(NamedTuple):
    """A tensor as [batch, tokens, heads or keys]. The stride of a missing dimension is 0."""

    pointer: Any
    batch: Any
    token: Any
    inner: Any


class Arguments(NamedTuple):
    """The tensors of an `IndexerCall`, each `Strided` (all None if absent), and then the rest."""

    probes: Any
    keys: Any
    weights: Any
    probe_scales: Any
    key_scales: Any
    key_weights: Any
    starts: Any
    ends: Any
    visible: Any
    bias: Any
    out: Any
    tokens: Any
    length: Any
    span: Any
    fill: Any


@triton.jit
def relevance_kernel(a: Arguments, V: tl.constexpr) -> None:
    """`V` is a `Variant`."""
    blocks = tl.cdiv(a.tokens, V.tokens)
    request = (tl.program_id(0) // blocks).to(tl.int64)
    first_token = tl.program_id(0) % blocks * V.tokens
    token = first_token + tl.arange(0, V.tokens)[None, :]
    begin = tl.program_id(1) * a.span
    stop = tl.minimum(begin + a.span, a.length)
    pdl_wait(V.cuda_arch)
    pdl_launch_dependents(V.cuda_arch)
    starts = _limit(a, a.starts, request, token, begin, begin, stop)
    ends = _limit(a, a.ends, request, token, stop, begin, stop)
    rows = request, token, starts, ends
    first, last = _needed_keys(a, rows, begin, stop)
    first = first // V.keys * V.keys
    if first < last:
        probes, weights = _probes(a, request, first_token, V)
        for start in range(first, last, V.keys):
            key = start + tl.arange(0, V.keys)[:, None]
            total = _relevance(a, request, tl.minimum(key, a.length - 1), probes, weights, V)
            _store(a, rows, key, key < last, total)
    for start in range(begin, stop, _SCANNED):
        if (start < first) | (tl.minimum(start + _SCANNED, stop) > last):
            hidden = start + tl.arange(0, _SCANNED)[:, None]
            is_left = (hidden < stop) & ((hidden < first) | (hidden >= last))
            _store(a, rows, hidden, is_left, tl.zeros([_SCANNED, V.tokens], tl.float32))


@triton.jit
def _at(tensor: Strided, request: tl.tensor, token: tl.tensor, inner: tl.tensor) -> tl.tensor:
    return tensor.pointer + request * tensor.batch + token * tensor.token + inner * tensor.inner


@triton.jit
def _limit(
    a: Arguments,
    limits: Strided,
    request: tl.tensor,
    token: tl.tensor,
    default: tl.tensor,
    begin: tl.tensor,
    stop: tl.tensor,
) -> tl.tensor:
    limit = default + tl.zeros_like(token)
    if limits.pointer is not None:
        given = tl.load(_at(limits, request, tl.minimum(token, a.tokens - 1), 0))
        limit = tl.minimum(tl.maximum(given, begin), stop).to(tl.int32)
    return limit


@triton.jit
def _mask(a: Arguments, rows: tl.tuple, key: tl.tensor) -> tl.tuple:
    """Whether each [key, token] is shown, and its bias. The rows of both are dense."""
    request, token, starts, ends = rows
    shown = (token < a.tokens) & (key >= starts) & (key < ends)
    bias = tl.zeros(shown.shape, tl.float32)
    if a.bias.pointer is not None:
        bias = tl.load(_at(a.bias, request, token, 0) + key, shown, 0.0).to(tl.float32)
    if a.visible.pointer is not None:
        shown &= tl.load(_at(a.visible, request, token, 0) + key, shown, 0) != 0
    return shown, bias


@triton.jit
def _needed_keys(a: Arguments, rows: tl.tuple, begin: tl.tensor, stop: tl.tensor) -> tl.tuple:
    """The first key of the span whose relevance counts for some token, and the end of such keys."""
    _, _, starts, ends = rows
    first = tl.min(tl.where(starts < ends, starts, stop))
    last = tl.max(tl.where(starts < ends, ends, begin))
    if a.visible.pointer is not None or a.bias.pointer is not None:
        firsts = stop + tl.zeros([_SCANNED, starts.shape[1]], tl.int32)
        lasts = begin + tl.zeros_like(firsts)
        for start in range(first, last, _SCANNED):
            key = start + tl.arange(0, _SCANNED)[:, None]
            shown, bias = _mask(a, rows, key)
            counts = tl.where(bias <= _SWAMPING, False, shown)
            firsts = tl.where(counts, tl.minimum(firsts, key), firsts)
            lasts = tl.where(counts, key + 1, lasts)
        first, last = tl.min(firsts), tl.max(lasts)
    return first, last


@triton.jit
def _operand(rows: tl.tensor, element: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """The rows at these addresses, in the type of the product, which holds them exactly."""
    column = tl.arange(0, V.padded_width)[None, :]
    if V.width == V.padded_width:
        stored = tl.load(rows + column)
    else:
        stored = tl.load(rows + column, column < V.width, 0)
    if element == "float8_e4m3fn" and V.cuda_arch >= 89:
        stored = stored.to(tl.float8e4nv, bitcast=True)
        if V.product != "fp8e4nv":
            stored = stored.to(tl.float16)
    elif stored.dtype == tl.uint8:
        stored = decode_e4m3(stored, element)
    return stored.to(tl.dtype(V.product))


@triton.jit
def _probes(a: Arguments, request: tl.tensor, first_token: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """[width, tokens * heads], and their weights. Padding repeats the last token or head."""
    column = tl.arange(0, V.tokens * V.padded_heads)
    token = tl.minimum(first_token + column // V.padded_heads, a.tokens - 1)
    head = tl.minimum(column % V.padded_heads, V.heads - 1)
    probes = _operand(_at(a.probes, request, token, head)[:, None], V.probe_element, V)
    weights = tl.load(_at(a.weights, request, token, head)).to(tl.float32)
    if a.probe_scales.pointer is not None:  # relu(s * x) is |s| * relu(sign(s) * x)
        scales = tl.load(_at(a.probe_scales, request, token, head)).to(tl.float32)
        probes = tl.where(scales[:, None] < 0, -probes, probes)
        weights *= tl.abs(scales)
    return probes.T, weights[None, :]


@triton.jit
def _relevance(
    a: Arguments,
    request: tl.tensor,
    key: tl.tensor,
    probes: tl.tensor,
    weights: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """[keys, tokens]."""
    keys = _operand(_at(a.keys, request, 0, key), V.key_element, V)
    scores = tl.dot(keys, probes, input_precision=V.input_precision)
    if a.key_scales.pointer is not None:
        scores *= tl.load(_at(a.key_scales, request, 0, key)).to(tl.float32)
    terms = tl.maximum(scores, 0.0, propagate_nan=tl.PropagateNan.ALL) * weights
    if V.heads < V.padded_heads:
        is_head = tl.arange(0, V.tokens * V.padded_heads) % V.padded_heads < V.heads
        terms = tl.where(is_head[None, :], terms, 0.0)
    total = tl.sum(terms.reshape(V.keys, V.tokens, V.padded_heads), 2)
    if a.key_weights.pointer is not None:
        total *= tl.load(_at(a.key_weights, request, 0, key)).to(tl.float32)
    return total


@triton.jit
def _store(
    a: Arguments, rows: tl.tuple, key: tl.tensor, wanted: tl.tensor, total: tl.tensor
) -> None:
    request, token, _, _ = rows
    shown, bias = _mask(a, rows, key)
    if a.bias.pointer is not None:
        total = tl.where(bias <= _SWAMPING, bias, total + bias)
    out = a.out + (request * a.tokens + token) * a.length + key
    tl.store(out, tl.where(shown, total, a.fill), wanted & (token < a.tokens))
