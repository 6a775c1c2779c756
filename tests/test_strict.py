"""`mla_fx.strict` judges alike by either way in."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import mla_fx
from tests.graphs import error_against_eager, inductor
from tests.patterns.latent import B, D, H, L, attend

STRICT = {"mla_fx.strict": True}


@pytest.fixture(params=["backend", "options"])
def strictly(request):
    if request.param == "backend":
        return lambda f: torch.compile(f, backend="mla_fx", options=STRICT)
    return lambda f: torch.compile(f, options=mla_fx.inductor_options(STRICT))


def long_prompt(q, kv):
    keys, values = (kv @ q.new_ones(D, 16).tril()).chunk(2, -1)
    return (q.view(B, -1, 8) @ keys.mT).softmax(-1) @ values


def after_a_break(q, kv):
    q = q + 1
    torch._dynamo.graph_break()
    return attend(q, kv)


def after_flex_attention(q, kv):
    q = flex_attention(q[None], q[None], q[None])[0]
    torch._dynamo.graph_break()
    return attend(q, kv)


def unaliased(q, kv):
    """Dynamo would make `kv.mT` a second input of the region, and then refuse the alias."""
    return (q @ kv.transpose(1, 2)).softmax(-1) @ kv


attention_region = torch.compiler.nested_compile_region(unaliased)
other_region = torch.compiler.nested_compile_region(lambda x: x.sin())


def in_a_region(q, kv):
    return attention_region(q, kv) + attention_region(2 * q, kv)


def beside_a_region(q, kv):
    return attend(other_region(q), kv)


def in_a_branch(q, kv):
    return torch.cond(q.sum() > 0, unaliased, lambda q, kv: unaliased(-q, kv), (q, kv))


@pytest.mark.parametrize(
    "f",
    [long_prompt, after_a_break, after_flex_attention, in_a_region, beside_a_region, in_a_branch],
)
def test_what_passes(f, strictly):
    args = torch.randn(B, H, D), torch.randn(B, L, D) / 4
    with inductor(codegen=False):
        assert error_against_eager(strictly(f)(*args), f, *args) < 2e-5


def test_a_region_without_attention_raises(strictly):
    with inductor(codegen=False), pytest.raises(Exception, match="no latent") as raised:
        strictly(lambda x: other_region(x) + 1)(torch.ones(2))
    assert isinstance(raised.value.inner_exception, mla_fx.NothingRewritten)


def test_the_disk_cache_does_not_mistake_the_end_for_a_break(strictly):
    def breaks(x):
        y = x @ x
        torch._dynamo.graph_break()
        return y

    def ends(x):
        y = x @ x
        return y

    strictly(breaks)(torch.ones(4, 4))
    with pytest.raises(Exception, match="no latent"):
        strictly(ends)(torch.ones(4, 4))
