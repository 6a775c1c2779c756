"""Turns FP8 and MXFP4 words into numbers.

Each function takes one plane out of a tile of words. It is elementwise, so the compiler can apply
it to words that are already in the tensor cores' register layout. The PTX handles two words at
once; the portable twin beside it gives the same bits.
"""

import triton
import triton.language as tl

from mla_fx.kernels.attention.arguments import Arguments

# A `shifted` variant saves one product for each MXFP4 value: it leaves the values this much too
# small. Scales or queries above 2^47 may then overflow, and values below 2^-70 vanish. Where that
# matters it shows in the sums, and the work item is done again without the shift.
SHIFT = tl.constexpr(2.0**63)
QUERY_SHIFT = tl.constexpr(2.0**80)


@triton.constexpr_function
def _e4m3_ptx(plane: int, cuda_arch: int, in_pairs: bool) -> str:
    if cuda_arch >= 89:  # both planes make the same permutation, so it is compiled once
        return f"""{{
            .reg .b32 sorted; .reg .b16 plane0, plane1;
            {"mov.b32 sorted, $1" if in_pairs else "prmt.b32 sorted, $1, 0, 0x3120"};
            mov.b32 {{plane0, plane1}}, sorted;
            cvt.rn.f16x2.e4m3x2 $0, plane{plane};
        }}"""
    # Moved into an fp16, the bits are the value over 256. Times 35840 only the code of NaN
    # overflows, and infinity times zero makes it NaN again.
    return f"""{{
        .reg .b32 x, sign, overflow, k;
        shl.b32 x, $1, {8 - 8 * plane};
        and.b32 sign, x, 0x80008000;
        shr.u32 x, x, 1;
        and.b32 x, x, 0x3F803F80;
        or.b32 x, x, sign;
        mov.b32 k, 0x78607860;
        mul.rn.f16x2 overflow, x, k;
        mov.b32 k, 0x5C005C00;
        mul.rn.f16x2 x, x, k;
        mov.b32 k, 0;
        fma.rn.f16x2 $0, overflow, k, x;
    }}"""


@triton.constexpr_function
def _e2m1_ptx(plane: int, cuda_arch: int, shifted: bool) -> str:
    # A code's sign goes to bit 15 and its magnitude to bits 6-8. As a bf16, that is its value
    # times 2^-126. The two planes of a byte make the same blend, so it is compiled once.
    shifts = "shl.b32 signs, $1, 8; shl.b32 x, $1, 2;", "mov.b32 signs, $1; shr.u32 x, $1, 6;"
    multiply, addend = ("mul", "") if cuda_arch >= 90 else ("fma", ", minus_zero")
    normalise = "" if shifted else f"{multiply}.rn.bf16x2 x, x, two_to_126{addend};"
    return f"""{{
        .reg .b32 x, signs, two_to_126, minus_zero;
        {shifts[plane // 2]}
        lop3.b32 x, signs, x, 0x88008800, 0xE4;
        shl.b32 x, x, {(4, 0)[plane % 2]};
        and.b32 x, x, 0x81C081C0;
        mov.b32 two_to_126, 0x7E807E80;
        mov.b32 minus_zero, 0x80008000;
        {normalise}
        {multiply}.rn.bf16x2 $0, x, $2{addend};
    }}"""


@triton.jit
def _as_fp16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def decode_e4m3(byte: tl.tensor, format: tl.constexpr) -> tl.tensor:
    """As fp16, which holds every value exactly."""
    byte = byte.to(tl.int32) & 0xFF
    small = _as_fp16((byte & 0x80) << 8 | (byte & 0x7F) << 7)
    if format == "e4m3fn":
        value = tl.where((byte & 0x7F) == 0x7F, float("nan"), small * 256.0)
    else:
        value = tl.where(byte == 0x80, float("nan"), small * 128.0)
    return value.to(tl.float16)


@triton.jit
def decode_e2m1(code: tl.tensor) -> tl.tensor:
    return _as_fp16((code & 8) << 12 | (code & 7) << 9).to(tl.float32) * 16384.0


@triton.jit
def decode_e8m0(byte: tl.tensor, seen: tl.tensor, v: tl.constexpr) -> tl.tensor:
    """[keys, blocks] of scales."""
    byte = byte.to(tl.int32)
    bits = tl.where(byte == 255, 0x7FC0, tl.maximum(byte << 7, 0x40))  # byte 0 is a subnormal
    if v.look_up_codes:
        bits = tl.where(seen[:, None], bits, 0)
    if v.shifted:
        scale = (byte.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True) * (2.0**126 / SHIFT)
    elif v.dot_dtype == tl.bfloat16:
        scale = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        scale = (bits << 16).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def _fp8_plane(
    words: tl.tensor, plane: tl.constexpr, v: tl.constexpr, in_pairs: tl.constexpr
) -> tl.tensor:
    if v.cuda_arch > 0 and v.word_bits == 16 and v.cache_format == "e4m3fn":
        ptx: tl.constexpr = _e4m3_ptx(plane, v.cuda_arch, in_pairs)
        values = tl.inline_asm_elementwise(ptx, "=r,r", [words], tl.float16, is_pure=True, pack=2)
    else:
        values = decode_e4m3(words >> 8 * plane, v.cache_format)
    return values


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
        values = tl.inline_asm_elementwise(
            _e2m1_ptx(plane, v.cuda_arch, v.shifted),
            "=r,r,r",
            [words, scales],
            tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        values = decode_e2m1(code) * scales.to(tl.float32)
    return values


@triton.jit
def unpack(
    a: Arguments,
    words: tl.tensor,
    scales: tl.tensor,
    v: tl.constexpr,
    in_pairs: tl.constexpr = False,
) -> tl.tuple:
    """The planes of a tile. `scales` has its shape, and counts only for MXFP4."""
    planes: tl.tuple = ()
    for plane in tl.static_range(v.planes):
        if v.cache_format == "float":
            values = words
        elif v.cache_format == "mxfp4":
            values = _mxfp4_plane(a, words, scales, plane, v)
        else:
            values = _fp8_plane(words, plane, v, in_pairs)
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


@triton.jit
def code_table_is_e2m1(a: Arguments, code: tl.tensor) -> tl.tensor:
    table = tl.load(a.ptr.code_table + code * a.stride.code_table[0]).to(tl.float32)
    return tl.min((table == decode_e2m1(code)).to(tl.int32), 0) == 1
