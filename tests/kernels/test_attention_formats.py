"""Every code unpacks to its exact value, in PTX and in the portable twin."""

import dataclasses

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from mla_fx.formats import MXFP4, Format  # noqa: E402
from mla_fx.kernels.attention.planes import block_scales, unpack  # noqa: E402
from mla_fx.kernels.common.launch import CompiledKernel, InterpretedKernel, pointer  # noqa: E402
from mla_fx.lowering.device import gpu  # noqa: E402
from tests.attention_cases import E2M1  # noqa: E402


@dataclasses.dataclass(frozen=True)
class Variant:
    latent: Format
    planes: int
    dot_dtype: object
    cuda_arch: int
    word_bits: int = 16
    look_up_codes: bool = False
    shifted: bool = False


@triton.jit
def unpack_kernel(words, scales, out, v: tl.constexpr):
    at = tl.program_id(0) * 1024 + 8 * tl.arange(0, 128)[:, None] + tl.arange(0, 8)[None, :]
    factors = block_scales(tl.load(scales + at), None, v)
    planes = unpack(None, tl.load(words + at).to(tl.uint16), factors, v.latent, v)
    for i in tl.static_range(v.planes):
        tl.store(out + at * v.planes + i, planes[i].to(tl.float32))


def unpacked(words, scales, format, dot_dtype, cuda_arch, device):
    arch = gpu(torch.device(device)).arch
    if cuda_arch and not (arch.startswith("sm") and int(arch[2:]) >= cuda_arch):
        pytest.skip(f"needs sm{cuda_arch}")
    variant = Variant(format, 16 // format.bits, dot_dtype, cuda_arch)
    out = torch.empty(len(words), variant.planes)
    tensors = [t.to(device) for t in (words.int(), scales.int(), out)]
    declared = (*[pointer(t.dtype, 16) for t in tensors], variant)
    if device == "cpu":
        InterpretedKernel(unpack_kernel, declared)((len(words) // 1024, 1), 0, *tensors, None)
    else:
        kernel = CompiledKernel(unpack_kernel, declared, arch)
        kernel.load()
        stream = torch.cuda.current_stream().cuda_stream
        kernel((len(words) // 1024, 1), stream, *[t.data_ptr() for t in tensors], None)
    return tensors[2].cpu()


@pytest.mark.parametrize(
    "name, cuda_arch", [("e4m3fn", 0), ("e4m3fn", 80), ("e4m3fn", 89), ("e4m3fnuz", 0)]
)
def test_every_pair_of_fp8_bytes(name, cuda_arch, device):
    words = torch.arange(65536)
    got = unpacked(words, words * 0, Format(f"float8_{name}"), tl.float16, cuda_arch, device)
    pairs = torch.stack([words % 256, words // 256], 1).to(torch.uint8)
    want = pairs.view(getattr(torch, f"float8_{name}")).float()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("cuda_arch", [0, 80, 90])
def test_every_mxfp4_code_in_every_place_under_every_scale(cuda_arch, device):
    codes = torch.stack([torch.arange(64).roll(5 * i) % 16 for i in range(4)], 1).repeat(256, 1)
    scales = torch.arange(256).repeat_interleave(64)
    words = (codes << torch.arange(0, 16, 4)).sum(1)
    dtype = tl.bfloat16 if device == "cuda" else tl.float32
    got = unpacked(words, scales, MXFP4, dtype, cuda_arch, device)
    factors = torch.where(scales == 255, torch.nan, 2 ** (scales.double() - 127))
    want = (torch.tensor(E2M1).double()[codes] * factors[:, None]).float()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
