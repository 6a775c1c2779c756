"""The warp group of `wide.py` that scores each tile, and hands on its softmax weights."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.hopper.staging import (
    across,
    down,
    product_layout,
    unknown_zero,
)
from mla_fx.kernels.attention.schedule import WorkItem
from mla_fx.kernels.attention.softmax import (
    Softmax,
    advance_softmax,
    begin_softmax,
    common_range,
    crosses,
    masked_logits,
    read_bias,
    read_rows,
    score_factor,
)
from mla_fx.kernels.attention.tiles import first_key_of, tiles_of
from mla_fx.kernels.common.renames import barrier

# The mbarriers besides those of the stages.
QUERIES_READY = gl.constexpr(0)
WEIGHTS_READY = gl.constexpr(1)
WEIGHTS_USED = gl.constexpr(2)
SCORES = gl.constexpr(product_layout(64, 4))


class Shared(NamedTuple):
    queries: Any
    stages: Any
    weights: Any
    # The decay at each step. Before them the queries' factor, and after them the softmax's top,
    # total and value scale.
    by_row: Any
    barriers: Any


@gluon.jit
def _read_bias(
    a: Arguments, item: WorkItem, first_key: gl.tensor, like: gl.tensor, v: gl.constexpr
) -> gl.tensor:
    """In the layout of `like`. A thread reads once for its rows of one token."""
    GROUPS: gl.constexpr = v.rows // v.bias_group
    grouped = like.reshape(GROUPS, v.bias_group, v.keys)
    layout: gl.constexpr = (
        gl.SliceLayout(1, grouped.type.layout) if v.bias_group > 1 else like.type.layout
    )
    rows = read_rows(a, item, down(GROUPS, layout) * v.bias_group, v)
    bias = read_bias(a, item, rows, (first_key, across(v.keys, layout)), v)
    if v.bias_group > 1:
        bias = gl.broadcast(bias[:, None, :], grouped)[0].reshape(like.shape)
        bias = gl.convert_layout(bias, like.type.layout)
    return bias


@gluon.jit
def _product(
    item: WorkItem,
    shared: Shared,
    step: gl.tensor,
    chunk: gl.constexpr,
    scores: gl.tensor,
    v: gl.constexpr,
) -> gl.tensor:
    zero = unknown_zero(first_key_of(item, step, v))
    tile = shared.stages.tiles[chunk].index(step % 2 + zero).permute((1, 0))
    return hopper.warpgroup_mma(shared.queries[chunk].index(zero), tile, scores, is_async=True)


@gluon.jit
def _start_scores(item: WorkItem, shared: Shared, step: gl.tensor, v: gl.constexpr) -> gl.tuple:
    """Of the latent and the rope part, or their sum if they have one scale."""
    rope = hopper.warpgroup_mma_init(gl.zeros([v.rows, v.keys], gl.float32, SCORES))
    latent = rope
    for chunk in gl.static_range(v.chunks):
        mbarrier.wait(shared.stages.full[chunk].index(step % 2), step // 2 % 2)
        if v.latent.bits > 8:  # for the asynchronous copies
            hopper.fence_async_shared()
        if chunk == 0 and v.rope_width > 0:
            rope = _product(item, shared, step, v.chunks, rope, v)
            latent = rope if v.one_scale else latent
        latent = _product(item, shared, step, chunk, latent, v)
    return (latent,) if v.one_scale else (latent, rope)


@gluon.jit
def _by_key(shared: Shared, which: gl.constexpr, step: gl.tensor) -> gl.tensor:
    return shared.stages.by_key[which].index(step % 2).load(gl.SliceLayout(0, SCORES))[None, :]


@gluon.jit
def _weigh(
    a: Arguments,
    item: WorkItem,
    shared: Shared,
    state: gl.tuple,
    softmax: Softmax,
    tile: gl.tuple,
    v: gl.constexpr,
) -> Softmax:
    """Hands a tile's weights to the groups that add."""
    rows, factor, common, scales = state
    step, products, bias = tile
    first_key = first_key_of(item, step, v)
    offsets = _by_key(shared, 0, step) if v.has_key_bias else bias
    scale = _by_key(shared, 0 + v.has_key_bias, step) if v.latent.group == "token" else scales[0]
    scores = products[0] * scale
    if not v.one_scale:
        LAST: gl.constexpr = len(shared.stages.by_key) - 1
        scores += products[1] * (
            _by_key(shared, LAST, step) if v.rope.group == "token" else scales[1]
        )
    keys, at_edge = (first_key, across(v.keys, SCORES)), crosses(common, first_key, v)
    logits = masked_logits(a, item, rows, keys, scores * factor[:, None], offsets, at_edge, v)
    softmax, weights, decay = advance_softmax(softmax, logits, scale, v)
    mbarrier.wait(shared.barriers.index(WEIGHTS_USED), (step + 1) % 2)
    shared.weights.index(0).store(weights)
    shared.by_row.index(0).store(decay)
    hopper.fence_async_shared()
    barrier()
    mbarrier.arrive(shared.barriers.index(WEIGHTS_READY))
    return softmax


@gluon.jit
def score(a: Arguments, item: WorkItem, shared: Shared, v: gl.constexpr) -> None:
    rows = read_rows(a, item, down(v.rows, SCORES), v)
    ones = gl.full([v.rows], 1.0, gl.float32, gl.SliceLayout(1, SCORES))
    factor, common = score_factor(a, rows, ones), common_range(rows, item, v)
    softmax = begin_softmax(a, 0.0 * ones[:, None], ones, v)
    scale = gl.load(a.ptr.latent_scale).to(gl.float32) if v.latent.group == "tensor" else 1.0
    has_own: gl.constexpr = v.rope.group == "tensor" and not v.one_scale
    scales = scale, gl.load(a.ptr.rope_scale).to(gl.float32) if has_own else 1.0
    mbarrier.wait(shared.barriers.index(QUERIES_READY), 0)
    state = rows, factor * shared.by_row.index(1).load(ones.type.layout), common, scales
    steps = tiles_of(item, v)
    paired = 0
    if v.stages == 2:  # each softmax then runs while the tensor cores have other work
        paired = steps // 2 * 2
        for step in range(0, paired, 2):
            first, second = (
                _start_scores(item, shared, step, v),
                _start_scores(item, shared, step + 1, v),
            )
            scores = hopper.warpgroup_mma_wait(len(shared.queries), first)
            softmax = _weigh(a, item, shared, state, softmax, (step, (scores,), 0.0), v)
            scores = hopper.warpgroup_mma_wait(0, second)
            softmax = _weigh(a, item, shared, state, softmax, (step + 1, (scores,), 0.0), v)
    for step in range(paired, steps):
        bias = 0.0
        if v.bias_by_row:
            like = gl.zeros([v.rows, v.keys], gl.float32, SCORES)
            bias = _read_bias(a, item, first_key_of(item, step, v), like, v)
        products = hopper.warpgroup_mma_wait(0, _start_scores(item, shared, step, v))
        tile = step, (products,) if v.one_scale else products, bias
        softmax = _weigh(a, item, shared, state, softmax, tile, v)
    shared.by_row.index(1).store(softmax.top)
    shared.by_row.index(2).store(gl.sum(softmax.totals, 1))
    shared.by_row.index(3).store(softmax.value_scale)
