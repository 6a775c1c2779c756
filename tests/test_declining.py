"""Where stock Inductor is faster, the pass leaves the code alone and says why.

The graphs are traced for an H200 that need not be there.
"""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import mla_fx
from mla_fx import torch_internals
from mla_fx.graph_pass import rewrite_graph
from mla_fx.kernels.common import trials
from mla_fx.lowering import device as devices
from mla_fx.lowering import estimate
from mla_fx.options import split_options
from tests.numerics import relative_error

pytest.importorskip("triton")

BF16, FP32 = torch.bfloat16, torch.float32


@pytest.fixture
def pretend(monkeypatch):
    def use(arch):
        for module in devices, estimate:
            monkeypatch.setattr(module, "gpu", lambda _: devices.Gpu(arch, 132, 227 * 1024))

    monkeypatch.setattr(trials, "passes", lambda *_: True)
    use("sm90")
    return use


def judged(f, *shapes, dtype=BF16, **options):
    """The report, and whether our op is in the graph."""
    with FakeTensorMode():
        typed = [
            shape if isinstance(shape[-1], torch.dtype) else (*shape, dtype) for shape in shapes
        ]
        args = [torch.empty(shape, dtype=kind, device="cuda") for *shape, kind in typed]
    module = make_fx(f, torch_internals.decompositions(), tracing_mode="fake")(*args)
    module.graph.eliminate_dead_code()
    before = len(module.graph.nodes)
    given = {f"mla_fx.{name}": value for name, value in options.items()}
    report = rewrite_graph(module.graph, split_options(given)[0])
    assert ("mla_fx" in str(module.graph)) == bool(report.rewrites)
    assert report.rewrites or len(module.graph.nodes) == before
    return report


def assert_declined(report, cause):
    (miss,) = report.misses
    assert not report.rewrites and miss.declined and not miss.mendable
    assert cause in miss.reason


def attend(q, kv):
    return (q @ kv.mT * 0.1).softmax(-1) @ kv.narrow(-1, 0, kv.shape[-1] - 64)


def flash(q, kv):
    k = kv.expand(q.shape)
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, k, is_causal=True)[0]


def dequantize(codes, scales, dtype):
    """Without `[]`, which a CPU build of torch cannot trace for a GPU."""
    code = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()
    exponent, half = code >> 1 & 3, (code & 1) / 2
    size = torch.where(exponent == 0, half, (1 + half) * 2.0 ** (exponent - 1))
    blocks = torch.where(code > 7, -size, size).unflatten(-1, (-1, 32))
    weight = blocks * torch.exp2(scales.float() - 127).unsqueeze(-1)
    return weight.flatten(-2).to(dtype)


def linear(x, codes, scales):
    return F.linear(x, dequantize(codes, scales, x.dtype))


def weight(columns, depth):
    return (columns, depth // 2, torch.uint8), (columns, depth // 32, torch.uint8)


LOSSES = {
    "latent widths": (attend, [(32, 16, 1088), (32, 4096, 1088)], BF16),
    "float32": (attend, [(1, 8192, 576), (1, 512, 576)], FP32),
    "fused SDPA": (flash, [(8, 8, 2048, 64), (8, 1, 2048, 64)], BF16),
    "this layout": (attend, [(128, 4, 139), (128, 1024, 139)], BF16),
    "launching": (attend, [(4, 64, 128), (4, 1000, 128)], BF16),
}


@pytest.mark.parametrize("cause", LOSSES)
def test_a_loss_is_declined_unless_an_executor_is_forced(cause, pretend):
    f, shapes, dtype = LOSSES[cause]
    assert_declined(judged(f, *shapes, dtype=dtype), cause)
    assert judged(f, *shapes, dtype=dtype, executor="torch").rewrites


@pytest.mark.parametrize("rows, keys", [(16, 1024), (16, 8192), (128, 4096), (8192, 4096)])
@pytest.mark.parametrize("gluon", "01")
def test_real_latent_attention_is_rewritten(rows, keys, gluon, pretend, monkeypatch):
    monkeypatch.setenv("MLA_FX_GLUON", gluon)
    requests = 4 if rows > 128 else 64
    assert judged(attend, (requests, rows, 576), (requests, keys, 576)).rewrites


def test_without_wgmma_many_rows_are_declined_and_few_are_not(pretend):
    pretend("sm80")
    assert judged(attend, (64, 16, 576), (64, 4096, 576)).rewrites
    assert_declined(judged(attend, (64, 128, 576), (64, 4096, 576)), "this many rows")


def test_what_the_rewrite_saves_before_the_attention_counts(pretend):
    def expanded(q, latent, up):
        k, v = F.linear(latent, up).unflatten(-1, (16, 256)).transpose(1, 2).chunk(2, -1)
        return (q @ k.mT).softmax(-1) @ v

    shapes = (8, 16, 2, 128), (8, 4096, 512), (4096, 512)
    assert judged(expanded, *shapes, dtype=FP32).rewrites


def test_a_toy_is_rewritten_all_the_same(pretend):
    assert judged(attend, (3, 48, 576), (3, 77, 576), dtype=FP32).rewrites


def test_a_declined_attention_over_a_packed_cache_is_no_cause_for_a_warning(pretend):
    def f(q, codes, scales):
        return attend(q, dequantize(codes, scales, q.dtype))

    cache = (4, 8192, 288, torch.uint8), (4, 8192, 18, torch.uint8)
    (miss,) = judged(f, (4, 100, 576), *cache, dtype=FP32).misses
    assert miss.declined


def test_linears(pretend):
    assert judged(linear, (128, 4096), *weight(4096, 4096), dtype=FP32).rewrites
    assert judged(linear, (1024, 4096), *weight(4096, 4096)).rewrites
    assert_declined(judged(linear, (1024, 512), *weight(256, 512)), "so small a weight")
    assert judged(linear, (1024, 512), *weight(256, 512), executor="triton").rewrites


def test_many_rows_gain_nothing_from_a_weight_that_stays_expanded(pretend):
    def also_returns_it(x, codes, scales):
        expanded = dequantize(codes, scales, x.dtype)
        return F.linear(x, expanded), expanded

    def twice(x, codes, scales):
        return linear(linear(x, codes, scales).relu(), codes, scales)

    def in_parts(x, codes, scales):
        return [F.linear(x, part) for part in dequantize(codes, scales, x.dtype).chunk(2)]

    def too_wide_to_fuse(q, codes, scales):
        return attend(q, dequantize(codes, scales, q.dtype))

    assert_declined(judged(also_returns_it, (512, 4096), *weight(4096, 4096)), "another use")
    assert judged(also_returns_it, (64, 4096), *weight(4096, 4096)).rewrites
    for only_linears in twice, in_parts:
        assert len(judged(only_linears, (512, 4096), *weight(4096, 4096)).rewrites) == 2
    cache = (2, 8192, 416, torch.uint8), (2, 8192, 26, torch.uint8)
    report = judged(too_wide_to_fuse, (2, 1024, 832), *cache)
    assert not report.rewrites and all(miss.declined for miss in report.misses)


def causal(q, kv):
    k = kv.expand(q.shape)
    return F.scaled_dot_product_attention(q, k, k, is_causal=True)


def test_strict_accepts_a_declined_site_and_the_answer_is_stocks(device):
    q, kv = (torch.randn(2, heads, 1024, 64, device=device) for heads in (8, 1))
    keywords = {"fullgraph": True, "options": {"mla_fx.strict": True}}
    got = torch.compile(causal, backend="mla_fx", **keywords)(q, kv)
    assert relative_error(got, causal(q, kv)) < 1e-5
    assert mla_fx.summary().misses[-1].declined


def test_a_toy_that_grows_is_judged_again(device):
    compiled = torch.compile(causal, backend="mla_fx", dynamic=True)
    before = mla_fx.summary()
    for tokens in 20, 30, 1024:
        compiled(*(torch.randn(2, heads, tokens, 64, device=device) for heads in (8, 1)))
    after = mla_fx.summary()
    assert len(after.rewrites) - len(before.rewrites) == len(after.misses) - len(before.misses) == 1
