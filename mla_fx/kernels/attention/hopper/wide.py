"""64 rows over a 16-bit cache, where the tensor cores are the limit.

One warp group scores a tile while two others add up the values of the one before, so the tensor
cores also work during the softmax. The two then refill that tile's buffer.
"""

# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.hopper.staging import (
    across,
    allocate,
    allocate_tiles,
    down,
    fetch_queries,
    finish,
    look_up_tile,
    product_layout,
    row_layout,
    scan_offsets,
    stage_queries,
    start_copy,
    unknown_zero,
)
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
from mla_fx.kernels.attention.tiles import find_slots, first_key_of, look_up, read_scales
from mla_fx.kernels.attention.work import for_each_item
from mla_fx.kernels.common.renames import barrier

SCORING_WARPS = gl.constexpr(4)
SCORING_REGISTERS = gl.constexpr(136)
# The barriers. Tile i lands on barrier i % 2.
WEIGHTS_READY = gl.constexpr(2)
WEIGHTS_USED = gl.constexpr(3)


class Shared(NamedTuple):
    tiles: Any  # for each chunk, two tiles
    weights: Any
    by_row: Any  # the decay at each step; at the end the softmax's top, total and value scale
    barriers: Any


@gluon.jit
def _read_bias(
    a: Arguments, item: WorkItem, keys: Keys, first_key: gl.tensor, like: gl.tensor, v: gl.constexpr
) -> gl.tensor:
    """In the layout of `like`. A thread reads once for its rows of one token."""
    GROUPS: gl.constexpr = v.rows // v.bias_group
    grouped = like.reshape(GROUPS, v.bias_group, v.keys)
    layout: gl.constexpr = (
        gl.SliceLayout(1, grouped.type.layout) if v.bias_group > 1 else like.type.layout
    )
    rows = read_rows(a, item, down(GROUPS, layout) * v.bias_group, v)
    bias = read_bias(a, item.request, rows, (first_key, across(v.keys, layout)), keys, v)
    if v.bias_group > 1:
        bias = gl.broadcast(bias[:, None, :], grouped)[0].reshape(like.shape)
        bias = gl.convert_layout(bias, like.type.layout)
    return bias


@gluon.jit
def _score(
    a: Arguments, item: WorkItem, keys: Keys, queries: gl.tuple, shared: Shared, v: gl.constexpr
) -> None:
    layout: gl.constexpr = product_layout(v.keys, SCORING_WARPS)
    request, offsets = item.request, across(v.keys, layout)
    rows = read_rows(a, item, down(v.rows, layout), v)
    ones = gl.full([v.rows], 1.0, gl.float32, gl.SliceLayout(1, layout))
    factor = score_factor(a, rows, ones)
    zeros = gl.zeros([v.rows, v.keys], gl.float32, layout)
    softmax = begin_softmax(a, zeros, ones, v)
    common = common_range(rows, keys, v)
    steps = gl.maximum(gl.cdiv(keys.end - keys.first, v.keys), 0)
    for step in range(steps):
        first_key = first_key_of(keys, step, v)
        zero = unknown_zero(first_key)
        mbarrier.wait(shared.barriers.index(step % 2), step // 2 % 2)
        hopper.fence_async_shared()
        # The barriers pin the loads here. The fence would wait for them, and after the products
        # they would queue behind the next tile's copy.
        if a.ptr.bias is not None:
            barrier()
        looked_up = look_up(a, item, keys, first_key, offsets, v)
        slots, seen = find_slots(a, keys, first_key, offsets, looked_up, v)
        scale, _ = read_scales(a, slots, seen, v)
        bias = _read_bias(a, item, keys, first_key, zeros, v)
        if a.ptr.bias is not None:
            barrier()
        scores = hopper.warpgroup_mma_init(zeros)
        for i in gl.static_range(len(queries)):
            tile = shared.tiles[i].index(step % 2).permute((1, 0))
            scores = hopper.warpgroup_mma(queries[i].index(zero), tile, scores, is_async=True)
        scores = hopper.warpgroup_mma_wait(0, (scores,)) * scale * factor[:, None]
        at_edge = crosses(common, first_key, v)
        logits = masked_logits(
            a, request, rows, (first_key, offsets), keys, scores, bias, at_edge, v
        )
        softmax, weights, decay = advance_softmax(softmax, logits, scale, v)
        mbarrier.wait(shared.barriers.index(WEIGHTS_USED), (step + 1) % 2)
        shared.weights.index(0).store(weights)
        shared.by_row.index(0).store(decay)
        hopper.fence_async_shared()
        barrier()
        mbarrier.arrive(shared.barriers.index(WEIGHTS_READY))
    shared.by_row.index(1).store(softmax.top)
    shared.by_row.index(2).store(gl.sum(softmax.totals, 1))
    shared.by_row.index(3).store(softmax.value_scale)


@gluon.jit
def _refill(
    a: Arguments, keys: Keys, step: gl.tensor, looked_up: gl.tuple, shared: Shared, v: gl.constexpr
) -> None:
    if first_key_of(keys, step, v) < keys.end:
        start_copy(a, keys, step, looked_up, shared.tiles, v)
        hopper.async_copy.mbarrier_arrive(shared.barriers.index(step % 2), increment_count=False)


@gluon.jit
def _sum(a: Arguments, item: WorkItem, keys: Keys, shared: Shared, v: gl.constexpr) -> gl.tuple:
    layout: gl.constexpr = product_layout(v.chunk_columns, v.warps)
    sums = (gl.zeros([v.rows, v.chunk_columns], gl.float32, layout),) * v.chunks
    for step in range(gl.cdiv(keys.end - keys.first, v.keys)):
        looked_up = look_up_tile(a, item, keys, step + 2, v)
        weights = shared.weights.index(unknown_zero(first_key_of(keys, step, v)))
        mbarrier.wait(shared.barriers.index(WEIGHTS_READY), step % 2)
        decay = shared.by_row.index(0).load(gl.SliceLayout(1, layout))[:, None]
        pending: gl.tuple = ()
        for i in gl.static_range(v.chunks):
            tile = shared.tiles[i].index(step % 2)
            pending += (hopper.warpgroup_mma(weights, tile, sums[i] * decay, is_async=True),)
        sums = hopper.warpgroup_mma_wait(0, pending + (weights,))[: v.chunks]
        barrier()
        mbarrier.arrive(shared.barriers.index(WEIGHTS_USED))
        _refill(a, keys, step + 2, looked_up, shared, v)
    return sums


@gluon.jit
def _attend(
    a: Arguments, item: WorkItem, keys: Keys, scan: gl.tensor, v: gl.constexpr
) -> gl.tensor:
    shared = Shared(
        allocate_tiles(v.dot_dtype, 2, v),
        allocate(v.dot_dtype, 1, v.rows, v.keys),
        gl.allocate_shared_memory(gl.float32, [4, v.rows], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.int64, [4, 1], mbarrier.MBarrierLayout()),
    )
    looked_up = look_up_tile(a, item, keys, 0, v), look_up_tile(a, item, keys, 1, v)
    for i in gl.static_range(4):
        mbarrier.init(shared.barriers.index(i), 32 * v.warps if i < 2 else 1)
    barrier()
    _refill(a, keys, gl.to_tensor(0), looked_up[0], shared, v)
    queries, _ = stage_queries(fetch_queries(a, item, v), v)
    _refill(a, keys, gl.to_tensor(1), looked_up[1], shared, v)
    spoiled = has_bad_page(a, item, keys, scan, v)
    sums = gl.warp_specialize(
        [(_sum, (a, item, keys, shared, v)), (_score, (a, item, keys, queries, shared, v))],
        [SCORING_WARPS],
        [SCORING_REGISTERS],
    )
    layout: gl.constexpr = gl.SliceLayout(1, row_layout(v.rows, v.warps))
    top, value_scale = shared.by_row.index(1).load(layout), shared.by_row.index(3).load(layout)
    total = gl.where(spoiled, float("nan"), shared.by_row.index(2).load(layout))
    for i in gl.static_range(4):
        mbarrier.invalidate(shared.barriers.index(i))
    return finish(a, item, sums, (top, total, value_scale), v)


@gluon.jit
def wide_attention_kernel(a: Arguments, v: gl.constexpr) -> None:
    for_each_item(_attend, a, scan_offsets(v), v)
