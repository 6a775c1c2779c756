"""The shared memory of `wide.py`: rings of buffers, in which tile i takes place i % length."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mla_fx.kernels.attention.hopper.staging import allocate
from mla_fx.kernels.common.mbarriers import mbarriers

VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
GROUP_WARPS = gl.constexpr(4)
# Places in `Shared.queries_are`.
STORED = gl.constexpr(0)
TAKEN = gl.constexpr(1)
# Places in `Shared.by_row` before the first tile, and after the last.
FACTOR = gl.constexpr(2)
TOP = gl.constexpr(0)
TOTAL = gl.constexpr(1)
VALUE_SCALE = gl.constexpr(2)


class Shared(NamedTuple):
    # For each chunk. A chunk of the queries that goes to registers leaves its buffer to the tiles.
    queries: Any
    tiles: Any  # of 16-bit values
    by_key: Any  # the bias, the latent's scale and the rope part's, each if it varies over keys
    weights: Any
    by_row: Any  # the decay of the sums
    # mbarriers. Each latent chunk has its own, so a tile is scored while it lands, and refilled
    # while it is added up. The rope part goes with the first, and `by_key` with the last.
    full: Any
    empty: Any
    decayed: Any
    weighed: Any
    queries_are: Any


@gluon.jit
def at(ring: gl.shared_memory_descriptor, step: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.index((gl.cast(step, gl.uint32) % ring.shape[0]).to(gl.int32))


@gluon.jit
def wait_for(ring: gl.shared_memory_descriptor, step: gl.tensor, laps: gl.constexpr = 0) -> None:
    """Until the mbarrier is done with this tile, or with the one so many `laps` before it."""
    lap = gl.cast(step, gl.uint32) // ring.shape[0] + laps
    mbarrier.wait(at(ring, step), (lap % 2).to(gl.int32))


@gluon.jit
def queries_of(shared: Shared, chunk: gl.constexpr, zero: gl.tensor) -> gl.shared_memory_descriptor:
    return shared.queries[chunk].index(zero + (shared.queries[chunk].shape[0] - 1))


@gluon.constexpr_function
def _arrivals(copies: bool, has_by_key: bool) -> int:
    """Each thread's asynchronous copies arrive by themselves, and plain stores all at once."""
    return 32 * GROUP_WARPS.value + has_by_key if copies else 1


@gluon.jit
def allocate_rings(v: gl.constexpr) -> Shared:
    queries: gl.tuple = ()
    tiles: gl.tuple = ()
    for i in gl.static_range(v.chunks):
        tiles += (allocate(v.dot_dtype, 2 + (i < v.held_chunks), v.keys, v.chunk_columns),)
        if i < v.held_chunks:
            queries += (tiles[i],)
        else:
            queries += (allocate(v.dot_dtype, 1, v.rows, v.chunk_columns),)
    if v.rope_width > 0:
        tiles += (allocate(v.dot_dtype, 3, v.keys, v.rope_columns),)
        queries += (allocate(v.dot_dtype, 1, v.rows, v.rope_columns),)
    if v.rope_width > 0 and v.rope_columns == v.keys:
        weights = tiles[v.chunks]  # which is not needed once the tile is scored
    else:
        weights = allocate(v.dot_dtype, 3, v.rows, v.keys)
    by_key: gl.tuple = ()
    for _ in gl.static_range(v.has_key_bias + v.token_scales):
        by_key += (
            gl.allocate_shared_memory(gl.float32, [tiles[v.chunks - 1].shape[0], v.keys], VECTOR),
        )
    by_row = gl.allocate_shared_memory(gl.float32, [3, v.rows], VECTOR)
    full: gl.tuple = ()
    empty: gl.tuple = ()
    for i in gl.static_range(v.chunks):
        full += (
            mbarriers(
                2 + (i < v.held_chunks),
                _arrivals(v.latent.bits > 8, len(by_key) > 0 and i == v.chunks - 1),
            ),
        )
        empty += (mbarriers(2 + (i < v.held_chunks), 1),)
    decayed, weighed, queries_are = mbarriers(3, 1), mbarriers(3, 1), mbarriers(2, 1)
    return Shared(
        queries, tiles, by_key, weights, by_row, full, empty, decayed, weighed, queries_are
    )


@gluon.jit
def release_rings(shared: Shared) -> None:
    rings = shared.full + shared.empty + (shared.decayed, shared.weighed, shared.queries_are)
    for i in gl.static_range(len(rings)):
        for place in gl.static_range(gl.constexpr(rings[i].shape[0])):
            mbarrier.invalidate(rings[i].index(place))
