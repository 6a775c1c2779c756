"""Through the registered ops, a gradient is right or an error, never a silent zero."""

import pytest
import torch
from torch.autograd import forward_ad

import mla_fx
from mla_fx.formats import E2M1, dequantize_mxfp4


def linear(x):
    return mla_fx.nn.MXFP4Linear(32, 8)(x)


def attention(q):
    cache = torch.randn(1, 5, 32)
    return torch.ops.mla_fx.attention(q, q[..., :0], cache, cache[..., :0], 1)[0]


@pytest.mark.parametrize("f", [linear, attention])
def test_tangents_are_refused(f):
    x, tangent = torch.randn(2, 1, 3, 32)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(f, (x,), (tangent,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        f(forward_ad.make_dual(x, tangent))


def test_tangents_may_pass_beside_an_op():
    x, tangent = torch.randn(2, 1, 3, 32)
    got = torch.func.jvp(lambda y: y + linear(x).sum(), (x,), (tangent,))[1]
    assert torch.equal(got, tangent)


@pytest.mark.parametrize("compiled", [False, True])
def test_attention_runs_with_gradients_enabled_until_the_backward(compiled):
    f = torch.compile(attention, backend="aot_eager") if compiled else attention
    with torch.enable_grad():
        out = f(torch.randn(1, 3, 32, requires_grad=True))
        with pytest.raises(NotImplementedError, match="no gradient for q_latent"):
            out.sum().backward()


def test_a_linears_gradient_follows_its_table_of_codes():
    codes, scales = mla_fx.ops.quantize_mxfp4(torch.randn(8, 32))
    x, table = torch.randn(3, 32, requires_grad=True), torch.tensor(E2M1).roll(1)
    with torch.enable_grad():
        got = torch.ops.mla_fx.linear(x, codes, scales, None, table)
        want = x @ dequantize_mxfp4(codes, scales, x.dtype, table).T
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, want)))
