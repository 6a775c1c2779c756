"""MXFP4 to bf16 in PTX, two values to an instruction. `code_value` is the portable twin."""

import triton
import triton.language as tl


@triton.constexpr_function
def _multiply(factor: str, sm90: bool) -> str:
    if sm90:
        return f"mul.rn.bf16x2 v, v, {factor};"
    return f"mov.b32 zero, 0x80008000; fma.rn.bf16x2 v, v, {factor}, zero;"


@triton.constexpr_function
def _unpack_pair(masked: bool, sm90: bool) -> str:
    return (
        "{ .reg .b32 v, bias, zero;"
        # One nibble at the bottom of each half.
        + "prmt.b32 v, $2, $3, $4;"
        + ("" if masked else "and.b32 v, v, 0x000F000F;")
        # Copy it to bits 6 to 9 and 12 to 15, then keep the first's size and the second's sign.
        + "mul.lo.u32 v, v, 0x1040; and.b32 v, v, 0x81C081C0;"
        # As bf16 that is the value times 2 ** -126. Two products cover every scale exactly.
        + "mov.b32 bias, 0x7E807E80;"
        + _multiply("bias", sm90)
        + _multiply("$5", sm90)
        + "mov.b32 {$0, $1}, v; }"
    )


@triton.jit
def scale_pairs(words: tl.tensor, byte: tl.tensor) -> tl.tensor:
    """Byte `byte` of each word as a bf16 scale, in both halves of an int32."""
    # The maximum makes byte 0 2 ** -127, and s * 0 + s makes byte 255's infinity NaN.
    return tl.inline_asm_elementwise(
        """{ .reg .b32 s, least, zero; mov.b32 least, 0x00400040; mov.b32 zero, 0;
        prmt.b32 s, $1, 0, $2; shl.b32 s, s, 7;
        max.bf16x2 s, s, least; fma.rn.bf16x2 $0, s, zero, s; }""",
        "=r,r,r",
        [words, byte * 0x0101 + 0x4040],
        tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def unpack(
    words: tl.tensor,
    byte: tl.tensor,
    scales: tl.tensor,
    WHOLE_WORDS: tl.constexpr,
    SM90: tl.constexpr,
) -> tl.tuple:
    """The scaled low and high nibble of byte `byte` of each word.

    A thread that unpacks `WHOLE_WORDS` masks each word once, instead of each pair.
    """
    low, high = words, words >> 4
    if WHOLE_WORDS:
        low, high = low & 0x0F0F0F0F, high & 0x0F0F0F0F
    # The selector's 8s repeat a sign bit, which is zero in a masked word.
    return tl.inline_asm_elementwise(
        _unpack_pair(WHOLE_WORDS, SM90),
        "=h,=h,r,r,r,r",
        [low, high, byte * 0x0101 + 0x8480, scales],
        (tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=1,
    )
