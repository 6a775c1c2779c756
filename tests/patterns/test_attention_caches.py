"""Paged and quantized caches are read where they lie."""

import pytest
import torch
import torch.nn.functional as F

from tests.graphs import compile_and_run
from tests.patterns.latent import (
    SCALE,
    B,
    C,
    D,
    H,
    L,
    R,
    attend,
    live,
    positions,
    refused,
    rewritten,
)

pytestmark = pytest.mark.usefixtures("on_device")

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
PAGES, SIZE, USED = 20, 8, 5


def origin(node):
    """The graph input that an argument is a view of, or None if it is a copy."""
    while node.op != "placeholder":
        if not getattr(node.target, "is_view", False):
            return None
        node = node.args[0]
    return node


def in_place(fn, *args, **keywords):
    result = rewritten(fn, *args, **keywords)
    (call,) = result.calls("attention")
    assert origin(call["latent_cache"]) and origin(call["rope_cache"])
    assert not any("still" in note for note in result.report.rewrites[0].notes)
    return call


def table():
    return torch.randperm(PAGES)[: B * USED].view(B, USED).int()


def position():
    return positions(USED * SIZE)


GATHERS = {
    "block table": lambda pool, t: pool[t].flatten(1, 2),
    "long": lambda pool, t: pool[t.long()].reshape(B, -1, D),
    "index_select": lambda pool, t: pool.index_select(0, t.flatten()).view(B, -1, D),
    "clamped": lambda pool, t: pool[(t - 3).clamp(min=0)].flatten(1, 2),
    "negative": lambda pool, t: pool[t - PAGES].flatten(1, 2),
    "cut short": lambda pool, t: pool[t].flatten(1, 2)[:, :37],
    "fewer pages": lambda pool, t: pool[t[:, :4]].flatten(1, 2),
    "slots": lambda pool, t: pool.view(-1, D)[(t[..., None] * SIZE + positions(SIZE)).flatten(1)],
    "page and offset": lambda pool, t: pool[t[:, position() // SIZE], position() % SIZE],
    "embedding": lambda pool, t: F.embedding(t, pool.flatten(1)).view(B, -1, D),
    "one page each": lambda pool, t: pool[t[:, 0]],
    "first slot only": lambda pool, t: pool[t, 0],
}


@pytest.mark.parametrize("name", GATHERS)
def test_gathers(name):
    def f(q, pool, table, lengths):
        kv = GATHERS[name](pool, table)
        return attend(q, kv, live(kv, lengths))

    args = torch.randn(B, H, D), torch.randn(PAGES, SIZE, D), table(), torch.tensor([40, 3, 17])
    assert in_place(f, *args)["kv_indices"]


PICKS = {
    "gather": lambda kv, picks: kv.gather(1, picks[..., None].expand(-1, -1, D)),
    "take_along_dim": lambda kv, picks: kv.take_along_dim(picks[..., None], 1),
    "two indices": lambda kv, picks: kv[positions(B)[:, None], picks],
    "the same for all requests": lambda kv, picks: kv[:, picks[0] - 9],
}


@pytest.mark.parametrize("name", PICKS)
def test_keys_picked_from_each_requests_own_cache(name):
    args = torch.randn(B, H, D), torch.randn(B, L, D), torch.randint(L, (B, 12))
    assert in_place(lambda q, kv, picks: attend(q, PICKS[name](kv, picks)), *args)["kv_indices"]


def test_keys_picked_for_each_token():
    def f(q, kv, picks):
        copies = kv[:, None].expand(-1, 2, -1, -1)
        return attend(q, copies.gather(2, picks[..., None].expand(-1, -1, -1, D)))

    args = torch.randn(B, 2, H, D), torch.randn(B, L, D), torch.randint(L, (B, 2, 12))
    assert in_place(f, *args, dynamic=True)["kv_indices"]


def test_a_pick_for_each_column_is_gathered_first():
    args = torch.randn(B, H, D), torch.randn(B, L, D), torch.randint(L, (B, 12, D))
    result = rewritten(lambda q, kv, picks: attend(q, kv.gather(1, picks)), *args)
    assert "still gathered" in result.report.rewrites[0].notes[0]


def test_a_pick_never_reaches_another_requests_keys(device):
    if device != "cpu":
        pytest.skip("on a GPU the error would end the CUDA context")
    picks = torch.randint(L, (B, 12))
    picks[0, 3] = L
    with pytest.raises(IndexError):
        compile_and_run(
            lambda q, kv, picks: attend(q, PICKS["gather"](kv, picks)),
            *(torch.randn(B, H, D), torch.randn(B, L, D), picks),
        )


def by_offsets(q, pool, offsets):
    return torch.stack(
        [attend(q[i], pool[offsets[i].item() : offsets[i + 1].item()]) for i in range(B)]
    )


@pytest.mark.parametrize(
    ("fn", "indices"),
    [
        (lambda q, pool, slots: attend(q, pool[slots]), [[1, 5], [2, 7], [0, 9]]),
        (by_offsets, [0, 7, 9, L]),
    ],
    ids=["table", "offsets"],
)
def test_indices_on_the_host_are_moved_to_the_caches_device(device, fn, indices):
    other = "meta" if device == "cpu" else device
    q, pool = torch.randn(B, H, D, device=other), torch.randn(L, D, device=other)
    result = compile_and_run(fn, q, pool, torch.tensor(indices, device="cpu"), fullgraph=True)
    (call,) = result.calls("attention")
    tensors = [arg.meta["val"] for arg in call.values() if isinstance(arg, torch.fx.Node)]
    assert call["kv_indices"] or call["kv_indptr"]
    assert {tensor.device.type for tensor in tensors} == {other}


def test_lengths_and_slots_that_are_literals(device):
    def f(q, pool):
        kv = pool[torch.tensor([7, 3, 9, 0], device=device)]
        return attend(q, kv, positions(4) < torch.tensor([3], device=device))

    rewritten(f, torch.randn(H, D), torch.randn(L, D), codegen=True)


def test_separate_strided_pools_and_scores_by_page():
    def f(q, latent, rope, table):
        c, r = latent[:, 1][table], rope[table]
        s = torch.einsum("bhc,bpsc->bhps", q[..., :C], c) + torch.einsum(
            "bhr,bpsr->bhps", q[..., C:], r
        )
        return (s.flatten(2) * SCALE).softmax(-1) @ c.flatten(1, 2)

    pools = torch.randn(PAGES, 2, SIZE, C), torch.randn(PAGES, SIZE, R)
    in_place(f, torch.randn(B, H, D), *pools, table())


def test_a_bias_over_pages_that_are_cut_short():
    def f(q, pool, table, allowed):
        return attend(q, pool[table].flatten(1, 2)[:, :37], allowed)

    in_place(
        f, torch.randn(B, H, D), torch.randn(PAGES, SIZE, D), table(), torch.rand(B, 1, 37) > 0.5
    )


def test_pools_with_different_tables_are_gathered_first():
    def f(q, latent, rope, first, second):
        return attend(q, torch.cat([latent[first], rope[second]], -1).flatten(1, 2))

    pools = torch.randn(PAGES, SIZE, C), torch.randn(PAGES, SIZE, R)
    result = rewritten(f, torch.randn(B, H, D), *pools, table(), table())
    assert "still gathered" in result.report.rewrites[0].notes[0]


def test_values_through_another_table_are_refused():
    def f(q, pool, first, second):
        weights = (q @ pool[first].flatten(1, 2).mT * SCALE).softmax(-1)
        return weights @ pool[second].flatten(1, 2)[..., :C]

    args = torch.randn(B, H, D), torch.randn(PAGES, SIZE, D), table(), table()
    refused(f, *args, because="not the keys' latent")


@pytest.mark.parametrize("name", ["block table", "page and offset"])
def test_a_page_that_eager_rejects_is_rejected(device, name):
    if device != "cpu":
        pytest.skip("on a GPU the error would end the CUDA context")
    bad = table()
    bad[1, 2] = PAGES
    with pytest.raises(IndexError):
        compile_and_run(
            lambda q, pool, t: attend(q, GATHERS[name](pool, t)),
            *(torch.randn(B, H, D), torch.randn(PAGES, SIZE, D), bad),
        )


def quantized(*shape, dtype=FP8):
    return (torch.randn(*shape) * 20).to(dtype)


def queries():
    return torch.randn(B, H, D).to(BF16)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e4m3fnuz])
@pytest.mark.parametrize("shape", [(), (1,), (B, 1, 1), (B, L, 1)], ids=str)
def test_fp8_scales(dtype, shape):
    def f(q, kv, scale):
        return attend(q, (kv.float() * scale).to(q.dtype))

    scale = torch.rand(shape) / 20 + 0.02
    in_place(f, queries(), quantized(B, L, D, dtype=dtype), scale, dtype=BF16)


def test_fp8_with_a_python_scale():
    in_place(
        lambda q, kv: attend(q, kv.to(q.dtype) / 20), queries(), quantized(B, L, D), dtype=BF16
    )


def test_token_scales_applied_to_scores_and_weights():
    def f(q, kv, scale):
        kv, scale = kv.float(), scale[:, None]
        weights = (q.float() @ kv.mT * scale * SCALE).softmax(-1)
        return ((weights * scale) @ kv[..., :C]).to(q.dtype)

    in_place(f, queries(), quantized(B, L, D), torch.rand(B, L) / 20 + 0.02, dtype=BF16)


@pytest.mark.parametrize("gather_first", [True, False])
def test_paged_fp8_with_a_scale_for_each_token_and_part(gather_first):
    def f(q, pool, scales, table):
        def part(codes, scale):
            if gather_first:
                return (codes[table].float() * scale[table][..., None]).flatten(1, 2)
            return (codes.float() * scale[..., None])[table].flatten(1, 2)

        parts = part(pool[..., :C], scales[..., 0]), part(pool[..., C:], scales[..., 1])
        return attend(q, torch.cat(parts, -1).to(q.dtype))

    scales = torch.rand(PAGES, SIZE, 2) / 20 + 0.02
    call = in_place(f, queries(), quantized(PAGES, SIZE, D), scales, table(), dtype=BF16)
    assert origin(call["latent_scale"]) and origin(call["rope_scale"])


@pytest.mark.parametrize("dynamic_scale", [True, False])
def test_queries_that_the_graph_quantizes(dynamic_scale):
    def f(q, kv, kv_scale):
        q_scale = q.abs().amax().float() / 448 if dynamic_scale else 0.01
        q8 = (q / q_scale).clamp(-448, 448).to(FP8)
        return attend(q8.float() * q_scale, kv.float() * kv_scale).to(q.dtype)

    call = in_place(f, queries(), quantized(B, L, D), torch.tensor([0.05]), dtype=BF16)
    assert call["q_latent"].meta["val"].dtype == FP8


def test_scaled_mm():
    def f(q, kv, kv_scale):
        q_scale = q.abs().amax().float() / 448
        scores = torch._scaled_mm(
            (q / q_scale).to(FP8), kv.T, q_scale, kv_scale, out_dtype=torch.float32
        )
        return ((scores * SCALE).softmax(-1) @ (kv[:, :C].float() * kv_scale)).to(q.dtype)

    in_place(f, torch.randn(16, D).to(BF16), quantized(48, D), torch.tensor(0.05), dtype=BF16)


def test_scales_for_blocks_of_columns_are_applied_first():
    def f(q, kv, scales):
        return attend(q, (kv.float() * scales.repeat_interleave(16, -1)).to(q.dtype))

    args = queries(), quantized(B, L, D), torch.rand(B, L, D // 16) / 20
    assert "still dequantized" in rewritten(f, *args, dtype=BF16).report.rewrites[0].notes[0]


def test_a_cache_that_the_graph_rounds_to_fp8_stays_rounded():
    def f(q, kv):
        return attend(q, kv.to(FP8).float())

    rewritten(f, torch.randn(B, H, D), torch.randn(B, L, D))


def test_a_cache_is_updated_in_place():
    def f(q, cache, new):
        cache[:B, 11:12] = new
        return attend(q, cache[:B, :12])

    args = torch.randn(B, H, D), torch.randn(B + 1, L, D), torch.randn(B, 1, D)
    rewritten(f, *args, codegen=True)


E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


def unpack(codes, scales, values=None, bias=127):
    values = torch.tensor(E2M1, device=codes.device) if values is None else values
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    return (values[nibbles] * torch.exp2(scales.float() - bias).repeat_interleave(32, -1)).to(BF16)


def packed(*slots, width):
    codes = torch.randint(256, (*slots, width // 2), dtype=torch.uint8)
    return codes, torch.randint(123, 127, (*slots, width // 32), dtype=torch.uint8)


@pytest.mark.parametrize("rope", [0, 32, 64])
def test_mxfp4(rope):
    q, cache = torch.randn(B, H, C + rope).to(BF16), packed(B, L, width=C + rope)
    call = in_place(lambda q, *cache: attend(q, unpack(*cache)), q, *cache, dtype=BF16)
    assert origin(call["latent_scale"])


@pytest.mark.parametrize("values", [E2M1, range(-8, 8)], ids=["E2M1", "another"])
@pytest.mark.parametrize("gather_first", [True, False])
def test_paged_mxfp4_with_a_table_read_at_run_time(gather_first, values):
    def f(q, codes, scales, values, table, lengths):
        if gather_first:
            kv = unpack(codes[table], scales[table], values).flatten(1, 2)[:, :37]
        else:
            kv = unpack(codes, scales, values)[table].flatten(1, 2)
        return attend(q, kv, live(kv, lengths))

    q, cache = torch.randn(B, H, C + 64).to(BF16), packed(PAGES, SIZE, width=C + 64)
    rest = torch.tensor(values).float(), table(), torch.tensor([37, 3, 17])
    assert in_place(f, q, *cache, *rest, dtype=BF16)["code_table"]


def test_a_format_that_is_nearly_mxfp4_is_dequantized_first():
    q, cache = torch.randn(B, H, C + 32).to(BF16), packed(B, L, width=C + 32)
    result = rewritten(lambda q, *cache: attend(q, unpack(*cache, bias=128)), q, *cache, dtype=BF16)
    assert "still dequantized" in result.report.rewrites[0].notes[0]
