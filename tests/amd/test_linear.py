"""MXFP4 linears on AITER's FP4 x FP4 GEMM."""

import pytest
import torch

from mla_fx.errors import ExecutorError
from mla_fx.lowering.aiter.settings import GEMM
from mla_fx.lowering.linear_problem import describe
from mla_fx.lowering.registry import choose
from mla_fx.ops.linear import linear
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import Policy, with_policy
from tests.amd.stand_in import StandIn, round_to_mxfp4
from tests.linear_cases import BF16, E2M1, FP16, FP32, operands, packed, reference
from tests.numerics import relative_error

TOLERANCE = {BF16: 2.5e-3, FP32: 1e-5}


@pytest.fixture
def arch():
    return "gfx950"


def on(device, call):
    return LinearCall(*(t.to(device) if isinstance(t, torch.Tensor) else t for t in call))


def check(amd, call):
    """AITER gives the product of the rounded activations."""
    out = linear(*with_policy(on(amd.device, call), "aiter", "fast"))
    want = reference(round_to_mxfp4(call.x).to(BF16), *call[1:4])
    assert out.is_contiguous() and out.dtype == (call.out_dtype or BF16)
    assert relative_error(out, want) < TOLERANCE[out.dtype]
    return amd.calls("gemm_a16wfp4")[-1]


@pytest.mark.parametrize("out_dtype", [None, FP32])
@pytest.mark.parametrize("bias", [None, BF16, FP32])
def test_bias_and_output_types(amd, bias, out_dtype):
    x, codes, scales = operands(6, 40, 512)
    bias = bias and torch.randn(40).to(bias)
    check(amd, LinearCall(x.view(2, 3, 512), codes, scales, bias, None, out_dtype))


def test_any_strides_and_packed_types(amd):
    x, codes, scales = operands(6, 40, 256)
    codes = codes.T.contiguous().T.view(torch.int8)
    scales = scales[:1].expand(40, -1).view(torch.float8_e8m0fnu)
    check(amd, LinearCall(x.T.contiguous().T, codes, scales))
    check(amd, LinearCall(x[0].contiguous(), codes, scales))


def test_the_published_settings_reach_the_gemm(amd):
    config = check(amd, LinearCall(*operands(32, 2880, 512)))["config"]
    tile = [config[f"BLOCK_SIZE_{size}"] for size in "MNK"]
    assert (tile, config["waves_per_eu"], config["NUM_KSPLIT"]) == ([4, 128, 512], 2, 1)
    assert check(amd, LinearCall(*operands(300, 8, 256)))["config"]["BLOCK_SIZE_M"] == 16
    assert all(depth % gemm.block_k == 0 for (_, _, depth), gemm in GEMM.items())


def test_a_nan_scale_shows(amd):
    x, codes, scales = operands(4, 8, 256)
    scales[3, 2] = 255
    out = linear(*with_policy(on(amd.device, LinearCall(x, codes, scales)), "aiter", "fast"))
    assert torch.equal(out.isnan().cpu(), reference(x, codes, scales).isnan())


def test_no_rows(amd):
    out = linear(*with_policy(on(amd.device, LinearCall(*operands(0, 8, 256))), "aiter", "fast"))
    assert out.shape == (0, 8) and not amd.log


def refused(amd, call, precision, cause):
    call = on(amd.device, call)
    with pytest.raises(ExecutorError, match=f"AITER.*{cause}.*; "):
        linear(*with_policy(call, "aiter", precision))
    assert (
        relative_error(linear(*with_policy(call, "auto", precision)), reference(*call[:5]))
        < TOLERANCE[BF16]
    )
    assert not amd.log


UNFIT = {
    "not torch.float16": lambda: LinearCall(*operands(4, 8, 256, FP16)),
    "multiple of 256": lambda: LinearCall(*operands(4, 8, 288)),
    "not a batch": lambda: LinearCall(torch.randn(2, 4, 256).to(BF16), *packed(2, 8, 256)),
    "from a tensor": lambda: LinearCall(*operands(4, 8, 256), None, torch.tensor(E2M1)),
}


@pytest.mark.parametrize("cause", UNFIT)
def test_problems_off_the_allow_list(amd, cause):
    refused(amd, UNFIT[cause](), "fast", cause)


def test_full_precision_does_not_round_activations(amd):
    refused(amd, LinearCall(*operands(4, 8, 256)), "full", "rounds the activations")


def test_operands_beyond_32_bit_offsets(install):
    install("gfx950", StandIn("gfx950").modules())
    x = torch.empty(2**16, 2**15, dtype=BF16, device="meta")
    problem = describe(LinearCall(x, *packed(8, 2**15, device="meta")))
    assert "32-bit" in choose("linear", problem, Policy(precision="fast")).passed_over["aiter"]


@pytest.mark.parametrize("arch", ["gfx942"])
def test_gfx942_has_no_fp4(amd):
    refused(amd, LinearCall(*operands(4, 8, 256)), "fast", "gfx942 lacks")
