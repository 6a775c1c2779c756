"""A result is a fresh tensor, a failure leaves no trace, and a long loop takes linear time."""

from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from mla_fx.algebra.facts import Facts
from mla_fx.patterns.attention import loops
from mla_fx.rewrites.builder import Builder
from tests.graphs import compile_and_run, error_against_eager
from tests.linear_cases import operands
from tests.linear_graphs import dequantize
from tests.patterns.latent import SCALE, B, C, D, H, L, attend, rewritten

pytestmark = pytest.mark.usefixtures("on_device")

aten = torch.ops.aten


def inputs():
    return torch.randn(B, H, D), torch.randn(B, L, D)


def assert_separate(tensors):
    assert len({x.untyped_storage().data_ptr() for x in tensors}) == len(tensors)
    assert not any(x.storage_offset() for x in tensors)


def test_equal_results_are_separate_tensors(device):
    def f(q, kv, x, codes, scales):
        weight = dequantize(codes, scales).to(x.dtype)
        return attend(q, kv), attend(q, kv), attend(q, kv), x @ weight.T, x @ weight.T

    args = *inputs(), *operands(5, 8, 64, device=device)
    result = compile_and_run(f, *args, codegen=True)
    assert (result.ops["attention"], result.ops["linear"]) == (1, 1)
    assert error_against_eager(result.output, f, *args) < 5e-3
    assert_separate(result.output)


def test_the_results_of_a_merged_loop_start_their_own_memory():
    def f(q, kv):
        outs = [attend(q[i], kv[i]) for i in range(B)]
        return torch.stack(outs), outs[0], outs[1], outs[2].fill_diagonal_(0)

    assert_separate(rewritten(f, *inputs(), codegen=True).output)


def test_a_view_of_a_log_sum_exp_stays_a_view():
    def f(q, kv):
        s = q @ kv.mT * SCALE
        lse = s.logsumexp(-1)
        return s.softmax(-1) @ kv[..., :C], lse, s.logsumexp(-1), lse.T

    *separate, view = rewritten(f, *inputs()).output
    assert_separate(separate)
    assert view.data_ptr() == separate[1].data_ptr()


def test_a_loop_whose_queries_need_a_log_sum_exp_stays_apart():
    def f(q, kv):
        outs, lse = [], q[0, :, 0]
        for i in range(B):
            s = (q[i] + lse[:, None]) @ kv[i].T * SCALE
            lse = s.logsumexp(-1)
            outs.append(s.softmax(-1) @ kv[i, :, :C])
        return outs

    rewritten(f, *inputs(), count=B)


def test_a_loop_over_windows_that_overlap():
    def f(q, kv):
        return torch.stack([attend(q[i], kv[0, 2 * i : 2 * i + 9]) for i in range(B)])

    rewritten(f, *inputs())


def test_a_loop_that_cannot_merge_matches_each_site_at_most_twice():
    def f(q, kv, scales):
        return [attend(q[i], kv.float() * scales[i]) for i in range(len(q))]

    args = torch.randn(8, H, D), torch.randn(L, D).to(torch.float8_e4m3fn), torch.rand(8, L, 1)
    with mock.patch.object(loops, "match_attention", wraps=loops.match_attention) as match:
        rewritten(f, *args, count=8)
    assert match.call_count <= 2 * 8


def test_a_failed_rewrite_leaves_nothing_behind():
    graph = make_fx(torch.sin, tracing_mode="fake")(torch.ones(3)).graph
    x, site, _ = before = list(graph.nodes)
    builder = Builder(Facts(graph))
    builder.move_to(site)
    with pytest.raises(ValueError), builder.undone_on_failure():
        builder.like(builder.call(aten.cos.default, x), site)
        raise ValueError
    assert list(graph.nodes) == before
    again = builder.like(builder.call(aten.cos.default, x), site)
    assert list(graph.nodes) == [x, again, *before[1:]]
