"""A top-k is replaced where it only makes an attention's mask."""

import pytest
import torch
import torch.nn.functional as F

from tests.graphs import compile_and_run, error_against_eager

pytestmark = pytest.mark.usefixtures("on_device")
LENGTH, K = 24, 6
KERNELS = {"options": {"mla_fx.executor": "triton"}}


def inputs():
    return torch.randn(2, 3, LENGTH), torch.randn(2, 4, 3, 8), torch.randn(2, 2, 4, LENGTH, 8)


def attend(q, kv, mask):
    """Not a latent attention, so that the top-k is all that is rewritten."""
    return (q @ kv[0].mT).masked_fill(~mask[:, None], -torch.inf).softmax(-1) @ kv[1]


def chosen(picks):
    """A pick of -1 goes to a spare column."""
    mask = picks.new_zeros(2, 3, LENGTH + 1, dtype=torch.bool)
    return mask.scatter(-1, picks.where(picks >= 0, LENGTH).long(), True)[..., :LENGTH]


def top(x, **keywords):
    return x.topk(K, **keywords).indices


def numbers(count, like):
    return torch.arange(count, device=like.device)


def by_value(x):
    values, picks = x.topk(K)
    picks = F.pad(picks.masked_fill(values < 0.8, -1), (0, 3), value=-1)
    table = numbers(LENGTH, x).expand(2, -1).contiguous()
    return chosen(torch.searchsorted(table, picks.flatten(1), right=True).view_as(picks) - 1)


def in_groups(x):
    picks = (top(x[..., :12])[..., None] * 2 + numbers(2, x)).flatten(-2)
    return chosen(torch.cat([picks, numbers(2, x).expand(2, 3, 2)], -1))


def counted(x):
    picks = top(x)
    counts = picks.new_zeros(x.shape).scatter_add(-1, picks, (x.gather(-1, picks) > 0).long())
    return counts != 0


def assigned(x):
    mask = torch.zeros_like(x, dtype=torch.bool)
    mask[numbers(2, x)[:, None, None], numbers(3, x)[:, None], top(x)] = True
    return mask


SETS = {
    "plain": lambda x: chosen(top(x).int()),
    "filtered by value, padded and searched": by_value,
    "groups and a tail": in_groups,
    "looked up": lambda x: chosen(numbers(LENGTH, x).flip(0)[top(x)]),
    "counted": counted,
    "assigned": assigned,
    "computed twice": lambda x: chosen(top(x)) | chosen(top(x) // 2),
}


def run(mask_of, **keywords):
    def f(x, q, kv):
        return attend(q, kv, mask_of(x))

    got = compile_and_run(f, *(args := inputs()), **keywords)
    assert error_against_eager(got.output, f, *args) < 1e-5
    return got


@pytest.mark.parametrize("name", SETS)
def test_only_the_set_is_used(name):
    got = run(SETS[name], **KERNELS)
    assert [rewrite.kind for rewrite in got.report.rewrites] == ["top_k"]
    assert got.ops["top_k"] == 1 and not got.ops["topk"]


def ranked(x):
    ranks = numbers(K, x).expand(2, 3, K)
    return ranks.new_full(x.shape, K).scatter(-1, top(x), ranks) < 3


ORDERS = {
    "the first few": lambda x: chosen(top(x)[..., :3]),
    "cropped by a pad": lambda x: chosen(F.pad(top(x), (1, -3))),
    "cut after a pad": lambda x: chosen(F.pad(top(x), (2, 0))[..., :K]),
    "a budget for each row": lambda x: chosen(top(x).where(numbers(K, x) < 2, -1)),
    "near the best": lambda x: chosen((t := x.topk(K))[1].where(t[0] > t[0][..., :1] - 0.5, -1)),
    "ranks": ranked,
    "slots as rows": lambda x: chosen(top(x).mT.reshape(2, 3, K)),
    "picks of two rows": lambda x: chosen((top(x) + top(x)[:1]) // 2),
    "with another top-k": lambda x: chosen((top(x) + top(-x)) // 2),
    "a table of slots": lambda x: chosen(top(x).gather(-1, numbers(2, x).expand(2, 3, 2))),
    "the smallest": lambda x: chosen(top(x, largest=False)),
    "a threshold": lambda x: x >= x.topk(K).values[..., -1:],
}


@pytest.mark.parametrize("name", ORDERS)
def test_the_order_shows(name):
    assert not run(ORDERS[name], **KERNELS).ops["top_k"]


def returned(x, q, kv):
    return attend(q, kv, chosen(picks := top(x))), picks


def router(x, q, kv):
    logits = q[:, 0] @ kv[0, :, 0].mT
    return logits.masked_fill(~chosen(top(logits)), -torch.inf).softmax(-1) @ kv[1, :, 0]


def sampler(x, q, kv):
    return x.masked_fill(~chosen(top(x)), -torch.inf).softmax(-1)


@pytest.mark.parametrize("f", [returned, router, sampler])
def test_other_uses_are_left(f):
    got = compile_and_run(f, *inputs(), **KERNELS)
    assert got.ops["topk"] == 1 and all(miss.kind != "top_k" for miss in got.report.misses)


def test_by_itself_it_is_replaced_only_on_a_gpu(device):
    got = run(SETS["plain"])
    assert got.ops["top_k"] == (device == "cuda")
    assert all(miss.kind != "top_k" for miss in got.report.misses)
