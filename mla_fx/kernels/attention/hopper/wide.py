"""64 rows, where the tensor cores are the limit. Four warp groups have three jobs.

One fills a ring of tiles, one scores them, and two add up the values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.hopper.lagging import decayed
from mla_fx.kernels.attention.hopper.producer import copy_tiles, dequantize_tiles
from mla_fx.kernels.attention.hopper.rings import (
    FACTOR,
    GROUP_WARPS,
    STORED,
    TOP,
    TOTAL,
    VALUE_SCALE,
    Shared,
    allocate_rings,
    at,
    queries_of,
    release_rings,
    wait_for,
)
from mla_fx.kernels.attention.hopper.scoring import score
from mla_fx.kernels.attention.hopper.staging import (
    fetch_queries,
    product_layout,
    row_layout,
    write_chunks,
)
from mla_fx.kernels.attention.schedule import WorkItem, has_bad_page
from mla_fx.kernels.attention.tiles import scaled_queries, tiles_of
from mla_fx.kernels.common.renames import barrier

# The two groups that add need 160 registers each, which leaves 192.
COPYING_REGISTERS = gl.constexpr(56)
DEQUANTIZING_REGISTERS = gl.constexpr(80)


@gluon.jit
def _sum(
    a: Arguments,
    item: WorkItem,
    shared: Shared,
    scan: gl.tensor,
    fetched: gl.tuple,
    v: gl.constexpr,
) -> gl.tuple:
    queries, factor = scaled_queries(fetched[0], fetched[1], v)
    for i in gl.static_range(len(queries)):
        queries_of(shared, i, 0).store(queries[i])
    shared.by_row.index(FACTOR).store(factor)
    hopper.fence_async_shared()
    barrier()
    mbarrier.arrive(shared.queries_are.index(STORED))
    spoiled = has_bad_page(a, item, scan, v)

    # Chunks with two stages go first, since their buffers are needed again soonest.
    FIRST: gl.constexpr = v.held_chunks
    tiles = shared.tiles[FIRST : v.chunks] + shared.tiles[:FIRST]
    empty = shared.empty[FIRST:] + shared.empty[:FIRST]
    layout: gl.constexpr = product_layout(v.chunk_columns, v.warps)
    sums = (gl.zeros([v.rows, v.chunk_columns], gl.float32, layout),) * v.chunks
    for step in range(tiles_of(item, v)):
        weights = at(shared.weights, step)
        wait_for(shared.decayed, step)
        decay = at(shared.by_row, step).load(gl.SliceLayout(1, layout))
        sums = [decayed(chunk, decay, v) for chunk in sums]
        wait_for(shared.weighed, step)
        pending: gl.tuple = ()
        for i in gl.static_range(v.chunks):
            pending += (hopper.warpgroup_mma(weights, at(tiles[i], step), sums[i], is_async=True),)
        added: gl.tuple = ()
        for i in gl.static_range(v.chunks):
            added += (hopper.warpgroup_mma_wait(v.chunks - 1 - i, (pending[i], weights))[0],)
            barrier()
            mbarrier.arrive(at(empty[i], step))
        sums = added
    return sums[v.chunks - FIRST :] + sums[: v.chunks - FIRST] + (gl.to_tensor(spoiled),)


@gluon.jit
def _write(
    a: Arguments,
    item: WorkItem,
    shared: Shared,
    sums: gl.tuple,
    spoiled: gl.tensor,
    v: gl.constexpr,
) -> gl.tensor:
    layout: gl.constexpr = row_layout(v.rows, v.warps)
    by_row: gl.constexpr = gl.SliceLayout(1, layout)
    top = shared.by_row.index(TOP).load(by_row)
    total = gl.where(spoiled, float("nan"), shared.by_row.index(TOTAL).load(by_row))
    if item.end - item.begin == item.whole:
        # Finished and rounded first, the output changes layout in half the bytes.
        ROWS: gl.constexpr = gl.SliceLayout(1, sums[0].type.layout)
        divisor = shared.by_row.index(TOTAL).load(ROWS)
        factor = shared.by_row.index(VALUE_SCALE).load(ROWS) / gl.where(divisor == 0, 1.0, divisor)
        out = [(chunk * factor[:, None]).to(a.result.out.dtype.element_ty) for chunk in sums]
        chunks = [gl.convert_layout(chunk, layout).to(gl.float32) for chunk in out]
        stands = write_chunks(a, item, chunks, (top, total, total), v)
    else:
        softmax = top, total, shared.by_row.index(VALUE_SCALE).load(by_row)
        stands = write_chunks(a, item, [gl.convert_layout(x, layout) for x in sums], softmax, v)
    return stands


@gluon.jit
def attend(a: Arguments, item: WorkItem, scan: gl.tensor, v: gl.constexpr) -> gl.tensor:
    COPIES: gl.constexpr = v.latent.bits > 8
    REGISTERS: gl.constexpr = COPYING_REGISTERS if COPIES else DEQUANTIZING_REGISTERS
    fetched = fetch_queries(a, item, v)
    shared = allocate_rings(v)
    barrier()
    results = gl.warp_specialize(
        [
            (_sum, (a, item, shared, scan, fetched, v)),
            (score, (a, item, shared, v)),
            (copy_tiles if COPIES else dequantize_tiles, (a, item, shared, v)),
        ],
        [GROUP_WARPS, GROUP_WARPS],
        [192 - REGISTERS, REGISTERS],
    )
    release_rings(shared)
    return _write(a, item, shared, results[: v.chunks], results[v.chunks], v)
