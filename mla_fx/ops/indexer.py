"""The two ops of a sparse indexer. Only rewrites call them."""

from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.formats import FLOAT_TYPES, FP8_TYPES
from mla_fx.ops.library import define

OPERAND_TYPES = (*FLOAT_TYPES, *FP8_TYPES)
# In float32, adding a relevance to a bias this low leaves the bias.
SWAMPING = -(2.0**100)


class IndexerCall(NamedTuple):
    """The arguments of `torch.ops.mla_fx.indexer`, in order.

        score[b, q, h, k] = probes[b, q, h] . keys[b, k] * probe_scales[b, q, h] * key_scales[b, k]
        relevance[b, q, k] = sum(weights[b, q, h] * relu(score) over h) * key_weights[b, k]
        out = where(starts <= k < ends and visible, relevance + bias, fill)

    Under a bias of `SWAMPING` or less, the relevance counts as 0. Sums are in float32, and `out` is
    float32 and contiguous. Any tensor may have any strides and alignment.
    """

    probes: Tensor  # [batch, tokens, heads, width], of a type in `OPERAND_TYPES`
    keys: Tensor  # [batch, length, width], likewise
    weights: Tensor  # [batch, tokens, heads]
    probe_scales: Tensor | None = None  # [batch, tokens, heads]
    key_scales: Tensor | None = None  # [batch, length]
    key_weights: Tensor | None = None  # [batch, length]
    starts: Tensor | None = None  # [batch, tokens]
    ends: Tensor | None = None  # [batch, tokens]
    visible: Tensor | None = None  # [batch, tokens, length]
    bias: Tensor | None = None  # [batch, tokens, length]
    fill: float | None = None  # None is minus infinity, which a schema cannot spell
    # The `Policy`. Later arguments follow it, with defaults, so that stored programs still load.
    executor: str = "auto"
    precision: str = "full"
    autotune: bool = False


class TopKCall(NamedTuple):
    """The arguments of `torch.ops.mla_fx.top_k`: `x.topk(k)`, in the order of the indices.

    NaN is the largest value. Among equal values the lowest indices are picked.
    """

    x: Tensor  # [..., length]. bf16, fp16 or float32.
    k: int
    executor: str = "auto"
    precision: str = "full"
    autotune: bool = False


def check_indexer(call: IndexerCall) -> None:
    """Raises an error that names the argument at fault."""
    for name, rank in (("probes", 4), ("keys", 3)):
        if (found := getattr(call, name).dim()) != rank:
            raise ValueError(f"indexer: {name} has {found} dimensions, but must have {rank}")
    (batch, tokens, heads, width), length = call.probes.shape, call.keys.shape[1]
    integers = torch.int32, torch.int64
    for name, shape, types in (
        ("probes", (batch, tokens, heads, width), OPERAND_TYPES),
        ("keys", (batch, length, width), OPERAND_TYPES),
        ("weights", (batch, tokens, heads), FLOAT_TYPES),
        ("probe_scales", (batch, tokens, heads), FLOAT_TYPES),
        ("key_scales", (batch, length), FLOAT_TYPES),
        ("key_weights", (batch, length), FLOAT_TYPES),
        ("starts", (batch, tokens), integers),
        ("ends", (batch, tokens), integers),
        ("visible", (batch, tokens, length), (torch.bool,)),
        ("bias", (batch, tokens, length), FLOAT_TYPES),
    ):
        if (given := getattr(call, name)) is None:
            continue
        if given.dtype not in types:
            raise TypeError(f"indexer: {name} is {given.dtype}, but must be one of {types}")
        if given.shape != shape:
            raise ValueError(f"indexer: {name} has shape {[*given.shape]}, not {[*shape]}")
        if given.device != call.probes.device:
            raise ValueError(f"indexer: {name} is on {given.device}, unlike probes")


def check_top_k(call: TopKCall) -> None:
    x, k = call[:2]
    if x.dtype not in FLOAT_TYPES:
        raise TypeError(f"top_k: x is {x.dtype}, not bf16, fp16 or float32")
    if x.dim() == 0 or not 0 <= k <= x.shape[-1]:
        raise ValueError(f"top_k: k is {k}, but x has shape {[*x.shape]}")


def new_relevance(call: IndexerCall) -> Tensor:
    shape = *call.probes.shape[:2], call.keys.shape[1]
    return call.probes.new_empty(shape, dtype=torch.float32)


def new_picks(call: TopKCall) -> tuple[Tensor, Tensor]:
    shape = *call.x.shape[:-1], call.k
    return call.x.new_empty(shape), call.x.new_empty(shape, dtype=torch.int64)


indexer = define("indexer", IndexerCall, new_relevance)
top_k = define("top_k", TopKCall, new_picks)
