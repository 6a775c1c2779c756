"""`mxfp4_linear`, and `torch.ops.mla_fx.linear`, the op that every rewritten linear becomes."""

from typing import Any

from torch import Tensor

from mla_fx.formats import dequantize_mxfp4
from mla_fx.ops.library import define, no_gradient
from mla_fx.ops.linear_call import LinearCall, check
from mla_fx.ops.policy import check_policy
from mla_fx.torch_internals import direct


def _fake(call: LinearCall) -> Tensor:
    check(call)
    return call.x.new_empty(*call.x.shape[:-1], call.codes.shape[-2], dtype=call.out_dtype)


def _backward(given: dict[str, Any], name: str, gradient: Tensor) -> Tensor:
    x, codes = given["x"], given["codes"]
    if name == "x":
        return gradient.to(x.dtype) @ dequantize_mxfp4(
            codes, given["scales"], x.dtype, given["code_table"]
        )
    if name == "bias":
        return gradient.reshape(*codes.shape[:-2], -1, codes.shape[-2]).sum(-2)
    return no_gradient(given, name, gradient)


linear = define("linear", LinearCall, _fake, _backward)


def mxfp4_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    executor: str = "auto",
    precision: str = "full",
) -> Tensor:
    """`x @ weight.T + bias` in x's type, for a weight that stays packed in MXFP4.

    x: [..., K] in bf16, fp16 or float32; K is a multiple of 32.
    codes: [N, K / 2] bytes, low nibble first.
    scales: [N, K / 32] E8M0 bytes. Byte 255 is NaN.
    bias: [N].

    For a batch of weights, codes, scales and bias gain a first dimension, and x is [batch, M, K].
    """
    for name, given in ("x", x), ("codes", codes), ("scales", scales), ("bias", bias):
        if not (isinstance(given, Tensor) or (name == "bias" and given is None)):
            raise TypeError(f"mxfp4_linear: {name} is a {type(given).__name__}, not a tensor")
    check_policy("mxfp4_linear", executor, precision)
    return direct.call(
        linear, (x, codes, scales, bias), None, None, False, executor, precision, False
    )
