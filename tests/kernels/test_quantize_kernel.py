"""The Triton quantizer gives the bits of its torch twin."""

import pytest
import torch

from mla_fx import formats

quantize = pytest.importorskip("mla_fx.lowering.triton.quantize_launch").quantize


def assert_same_bits(values, rule):
    for got, want in zip(
        quantize(values, rule), formats.quantize_mxfp4(values.cpu(), rule), strict=True
    ):
        assert got.dtype == torch.uint8 and torch.equal(got.cpu(), want)


@pytest.mark.parametrize("rule", ["floor", "even"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(rule, dtype, device):
    """NaN, infinity, subnormal numbers and ties among them: with its neighbours, then shuffled."""
    every = torch.arange(-(2**15), 2**15).short()
    nearby = (every.int() + torch.randint(0, 1024, every.shape)).argsort()
    values = torch.stack([every, every[nearby], every[torch.randperm(2**16)]]).view(dtype)
    assert_same_bits(values.to(device), rule)


@pytest.mark.parametrize("rule", ["floor", "even"])
def test_float32_of_every_size(rule, device):
    values = torch.randn(277, 96) * torch.arange(-149.0, 128).exp2()[:, None]
    assert_same_bits(values.to(device), rule)


def test_any_layout(device):
    values = torch.randn(3, 70, 131, device=device).bfloat16()
    for view in values[..., 3:99], values[:, :64].mT, values.flatten()[1:65]:
        assert_same_bits(view, "floor")
