"""Spellings of dense latent attention, and look-alikes."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.patterns.latent import SCALE, B, C, D, H, L, R, attend, positions, refused, rewritten

pytestmark = pytest.mark.usefixtures("on_device")


def inputs(dtype=torch.float32, tokens=()):
    return torch.randn(B, *tokens, H, D).to(dtype), torch.randn(B, L, D).to(dtype)


def over_heads(kv):
    return kv[:, None].expand(-1, H, -1, -1)


SCORES = {
    "matmul": lambda q, kv: q @ kv.mT * SCALE,
    "scaled queries": lambda q, kv: torch.bmm(q * SCALE, kv.transpose(1, 2)),
    "both scaled": lambda q, kv: (q * SCALE**0.5) @ (kv * SCALE**0.5).mT,
    "divided by a size": lambda q, kv: torch.einsum("bhd,bkd->bhk", q, kv) / math.sqrt(q.shape[-1]),
    "keys first": lambda q, kv: (kv @ q.mT).mT * SCALE,
    "baddbmm": lambda q, kv: torch.baddbmm(q.new_empty(1), q, kv.mT, beta=0, alpha=SCALE),
    "sum of a product": lambda q, kv: (q[:, :, None] * kv[:, None] * SCALE).sum(-1),
    "repeated": lambda q, kv: (q[:, :, None] @ kv[:, None].repeat(1, H, 1, 1).mT)[:, :, 0] * SCALE,
    "two products": lambda q, kv: (
        (q[..., :C] @ kv[..., :C].mT + q[..., C:] @ kv[..., C:].mT) * SCALE
    ),
    "two scales": lambda q, kv: q[..., C:] @ kv[..., C:].mT * 0.3 - q[..., :C] @ kv[..., :C].mT / 7,
    "scale for each head": lambda q, kv: q @ kv.mT * (positions(H)[:, None] / 14 - 0.2),
}


@pytest.mark.parametrize("name", SCORES)
def test_spellings_of_the_scores(name):
    rewritten(lambda q, kv: SCORES[name](q, kv).softmax(-1) @ kv[..., :C], *inputs())


def shifted(s):
    return s - s.amax(-1, keepdim=True)


def normalised(e):
    return e / e.sum(-1, keepdim=True)


WEIGHTINGS = {
    "written out": lambda s, v: normalised(shifted(s).exp()) @ v,
    "max with indices": lambda s, v: normalised((s - s.max(-1).values[..., None]).exp()) @ v,
    "divided last": lambda s, v: shifted(s).exp() @ v / shifted(s).exp().sum(-1)[..., None],
    "reciprocal": lambda s, v: shifted(s).exp() * (1 / shifted(s).exp().sum(-1, True)) @ v,
    "base 2": lambda s, v: normalised(torch.exp2(shifted(s) * math.log2(math.e))) @ v,
    "temperature inside": lambda s, v: normalised((shifted(s) / 2).exp()) @ v,
    "log_softmax": lambda s, v: s.log_softmax(-1).exp() @ v,
    "logsumexp": lambda s, v: (s - s.logsumexp(-1, keepdim=True)).exp() @ v,
    "shifted twice": lambda s, v: shifted(s).softmax(-1) @ v,
    "not shifted": lambda s, v: normalised(s.exp()) @ v,
    "transposed": lambda s, v: (v.mT @ s.mT.softmax(1)).mT,
    "sum of a product": lambda s, v: (s.softmax(-1)[..., None] * v[:, None]).sum(2),
    "scaled afterwards": lambda s, v: (s.softmax(-1) * -3) @ (v / 2),
    "with an epsilon": lambda s, v: shifted(s).exp() / (shifted(s).exp().sum(-1, True) + 1e-9) @ v,
    "by its 1-norm": lambda s, v: F.normalize(shifted(s).exp(), p=1, dim=-1) @ v,
    "dropout in eval": lambda s, v: F.dropout(s.softmax(-1), 0.5, training=False) @ v,
}


@pytest.mark.parametrize("name", WEIGHTINGS)
def test_spellings_of_the_softmax(name):
    rewritten(lambda q, kv: WEIGHTINGS[name](q @ kv.mT * SCALE, kv[..., :C]), *inputs())


def test_an_unshifted_softmax_still_overflows():
    q, kv = inputs()
    q[1] *= 1000
    output = rewritten(
        lambda q, kv: normalised((q @ kv.mT * SCALE).exp()) @ kv[..., :C], q, kv
    ).output
    assert output[1].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_inputs_keep_their_type_through_upcasts(dtype):
    def f(q, kv):
        return attend(q.float(), kv.float()).to(dtype)

    (call,) = rewritten(f, *inputs(dtype), dtype=dtype).calls("attention")
    assert call["q_latent"].meta["val"].dtype == call["latent_cache"].meta["val"].dtype == dtype
    assert call["out_dtype"] is None  # the kernel writes that type itself


def test_float32_queries_are_not_rounded_to_the_caches_type():
    rewritten(lambda q, kv: attend(q, kv.float()), inputs()[0], inputs(torch.bfloat16)[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [C, D], ids=["decomposed", "fused"])
@pytest.mark.parametrize("shared", [True, False], ids=["gqa", "expanded"])
def test_sdpa(dtype, width, shared):
    def f(q, kv):
        k = kv[:, None] if shared else over_heads(kv)
        return F.scaled_dot_product_attention(
            q.transpose(1, 2), k, k[..., :width], enable_gqa=shared
        )

    rewritten(f, *inputs(dtype, tokens=(2,)), dtype=dtype)


def test_split_caches_joined_by_cat_are_not_copied():
    def f(q, latent, rope):
        return attend(q, torch.cat([latent, rope], -1))

    q, kv = inputs()
    assert not rewritten(f, q, kv[..., :C].clone(), kv[..., C:].clone()).ops["cat"]


def test_rope_before_the_latent():
    rewritten(lambda q, kv: (q @ kv.mT * SCALE).softmax(-1) @ kv[..., R:], *inputs())


def test_no_rope_and_no_batch():
    rewritten(attend, torch.randn(H, C), torch.randn(L, C))


def test_two_latent_heads():
    def f(q, kv):
        k = kv.repeat_interleave(H // 2, dim=1)
        return attend(q, k)

    (call,) = rewritten(f, torch.randn(B, H, 1, D), torch.randn(B, 2, L, D)).calls("attention")
    assert call["requests"] == 2 * B


def test_sequence_first_layout_and_a_view_of_the_result():
    def f(q, kv):
        weights = (torch.einsum("hbd,kbd->kbh", q, kv) * SCALE).softmax(0)
        return torch.einsum("kbh,kbc->hbc", weights, kv[..., :C]).transpose(0, 1).view(B, -1)

    rewritten(f, torch.randn(H, B, D), torch.randn(L, B, D))


LOG_SUM_EXPS = {
    "natural": lambda s: s.logsumexp(-1),
    "base 2": lambda s: s.logsumexp(-1, keepdim=True) / math.log(2),
    "written out": lambda s: shifted(s).exp().sum(-1).log() + s.amax(-1),
    "of a transposed copy": lambda s: s.permute(2, 1, 0).logsumexp(0),
}


@pytest.mark.parametrize("name", LOG_SUM_EXPS)
def test_log_sum_exp_as_a_second_output(name):
    def f(q, kv):
        scores = q @ kv.mT * SCALE
        return LOG_SUM_EXPS[name](scores), scores.softmax(-1) @ kv[..., :C]

    assert rewritten(f, *inputs()).calls("attention")[0]["return_lse"]


def test_dynamic_sizes_compile_once(device):
    # Unless an executor is forced, a GPU judges a float32 toy again once it has grown.
    options = {"mla_fx.executor": "triton" if device == "cuda" else "auto"}
    compiled = torch.compile(attend, backend="mla_fx", dynamic=True, options=options)
    try:
        for batch, length in ((3, 17), (5, 18), (2, 700), (9, 2)):
            q, kv = torch.randn(batch, H, D), torch.randn(batch, length, D)
            torch.testing.assert_close(compiled(q, kv), attend(q, kv), atol=1e-4, rtol=1e-4)
            torch.compiler.set_stance("fail_on_recompile")
    finally:
        torch.compiler.set_stance("default")


@pytest.mark.parametrize("derived", ["quotient", "difference"])
def test_a_dynamic_size_that_follows_from_others_keeps_the_order_of_the_rows(derived):
    def f(q, kv, first):
        q = q.view(len(kv), -1, H, D) if derived == "quotient" else q[:, first:]
        rows = q.transpose(1, 2)
        return attend(rows.flatten(1, 2), kv).view(*rows.shape[:3], C)

    q = torch.randn(B * 7, H, D) if derived == "quotient" else torch.randn(B, 7, H, D)
    rewritten(f, q, torch.randn(B, L, D), 2, dynamic=True)


def overwrite(kv):
    kv[:, ::2] = 1.0
    return kv


LOOK_ALIKES = {
    "softmax over heads": ("does not run over", lambda s, kv: s.softmax(1) @ kv[..., :C]),
    "weights transposed": ("does not run over", lambda s, kv: s.softmax(-1).mT @ kv[..., :C]),
    "capped logits": ("tanh", lambda s, kv: s.tanh().softmax(-1) @ kv[..., :C]),
    "middle columns": ("not the keys' latent", lambda s, kv: s.softmax(-1) @ kv[..., 4 : C + 4]),
    "values of another request": ("different tensors", lambda s, kv: s.softmax(-1) @ kv.flip(0)),
    "cache overwritten": ("different tensors", lambda s, kv: s.softmax(-1) @ overwrite(kv)),
    "weights returned": ("used elsewhere", lambda s, kv: (s.softmax(-1) @ kv, s.softmax(-1))),
    "mean returned": ("used elsewhere", lambda s, kv: (s.softmax(-1) @ kv, s.mean(-1))),
    "other logits' lse": (
        "used elsewhere",
        lambda s, kv: (s.softmax(-1) @ kv, (2 * s).logsumexp(-1)),
    ),
    "epsilon": ("epsilon", lambda s, kv: s.exp() / (s.exp().sum(-1, True) + 1) @ kv),
    "a large epsilon": (
        "epsilon",
        lambda s, kv: shifted(s).exp() / (shifted(s).exp().sum(-1, True) + 1e-3) @ kv,
    ),
    "an epsilon without the maximum": (
        "epsilon",
        lambda s, kv: s.exp() / (s.exp().sum(-1, True) + 1e-9) @ kv,
    ),
    "by its 2-norm": ("`pow`", lambda s, kv: F.normalize(shifted(s).exp(), dim=-1) @ kv),
    "a floor under the logits": ("clamp_min", lambda s, kv: s.clamp(min=-1).softmax(-1) @ kv),
    "another sum": (
        "not divided",
        lambda s, kv: s.exp() / (s.exp().sum(-1, True) * (2 * s).exp().sum(-1, True)) @ kv,
    ),
    "masked by its own sign": (
        "from the scores",
        lambda s, kv: s.masked_fill(s < -1, -1e4).softmax(-1) @ kv,
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    because, rest = LOOK_ALIKES[name]
    square = torch.randn(B, H, D), torch.randn(B, H, D)  # equal sizes hide nothing
    refused(lambda q, kv: rest(q @ kv.mT * SCALE, kv), *square, because=because)


def test_float64_is_left_alone():
    def f(q, kv):
        return (q @ kv.mT).softmax(-1) @ kv

    refused(f, *inputs(torch.float64), because="float64")
