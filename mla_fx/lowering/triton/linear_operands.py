"""What the specialized kernel reads: a workspace of reordered copies, and tensor descriptors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mla_fx.formats import BLOCK
from mla_fx.kernels.common.launch import Value, pointer
from mla_fx.kernels.linear.reordering import CHUNK, STRIP, Reordered
from mla_fx.kernels.linear.tilings import Tiling
from mla_fx.lowering.linear_problem import LinearProblem
from mla_fx.lowering.triton.linear_kernels import Launch
from mla_fx.torch_internals import allocator


class _Address(NamedTuple):
    """Stands for a tensor in a descriptor, which then keeps no memory alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class _Box(NamedTuple):
    """What one copy moves."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    swizzle: int  # bytes

    def layout(self) -> Any:
        return gl.NVMMASharedLayout(self.swizzle, 8 * self.dtype.itemsize, len(self.shape))

    def declare(self) -> Value:
        element = pointer(self.dtype, 16).type.removeprefix("*")
        return Value(f"tensordesc<{element}{list(self.shape)},{self.layout()!r}>")

    def descriptor(self, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        base = _Address(address, self.dtype)
        return TensorDescriptor(base, list(shape), [*strides, 1], list(self.shape), self.layout())


class Operands:
    def __init__(self, problem: LinearProblem, tiling: Tiling) -> None:
        p, t, strip = problem, tiling, STRIP.value
        self.slices = slices = t.splits * t.steps(p.depth // BLOCK) * t.blocks // 4
        strips = -(-p.columns // strip)
        scale_ctas = p.batch * strips * -(-slices // CHUNK.value)
        self.reorder_ctas = scale_ctas + p.batch * -(-p.rows // strip) * slices
        self.codes = _Box(torch.int32, (1, 64, 16), 64)
        self.scales = _Box(torch.int32, (1, t.padded_columns), 0)
        self.bands = [_Box(p.x.dtype, (rows, 128), 128) for rows in t.bands]
        self.no_band = (None,) * (2 - len(self.bands))
        self.x_shape = p.batch * p.rows, slices * 128
        self.codes_shape = p.batch, p.columns, p.depth // 8
        self.scales_shape = p.batch * slices, strips * strip
        self.scales_start = 2 * self.x_shape[0] * self.x_shape[1]
        self.large_start = self.scales_start + 4 * self.scales_shape[0] * self.scales_shape[1]
        self.new_workspace = allocator((self.large_start + 4 * scale_ctas,), torch.uint8, p.device)
        # Making a descriptor takes longer than a launch, and addresses recur.
        self.bind = functools.lru_cache(maxsize=1024)(self._bind)

    def declare(self) -> tuple:
        """`Reordered`, then the descriptors."""
        words = pointer(torch.int32, 16)
        reordered = Reordered(pointer(self.bands[0].dtype, 16), words, words, Value("i32"))
        boxes = self.codes, self.scales, *self.bands
        return reordered, *(box.declare() for box in boxes), *self.no_band

    def _bind(
        self, product: Launch, workspace: int, codes: int, codes_strides: tuple[int, int]
    ) -> tuple[tuple, Callable[[int, Any], None]]:
        """`Reordered` at these addresses, and the product with what `declare` describes."""
        scales = workspace + self.scales_start
        word_strides = codes_strides[0] // 4, codes_strides[1] // 4
        reordered = workspace, scales, workspace + self.large_start, self.slices
        return reordered, product.kernel.bind(
            product.grid,
            reordered,
            self.codes.descriptor(codes, self.codes_shape, word_strides),
            self.scales.descriptor(scales, self.scales_shape, self.scales_shape[1:]),
            *(band.descriptor(workspace, self.x_shape, self.x_shape[1:]) for band in self.bands),
            *self.no_band,
            *product.constants,
        )
