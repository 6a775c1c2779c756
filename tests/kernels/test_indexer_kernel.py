"""The indexer on both executors, against float64."""

import pytest
import torch

from mla_fx.kernels.indexer import tilings
from mla_fx.lowering.torch import indexer as torch_executor
from mla_fx.ops.indexer import IndexerCall, indexer
from tests.numerics import relative_error

pytestmark = pytest.mark.usefixtures("on_device")
either_executor = pytest.mark.parametrize("executor", ["triton", "torch"])
BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
B, Q, H, K = 2, 5, 6, 150


def drawn(batch=B, tokens=Q, heads=H, width=32, length=K, types=(BF16, BF16), **rest):
    probes, keys = torch.randn(batch, tokens, heads, width), torch.randn(batch, length, width)
    weights = torch.randn(batch, tokens, heads)
    return IndexerCall(probes.to(types[0]), keys.to(types[1]), weights, **rest)


def in_float64(call):
    def given(name, default):
        return torch.tensor(default) if getattr(call, name) is None else getattr(call, name)

    scores = torch.einsum("bqhd,bkd->bqhk", call.probes.double(), call.keys.double())
    scores = (
        scores * given("probe_scales", 1)[..., None] * given("key_scales", [[1]])[:, None, None]
    )
    total = (scores.relu() * call.weights[..., None]).sum(2) * given("key_weights", [[1]])[:, None]
    key = torch.arange(total.shape[-1])
    shown = (key >= given("starts", 0)[..., None]) & (key < given("ends", 2**40)[..., None])
    return (total + given("bias", 0)).where(
        shown & given("visible", True), given("fill", -torch.inf)
    )


def assert_right(call, executor, tolerance=2e-6):
    got, want = indexer(*call._replace(executor=executor)), in_float64(call)
    assert got.dtype == FP32 and got.is_contiguous()
    is_low = want < -1e30  # these would drown the error of the rest
    assert torch.equal(got[is_low], want[is_low].float())
    assert relative_error(got[~is_low], want[~is_low]) < tolerance


@either_executor
@pytest.mark.parametrize(
    "types",
    [
        *((dtype, dtype) for dtype in (BF16, FP16, FP32, FP8, torch.float8_e4m3fnuz)),
        *((BF16, FP8), (FP32, BF16), (FP16, BF16)),
    ],
    ids=str,
)
def test_types(types, executor):
    assert_right(drawn(tokens=2, types=types), executor)


@either_executor
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 64, 128, 200),
        (3, 1, 1, 5, 1),
        (1, 9, 33, 24, 65),
        *((0, 1, 2, 8, 9), (1, 2, 2, 8, 0), (1, 2, 0, 8, 9), (1, 2, 2, 0, 9)),
    ],
    ids=str,
)
def test_sizes(sizes, executor):
    assert_right(drawn(*sizes), executor)


def window(start=70, stop=90):
    return ((torch.arange(K) >= start) & (torch.arange(K) < stop)).expand(B, Q, K)


FEATURES = {
    "scales of either sign": lambda: {
        "probe_scales": torch.randn(B, Q, H),
        "key_scales": torch.randn(B, K).bfloat16(),
        "key_weights": torch.randn(K, B).T,
    },
    "causal": lambda: {"ends": (torch.arange(Q).int() + 62).expand(B, Q)},
    "any range": lambda: {
        "starts": torch.randint(-50, 200, (B, Q)),
        "ends": torch.tensor([[-(2**40), 0, 100, 2**40, 129]] * B),
        "fill": -7.0,
    },
    "scattered mask": lambda: {"visible": torch.rand(B, K, Q).mT < 0.02},
    "nothing visible": lambda: {"visible": window(0, 0)},
    "additive mask": lambda: {"bias": torch.randn(K).where(window(), torch.finfo().min)},
    "every mask": lambda: {
        "starts": torch.full((B, Q), 75),
        "visible": torch.rand(B, 1, K).expand(B, Q, K) < 0.7,
        "bias": torch.randn(K).half().where(window(), -torch.inf),
        "fill": torch.finfo().min,
    },
}


@either_executor
@pytest.mark.parametrize("feature", FEATURES)
def test_scales_and_masks(feature, executor):
    assert_right(drawn(**FEATURES[feature]()), executor)


@either_executor
def test_many_tiles_and_spans(executor, monkeypatch, fresh_plans):
    monkeypatch.setattr(torch_executor, "TILE_ELEMENTS", {"cpu": 6000, "cuda": 6000})
    monkeypatch.setattr(torch_executor, "TILE_KEYS", 500)
    monkeypatch.setattr(tilings, "span_for", lambda *_: 1280)
    key = torch.arange(1500)
    visible = (key > torch.tensor([600, 1300])[:, None, None]) & (key < 1400) & (key // 90 != 8)
    assert_right(drawn(tokens=3, length=1500, visible=visible.expand(-1, 3, -1)), executor)


@either_executor
def test_nan_shows_only_at_visible_keys(executor):
    call = drawn(visible=window())
    call.keys[:, [3, 69, 80, 140], 0] = torch.nan
    call.keys[0, 85, 1] = torch.inf
    assert_right(call, executor)


@either_executor
def test_any_strides_and_alignment(executor):
    call = drawn()
    records = torch.randn(B, K, 40).bfloat16()
    for keys in records[..., 8:], records[..., 1:33], call.keys.mT.contiguous().mT:
        probes = call.probes.transpose(1, 2).contiguous().transpose(1, 2)
        assert_right(call._replace(probes=probes, keys=keys), executor)


def test_bad_calls_are_named():
    with pytest.raises(ValueError, match=r"ends has shape \[2\]"):
        indexer(*drawn(ends=torch.tensor([1, 2])))
    with pytest.raises(TypeError, match=r"keys is torch\.float64"):
        indexer(*drawn(types=(BF16, torch.float64)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP32, FP8], ids=str)
@pytest.mark.parametrize("tokens", [1, 67])
def test_full_sizes(dtype, tokens):
    ends, scales = torch.randint(20000, (2, tokens)), torch.rand(2, 20001)
    call = drawn(2, tokens, 64, 128, 20001, (dtype, dtype), ends=ends, key_weights=scales)
    assert_right(call, "triton")
    if dtype == FP8:
        assert_right(call._replace(precision="fast"), "triton", tolerance=1e-3)
