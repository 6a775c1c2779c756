"""The one routed product that every executor computes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.formats import BLOCK, CODE_TYPES, FLOAT_TYPES, SCALE_TYPES, TABLE_SHAPES

INDEX_TYPES = (torch.int32, torch.int64)
SWIGLU_LAYOUTS = ("halves", "interleaved")


class ExpertLinearCall(NamedTuple):
    """The arguments of `torch.ops.mla_fx.expert_linear`, in order.

        y[t, j] = x[t, j] @ weight[experts[t, j]].T + bias[experts[t, j]]
        y = swiglu(y)                                       # if `swiglu`
        out[t] = sum(routing_weights[t, j] * y[t, j])       # if `routing_weights`

    Sums are in float32, and `out` is contiguous. Any tensor may have any strides and alignment.
    """

    # [T, K], one row for all of a token's experts, or [T, top, K]. bf16, fp16 or float32.
    x: Tensor
    # [E, N, K] in x's type. With `scales`, MXFP4 codes [E, N, K / 2], as in `LinearCall`.
    weight: Tensor
    # [E, N, K / 32]
    scales: Tensor | None = None
    # [E, N]. bf16, fp16 or float32.
    bias: Tensor | None = None
    # As in `LinearCall`.
    code_table: Tensor | None = None
    # [T] or [T, top], int32 or int64. Negative numbers count from the end. A number outside
    # [-E, E) raises on the CPU. On a GPU nothing is read for it, and its y is zero.
    experts: Tensor | None = None
    # [E], in place of `experts`, for rows of x [T, K] sorted by expert: where each one's rows end,
    # as `offs` of `grouped_mm`. Rows past the last end give zero. Ends that fall or lie outside
    # [0, T] raise on the CPU. On a GPU they are clamped.
    group_ends: Tensor | None = None
    # [T, top], with `experts` of that shape. bf16, fp16 or float32.
    routing_weights: Tensor | None = None
    # Where gate and up lie among the N columns, gate first: one of `SWIGLU_LAYOUTS`. See `Swiglu`.
    swiglu: str | None = None
    swiglu_alpha: float = 1.0
    swiglu_limit: float | None = None
    swiglu_offset: float = 0.0
    # x's type, which None also means, or float32.
    out_dtype: torch.dtype | None = None
    # The `Policy`. Later arguments follow it, with defaults, so that stored programs still load.
    executor: str = "auto"
    precision: str = "full"
    autotune: bool = False


TENSORS = 8  # the fields that come first


class Swiglu(NamedTuple):
    """`gate * sigmoid(alpha * gate) * (up + offset)`, after clamping both to `limit`."""

    layout: str
    alpha: float
    limit: float
    offset: float

    def split(self, y: Tensor) -> tuple[Tensor, Tensor]:
        if self.layout == "interleaved":
            return y[..., 0::2], y[..., 1::2]
        return y[..., : y.shape[-1] // 2], y[..., y.shape[-1] // 2 :]

    def __call__(self, y: Tensor) -> Tensor:
        gate, up = self.split(y)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.offset)

    def backward(self, y: Tensor, gradient: Tensor) -> Tensor:
        gate, up = self.split(y)
        gate_is_free, up_is_free = gate <= self.limit, up.abs() <= self.limit
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        sigmoid = torch.sigmoid(self.alpha * gate)
        slope = sigmoid * (1 + self.alpha * gate * (1 - sigmoid))
        both = [slope * (up + self.offset) * gate_is_free, gate * sigmoid * up_is_free]
        axis = -1 if self.layout == "interleaved" else -2
        return torch.stack([gradient * part for part in both], axis).flatten(-2)


def swiglu_of(call: ExpertLinearCall) -> Swiglu | None:
    if call.swiglu is None:
        return None
    limit = math.inf if call.swiglu_limit is None else call.swiglu_limit
    return Swiglu(call.swiglu, call.swiglu_alpha, limit, call.swiglu_offset)


def out_shape(call: ExpertLinearCall) -> tuple[int, ...]:
    each_pick = call.experts is not None and call.routing_weights is None
    picks = call.experts.shape[1:] if call.experts is not None and each_pick else ()
    return call.x.shape[0], *picks, call.weight.shape[1] // (1 if call.swiglu is None else 2)


def check(call: ExpertLinearCall) -> None:
    """Raises an error that names the argument at fault."""
    _check_types(call)
    x, weight, experts = call.x, call.weight, call.experts

    def require(holds: bool, name: str, wanted: str) -> None:
        if not holds:
            shape = list(getattr(call, name).shape)
            raise ValueError(f"expert_linear: {name} has shape {shape}, but {wanted}")

    def require_shape(name: str, *wanted: int) -> None:
        given = getattr(call, name)
        require(given is None or tuple(given.shape) == wanted, name, f"must be {list(wanted)}")

    require(len(weight.shape) == 3, "weight", "must be [experts, N, K], or K / 2 if it is packed")
    require(len(x.shape) in (2, 3), "x", "must be [tokens, K] or [tokens, top, K]")
    (count, columns, width), depth = weight.shape, x.shape[-1]
    require(count > 0, "weight", "there must be an expert")
    if call.scales is None:
        require(width == depth, "weight", f"x's K is {depth}; pass [experts, K, N] as weight.mT")
    else:
        require(depth % BLOCK == 0, "x", "K, its last size, must be a multiple of 32")
        require(width * 2 == depth, "weight", f"x's K of {depth} takes {depth // 2} bytes")
    require_shape("scales", count, columns, depth // BLOCK)
    require_shape("bias", count, columns)
    require_shape("group_ends", count)
    require(call.swiglu is None or columns % 2 == 0, "weight", "swiglu needs an even N")
    if call.code_table is not None:
        known = any(tuple(call.code_table.shape) == shape for shape in TABLE_SHAPES)
        require(known, "code_table", f"must have one of the shapes {TABLE_SHAPES}")
    if experts is None:
        require(len(x.shape) == 2, "x", "group_ends needs [rows, K]")
    else:
        fits = len(experts.shape) in (1, 2) and experts.shape[0] == x.shape[0]
        require(fits, "experts", f"must be [{x.shape[0]}] or [{x.shape[0]}, top], as x's tokens")
        if len(x.shape) == 3:
            require_shape("experts", *x.shape[:2])
        require_shape("routing_weights", *experts.shape)


def _check_types(call: ExpertLinearCall) -> None:
    x, is_packed = call.x, call.scales is not None
    for name, types in (
        ("x", FLOAT_TYPES),
        ("weight", CODE_TYPES if is_packed else (x.dtype,)),
        ("scales", SCALE_TYPES),
        ("bias", FLOAT_TYPES),
        ("code_table", (*FLOAT_TYPES, torch.float64)),
        ("experts", INDEX_TYPES),
        ("group_ends", INDEX_TYPES),
        ("routing_weights", FLOAT_TYPES),
    ):
        given = getattr(call, name)
        if given is not None and given.dtype not in types:
            when = f" {'with' if is_packed else 'without'} scales" * (name == "weight")
            raise TypeError(
                f"expert_linear: {name} is {given.dtype}, but{when} must be "
                + " or ".join(map(str, types))
            )
        if given is not None and given.device != x.device:
            raise ValueError(f"expert_linear: {name} is on {given.device}, but x is on {x.device}")
    if call.out_dtype not in (None, x.dtype, torch.float32):
        raise TypeError(f"expert_linear: out_dtype is {call.out_dtype}, not x's type or float32")

    has_picks = call.experts is not None and len(call.experts.shape) == 2
    settings, limit = (call.swiglu_alpha, call.swiglu_limit, call.swiglu_offset), call.swiglu_limit
    for holds, fault in (
        ((call.experts is None) != (call.group_ends is None), "give either experts or group_ends"),
        (call.routing_weights is None or has_picks, "routing_weights needs experts [tokens, top]"),
        (call.code_table is None or is_packed, "code_table needs scales"),
        (
            call.swiglu in (None, *SWIGLU_LAYOUTS),
            f"swiglu is {call.swiglu!r}, not None or one of {SWIGLU_LAYOUTS}",
        ),
        (
            call.swiglu is not None or settings == (1, None, 0),
            "swiglu_alpha, swiglu_limit and swiglu_offset need swiglu",
        ),
        (limit is None or limit >= 0, f"swiglu_limit is {limit}, but must not be negative"),
    ):
        if not holds:
            raise ValueError(f"expert_linear: {fault}")
