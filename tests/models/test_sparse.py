"""The sparse families attend to their picks alone, and `generate` gives eager's tokens."""

import pytest
import torch
import transformers

from tests.graphs import compile_and_run, error_against_eager
from tests.models.families import SPARSE, VERSION, left_padded, sparse_model
from tests.models.test_generate import compile_config, generate, recorded


def assert_sparse(rewrites):
    assert "sparse_indexer" in {rewrite.kind for rewrite in rewrites}, rewrites
    attentions = [rewrite for rewrite in rewrites if rewrite.kind == "mla_attention"]
    assert attentions and all("sparse with" in rewrite.details for rewrite in attentions), rewrites


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", SPARSE)
@pytest.mark.sweep
def test_greedy_tokens_beyond_the_top_k(family, attention, device):
    if SPARSE[family] > VERSION:
        pytest.skip("it caches a latent only in later releases of transformers")
    model, prompt = sparse_model(family, index_n_heads=16).to(device), left_padded()
    if attention == "eager" or model._supports_sdpa:
        model.set_attn_implementation(attention)
    want = generate(model, prompt, cache_implementation="static", disable_compile=True)
    with recorded(codegen=device != "cpu") as reports:
        got = generate(
            model, prompt, cache_implementation="static", compile_config=compile_config()
        )
    assert torch.equal(got, want)
    assert_sparse([rewrite for report in reports for rewrite in report.rewrites])


@pytest.mark.sweep
def test_deepseek_v4_joins_a_window_to_picked_entries(device):
    from tests.models.test_indexers import FAMILIES, SIZES

    config = transformers.AutoConfig.for_model("deepseek_v4", **SIZES | FAMILIES["deepseek_v4"])
    model = transformers.AutoModel.from_config(config).float().to(device).eval()
    args = [tensor.to(device) for tensor in left_padded(2, 48).values()]

    def f(ids, mask):  # a padding token sees no key, so ties decide its picks
        return model(ids, attention_mask=mask, use_cache=False).last_hidden_state[:, 24:]

    got = compile_and_run(f, *args)
    assert_sparse(got.report.rewrites)
    assert got.ops["attention"] == 2 and "2 joined parts" in str(got.report.rewrites)
    assert error_against_eager(got.output, f, *args) < 2e-5
