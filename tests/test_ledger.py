"""Warnings, and `mla_fx.summary`."""

import warnings

import pytest
import torch
from torch._dynamo.utils import counters

import mla_fx
from tests.graphs import inductor
from tests.patterns.latent import B, D, H, L, attend

WAYS = {"backend": {"backend": "mla_fx"}, "options": {"options": mla_fx.inductor_options()}}


def inputs(heads=H, training=False):
    return torch.randn(B, heads, D, requires_grad=training), torch.randn(B, L, D)


def from_file(name, scores="q @ kv.mT"):
    """Each line warns once in a process, so each test needs lines of its own."""
    return eval(compile(f"lambda q, kv: ({scores}).softmax(-1) @ kv", name, "eval"))


@pytest.fixture
def told():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", mla_fx.MlaFxWarning)
        yield seen


@pytest.mark.parametrize("way", WAYS)
def test_forgetting_no_grad_is_told_once_at_the_users_line(way, told):
    f = from_file(name := f"forgot_{way}.py")
    with torch.enable_grad(), inductor(codegen=False):
        mla_fx.explain(f)(*inputs(training=True))
        assert not told
        for heads in 4, 6:
            torch.compile(f, **WAYS[way])(*inputs(heads, training=True))
    assert [(w.filename, w.lineno, "no_grad" in str(w.message)) for w in told] == [(name, 1, True)]


def test_ordinary_attention_and_choices_for_speed_stay_quiet(told):
    def f(q, k, v, latent, up):
        keys, values = (latent @ up).chunk(2, -1)
        return (q @ k.mT).softmax(-1) @ v, (q @ keys.mT).softmax(-1) @ values

    before = len(mla_fx.summary().misses)
    with inductor(codegen=False):
        args = *torch.randn(3, 2, 50, 8), torch.randn(2, 50, 32), torch.randn(32, 16)
        torch.compile(f, backend="mla_fx")(*args)
    assert [miss.declined for miss in mla_fx.summary().misses[before:]] == [False, True]
    assert not told


def test_the_summary_is_a_copy_and_leaves_out_explain():
    before = mla_fx.summary()
    with inductor(codegen=False):
        mla_fx.explain(attend)(*inputs())
        mla_fx.summary().rewrites.append(None)
        assert mla_fx.summary() == before
        torch.compile(attend, backend="mla_fx")(*inputs())
    after = mla_fx.summary()
    assert (len(after.rewrites), after.graphs) == (len(before.rewrites) + 1, before.graphs + 1)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_graph_from_the_disk_cache_reports_its_own_lines(way, training, told):
    for temperature in "cold", "warm":
        torch.compiler.reset()
        name = f"{temperature}_{way}_{training}.py"
        before, hits = mla_fx.summary(), counters["aot_autograd"]["autograd_cache_hit"]
        with torch.set_grad_enabled(training):
            out = torch.compile(from_file(name), **WAYS[way])(*inputs(training=training))
            if training:  # the cache takes an entry once its backward is compiled
                out.sum().backward()
        after = mla_fx.summary()
        (new,) = after.rewrites[len(before.rewrites) :] + after.misses[len(before.misses) :]
        assert (new.source, after.graphs) == (f"{name}:1", before.graphs + 1)
        assert isinstance(new, mla_fx.Miss) == training
        assert [w.filename for w in told].count(name) == training
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
