"""The product around the weight: its op, shapes, bias, casts and sizes that change."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import mla_fx
from tests.graphs import compile_and_run, error_against_eager
from tests.linear_cases import BF16, E2M1, FP16, FP32, operands, packed
from tests.linear_graphs import assert_fused, dequantize, factors, nibbles

M, N, K = 6, 40, 192
CAST = "convert_element_type"

# Each takes x [M, K], a weight [N, K] and a bias [N], and comes with the ops that may be left.
PRODUCTS = {
    "linear": (F.linear, ()),
    "leading dimensions": (lambda x, w, b: F.linear(x.view(2, 3, K), w, b), ()),
    "vector": (lambda x, w, b: F.linear(x[0], w, b), ()),
    "matrix times vector": (lambda x, w, b: w @ x[0], ()),
    "bias added later": (lambda x, w, b: b + x.view(2, 3, K) @ w.T, ()),
    "weight on the left": (lambda x, w, b: (w @ x.T + b[:, None]).T, {"clone"}),
    "einsum": (lambda x, w, b: torch.einsum("bsk,nk->bsn", x.view(2, 3, K), w), ()),
    "einsum over heads": (
        lambda x, w, b: torch.einsum("mhd,nhd->mn", x.view(M, 2, 96), w.view(N, 2, 96)),
        (),
    ),
    "einsum with the blocks inside": (
        lambda x, w, b: torch.einsum(
            "img,ing->mn", *(t.view(-1, 6, 32).movedim(2, 0) for t in (x, w))
        ),
        (),
    ),
    "heads of 48": (lambda x, w, b: F.linear(x.view(M, 4, 48).flip(1).flatten(1), w), {"rev"}),
    "sum of products": (lambda x, w, b: (x[:, None] * w).sum(-1), ()),
    "part of the weight": (lambda x, w, b: F.linear(x[:, 64:], w[8:24, 64:]), ()),
    "upcast and back": (lambda x, w, b: (x.view(2, 3, K).float() @ w.float().T).to(BF16), ()),
    "upcast": (lambda x, w, b: F.linear(x.float(), w.float(), b.float()), {CAST}),
    "residual": (lambda x, w, b: x[:, :N] + F.linear(x, w), {"add"}),
    "addmm with factors": (
        lambda x, w, b: torch.addmm(x[:, :N], x, w.T, beta=0.5, alpha=-2),
        {"add", "mul", CAST},
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, device):
    product, left = PRODUCTS[name]

    def fn(x, codes, scales, bias):
        return product(x, dequantize(codes, scales).to(BF16), bias)

    bias = 10 * torch.randn(N, device=device).to(BF16)
    assert_fused(fn, *operands(M, N, K, device=device), bias, left=left)


@pytest.mark.parametrize("dtype, meeting", [(BF16, BF16), (FP16, FP32)], ids=str)
def test_upcast_activations_stay_narrow_only_if_their_type_holds_the_weight(dtype, meeting, device):
    def fn(x, codes, scales):
        return x.float() @ dequantize(codes, scales + 40).T

    compiled = assert_fused(fn, *operands(M, N, K, dtype, device), left=None, tolerance=1e-5)
    assert compiled.calls("linear")[0]["x"].meta["val"].dtype == meeting


def test_float64_is_left_alone(device):
    x, codes, scales = operands(M, N, K, torch.float64, device)
    report = compile_and_run(lambda x: x @ dequantize(codes, scales).double().T, x).report
    assert not report.rewrites and "float64" in report.misses[0].reason


CHOSEN = [2, 0, -1, 1, 1, 0]
# Each takes x [3, M, K], weights [3, N, K] and an index for each of M rows.
BATCHED = {
    "bmm": (lambda x, w, i: x @ w.mT, ()),
    "baddbmm": (lambda x, w, i: torch.baddbmm(x[:, :1, :N], x, w.mT), ()),
    "one input for all": (lambda x, w, i: x[0].expand(3, M, K).bmm(w.mT), ()),
    "one weight for all": (lambda x, w, i: x.bmm(w[1].T.expand(3, K, N)), ()),
    "einsum": (lambda x, w, i: torch.einsum("mek,enk->men", x.transpose(0, 1), w), ()),
    "chosen rows": (lambda x, w, i: x @ w[0][i].T, {"index"}),
}


@pytest.mark.parametrize("name", BATCHED)
def test_batched_weights(name, device):
    product, left = BATCHED[name]

    def fn(x, codes, scales, chosen):
        return product(x, dequantize(codes, scales).to(BF16), chosen)

    x, chosen = torch.randn(3, M, K, device=device).to(BF16), torch.tensor(CHOSEN, device=device)
    assert_fused(fn, x, *packed(3, N, K, device=device), chosen, left=left)


def test_a_weight_and_a_product_with_other_users(device):
    def fn(x, codes, scales, bias):
        weight = dequantize(codes, scales).to(BF16)
        product = x @ weight.T
        return product + bias, product, weight

    bias = torch.randn(N, device=device).to(BF16)
    assert_fused(fn, *operands(M, N, K, device=device), bias, left=None)


class Layer(torch.nn.Module):
    def __init__(self, columns, depth):
        super().__init__()
        for name, tensor in zip(("codes", "scales"), packed(columns, depth), strict=True):
            self.register_buffer(name, tensor)
        self.register_buffer("table", torch.tensor(E2M1))
        self.bias = torch.nn.Parameter(torch.randn(columns).to(BF16))

    def forward(self, x):
        weight = self.table[nibbles(self.codes)] * factors(self.scales)
        return x @ weight.to(x.dtype).T + self.bias


@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_in_a_row_through_inductor(dynamic, device):
    model = torch.nn.Sequential(Layer(96, K), Layer(96, 96), Layer(N, 96)).to(device)
    x = torch.randn(2, 3, K, device=device).to(BF16)
    assert_fused(model, x, count=3, codegen=True, dynamic=dynamic, tolerance=1e-2)


def test_weights_changed_in_place_are_seen(device):
    layer, x = Layer(N, K).to(device), torch.randn(M, K, device=device).to(BF16)
    compiled = torch.compile(layer, backend="mla_fx", options={"mla_fx.strict": True})
    for tensor in layer.codes, layer.scales, layer.table, layer.bias:
        before = compiled(x)
        tensor += 1
        assert error_against_eager(compiled(x), layer, x) < 5e-3
        assert not torch.equal(compiled(x), before)


def test_one_graph_serves_all_sizes(device):
    def fn(x, codes, scales):
        blocks = dequantize(codes, scales).unflatten(-1, (scales.shape[-1], -1))
        return F.linear(x, blocks.flatten(-2).to(BF16))

    counter = CompileCounterWithBackend("mla_fx")
    compiled = torch.compile(fn, backend=counter, dynamic=True)
    assert_fused(fn, *operands(7, 33, 416, device=device), dynamic=True)
    for shape in (7, 33, 416), (2, 130, 1632), (300, 9, 96):
        args = operands(*shape, device=device)
        assert error_against_eager(compiled(*args), fn, *args) < 5e-3
    assert counter.frame_count == 1


def test_a_change_of_block_size_is_noticed(device):
    def fn(x, codes, scales):
        blocks = torch.tensor(E2M1, device=device)[nibbles(codes)].view(*scales.shape, -1)
        return F.linear(x, (blocks * torch.exp2(scales - 127.0)[..., None]).flatten(1).to(BF16))

    compiled = torch.compile(fn, backend="mla_fx", dynamic=True)
    x, codes, scales = operands(5, N, K, device=device)
    assert_fused(fn, x, codes, scales, dynamic=True)
    for given in scales, packed(N, 2 * K, device=device)[1]:
        assert error_against_eager(compiled(x, codes, given), fn, x, codes, given) < 5e-3


def test_a_graph_that_records_gradients_is_left_alone(device):
    with torch.enable_grad():
        layer, x = Layer(N, K).to(device), torch.randn(M, K, device=device).to(BF16)
        report = mla_fx.explain(layer)(x.requires_grad_())
    assert not report.rewrites and "no_grad" in report.misses[0].reason


def scale_of(blocks, top=4):
    return torch.exp2(torch.floor(torch.log2(blocks.abs().amax(-1, keepdim=True) / top)))


def by_our_op(x):
    return dequantize(*mla_fx.ops.quantize_mxfp4(x, scale_rule="even"))


def by_rounding(x, size=32, largest=6):
    blocks = x.float().unflatten(-1, (-1, size))
    scale = scale_of(blocks)
    unit = (blocks / scale).clamp(-largest, largest)
    step = torch.where(unit.abs() < 2, 0.5, torch.where(unit.abs() < 4, 1.0, 2.0))
    return (torch.round(unit / step) * step * scale).flatten(-2)


def by_nearest_entry(x):
    blocks, grid = x.float().reshape(-1, 32), torch.tensor(E2M1, device=x.device)
    scale = scale_of(blocks)
    return (grid[((blocks / scale)[..., None] - grid).abs().argmin(-1)] * scale).view(x.shape)


def by_buckets(x, scale_of=scale_of):
    blocks, grid = x.float().unflatten(-1, (-1, 32)), torch.tensor(E2M1[:8], device=x.device)
    scale = scale_of(blocks)
    sizes = grid[torch.bucketize(blocks.abs() / scale, (grid[1:] + grid[:-1]) / 2)]
    return (sizes * blocks.sign() * scale).flatten(-2)


ACTIVATIONS = {
    "our op": (by_our_op, True),
    "packed in plain PyTorch": (lambda x: dequantize(*mla_fx.formats.quantize_mxfp4(x)), True),
    "rounded": (by_rounding, True),
    "nearest entry": (by_nearest_entry, True),
    "buckets": (by_buckets, True),
    "untouched": (torch.abs, False),
    "changed afterwards": (lambda x: by_rounding(x) + 0.1, False),
    "blocks of 16": (lambda x: by_rounding(x, size=16), False),
    "an 8 among the values": (lambda x: by_rounding(x, largest=8), False),
    "scales that are no powers of two": (
        lambda x: by_buckets(x, lambda blocks: blocks.abs().amax(-1, keepdim=True) / 6),
        False,
    ),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_that_the_graph_quantizes_are_flagged(name, device):
    quantize, flagged = ACTIVATIONS[name]

    def fn(x, codes, scales):
        return F.linear(quantize(x * 2).to(BF16), dequantize(codes, scales).to(BF16))

    compiled = assert_fused(fn, *operands(M, N, K, device=device), left=None)
    (call,) = compiled.calls("linear")
    assert call["quantized_activations"] is flagged
    assert call["codes"].op == "placeholder"
