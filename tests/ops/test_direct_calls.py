"""Calls that skip PyTorch's dispatcher, and those that must not."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mla_fx.ops import mla_attention, mxfp4_linear
from mla_fx.torch_internals.direct import is_plain_call
from tests.attention_cases import assert_right
from tests.linear_cases import FP32, TOLERANCE, operands, reference
from tests.numerics import relative_error
from tests.ops.test_attention import keywords, ragged


class Dispatched(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


class Called(TorchFunctionMode):
    __torch_function__ = Dispatched.__torch_dispatch__


class Marked(torch.Tensor):
    pass


def test_only_plain_tensors_skip_the_dispatcher(device):
    x = torch.ones(2, device=device)
    assert is_plain_call((x, None))
    with torch.inference_mode():
        assert is_plain_call((x, x + 1))
    for other in x.as_subclass(Marked), x.clone().requires_grad_(), x._neg_view(), 1.0:
        assert not is_plain_call((x, other))
    assert not is_plain_call((x.to("meta"),))
    with forward_ad.dual_level():
        assert not is_plain_call((x,))
    answers = []
    torch.vmap(lambda row: answers.append(is_plain_call((row,))) or row)(x)
    assert answers == [False]


@pytest.mark.parametrize("kind", [Dispatched, Called])
def test_a_mode_sees_the_ops(kind, device):
    mode, args, given = kind(), operands(5, 41, 96, device=device), keywords(ragged(device))
    mode.seen = []
    with mode:
        mxfp4_linear(*args)
        mla_attention(**given)
    assert {torch.ops.mla_fx.linear.default, torch.ops.mla_fx.attention.default} <= set(mode.seen)


def test_a_profiler_sees_an_eager_call(device):
    args = operands(5, 41, 96, device=device)
    with torch.autograd.profiler.profile() as profile:
        mxfp4_linear(*args)
    assert "mla_fx::linear" in {event.name for event in profile.function_events}


def test_a_negated_view_is_read_as_its_values(device):
    x, *weight = operands(5, 41, 96, FP32, device)
    got = mxfp4_linear(x._neg_view(), *weight)
    assert relative_error(got, reference(-x, *weight)) < TOLERANCE[FP32]


BAD = {
    "q_rope": lambda t: t[:1],
    "kv_indptr": lambda t: t.float(),
    "kv_indices": lambda t: t.to("meta"),
    "q_latent": lambda t: t.clone().requires_grad_(),
}


@pytest.mark.parametrize("name", BAD)
def test_a_good_call_does_not_excuse_the_next(name, device):
    given = keywords(call := ragged(device))
    assert_right(call, mla_attention(**given, return_lse=True))
    for _ in range(2):
        with torch.enable_grad(), pytest.raises((TypeError, ValueError), match=name):
            mla_attention(**given | {name: BAD[name](given[name])})


def sites_of(compiled, *args):
    out, code = run_and_get_code(compiled, *args)
    return out, re.findall(r"linear\.default\.at\((.*?)\)", "".join(code))


def test_compiled_calls_share_a_site_only_with_equal_layouts(device):
    def products(x, codes, scales, bias):
        rows = x[:2], x[2:4], x[::2], x[:3]
        return [
            *(mxfp4_linear(r, codes, scales) for r in rows),
            mxfp4_linear(x[:2], codes, scales, bias),
        ]

    args = *operands(4, 41, 96, FP32, device), torch.randn(41, device=device)
    got, sites = sites_of(torch.compile(products, dynamic=False), *args)
    assert len(sites) == 5 and len(set(sites)) == 4 and "None" not in sites
    torch.testing.assert_close(got, products(*args), rtol=0, atol=0)


def test_a_site_takes_tensors_at_any_address(device):
    x, *weight = operands(4, 41, 96, FP32, device)
    compiled = torch.compile(mxfp4_linear, dynamic=False)
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    for given in x, shifted, x:
        assert relative_error(compiled(given, *weight), reference(x, *weight)) < TOLERANCE[FP32]


def test_a_call_with_dynamic_sizes_has_no_site(device):
    x, *weight = operands(7, 41, 96, FP32, device)
    compiled = torch.compile(mxfp4_linear, dynamic=True)
    assert sites_of(compiled, x, *weight)[1] == ["None"]
    for rows in x, x[:3].clone():
        assert relative_error(compiled(rows, *weight), reference(rows, *weight)) < TOLERANCE[FP32]
