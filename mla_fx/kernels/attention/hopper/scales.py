"""Brings a tile's scales and bias to the threads that need them.

Rows of scales are too ill-aligned for an asynchronous copy. So they are loaded into registers a
step ahead, each by one thread, and shared when their tile's turn comes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.hopper.staging import across, down
from mla_fx.kernels.attention.planes import block_scales, unpack
from mla_fx.kernels.attention.schedule import WorkItem
from mla_fx.kernels.attention.tiles import (
    find_slots,
    first_key_of,
    look_up,
    read_block_scales,
    read_scales,
)


@gluon.constexpr_function
def _block_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 4], [32, 1], [2, warps // 2], [1, 0])


@gluon.jit
def _offsets(v: gl.constexpr) -> gl.tensor:
    if v.latent.block > 0:
        offsets = down(v.keys, _block_layout(v.warps))
    else:
        offsets = across(v.keys, gl.BlockedLayout([1, 1], [1, 32], [1, v.warps], [1, 0]))
    return offsets


@gluon.jit
def look_up_scales(a: Arguments, item: WorkItem, step: gl.tensor, v: gl.constexpr) -> gl.tuple:
    return look_up(a, item, (first_key_of(item, step, v), _offsets(v)), v)


@gluon.jit
def fetch_scales(
    a: Arguments, item: WorkItem, step: gl.tensor, looked_up: gl.tuple, v: gl.constexpr
) -> gl.tuple:
    slots = find_slots(a, item, (first_key_of(item, step, v), _offsets(v)), looked_up, v)
    scales: gl.tuple = ()
    if v.latent.block > 0:
        for i in gl.static_range(v.chunks):
            blocks = across(v.chunk_columns // v.latent.block, _block_layout(v.warps))
            scales += (read_block_scales(a, slots, blocks, i, v),)
        if v.rope_width > 0 and v.rope.block > 0:
            blocks = across(v.rope_columns // v.rope.block, _block_layout(v.warps))
            scales += (read_block_scales(a, slots, blocks, v.chunks, v),)
    else:
        scales = read_scales(a, slots, v)
    return scales, slots.seen


@gluon.jit
def _share(x: gl.tensor) -> gl.base_value:
    """A scale for the whole tensor is a scalar, which every thread has."""
    if len(x.shape) == 2:
        layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        shared = gl.allocate_shared_memory(x.dtype, x.shape, layout, x)
    else:
        shared = x
    return shared


@gluon.jit
def share_scales(fetched: gl.tuple, v: gl.constexpr) -> gl.tuple:
    """Those of each chunk that has blocks, or else of the latent and the rope part."""
    scales, seen = fetched
    if v.latent.block > 0:
        scales = [block_scales(x, seen, v) for x in scales]
    return [_share(x) for x in scales]


@gluon.jit
def take_scale(shared: gl.base_value, layout: gl.constexpr, kind: gl.constexpr) -> gl.tensor:
    """The factor on scores [rows, keys] of that layout."""
    if kind == "token":
        scale = shared.load(layout)
    elif kind == "tensor":
        scale = shared
    else:
        scale = 1.0
    return scale


@gluon.jit
def share_bias(bias: gl.tensor, v: gl.constexpr) -> gl.base_value:
    """Takes a bias by key that `look_up_scales` read. One by row is where it is needed already."""
    if v.has_key_bias:
        layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        shared = gl.allocate_shared_memory(gl.float32, bias.shape, layout, bias.to(gl.float32))
    else:
        shared = bias
    return shared


@gluon.jit
def take_bias(shared: gl.base_value, layout: gl.constexpr, v: gl.constexpr) -> gl.tensor:
    return shared.load(gl.SliceLayout(0, layout))[None, :] if v.has_key_bias else shared


@gluon.jit
def spread_over_blocks(scales: gl.tensor, words: gl.tensor) -> gl.tensor:
    """[keys, blocks] as [keys, words]. Each thread has the scales of its own words."""
    blocks = words.reshape(words.shape[0], scales.shape[1], words.shape[1] // scales.shape[1])
    spread = gl.broadcast(scales[:, :, None], blocks)[0].reshape(words.shape)
    return gl.convert_layout(spread, words.type.layout)


@gluon.jit
def unpack_chunk(
    a: Arguments,
    words: gl.tensor,
    shared: gl.tuple,
    chunk: gl.constexpr,
    v: gl.constexpr,
    for_scores: gl.constexpr = True,
) -> gl.tuple:
    """`words` is [keys, words]."""
    FORMAT: gl.constexpr = v.rope if chunk == v.chunks else v.latent
    scales = words
    if FORMAT.block > 0:
        WORDS: gl.constexpr = FORMAT.block // v.planes
        blocks = words.reshape(v.keys, words.shape[1] // WORDS, WORDS)
        scales = spread_over_blocks(
            shared[chunk].load(gl.SliceLayout(2, blocks.type.layout)), words
        )
    return unpack(a, words, scales, FORMAT, v, v.keys_in_pairs and for_scores)
