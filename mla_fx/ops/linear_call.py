"""The one linear that every executor computes."""

from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.formats import BLOCK, CODE_TYPES, FLOAT_TYPES, SCALE_TYPES, TABLE_SHAPES
from mla_fx.torch_internals import as_the_graph_named_it


class LinearCall(NamedTuple):
    """The arguments of `torch.ops.mla_fx.linear`, in order.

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
    # The `Policy`. Later arguments follow it, with defaults, so that stored programs still load.
    executor: str = "auto"
    precision: str = "full"
    autotune: bool = False


def check(call: LinearCall) -> None:
    """Raises an error that names the argument at fault."""
    x, codes, scales, bias, code_table = call[:5]
    out_dtype = as_the_graph_named_it(call.out_dtype)
    for name, given, types in (
        ("x", x, FLOAT_TYPES),
        ("codes", codes, CODE_TYPES),
        ("scales", scales, SCALE_TYPES),
        ("bias", bias, FLOAT_TYPES),
        ("code_table", code_table, (*FLOAT_TYPES, torch.float64)),
    ):
        if given is not None and given.dtype not in types:
            raise TypeError(
                f"mxfp4_linear: {name} is {given.dtype}, but must be one of "
                + ", ".join(map(str, types))
            )
        if given is not None and given.device != x.device:
            raise ValueError(f"mxfp4_linear: {name} is on {given.device}, but x is on {x.device}")
    if out_dtype not in (None, x.dtype, torch.float32):
        raise TypeError(f"mxfp4_linear: out_dtype is {out_dtype}, but must be x's type or float32")

    def require(holds: bool, name: str, given: Tensor, wanted: str) -> None:
        if not holds:
            raise ValueError(f"mxfp4_linear: {name} has shape {list(given.shape)}, but {wanted}")

    require(len(codes.shape) in (2, 3), "codes", codes, "must be [N, K / 2] or [batch, N, K / 2]")
    require(len(x.shape) > 0, "x", x, "must be [..., K]")
    *leading, depth = x.shape
    *weight_rows, code_bytes = codes.shape
    require(depth % BLOCK == 0, "x", x, "K, its last size, must be a multiple of 32")
    require(code_bytes * 2 == depth, "codes", codes, f"x's K of {depth} takes {depth // 2} bytes")
    if len(weight_rows) == 2:
        batched = len(leading) == 2 and leading[0] == weight_rows[0]
        require(batched, "x", x, f"batched codes need [{weight_rows[0]}, M, {depth}]")
    wanted = [*weight_rows, depth // BLOCK]
    require(list(scales.shape) == wanted, "scales", scales, f"blocks of 32 need {wanted}")
    if bias is not None:
        require(list(bias.shape) == weight_rows, "bias", bias, f"must be {weight_rows}")
    if code_table is not None:
        known = any(tuple(code_table.shape) == shape for shape in TABLE_SHAPES)
        require(known, "code_table", code_table, f"must have one of the shapes {TABLE_SHAPES}")
