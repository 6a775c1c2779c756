"""AITER's own `gemm_a16wfp4` in Triton's interpreter, where AITER_SOURCE names a checkout.

It holds our calls, and the stand-in, to the real thing.
"""

import importlib
import importlib.machinery
import os
import pathlib
import sys
import types

import pytest
import torch
import triton

from mla_fx.lowering.aiter import settings
from mla_fx.ops.linear import linear
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import with_policy
from tests.amd.stand_in import StandIn
from tests.linear_cases import BF16, FP32, operands
from tests.numerics import relative_error

GEMM = "aiter.ops.triton.gemm.basic.gemm_a16wfp4"
QUANTIZER = "aiter.ops.triton._triton_kernels.quant.quant"
# The interpreter has no bf16 arithmetic, and its `not` is Python's. These keep the meaning.
FOR_THE_INTERPRETER = {
    "x = x.reshape(BLOCK_SIZE_M,": "x = x.to(tl.float32).reshape(BLOCK_SIZE_M,",
    "(not saturate_mask)": "(~saturate_mask)",
    "= not (saturate_mask": "= ~(saturate_mask",
}
SOURCE = os.environ.get("AITER_SOURCE")
HAS_DOT_SCALED = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 8)
pytestmark = [
    pytest.mark.skipif(not SOURCE, reason="set AITER_SOURCE to a checkout of AITER"),
    pytest.mark.skipif(
        not HAS_DOT_SCALED or torch.cuda.is_available(), reason="needs Triton 3.8's interpreter"
    ),
]


def module(name, **members):
    made = types.ModuleType(name)
    vars(made).update(members, __spec__=importlib.machinery.ModuleSpec(name, None, is_package=True))
    return made


@pytest.fixture
def real_gemm(install, tmp_path):
    """The stand-in, with AITER's GEMM. Its packages' `__init__`s are skipped: they need ROCm."""
    root, modules = pathlib.Path(SOURCE), StandIn("gfx950").modules()
    del modules[GEMM]
    for folder in (
        (root / "aiter/ops/triton").rglob("*/"),
        [root / "aiter/ops", root / "aiter/ops/triton"],
    ):
        for path in folder:
            name = ".".join(path.relative_to(root).parts)
            modules[name] = module(name, __path__=[str(path)])
    for name, members in {
        "aiter.jit.utils.torch_guard": {"torch_compile_guard": lambda **_: lambda op: op},
        "aiter.ops.triton.utils._triton.arch_info": {
            "is_fp4_avail": lambda: True,
            "get_arch": lambda: "gfx950",
        },
    }.items():
        modules[name] = module(name, **members)
    source = (root / QUANTIZER.replace(".", "/")).with_suffix(".py").read_text()
    for old, new in FOR_THE_INTERPRETER.items():
        assert old in source, f"AITER's quantizer no longer has {old!r}"
        source = source.replace(old, new)
    (tmp_path / "quant.py").write_text(source)
    modules[QUANTIZER.removesuffix(".quant")].__path__.insert(0, str(tmp_path))
    install("gfx950", modules)
    importlib.import_module(GEMM)
    yield
    for name in [name for name in sys.modules if name.startswith("aiter.") and name not in modules]:
        del sys.modules[name]


@pytest.mark.parametrize("shape", settings.GEMM)
def test_each_published_setting(real_gemm, monkeypatch, shape):
    monkeypatch.setitem(settings.GEMM, sizes := (5, 130, shape[2]), settings.GEMM[shape])
    x, codes, scales = operands(*sizes)
    got = linear(*with_policy(LinearCall(x, codes, scales, out_dtype=FP32), "aiter", "fast"))
    assert relative_error(got, StandIn("gfx950").gemm_a16wfp4(x, codes, scales, dtype=FP32)) < 1e-5


def test_strides_and_a_bias(real_gemm):
    x, codes, scales = operands(6, 40, 512)
    bias = torch.randn(40).to(BF16)
    want = StandIn("gfx950").gemm_a16wfp4(x, codes, scales, dtype=FP32) + bias
    strided = (matrix.T.contiguous().T for matrix in (x, codes, scales))
    got = linear(*with_policy(LinearCall(*strided, bias), "aiter", "fast"))
    assert got.dtype == BF16 and relative_error(got, want) < 2**-8
