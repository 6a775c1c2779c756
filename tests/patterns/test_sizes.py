"""Sizes of 0 and 1, ranges that the user declared, and graphs with odd tensors in them."""

import io

import pytest
import torch
from torch.export import Dim

import mla_fx
from tests.graphs import (
    Function,
    compile_and_run,
    error_against_eager,
    inductor,
)
from tests.linear_cases import operands
from tests.linear_graphs import dequantize
from tests.patterns.latent import SCALE, B, C, D, H, L, attend, positions, rewritten

pytestmark = pytest.mark.usefixtures("on_device")


def by_offsets(pool, ends):
    return [pool[ends[i].item() : ends[i + 1].item()] for i in range(B)]


PARTS = {
    "split": lambda pool, ends: pool.split(ends.diff().tolist()),
    "int8": lambda pool, ends: [x.float() / 30 for x in by_offsets((pool * 30).char(), ends)],
    "a boolean index": lambda pool, ends: [pool[positions(L) < n] for n in ends.diff()],
}


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("masked", [False, True])
def test_a_request_that_data_leaves_empty_is_zero(name, masked):
    def f(q, pool, ends):
        parts = enumerate(PARTS[name](pool, ends))
        return [attend(q[i], kv, kv[:, 0] > -1 if masked else None) for i, kv in parts]

    args = torch.randn(B, H, D), torch.randn(L, D).clamp(-3, 3), torch.tensor([0, 9, 9, L])
    assert (rewritten(f, *args, count=B, fullgraph=True).output[1] == 0).all()
    got = torch.compile(f, backend="mla_fx", fullgraph=True, options={"mla_fx.strict": True})(*args)
    torch.testing.assert_close(got, f(*args), atol=1e-4, rtol=1e-4)


def test_an_empty_product_that_its_sum_divides_is_nan():
    def f(q, pool, ends):
        parts = by_offsets(pool, ends)
        terms = [(q[i] @ kv.T * SCALE).exp() for i, kv in enumerate(parts)]
        return [e @ parts[i][:, :C] / e.sum(-1, True) for i, e in enumerate(terms)]

    args = torch.randn(B, H, D), torch.randn(L, D), torch.tensor([0, 9, 9, L])
    assert rewritten(f, *args, fullgraph=True).output[1].isnan().all()


def exported(f, args, shapes=None):
    program = torch.export.export(Function(f), args, dynamic_shapes=shapes and (shapes,))
    program, report = mla_fx.rewrite_exported(program)
    assert len(report.rewrites) == 1, report
    return program


@pytest.mark.parametrize(
    "allowed",
    [lambda k, t, n: k < n + t - 2, lambda k, t, n: k >= 2 - t, lambda k, t, n: k % 2 < t],
    ids=["end", "start", "tensor"],
)
def test_an_exported_mask_holds_at_sizes_of_one_and_zero(allowed):
    def f(q, kv):
        return attend(q, kv[:, None], allowed(positions(kv.shape[1]), q.shape[1], kv.shape[1]))

    shapes = {1: Dim("tokens", min=1, max=9)}, {1: Dim("keys", max=99)}
    module = exported(f, (torch.randn(B, 5, H, D), torch.randn(B, L, D)), shapes).module()
    for tokens, keys in (1, 5), (2, 1), (1, 1), (2, 0):
        args = torch.randn(B, tokens, H, D), torch.randn(B, keys, D)
        assert error_against_eager(module(*args), f, *args) < 2e-5


def test_a_saved_ragged_loop_that_ends_in_cat_loads():
    def f(q, kv, rows, ends):
        pairs = zip(by_offsets(q, rows), by_offsets(kv, ends))  # noqa: B905
        return torch.cat([attend(*pair) for pair in pairs])

    args = torch.randn(9, H, D), torch.randn(L, D), *torch.tensor([[0, 4, 5, 8], [0, 7, 9, L]])
    torch.export.save(exported(f, args), file := io.BytesIO())
    file.seek(0)
    assert error_against_eager(torch.export.load(file).module()(*args), f, *args) < 2e-5


def run_with_marks(f, calls, marks, **limits):
    """One compilation must serve all calls. `marks` are pairs of an argument and a dimension."""
    compiled = torch.compile(f, backend="mla_fx")
    for which, dim in marks:
        torch._dynamo.mark_dynamic(calls[0][which], dim, **limits)
    with inductor(codegen=False):
        for number, args in enumerate(calls):
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                assert error_against_eager(compiled(*args), f, *args) < 5e-3


@pytest.mark.parametrize("limits", [{}, {"min": 2, "max": 200}], ids=["any", "a range"])
def test_a_width_that_is_marked_dynamic_is_not_fixed(limits):
    def f(q, kv):
        return (q @ kv.mT * SCALE).softmax(-1) @ kv

    calls = [(torch.randn(B, H, width), torch.randn(B, L, width)) for width in (24, 32)]
    run_with_marks(f, calls, [(0, 2), (1, 2)], **limits)


def test_a_declared_range_of_keys_is_not_cut_at_a_seam():
    def f(q, old, new):
        return attend(q, torch.cat([old, new], 1)[:, :2])

    calls = [(torch.randn(B, H, D), torch.randn(B, n, D), torch.randn(B, 5, D)) for n in (30, 2)]
    run_with_marks(f, calls, [(1, 1)], min=2, max=99)


def test_a_depth_that_is_marked_dynamic_is_not_fixed(device):
    def f(x, codes, scales):
        return x[:, :64] @ dequantize(codes[:, :32], scales[:, :2]).to(x.dtype).T

    calls = [operands(5, 9, depth, device=device) for depth in (128, 192)]
    run_with_marks(f, calls, [(0, 1), (1, 1), (2, 1)])


@pytest.mark.parametrize(
    ("f", "make"),
    [
        (lambda x: x.squeeze().softmax(-1), lambda: torch.randn(1, 1)),
        (lambda x: x.exp().sum(0) * x, lambda: torch.randn(())),
        (lambda x: (x @ x.mT).softmax(-1) @ x, lambda: torch.randn(2, 0, 4)),
        (
            lambda x: (x * 2).values(),
            lambda: torch.nested.nested_tensor(list(torch.randn(2, 3, 8)), layout=torch.jagged),
        ),
    ],
    ids=["a squeezed scalar", "a scalar", "no rows", "jagged"],
)
def test_odd_tensors_pass_through(f, make):
    result = compile_and_run(f, x := make())
    assert result.graphs and not result.report.rewrites
    torch.testing.assert_close(result.output, f(x))
