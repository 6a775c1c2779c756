import pytest
import torch
import transformers

from mla_fx.hf import FP8Cache
from tests.models.families import CACHE, left_padded, small_model
from tests.models.test_generate import assert_fused, compile_config, generate, recorded
from tests.numerics import relative_error

ROUNDING = 0.03  # of three mantissa bits, in the L2 norm


def config():
    return transformers.AutoConfig.for_model("deepseek_v3", num_hidden_layers=1)


def parts(tokens, device="cpu"):
    return [torch.randn(2, 1, tokens, width, device=device).bfloat16() for width in (512, 64)]


@pytest.mark.parametrize("scales", ["token", "tensor"])
@pytest.mark.sweep
def test_generate_reads_the_fp8_buffer_in_the_kernel(scales, device):
    model, prompt = small_model("deepseek_v3", num_hidden_layers=1).to(device), left_padded()
    caches = [FP8Cache(model.config, 32, scales=scales) for _ in range(2)]
    want = generate(model, prompt, **{CACHE: caches[0]}, disable_compile=True)
    with recorded(codegen=True) as reports:
        got = generate(model, prompt, **{CACHE: caches[1]}, compile_config=compile_config())
    assert torch.equal(got, want)
    assert_fused(reports, device)
    assert ["float8" in r.details and not r.notes for r in reports[0].rewrites] == [True]
    assert len(reports) == 1


@pytest.mark.parametrize("scales", ["token", "tensor"])
def test_memory_and_error(scales, device):
    fp8, bf16 = FP8Cache(config(), 100, scales=scales), transformers.StaticCache(config(), 100)
    for size, tokens in ((1e-3, 90), (4e-3, 1)):  # any magnitude, with no calibration
        new = [part * size for part in parts(tokens, device)]
        pairs = zip(fp8.update(*new, 0), bf16.update(*new, 0), strict=True)
        assert all(relative_error(got, want) < ROUNDING for got, want in pairs)
    held = [cache.layers[0].keys.nbytes + cache.layers[0].values.nbytes for cache in (fp8, bf16)]
    assert held[0] < 0.51 * held[1]


def test_an_outlier_spoils_no_other_value():
    latent, rope = parts(8)
    latent[0, 0, 3, 7], rope[1, 0, 2] = 3000, 0
    got_latent, got_rope = FP8Cache(config(), 8, scales="token").update(latent, rope, 0)
    assert got_latent[0, 0, 3, 7] == latent[0, 0, 3, 7]
    assert relative_error(got_latent[..., 8:], latent[..., 8:]) < ROUNDING
    assert relative_error(got_rope, rope) < ROUNDING


@pytest.mark.parametrize("scales", ["token", "tensor"])
def test_infinity_shows_and_stays_in_its_token(scales):
    latent, rope = parts(4)
    latent[0, 0, 1, 0] = torch.inf
    got = FP8Cache(config(), 4, scales=scales).update(latent, rope, 0)[0]
    assert got.isnan().any(-1).nonzero().tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("scales", ["token", "tensor"])
def test_beams_and_reset(scales):
    cache, new = FP8Cache(config(), 4, scales=scales), parts(3)
    before = cache.update(*new, 0)[0]
    cache.reorder_cache(torch.tensor([1, 1]))
    assert torch.equal(cache.update(*parts(1), 0)[0][0, :, :3], before[1, :, :3])
    cache.reset()
    assert relative_error(cache.update(*(p * 999 for p in new), 0)[0], before * 999) < 2 * ROUNDING


def test_bad_input():
    with pytest.raises(ValueError, match="'llama' model caches none"):
        FP8Cache(transformers.AutoConfig.for_model("llama"), 8)
    with pytest.raises(ValueError, match="Choices"):
        FP8Cache(config(), 8, scales="block")
    with pytest.raises(ValueError, match="max_cache_len"):
        FP8Cache(config(), 0)
    cache = FP8Cache(config(), 8)
    with pytest.raises(ValueError, match=r"caches \[2, 4, 1, 192\]"):
        cache.update(torch.ones(2, 4, 1, 192), torch.ones(2, 4, 1, 128), 0)
    cache.update(*parts(7), 0)
    with pytest.raises(ValueError, match="holds 2 requests"):
        cache.update(*(part[:1] for part in parts(1)), 0)


@pytest.mark.parametrize(("padding", "tokens"), [(0, 1), (0, 4), (1e-3, 4)])
def test_a_first_chunk_of_padding_does_not_fix_the_scale(padding, tokens):
    fp8, bf16 = FP8Cache(config(), 9, scales="tensor"), transformers.StaticCache(config(), 9)
    for size, count in (padding, tokens), (1, tokens), (10, 1):
        new = [part * size for part in parts(count)]
        got, want = fp8.update(*new, 0)[0], bf16.update(*new, 0)[0]
        assert (got - want).float().norm() <= ROUNDING * want.float().norm()


@pytest.mark.parametrize("scales", ["token", "tensor"])
def test_after_early_initialization_a_second_generate_compiles_nothing(scales, device):
    model, prompt = small_model("deepseek_v3", num_hidden_layers=1).to(device), left_padded()
    lazy, early = (FP8Cache(model.config, 32, scales=scales) for _ in range(2))
    want = generate(model, prompt, **{CACHE: lazy}, prefill_chunk_size=12, disable_compile=True)
    early.early_initialization(2, 4, 192, torch.float32, device)  # the sizes of a head
    assert early.is_initialized
    settings = {CACHE: early, "prefill_chunk_size": 12, "compile_config": compile_config()}
    for is_first in True, False:
        with recorded(codegen=False) as reports:
            assert torch.equal(generate(model, prompt, **settings), want)
        assert bool(reports) == is_first
        early.reset()
