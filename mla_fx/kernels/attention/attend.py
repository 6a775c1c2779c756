"""The attention kernel: an online softmax over tiles of keys, for every variant and GPU."""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.formats import decode_e8m0, unpack
from mla_fx.kernels.attention.schedule import Keys, WorkItem, has_bad_page
from mla_fx.kernels.attention.softmax import (
    advance_softmax,
    begin_softmax,
    common_range,
    crosses,
    masked_logits,
    read_bias,
    read_rows,
    score_factor,
)
from mla_fx.kernels.attention.tiles import (
    find_slots,
    first_key_of,
    join_planes,
    look_up,
    query_planes,
    read_block_scales,
    read_queries,
    read_scales,
    words_of_chunk,
)
from mla_fx.kernels.attention.work import SCAN_BLOCK, for_each_item, sums_stand, write_item


@triton.jit
def _read_chunk(
    a: Arguments, slots: tl.tuple, seen: tl.tensor, chunk: tl.constexpr, v: tl.constexpr
) -> tl.tuple:
    COLUMNS: tl.constexpr = v.rope_columns if chunk == v.chunks else v.chunk_columns
    pointers, mask = words_of_chunk(a, slots, seen, tl.arange(0, COLUMNS // v.planes), chunk, v)
    words = tl.load(pointers, mask, 0)
    scales = words
    if v.cache_format == "mxfp4":
        BLOCKS: tl.constexpr = COLUMNS // 32
        scales = read_block_scales(a, slots, seen, tl.arange(0, BLOCKS), chunk, v)
        scales = decode_e8m0(scales, seen, v)[:, :, None]
        scales = tl.broadcast_to(scales, (v.keys, BLOCKS, 32 // v.planes)).reshape(words.shape)
    return unpack(a, words, scales, v)


@triton.jit
def _read_bias(
    a: Arguments, item: WorkItem, keys: Keys, tile: tl.tuple, v: tl.constexpr
) -> tl.tensor:
    GROUPS: tl.constexpr = v.rows // v.bias_group
    rows = read_rows(a, item, tl.arange(0, GROUPS) * v.bias_group, v)
    bias = read_bias(a, item.request, rows, tile, keys, v)
    if v.bias_group > 1:
        bias = tl.broadcast_to(bias[:, None, :], (GROUPS, v.bias_group, v.keys))
        bias = bias.reshape(v.rows, v.keys)
    return bias


@triton.jit
def _add_scores(
    scores: tl.tensor, queries: tl.tuple, planes: tl.tuple, factor: tl.tensor, v: tl.constexpr
) -> tl.tensor:
    if v.unchained:
        for i in tl.static_range(len(planes)):
            scores += tl.dot(queries[i], planes[i].T, input_precision=v.dot_precision) * factor
    else:
        sums = tl.zeros_like(scores)
        for i in tl.static_range(len(planes)):
            sums = tl.dot(queries[i], planes[i].T, sums, input_precision=v.dot_precision)
        scores += sums * factor
    return scores


@triton.jit
def _attend(
    a: Arguments, item: WorkItem, keys: Keys, scan: tl.tensor, v: tl.constexpr
) -> tl.tensor:
    request = item.request
    rows = read_rows(a, item, tl.arange(0, v.rows), v)
    columns = tl.arange(0, v.chunk_columns)
    chunks = read_queries(a, rows, columns, tl.arange(0, v.rope_columns), v)
    queries, factor = query_planes(chunks, rows, v)
    q_latent, q_rope = queries[: v.chunks * v.planes], queries[v.chunks * v.planes :]
    factor = score_factor(a, rows, factor)[:, None]
    common = common_range(rows, keys, v)
    spoiled = has_bad_page(a, item, keys, scan, v)
    zeros = tl.zeros([v.rows, v.keys], tl.float32)
    softmax = begin_softmax(a, zeros, tl.full([v.rows], 1.0, tl.float32), v)
    sums: tl.tuple = [tl.zeros(q.shape, tl.float32) for q in q_latent]

    # Triton 3.9 vectorises the loads only if this counts from 0. If it could make no step, ptxas
    # would serialise the wgmma instructions.
    steps = tl.maximum(tl.cdiv(keys.end - keys.first, v.keys), 1)
    # Hoisted, the wgmma descriptors of the queries would spill. Converted queries have none.
    NO_HOISTING: tl.constexpr = v.unchained and v.cache_format == "float" and v.q_format == "float"
    for step in tl.range(steps, num_stages=v.stages, disable_licm=NO_HOISTING):
        first_key, offsets = first_key_of(keys, step, v), tl.arange(0, v.keys)
        bias = _read_bias(a, item, keys, (first_key, offsets), v)
        looked_up = look_up(a, item, keys, first_key, offsets, v)
        slots, seen = find_slots(a, keys, first_key, offsets, looked_up, v)
        latent: tl.tuple = ()
        rope: tl.tuple = ()
        for i in tl.static_range(v.chunks):
            latent += _read_chunk(a, slots, seen, i, v)
        if v.rope_width > 0:
            rope = _read_chunk(a, slots, seen, v.chunks, v)
        scale, rope_scale = read_scales(a, slots, seen, v)

        scores = _add_scores(
            zeros, q_rope, rope, factor * (scale if v.one_scale else rope_scale), v
        )
        scores = _add_scores(scores, q_latent, latent, factor * scale, v)
        at_edge = crosses(common, first_key, v) if v.unchained else True
        logits = masked_logits(
            a, request, rows, (first_key, offsets), keys, scores, bias, at_edge, v
        )
        softmax, weights, decay = advance_softmax(softmax, logits, scale, v)
        new_sums: tl.tuple = ()
        for i in tl.static_range(len(latent)):
            decayed = sums[i] * decay[:, None]
            new_sums += (tl.dot(weights, latent[i], decayed, input_precision=v.dot_precision),)
        sums = new_sums

    total = tl.where(spoiled, float("nan"), tl.sum(softmax.totals, 1))
    result = softmax.top, total, softmax.value_scale
    write_item(a, item, join_planes(sums, v), result, tl.arange(0, v.rows), columns, v)
    return sums_stand(sums, v)


@triton.jit
def attention_kernel(a: Arguments, v: tl.constexpr) -> None:
    for_each_item(_attend, a, tl.arange(0, SCAN_BLOCK), v)
