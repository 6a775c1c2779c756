"""Launches the quantizer. Importing this imports Triton."""

import torch
from torch import Tensor

from mla_fx.formats import BLOCK, LARGEST_SCALE, SCALE_RULES
from mla_fx.kernels.common.launch import Value, compiled, pointer
from mla_fx.kernels.quantize import quantize_kernel
from mla_fx.lowering.device import gpu
from mla_fx.lowering.triton.linear_kernels import Launch

BLOCKS_A_CTA = 128


def quantize_launch(values: Tensor, scale_rule: str, arch: str) -> Launch:
    pointers = pointer(values.dtype, 16), pointer(torch.uint8, 16), pointer(torch.uint8, 16)
    constants = SCALE_RULES[scale_rule], LARGEST_SCALE, BLOCKS_A_CTA
    kernel = compiled(quantize_kernel, (*pointers, Value("i64"), *constants), values.device, arch)
    grid = -(-values.numel() // (BLOCK * BLOCKS_A_CTA)), 1
    return Launch(kernel, grid, (None,) * len(constants))


def quantize(values: Tensor, scale_rule: str) -> tuple[Tensor, Tensor]:
    *rows, depth = values.shape
    device, on_gpu = values.device, values.is_cuda
    codes = values.new_empty(*rows, depth // 2, dtype=torch.uint8)
    scales = values.new_empty(*rows, depth // BLOCK, dtype=torch.uint8)
    if not values.is_contiguous() or values.data_ptr() & 15:
        values = values.clone(memory_format=torch.contiguous_format)
    with torch.cuda.device(values.get_device()):
        kernel, grid, constants = quantize_launch(values, scale_rule, gpu(device).arch)
        kernel.load()
        stream = torch.cuda.current_stream().cuda_stream if on_gpu else 0
        kernel(grid, stream, values, codes, scales, scales.numel(), *constants)
    return codes, scales
