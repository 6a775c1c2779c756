"""The spellings of an indexer's relevance, and what only looks like one."""

import pytest
import torch
import torch.nn.functional as F

import mla_fx
from tests.graphs import Function, compile_and_run, error_against_eager

pytestmark = pytest.mark.usefixtures("on_device")
BF16, FP8, NEG = torch.bfloat16, torch.float8_e4m3fn, -torch.inf


def inputs(tokens=3, length=20, dtype=BF16, batch=2):
    probes, keys = torch.randn(batch, tokens, 4, 16), torch.randn(batch, length, 16)
    return probes.to(dtype), keys.to(dtype), torch.randn(batch, tokens, 4)


def dots(probes, keys):
    return probes.float() @ keys.mT.float()[:, None]


def summed(scores, weights):
    return (weights[:, :, None] @ scores).squeeze(2)


def plain(p, k, w):
    return summed(dots(p, k).relu(), w)


def fused(f, *args, tolerance=2e-6, **keywords):
    """The op's arguments."""
    got = compile_and_run(f, *args, **keywords)
    assert [rewrite.kind for rewrite in got.report.rewrites] == ["sparse_indexer"], got.report
    assert not got.report.misses
    assert not {"bmm", "mm", "relu", "sum"} & set(got.ops)
    assert error_against_eager(got.output, f, *args) < tolerance
    return got.calls("indexer")[0]


def given(call):
    names = "probe_scales", "key_scales", "key_weights", "starts", "ends", "visible", "bias"
    return {name for name in names if call[name] is not None}


SPELLINGS = {
    "scaled before the relu": lambda p, k, w: summed(F.relu(dots(p, k) * 0.3), w * 0.5),
    "scaled after it": lambda p, k, w: (dots(p, k).relu_() * -0.3 * w[..., None]).sum(2) / 3,
    "heads first": lambda p, k, w: (
        torch.einsum("bqhd,bkd->hbqk", p.float(), k.float()).clamp(min=0)
        * w.permute(2, 0, 1)[..., None]
    ).sum(0),
    "keys first": lambda p, k, w: torch.einsum(
        "bkqh,bqh->bkq", torch.einsum("bkd,bqhd->bkqh", k.float(), p.float()).relu(), w
    ),
    "a mean": lambda p, k, w: torch.maximum(dots(p, k), w.new_zeros(())).mean(2, keepdim=True),
    "no batch": lambda p, k, w: F.linear(p[0].float(), k[1].float()).relu().mT @ w[0, 0],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_read_the_keys_as_they_are_stored(name):
    call = fused(SPELLINGS[name], *inputs())
    assert call["keys"].meta["val"].dtype == BF16 and not given(call)


def test_one_token_of_one_request_in_float32():
    fused(lambda *args: plain(*args).topk(5).values, *inputs(1, dtype=torch.float32, batch=1))


def test_all_in_bf16():
    def f(p, k, w):
        return (torch.einsum("bshd,btd->bsht", p, k).relu_() * w.to(BF16)[..., None]).sum(2)

    fused(f, *inputs(), tolerance=1e-2)


SCALED = {
    "key_weights": lambda p, k, w, ps, ks: plain(p, k, w * ps) * ks[:, None],
    "key_scales": lambda p, k, w, ps, ks: summed((dots(p, k) * ks[:, None, None]).relu(), w),
    "probe_scales": lambda p, k, w, ps, ks: summed((dots(p, k) * -2).relu(), w),
    "probe_scales key_scales": lambda p, k, w, ps, ks: plain(
        p.float() * ps[..., None], k.float() * ks[..., None], w
    ),
}


@pytest.mark.parametrize("names", SCALED)
def test_fp8_with_scales_of_either_sign(names):
    call = fused(SCALED[names], *inputs(dtype=FP8), torch.randn(2, 3, 4), torch.randn(2, 20))
    assert given(call) == set(names.split())
    assert call["keys"].meta["val"].dtype == call["probes"].meta["val"].dtype == FP8


def test_a_rounding_of_the_keys_is_kept():
    fused(lambda p, k, w: plain(p, (k * 1.7).to(BF16), w), *inputs(dtype=torch.float32))


def causal(x):
    tokens, length = x.shape[1:]
    key = torch.arange(length, device=x.device)
    return key <= key[length - tokens :, None]


def ranged(x, mask):
    key = torch.arange(x.shape[-1], device=x.device)
    return x.masked_fill((key < mask.sum(-1, True) - 8) | (key >= mask.sum(-1, True)), NEG)


MASKS = {
    "causal": (lambda x, mask: x.masked_fill(~causal(x), NEG), "ends"),
    "a range": (ranged, "starts ends"),
    "a tensor": (lambda x, mask: torch.where(mask, x, -9.0), "visible"),
    "two": (lambda x, mask: x.where(mask, NEG).where(causal(x), NEG), "ends visible"),
    "two fills": (lambda x, mask: x.where(mask, -9.0).where(causal(x), NEG), "visible"),
    "added": (lambda x, mask: x + torch.full(x.shape[1:], NEG, device=x.device).triu(18), "ends"),
    "added, finite": (lambda x, mask: x + torch.where(mask, 0.0, -9.0), "bias"),
    "a bias under it": (lambda x, mask: (x + mask / 2).where(causal(x), NEG), "bias ends"),
    "a bias over it": (lambda x, mask: x.where(causal(x), -9.0) + mask / 2, "ends"),
    "a factor over it": (lambda x, mask: x.where(causal(x), -9.0) * 2, "ends"),
    "of the relevance": (lambda x, mask: x.where(x > 0, NEG), ""),
    "also returned": (lambda x, mask: (x, x.where(mask, NEG)), ""),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    after, names = MASKS[name]

    def f(p, k, w, mask):
        return after(plain(p, k, w), mask)

    args = *inputs(), torch.rand(2, 3, 20) < 0.6
    got = compile_and_run(f, *args)
    assert given(got.calls("indexer")[0]) == set(names.split()) and not got.ops["bmm"]
    assert error_against_eager(got.output, f, *args) < 2e-6


def masked(p, k, w):
    x = plain(p, k, w)
    return x.masked_fill(~causal(x), NEG)


@pytest.mark.sweep
def test_generated_code_at_any_size():
    compiled = torch.compile(
        masked, backend="mla_fx", dynamic=True, options={"mla_fx.strict": True}
    )
    compiled(*inputs())
    with torch.compiler.set_stance("fail_on_recompile"):
        args = inputs(7, 33, batch=5)
        assert error_against_eager(compiled(*args), masked, *args) < 2e-6


def test_an_exported_program_is_saved_and_loaded(tmp_path):
    program, _ = mla_fx.rewrite_exported(torch.export.export(Function(masked), args := inputs()))
    torch.export.save(program, tmp_path / "indexer.pt2")
    loaded = torch.export.load(tmp_path / "indexer.pt2")
    assert "mla_fx.indexer" in str(loaded.graph)
    assert error_against_eager(loaded.module()(*args), masked, *args) < 2e-6


def test_forcing_aiter_leaves_the_choice_open():
    fused(plain, *inputs(), options={"mla_fx.executor": "aiter"})


def both(p, k, w):
    scores = dots(p, k).relu()
    return summed(scores, w) + scores.amax(2)


# With a part of the reason, where there is one to report.
LOOK_ALIKES = {
    "a floor of 1": (lambda p, k, w: summed(dots(p, k).clamp(min=1), w), None),
    "a ceiling": (lambda p, k, w: summed(dots(p, k).clamp(0, 1), w), None),
    "a square": (lambda p, k, w: summed((s := dots(p, k).relu()) * s, w), None),
    "a shift": (lambda p, k, w: summed((dots(p, k) + 1).relu(), w), None),
    "a reciprocal": (lambda p, k, w: summed(w[..., None] / dots(p, k).relu(), w.abs()), None),
    "relu attention": (lambda p, k, w: dots(p, k).relu() @ k.float()[:, None], None),
    "an MLP": (lambda p, k, w: F.linear(k[0].float(), p[0, 0].float()).relu() @ w[0].T, None),
    "keys for each head": (
        lambda p, k, w: summed(
            torch.einsum("bqhd,bkhd->bqhk", p.float(), k.float().view(2, 5, 4, 16)).relu(), w
        ),
        "keys of its own",
    ),
    "a weight for each head and key": (
        lambda p, k, w: (dots(p, k).relu() * k.mT[:, None, :4]).sum(2),
        "after the sum",
    ),
    "float64": (
        lambda p, k, w: summed((p.double() @ k.double().mT[:, None]).relu(), w.double()),
        "float64",
    ),
    "scores read twice": (both, "stored anyway"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left(name):
    relevance, reason = LOOK_ALIKES[name]
    got = compile_and_run(lambda *args: relevance(*args).topk(2).values, *inputs())
    assert not got.report.rewrites and not any(miss.mendable for miss in got.report.misses)
    assert [reason in miss.reason for miss in got.report.misses] == [True] * bool(reason)


@pytest.mark.parametrize(("relevance", "count"), [(plain, 1), (LOOK_ALIKES["an MLP"][0], 0)])
def test_only_an_indexer_is_reported_in_training(relevance, count):
    p, k, w = inputs()
    with torch.enable_grad():
        got = compile_and_run(lambda *a: relevance(*a).topk(2).values, p, k, w.requires_grad_())
    assert ["no_grad" in miss.reason for miss in got.report.misses] == [True] * count


def test_pages_of_keys():
    def f(p, k, w, table):
        return masked(p, k.view(8, 5, 16)[table].flatten(1, 2), w)

    assert given(fused(f, *inputs(), torch.tensor([[7, 0, 3], [2, 2, 5]]))) == {"ends"}
