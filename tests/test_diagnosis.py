"""What a miss says that the code is, and whether it asks the user to act."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention.flex_attention import flex_attention

import mla_fx
from tests.graphs import inductor
from tests.models.families import CACHE, small_model

HEADS, HEAD, LATENT, KEYS = 4, 16, 24, 40
sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def without_codegen():
    with inductor(codegen=False):
        yield


def misses(f, *shapes, training=False, **keywords):
    with torch.set_grad_enabled(training):
        args = [torch.randn(shape, requires_grad=training) for shape in shapes]
        report = mla_fx.explain(f, **keywords)(*args)
    assert not report.rewrites, report
    return report.misses


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def plain(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def capped(q, k, v):
    return (q @ k.mT).tanh().softmax(-1) @ v


def from_one_projection(x, w):
    return plain(*map(heads, (x @ w).chunk(3, -1)))


def from_three_projections(x, w):
    q, k, v = (heads(x @ part) for part in w)
    return sdpa(q, k, v, is_causal=True)


def across(x, memory, w):
    k, v = heads(memory @ w[1]), heads(memory @ w[2])
    return sdpa(heads(x @ w[0]), k, v), k, v


Q, K = (2, HEADS, 1, HEAD), (2, HEADS, KEYS, HEAD)
ORDINARY = {
    "plain": (plain, Q, K, K),
    "capped": (capped, Q, K, K),
    "dropout": (lambda q, k, v: sdpa(q, k, v, dropout_p=0.5), Q, K, K),
    "one projection": (from_one_projection, (2, KEYS, 64), (64, 192)),
    "three projections": (from_three_projections, (2, KEYS, 64), (3, 64, 64)),
    "cross attention": (across, (2, 1, 64), (2, KEYS, 64), (3, 64, 64)),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_attention_asks_for_nothing(name, training):
    (miss,) = misses(*ORDINARY[name], training=training)
    assert "ordinary attention" in miss.reason
    assert not (miss.mendable or miss.declined)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_ordinary_models_ask_for_nothing(family):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 16}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    cache = transformers.DynamicCache(config=config)
    model(torch.ones(2, 5, dtype=torch.long), **{CACHE: cache})
    (miss,) = mla_fx.explain(model)(torch.ones(2, 1, dtype=torch.long), **{CACHE: cache}).misses
    assert "ordinary attention" in miss.reason and not miss.mendable


UP = LATENT, HEADS * 2 * HEAD


@pytest.mark.parametrize("static", [False, True])
def test_a_cache_of_expanded_keys(static):
    def store(cache, new):
        if not static:
            return torch.cat([cache, new], 2)
        return cache.index_copy(2, torch.tensor([7]), new)

    def f(q, latent, up, keys, values):
        k, v = heads(latent @ up).chunk(2, -1)
        return sdpa(q, store(keys, k), store(values, v))

    (miss,) = misses(f, Q, (2, 1, LATENT), UP, K, K)
    assert "cache the latent" in miss.reason and miss.mendable


def test_a_projection_that_is_not_absorbed():
    def f(q, old, new, up, a, b):
        latent = torch.cat([old, new], 1)
        return sdpa(q, *heads(latent @ up + (latent @ a).relu() @ b).chunk(2, -1))

    (miss,) = misses(f, Q, (2, KEYS, LATENT), (2, 1, LATENT), UP, (LATENT, 2), (2, UP[1]))
    assert "could not be absorbed" in miss.reason and miss.mendable
    assert "cache the latent" not in miss.reason


def test_a_prompt_promises_nothing_about_decode():
    def f(q, latent, up, keep):
        k, v = heads(latent @ up).chunk(2, -1)
        return sdpa(q, k, v), *((k, v) if keep.ndim else ())

    (miss,) = misses(f, K, (2, KEYS, LATENT), UP, ())
    assert miss.declined and not miss.mendable and "are absorbed" not in miss.reason
    (miss,) = misses(f, K, (2, KEYS, LATENT), UP, (1,))
    assert "cache the latent" in miss.reason and not miss.declined


def test_latent_attention_with_a_fault_is_mendable():
    (miss,) = misses(lambda q, kv: capped(q, kv, kv[..., :8]), (2, HEADS, HEAD), (2, KEYS, HEAD))
    assert "tanh" in miss.reason and miss.mendable


def test_a_real_model_that_records_gradients():
    model = small_model("deepseek_v3", attention="eager", num_hidden_layers=1)
    with torch.enable_grad():
        (miss,) = mla_fx.explain(model)(torch.ones(1, 3, dtype=torch.long)).misses
    assert "no_grad" in miss.reason and miss.mendable


def top_two(x, gate, experts):
    logits, chosen = F.linear(x, gate).topk(2)
    return (logits.softmax(-1)[..., None] * (x[:, :, None, None] @ experts[chosen])[..., 0, :]).sum(
        2
    )


def every_expert(x, gate, experts):
    outputs = torch.einsum("btd,edf->btef", x, experts)
    return torch.einsum("bte,btef->btf", (x @ gate.T).softmax(-1), outputs)


ROUTERS = {
    "top two": top_two,
    "every expert": every_expert,
    "mixed tables": lambda x, gate, experts: (x @ gate.T).softmax(-1) @ experts[:, 0],
    "returned": lambda x, gate, experts: torch.einsum("btd,ed->bte", x, gate).softmax(-1),
    "given logits": lambda x, gate, experts: x[0, :, :6].softmax(-1) @ experts[:, 0],
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_is_no_attention(name, training):
    assert not misses(ROUTERS[name], (1, 2, 16), (6, 16), (6, 16, 8), training=training)


def test_flex_attention_is_called_opaque():
    def f(q, k, v):
        return flex_attention(q, k, v), flex_attention(q, k, k)

    ordinary, latent = misses(f, Q, K, K)
    assert "flex_attention is opaque" in ordinary.reason
    assert (ordinary.mendable, latent.mendable) == (False, True)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("is_mx", [False, True])
def test_only_mxfp4_products_ask_for_something(is_mx, training):
    def f(x):
        nibbles = torch.stack([codes >> 4, codes & 15], -1).flatten(1)
        factors = torch.exp2(scales - 127.0) if is_mx else scales * 0.01
        return F.linear(x, (nibbles - 8.0) * factors.repeat_interleave(32, 1))

    codes, scales = mla_fx.ops.quantize_mxfp4(torch.randn(8, 64))
    assert any(miss.mendable for miss in misses(f, (3, 64), training=training)) == is_mx


@pytest.mark.parametrize("attention", [plain, sdpa])
def test_the_first_token_asks_for_nothing(attention):
    found = misses(lambda q, kv: attention(q, kv, kv), (2, 1, HEADS, HEAD), (2, 1, 1, HEAD))
    assert all(miss.declined for miss in found)
