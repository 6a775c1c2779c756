"""Any up-projection that is linear is absorbed: adapters, quantized weights, chains and sums."""

import pytest
import torch
import torch.nn.functional as F

from tests.graphs import compile_and_run, error_against_eager
from tests.patterns.latent import TOLERANCE, B, C, H, R, refused, rewritten

pytestmark = pytest.mark.usefixtures("on_device")

KEYS, HEAD, RANK, BLOCK = 150, 16, 4, 8
N = H * 2 * HEAD
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def attention_over(projection):
    def f(q, latent, rope, *weights):
        both = projection(latent, *weights).unflatten(-1, (H, -1)).transpose(1, 2)
        k, v = both.chunk(2, -1)
        k = torch.cat([k, rope[:, None].expand(-1, H, -1, -1)], -1)
        return F.scaled_dot_product_attention(q, k, v)

    return f


def step(dtype=torch.float32, tokens=1):
    shapes = (B, H, tokens, HEAD + R), (B, KEYS, C), (B, KEYS, R)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def adapter(dtype=torch.float32):
    weights = torch.randn(N, C) / 8, torch.randn(RANK, C) / 8, torch.randn(N, RANK) / 2
    return [weight.to(dtype) for weight in (*weights, torch.randn(N))]


def lora(x, w, down, up, bias):
    return F.linear(x, w) + 2 * F.linear(F.linear(x, down), up)


def longest_product(result):
    """No product may still run over the keys, nor make a whole weight."""
    nodes = [n for n in result.graphs[0].nodes if "mm" in str(n.target)]
    return max(node.meta["val"].numel() for node in nodes)


# Each with the number of products that it leaves.
ADAPTERS = {
    "added": (lora, 6),
    "with biases": (lambda x, w, d, u, b: F.linear(x, w, b) - F.linear(x @ d.T + b[:RANK], u), 8),
    "by addmm": (
        lambda x, w, d, u, b: torch.addmm(
            (x @ w.T).flatten(0, 1), (x @ d.T).flatten(0, 1), u.T, beta=0.5, alpha=2
        ).view(B, KEYS, N),
        6,
    ),
    "two of them": (lambda x, w, d, u, b: lora(x, w, d, u, b) + x @ d.flip(0).T @ u.flip(0).T, 10),
    "DoRA": (lambda x, w, d, u, b: x @ w.T + ((b - 1) * (x @ w.T) + b * (x @ d.T @ u.T)), 7),
    "rescaled by row": (lambda x, w, d, u, b: lora(x, w, d, u, b) * b, 6),
    "in float32": (
        lambda x, w, d, u, b: (x @ w.T + x.float() @ d.float().sin().T @ u.float().T).type_as(x),
        6,
    ),
    "merged at each call": (lambda x, w, d, u, b: F.linear(x, w + 2 * (u @ d)), 6),
    "on the latent": (lambda x, w, d, u, b: (x + x @ d.T @ u[:C].T) @ w.T, 6),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_applied_to_the_rows(name):
    projection, products = ADAPTERS[name]
    args = *step(BF16), *adapter(BF16)
    result = rewritten(attention_over(projection), *args, dtype=BF16, products=products)
    assert longest_product(result) == B * H * C
    (call,) = result.calls("attention")
    assert call["q_latent"].meta["val"].dtype == BF16


def test_an_adapter_in_fp16_through_generated_code():
    args = *step(torch.float16, tokens=2), *adapter(torch.float16)
    f = attention_over(lora)
    result = compile_and_run(f, *args, codegen=True)
    assert result.ops["attention"] == 1
    assert error_against_eager(result.output, f, *args) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("settings", [{}, {"lora_bias": True}], ids=str)
def test_the_layers_of_peft(settings):
    peft = pytest.importorskip("peft")
    layer = torch.nn.Sequential(torch.nn.Linear(C, N, bias="lora_bias" in settings)).to(BF16)
    config = peft.LoraConfig(r=RANK, target_modules=["0"], lora_dropout=0.1, **settings)
    layer = peft.get_peft_model(layer, config).eval().requires_grad_(False)
    layer.base_model.model[0].lora_B["default"].weight.normal_(std=0.05)
    f, args = attention_over(layer), step(BF16)
    result = compile_and_run(f, *args)
    assert "bfloat16, up-projection absorbed" in result.report.rewrites[0].details
    assert longest_product(result) < B * KEYS * C * 2
    assert error_against_eager(result.output, f, *args) < TOLERANCE[BF16]


def by_blocks(w, scales):
    blocks = w.float().view(-1, BLOCK, C // BLOCK, BLOCK) * scales[:, None, :, None]
    return blocks.view(N, C)


def block_products(x, w, scales):
    x, w = x.unflatten(-1, (-1, BLOCK)), w.to(x.dtype).unflatten(-1, (-1, BLOCK))
    partial = torch.einsum("bkgi,ngi->bkng", x, w)
    return (partial * scales.repeat_interleave(BLOCK, 0)).sum(-1).to(x.dtype)


QUANTIZED = {
    "tensor, after": ((), lambda x, w, s: x @ w.to(BF16).T * s),
    "rows, before": ((N, 1), lambda x, w, s: F.linear(x, (w.float() * s).to(BF16))),
    "rows, after": ((N,), lambda x, w, s: F.linear(x, w.to(BF16)) * s.to(BF16) + s.to(BF16)),
    "rows, after, in float32": ((N,), lambda x, w, s: (x.float() @ w.float().T * s).to(BF16)),
    "columns, on the latent": ((C,), lambda x, w, s: F.linear(x * s.to(BF16), w.to(BF16))),
    "blocks, before": ((N // BLOCK, C // BLOCK), lambda x, w, s: x @ by_blocks(w, s).to(BF16).T),
    "blocks, after": ((N // BLOCK, C // BLOCK), block_products),
    "blocks of rows, after": (
        (N // BLOCK, 1),
        lambda x, w, s: ((x @ w.to(BF16).T).unflatten(-1, (-1, BLOCK)) * s).flatten(-2).to(BF16),
    ),
}


def quantized(shape, dtype):
    weight = (torch.randn(N, C) * 30).clamp(-127, 127).to(dtype)
    return weight, (torch.rand(shape) + 0.2) / 200


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(QUANTIZED, [FP8, torch.int8] * 4, strict=True)), ids=str
)
def test_a_quantized_weight(name, dtype):
    shape, projection = QUANTIZED[name]
    args = *step(BF16), *quantized(shape, dtype)
    result = rewritten(attention_over(projection), *args, dtype=BF16, products=2)
    assert "bfloat16, up-projection absorbed" in result.report.rewrites[0].details
    tensors = [node.meta["val"] for node in result.graphs[0].nodes if "mul" in str(node.target)]
    assert not any(KEYS in tensor.shape for tensor in tensors)


def test_pytorchs_linear_for_int8_weights():
    def projection(x, w, s):
        return torch._weight_int8pack_mm(x.flatten(0, 1), w, s.to(BF16)).view(B, KEYS, N)

    args = *step(BF16), *quantized((N,), torch.int8)
    rewritten(attention_over(projection), *args, dtype=BF16, products=2)


@pytest.mark.parametrize(("inner", "width", "products"), [(48, C, 4), (8, 8, 3)])
def test_a_chain_is_absorbed_as_far_as_that_pays(inner, width, products):
    """Through a narrow middle, it is cheaper to attend to that."""
    f = attention_over(lambda x, first, second: x @ first.T @ second.T)
    weights = torch.randn(inner, C) / 8, torch.randn(N, inner) / 4
    result = rewritten(f, *step(), *weights, products=products)
    assert f"latent {width} " in result.report.rewrites[0].details


def test_an_adapter_does_not_make_a_long_prompt_pay():
    refused(attention_over(lora), *step(tokens=KEYS), *adapter(), because="times the FLOPs")


LOOK_ALIKES = {
    "an activation inside": lambda x, w, d, u, b: x @ w.T + (x @ d.T).relu() @ u.T,
    "an adapter on other keys": lambda x, w, d, u, b: x @ w.T + x.flip(1) @ d.T @ u.T,
    "an adapter on other columns": lambda x, w, d, u, b: (
        x[..., :32] @ w[:, :32].T + x[..., 32:] @ d[:, :32].T @ u.T
    ),
    "an adapter for some keys": lambda x, w, d, u, b: x @ w.T + x @ d.T @ u.T * x[..., :1],
    "a product of the two": lambda x, w, d, u, b: x @ w.T * (x @ d.T @ u.T),
    "a bias that is scaled by key": lambda x, w, d, u, b: F.linear(x, w, b) * x[..., :1],
    "rounded to FP8": lambda x, w, d, u, b: (x @ w.T).to(FP8).float(),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    refused(attention_over(LOOK_ALIKES[name]), *step(), *adapter(), because="different tensors")
