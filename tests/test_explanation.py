"""`mla_fx.explain` and its report."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mla_fx
from tests.graphs import inductor
from tests.patterns.latent import SCALE, B, C, D, H, L, attend


@pytest.fixture(autouse=True)
def without_codegen():
    with inductor(codegen=False):
        yield


def inputs(heads=H):
    return torch.randn(B, heads, D), torch.randn(B, L, D)


def test_a_rewrite_names_the_line_the_shapes_and_the_executor():
    lines, first = inspect.getsourcelines(attend)
    report = mla_fx.explain(attend)(*inputs())
    (rewrite,) = report.rewrites
    assert rewrite.source == f"{inspect.getsourcefile(attend)}:{first + len(lines) - 1}"
    for part in (
        "rewrote mla_attention -> torch",
        rewrite.source,
        "8 heads over 40 keys",
        "latent 64",
    ):
        assert part in str(report)


def test_the_report_is_the_same_however_often_it_is_asked_for():
    reports = [mla_fx.explain(attend)(*inputs()) for _ in range(12)]
    assert reports[0].rewrites
    assert all(report == reports[0] for report in reports)


class Attention(torch.nn.Module):
    def forward(self, q, kv):
        return attend(q, kv)


def test_a_model_that_is_already_compiled():
    in_place = Attention()
    in_place.compile(backend="mla_fx")
    for model in (in_place, *(torch.compile(m, backend="mla_fx") for m in (attend, Attention()))):
        assert mla_fx.explain(model)(*inputs()).rewrites


def test_no_graph():
    disabled = torch.compiler.disable(attend)
    (miss,) = mla_fx.explain(lambda *args: disabled(*args))(*inputs()).misses
    assert "captured no graph" in miss.reason


@pytest.mark.parametrize("where", ["before the softmax", "after the softmax"])
def test_a_graph_break_inside_an_attention(where):
    def f(q, kv):
        scores = q @ kv.mT * SCALE
        if where == "before the softmax":
            torch._dynamo.graph_break()
        weights = scores.softmax(-1)
        if where == "after the softmax":
            torch._dynamo.graph_break()
        return weights @ kv[..., :C]

    for _ in range(2):
        report = mla_fx.explain(f)(*inputs())
        assert [miss.kind for miss in report.misses if "graph break" in miss.reason] == [
            "mla_attention"
        ]
        assert __file__ in report.graph_breaks[0]


def test_one_report_spans_several_graphs():
    def f(q, kv):
        first = attend(q, kv)
        torch._dynamo.graph_break()
        return first + attend(2 * q, kv)

    report = mla_fx.explain(f)(*inputs())
    assert (len(report.rewrites), report.graphs) == (2, 2)


def test_code_without_attention_has_no_misses():
    def f(x, router):
        return torch.nn.functional.silu(x) @ router, (x @ router).softmax(-1)

    report = mla_fx.explain(f)(torch.randn(4, 8), torch.randn(8, 8))
    assert (report.rewrites, report.misses) == ([], [])


def test_threads_do_not_share_a_report():
    explain = mla_fx.explain(attend, dynamic=False)
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda args: explain(*args), [inputs(3), inputs(5)]))
    for heads, report in zip((3, 5), reports, strict=True):
        (rewrite,) = report.rewrites
        assert f"{heads} heads" in rewrite.details


class Layer:
    def __init__(self, number):
        self.name = "x" * number


def block(q, kv, layer):
    out = attend(q, kv) * len(layer.name)
    torch._dynamo.graph_break()
    return out


def blocks(q, kv, layers):
    outputs = []
    for layer in layers:
        outputs.append(block(q, kv, layer))
    return outputs


def graphs_compiled():
    return mla_fx.summary().graphs


@pytest.mark.parametrize("user_comes_first", [False, True])
def test_layers_past_the_recompile_limit(user_comes_first):
    args, before = (*inputs(), [Layer(n) for n in (2, 3, 4)]), graphs_compiled()
    compiled = torch.compile(blocks, backend="mla_fx")
    with torch._dynamo.config.patch(recompile_limit=2):
        if user_comes_first:
            compiled(*args)
        report = mla_fx.explain(blocks)(*args)
        torch.testing.assert_close(compiled(*args), blocks(*args), atol=1e-4, rtol=1e-4)
    assert len(report.rewrites) == 3
    assert ["recompile_limit of 2" in miss.reason for miss in report.misses] == [True]
    assert graphs_compiled() == before + 2


def test_the_user_keeps_their_graphs_their_limit_and_their_static_shapes():
    compiled, layer, before = torch.compile(block, backend="mla_fx"), Layer(2), graphs_compiled()
    with torch._dynamo.config.patch(recompile_limit=2):
        compiled(*inputs(), layer)
        for heads in 3, 5, 6:
            assert not mla_fx.explain(block)(*inputs(heads), layer).misses
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(*inputs(), layer)
        compiled(*inputs(), Layer(3))
    assert graphs_compiled() == before + 2
    assert "dynamic" not in mla_fx.summary().rewrites[-1].details


def sliced(q, kv, lengths):
    outputs = []
    for i in range(B):
        outputs.append(attend(q[i], kv[i, : lengths[i].item()]))
    return torch.stack(outputs)


def test_the_advice_for_a_loop_that_reads_lengths_works():
    args = *inputs(), torch.full((B,), 7)
    torch.compile(sliced, backend="eager")(*args)  # Dynamo now skips the frame
    assert "use mla_fx.compile" in mla_fx.explain(sliced)(*args).misses[-1].reason
    for explain in (
        mla_fx.explain(mla_fx.compile(sliced)),
        mla_fx.explain(sliced, fullgraph=True),
        mla_fx.explain(torch.compile(sliced, backend="mla_fx", fullgraph=True)),
    ):
        assert explain(*args).rewrites
    branching = mla_fx.explain(lambda q, kv: attend(q, kv) if q.sum() > 0 else q, fullgraph=True)
    (miss,) = branching(*inputs()).misses
    assert "mla_fx.compile" in miss.reason and "fullgraph" not in miss.reason


def test_a_frame_that_explain_gave_up_on_still_compiles():
    args, before = (*inputs(), torch.full((B,), 7)), len(mla_fx.summary().rewrites)
    mla_fx.explain(sliced)(*args)
    torch.compile(sliced, backend="mla_fx", fullgraph=True)(*args)
    assert len(mla_fx.summary().rewrites) > before


def test_no_graph_break_is_blamed_where_there_is_none():
    (miss,) = mla_fx.explain(lambda q, kv: (q @ kv.mT).softmax(-1))(*inputs()).misses
    assert "graph break" not in miss.reason


def test_a_compiled_model_brings_its_options():
    strict = {"mla_fx.strict": True}
    compiled = torch.compile(torch.nn.ReLU(), backend="mla_fx", options=strict)
    with pytest.raises(Exception, match="nothing was rewritten"):
        mla_fx.explain(compiled)(torch.ones(2))


def test_a_compiled_function_inside_is_explained_and_left_alone():
    model = Attention()
    model.forward = torch.compile(lambda q, kv: block(q, kv, Layer(2)), backend="mla_fx")
    model(*inputs())
    before = graphs_compiled()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert len(mla_fx.explain(model)(*inputs(3)).rewrites) == 1
        model(*inputs())
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            model(*inputs(3))
    assert graphs_compiled() == before


def test_another_thread_keeps_its_backend_meanwhile():
    compiled, before = torch.compile(attend, backend="mla_fx"), graphs_compiled()

    @torch.compiler.disable
    def elsewhere(*args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(compiled, *args).result()

    assert not mla_fx.explain(lambda q, kv: elsewhere(q + 1, kv))(*inputs()).rewrites
    assert graphs_compiled() == before + 1
