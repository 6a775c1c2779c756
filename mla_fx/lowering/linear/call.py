"""The one linear that every executor computes."""

from typing import NamedTuple

import torch
from torch import Tensor


class LinearCall(NamedTuple):
    """The arguments of `torch.ops.mla_fx.linear`, in order; a `Policy` follows them.

        weight = dequantize_mxfp4(codes, scales, x.dtype, code_table)
        out = x @ weight.mT + bias

    Sums are in float32, and `out` is contiguous. Any tensor may have any strides and alignment.
    """

    # [..., K], or [batch, M, K] with batched weights. bf16, fp16 or float32.
    x: Tensor
    # [N, K / 2] or [batch, N, K / 2], low nibble first, of a type in `formats.CODE_TYPES`.
    codes: Tensor
    # [N, K / 32] or [batch, N, K / 32], of a type in `formats.SCALE_TYPES`. Byte 255 is NaN.
    scales: Tensor
    # [N] or [batch, N]. bf16, fp16 or float32.
    bias: Tensor | None = None
    # The values of the codes, where the graph reads them from a tensor, in one of
    # `formats.TABLE_SHAPES`. They are nearly always E2M1's, but any must give the right answer.
    code_table: Tensor | None = None
    # x's type, which None also means, or float32.
    out_dtype: torch.dtype | None = None
    # The graph has rounded x to MXFP4 itself: each block of 32 along K is E2M1 values times one
    # power of two. Quantizing x again then loses nothing, so an FP4 x FP4 GEMM may run even under
    # precision="full". Executors that take x as it is ignore this.
    quantized_activations: bool = False
