"""`JointCache`, and both of our caches under the sparse families."""

import pickle

import pytest
import torch
import transformers

from mla_fx.hf import FP8Cache, JointCache
from tests.models.families import (
    CACHE,
    SPARSE,
    VERSION,
    left_padded,
    small_model,
    sparse_model,
)
from tests.models.test_fp8_cache import ROUNDING, config, parts
from tests.models.test_generate import assert_fused, compile_config, generate, recorded
from tests.numerics import relative_error


def test_it_holds_what_the_stock_cache_does_in_one_buffer():
    joint, stock = JointCache(config(), 9), transformers.StaticCache(config(), 9)
    for tokens in 4, 1:
        new = parts(tokens)
        (latent, rope), want = joint.update(*new, 0), stock.update(*new, 0)
        assert torch.equal(latent, want[0]) and torch.equal(rope, want[1])
        assert rope.data_ptr() - latent.data_ptr() == 1024 and latent.stride(2) == 576
        for cache in joint, stock:
            cache.reorder_cache(torch.tensor([1, 1]))
        assert joint.layers[0].keys.data_ptr() == latent.data_ptr()
    assert torch.equal(pickle.loads(pickle.dumps(joint)).layers[0].keys, joint.layers[0].keys)


def test_generate_reads_it_in_the_kernel(device):
    model, prompt = small_model("deepseek_v3", num_hidden_layers=1).to(device), left_padded()
    want = generate(model, prompt, cache_implementation="static", disable_compile=True)
    with recorded(codegen=False) as reports:
        cache = JointCache(model.config, 32)
        got = generate(model, prompt, **{CACHE: cache}, compile_config=compile_config())
    assert torch.equal(got, want)
    assert_fused(reports, device)
    assert [rewrite.notes for rewrite in reports[0].rewrites] == [()]


@pytest.mark.parametrize("kind", [JointCache, FP8Cache])
def test_a_model_without_a_rope_part(kind):
    settings = config()
    settings.qk_rope_head_dim = 0
    latent = parts(3)[0]
    got, rope = kind(settings, 3).update(latent, latent[..., :0], 0)
    assert relative_error(got, latent) < ROUNDING and rope.shape == (2, 1, 3, 0)


@pytest.mark.parametrize("family", SPARSE)
def test_the_sparse_families_with_beams(family):
    if SPARSE[family] > VERSION:
        pytest.skip("it caches a latent only in later releases of transformers")
    model, prompt = sparse_model(family), left_padded()

    def run(kind, count, **settings):
        cache = {CACHE: kind(model.config, 32)}
        results = {"return_dict_in_generate": True, "output_logits": True}
        return generate(model, prompt, count, **cache, **results, **settings, disable_compile=True)

    got, want = (run(kind, 6, num_beams=3) for kind in (JointCache, transformers.StaticCache))
    assert torch.equal(got.sequences, want.sequences)
    assert relative_error(torch.stack(got.logits), torch.stack(want.logits)) < 1e-5
    fp8, want = (run(kind, 1) for kind in (FP8Cache, transformers.StaticCache))
    assert 0 < relative_error(fp8.logits[0], want.logits[0]) < 2 * ROUNDING


@pytest.mark.skipif(SPARSE["deepseek_v32"] > VERSION, reason="it caches whole heads")
def test_a_sparse_family_reads_the_fp8_buffer_in_the_kernel(device):
    model, prompt = sparse_model("deepseek_v32").to(device), left_padded()
    caches = [FP8Cache(model.config, 32) for _ in range(2)]
    want = generate(model, prompt, **{CACHE: caches[0]}, disable_compile=True)
    with recorded(codegen=False) as reports:
        got = generate(model, prompt, **{CACHE: caches[1]}, compile_config=compile_config())
    assert torch.equal(got, want)
    assert any("float8" in rewrite.details for report in reports for rewrite in report.rewrites)


@pytest.mark.skipif(SPARSE["deepseek_v32"] <= VERSION, reason="it caches a latent")
def test_a_sparse_family_in_a_release_that_caches_whole_heads():
    model = sparse_model("deepseek_v32")
    with pytest.raises(ValueError, match=r"caches \[2, 4, 24, 192\]; use transformers 5.18"):
        model(**left_padded(), **{CACHE: FP8Cache(model.config, 32)})
