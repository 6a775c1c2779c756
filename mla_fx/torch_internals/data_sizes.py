"""Makes up for what torch before 2.13 cannot do with a size that data decides."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

IS_NEEDED = torch.__version__ < "2.13"


def with_empty_softmax(table: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Decompositions whose softmax does not assert that there is a logit. Eager's does not."""
    usual = table[torch.ops.aten._softmax.default]

    def softmax(logits: Tensor, dim: int, half_to_float: bool) -> Tensor:
        size = logits.shape[dim] if logits.ndim else 1
        if isinstance(size, int) or not has_free_unbacked_symbols(size):
            return usual(logits, dim, half_to_float)
        wide = logits.contiguous().to(torch.promote_types(logits.dtype, torch.float32))
        one_more = [1 if n == dim % wide.ndim else size for n, size in enumerate(wide.shape)]
        top = torch.cat([wide, wide.new_full(one_more, -torch.inf)], dim).amax(dim, keepdim=True)
        weights = (wide - top).exp()
        return (weights / weights.sum(dim, keepdim=True)).to(wide if half_to_float else logits)

    return table | {torch.ops.aten._softmax.default: softmax}


def unit_dims_to_restride(tensor: Tensor) -> list[int]:
    """Inductor sorts the strides of an op's arguments, and fails on one that data decides."""
    if not IS_NEEDED:
        return []
    return [
        dim
        for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True))
        if statically_known_true(size == 1) and has_free_unbacked_symbols(stride)
    ]
