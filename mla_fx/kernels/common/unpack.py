"""Turns FP8 and MXFP4 into numbers, for attention and linears.

The `decode` functions are portable. Those in PTX give the same bits, two values to an instruction.
"""

import triton
import triton.language as tl

# Without this bit, bf16 holds a scale times 2 ** 126. So `FOLDED`, one product unpacks and scales.
LARGE_SCALE_BIT = tl.constexpr(128)


@triton.jit
def _as_fp16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def decode_e4m3(byte: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """As fp16, which holds every value exactly."""
    byte = byte.to(tl.int32) & 0xFF
    small = _as_fp16((byte & 0x80) << 8 | (byte & 0x7F) << 7)
    if element == "float8_e4m3fn":
        value = tl.where((byte & 0x7F) == 0x7F, float("nan"), small * 256.0)
    else:
        value = tl.where(byte == 0x80, float("nan"), small * 128.0)
    return value.to(tl.float16)


@triton.jit
def decode_e2m1(code: tl.tensor) -> tl.tensor:
    return _as_fp16((code & 8) << 12 | (code & 7) << 9).to(tl.float32) * 16384.0


@triton.jit
def decode_e8m0(byte: tl.tensor, dtype: tl.constexpr = tl.float32) -> tl.tensor:
    """2 ** (byte - 127), in float32 or bf16. Byte 0 is subnormal, and byte 255 is NaN."""
    bits = tl.where(byte == 255, 0x7FC0, tl.maximum(byte.to(tl.int32) << 7, 0x40))
    return (bits.to(tl.uint16) if dtype == tl.bfloat16 else bits << 16).to(dtype, bitcast=True)


@triton.jit
def code_value(
    byte: tl.tensor, half: tl.tensor, table: tl.tensor, ENTRIES: tl.constexpr
) -> tl.tensor:
    """The float32 value of the low (`half` 0) or high (1) nibble, from E2M1 or from a table."""
    nibble = (byte >> (4 * half)) & 15
    if ENTRIES == 0:
        value = decode_e2m1(nibble)
    elif ENTRIES == 8:
        value = tl.load(table + (nibble & 7)).to(tl.float32) * (1 - 2 * (nibble >> 3))
    elif ENTRIES == 16:
        value = tl.load(table + nibble).to(tl.float32)
    else:
        value = tl.load(table + 2 * byte + half).to(tl.float32)
    return value


@triton.jit
def table_is_e2m1(values: tl.tensor, entry: tl.tensor, ENTRIES: tl.constexpr) -> tl.tensor:
    """`values` is the whole table, and `entry` numbers them."""
    usual = decode_e2m1(entry // 2 >> 4 * (entry % 2) if ENTRIES > 16 else entry)
    return tl.sum((values.to(tl.float32) != usual).to(tl.int32), 0) == 0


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


@triton.jit
def e4m3_plane(
    words: tl.tensor, plane: tl.constexpr, cuda_arch: tl.constexpr, in_pairs: tl.constexpr
) -> tl.tensor:
    """One byte of each 16-bit word, as fp16. `in_pairs`: both bytes of one word of every two."""
    ptx: tl.constexpr = _e4m3_ptx(plane, cuda_arch, in_pairs)
    return tl.inline_asm_elementwise(ptx, "=r,r", [words], tl.float16, is_pure=True, pack=2)


@triton.constexpr_function
def _scaled_e2m1(factors: tuple[str, ...], sm90: bool) -> str:
    """Each half of `x` has a code's sign in bit 15 and its magnitude in bits 6 to 8.

    As bf16 that is the value times 2 ** -126. With `bias` first, the products cover every scale.
    """
    multiply = "mul.rn.bf16x2 x, x, {};" if sm90 else "fma.rn.bf16x2 x, x, {}, minus_zero;"
    constants = (
        ".reg .b32 bias, minus_zero; mov.b32 bias, 0x7E807E80; mov.b32 minus_zero, 0x80008000;"
    )
    return f"{constants} and.b32 x, x, 0x81C081C0; {''.join(map(multiply.format, factors))}"


@triton.constexpr_function
def _e2m1_plane_ptx(plane: int, sm90: bool, small: bool, in_halves: bool = False) -> str:
    """With `in_halves` the result is two 16-bit operands."""
    out, word, scale = ("{$0, $1}", "$2", "$3") if in_halves else ("$0", "$1", "$2")
    # The two planes of a byte make the same blend, so it is compiled once.
    low = f"shl.b32 signs, {word}, 8; shl.b32 x, {word}, 2;"
    high = f"mov.b32 signs, {word}; shr.u32 x, {word}, 6;"
    return f"""{{ .reg .b32 x, signs; {(low, high)[plane // 2]}
        lop3.b32 x, signs, x, 0x88008800, 0xE4; shl.b32 x, x, {(4, 0)[plane % 2]};
        {_scaled_e2m1(("bias", scale)[small:], sm90)} mov.b32 {out}, x; }}"""


@triton.jit
def e2m1_plane(
    words: tl.tensor,
    scales: tl.tensor,
    plane: tl.constexpr,
    sm90: tl.constexpr,
    small: tl.constexpr,
) -> tl.tensor:
    """One nibble of each 16-bit word, scaled. `small` leaves it 2 ** 126 too small."""
    ptx: tl.constexpr = _e2m1_plane_ptx(plane, sm90, small)
    return tl.inline_asm_elementwise(ptx, "=r,r,r", [words, scales], tl.bfloat16, True, 2)


@triton.jit
def _plane_of_word(
    words: tl.tensor,
    scales: tl.tensor,
    plane: tl.constexpr,
    SM90: tl.constexpr,
    FOLDED: tl.constexpr,
) -> tl.tensor:
    ptx: tl.constexpr = _e2m1_plane_ptx(plane, SM90, FOLDED, True)
    low, high = tl.inline_asm_elementwise(
        ptx, "=h,=h,r,r", [words, scales], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=1
    )
    return tl.join(low, high)


@triton.jit
def unpack_word(
    words: tl.tensor, scales: tl.tensor, SM90: tl.constexpr, FOLDED: tl.constexpr
) -> tl.tensor:
    """The scaled nibbles of [a, b, c] words as [a, b, c, 2, 2, 2], in the order 0 4 1 5 2 6 3 7."""
    planes: tl.tuple = ()
    for plane in tl.static_range(4):
        planes += (_plane_of_word(words, scales, plane, SM90, FOLDED),)
    even, odd = tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3])
    return tl.join(even, odd).permute(0, 1, 2, 4, 5, 3)


@triton.constexpr_function
def _unpack_pair(masked: bool, sm90: bool, folded: bool) -> str:
    # One nibble goes to the bottom of each half, and is then copied to bits 6 to 9 and 12 to 15.
    # Multiplications do the shifts, because the unit for logic is the busier one.
    spread = "prmt.b32 x, $2, $3, $4;"
    if not masked:
        spread = "prmt.b32 x, $2, 0, $4; mul.lo.u32 x, x, 0x1001; and.b32 x, x, 0x000F000F;"
    return f"""{{ .reg .b32 x; {spread} mul.lo.u32 x, x, 0x1040;
        {_scaled_e2m1(("bias", "$5")[folded:], sm90)} mov.b32 {{$0, $1}}, x; }}"""


@triton.jit
def scale_pairs(words: tl.tensor, byte: tl.tensor) -> tl.tensor:
    """Byte `byte` of each word, in both halves of an int32."""
    operands = words, byte * 0x0101 + 0x4040
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, 0, $2;", "=r,r,r", operands, tl.int32, True, 1
    )


@triton.jit
def scale_factors(pairs: tl.tensor, FOLDED: tl.constexpr) -> tl.tensor:
    """The result of `scale_pairs` as bf16."""
    if FOLDED:
        factors = (pairs + 126 * 0x00010001) << 7
    else:  # the maximum makes byte 0 2 ** -127, and s * 0 + s makes byte 255's infinity NaN
        factors = tl.inline_asm_elementwise(
            """{ .reg .b32 s, least, zero; mov.b32 least, 0x00400040; mov.b32 zero, 0;
            shl.b32 s, $1, 7; max.bf16x2 s, s, least; fma.rn.bf16x2 $0, s, zero, s; }""",
            "=r,r",
            [pairs],
            tl.int32,
            is_pure=True,
            pack=1,
        )
    return factors


@triton.jit
def warp_has_large_scale(pairs: tl.tensor) -> tl.tensor:
    """A scalar that differs between warps, so what depends on it must hold no barrier.

    Triton's reductions would join all warps. These three statements share one scope instead.
    """
    opening: tl.constexpr = "{ .reg .b32 bits; .reg .pred large; mov.b32 bits, 0; // $0"
    tl.inline_asm_elementwise(opening, "=r", [], tl.int32, False, 1)
    tl.inline_asm_elementwise("or.b32 bits, bits, $1; // $0", "=r,r", [pairs], tl.int32, False, 1)
    closing: tl.constexpr = """and.b32 bits, bits, $1; setp.ne.u32 large, bits, 0;
        vote.sync.any.pred large, large, -1; selp.b32 $0, 1, 0, large; }"""
    return tl.inline_asm_elementwise(closing, "=r,r", [LARGE_SCALE_BIT], tl.int32, False, 1) != 0


@triton.jit
def unpack_byte(
    words: tl.tensor,
    byte: tl.tensor,
    scales: tl.tensor,
    WHOLE_WORDS: tl.constexpr,
    SM90: tl.constexpr,
    FOLDED: tl.constexpr,
) -> tl.tuple:
    """The scaled low and high nibble of byte `byte` of each word.

    A thread that unpacks `WHOLE_WORDS` masks each word once, instead of each pair.
    """
    if WHOLE_WORDS:  # the selector's 8s repeat a sign bit, which is zero in a masked word
        low, high, selector = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F, byte * 0x0101 + 0x8480
    else:
        low, high, selector = words, words, byte + 0x4440
    return tl.inline_asm_elementwise(
        _unpack_pair(WHOLE_WORDS, SM90, FOLDED),
        "=h,=h,r,r,r,r",
        [low, high, selector, scales],
        (tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=1,
    )
