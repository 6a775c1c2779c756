"""Accesses that are misaligned or out of bounds can leave the answer right."""

import pathlib
import shutil
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

from mla_fx.ops import expert_linear, mxfp4_linear, quantize_mxfp4
from tests import expert_cases
from tests.attention_cases import assert_right, run, to_device
from tests.kernels.test_attention_faults import CALLS
from tests.kernels.test_linear_kernels import preferring
from tests.linear_cases import BF16, FP32, TOLERANCE, operands, reference
from tests.numerics import relative_error


@pytest.mark.gpu
@pytest.mark.parametrize("work", [*CALLS, "linears", "specialized", "experts"])
def test_compute_sanitizer_finds_no_bad_access(work, monkeypatch):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("needs compute-sanitizer")
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # so that each tensor has its bounds
    sanitizer = "compute-sanitizer", "--error-exitcode=9", "--kernel-name-exclude", "kns=at6native"
    result = subprocess.run(
        [*sanitizer, sys.executable, "-m", "tests.kernels.test_sanitizer", work],
        cwd=pathlib.Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=900,
    )
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout


def attention(name):
    call = to_device(CALLS[name](), "cuda")
    assert_right(call, run(call, "triton"))
    for index in call.kv_indices, call.kv_lens, call.kv_indptr, call.qo_indptr:
        if index is not None:
            index.copy_(torch.randint(-3000, 3000, index.shape))
            run(call, "triton")


def linears():
    shapes = (1, 1, 32), (3, 33, 416), (17, 130, 1632), (70, 72, 192), (530, 40, 352)
    for shape, dtype in [*((shape, BF16) for shape in shapes), (shapes[1], FP32)]:
        x, codes, scales = operands(*shape, dtype, "cuda")
        out = mxfp4_linear(x, codes, scales, executor="triton")
        want = reference(x.cpu(), codes.cpu(), scales.cpu())
        assert out.numel() == 1 or relative_error(out.cpu(), want) < TOLERANCE[dtype]
        quantize_mxfp4(x)


def experts():
    """With expert numbers out of range, whose rows must read nothing."""
    for tokens, weights in (3, "mxfp4"), (21, "mxfp4"), (90, "mxfp4"), (21, "kn"):
        given = expert_cases.operands(tokens, 3, 2, 40, 160, weights)
        given["experts"][:3, 0] = torch.tensor([3, -4, 10**6])
        given = expert_cases.with_features(given, "halves sum")
        out = expert_linear(**tree_map_only(torch.Tensor, torch.Tensor.cuda, given))
        assert relative_error(out, expert_cases.reference(**given)) < 2 * TOLERANCE[BF16]


if __name__ == "__main__":  # under compute-sanitizer
    torch.manual_seed(0)
    others = {
        "linears": linears,
        "specialized": preferring("specialized")(linears),
        "experts": experts,
    }
    others.get(sys.argv[1], lambda: attention(sys.argv[1]))()
    torch.cuda.synchronize()
