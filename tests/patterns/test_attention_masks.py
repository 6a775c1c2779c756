"""Masks: which form reaches the op, and what a row without keys gives."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.graphs import compile_and_run, error_against_eager
from tests.patterns.latent import (
    NEG,
    SCALE,
    TOLERANCE,
    B,
    C,
    D,
    H,
    L,
    attend,
    live,
    positions,
    refused,
    rewritten,
)

pytestmark = pytest.mark.usefixtures("on_device")

T = 5
MASK_ARGUMENTS = ("kv_lens", "key_starts", "key_ends", "bias", "keep_scores", "causal")


def mask_arguments(result):
    (call,) = result.calls("attention")
    return {name for name in MASK_ARGUMENTS if call[name]}


def keys():
    return positions(L)


def tokens():
    return positions(T)[:, None]


RANGE = {"bias", "key_starts", "key_ends"}
ALLOWED = {
    "lengths": ({"kv_lens"}, lambda n: keys() < n),
    "negated lengths": ({"kv_lens"}, lambda n: ~(keys() + 1 > n)),
    "last position": ({"kv_lens"}, lambda n: n.int() - 1 >= keys()),
    "tril": ({"causal"}, lambda n: torch.ones(T, L, dtype=torch.bool).tril(L - T)),
    "triu": ({"causal"}, lambda n: ~torch.ones(T, L, dtype=torch.bool).triu(L - T + 1)),
    "or with false": ({"kv_lens"}, lambda n: torch.zeros(L, dtype=torch.bool) | (keys() < n)),
    "or with true": (RANGE, lambda n: torch.ones(L, dtype=torch.bool) | (keys() < n)),
    "tril of floats": ({"causal"}, lambda n: torch.ones(T, L).tril(L - T) != 0),
    "top left": ({"causal", "kv_lens"}, lambda n: keys() <= tokens()),
    "causal lengths": (
        {"causal", "kv_lens"},
        lambda n: (keys() < n) & (keys() <= tokens() + n - T),
    ),
    "left padding": ({"key_starts"}, lambda n: keys() >= L - n),
    "window": (
        {"causal", "kv_lens", "key_starts"},
        lambda n: (keys() <= tokens() + 9) & (keys() > tokens()),
    ),
    "padded causal": ({"kv_lens", "key_ends"}, lambda n: (keys() < n) & (keys() <= tokens() + 9)),
    "window or sink": (RANGE, lambda n: (keys() < 2) | (keys() > L - n)),
    "every third": (RANGE, lambda n: (keys() + n) % 3 == 0),
}


@pytest.mark.parametrize("name", ALLOWED)
def test_structured_masks_need_no_tensor(name):
    wanted, allowed = ALLOWED[name]

    def f(q, kv, lengths):
        return attend(q, kv[:, None], allowed(lengths.view(B, 1, 1, 1)))

    result = rewritten(f, torch.randn(B, H, T, D), torch.randn(B, L, D), torch.tensor([L, 7, 0]))
    assert mask_arguments(result) == wanted


def filled(s, allowed, value):
    return s.masked_fill(~allowed, value)


def assigned(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def by_guarded_lse(s):
    lse = s.logsumexp(-1, True)
    return (s - assigned(lse, lse == NEG, -NEG)).exp()


def with_epsilon(s):
    e = (s - s.amax(-1, True).clamp(min=LOWEST)).exp()
    return e / (e.sum(-1, True) + 1e-9)


LOWEST = torch.finfo(torch.float32).min
WEIGHTS = {
    "minus infinity: NaN": lambda s, ok: filled(s, ok, NEG).softmax(-1),
    "added: NaN": lambda s, ok: (s + torch.where(ok, 0.0, NEG)).softmax(-1),
    "lowest: the mean": lambda s, ok: filled(s, ok, LOWEST).softmax(-1),
    "lowest added: the mean": lambda s, ok: (s + ~ok * LOWEST).softmax(-1),
    "-1e4: the mean": lambda s, ok: filled(s, ok, -1e4).softmax(-1),
    "zero: not a mask": lambda s, ok: filled(s, ok, 0.0).softmax(-1),
    "nan_to_num: zero": lambda s, ok: filled(s, ok, NEG).softmax(-1).nan_to_num(),
    "cleared: zero": lambda s, ok: filled(filled(s, ok, NEG).softmax(-1), ok, 0.0),
    "-1e9 cleared: zero": lambda s, ok: filled(filled(s, ok, -1e9).softmax(-1), ok, 0.0),
    "row cleared: zero": lambda s, ok: filled(
        filled(s, ok, NEG).softmax(-1), ok.any(-1, True), 0.0
    ),
    "negative scale after: NaN": lambda s, ok: (filled(s, ok, NEG) * -1.0).softmax(-1),
    "lowest, then the rest hidden": lambda s, ok: filled(filled(s, ~ok, LOWEST), ok, NEG).softmax(
        -1
    ),
    "assigned: NaN": lambda s, ok: assigned(s, ~ok.expand_as(s), NEG).softmax(-1),
    "assigned -1e4: the mean": lambda s, ok: assigned(s, ~ok.expand_as(s), -1e4).softmax(-1),
    "NaN assigned away: zero": lambda s, ok: assigned(
        p := filled(s, ok, NEG).softmax(-1), p.isnan(), 0.0
    ),
    "guarded lse: zero": lambda s, ok: by_guarded_lse(filled(s, ok, NEG)),
    "epsilon: zero": lambda s, ok: with_epsilon(filled(s, ok, NEG)),
    "floored: the mean": lambda s, ok: (
        filled(s, ok, NEG).maximum(torch.full([], LOWEST)).softmax(-1)
    ),
    "finite fill over it": lambda s, ok: filled(filled(s, ok, NEG), keys() > 2, 1.0).softmax(-1),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_rows_without_keys_keep_their_meaning(name):
    def f(q, kv, lengths):
        return WEIGHTS[name](q @ kv.mT * SCALE, live(kv, lengths)) @ kv[..., :C]

    rewritten(f, torch.randn(B, H, D), torch.randn(B, L, D), torch.tensor([L, 7, 0]))


ALL = slice(None)
WRITES = {
    "the last keys": ({"kv_lens"}, lambda s, m: assigned(s, (..., slice(30, None)), NEG)),
    "the first keys": ({"key_starts"}, lambda s, m: assigned(s, (..., slice(-30)), NEG)),
    "keys in the middle": (RANGE, lambda s, m: assigned(s, (..., slice(3, 30)), NEG)),
    "one key": ({*RANGE, "keep_scores"}, lambda s, m: assigned(s, (..., -1), 2.0)),
    "each request's own": (RANGE, lambda s, m: cut_to(s, [7, L, 0])),
    "by a mask of the last axes": (RANGE, lambda s, m: assigned(s, (ALL, ALL, m[0, 0]), NEG)),
    "by a mask of the first axes": (RANGE, lambda s, m: assigned(s, m[..., 0, 0], NEG)),
}


def cut_to(s, lengths):
    for request, length in enumerate(lengths):
        s[request, :, :, length:] = NEG
    return s


def with_writes(write):
    def f(q, kv, mask):
        return write(q @ kv.mT * SCALE, mask).softmax(-1) @ kv[..., :C]

    return f, torch.randn(B, H, T, D), torch.randn(B, 1, L, D), torch.rand(B, H, T, L) > 0.5


@pytest.mark.parametrize("name", WRITES)
def test_masks_that_are_written_into_the_scores(name):
    wanted, write = WRITES[name]
    assert mask_arguments(rewritten(*with_writes(write))) == wanted


def test_a_fill_that_is_copied_from_the_host(device):
    def f(q, kv):
        s = q @ kv.mT
        s[..., 30:].copy_(torch.tensor(NEG, device="cpu"))
        return s.softmax(-1) @ kv[..., :C]

    other = "meta" if device == "cpu" else device
    q, kv = torch.randn(B, H, D, device=other), torch.randn(B, L, D, device=other)
    assert mask_arguments(compile_and_run(f, q, kv)) == {"kv_lens"}


@pytest.mark.parametrize(
    ("because", "write"),
    [
        ("slice_scatter", lambda s, m: assigned(s, (..., slice(0, None, 2)), NEG)),
        ("slice_scatter", lambda s, m: assigned(s, (..., slice(5)), s[..., 5:10])),
        ("select_scatter", lambda s, m: assigned(s, 0, assigned(s[1], (..., slice(5)), NEG))),
        ("index_put", lambda s, m: assigned(s, (..., positions(5) * 2), NEG)),
    ],
)
def test_writes_that_are_not_read_as_masks(because, write):
    refused(*with_writes(write), because=because)


def test_the_lowest_float32_is_infinite_in_bf16():
    def f(q, kv, allowed):
        scores = filled((q @ kv.mT).float() * SCALE, allowed, LOWEST).bfloat16()
        return scores.softmax(-1) @ kv[..., :C]

    allowed = torch.tensor([True, False, True]).view(B, 1, 1).expand(B, 1, L)
    q, kv = torch.randn(B, H, D).bfloat16(), torch.randn(B, L, D).bfloat16()
    assert rewritten(f, q, kv, allowed, dtype=torch.bfloat16).output[1].isnan().all()


@pytest.mark.parametrize("width", [C, D], ids=["decomposed", "fused"])
@pytest.mark.parametrize("kind", ["boolean", "additive", "causal"])
def test_sdpa_masks(width, kind):
    def f(q, kv, mask):
        k = kv[:, None].expand(-1, H, -1, -1)
        return F.scaled_dot_product_attention(q, k, k[..., :width], mask, is_causal=mask is None)

    allowed = torch.rand(B, 1, T, L) > 0.5
    allowed[1, 0, 2] = False
    additive = torch.randn(B, 1, T, L).masked_fill(~allowed, NEG).half()
    mask = {"boolean": allowed, "additive": additive, "causal": None}[kind]
    rewritten(
        f, torch.randn(B, H, T, D).half(), torch.randn(B, L, D).half(), mask, dtype=torch.half
    )


def test_a_bias_for_each_head():
    def f(q, kv, slopes):
        return (q @ kv.mT * SCALE + slopes[:, None] * keys()).softmax(-1) @ kv[..., :C]

    rewritten(f, torch.randn(B, H, D), torch.randn(B, L, D), torch.rand(H) / 9)


def test_layers_share_the_work_on_a_mask():
    def f(q, kv, other, allowed):
        return attend(q, kv, allowed), attend(q, other, allowed)

    caches = torch.randn(B, L, D), torch.randn(B, L, D)
    result = rewritten(f, torch.randn(B, H, D), *caches, torch.rand(B, 1, L) > 0.5, count=2)
    first, second = result.calls("attention")
    assert first["bias"] is second["bias"]
    assert first["key_ends"] is second["key_ends"]


def test_zeroing_unused_slots_costs_no_copy():
    def f(q, kv, lengths):
        allowed = live(kv, lengths)
        return attend(q, kv.masked_fill(~allowed.mT, 0), allowed)

    kv = torch.randn(B, L, D)
    kv[1, 7:] = torch.nan
    assert not rewritten(f, torch.randn(B, H, D), kv, torch.tensor([L, 7, 1])).ops["where"]


def test_zeroing_by_another_mask_is_kept():
    def f(q, kv, lengths):
        return attend(q, kv.masked_fill(~live(kv, lengths - 3).mT, 0), live(kv, lengths))

    args = torch.randn(B, H, D), torch.randn(B, L, D), torch.tensor([L, 7, 1])
    assert rewritten(f, *args).ops["where"]


def test_zeroing_nan_in_an_upcast_cache_keeps_its_type():
    def f(q, kv):
        kv = kv.float()
        return attend(q.float(), assigned(kv, kv != kv, 0.0))

    q, kv = torch.randn(B, H, D).bfloat16(), torch.randn(B, L, D).bfloat16()
    kv[1, 7] = torch.nan
    (call,) = rewritten(f, q, kv, dtype=torch.bfloat16).calls("attention")
    assert call["latent_cache"].meta["val"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("because", "weights"),
    [
        ("another mask", lambda s, ok: filled(s.softmax(-1), ok, 0.0)),
        ("both queries and keys", lambda s, ok: (s * ok).softmax(-1)),
        ("both queries and keys", lambda s, ok: s.softmax(-1) * ok),
    ],
)
def test_masks_that_mean_something_else(because, weights):
    def f(q, kv, allowed):
        return weights(q @ kv.mT * SCALE, allowed) @ kv[..., :C]

    args = torch.randn(B, H, D), torch.randn(B, L, D), torch.rand(B, H, L) > 0.5
    refused(f, *args, because=because)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_gpu_sdpa_ops_with_a_mask_of_odd_length(backend):
    def f(q, kv, allowed):
        k = kv[:, None].expand(-1, H, -1, -1).contiguous()
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(q, k, k[..., :C], allowed)

    allowed = torch.rand(B, 1, T, 37) > 0.5
    allowed[1, 0, 2] = False
    q, kv = torch.randn(B, H, T, D).half(), torch.randn(B, 37, D).half()
    rewritten(f, q, kv, allowed, dtype=torch.half)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_gpu_sdpa_ops_read_no_masked_slot(backend):
    def f(q, kv, allowed):
        k = kv[:, None].expand(-1, H, -1, -1).contiguous()
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(q, k, k[..., :C], allowed)

    allowed = torch.rand(B, 1, 1, L) > 0.5
    q, kv = torch.randn(B, H, T, D).bfloat16(), torch.randn(B, L, D).bfloat16()
    result = compile_and_run(f, q, kv.masked_fill(~allowed[:, 0].mT, torch.nan), allowed)
    assert result.ops["attention"] == 1
    assert error_against_eager(result.output, f, q, kv, allowed) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(
    ("shown", "fill", "gap"), [(0, -65504, 6e4), (0, -7e4, 1e8), (1, -65504, 1e8)]
)
def test_only_sdpas_own_fill_for_cudnn_hides_keys_in_bf16(shown, fill, gap):
    def f(q, kv, allowed):
        k = kv[:, None].expand(-1, H, -1, -1)
        bias = torch.where(allowed, shown, q.new_full((), fill))
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, k, bias, False)[0]

    args = torch.randn(B, H, T, C).bfloat16(), torch.randn(B, L, C).bfloat16()
    args += (torch.rand(B, 1, 1, L) > 0.5,)
    (graph,) = compile_and_run(f, *(x.to("meta") for x in args)).graphs
    (test,) = graph.find_nodes(op="call_function", target=torch.ops.aten.lt.Scalar)
    assert test.args[1] == -gap


@pytest.mark.gpu
def test_flash_attentions_causal_mask_ends_at_the_last_key():
    def f(q, kv):
        k = kv[:, None].expand(-1, H, -1, -1)
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, k, is_causal=True)[0]

    rewritten(f, torch.randn(B, H, T, C).half(), torch.randn(B, L, C).half(), dtype=torch.half)
