"""64 rows, where the tensor cores are the limit. Four warp groups have three jobs.

One fills two stages of tiles, one scores them, and two add up the values.
"""

# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.hopper.producer import WARPS, Stages, copy_tiles, dequantize_tiles
from mla_fx.kernels.attention.hopper.scoring import (
    QUERIES_READY,
    WEIGHTS_READY,
    WEIGHTS_USED,
    Shared,
    score,
)
from mla_fx.kernels.attention.hopper.staging import (
    allocate,
    fetch_queries,
    product_layout,
    row_layout,
    unknown_zero,
    write_chunks,
)
from mla_fx.kernels.attention.schedule import WorkItem, has_bad_page
from mla_fx.kernels.attention.tiles import first_key_of, scaled_queries, tiles_of
from mla_fx.kernels.common.mbarriers import mbarriers
from mla_fx.kernels.common.renames import barrier

VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# The two groups that add need 160 registers each, which leaves 192.
COPYING_REGISTERS = gl.constexpr(56)
DEQUANTIZING_REGISTERS = gl.constexpr(80)


@gluon.jit
def _sum(
    a: Arguments, item: WorkItem, shared: Shared, scan: gl.tensor, v: gl.constexpr
) -> gl.tuple:
    loaded, rows = fetch_queries(a, item, v)
    queries, factor = scaled_queries(loaded, rows, v)
    for i in gl.static_range(len(queries)):
        shared.queries[i].index(0).store(queries[i])
    shared.by_row.index(1).store(factor)
    hopper.fence_async_shared()
    barrier()
    mbarrier.arrive(shared.barriers.index(QUERIES_READY))
    spoiled = has_bad_page(a, item, scan, v)

    layout: gl.constexpr = product_layout(v.chunk_columns, v.warps)
    sums = (gl.zeros([v.rows, v.chunk_columns], gl.float32, layout),) * v.chunks
    for step in range(tiles_of(item, v)):
        weights = shared.weights.index(unknown_zero(first_key_of(item, step, v)))
        mbarrier.wait(shared.barriers.index(WEIGHTS_READY), step % 2)
        decay = shared.by_row.index(0).load(gl.SliceLayout(1, layout))[:, None]
        pending: gl.tuple = ()
        for i in gl.static_range(v.chunks):
            tile = shared.stages.tiles[i].index(step % 2)
            pending += (hopper.warpgroup_mma(weights, tile, sums[i] * decay, is_async=True),)
        added: gl.tuple = ()
        for i in gl.static_range(v.chunks):
            added += (hopper.warpgroup_mma_wait(v.chunks - 1 - i, (pending[i], weights))[0],)
            barrier()
            mbarrier.arrive(shared.stages.empty[i].index(step % 2))
        sums = added
        mbarrier.arrive(shared.barriers.index(WEIGHTS_USED))
    return sums + (gl.to_tensor(spoiled),)


@gluon.jit
def _buffers(count: gl.constexpr, rows: gl.constexpr, v: gl.constexpr) -> gl.tuple:
    buffers: gl.tuple = ()
    for i in gl.static_range(v.chunks + (v.rope_width > 0)):
        buffers += (
            allocate(
                v.dot_dtype, count, rows, v.rope_columns if i == v.chunks else v.chunk_columns
            ),
        )
    return buffers


@gluon.jit
def attend(a: Arguments, item: WorkItem, scan: gl.tensor, v: gl.constexpr) -> gl.tensor:
    COPIES: gl.constexpr = v.latent.bits > 8
    REGISTERS: gl.constexpr = COPYING_REGISTERS if COPIES else DEQUANTIZING_REGISTERS
    by_key: gl.tuple = ()
    for _ in gl.static_range(v.has_key_bias + v.token_scales):
        by_key += (gl.allocate_shared_memory(gl.float32, [2, v.keys], VECTOR),)
    full: gl.tuple = ()
    empty: gl.tuple = ()
    for i in gl.static_range(v.chunks):
        # Each thread's asynchronous copies arrive by themselves, and plain stores all at once.
        full += (
            mbarriers(
                2, 32 * WARPS + (min(len(by_key), 1) if i == v.chunks - 1 else 0) if COPIES else 1
            ),
        )
        empty += (mbarriers(2, 1),)
    shared = Shared(
        _buffers(1, v.rows, v),
        Stages(_buffers(2, v.keys, v), by_key, full, empty),
        allocate(v.dot_dtype, 1, v.rows, v.keys),
        gl.allocate_shared_memory(gl.float32, [4, v.rows], VECTOR),
        mbarriers(3, 1),
    )
    barrier()
    results = gl.warp_specialize(
        [
            (_sum, (a, item, shared, scan, v)),
            (score, (a, item, shared, v)),
            (copy_tiles if COPIES else dequantize_tiles, (a, item, shared.stages, v)),
        ],
        [4, WARPS],
        [192 - REGISTERS, REGISTERS],
    )
    layout: gl.constexpr = row_layout(v.rows, v.warps)
    top = shared.by_row.index(1).load(gl.SliceLayout(1, layout))
    total = shared.by_row.index(2).load(gl.SliceLayout(1, layout))
    value_scale = shared.by_row.index(3).load(gl.SliceLayout(1, layout))
    for i in gl.static_range(3):
        mbarrier.invalidate(shared.barriers.index(i))
    for i in gl.static_range(4 * v.chunks):
        mbarrier.invalidate((full + empty)[i // 2].index(i % 2))
    softmax = top, gl.where(results[v.chunks], float("nan"), total), value_scale
    return write_chunks(
        a, item, [gl.convert_layout(x, layout) for x in results[: v.chunks]], softmax, v
    )
