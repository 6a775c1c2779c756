"""A call as executors may know it when they plan: with each tensor's layout, but not its values."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int  # the address modulo 16


def layouts_of(call: Any) -> Any:
    """Fake and meta tensors will do."""

    def layout(t: Tensor) -> Layout:
        has_memory = t.untyped_storage().device.type != "meta"
        address = t.data_ptr() if has_memory else int(t.storage_offset()) * t.itemsize
        return Layout(t.shape, t.stride(), t.dtype, t.device, address & 15)

    return call._make(layout(item) if isinstance(item, Tensor) else item for item in call)


def row_alignment(layout: Layout) -> int:
    """In bytes, up to 16, of the start of every row."""
    offsets = zip(layout.shape[:-1], layout.strides[:-1], strict=True)
    strides = [stride * layout.dtype.itemsize for size, stride in offsets if size > 1]
    return math.gcd(16, layout.misalignment, *strides)


def has_aligned_rows(layout: Layout, unit: int = 16) -> bool:
    """Whether rows can be read in units of so many bytes."""
    size = layout.shape[-1] * layout.dtype.itemsize
    return size == 0 or (
        layout.strides[-1] == 1 and size % unit == row_alignment(layout) % unit == 0
    )
