"""64 rows over a quantized cache. Each word is unpacked once, for both products."""

# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.hopper.scales import (
    fetch_scales,
    look_up_scales,
    share_scales,
    take_scale,
    unpack_chunk,
)
from mla_fx.kernels.attention.hopper.staging import (
    across,
    allocate_tiles,
    down,
    fetch_queries,
    finish,
    in_buffer,
    look_up_tile,
    product_layout,
    refill,
    row_layout,
    scan_offsets,
    stage_queries,
    unknown_zero,
)
from mla_fx.kernels.attention.schedule import Keys, WorkItem, has_bad_page
from mla_fx.kernels.attention.softmax import (
    advance_softmax,
    begin_softmax,
    masked_logits,
    read_bias,
    read_rows,
    score_factor,
)
from mla_fx.kernels.attention.tiles import first_key_of
from mla_fx.kernels.attention.work import for_each_item
from mla_fx.kernels.common.renames import barrier


@gluon.jit
def _zeros(columns: gl.constexpr, v: gl.constexpr) -> gl.tensor:
    return gl.zeros([v.rows, columns], gl.float32, product_layout(columns, v.warps))


@gluon.jit
def _look_up(
    a: Arguments, item: WorkItem, keys: Keys, step: gl.tensor, v: gl.constexpr
) -> gl.tuple:
    return look_up_tile(a, item, keys, step, v), look_up_scales(a, item, keys, step, v)


@gluon.jit
def _fetch_tile(
    a: Arguments,
    item: WorkItem,
    keys: Keys,
    step: gl.tensor,
    looked_up: gl.tuple,
    buffers: gl.tuple,
    v: gl.constexpr,
) -> gl.tuple:
    """Starts the loads of a tile's words and scales, and of the following tile's pages."""
    barrier()  # every warp has taken the last tile's words out of the buffers
    refill(a, keys, step, looked_up[0], buffers, v)
    scales = fetch_scales(a, keys, step, looked_up[1], v)
    return _look_up(a, item, keys, step + 1, v), scales


@gluon.jit
def _score_chunk(
    scores: gl.tensor, queries: gl.tuple, planes: gl.tuple, zero: gl.tensor
) -> gl.tuple:
    """Starts the products, and also returns the planes in shared memory."""
    kept = [in_buffer(plane).index(zero) for plane in planes]
    hopper.fence_async_shared()
    barrier()
    for i in gl.static_range(len(kept)):
        right = kept[i].permute((1, 0))
        scores = hopper.warpgroup_mma(queries[i].index(zero), right, scores, is_async=True)
    return scores, kept


@gluon.jit
def _add_values(
    sums: gl.tuple, decay: gl.tensor, weights: gl.tensor, planes: gl.tuple, zero: gl.tensor
) -> gl.tuple:
    weights = in_buffer(weights).index(zero)
    hopper.fence_async_shared()
    barrier()
    decay = gl.convert_layout(decay, gl.SliceLayout(1, sums[0].type.layout))[:, None]
    pending: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        pending += (hopper.warpgroup_mma(weights, planes[i], sums[i] * decay, is_async=True),)
    # Naming the operands keeps their memory from being reused while the products read it.
    return hopper.warpgroup_mma_wait(0, pending + planes + (weights,))[: len(sums)]


@gluon.jit
def _attend(
    a: Arguments, item: WorkItem, keys: Keys, scan: gl.tensor, v: gl.constexpr
) -> gl.tensor:
    request = item.request
    buffers = allocate_tiles(gl.uint16, 1, v)
    looked_up = _look_up(a, item, keys, 0, v)
    looked_up, fetched = _fetch_tile(a, item, keys, gl.to_tensor(0), looked_up, buffers, v)
    queries, factor = stage_queries(fetch_queries(a, item, v), v)
    spoiled = has_bad_page(a, item, keys, scan, v)

    zeros = _zeros(v.keys, v)
    SCORES: gl.constexpr = zeros.type.layout
    rows = read_rows(a, item, down(v.rows, SCORES), v)
    factor = score_factor(a, rows, gl.convert_layout(factor, gl.SliceLayout(1, SCORES)))
    softmax = begin_softmax(a, zeros, gl.full_like(factor, 1.0), v)
    sums = (_zeros(v.chunk_columns // v.planes, v),) * (v.chunks * v.planes)

    for step in range(gl.cdiv(keys.end - keys.first, v.keys)):
        first_key = first_key_of(keys, step, v)
        zero = unknown_zero(first_key)
        scales = share_scales(fetched, v)
        hopper.async_copy.wait_group(0)
        barrier()
        words = [buffer.index(0).load(row_layout(v.keys, v.warps)) for buffer in buffers]

        latent = hopper.warpgroup_mma_init(zeros)
        rope = latent
        values: gl.tuple = ()
        ropes: gl.tuple = ()
        if v.rope_width > 0:
            planes = unpack_chunk(a, words[v.chunks], scales, v.chunks, v)
            rope, ropes = _score_chunk(rope, queries[v.chunks * v.planes :], planes, zero)
        if v.one_scale:
            latent = rope
        for i in gl.static_range(v.chunks):
            planes = unpack_chunk(a, words[i], scales, i, v)
            latent, kept = _score_chunk(latent, queries[i * v.planes :], planes, zero)
            values += kept
        # Not before: the fences above would wait for these loads.
        tile = first_key, across(v.keys, SCORES)
        bias = read_bias(a, request, rows, tile, keys, v)
        looked_up, fetched = _fetch_tile(a, item, keys, step + 1, looked_up, buffers, v)
        scale = take_scale(scales[0], SCORES, v.latent_scale)
        if v.one_scale:
            scores = hopper.warpgroup_mma_wait(0, (latent,) + values + ropes)[0] * scale
        else:
            latent, rope = hopper.warpgroup_mma_wait(0, (latent, rope) + values + ropes)[:2]
            scores = latent * scale + rope * take_scale(scales[1], SCORES, v.rope_scale)

        logits = masked_logits(
            a, request, rows, tile, keys, scores * factor[:, None], bias, True, v
        )
        softmax, weights, decay = advance_softmax(softmax, logits, scale, v)
        sums = _add_values(sums, decay, weights, values, zero)

    total = gl.where(spoiled, float("nan"), gl.sum(softmax.totals, 1))
    return finish(a, item, sums, (softmax.top, total, softmax.value_scale), v)


@gluon.jit
def quantized_attention_kernel(a: Arguments, v: gl.constexpr) -> None:
    for_each_item(_attend, a, scan_offsets(v), v)
