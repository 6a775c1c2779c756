"""Brings a tile's scales and bias to the threads that need them.

Rows of scales are too ill-aligned for an asynchronous copy. So they are loaded into registers a
step ahead, each by one thread, and shared when their tile's turn comes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.formats import decode_e8m0, unpack
from mla_fx.kernels.attention.hopper.staging import across, down
from mla_fx.kernels.attention.schedule import Keys, WorkItem
from mla_fx.kernels.attention.tiles import (
    find_slots,
    first_key_of,
    look_up,
    read_block_scales,
    read_scales,
)

BLOCK_WORDS = gl.constexpr(8)  # that share one MXFP4 scale


@gluon.constexpr_function
def _block_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 4], [32, 1], [2, warps // 2], [1, 0])


@gluon.jit
def _offsets(v: gl.constexpr) -> gl.tensor:
    if v.cache_format == "mxfp4":
        offsets = down(v.keys, _block_layout(v.warps))
    else:
        offsets = across(v.keys, gl.BlockedLayout([1, 1], [1, 32], [1, v.warps], [1, 0]))
    return offsets


@gluon.jit
def look_up_scales(
    a: Arguments, item: WorkItem, keys: Keys, step: gl.tensor, v: gl.constexpr
) -> gl.tuple:
    return look_up(a, item, keys, first_key_of(keys, step, v), _offsets(v), v)


@gluon.jit
def fetch_scales(
    a: Arguments, keys: Keys, step: gl.tensor, looked_up: gl.tuple, v: gl.constexpr
) -> gl.tuple:
    slots, seen = find_slots(a, keys, first_key_of(keys, step, v), _offsets(v), looked_up, v)
    scales: gl.tuple = ()
    if v.cache_format == "mxfp4":
        for i in gl.static_range(v.chunks + (v.rope_width > 0)):
            blocks = across(
                (v.rope_columns if i == v.chunks else v.chunk_columns) // 32, _block_layout(v.warps)
            )
            scales += (read_block_scales(a, slots, seen, blocks, i, v),)
    else:
        scales = read_scales(a, slots, seen, v)
    return scales, seen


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
    """Those of each chunk for MXFP4, and else of the latent and the rope part."""
    scales, seen = fetched
    if v.cache_format == "mxfp4":
        scales = [decode_e8m0(x, seen, v) for x in scales]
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
def share_bias(a: Arguments, bias: gl.tensor, v: gl.constexpr) -> gl.base_value:
    """Takes a bias by key that `look_up_scales` read. One by row is where it is needed already."""
    if a.ptr.bias is not None and not v.bias_by_row:
        layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        shared = gl.allocate_shared_memory(gl.float32, bias.shape, layout, bias.to(gl.float32))
    else:
        shared = bias
    return shared


@gluon.jit
def take_bias(
    a: Arguments, shared: gl.base_value, layout: gl.constexpr, v: gl.constexpr
) -> gl.tensor:
    by_key: gl.constexpr = a.ptr.bias is not None and not v.bias_by_row
    return shared.load(gl.SliceLayout(0, layout))[None, :] if by_key else shared


@gluon.jit
def unpack_chunk(
    a: Arguments, words: gl.tensor, shared: gl.tuple, chunk: gl.constexpr, v: gl.constexpr
) -> gl.tuple:
    """[keys, words] for the scores."""
    scales = words
    if v.cache_format == "mxfp4":
        blocks = words.reshape(v.keys, words.shape[1] // BLOCK_WORDS, BLOCK_WORDS)
        scales = shared[chunk].load(gl.SliceLayout(2, blocks.type.layout))[:, :, None]
        scales = gl.broadcast(scales, blocks)[0].reshape(words.shape)
        scales = gl.convert_layout(scales, words.type.layout)
    return unpack(a, words, scales, v, v.keys_in_pairs)
