"""Packed values as float32, for the torch executors.

`mla_fx.formats` defines the results, in a spelling that the pass can trace. These look each byte up
whole, which a CPU does several times faster.
"""

import functools

import torch
from torch import Tensor

from mla_fx.formats import BLOCK, as_bytes, values_by_byte


def _look_up(table: Tensor, packed: Tensor) -> Tensor:
    index = as_bytes(packed).to(torch.int64, memory_format=torch.contiguous_format)
    return table.expand(*packed.shape[:-1], -1).gather(-1, index)


@functools.cache
def _fp8_values(dtype: torch.dtype) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()


def widen(values: Tensor) -> Tensor:
    if values.is_cpu and values.element_size() == 1:
        return _look_up(_fp8_values(values.dtype), values)
    return values.float()


def pair_table(code_table: Tensor | None, device: torch.device) -> Tensor:
    """Each byte's two float32 values, as one int64."""
    pairs = values_by_byte(code_table, device).clone(memory_format=torch.contiguous_format)
    return pairs.view(torch.int64)[:, 0]


def unpack_mxfp4(codes: Tensor, scales: Tensor, pairs: Tensor) -> Tensor:
    """Codes [..., K / 2] and scales [..., K / 32] as values [..., K], given a `pair_table`."""
    values = _look_up(pairs, codes).view(torch.float32)
    factors = scales.view(torch.float8_e8m0fnu).float()
    values.view(*factors.shape, BLOCK).mul_(factors[..., None])
    return values
