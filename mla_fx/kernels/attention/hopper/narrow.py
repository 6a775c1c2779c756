"""16 rows, where waiting for the cache or unpacking it is the limit.

wgmma wants 64 rows, so the scores are computed transposed. They then pass through shared memory to
a layout in which no row spans two warps, so the softmax needs no barrier.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.hopper.scales import (
    fetch_scales,
    look_up_scales,
    share_bias,
    share_scales,
    take_bias,
    take_scale,
    unpack_chunk,
)
from mla_fx.kernels.attention.hopper.staging import (
    across,
    allocate,
    allocate_tiles,
    down,
    fetch_queries,
    look_up_tile,
    product_layout,
    refill,
    stage_queries,
    unknown_zero,
    write_chunks,
)
from mla_fx.kernels.attention.schedule import WorkItem, has_bad_page
from mla_fx.kernels.attention.softmax import (
    Rows,
    advance_softmax,
    begin_softmax,
    masked_logits,
    read_bias,
    read_rows,
    score_factor,
)
from mla_fx.kernels.attention.tiles import first_key_of, join_planes, key_bias, tiles_of
from mla_fx.kernels.common.renames import barrier

TRANSPOSED = gl.constexpr(product_layout(16, 4))
UPRIGHT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8]))
BY_ROW = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))


class Shared(NamedTuple):
    queries: Any
    planes: Any  # of an MXFP4 tile, which costs more to unpack twice than to keep
    scores: Any
    weights: Any
    decay: Any


@gluon.jit
def _allocate(queries: gl.tuple, v: gl.constexpr) -> Shared:
    planes: gl.tuple = ()
    if v.latent.bits == 4:
        for _ in gl.static_range(v.chunks * v.planes):
            planes += (allocate(v.dot_dtype, 1, v.keys, v.chunk_words),)
    scores = gl.allocate_shared_memory(
        gl.float32, [v.rows, v.keys], gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    )
    decay = gl.allocate_shared_memory(gl.float32, [v.rows], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Shared(queries, planes, scores, allocate(v.dot_dtype, 1, v.rows, v.keys), decay)


@gluon.jit
def _read_words(buffer: gl.shared_memory_descriptor) -> gl.tensor:
    return buffer.load(gl.DotOperandLayout(0, TRANSPOSED, 2))


@gluon.jit
def _score(
    a: Arguments, tile: gl.tuple, scales: gl.tuple, shared: Shared, zero: gl.tensor, v: gl.constexpr
) -> gl.tensor:
    """The chunks of an MXFP4 tile are in registers already."""
    zeros = gl.zeros([v.keys, v.rows], gl.float32, TRANSPOSED)
    total = hopper.warpgroup_mma_init(zeros)
    # Reading a chunk ahead gains FP8 3% with a scale for each token, and loses 2% without.
    AHEAD: gl.constexpr = v.latent.group == "token" and v.latent.bits <= 8
    if AHEAD:
        following = _read_words(tile[0])
    for chunk in gl.static_range(len(tile)):
        if chunk == v.chunks and not v.one_scale:
            latent = hopper.warpgroup_mma_wait(0, (total,))
            total = hopper.warpgroup_mma_init(zeros)
        if v.latent.bits > 8:
            planes = (tile[chunk],)
        elif AHEAD:
            words = following
            if chunk + 1 < len(tile):
                following = _read_words(tile[chunk + 1])
            planes = unpack_chunk(a, words, scales, chunk, v)
        else:
            words = tile[chunk] if v.latent.bits == 4 else _read_words(tile[chunk])
            planes = unpack_chunk(a, words, scales, chunk, v)
        for i in gl.static_range(len(planes)):
            if chunk < v.chunks and v.latent.bits == 4:
                shared.planes[chunk * v.planes + i].index(0).store(planes[i])
            query = shared.queries[chunk * v.planes + i].index(zero).permute((1, 0))
            total = hopper.warpgroup_mma(planes[i], query, total, is_async=True)
            if v.latent.bits <= 8:  # frees the registers of the plane before
                total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (total,)))
    scores = hopper.warpgroup_mma_wait(0, (total,)).T
    layout: gl.constexpr = scores.type.layout
    scale = take_scale(scales[0], layout, v.latent.group)
    if v.one_scale:
        scores *= scale
    else:
        scores = latent.T * scale + scores * take_scale(scales[1], layout, v.rope.group)
    if v.shifted:
        scores += scores * 0  # minus infinity would hide a key, where NaN shows the overflow
    return scores


@gluon.jit
def _add_tile(
    a: Arguments, sums: gl.tuple, tile: gl.tuple, scales: gl.tuple, shared: Shared, v: gl.constexpr
) -> gl.tuple:
    decay = shared.decay.load(gl.SliceLayout(1, UPRIGHT))[:, None]
    weights = shared.weights.index(0).load(gl.DotOperandLayout(0, UPRIGHT, 2))
    added: gl.tuple = ()
    for chunk in gl.static_range(v.chunks):
        words = tile[chunk].load(gl.DotOperandLayout(1, UPRIGHT, 2))
        planes = unpack_chunk(a, words, scales, chunk, v, False)
        for i in gl.static_range(v.planes):
            added += (mma_v2(weights, planes[i], sums[chunk * v.planes + i] * decay),)
    return added


@gluon.jit
def _start_adding_planes(sums: gl.tuple, shared: Shared, zero: gl.tensor) -> gl.tuple:
    hopper.fence_async_shared()
    barrier()
    decay = shared.decay.load(gl.SliceLayout(0, TRANSPOSED))[None, :]
    sums = [x * decay for x in sums]
    weights = shared.weights.index(zero).permute((1, 0))
    pending: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        plane = shared.planes[i].index(zero).permute((1, 0))
        pending += (hopper.warpgroup_mma(plane, weights, sums[i], is_async=True),)
    return pending


@gluon.jit
def _await_sums(pending: gl.tuple, shared: Shared) -> gl.tuple:
    # Naming the operands keeps their memory from being reused while the products read it.
    sums = hopper.warpgroup_mma_wait(0, pending + shared.planes + (shared.weights,))[: len(pending)]
    barrier()
    return sums


@gluon.jit
def _no_sums(v: gl.constexpr) -> gl.tuple:
    WORDS: gl.constexpr = v.chunk_words
    if v.latent.bits == 4:
        zeros = (gl.zeros([WORDS, v.rows], gl.float32, TRANSPOSED),) * (v.chunks * v.planes)
        # The wait pins them to registers. Else ptxas moves them later, and serialises all products.
        # The fence is for ptxas too: it may crash on a wait that no wgmma instruction precedes.
        fence: gl.constexpr = "wgmma.fence.sync.aligned; mov.b32 $0, 0;"
        gl.inline_asm_elementwise(fence, "=r", [], gl.int32, False, 1)
        sums = [hopper.warpgroup_mma_init(x) for x in hopper.warpgroup_mma_wait(0, zeros)]
    else:
        sums = (gl.zeros([v.rows, WORDS], gl.float32, UPRIGHT),) * (v.chunks * v.planes)
    return sums


@gluon.jit
def _fetch_bias(
    a: Arguments, item: WorkItem, rows: Rows, step: gl.tensor, looked_up: gl.tuple, v: gl.constexpr
) -> gl.tensor:
    tile = first_key_of(item, step, v), across(v.keys, BY_ROW)
    return read_bias(a, item, rows, tile, v) if v.bias_by_row else key_bias(item, looked_up, v)


@gluon.jit
def attend(a: Arguments, item: WorkItem, scan: gl.tensor, v: gl.constexpr) -> gl.tensor:
    first = gl.to_tensor(0)
    tiles = allocate_tiles(v.stages, v)
    # Loads return in order. So each small one starts before the copy that would hold it up.
    first_slots: gl.tuple = ()
    for i in gl.static_range(v.stages + 1):
        first_slots += (look_up_tile(a, item, i, v),)
    first_scale_slots = look_up_scales(a, item, 0, v)
    scale_slots = look_up_scales(a, item, 1, v)
    rows = read_rows(a, item, down(v.rows, BY_ROW), v)
    zeros = gl.zeros([v.rows, v.keys], gl.float32, BY_ROW)
    ones = gl.full([v.rows], 1.0, gl.float32, gl.SliceLayout(1, BY_ROW))
    softmax = begin_softmax(a, zeros, ones, v)
    loaded = fetch_queries(a, item, v)
    fetched = fetch_scales(a, item, first, first_scale_slots, v)
    next_bias = _fetch_bias(a, item, rows, first, first_scale_slots, v)
    refill(a, item, first, first_slots[0], tiles, v)
    queries, factor = stage_queries(loaded, v)
    if v.stages == 2:
        refill(a, item, first + 1, first_slots[1], tiles, v)
    spoiled = has_bad_page(a, item, scan, v)

    shared = _allocate(queries, v)
    factor = score_factor(a, rows, gl.convert_layout(factor, gl.SliceLayout(1, BY_ROW)))
    sums = _no_sums(v)
    next_slots = first_slots[v.stages]

    for step in range(tiles_of(item, v)):
        first_key = first_key_of(item, step, v)
        zero = unknown_zero(first_key)
        scales, bias = share_scales(fetched, v), share_bias(next_bias, v)
        if v.latent.bits > 8:  # for wgmma; it would wait for the loads below, too
            hopper.async_copy.wait_group(v.stages - 1)
            hopper.fence_async_shared()
        fetched = fetch_scales(a, item, step + 1, scale_slots, v)
        next_bias = _fetch_bias(a, item, rows, step + 1, scale_slots, v)
        scale_slots = look_up_scales(a, item, step + 2, v)
        slots, next_slots = next_slots, look_up_tile(a, item, step + v.stages + 1, v)
        if v.latent.bits <= 8:
            hopper.async_copy.wait_group(v.stages - 1)
        barrier()
        stage = step % v.stages + (zero if v.latent.bits > 8 else 0)
        tile = [buffer.index(stage) for buffer in tiles]
        if v.latent.bits == 4:
            tile = [_read_words(buffer) for buffer in tile]
            barrier()
            refill(a, item, step + v.stages, slots, tiles, v)
            sums_so_far = _await_sums(sums, shared)
        shared.scores.store(_score(a, tile, scales, shared, zero, v))

        tile_keys = first_key, across(v.keys, BY_ROW)
        bias = take_bias(bias, BY_ROW, v)
        scores = shared.scores.load(BY_ROW) * factor[:, None]
        logits = masked_logits(a, item, rows, tile_keys, scores, bias, True, v)
        scale = take_scale(scales[0], BY_ROW, v.latent.group)
        softmax, weights, decay = advance_softmax(softmax, logits, scale, v)
        shared.weights.index(0).store(weights)
        shared.decay.store(decay)

        if v.latent.bits == 4:
            sums = _start_adding_planes(sums_so_far, shared, zero)
        else:
            sums = _add_tile(a, sums, tile, scales, shared, v)
            barrier()
            refill(a, item, step + v.stages, slots, tiles, v)

    if v.latent.bits == 4:
        sums = [x.T for x in _await_sums(sums, shared)]
    chunks = join_planes(sums, v.planes)
    total = gl.where(spoiled, float("nan"), gl.sum(softmax.totals, 1))
    return write_chunks(a, item, chunks, (softmax.top, total, softmax.value_scale), v)
