"""Takes the planes out of a tile of words.

That is elementwise, so it applies to words that are already in the tensor cores' register layout.
"""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.common.unpack import (
    decode_e2m1,
    decode_e4m3,
    decode_e8m0,
    e2m1_plane,
    e4m3_plane,
)

# A `shifted` variant saves one product for each MXFP4 value: it leaves the values this much too
# small. Scales or queries above 2^47 may then overflow, and values below 2^-70 vanish. Where that
# matters it shows in the sums, and the work item is done again without the shift.
SHIFT = tl.constexpr(2.0**63)
QUERY_SHIFT = tl.constexpr(2.0**80)


@triton.jit
def block_scales(stored: tl.tensor, seen: tl.tensor, v: tl.constexpr) -> tl.tensor:
    """[keys, blocks]"""
    if stored.dtype.is_floating():
        scale = stored.to(tl.float32)
    elif v.latent.bits == 8:
        scale = decode_e8m0(stored)
    elif v.shifted:
        scale = (stored.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True) * (2.0**126 / SHIFT)
    else:
        scale = decode_e8m0(stored, tl.bfloat16 if v.dot_dtype == tl.bfloat16 else tl.float32)
    if v.look_up_codes:
        scale = tl.where(seen[:, None], scale.to(tl.float32), 0.0).to(scale.dtype)
    return scale


@triton.jit
def _mxfp4_plane(
    a: Arguments, words: tl.tensor, scales: tl.tensor, plane: tl.constexpr, v: tl.constexpr
) -> tl.tensor:
    code = words.to(tl.int32) >> 4 * plane & 15
    if v.look_up_codes:
        values = tl.load(a.ptr.code_table + code * a.stride.code_table[0]).to(tl.float32)
        # A scale of zero marks what was not read. Its code 0 may stand for anything.
        values = tl.where(scales == 0, 0.0, values * scales.to(tl.float32))
    elif v.cuda_arch > 0 and v.word_bits == 16 and v.dot_dtype == tl.bfloat16:
        values = e2m1_plane(words, scales, plane, v.cuda_arch >= 90, v.shifted)
    else:
        values = decode_e2m1(code) * scales.to(tl.float32)
    return values


@triton.jit
def unpack(
    a: Arguments,
    words: tl.tensor,
    scales: tl.tensor,
    format: tl.constexpr,
    v: tl.constexpr,
    in_pairs: tl.constexpr = False,
) -> tl.tuple:
    """The planes of a tile. `scales` has its shape, and counts only for a format with blocks."""
    planes: tl.tuple = ()
    for plane in tl.static_range(v.planes if format.bits <= 8 else 1):
        if format.bits > 8:
            values = words
        elif format.bits == 4:
            values = _mxfp4_plane(a, words, scales, plane, v)
        elif v.cuda_arch > 0 and v.word_bits == 16 and format.element == "float8_e4m3fn":
            values = e4m3_plane(words, plane, v.cuda_arch, in_pairs)
        else:
            values = decode_e4m3(words >> 8 * plane, format.element)
        if format.bits == 8 and format.block > 0:
            values = values.to(tl.float32) * scales
        elif format.bits == 8 and v.dot_dtype == tl.bfloat16:
            values = values.to(tl.float32)
        planes += (values.to(v.dot_dtype),)
    return planes


@triton.jit
def shift_lost_nothing(sums: tl.tuple) -> tl.tensor:
    """Whether each row of the chunks is finite, and far larger than whatever vanished."""
    size = tl.abs(sums[0])
    for i in tl.static_range(1, len(sums)):
        size += tl.abs(sums[i])
    size = tl.sum(size, 1)
    return tl.min(((size > 2.0**-30 / SHIFT) & (size < float("inf"))).to(tl.int32), 0) == 1
