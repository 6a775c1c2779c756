"""Products whose weight is picked for each row: spellings, types, and look-alikes."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import mla_fx
from tests.expert_graphs import FORCED, TOP, E, K, N, T, assert_routed, randn, unpack
from tests.graphs import Function, compile_and_run, error_against_eager
from tests.linear_cases import BF16, FP16, FP32, packed
from tests.linear_graphs import factors, values

CAST = "convert_element_type"


def inputs(device, dtype=BF16, tokens=T):
    """x, weights, biases, and expert numbers of which some count from the end."""
    x, w, b = (randn(*s, device=device, dtype=dtype) for s in [(tokens, K), (E, N, K), (E, N)])
    return x, w, b, torch.randint(-E, E, (tokens, TOP), device=device)


def each(x, weights):
    return torch.einsum("tk,tenk->ten", x, weights)


def first(x, weights):
    return (weights @ x[..., None])[..., 0]


def tokens_by_index(x, w, b, i):
    token = torch.arange(T, device=x.device)[:, None].expand(-1, TOP).reshape(-1)
    return first(x[token], w[i.flatten()])


# Each comes with what the op must have fused, and the ops that may be left.
SPELLINGS = {
    "einsum": (lambda x, w, b, i: each(x, w[i]) + b[i], "shared bias", ()),
    "repeated rows": (
        lambda x, w, b, i: first(x.repeat_interleave(TOP, 0), w[i.flatten()]),
        "shared",
        (),
    ),
    "rows repeated by index": (tokens_by_index, "shared", ()),
    "stored as K by N": (lambda x, w, b, i: x[:, None, :N].bmm(w[i[:, 0]]), "", ()),
    "broadcast matmul": (lambda x, w, b, i: x[:, None, None] @ w[i].mT, "shared", ()),
    "index_select": (
        lambda x, w, b, i: first(x, w.index_select(0, i[:, 0] % E)),
        "",
        {"remainder"},
    ),
    "embedding": (
        lambda x, w, b, i: each(x, F.embedding(i % E, w.flatten(1)).view(T, TOP, N, K)),
        "shared",
        {"remainder"},
    ),
    "gather": (
        lambda x, w, b, i: first(x, w.gather(0, (i[:, :1, None] % E).expand(T, N, K))),
        "",
        {"remainder"},
    ),
    "numbers kept in bytes": (
        lambda x, w, b, i: each(x, w[(i % E).byte().long()]),
        "shared",
        {"remainder", CAST},
    ),
    "baddbmm": (
        lambda x, w, b, i: torch.baddbmm(b[i[:, 1], None], x[:, None], w[i[:, 1]].mT),
        "bias",
        (),
    ),
    "baddbmm with factors": (
        lambda x, w, b, i: torch.baddbmm(x[:, None, :N], x[:, None], w[i[:, 1]].mT, alpha=-2),
        "",
        {"add", "mul", CAST},
    ),
    "sum of products": (lambda x, w, b, i: (x[:, None, None] * w[i]).sum(-1), "shared", ()),
    "one bias for all": (lambda x, w, b, i: each(x, w[i]) + b[0], "shared bias", ()),
    "part of the weight": (lambda x, w, b, i: each(x[:, 32:], w[i][..., 8:40, 32:]), "shared", ()),
    "several rows a pick": (
        lambda x, w, b, i: x.expand(TOP, T, K) @ w[i[0]].mT,
        "shared",
        {"clone"},
    ),
    "one token": (lambda x, w, b, i: each(x[:1], w[i[:1]]), "shared", ()),
    "summed over the picks too": (
        lambda x, w, b, i: torch.einsum("tek,tenk->tn", x[:, None] * i[..., None], w[i]),
        "routing_weights",
        {"mul", "full"},
    ),
    "upcast": (lambda x, w, b, i: each(x.float(), w[i].float()) + b[i].float(), "shared bias", ()),
    "another expert's bias": (
        lambda x, w, b, i: each(x, w[i]) + b[i.flip(1)],
        "shared",
        {"add", "index", "rev"},
    ),
    "a bias from a shorter stack": (
        lambda x, w, b, i: each(x, w[i // 2]) + b[:4][i // 2],
        "shared",
        {"add", "index", "div"},
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, device):
    fn, fused, left = SPELLINGS[name]
    assert_routed(fn, *inputs(device), fused=[fused], left=left)


def test_fp16_and_int32(device):
    x, w, b, i = inputs(device, FP16)
    fn = SPELLINGS["einsum"][0]
    assert_routed(fn, x, w, b, i.int(), fused=["shared bias"], tolerance=2e-3)


def test_forcing_aiter_leaves_experts_to_the_usual_executor(device):
    options = {"mla_fx.executor": "aiter"}
    assert_routed(SPELLINGS["einsum"][0], *inputs(device), fused=["shared bias"], options=options)


PACKED = {
    "picked, then unpacked": lambda x, c, s, i: each(x, unpack(c[i], s[i])),
    "unpacked, then picked": lambda x, c, s, i: each(x, unpack(c, s)[i]),
    "picked midway": lambda x, c, s, i: each(x, (values(c[i]) * factors(s)[i]).to(BF16)),
    "in blocks": lambda x, c, s, i: each(x, unpack(c.view(E, N, -1, 16)[i].flatten(-2), s[i])),
}


@pytest.mark.parametrize("name", PACKED)
def test_packed_experts_behind_a_router(name, device):
    def fn(x, codes, scales, router):
        return PACKED[name](x, codes, scales, (x @ router.T).topk(TOP).indices)

    x, router = randn(T, K, device=device), randn(E, K, device=device)
    weights = packed(E, N, K, device=device)
    assert_routed(fn, x, *weights, router, fused=["scales shared"], left={"mm", "topk"})


def test_packed_experts_summed_over_the_picks(device):
    def fn(x, codes, scales, i):
        return torch.einsum("tek,tenk->tn", x, unpack(codes[i], scales[i]))

    args = randn(T, TOP, K, device=device), *packed(E, N, K, device=device), inputs(device)[3]
    assert_routed(fn, *args, fused=["scales routing_weights"], left={"full"})


def test_scales_of_other_experts_are_copied_and_noted(device):
    def fn(x, codes, scales, i):
        return each(x, unpack(codes[i], scales[i.flip(1)]))

    x, _, _, i = inputs(device)
    args = x, *packed(E, N, K, device=device), i
    compiled = compile_and_run(fn, *args)
    assert (
        not compiled.ops["expert_linear"] and "same numbers" in compiled.report.rewrites[0].notes[0]
    )
    assert error_against_eager(compiled.output, fn, *args) < 1e-2


def paged_attention(x, w, b, i):
    keys = w[i].flatten(1, 2)
    return (x[:, None] @ keys.mT).softmax(-1) @ w.flip(0)[i].flatten(1, 2)


# Each comes with words of its miss, or None where there is nothing to report.
LOOK_ALIKES = {
    "rows of an embedding": (lambda x, w, b, i: x @ w[0][i[0]].T, None),
    "picked activations": (lambda x, w, b, i: x[i[0] % T] @ w[0].T, None),
    "a row for each pick": (lambda x, w, b, i: (w[:, 0][i] * x[:, None]).sum(-1), None),
    "pages of keys": (paged_attention, None),
    "float32": (lambda x, w, b, i: each(x.float().cos(), w.float().cos()[i]), None),
    "float32 rows": (lambda x, w, b, i: each(x.float().cos(), w[i].float()), "use bf16 or fp16"),
    "computed weights": (lambda x, w, b, i: each(x, w.cos()[i]), "come from cos"),
    "a weight for each head": (
        lambda x, w, b, i: torch.einsum(
            "thk,thnk->thn", x.view(T, 2, -1), w.view(E, 2, N, -1)[i[:, 0]]
        ),
        "one expert number",
    ),
    "columns with gaps": (
        lambda x, w, b, i: each(x, w.view(E, 2, 32, K)[:, :, :16][i].flatten(2, 3)),
        "cannot be viewed",
    ),
    "narrow weights": (lambda x, w, b, i: each(x, w[i, :4]), "cost less to copy"),
    "many rows a pick": (lambda x, w, b, i: x.repeat(40, 1) @ w[i[0, :1]].mT, "costs little"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name, device):
    fn, words = LOOK_ALIKES[name]
    report = compile_and_run(fn, *inputs(device)).report
    misses = [miss for miss in report.misses if miss.kind == "expert_linear"]
    assert not report.rewrites and not any(miss.mendable for miss in misses), report
    assert [words in miss.reason for miss in misses] == [True] * (words is not None), report


def test_weights_and_products_with_other_users(device):
    def fn(x, w, b, i):
        product = each(x, weights := w[i])
        return product + b[i], product, weights

    assert_routed(fn, *inputs(device), fused=["shared"], left={"add", "index"})


@pytest.mark.sweep
def test_a_graph_that_records_gradients_is_left_alone(device):
    x, w, _, i = inputs(device)
    with torch.enable_grad():
        report = mla_fx.explain(lambda x: (each(x, w[i]), x[i[0] % T] @ w[0].T))(x.requires_grad_())
    assert not report.rewrites and ["no_grad" in miss.reason for miss in report.misses] == [True]


def test_a_number_out_of_range_raises_on_the_cpu():
    x, w, _, i = inputs("cpu")
    with pytest.raises(IndexError, match="6 experts"):
        compile_and_run(lambda i: each(x, w[i]), torch.full_like(i, E))


def layer(x, w, b, i):
    gate, up = (first(x.repeat_interleave(TOP, 0), w[i.flatten()]) + b[i.flatten()]).chunk(2, -1)
    y = (F.silu(gate) * up)[:, None] @ w[:, :32][i.flatten()]
    return (y.view(-1, TOP, K) * x[:, :TOP, None].to(FP32)).sum(1).to(x.dtype)


@pytest.mark.sweep
def test_one_graph_serves_any_number_of_tokens(device):
    fused = ["shared bias halves", "routing_weights"]
    assert_routed(layer, *inputs(device), fused=fused, left={CAST}, dynamic=True)
    counter = CompileCounterWithBackend("mla_fx")
    compiled = torch.compile(layer, backend=counter, dynamic=True)
    for tokens in 7, 2, 33:
        args = inputs(device, tokens=tokens)
        assert error_against_eager(compiled(*args), layer, *args) < 1e-2
    assert counter.frame_count == 1


def test_an_exported_layer_serves_any_number_of_tokens(device):
    tokens = {0: torch.export.Dim("tokens")}
    program = torch.export.export(
        Function(layer), inputs(device), dynamic_shapes=((tokens, None, None, tokens),)
    )
    rewritten, report = mla_fx.rewrite_exported(program, FORCED["options"])
    assert ["gate" in r.details or "sum" in r.details for r in report.rewrites] == [True] * 2
    for count in 1, 9:
        args = inputs(device, tokens=count)
        assert error_against_eager(rewritten.module()(*args), layer, *args) < 1e-2
    assert rewritten.module()(*inputs(device, tokens=0)).shape == (0, K)
