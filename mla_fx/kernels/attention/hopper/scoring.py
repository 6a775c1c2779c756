"""The warp group of `wide.py` that scores each tile, and hands on its softmax weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.hopper.lagging import lagging_top
from mla_fx.kernels.attention.hopper.rings import (
    FACTOR,
    STORED,
    TAKEN,
    TOP,
    TOTAL,
    VALUE_SCALE,
    Shared,
    at,
    queries_of,
    wait_for,
)
from mla_fx.kernels.attention.hopper.staging import (
    across,
    down,
    product_layout,
    unknown_zero,
)
from mla_fx.kernels.attention.schedule import WorkItem
from mla_fx.kernels.attention.softmax import (
    LOG2_E,
    advance_softmax,
    begin_softmax,
    by_lane,
    common_range,
    crosses,
    masked_logits,
    read_bias,
    read_rows,
    score_factor,
)
from mla_fx.kernels.attention.tiles import first_key_of, tiles_of
from mla_fx.kernels.common.renames import barrier

SCORES = gl.constexpr(product_layout(64, 4))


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
def _take_queries(shared: Shared, v: gl.constexpr) -> gl.tuple:
    """The chunks that are held in registers."""
    mbarrier.wait(shared.queries_are.index(STORED), 0)
    held: gl.tuple = ()
    for chunk in gl.static_range(v.held_chunks):
        held += (queries_of(shared, chunk, 0).load(gl.DotOperandLayout(0, SCORES, 2)),)
    if v.held_chunks > 0:
        barrier()
        mbarrier.arrive(shared.queries_are.index(TAKEN))
    return held


@gluon.jit
def _start_products(
    shared: Shared, held: gl.tuple, step: gl.tensor, zero: gl.tensor, v: gl.constexpr
) -> gl.tuple:
    """Of the latent and the rope part, or their sum if they have one scale."""
    rope = hopper.warpgroup_mma_init(gl.zeros([v.rows, v.keys], gl.float32, SCORES))
    latent = rope
    for chunk in gl.static_range(v.chunks):
        wait_for(shared.full[chunk], step)
        if v.scorer_fences:
            hopper.fence_async_shared()
        if chunk == 0 and v.rope_width > 0:
            keys = at(shared.tiles[v.chunks], step + zero).permute((1, 0))
            queries = queries_of(shared, v.chunks, zero)
            rope = hopper.warpgroup_mma(queries, keys, rope, is_async=True)
            latent = rope if v.one_scale else latent
        # Else Triton 3.9 works out all descriptors first, and they overflow the uniform registers.
        zero = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [zero], gl.int32, False, 1)
        keys = at(shared.tiles[chunk], step + zero).permute((1, 0))
        queries = held[chunk] if chunk < len(held) else queries_of(shared, chunk, zero)
        latent = hopper.warpgroup_mma(queries, keys, latent, is_async=True)
    return (latent,) if v.one_scale else (latent, rope)


@gluon.jit
def _by_key(shared: Shared, which: gl.constexpr, step: gl.tensor) -> gl.tensor:
    return at(shared.by_key[which], step).load(gl.SliceLayout(0, SCORES))[None, :]


@gluon.jit
def _hand_on(shared: Shared, step: gl.tensor) -> None:
    """Lets the other groups add up a tile, if there is one."""
    hopper.fence_async_shared()
    barrier()
    mbarrier.arrive(at(shared.weighed, step), pred=step >= 0)


@gluon.jit
def score(a: Arguments, item: WorkItem, shared: Shared, v: gl.constexpr) -> None:
    rows = read_rows(a, item, down(v.rows, SCORES), v)
    ones = gl.full([v.rows], 1.0, gl.float32, gl.SliceLayout(1, SCORES))
    zeros = gl.zeros([v.rows, v.keys], gl.float32, SCORES)
    UNIT: gl.constexpr = LOG2_E if v.in_bits else 1.0
    factor, common = score_factor(a, rows, ones * UNIT), common_range(rows, item, v)
    softmax = begin_softmax(a, gl.max(by_lane(zeros), 2), ones, v)
    latent_scale = gl.load(a.ptr.latent_scale).to(gl.float32) if v.latent.group == "tensor" else 1.0
    has_own: gl.constexpr = v.rope.group == "tensor" and not v.one_scale
    rope_scale = gl.load(a.ptr.rope_scale).to(gl.float32) if has_own else 1.0
    held = _take_queries(shared, v)
    factor *= shared.by_row.index(FACTOR).load(ones.type.layout)
    # Given the stages, a tile is added up only after the next one's scores. The tensor cores take
    # their work in order, so they then have some during that one's softmax.
    DEFERS: gl.constexpr = v.held_chunks > 0
    steps = tiles_of(item, v)
    for step in range(steps):
        first_key = first_key_of(item, step, v)
        bias = _read_bias(a, item, first_key, zeros, v) if v.bias_by_row else 0.0
        pending = _start_products(shared, held, step, unknown_zero(first_key), v)
        if DEFERS:
            _hand_on(shared, step - 1)
        products = hopper.warpgroup_mma_wait(0, pending)

        if v.has_key_bias:
            bias = _by_key(shared, 0, step)
        BY_TOKEN: gl.constexpr = v.latent.group == "token"
        scale = _by_key(shared, 0 + v.has_key_bias, step) if BY_TOKEN else latent_scale
        scores = (products if v.one_scale else products[0]) * scale
        if not v.one_scale:
            LAST: gl.constexpr = len(shared.by_key) - 1
            scores += products[1] * (
                _by_key(shared, LAST, step) if v.rope.group == "token" else rope_scale
            )
        keys, at_edge = (first_key, across(v.keys, SCORES)), crosses(common, first_key, v)
        logits = masked_logits(a, item, rows, keys, scores * factor[:, None], bias, at_edge, v)
        top = lagging_top(softmax.top, logits, v)
        softmax, weights, decay = advance_softmax(softmax, logits, scale, v, top)

        barrier()  # the weights replace the rope part, which every warp reads
        at(shared.weights, step).store(weights)
        at(shared.by_row, step).store(decay)
        barrier()
        mbarrier.arrive(at(shared.decayed, step))
        if not DEFERS:
            _hand_on(shared, step)
    if DEFERS:
        _hand_on(shared, steps - 1)
    if steps > 0:  # until the last decay has been read
        wait_for(shared.empty[v.held_chunks % v.chunks], steps - 1)
    shared.by_row.index(TOP).store(softmax.top / UNIT)
    shared.by_row.index(TOTAL).store(gl.sum(softmax.totals, 1))
    shared.by_row.index(VALUE_SCALE).store(softmax.value_scale)
