"""What joins a routed product: the gate, the weighted sum, and the sort of `grouped_mm`."""

import pytest
import torch
import torch.nn.functional as F

from tests.expert_graphs import FORCED, TOP, E, K, N, T, assert_routed, randn, unpack
from tests.graphs import compile_and_run
from tests.linear_cases import packed

CAST = "convert_element_type"


def halves(gate):
    return lambda y: gate(*y.chunk(2, -1))


def clamped(gate, up, gate_limit=0.75, up_floor=-0.75):
    gate = gate.clamp(max=gate_limit)
    return (up.clamp(up_floor, 0.75) + 1) * (gate * torch.sigmoid(1.702 * gate))


# Each comes with the layout that the op must get, or "" where the gate must stay in the graph.
GATES = {
    "SwiGLU": (halves(lambda g, u: F.silu(g) * u), "halves"),
    "in float32": (lambda y: (y.float()[..., 32:] * F.silu(y[..., :32].float())).to(y), "halves"),
    "spelled out": (halves(lambda g, u: g * u / (1 + (-g).exp())), "halves"),
    "gpt-oss": (lambda y: clamped(y[..., ::2], y[..., 1::2]), "interleaved"),
    "pairs": (lambda y: clamped(*y.unflatten(-1, (-1, 2)).unbind(-1)), "interleaved"),
    "DeepSeek-V4": (halves(lambda g, u: F.silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5)), "halves"),
    "up first": (halves(lambda u, g: F.silu(g) * u), ""),
    "GLU": (halves(lambda g, u: u * g.sigmoid()), ""),
    "sigmoid of up": (halves(lambda g, u: g * u.sigmoid() * (u + 1)), ""),
    "divided by up": (halves(lambda g, u: F.silu(g) / (u + 9)), ""),
    "two limits": (halves(lambda g, u: clamped(g, u, gate_limit=0.25)), ""),
    "a lopsided limit": (halves(lambda g, u: clamped(g, u, up_floor=0.0)), ""),
    "clamped afterwards": (halves(lambda g, u: F.silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5)), ""),
    "overlapping": (lambda y: F.silu(y[..., :32]) * y[..., 16:48], ""),
    "in blocks": (lambda y: halves(lambda g, u: F.silu(g) * u)(y.unflatten(-1, (4, -1))), ""),
    "of two picks": (lambda y: F.silu(y[:, 0]) * y[:, 1], ""),
    "through fp16": (halves(lambda g, u: F.silu(g.half()).to(u.dtype) * u), ""),
    "also returned": (halves(lambda g, u: (F.silu(g) * u, u)), ""),
}
SUMS = {
    "product and sum": (lambda y, s: (y * s[..., None]).sum(1).to(y.dtype), True),
    "in float32": (lambda y, s: (s[..., None] * y.float()).sum(1), True),
    "einsum": (lambda y, s: torch.einsum("ten,te->tn", y, s.to(y.dtype)), True),
    "over tokens": (lambda y, s: (y * s[..., None]).sum(0), True),
    "over columns": (lambda y, s: (y * s[..., None]).sum(2), False),
    "a share for each column": (
        lambda y, s: (y * s[..., None].cumsum(1).repeat(1, 1, N).cumsum(2)).sum(1),
        False,
    ),
    "shares from the product": (lambda y, s: (y * y[..., :1]).sum(1), False),
    "every row into every sum": (
        lambda y, s: s.to(y.dtype).T.repeat(1, TOP) @ y.flatten(0, 1),
        False,
    ),
}


def product(device):
    w, i = randn(E, N, K, device=device), torch.randint(E, (T, TOP), device=device)
    return lambda x: torch.einsum("tek,tenk->ten", x, w[i]), randn(T, TOP, K, device=device)


@pytest.mark.parametrize("name", GATES)
def test_gates(name, device):
    (gate, layout), (project, x) = GATES[name], product(device)
    assert_routed(lambda x: gate(project(x)), x, fused=[layout], left=() if layout else None)


@pytest.mark.parametrize("name", SUMS)
def test_weighted_sums(name, device):
    (total, joins), (project, x) = SUMS[name], product(device)
    assert_routed(
        lambda x, shares: total(project(x), shares),
        *(x, torch.rand(T, TOP, device=device)),
        fused=["routing_weights" * joins],
        left={CAST, "clone"} if joins else None,
    )


def test_gate_and_up_in_two_stacks(device):
    def fn(x, gate, up, down, scores):
        shares, i = scores.topk(TOP)
        g, u = (torch.einsum("tk,tenk->ten", x, w[i]) for w in (gate, up))
        return torch.einsum(
            "tek,te->tk", torch.einsum("ten,tekn->tek", F.silu(g) * u, down[i]), shares
        )

    shapes = (T, K), (E, N, K), (E, N, K), (E, K, N), (T, E)
    args = (randn(*shape, device=device) for shape in shapes)
    compiled = assert_routed(fn, *args, fused=["shared", "shared", "routing_weights"], left=None)
    assert not compiled.ops["index"] and not compiled.ops["bmm"]


def grouped(device):
    return randn(16, K, device=device), torch.tensor([3, 3, 8, 8, 9, 14], device=device).int()


@pytest.mark.parametrize("gated", [False, True])
def test_packed_groups(gated, device):
    def fn(x, ends, codes, scales):
        y = torch._grouped_mm(x, unpack(codes, scales).mT, ends)
        return (GATES["SwiGLU"][0](y) if gated else y)[:14]  # later rows are undefined

    fused = ["scales group_ends" + " halves" * gated]
    assert_routed(fn, *grouped(device), *packed(E, N, K, device=device), fused=fused)


def test_plain_groups_are_declined_on_the_cpu():
    def fn(x, ends, w):
        return torch._grouped_mm(x, w.mT, ends)[:14]

    args = *grouped("cpu"), randn(E, N, K, device="cpu")
    assert [miss.declined for miss in compile_and_run(fn, *args).report.misses] == [True]
    assert_routed(fn, *args, fused=["group_ends"], options={"mla_fx.executor": "torch"})


def sorted_layer(
    tokens=lambda order: order // TOP,
    counted=lambda ids: torch.histc(ids.float(), E, 0, E - 1),
    numbers=lambda ids: ids,
    bias_of=lambda ids, ordered: ordered,
    shares_of=lambda shares, order: shares[order],
    restore=lambda y, order: y[order.argsort()],
):
    def fn(x, scores, up, down, bias):
        shares, ids = scores.topk(TOP)
        ordered, order = (ids := numbers(ids.flatten())).sort(stable=True)
        ends = counted(ordered).cumsum(0, dtype=torch.int32)
        y = torch._grouped_mm(x[tokens(order)], up.mT, ends) + bias[bias_of(ids, ordered)]
        y = torch._grouped_mm(GATES["SwiGLU"][0](y), down.mT, ends)
        y = restore(y * shares_of(shares.flatten(), order)[:, None], order)
        return y.view(T, TOP, K).sum(1)

    return fn


def one_hot_counts(ids):
    return (ids[:, None] == torch.arange(E, device=ids.device)).sum(0)


def listed_tokens(order):
    return torch.arange(T, device=order.device).repeat_interleave(TOP)[order]


WHOLE = ["shared bias halves", "routing_weights"]
IN_GROUPS = ["group_ends"] * 2
SORTS = {
    "as usual": ({}, WHOLE),
    "scattered back": ({"restore": lambda y, o: torch.empty_like(y).index_copy_(0, o, y)}, WHOLE),
    "tokens from a list": ({"tokens": listed_tokens}, WHOLE),
    "counted otherwise": ({"counted": one_hot_counts}, IN_GROUPS),
    "other bins": ({"counted": lambda ids: torch.histc(ids.float(), E, 0, E + 2)}, IN_GROUPS),
    "counts of other numbers": (
        {"counted": lambda i: torch.histc(i.clamp(0, 3).float(), E, 0, E)},
        IN_GROUPS,
    ),
    "numbers of unknown range": ({"numbers": lambda ids: E - 1 - ids}, IN_GROUPS),
    "other tokens": ({"tokens": lambda order: order % T}, IN_GROUPS),
    "an unsorted bias": ({"bias_of": lambda ids, ordered: ids}, ["shared", "group_ends"]),
    "unsorted shares": ({"shares_of": lambda shares, order: shares}, [WHOLE[0], ""]),
    "sorted twice": ({"restore": lambda y, order: y[order]}, [WHOLE[0], ""]),
    "left sorted": ({"restore": lambda y, order: y}, [WHOLE[0], ""]),
    "moved, then put back": ({"restore": lambda y, o: y.roll(1, 0)[o.argsort()]}, [WHOLE[0], ""]),
}


@pytest.mark.parametrize("name", SORTS)
def test_sorted_rows(name, device):
    changes, fused = SORTS[name]
    shapes = (T, K), (T, E), (E, N, K), (E, K, N // 2), (E, N)
    args = (randn(*shape, device=device) for shape in shapes)
    left = {"topk"} if fused == WHOLE else None
    assert_routed(sorted_layer(**changes), *args, fused=fused, left=left, **FORCED)
