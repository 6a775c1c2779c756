"""Plain PyTorch, compiled, reaches AITER by itself and agrees with eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mla_fx.lowering.aiter import settings
from mla_fx.lowering.aiter.allow_list import KERNELS
from tests.amd.cases import FP8_TOLERANCE, C, D, kernel_of
from tests.graphs import compile_and_run, error_against_eager
from tests.linear_cases import E2M1, operands

BF16, SCALE = torch.bfloat16, 0.07
# Eager runs in float32 here, so this is AITER's own error: two roundings to bf16.
TOLERANCE = 2**-8


def attend(q, kv, allowed=None, lse=False):
    """q [requests, tokens, heads, D] and kv [requests, keys, D]."""
    kv = kv.float()
    scores = torch.einsum("bqhd,bkd->bqhk", q.float(), kv) * SCALE
    if allowed is not None:
        scores = scores.masked_fill(~allowed, -math.inf)
    out = torch.einsum("bqhk,bkc->bqhc", scores.softmax(-1), kv[..., :C]).to(BF16)
    return (out, scores.logsumexp(-1)) if lse else out


def causal(q, kv):
    tokens, keys = q.shape[1], kv.shape[1]
    return torch.ones(tokens, keys, dtype=torch.bool, device=q.device).tril(keys - tokens)[:, None]


def to_fp8_and_back(q, fp8, scale):
    largest = torch.finfo(fp8).max
    return (q / scale).clamp(-largest, largest).to(fp8).float() * scale


def queries(requests=2, tokens=1, heads=16):
    return torch.randn(requests, tokens, heads, D).to(BF16)


def through_aiter(amd, model, *args, tolerance=TOLERANCE, **keywords):
    """Returns the kernel that ran last."""
    args = [arg.to(amd.device) if isinstance(arg, torch.Tensor) else arg for arg in args]
    compiled = compile_and_run(model, *args, **keywords)
    rewrites = [r for r in compiled.report.rewrites if r.kind != "top_k"]  # AITER has none
    assert [rewrite.executor for rewrite in rewrites] == ["aiter"], compiled.report
    kernel = kernel_of(amd.attentions[-1]) if amd.attentions else None
    if amd.is_real and kernel and kernel[1] == "fp8":
        tolerance = FP8_TOLERANCE
    assert error_against_eager(compiled.output, model, *args) < tolerance
    return kernel


ROWS = [
    pytest.param(arch, kernel, id=f"{arch}-{n}-{kernel.mode}-{kernel.queries}-{kernel.cache}")
    for n, kernel in enumerate(KERNELS)
    for arch in kernel.archs
]


@pytest.mark.parametrize("arch, kernel", ROWS)
def test_every_row_of_the_allow_list(amd, kernel, monkeypatch):
    heads, tokens = kernel.heads[-1], (kernel.tokens or [7])[-1]
    if kernel.mode == "persistent":
        monkeypatch.setattr(settings, "PERSISTENT_FROM_KEYS", 40)
    fp8 = amd.fp8

    def model(q, kv, kv_scale):
        if kernel.queries == "fp8":
            q = to_fp8_and_back(q, fp8, q.abs().amax().float() / torch.finfo(fp8).max)
        if kernel.cache == "fp8":
            kv = kv.float() * kv_scale
        return attend(q, kv, causal(q, kv) if tokens > 1 else None, kernel.lse[-1])

    kv = torch.randn(2, 21, D).to(fp8 if kernel.cache == "fp8" else BF16)
    ran = through_aiter(amd, model, queries(2, tokens, heads), kv, torch.tensor([0.6]))
    assert ran == (*kernel[:3], heads, tokens)


@pytest.mark.parametrize("arch", ["gfx950"])
def test_a_static_scale_for_the_queries_through_the_whole_of_inductor(amd):
    fp8 = amd.fp8

    def model(q, kv, q_scale, kv_scale):
        return attend(to_fp8_and_back(q, fp8, q_scale), kv.float() * kv_scale)

    args = queries(), torch.randn(2, 21, D).to(fp8), torch.tensor(0.25), torch.tensor(0.6)
    assert through_aiter(amd, model, *args, codegen=True)[:3] == ("persistent", "fp8", "fp8")
    assert amd.attentions[-1]["q_scale"].tolist() == [0.25]


@pytest.mark.parametrize("precision, queries_in", [("full", "bf16"), ("fast", "fp8")])
def test_only_fast_quantizes_queries(amd, precision, queries_in):
    args = queries(), torch.randn(2, 21, D).to(amd.fp8), torch.tensor(0.6)
    kernel = through_aiter(
        amd,
        lambda q, kv, scale: attend(q, kv.float() * scale),
        *args,
        tolerance=FP8_TOLERANCE if precision == "fast" else TOLERANCE,
        options={"mla_fx.precision": precision},
    )
    assert kernel[1] == queries_in


def test_a_sliced_cache_and_twenty_heads(amd):
    cache = torch.full((4, 32, D), math.nan, dtype=BF16)
    cache[:2, :13].normal_()
    kernel = through_aiter(
        amd, lambda q, kv, n: attend(q, kv[:2, :n]), queries(heads=20), cache, 13
    )
    assert kernel[3] == 32


def test_a_paged_cache_with_lengths_and_an_empty_request(amd):
    def model(q, pool, scale, table, lengths):
        kv = (pool.float() * scale)[table].flatten(1, 2)
        live = torch.arange(kv.shape[1], device=kv.device) < lengths[:, None, None, None]
        return attend(q, kv, live)

    pool, table = torch.randn(14, 4, D).to(amd.fp8), torch.randperm(14)[:12].view(3, 4)
    through_aiter(amd, model, queries(3), pool, torch.tensor(0.6), table, torch.tensor([16, 0, 5]))


def test_causal_tokens_with_lengths(amd):
    def model(q, kv, lengths):
        ends = lengths[:, None] - 2 + torch.arange(3, device=q.device)
        return attend(q, kv, torch.arange(kv.shape[1], device=q.device) < ends[..., None, None])

    args = queries(3, 3), torch.randn(3, 12, D).to(BF16), torch.tensor([12, 2, 7])
    assert through_aiter(amd, model, *args)[4] == 3


def test_left_padding_in_a_mask_tensor(amd):
    mask = torch.rand(2, 1, 1, 21) < 0.7
    mask[0, ..., :9] = False
    args = queries(), torch.randn(2, 21, D).to(amd.fp8), torch.tensor(0.6), mask
    through_aiter(amd, lambda q, kv, scale, mask: attend(q, kv.float() * scale, mask), *args)
    assert amd.attentions[-1]["kv_indptr"].diff().tolist() == mask.sum((1, 2, 3)).tolist()


def test_a_loop_over_ragged_requests(amd):
    def model(q, kv, scale, qo_indptr, kv_indptr):
        outputs = []
        for i in range(len(qo_indptr) - 1):
            own = kv[kv_indptr[i].item() : kv_indptr[i + 1].item()].float() * scale
            rows = q[qo_indptr[i].item() : qo_indptr[i + 1].item()].float()
            outputs.append(((rows @ own.T * SCALE).softmax(-1) @ own[:, :C]).to(BF16))
        return torch.cat(outputs)

    args = queries(3)[:, 0], torch.randn(30, D).to(amd.fp8), torch.tensor(0.6)
    through_aiter(amd, model, *args, torch.arange(4), torch.tensor([0, 11, 12, 29]), fullgraph=True)
    assert len(amd.attentions) == 1


def test_plans_made_by_a_compiled_model(amd):
    def model(q, kv, lengths):
        live = None
        if lengths is not None:
            live = torch.arange(kv.shape[1], device=kv.device) < lengths[:, None, None, None]
        return attend(q, kv, live)

    def three_steps(q, kv, *lengths):
        return [model(q * 2**step, kv, lengths[step] if lengths else None) for step in range(3)]

    args = [queries().to(amd.device), torch.randn(2, 21, D).to(amd.device, amd.fp8)]
    changing = [torch.tensor(n, device=amd.device) for n in ([21, 3], [4, 21], [9, 9])]
    for lengths, plans in ([], 1), (changing, 3):
        amd.log.clear()
        compiled = compile_and_run(three_steps, *args, *lengths)
        assert (len(amd.plans), len(amd.attentions)) == (plans, 3)
        assert error_against_eager(compiled.output, three_steps, *args, *lengths) < TOLERANCE


def test_separate_caches_go_elsewhere_unless_aiter_is_forced(amd):
    def model(q, latent, rope):
        return attend(q, torch.cat([latent, rope], -1))

    args = [
        t.to(amd.device, BF16) for t in (queries(), torch.randn(2, 9, C), torch.randn(2, 9, 64))
    ]
    compiled = compile_and_run(model, *args)  # on a GPU, so small a fusion may be declined
    assert error_against_eager(compiled.output, model, *args) < 2 * TOLERANCE and not amd.log
    with pytest.raises(Exception, match=r"AITER reads each token's.*keep both in one"):
        compile_and_run(model, *args, options={"mla_fx.executor": "aiter"})


@pytest.mark.parametrize("arch", ["gfx950"])
@pytest.mark.parametrize("kind", ["FP8", "joint"])
def test_a_transformers_model_with_our_caches(amd, kind):
    pytest.importorskip("transformers")
    from mla_fx.hf import FP8Cache, JointCache
    from tests.models.families import left_padded, small_model

    model = small_model("deepseek_v3", BF16, num_hidden_layers=1).to(amd.device)
    prompt = {name: tensor.to(amd.device) for name, tensor in left_padded().items()}
    sizes = model.config, 32
    cache = FP8Cache(*sizes, scales="tensor") if kind == "FP8" else JointCache(*sizes)
    model(**prompt, past_key_values=cache)
    mask = F.pad(F.pad(prompt["attention_mask"], (0, 1), value=1), (0, 7))

    def step(cache):
        tokens = prompt["input_ids"][:, -1:]
        return model(tokens, attention_mask=mask, past_key_values=cache).logits

    # ROCm has no cuDNN, for which SDPA gives the mask a finite fill.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        through_aiter(amd, step, cache, tolerance=2.5e-2)  # eager rounds to bf16 at every step here
    assert amd.attentions[-1]["kv_indptr"].diff().tolist() == [13, 25]


@pytest.mark.parametrize("arch", ["gfx942"])
def test_a_top_k_mask_reaches_aiter_as_picks(amd):
    def model(q, kv, relevance):
        picks = relevance.topk(5).indices
        picked = torch.zeros_like(relevance, dtype=torch.bool).scatter(-1, picks, True)
        return attend(q, kv, picked[:, :, None])

    through_aiter(amd, model, queries(2, 2), torch.randn(2, 21, D).to(BF16), torch.randn(2, 2, 21))
    assert amd.attentions[-1]["kv_indptr"].tolist() == [0, 5, 10, 15, 20]


def rounded_to_mxfp4(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    scale = torch.exp2(blocks.abs().amax(-1, keepdim=True).log2().floor() - 2)
    sizes = (blocks.abs() / scale).clamp_max(6)
    step = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
    return ((sizes / step).round() * step * scale * blocks.sign()).flatten(-2).to(x.dtype)


def weight(codes, scales):
    table = torch.tensor(E2M1, device=codes.device)
    values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    return (values * torch.exp2(scales.float() - 127).repeat_interleave(32, -1)).to(BF16)


@pytest.mark.parametrize("arch", ["gfx950"])
def test_a_linear_that_rounds_its_own_activations(amd):
    def model(x, codes, scales):
        return F.linear(rounded_to_mxfp4(x), weight(codes, scales))

    through_aiter(amd, model, *operands(5, 24, 256))
    assert len(amd.calls("gemm_a16wfp4")) == 1


@pytest.mark.parametrize("arch", ["gfx950"])
def test_a_plain_linear_only_under_fast(amd):
    def model(x, codes, scales):
        return F.linear(x, weight(codes, scales))

    args = operands(16, 64, 256, device=amd.device)
    full = compile_and_run(model, *args)
    assert error_against_eager(full.output, model, *args) < 2 * TOLERANCE and not amd.log
    # Rounding Gaussian activations to MXFP4 errs by 11% to 12%.
    through_aiter(amd, model, *args, tolerance=0.14, options={"mla_fx.precision": "fast"})
    assert len(amd.calls("gemm_a16wfp4")) == 1
