"""`mla_fx.ops.mxfp4_linear`."""

import pytest
import torch
import torch.nn.functional as F

import mla_fx
from mla_fx.errors import ExecutorError
from mla_fx.lowering.torch import linear as torch_executor
from mla_fx.ops import mxfp4_linear
from tests.graphs import compile_and_run
from tests.linear_cases import BF16, FP16, FP32, TOLERANCE, operands, packed, reference, weight_of
from tests.numerics import relative_error


@pytest.mark.parametrize("executor", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("batch", [(), (3,)], ids=["one", "batch"])
def test_against_float64(executor, dtype, batch, device, monkeypatch):
    monkeypatch.setattr(torch_executor, "WEIGHTS_AT_A_TIME", 1)  # several pieces
    x, bias = (torch.randn(s, device=device).to(dtype) for s in ((3, 5, 96), (*batch, 41)))
    weight = packed(*batch, 41, 96, device=device)
    for given in None, bias:
        got = mxfp4_linear(x, *weight, given, executor=executor)
        assert got.dtype == dtype and got.is_contiguous()
        assert relative_error(got, reference(x, *weight, given)) < TOLERANCE[dtype]


def test_the_torch_executor_takes_tables_and_gives_float32(device):
    args, table = operands(5, 41, 96, device=device), torch.randn(16, device=device)
    got = torch.ops.mla_fx.linear(*args, None, table, FP32, False, "torch")
    assert relative_error(got, reference(*args, None, table)) < TOLERANCE[FP32]


@pytest.mark.parametrize("rows", [5, 300])
def test_autocast_does_not_reach_inside(rows, device):
    args = operands(rows, 41, 96, FP32, device)
    with torch.autocast(device, BF16):
        got = mxfp4_linear(*args)
    assert got.dtype == FP32 and relative_error(got, reference(*args)) < TOLERANCE[FP32]


BAD = {
    "x is torch.float64": lambda x, c, s: (x.double(), c, s),
    "codes is torch.int32": lambda x, c, s: (x, c.view(torch.int32), s),
    "scales is torch.float8_e4m3fn": lambda x, c, s: (x, c, s.view(torch.float8_e4m3fn)),
    "bias is torch.int64": lambda x, c, s: (x, c, s, c[:, 0].long()),
    "scales is a NoneType": lambda x, c, s: (x, c, None),
    "scales is on meta": lambda x, c, s: (x, c, s.to("meta")),
    "x has shape .* multiple of 32": lambda x, c, s: (x[:, :48], c[:, :24], s),
    "x has shape .* batched codes need": lambda x, c, s: (x, c[None], s[None]),
    r"x has shape \[\]": lambda x, c, s: (x[0, 0], c, s),
    "codes has shape .* takes 32 bytes": lambda x, c, s: (x, c[:, :16], s),
    "codes has shape .* must be": lambda x, c, s: (x, c[0], s),
    r"scales has shape .* need \[8, 2\]": lambda x, c, s: (x, c, s.repeat(1, 2)),
    r"bias has shape \[5\]": lambda x, c, s: (x, c, s, x[:, 0]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message, device):
    with pytest.raises((TypeError, ValueError), match=message):
        mxfp4_linear(*BAD[message](*operands(5, 8, 64, device=device)))


def test_bad_options_are_named(monkeypatch):
    args = operands(5, 8, 64)
    with pytest.raises(ValueError, match="executor is 'cuda'"):
        mxfp4_linear(*args, executor="cuda")
    with pytest.raises(ValueError, match="precision is 'half'"):
        mxfp4_linear(*args, precision="half")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ExecutorError, match="needs a GPU"):
        mxfp4_linear(*args, executor="triton")


def test_opcheck(device):
    x, codes, scales = operands(5, 8, 64, device=device)
    torch.library.opcheck(torch.ops.mla_fx.linear.default, (x.T.contiguous().T, codes, scales))


def test_a_call_in_a_graph_takes_the_compile_options(device):
    args = operands(5, 8, 64, device=device)
    options = {"mla_fx.executor": "torch"}
    compiled = compile_and_run(mxfp4_linear, *args, fullgraph=True, options=options)
    assert compiled.ops == {"linear": 1}
    assert compiled.calls("linear")[0]["executor"] == "torch"
    assert relative_error(compiled.output, reference(*args)) < TOLERANCE[BF16]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("batch", [(), (3,)], ids=["one", "batch"])
def test_gradients_reach_x_and_the_bias(compiled, batch, device):
    weight = packed(*batch, 8, 64, device=device)
    x, bias = (torch.randn(s, device=device).requires_grad_() for s in ((3, 5, 64), (*batch, 8)))
    fn = torch.compile(mla_fx.ops.mxfp4_linear, backend="aot_eager", fullgraph=True)
    with torch.enable_grad():
        got = F.silu((fn if compiled else mxfp4_linear)(x, *weight, bias)).sum()
        want = F.silu(x @ weight_of(*weight).float().mT + bias[..., None, :]).sum()
        pairs = zip(*(torch.autograd.grad(loss, (x, bias)) for loss in (got, want)), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < TOLERANCE[FP32]
