"""The attention kernel: an online softmax over tiles of keys, for every variant and GPU."""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.planes import block_scales, unpack
from mla_fx.kernels.attention.schedule import WorkItem, has_bad_page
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
    Slots,
    find_slots,
    first_key_of,
    join_planes,
    look_up,
    query_planes,
    read_block_scales,
    read_queries,
    read_scales,
    tiles_of,
    words_of_chunk,
)
from mla_fx.kernels.attention.work import SCAN_BLOCK, for_each_item, sums_stand, write_item


@triton.jit
def _read_chunk(a: Arguments, slots: Slots, chunk: tl.constexpr, v: tl.constexpr) -> tl.tuple:
    COLUMNS: tl.constexpr = v.rope_columns if chunk == v.chunks else v.chunk_columns
    WORDS: tl.constexpr = v.rope_words if chunk == v.chunks else v.chunk_words
    FORMAT: tl.constexpr = v.rope if chunk == v.chunks else v.latent
    pointers, mask = words_of_chunk(a, slots, tl.arange(0, WORDS), chunk, v)
    words = tl.load(pointers, mask, 0)
    scales = words
    if FORMAT.block > 0:
        BLOCKS: tl.constexpr = COLUMNS // FORMAT.block
        scales = read_block_scales(a, slots, tl.arange(0, BLOCKS), chunk, v)
        scales = block_scales(scales, slots.seen, v)[:, :, None]
        scales = tl.broadcast_to(scales, (v.keys, BLOCKS, WORDS // BLOCKS)).reshape(words.shape)
    return unpack(a, words, scales, FORMAT, v)


@triton.jit
def _read_bias(a: Arguments, item: WorkItem, tile: tl.tuple, v: tl.constexpr) -> tl.tensor:
    GROUPS: tl.constexpr = v.rows // v.bias_group
    rows = read_rows(a, item, tl.arange(0, GROUPS) * v.bias_group, v)
    bias = read_bias(a, item, rows, tile, v)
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
def _attend(a: Arguments, item: WorkItem, scan: tl.tensor, v: tl.constexpr) -> tl.tensor:
    rows = read_rows(a, item, tl.arange(0, v.rows), v)
    columns = tl.arange(0, v.chunk_columns)
    chunks = read_queries(a, rows, columns, tl.arange(0, v.rope_columns), v)
    queries, factor = query_planes(chunks, rows, v)
    q_latent, q_rope = queries[: v.chunks * v.planes], queries[v.chunks * v.planes :]
    factor = score_factor(a, rows, factor)[:, None]
    common = common_range(rows, item, v)
    spoiled = has_bad_page(a, item, scan, v)
    zeros = tl.zeros([v.rows, v.keys], tl.float32)
    softmax = begin_softmax(a, zeros, tl.full([v.rows], 1.0, tl.float32), v)
    sums: tl.tuple = [tl.zeros(q.shape, tl.float32) for q in q_latent]

    # Triton 3.9 vectorises the loads only if this counts from 0. If it could make no step, ptxas
    # would serialise the wgmma instructions.
    steps = tl.maximum(tiles_of(item, v), 1)
    # Hoisted, the wgmma descriptors of the queries would spill. Converted queries have none.
    NO_HOISTING: tl.constexpr = v.unchained and v.latent.bits > 8 and v.query.bits > 8
    for step in tl.range(steps, num_stages=v.stages, disable_licm=NO_HOISTING):
        tile = first_key_of(item, step, v), tl.arange(0, v.keys)
        bias = _read_bias(a, item, tile, v)
        slots = find_slots(a, item, tile, look_up(a, item, tile, v), v)
        latent: tl.tuple = ()
        rope: tl.tuple = ()
        for i in tl.static_range(v.chunks):
            latent += _read_chunk(a, slots, i, v)
        if v.rope_width > 0:
            rope = _read_chunk(a, slots, v.chunks, v)
        scale, rope_scale = read_scales(a, slots, v)

        scores = _add_scores(
            zeros, q_rope, rope, factor * (scale if v.one_scale else rope_scale), v
        )
        scores = _add_scores(scores, q_latent, latent, factor * scale, v)
        at_edge = crosses(common, tile[0], v) if v.unchained else True
        logits = masked_logits(a, item, rows, tile, scores, bias, at_edge, v)
        softmax, weights, decay = advance_softmax(softmax, logits, scale, v)
        new_sums: tl.tuple = ()
        for i in tl.static_range(len(latent)):
            decayed = sums[i] * decay[:, None]
            new_sums += (tl.dot(weights, latent[i], decayed, input_precision=v.dot_precision),)
        sums = new_sums

    total = tl.where(spoiled, float("nan"), tl.sum(softmax.totals, 1))
    result = softmax.top, total, softmax.value_scale
    write_item(a, item, join_planes(sums, v.planes), result, tl.arange(0, v.rows), columns, v)
    return sums_stand(sums, v)


@triton.jit
def attention_kernel(a: Arguments, v: tl.constexpr) -> None:
    for_each_item(_attend, a, tl.arange(0, SCAN_BLOCK), v)
