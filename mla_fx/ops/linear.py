"""`mxfp4_linear`, and `torch.ops.mla_fx.linear`, the op that every rewritten linear becomes."""

from typing import Any

from torch import Tensor

from mla_fx.formats import dequantize_mxfp4
from mla_fx.lowering.executor import EXECUTORS, PRECISIONS, Policy, planned
from mla_fx.lowering.linear.call import LinearCall
from mla_fx.lowering.linear.problem import check, describe
from mla_fx.ops.library import define, no_gradient

_CALL_FIELDS = len(LinearCall._fields)


def _run(*args: Any) -> Tensor:
    call = LinearCall(*args[:_CALL_FIELDS])
    executor, plan = planned("linear", describe(call), Policy(*args[_CALL_FIELDS:]))
    return executor.run(plan, call)


def _fake(*args: Any) -> Tensor:
    call = LinearCall(*args[:_CALL_FIELDS])
    check(*call[:6])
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


linear = define(
    "linear(Tensor x, Tensor codes, Tensor scales, Tensor? bias=None, Tensor? code_table=None, "
    "ScalarType? out_dtype=None, bool quantized_activations=False, "
    'str executor="auto", str precision="full", bool autotune=False) -> Tensor',
    _run,
    _fake,
    _backward,
)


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
    if executor != "auto" and executor not in EXECUTORS:
        raise ValueError(
            f"mxfp4_linear: executor is {executor!r}, not 'auto' or one of {EXECUTORS}"
        )
    if precision not in PRECISIONS:
        raise ValueError(f"mxfp4_linear: precision is {precision!r}, not one of {PRECISIONS}")
    return linear(x, codes, scales, bias, None, None, False, executor, precision, False)
