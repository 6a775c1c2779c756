"""An up-projection of the whole cache moves onto the query and the output."""

import pytest
import torch
import torch.nn.functional as F

import mla_fx
from tests.patterns.latent import NEG, SCALE, B, C, H, R, live, refused, rewritten

pytestmark = pytest.mark.usefixtures("on_device")

KEYS, NOPE, VALUE = 150, 16, 24


def inputs(tokens=1, keys=KEYS, dtype=torch.float32):
    shapes = (B, H, tokens, NOPE + R), (B, keys, C), (B, keys, R), (H * (NOPE + VALUE), C)
    q, latent, rope, up = (torch.randn(shape) for shape in shapes)
    return q.to(dtype), latent.to(dtype), rope.to(dtype), (up / 8).to(dtype)


def expanded(latent, rope, up, bias=None):
    both = F.linear(latent, up, bias).view(B, -1, H, NOPE + VALUE).transpose(1, 2)
    k, v = both.split([NOPE, VALUE], -1)
    return torch.cat([k, rope[:, None].expand(-1, H, -1, -1)], -1), v


def by_cat(q, latent, rope, up):
    k, v = expanded(latent, rope, up)
    return (q @ k.mT * SCALE).softmax(-1) @ v


def by_writes_and_sdpa(q, latent, rope, up):
    both = (latent @ up.T).view(B, -1, H, NOPE + VALUE).permute(0, 2, 1, 3)
    k = both.new_empty(*both.shape[:3], NOPE + R)
    k[..., :NOPE], k[..., NOPE:] = both[..., :NOPE], rope[:, None]
    return F.scaled_dot_product_attention(q, k, both[..., NOPE:])


def by_two_einsums(q, latent, rope, up):
    up_k, up_v = up.view(H, -1, C).split([NOPE, VALUE], 1)
    k, v = (torch.einsum("bkc,hdc->bhkd", latent, weight) for weight in (up_k, up_v))
    scores = q[..., :NOPE] @ k.mT + torch.einsum("bhqr,bkr->bhqk", q[..., NOPE:], rope)
    return (scores * SCALE).softmax(-1) @ v


@pytest.mark.parametrize("fn", [by_cat, by_writes_and_sdpa, by_two_einsums])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.bfloat16), (3, torch.float32)])
def test_absorbed(fn, tokens, dtype):
    result = rewritten(fn, *inputs(tokens, dtype=dtype), dtype=dtype, products=2)
    assert not result.ops["mm"]
    assert "absorbed" in result.report.rewrites[0].details


def test_only_the_values_are_expanded():
    def f(q, latent, up):
        v = torch.einsum("bkc,hdc->bhkd", latent, up)
        return (q @ latent[:, None].mT * SCALE).softmax(-1) @ v

    args = torch.randn(B, H, 1, C), torch.randn(B, KEYS, C), torch.randn(H, VALUE, C)
    rewritten(f, *args, products=1)


def test_a_paged_fp8_latent_is_absorbed_in_place():
    def f(q, pool, scale, table, up):
        kv = (pool[table].float() * scale).flatten(1, 2).to(q.dtype)
        return by_cat(q, kv[..., :C], kv[..., C:], up)

    q, _, _, up = inputs(dtype=torch.bfloat16)
    pool = (torch.randn(20, 16, C + R) * 20).to(torch.float8_e4m3fn)
    args = q, pool, torch.tensor(0.05), torch.randperm(20)[:18].view(B, 6), up
    assert not rewritten(f, *args, dtype=torch.bfloat16, products=2).ops["index"]


def test_a_long_prompt_stays_expanded():
    refused(by_cat, *inputs(tokens=KEYS), because="times the FLOPs")


@pytest.mark.sweep
def test_the_choice_follows_the_sizes_of_a_dynamic_graph():
    explain = mla_fx.explain(by_cat, dynamic=True)
    counts = [
        len(explain(*inputs(*sizes)).rewrites) for sizes in ((149, 150), (2, 170), (160, 170))
    ]
    assert counts == [0, 1, 0]


def test_an_expansion_that_is_kept_is_not_absorbed():
    def f(q, latent, rope, up):
        k, v = expanded(latent, rope, up)
        return (q @ k.mT * SCALE).softmax(-1) @ v, k

    refused(f, *inputs(), because="also stored or used elsewhere")


def biased(attention):
    """An attention over a biased projection, in which the last request has no keys."""

    def f(q, latent, rope, up, bias, lengths):
        k, v = expanded(latent, rope, up, bias)
        return attention(q, k, v, live(latent, lengths)[:, None])

    return f, *inputs(2), torch.randn(H * (NOPE + VALUE)), torch.tensor([KEYS, 9, 0])


def logits(q, k, allowed, fill=NEG):
    return (q @ k.mT * SCALE).masked_fill(~allowed, fill)


# PyTorch's memory-efficient CUDA kernel gives zero for a row of finfo.min, not the mean.
LOWEST = -1e30 if torch.cuda.is_available() else torch.finfo(torch.float32).min
OVER_A_BIAS = {
    "no mask": lambda q, k, v, ok: F.scaled_dot_product_attention(q, k, v),
    "empty is NaN": lambda q, k, v, ok: logits(q, k, ok).softmax(-1) @ v,
    "empty is zero": F.scaled_dot_product_attention,
    "added, empty is zero": lambda q, k, v, ok: F.scaled_dot_product_attention(
        q, k, v, ok.float().log()
    ),
    "empty is the mean": lambda q, k, v, ok: F.scaled_dot_product_attention(q, k, v, ~ok * LOWEST),
    "scaled": lambda q, k, v, ok: (logits(q, k * 2, ok).softmax(-1) * 3) @ (v / -2),
}


@pytest.mark.parametrize("name", OVER_A_BIAS)
def test_a_projection_with_a_bias_is_absorbed(name):
    assert not rewritten(*biased(OVER_A_BIAS[name]), products=2).ops["addmm"]


def test_a_bias_that_is_added_apart_and_holds_a_nan():
    def f(q, latent, rope, up, bias):
        k, v = (latent @ up.T + bias).view(B, -1, H, NOPE + VALUE).split([NOPE, VALUE], -1)
        return F.scaled_dot_product_attention(q[..., :NOPE], k.transpose(1, 2), v.transpose(1, 2))

    bias = torch.randn(H * (NOPE + VALUE))
    bias[3] = torch.nan
    assert rewritten(f, *inputs(), bias, products=2, codegen=True).output[:, 0].isnan().all()


def test_the_values_bias_shares_its_weight_with_a_sink():
    def f(q, latent, up, bias, sink):
        v = F.linear(latent, up, bias).view(B, KEYS, H, VALUE).transpose(1, 2)
        s = torch.cat([q @ latent[:, None].mT * SCALE, sink], -1)
        return s.softmax(-1)[..., :-1] @ v

    shapes = (B, H, 1, C), (B, KEYS, C), (H * VALUE, C), (H * VALUE,)
    rewritten(f, *map(torch.randn, shapes), torch.randn(B, H, 1, 1) + 6, products=1)


@pytest.mark.parametrize(
    "attention",
    [
        lambda q, k, v, ok: (logits(q, k, ok).softmax(-1) @ v, logits(q, k, ok).logsumexp(-1)),
        lambda q, k, v, ok: logits(q, k, ok, fill=0.0).softmax(-1) @ v,
        lambda q, k, v, ok: torch.cat([logits(q, k, ok), q[..., :1]], -1).softmax(-1)[..., :-1] @ v,
    ],
    ids=["log-sum-exp", "finite fill", "sink"],
)
def test_a_bias_on_the_keys_that_does_not_cancel_is_refused(attention):
    refused(*biased(attention), because="does not cancel")


def test_a_bias_for_each_key_is_not_absorbed():
    def f(q, latent, rope, up, positional):
        k, v = expanded(latent, rope, up)
        return (q @ k.mT * SCALE).softmax(-1) @ (v + positional)

    refused(f, *inputs(), torch.randn(KEYS, VALUE), because="different tensors")


def test_keys_that_are_normalised_after_the_projection_are_not_absorbed():
    def f(q, latent, rope, up):
        k, v = expanded(latent, rope, up)
        return (q @ F.normalize(k, dim=-1).mT).softmax(-1) @ v

    refused(f, *inputs(), because="")


@pytest.mark.parametrize("has_bias", [False, True])
def test_an_mxfp4_up_projection_is_absorbed(has_bias):
    def f(q, latent, rope, codes, scales, bias):
        both = mla_fx.ops.mxfp4_linear(latent, codes, scales, bias)
        k, v = both.view(B, -1, H, NOPE + VALUE).transpose(1, 2).split([NOPE, VALUE], -1)
        return F.scaled_dot_product_attention(
            q, torch.cat([k, rope[:, None].expand(-1, H, -1, -1)], -1), v
        )

    *args, up = inputs(dtype=torch.bfloat16)
    args += [*mla_fx.ops.quantize_mxfp4(up), up[:, 0] * 8 if has_bias else None]
    result = rewritten(f, *args, dtype=torch.bfloat16, products=2, codegen=not has_bias)
    assert not result.ops["linear"]
    assert not result.report.misses
