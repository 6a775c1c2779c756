"""The top-k on both executors, against a stable sort."""

import pytest
import torch

from mla_fx.errors import ExecutorError
from mla_fx.kernels.indexer import tilings
from mla_fx.ops.indexer import top_k

pytestmark = pytest.mark.usefixtures("on_device")
INF = torch.inf


def any_bits(*shape):
    """With NaN of both signs, and subnormal numbers."""
    return torch.randint(-(2**31), 2**31, shape).int().view(torch.float32)


def masked(*shape, fill=-INF):
    lengths = torch.linspace(0, shape[1], shape[0])[:, None] / 2
    return torch.randn(shape).masked_fill(torch.arange(shape[1]) >= lengths, fill)


def among(*values):
    return lambda *shape: torch.tensor(values)[torch.randint(len(values), shape)]


ROWS = {
    "normal": torch.randn,
    "bf16": lambda *shape: torch.randn(shape).bfloat16(),
    "fp16": lambda *shape: (torch.randn(shape) * 4e4).half(),
    "any bits": any_bits,
    "skewed": lambda *shape: (torch.randn(shape) * 20).exp(),
    "masked": masked,
    "masked by the least": lambda *shape: masked(*shape, fill=torch.finfo().min),
    "equal": torch.ones,
    "zeros of both signs": among(0.0, -0.0, -1e-45),
    "not finite": among(INF, -INF, -INF, 1.0, *[-INF] * 20, torch.nan, -torch.nan),
    "mostly NaN": among(torch.nan, -torch.nan, INF),
    "only NaN": among(torch.nan),
    "rising": lambda rows, length: torch.arange(length).float().expand(rows, -1),
    "strided": lambda rows, length: torch.randn(length, rows).T,
    "sliced": lambda rows, length: torch.randn(rows, length + 3)[:, 1:-2],
}


def assert_picks(x, k, executor):
    values, indices = top_k(x, k, executor)
    wanted = x.cpu().double().sort(descending=True, stable=True).indices[..., :k].sort().values
    assert torch.equal(indices.cpu(), wanted)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(values, x.gather(-1, indices), **exactly)
    theirs = x.cpu().topk(k).values
    torch.testing.assert_close(values.cpu().sort(descending=True).values, theirs, **exactly)


@pytest.fixture
def small_chunks(monkeypatch, fresh_plans):
    monkeypatch.setattr(tilings, "CHUNKS", (256,))
    monkeypatch.setattr("mla_fx.lowering.triton.indexer_launch.MOST_CANDIDATES", 700)


@pytest.mark.parametrize("executor", ["triton", "torch"])
@pytest.mark.parametrize("kind", ROWS)
def test_picks_are_exact_and_ties_go_to_the_lowest_index(kind, executor):
    assert_picks(ROWS[kind](3, 700), 100, executor)


@pytest.mark.parametrize("kind", ["normal", "masked", "zeros of both signs"])
def test_a_long_row_takes_several_rounds(kind, small_chunks):
    assert len(tilings.rounds_for(800, 100)) == 3
    assert_picks(ROWS[kind](3, 800), 100, "triton")


@pytest.mark.parametrize("executor", ["triton", "torch"])
@pytest.mark.parametrize(
    ("shape", "k"), [((1,), 1), ((2, 1, 9), 9), ((40,), 1), ((0, 5), 2), ((2, 5), 0), ((2, 0), 0)]
)
def test_the_smallest_and_largest_k(shape, k, executor):
    assert_picks(torch.randn(shape), k, executor)


def test_bad_calls_are_named():
    with pytest.raises(ValueError, match="k is 6"):
        top_k(torch.randn(5), 6)
    with pytest.raises(TypeError, match=r"x is torch\.int64"):
        top_k(torch.arange(5), 2)
    with pytest.raises(ExecutorError, match="at most 8192"):
        top_k(torch.randn(20000), 9000, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ROWS)
def test_full_sizes(kind):
    for length, k in (3000, 2048), (16384, 16000), (65537, 2048), (140000, 8192):
        assert_picks(ROWS[kind](3, length), k, "triton")


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_input():
    x = torch.randn(2, 65536)
    top_k(x, 2048)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        _, indices = top_k(x, 2048)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(indices, top_k(x, 2048, "torch")[1])
