"""Moving a factor or a weight must not leave fp16's range, and a cast must not copy a pool."""

import pytest
import torch

from tests.graphs import compile_and_run, error_against_eager
from tests.linear_cases import packed
from tests.linear_graphs import dequantize
from tests.patterns.latent import TOLERANCE, B, C, D, H, L, R, attend, rewritten

pytestmark = pytest.mark.usefixtures("on_device")

HEAD = 16


def fused_in_range(f, *args):
    result = compile_and_run(f, *args)
    assert len(result.report.rewrites) == 1 and not result.ops["mm"] + result.ops["exp"]
    assert result.output.isfinite().all()
    assert error_against_eager(result.output, f, *args) < TOLERANCE[torch.float16]
    return result


def over(q, k, v, rope, scale):
    scores = q[..., :-R].float() @ k.float().mT + q[..., -R:].float() @ rope[:, None].float().mT
    return (scores * scale).softmax(-1).half() @ v


@pytest.mark.parametrize(
    ("stored", "largest", "query", "weight"),
    [
        (torch.float8_e5m2, 57344, 1, 1),
        (torch.float8_e4m3fn, 448, 1, 100),
        (torch.int8, 127, 1, 300),
        (torch.float16, 1, 5000, 30),
    ],
    ids=str,
)
def test_absorbing_in_fp16(stored, largest, query, weight):
    def f(q, latent, scale, rope, up):
        both = ((latent.half() * scale) @ up.T).view(B, L, H, -1).transpose(1, 2)
        return over(q, *both.chunk(2, -1), rope, 0.1 / query / weight)

    latent = (torch.rand(B, L, C) * 2 - 1) * largest
    q, up = torch.randn(B, H, 1, HEAD + R) * query, torch.randn(2 * H * HEAD, C) * weight
    rope, scale = torch.randn(B, L, R) * weight, torch.tensor(1 / largest)
    result = fused_in_range(f, q.half(), latent.to(stored), scale.half(), rope.half(), up.half())
    assert "absorbed" in result.report.rewrites[0].details


def test_a_latent_whose_scale_is_far_from_the_ropes():
    def f(q, latent, rope):
        k = (latent / 16384)[:, None]
        return over(q, k, k, rope, 0.01)

    q, latent = torch.randn(B, H, 1, D) * 20, torch.randn(B, L, C) * 9000
    fused_in_range(f, q.half(), latent.half(), torch.randn(B, L, R).half())


def test_a_bf16_cache_is_not_narrowed_before_its_scale():
    def f(q, kv):
        return attend(q, (kv.float() * 1e-6).half())

    fused_in_range(f, torch.randn(B, H, D).half(), (torch.randn(B, L, D) * 1e6).bfloat16())


def test_mxfp4_that_the_graph_unpacks_to_float32_is_not_unpacked_to_fp16(device):
    def f(q, codes, scales):
        return attend(q.float() * 2.0**-20, dequantize(codes, scales))

    codes, scales = packed(B, L, C, device=device)
    (call,) = rewritten(f, torch.randn(B, H, C).half(), codes, scales + 19).calls("attention")
    assert call["q_latent"].meta["val"].dtype == torch.float32
    assert call["latent_cache"].meta["val"].dtype == torch.uint8


def largest_cast(result):
    nodes = (node for graph in result.graphs for node in graph.nodes)
    casts = (node for node in nodes if "convert_element_type" in str(node.target))
    return max(node.meta["val"].numel() for node in casts)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16], ids=str)
def test_only_the_gathered_pages_are_cast(stored):
    def f(q, pool, table):
        return attend(q, pool[table].flatten(1, 2).to(q.dtype))

    q, table = torch.randn(B, H, D).bfloat16(), torch.randint(90, (B, 2))
    result = rewritten(f, q, torch.randn(90, 8, D).to(stored), table, dtype=torch.bfloat16)
    assert largest_cast(result) <= table.numel() * 8 * D
    assert "still gathered" in result.report.rewrites[0].notes[0]


def test_a_pool_that_data_slices_is_read_in_its_own_type():
    def f(q, pool, ends):
        parts = (pool[ends[i].item() : ends[i + 1].item()].to(q.dtype) for i in range(B))
        return torch.stack([attend(q[i], part) for i, part in enumerate(parts)])

    args = torch.randn(B, H, D).bfloat16(), torch.randn(900, D), torch.tensor([0, 7, 8, 30])
    result = rewritten(f, *args, dtype=torch.bfloat16, fullgraph=True)
    assert largest_cast(result) <= B * H * D
