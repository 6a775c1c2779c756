"""`mla_fx.compile` beside `torch.compile` and `explain`, through Dynamo and Inductor."""

import pytest
import torch

import mla_fx
from mla_fx.by_example.compiled import by_example_of
from tests.by_example.runs import LENGTHS, TOKENS, C, agree, attend, decode, prefill
from tests.by_example.test_loops import over_tokens, skips_empty_requests
from tests.graphs import inductor

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.mark.parametrize(
    ("loop", "codegen"),
    [
        (skips_empty_requests, False),
        pytest.param(skips_empty_requests, True, marks=pytest.mark.sweep),
        pytest.param(over_tokens, True, marks=pytest.mark.sweep),
    ],
)
def test_new_lengths_and_batch_sizes_compile_nothing(loop, codegen):
    calls = map(prefill, TOKENS, LENGTHS) if loop is over_tokens else map(decode, LENGTHS)
    compiled, before = mla_fx.compile(loop), len(mla_fx.summary().rewrites)
    with inductor(codegen):
        for n, args in enumerate(calls):
            with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
                agree(compiled(*args), loop(*args))
    assert len(mla_fx.summary().rewrites) == before + 1


def test_explain_reports_on_it_and_leaves_it_as_it_was():
    compiled = mla_fx.compile(options={"mla_fx.executor": "torch"})(skips_empty_requests)
    with inductor(codegen=False):
        report = mla_fx.explain(compiled)(*decode(LENGTHS[0]))
    ((rewrite,), code) = report.rewrites, attend.__code__
    assert (rewrite.executor, report.graphs, report.misses) == ("torch", 1, [])
    assert rewrite.source == f"{code.co_filename}:{code.co_firstlineno + 1}"
    assert rewrite.details.startswith("3 requests x 1 token x 4 heads over ragged keys")
    assert by_example_of(compiled).traces == 0


def test_a_loop_over_two_caches_says_so():
    def f(q, keys, values, ends):
        outs = []
        for i in range(len(q)):
            own = slice(ends[i].item(), ends[i + 1].item())
            outs.append((q[i] @ keys[own].T).softmax(-1) @ values[own, :C])
        return torch.stack(outs)

    q, pool, ends = decode(LENGTHS[0])
    (miss,) = mla_fx.explain(mla_fx.compile(f))(q, pool, pool.clone(), ends).misses
    assert "two caches" in miss.reason


def test_code_that_reads_no_data_goes_to_torch_compile():
    class Model:
        @mla_fx.compile(fullgraph=True)
        def step(self, q, kv):
            return attend(q, kv)

    args, before = decode(LENGTHS[0])[:2], len(mla_fx.summary().rewrites)
    with inductor(codegen=False):
        agree(Model().step(*args), attend(*args))
    assert len(mla_fx.summary().rewrites) == before + 1


@pytest.mark.sweep
def test_a_loop_that_cannot_be_rolled_is_merged_by_the_pass(device):
    def f(q, pool, ends):
        outs = []
        for i in range(len(q)):
            start, stop = ends[i].item(), ends[i + 1].item()
            assert start < stop
            outs.append(attend(q[i], pool[start:stop]))
        return outs

    with inductor(codegen=False), torch.device(device):
        (rewrite,) = mla_fx.explain(mla_fx.compile(f))(*decode(LENGTHS[0])).rewrites
    assert "3 loop iterations merged" in rewrite.details and "tests" in rewrite.source


def test_bad_keywords_are_named_at_once():
    with pytest.raises(ValueError, match="backend"):
        mla_fx.compile(attend, backend="inductor")
    with pytest.raises(ValueError, match=r"mla_fx\.executer"):
        mla_fx.compile(options={"mla_fx.executer": "torch"})
    with pytest.raises(TypeError, match="fulgraph"):
        mla_fx.compile(attend, fulgraph=True)
