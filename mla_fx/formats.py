"""How values are stored, in plain PyTorch: the definitions that kernels and matchers are held to.

An MXFP4 block is 32 E2M1 codes, two to a byte with the low nibble first, and one E8M0 scale byte.
"""

import dataclasses

import torch
from torch import Tensor

BLOCK = 32
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
NAN_SCALE = 255
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
FP8_BLOCKS = (32, 64, 128)  # the columns that may share a scale
CODE_TYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
SCALE_TYPES = (torch.uint8, torch.float8_e8m0fnu)
# A value for each code; a size for each code without its sign bit; two values for each byte.
TABLE_SHAPES = ((16,), (8,), (256, 2))

# What each rule adds to the float32 bits of a block's largest size before it takes the exponent.
SCALE_RULES = {"floor": 0, "even": 1 << 21}
# 6 * 2 ** (252 - 127) is the last largest code that float32 and bf16 can hold.
LARGEST_SCALE = 252


@dataclasses.dataclass(frozen=True)
class Format:
    """A value is its element times the scale of its group."""

    element: str  # as PyTorch names the type
    scale: str | None = None  # "float" for any floating type, or "e8m0"
    group: int | str | None = None  # "tensor", "token", or a number of columns

    @staticmethod
    def of(dtype: torch.dtype, *scaling: int | str) -> "Format":
        return Format(str(dtype).removeprefix("torch."), *scaling)  # type: ignore[arg-type]

    @staticmethod
    def named(name: str) -> "Format":
        return Format(*(int(part) if part.isdigit() else part for part in name.split("/")))  # type: ignore[arg-type]

    @property
    def name(self) -> str:
        """What an op takes, such as "float8_e4m3fn/float/token"."""
        return f"{self.element}/{self.scale}/{self.group}" if self.scale else self.element

    def __str__(self) -> str:
        if self == MXFP4:
            return "MXFP4"
        return f"block-scaled {self.element}" if self.block else self.element

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.element)

    @property
    def bits(self) -> int:
        return 4 if self.element == MXFP4.element else 8 * self.dtype.itemsize

    @property
    def block(self) -> int:
        """The columns that share a scale, or 0 unless a row has several scales."""
        return self.group if isinstance(self.group, int) else 0

    def dequantize(
        self, stored: Tensor, scales: Tensor | None, table: Tensor | None = None
    ) -> Tensor:
        """In float32. `scales` lacks the last dimension unless there are blocks."""
        values = decode_codes(stored, table) if self.bits == 4 else stored.float()
        if scales is None:
            return values
        factors = (decode_scales(scales) if self.scale == "e8m0" else scales.float())[..., None]
        if not self.block:
            return values * factors
        return (values.unflatten(-1, (scales.shape[-1], self.block)) * factors).flatten(-2)


MXFP4 = Format("float4_e2m1fn_x2", "e8m0", BLOCK)


def as_bytes(packed: Tensor) -> Tensor:
    return packed if packed.dtype == torch.uint8 else packed.view(torch.uint8)


def decode_scales(scales: Tensor) -> Tensor:
    """2 ** (byte - 127) in float32, and NaN for byte 255."""
    byte = as_bytes(scales).int()
    # Both ends need the top mantissa bit: 2 ** -127 is subnormal, and it makes infinity NaN.
    ends = (byte == 0) | (byte == NAN_SCALE)
    return ((byte << 23) | (ends.int() << 22)).view(torch.float32)


def decode_codes(codes: Tensor, code_table: Tensor | None = None) -> Tensor:
    """The unscaled float32 values, [..., 2 * bytes].

    `code_table` replaces E2M1's values, in one of the `TABLE_SHAPES`.
    """
    pairs = values_by_byte(code_table, codes.device)
    return torch.nn.functional.embedding(as_bytes(codes).int(), pairs).flatten(-2)


def values_by_byte(code_table: Tensor | None, device: torch.device) -> Tensor:
    """A code table, or else E2M1, as float32 [256, 2]."""
    if code_table is not None and code_table.dim() == 2:
        return code_table.float()
    byte = torch.arange(256, dtype=torch.int32, device=device)
    nibbles = torch.stack([byte & 15, byte >> 4], -1)
    if code_table is not None:
        table = code_table.float()
        return (torch.cat([table, -table]) if len(table) == 8 else table)[nibbles]
    # Arithmetic, since copying a table to the GPU would break the capture of a CUDA graph.
    # E2M1 is the middle of float16's bits, with an exponent bias that is 14 smaller.
    bits = ((nibbles & 7) << 9) | ((nibbles & 8) << 12)
    return bits.short().view(torch.float16).float() * 2.0**14


def dequantize_mxfp4(
    codes: Tensor, scales: Tensor, dtype: torch.dtype, code_table: Tensor | None = None
) -> Tensor:
    """Codes [..., K / 2] and scales [..., K / 32] as values [..., K], rounded once to `dtype`."""
    return MXFP4.dequantize(codes, scales, code_table).to(dtype)


def quantize_mxfp4(values: Tensor, scale_rule: str = "floor") -> tuple[Tensor, Tensor]:
    """Values [..., K] as uint8 codes and scales. The Triton quantizer agrees bit for bit."""
    blocks = values.float().contiguous().unflatten(-1, (values.shape[-1] // BLOCK, BLOCK))
    bits = blocks.view(torch.int32)
    # As integers, sizes keep their order, and NaN and infinity come last.
    largest = (bits & 0x7FFFFFFF).amax(-1, keepdim=True).clamp_max(0x7F800000)
    finite = largest < 0x7F800000
    # E2M1's largest power of two is 4, hence the 2.
    scales = (((largest + SCALE_RULES[scale_rule]) >> 23) - 2).clamp(0, LARGEST_SCALE)
    sizes = blocks.abs() * ((254 - scales) << 23).view(torch.float32)

    nibbles = (bits < 0).to(torch.uint8) << 3
    for code in range(1, 8):
        midpoint = (E2M1[code - 1] + E2M1[code]) / 2
        nibbles += sizes > midpoint if code % 2 else sizes >= midpoint  # ties go to the even code
    nibbles = (nibbles * finite).flatten(-2)
    scales = torch.where(finite, scales, NAN_SCALE).squeeze(-1)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4), scales.to(torch.uint8)
