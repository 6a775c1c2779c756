"""The backend, its options, and Inductor's caches."""

import copy
import os
import re
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code

import mla_fx
from mla_fx import graph_pass, torch_internals, torch_version
from mla_fx.rewrites.attention.rule import ATTENTION
from tests.graphs import error_against_eager, inductor
from tests.patterns.latent import B, D, H, L, attend

pytestmark = pytest.mark.usefixtures("on_device")


def inputs():
    return torch.randn(B, H, D), torch.randn(B, L, D)


def generated_code(fn, *args, **keywords):
    output, code = run_and_get_code(torch.compile(fn, **keywords), *args)
    assert error_against_eager(output, fn, *args) < 2e-5
    return "".join(code)


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune-no-cudagraphs"])
def test_modes(mode):
    assert "mla_fx.attention" in generated_code(attend, *inputs(), backend="mla_fx", mode=mode)


def test_the_pass_in_stock_inductor_takes_our_options():
    options = copy.deepcopy(mla_fx.inductor_options({"mla_fx.executor": "torch"}))
    assert "'torch'" in generated_code(attend, *inputs(), options=options)


@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_read_one_copy_of_their_mask(dynamic):
    def f(q, kv, allowed):
        return attend(q, kv, allowed) + attend(q.flip(0), kv.flip(1), allowed)

    allowed = torch.rand(B, 1, L) > 0.3
    code = generated_code(f, *inputs(), allowed, backend="mla_fx", dynamic=dynamic)
    calls = re.findall(r"= torch.ops.mla_fx.attention.*?, None, (\S*buf.*?), None, ", code)
    assert len(calls) == 2
    assert calls[0] == calls[1]
    assert calls[0].count("buf") == 3  # the bias, and the two ends of its range


def test_other_code_compiles_as_in_stock_inductor():
    def f(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    def kernels(backend):
        torch.compiler.reset()
        code = generated_code(f, *args, backend=backend)
        return [line for line in code.splitlines() if "#" not in line]

    args = torch.randn(3, 2, 5, 16).unbind()
    assert kernels("mla_fx") == kernels("inductor")


def test_a_training_graph_is_left_alone_and_has_gradients():
    q, kv = inputs()
    with torch.enable_grad():
        q.requires_grad_()
        (miss,) = mla_fx.explain(attend)(q, kv).misses
        got = torch.autograd.grad(torch.compile(attend, backend="mla_fx")(q, kv).sum(), q)
        torch.testing.assert_close(
            got, torch.autograd.grad(attend(q, kv).sum(), q), atol=1e-4, rtol=1e-4
        )
    assert "torch.no_grad()" in miss.reason


def test_a_users_own_pass_runs_first():
    seen = []

    class Theirs(CustomGraphPass):
        def __call__(self, graph):
            seen.extend(str(node.target) for node in graph.nodes)

        def uuid(self):
            return "theirs"

    report = mla_fx.explain(attend, options={torch_internals.HOOK: Theirs()})(*inputs())
    assert report.rewrites
    assert "aten.bmm.default" in seen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mla_fx.executer": "torch"}, "Choices: mla_fx.executor, mla_fx.precision, mla_fx.strict"),
        ({"mla_fx.executor": "cuda"}, "'auto', 'aiter', 'triton', 'torch'"),
        ({"mla_fx.precision": "half"}, "'full', 'fast'"),
        ({"mla_fx.strict": "no"}, "False, True"),
        ({"mla_fx.executor": "aiter"}, "(?s)AITER.*Choices that can: auto"),
        ({"max_autotuning": True}, "max_autotuning"),
    ],
)
def test_bad_options_list_the_choices(options, message):
    if torch.version.hip and options.get("mla_fx.executor") == "aiter":
        pytest.skip("AITER may be installed")
    with pytest.raises(Exception, match=message):
        torch.compile(attend, backend="mla_fx", options=options)(*inputs())


def test_strict_raises_with_the_misses_reason():
    def capped(q, kv):
        return (q @ kv.mT).tanh().softmax(-1) @ kv

    strict = {"backend": "mla_fx", "options": {"mla_fx.strict": True}}
    with pytest.raises(Exception, match=r"(?s)nothing was rewritten.*tanh"):
        torch.compile(capped, **strict)(*inputs())
    with pytest.raises(Exception, match="no latent attention"):
        torch.compile(lambda x: x + 1, **strict)(torch.ones(2))
    assert "mla_fx.attention" in generated_code(attend, *inputs(), **strict)


def test_an_internal_failure_leaves_the_site_as_it_was():
    def half_done(*args):
        ATTENTION.rewrite(*args)
        raise KeyError("a bug")

    with mock.patch.object(graph_pass, "RULES", [ATTENTION._replace(rewrite=half_done)]):
        with pytest.warns(UserWarning, match="a bug"):
            report = mla_fx.explain(attend)(*inputs())
        assert not report.rewrites
        assert "KeyError" in report.misses[0].reason
        with pytest.warns(UserWarning), torch._functorch.config.patch(enable_autograd_cache=False):
            assert "mla_fx.attention" not in generated_code(attend, *inputs(), backend="mla_fx")
        with pytest.raises(Exception, match="a bug"):
            mla_fx.explain(attend, options={"mla_fx.strict": True})(*inputs())


def test_lite_mode_says_that_it_skips_the_pass():
    with pytest.warns(UserWarning, match="lite"):
        assert "lite" in mla_fx.explain(attend, mode="lite")(*inputs()).misses[0].reason


@pytest.mark.sweep
def test_disk_caches_follow_the_options_and_the_source(tmp_path):
    script = """
        import sys, torch, mla_fx
        from unittest import mock
        from mla_fx import graph_pass, torch_internals
        from tests.patterns.latent import *

        def fused(**keywords):
            torch.compiler.reset()
            compiled = torch.compile(attend, **keywords)
            compiled(*args)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
                compiled(*args)
            return any(event.name == "mla_fx::attention" for event in run.events())

        args = torch.randn(B, H, D), torch.randn(B, L, D)
        print(fused(backend="inductor"), fused(backend="mla_fx"), fused(backend="mla_fx"))
        print(fused(backend="inductor"), len(mla_fx.explain(attend)(*args).rewrites))
        with mock.patch.object(graph_pass, "RULES", []):
            with mock.patch.object(torch_internals, "source_hash", lambda: "edited"):
                print(fused(backend="mla_fx"))
            print(fused(backend="mla_fx", options={"mla_fx.precision": "fast"}))
    """
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["False", "True", "True", "False", "1", "False", "False"]


def test_a_moved_private_name_gives_a_clear_error(monkeypatch):
    monkeypatch.delitem(sys.modules, "mla_fx.torch_internals.names")
    monkeypatch.delattr(torch._ops, "OpOverload")
    with pytest.raises(ImportError, match=r"has moved .*OpOverload.*use torch 2.11 to"):
        mla_fx.torch_version.import_internals()


def test_the_graph_is_logged_before_and_after_the_pass(caplog):
    with caplog.at_level("DEBUG", "mla_fx.graphs"):
        mla_fx.explain(attend)(*inputs())
    before, after = caplog.text.split("after the pass")
    assert "aten.bmm" in before and "mla_fx.attention" not in before
    assert "aten.bmm" not in after and "mla_fx.attention" in after


def test_torch_versions():
    with pytest.raises(ImportError, match=r"2\.11 to 2\.16, and this is 2\.9\.1"):
        torch_version.check("2.9.1+cu128")
    with pytest.warns(UserWarning, match="tested on"):
        torch_version.check("3.0.0a0")


@pytest.mark.parametrize("counts", [(3, 200), (200, 3)])
def test_one_graph_serves_a_declared_range_of_chunk_sizes(counts):
    def f(q, latent, up):
        keys, values = (latent @ up.T).view(2, -1, 2, 32).transpose(1, 2).chunk(2, -1)
        return (q @ keys.mT * 0.2).softmax(-1) @ values

    compiled, before = torch.compile(f, backend="mla_fx"), mla_fx.summary()
    for count in counts:
        args = torch.randn(2, 2, count, 16), torch.randn(2, 300, 64), torch.randn(64, 64) / 8
        torch._dynamo.mark_dynamic(args[0], 2, min=2, max=256)
        with inductor(codegen=False):
            assert error_against_eager(compiled(*args), f, *args) < 2e-5
    after = mla_fx.summary()
    assert after.graphs == before.graphs + 1
    assert len(after.rewrites) - len(before.rewrites) == (counts[0] == 3)
