"""Loops that read and branch on index tensors become one ragged call; look-alikes stay right."""

import itertools
import math

import pytest
import torch

from tests.by_example.runs import (
    LENGTHS,
    NEG,
    TOKENS,
    C,
    D,
    H,
    attend,
    decode,
    offsets,
    one_call,
    prefill,
    run,
)

pytestmark = pytest.mark.usefixtures("on_device")
sweep = pytest.mark.sweep


def skips_empty_requests(q, pool, ends):
    out = q.new_full((len(q), H, C), 7.0)
    for i in range(len(q)):
        start, stop = int(ends[i].item()), int(ends[i + 1].item())
        if start >= stop:
            continue
        out[i] = attend(q[i], pool[start:stop])
    return out


def by_tensors(q, pool, ends):
    outs = []
    for i, own in enumerate(q):
        outs += [attend(own, pool[ends[i] : ends[i + 1]]) if ends[i + 1] > ends[i] else own[:, :C]]
    return torch.stack(outs, 1)


def by_a_comprehension(q, pool, ends):
    pairs = itertools.pairwise(ends.tolist())
    return torch.cat([attend(q[i : i + 1], pool[a:b]) for i, (a, b) in enumerate(pairs)])


def by_a_running_offset(q, pool, ends):
    outs, start = [], 0
    for own, length in zip(q, ends.diff().tolist(), strict=True):
        outs.append(attend(own, pool[start : start + length]))
        start += length
    return torch.stack(outs)


def by_the_last_end(q, pool, ends):
    out, start = torch.empty(len(q), H, C), 0
    for i in range(len(q)):
        stop = ends[i + 1].item()
        out[i, :, :] = attend(q[i], pool[start:stop])
        start = stop
    return out


def by_a_window(q, pool, ends):
    keys, values, outs = pool.view(-1, 1, D), pool[:, :C], []
    for i in range(len(q)):
        start, stop = ends[i : i + 2].tolist()
        start = max(start, stop - 4)
        outs.append((q[i] @ keys[start:stop, 0].T).softmax(-1) @ values[start:stop])
    return torch.stack(outs)


@pytest.mark.parametrize(
    "loop",
    [
        skips_empty_requests,
        by_a_comprehension,
        by_a_running_offset,
        *(pytest.param(loop, marks=sweep) for loop in (by_tensors, by_the_last_end, by_a_window)),
    ],
)
def test_a_loop_needs_no_condition_for_any_lengths(loop):
    backwards = (*decode([1, 1, 1])[:2], torch.tensor([0, 30, -20, 500]).int())
    assert not one_call(loop, [*map(decode, LENGTHS), backwards]).has_conditions


def test_256_requests_make_the_graph_of_three():
    few, many = (one_call(skips_empty_requests, [decode([1] * n)]).ops for n in (3, 256))
    assert few == many


def test_a_page_list_a_cast_pool_and_a_base_2_lse():
    @torch.no_grad()
    def f(q, pool, ends, slots):
        assert len(slots) == ends[-1].item() == sum(ends.diff().tolist())
        wide = pool.float()
        out, lse = q.new_zeros(len(q), H, C), torch.full((len(q), H), NEG)
        for i in range(len(q)):
            pages = slots[ends[i].item() : ends[i + 1].item()]
            if pages.numel() == 0:
                out[i].zero_()
                continue
            kv = wide[pages.long()]
            scores = q[i].float() @ kv.T * 0.2
            lse[i] = scores.logsumexp(-1) / math.log(2)
            out[i] = scores.softmax(-1) @ kv[:, :C]
        return {"out": out, "lse": lse}

    calls = [(*decode(n), torch.randperm(40)[: sum(n)].int()) for n in LENGTHS]
    calls = [(q.bfloat16(), pool.bfloat16(), *rest) for q, pool, *rest in calls]
    assert not one_call(f, calls, tolerance=1e-2).ops["index"]


def over_tokens(q, pool, tokens, ends):
    out = q.new_zeros(len(q), H, C)
    for i in range(len(ends) - 1):
        a, b = tokens[i].item(), tokens[i + 1].item()
        kv, own = pool[ends[i].item() : ends[i + 1].item()], q[a:b].float()
        for t in range(b - a):
            hidden = torch.arange(len(kv)) > len(kv) - (b - a) + t
            out[a + t] = (own[t] @ kv.T).masked_fill(hidden, NEG).softmax(-1) @ kv[:, :C]
    return out


def over_tokens_by_slices(q, pool, tokens, ends):
    outs = []
    for i in range(len(ends) - 1):
        a, b = tokens[i].item(), tokens[i + 1].item()
        for t in range(a, b):
            outs.append(attend(q[t], pool[ends[i].item() : ends[i + 1].item() - (b - t - 1)]))
    return torch.stack(outs)


def with_a_list_for_each_request(q, pool, tokens, ends):
    out = q.new_zeros(len(q), H, C)
    for i in range(len(ends) - 1):
        a, b, own = tokens[i].item(), tokens[i + 1].item(), []
        if a == b:
            continue
        for t in range(a, b):
            own.append(attend(q[t], pool[ends[i].item() : ends[i + 1].item()]))
        out[a:b] = torch.stack(own) * 2
    return out


def by_tensor_split(q, pool, tokens, ends):
    queries, caches = (x.tensor_split(n.tolist()[1:]) for x, n in ((q, tokens), (pool, ends)))
    outs, sums = [], []
    for i in range(len(ends) - 1):
        own, kv = queries[i], caches[i]
        seen = torch.ones(len(own), len(kv), dtype=torch.bool).tril(len(kv) - len(own))
        scores = torch.einsum("qhd,kd->hqk", own, kv).masked_fill(~seen, NEG)
        outs.append(torch.einsum("hqk,kd->qhd", scores.softmax(-1), kv[:, :C]))
        sums.append(scores.logsumexp(-1))
    return torch.cat(outs), torch.cat(sums, 1)


def with_folded_heads(q, pool, tokens, ends):
    out = q.new_zeros(len(q), H, C)
    for i in range(len(ends) - 1):
        a, b = tokens[i].item(), tokens[i + 1].item()
        flat = attend(q[a:b].reshape((b - a) * H, D), pool[ends[i].item() : ends[i + 1].item()])
        out[a:b] = flat.view(b - a, H, C)
    return out


def with_the_same_offsets(q, pool, tokens, _):
    outs = []
    for a, b in zip(tokens[:-1].tolist(), tokens[1:].tolist(), strict=True):
        hidden = torch.arange(b - a) > torch.arange(b - a)[:, None, None]
        scores = (q[a:b] @ pool[a:b].T).masked_fill(hidden, NEG)
        outs.append(scores.softmax(-1) @ pool[a:b, :C])
    return torch.cat(outs)


@pytest.mark.parametrize(
    "loop",
    [
        over_tokens,
        by_tensor_split,
        pytest.param(with_a_list_for_each_request, marks=sweep),
        *(
            pytest.param(loop, marks=sweep)
            for loop in (over_tokens_by_slices, with_folded_heads, with_the_same_offsets)
        ),
    ],
)
def test_ragged_tokens(loop):
    one_call(loop, [prefill(*pair) for pair in zip(TOKENS, LENGTHS, strict=True)])


@sweep
def test_a_shorter_way_is_traced_once_a_call_takes_it():
    def f(q, pool, tokens, ends):
        outs = []
        for i in range(len(ends) - 1):
            a, b = tokens[i].item(), tokens[i + 1].item()
            own = q[a][None] if b - a == 1 else q[a:b]
            outs.append(attend(own, pool[ends[i].item() : ends[i + 1].item()]))
        return torch.cat(outs)

    counts = (1, 1, 1), (1, 3, 1), (2, 2, 1), (0, 1, 4)
    assert run(f, [prefill(tokens, LENGTHS[0]) for tokens in counts]).traces == 2


@sweep
def test_a_list_that_skipped_requests_may_leave_empty():
    def f(q, pool, ends):
        outs = []
        for i in range(len(q)):
            if len(kv := pool[ends[i].item() : ends[i + 1].item()]):
                outs.append(attend(q[i], kv))
        return torch.stack(outs) if outs else None

    one_call(f, [decode((3, 0, 4)), decode((0, 9, 2))])
    run(f, [decode((3, 0, 4)), decode((0, 0, 0)), decode((1, 2, 3))])


def test_padding_dropped_by_a_boolean_index():
    def f(q, pool, picks):
        out = q.new_zeros(len(q), H, C)
        for i in range(len(q)):
            if len(valid := picks[i][picks[i] != -1]):
                out[i] = attend(q[i], pool[valid])
        return out

    picks = torch.tensor([[3, -1, 3, 9], [-1, -1, -1, -1], [-2, 5, 6, -1]])
    assert not one_call(f, [(*decode([1] * 3)[:2], picks)]).has_conditions


@sweep
@pytest.mark.parametrize("cleans", [False, True])
def test_a_block_table_whose_unused_entries_hold_anything(cleans):
    def f(q, pages, table, lengths):
        outs = []
        for i, length in enumerate(lengths.tolist()):
            kv = pages[table[i, : math.ceil(length / 4)]].view(-1, D)[:length]
            if cleans:
                kv[kv != kv] = 0.0
            outs.append(attend(q[i], kv))
        return torch.stack(outs)

    pages, table = torch.randn(9, 4, D), torch.tensor([[3, 1, 99], [99, 99, 99], [0, 8, 2]])
    pages[1, 2:] = pages[8, 0, 0] = math.nan
    one_call(f, [(torch.randn(3, H, D), pages, table, torch.tensor([6, 0, 12]))])


@sweep
@pytest.mark.parametrize("first", [0, 2])
def test_a_dense_cache_and_absorbed_projections(first):
    def f(q, kv, up, lengths):
        outs = []
        for i in range(len(q)):
            keys, values = torch.einsum("kc,hcd->hkd", kv[i, first : lengths[i].item()], up).chunk(
                2, -1
            )
            outs.append((q[i, :, None] @ keys.mT).softmax(-1) @ values)
        return torch.stack(outs)

    args = torch.randn(3, H, 8), torch.randn(3, 600, C), torch.randn(H, C, 16) / 8
    one_call(f, [(*args, torch.tensor([5, 700, 0]))])


@sweep
def test_fp8_products_with_folded_tokens_and_heads():
    def f(q, pool, tokens, ends, factor):
        outs = []
        for i in range(len(ends) - 1):
            a, b = tokens[i].item(), tokens[i + 1].item()
            kv = pool[ends[i].item() : ends[i + 1].item()]
            flat = q[a:b].reshape(-1, D)
            scores = torch._scaled_mm(flat, kv.T, factor, factor, out_dtype=torch.float32)
            outs.append(scores.view(b - a, H, -1).softmax(-1) @ (kv[:, :C].float() * factor))
        return torch.cat(outs)

    q, pool, *rest = prefill((4, 8), (16, 16))
    stored = q.to(torch.float8_e4m3fn), pool.to(torch.float8_e4m3fn)
    one_call(f, [(*stored, *rest, torch.tensor([0.4]))], tolerance=1e-2)


@sweep
def test_values_passed_as_a_view_of_the_keys():
    def f(q, keys, values, ends):
        outs = []
        for i in range(len(q)):
            own = slice(ends[i].item(), ends[i + 1].item())
            outs.append((q[i] @ keys[own].T).softmax(-1) @ values[own])
        return torch.stack(outs)

    q, pool, ends = decode(LENGTHS[0])
    one_call(f, [(q, pool, pool[:, :C], ends)])
    assert run(f, [(q, pool, pool[:, :C], ends), (q, pool, pool.flip(0)[:, :C], ends)]).traces == 2


# Each of these would go wrong if one pass through the body stood for all of its iterations.
LOOK_ALIKES = {
    "a count of iterations": ("n += 1", "torch.stack(outs) / n"),
    "a sum over requests": ("total += outs[-1]", "total"),
    "the last request's result": ("last = q[i]", "torch.stack(outs), last"),
    "a test of the first iteration": ("n = None if n == 0 else 1", "torch.stack(outs), n"),
    "a part of the list": ("pass", "torch.stack(outs[1:])"),
    "the list's length": ("pass", "torch.stack(outs) * len(outs)"),
    "a second name for the list": ("pass", "torch.stack(outs) * len(alias)"),
    "a write to the next query": ("q[(i + 1) % 3] += 1", "torch.stack(outs)"),
    "a write to the cache": ("pool[stop] = 1", "torch.stack(outs)"),
    "writes to one row": ("rows[stop // 100] += q[i]", "rows"),
    "an early exit": ("if stop > 8: break", "torch.stack(outs)"),
    "a name made from the index": ("outs[-1] *= factors.get(f'n{i}', 1)", "torch.stack(outs)"),
    "a write after the append": ("outs.append(rows[i, :, :C]); rows += 1", "torch.stack(outs)"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[sweep] * (i > 1)) for i, n in enumerate(LOOK_ALIKES)]
)
def test_look_alikes_give_eagers_answers(name):
    statement, result = LOOK_ALIKES[name]
    source = f"""def f(q, pool, ends):
        outs = []
        {"alias = outs" if "alias" in result else ""}
        n, total, rows = 0, torch.zeros(H, C), torch.zeros_like(q)
        for i in range(3):
            start, stop = ends[i].item(), ends[i + 1].item()
            outs.append(attend(q[i], pool[start:stop]))
            {statement}
        return {result}"""
    names = {**globals(), "factors": {"n1": 3}}
    exec(source, names)
    run(names["f"], [decode(LENGTHS[0]), decode(LENGTHS[1])])


@sweep
def test_a_reversed_comprehension_and_decreasing_token_offsets():
    def f(q, pool, ends):
        return torch.stack([attend(q[i], pool[: ends[i + 1].item()]) for i in range(3)][::-1])

    run(f, [decode(LENGTHS[0])])
    q, pool, _, ends = good = prefill(TOKENS[0], LENGTHS[0])
    run(with_folded_heads, [good, (q, pool, offsets((4, 0, 2)), ends)])
    run(over_tokens, [good, (q, pool, torch.tensor([2, 6, 1, 3]).int(), ends)])
