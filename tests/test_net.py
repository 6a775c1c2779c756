"""A fault of ours, wherever it is, costs a warning and leaves the user's program as it was."""

from unittest import mock

import pytest
import torch
from torch._inductor import compile_fx

import mla_fx
from mla_fx import backend, graph_pass
from mla_fx.rewrites.attention.rule import ATTENTION
from mla_fx.rewrites.cleanup import Cleanup
from tests.graphs import error_against_eager, inductor
from tests.patterns.latent import B, D, H, L, attend


def twice(q, kv):
    return attend(q, kv) + attend(2 * q, kv)


def inputs():
    return torch.randn(B, H, D), torch.randn(B, L, D)


def then_failing(function):
    def broken(*args):
        function(*args)
        raise KeyError("a bug")

    return broken


def in_the_rule(part):
    rule = ATTENTION._replace(**{part: then_failing(getattr(ATTENTION, part))})
    return mock.patch.object(graph_pass, "RULES", [rule])


FAULTS = {
    "survey": lambda: in_the_rule("sites"),
    "match": lambda: in_the_rule("match"),
    "rewrite": lambda: in_the_rule("rewrite"),
    "cleanup": lambda: mock.patch.object(Cleanup, "run", then_failing(Cleanup.run)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_graph_is_as_it_was(fault):
    def watched(graph, options):
        before = str(graph)
        report = graph_pass.rewrite_graph(graph, options)
        assert str(graph) == before
        return report

    args = inputs()
    with FAULTS[fault](), inductor(codegen=False):
        with pytest.raises(Exception, match="a bug"):
            mla_fx.explain(twice, options={"mla_fx.strict": True})(*args)
        with (
            mock.patch.object(backend, "rewrite_graph", watched),
            pytest.warns(mla_fx.MlaFxWarning, match="a bug"),
        ):
            output = torch.compile(twice, backend="mla_fx", dynamic=True)(*args)
    assert error_against_eager(output, twice, *args) < 2e-5


def test_an_exported_program_is_as_it_was():
    class Model(torch.nn.Module):
        def forward(self, q, kv):
            return attend(q, kv)

    program = torch.export.export(Model(), args := inputs())
    with FAULTS["cleanup"](), pytest.warns(mla_fx.MlaFxWarning, match="a bug"):
        program, report = mla_fx.rewrite_exported(program)
    assert not report.rewrites and "mla_fx" not in str(program.graph)
    assert error_against_eager(program.module()(*args), attend, *args) < 2e-5


def test_rewrites_outlive_a_fault_in_sharing():
    broken = then_failing(backend.store_shared_arguments)
    with (
        mock.patch.object(backend, "store_shared_arguments", broken),
        inductor(codegen=False),
        pytest.warns(mla_fx.MlaFxWarning, match="a bug"),
    ):
        report = mla_fx.explain(twice)(*inputs())
    assert (len(report.rewrites), len(report.misses)) == (2, 1)


def test_a_graph_that_inductor_rejects_is_compiled_without_us():
    def picky(module, *args, **kwargs):
        compiled = whole(module, *args, **kwargs)
        if kwargs.get("config_patches"):
            raise KeyError("a bug")
        return compiled

    args, before = inputs(), len(mla_fx.summary().rewrites)
    with inductor(codegen=False):
        whole = compile_fx.compile_fx
        with (
            mock.patch.object(compile_fx, "compile_fx", picky),
            pytest.warns(mla_fx.MlaFxWarning, match="a bug"),
        ):
            output = torch.compile(attend, backend="mla_fx")(*args)
    assert error_against_eager(output, attend, *args) < 2e-5
    assert len(mla_fx.summary().rewrites) == before


def test_a_rewrite_that_fails_late_leaves_nothing_for_inductor():
    """A merged loop reads sizes from data, and Inductor insists on a binding for each."""

    def f(q, kv, offsets):
        cuts = offsets.tolist()
        return torch.stack([attend(q[i], kv[cuts[i] : cuts[i + 1]]) for i in range(2)])

    args = torch.randn(2, H, D), torch.randn(20, D), torch.tensor([0, 7, 20])
    with (
        FAULTS["rewrite"](),
        torch._functorch.config.patch(enable_autograd_cache=False),
        pytest.warns(mla_fx.MlaFxWarning, match="a bug"),
    ):
        output = torch.compile(f, options=mla_fx.inductor_options(), fullgraph=True)(*args)
    assert error_against_eager(output, f, *args) < 2e-5
