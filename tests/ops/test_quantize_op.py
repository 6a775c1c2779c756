"""`mla_fx.ops.quantize_mxfp4`, and the plain-torch dequantization."""

import pytest
import torch

from mla_fx.formats import dequantize_mxfp4
from mla_fx.ops import quantize_mxfp4
from tests.linear_cases import BF16, E2M1, FP32, weight_of


def block(*values, device="cpu"):
    return torch.tensor([[*values, *[0.0] * (32 - len(values))]], device=device)


def test_dequantization_of_every_pair_of_bytes(device):
    every = torch.arange(256, dtype=torch.uint8, device=device)
    codes, scales = every.expand(256, 256), every[:, None].expand(256, 16)
    for dtype in BF16, torch.float16, FP32:
        got, want = dequantize_mxfp4(codes, scales, dtype), weight_of(codes, scales).to(dtype)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rule", ["floor", "even"])
def test_each_value_gets_the_nearest_code(rule, device):
    weight = torch.randn(3, 50, 96, device=device) * torch.randn(50, 1, device=device).mul(9).exp()
    codes, scales = quantize_mxfp4(weight, scale_rule=rule)
    factors = 2.0 ** (scales.double() - 127).repeat_interleave(32, -1)
    choices = factors[..., None] * torch.tensor(E2M1, device=device)
    least = (choices - weight[..., None]).abs().amin(-1)
    assert torch.equal((weight_of(codes, scales) - weight).abs(), least)


def test_ties_go_to_the_even_code(device):
    weight = block(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -5.0, device=device)
    assert weight_of(*quantize_mxfp4(weight))[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, -4]


@pytest.mark.parametrize(
    "largest, floor, even",
    [(4, 127, 127), (6.99, 127, 127), (7, 127, 128), (8, 128, 128), (0, 0, 0)],
)
def test_scale_rules(largest, floor, even, device):
    weight = block(-largest, device=device)
    assert quantize_mxfp4(weight)[1].item() == floor
    assert quantize_mxfp4(weight, scale_rule="even")[1].item() == even


@pytest.mark.parametrize("rule", ["floor", "even"])
def test_only_nan_and_infinity_become_nan(rule, device):
    tops = torch.nan, torch.inf, -torch.inf, torch.finfo(FP32).max, 1e-45
    weight = torch.cat([block(top, device=device) for top in tops], -1)
    codes, scales = quantize_mxfp4(weight, scale_rule=rule)
    assert scales.tolist() == [[255, 255, 255, 252, 0]]
    values = dequantize_mxfp4(codes, scales, BF16)
    assert values[:, :96].isnan().all() and values[:, 96:].isfinite().all()


@pytest.mark.parametrize("rule", ["floor", "even"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_bits_are_torchaos(rule, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    weight = (torch.randn(240, 256) * torch.arange(-120.0, 120).exp2()[:, None]).to(dtype)
    scales, codes = mx.to_mx(weight, torch.float4_e2m1fn_x2, 32, mx.ScaleCalculationMode(rule))
    got_codes, got_scales = quantize_mxfp4(weight, scale_rule=rule)
    assert torch.equal(got_codes, codes) and torch.equal(got_scales, scales.view(torch.uint8))


@pytest.mark.parametrize("shape", [(0, 64), (4, 0)], ids=str)
def test_empty_weights(shape, device):
    codes, scales = quantize_mxfp4(torch.empty(shape, device=device))
    assert (codes.shape, scales.shape) == ((shape[0], shape[1] // 2), (shape[0], shape[1] // 32))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"weight has shape \[4, 48\].*multiple of 32"):
        quantize_mxfp4(torch.zeros(4, 48))
    with pytest.raises(TypeError, match=r"weight is torch\.uint8"):
        quantize_mxfp4(torch.zeros(4, 32, dtype=torch.uint8))
    with pytest.raises(ValueError, match="scale_rule is 'ceil'"):
        quantize_mxfp4(torch.zeros(4, 32), scale_rule="ceil")


def test_opcheck(device):
    torch.library.opcheck(torch.ops.mla_fx.quantize.default, (torch.randn(64, 5, device=device).T,))
