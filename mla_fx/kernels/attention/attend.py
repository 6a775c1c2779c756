"""The attention kernel: an online softmax over tiles of keys, for every variant and GPU."""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.formats import decode_e8m0, unpack
from mla_fx.kernels.attention.schedule import Keys, Share, has_bad_page
from mla_fx.kernels.attention.softmax import (
    advance_softmax,
    begin_softmax,
    masked_logits,
    read_rows,
    score_factor,
    visible_keys,
)
from mla_fx.kernels.attention.tiles import (
    find_slots,
    join_planes,
    look_up,
    query_planes,
    read_block_scales,
    read_queries,
    read_scales,
    words_of_chunk,
)
from mla_fx.kernels.attention.work import SCAN_BLOCK, for_each_share, write_share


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
def _add_scores(
    scores: tl.tensor, queries: tl.tuple, planes: tl.tuple, v: tl.constexpr
) -> tl.tensor:
    for i in tl.static_range(len(planes)):
        scores = tl.dot(queries[i], planes[i].T, scores, input_precision=v.dot_precision)
    return scores


@triton.jit
def _attend(a: Arguments, share: Share, keys: Keys, scan: tl.tensor, v: tl.constexpr) -> bool:
    request = share.request
    rows = read_rows(a, share, tl.arange(0, v.rows), v)
    columns = tl.arange(0, v.chunk_columns)
    chunks = read_queries(a, rows, columns, tl.arange(0, v.rope_columns), v)
    queries, factor = query_planes(chunks, rows, v)
    q_latent, q_rope = queries[: v.chunks * v.planes], queries[v.chunks * v.planes :]
    factor = score_factor(a, rows, factor)
    spoiled = has_bad_page(a, share, keys, scan, v)
    zeros = tl.zeros([v.rows, v.keys], tl.float32)
    softmax = begin_softmax(a, zeros, tl.full([v.rows], 1.0, tl.float32), v)
    sums: tl.tuple = [tl.zeros(q.shape, tl.float32) for q in q_latent]

    for step in tl.range(keys.first, keys.end, v.keys, num_stages=v.stages):
        first_key = tl.multiple_of(tl.cast(step, tl.int32), v.keys)
        offsets = tl.arange(0, v.keys)
        key = first_key + offsets
        mask = visible_keys(a, request, rows, key, keys, v)
        looked_up = look_up(a, request, keys, first_key, offsets, v)
        slots, seen = find_slots(a, keys, first_key, offsets, looked_up, v)
        if v.windows or v.bias_by_row:
            seen = tl.max(mask[0].to(tl.int32), 0) > 0
        latent: tl.tuple = ()
        rope: tl.tuple = ()
        for i in tl.static_range(v.chunks):
            latent += _read_chunk(a, slots, seen, i, v)
        if v.rope_width > 0:
            rope = _read_chunk(a, slots, seen, v.chunks, v)
        scale, rope_scale = read_scales(a, slots, seen, v)

        scores = _add_scores(zeros, q_rope, rope, v)
        if v.one_scale:
            scores = _add_scores(scores, q_latent, latent, v) * scale
        else:
            scores = _add_scores(zeros, q_latent, latent, v) * scale + scores * rope_scale
        logits = masked_logits(a, request, rows, key, keys, scores * factor[:, None], mask, v)
        softmax, weights, decay = advance_softmax(softmax, logits, scale, v)
        new_sums: tl.tuple = ()
        for i in tl.static_range(len(latent)):
            decayed = sums[i] * decay[:, None]
            new_sums += (tl.dot(weights, latent[i], decayed, input_precision=v.dot_precision),)
        sums = new_sums

    total = tl.where(spoiled, float("nan"), tl.sum(softmax.totals, 1))
    result = softmax.top, total, softmax.unit
    write_share(a, share, join_planes(sums, v), result, tl.arange(0, v.rows), columns, v)
    return True


@triton.jit
def attention_kernel(a: Arguments, v: tl.constexpr) -> None:
    for_each_share(_attend, a, tl.arange(0, SCAN_BLOCK), v)
