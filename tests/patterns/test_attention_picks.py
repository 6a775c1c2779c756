"""Top-k masks become picks, and their look-alikes do not."""

import pytest
import torch
import torch.nn.functional as F

import mla_fx
from tests.graphs import Function, compile_and_run, error_against_eager
from tests.patterns.latent import NEG, SCALE, TOLERANCE, B, C, D, H, L, R, positions, rewritten

pytestmark = pytest.mark.usefixtures("on_device")
K, LOWEST = 9, torch.finfo(torch.float32).min


def attend(q, kv, allowed, fill=NEG):
    """`allowed` is [requests, tokens, keys]: boolean, or to be added."""
    scores = torch.einsum("bqhd,bkd->bqhk", q, kv) * SCALE
    if allowed.dtype == torch.bool:
        scores = scores.masked_fill(~allowed[:, :, None], fill)
    else:
        scores = scores + allowed[:, :, None]
    return torch.einsum("bqhk,bkc->bqhc", scores.softmax(-1), kv[..., :C])


def inputs(tokens=2, keys=L, low=0):
    """The picks repeat."""
    picks = torch.randint(low, keys, (B, tokens, K))
    picks[..., 1] = picks[..., 4] = picks[..., 0].abs()
    return torch.randn(B, tokens, H, D), torch.randn(B, keys, D), picks


def blank(picks, keys, value):
    return torch.full((*picks.shape[:-1], keys), value, device=picks.device)


def scattered(picks, keys):
    return blank(picks, keys, False).scatter(-1, picks, True)


def counted(picks, keys, dtype=torch.int32):
    return (
        blank(picks, keys, 0).to(dtype).scatter_add(-1, picks.clamp_min(0), (picks >= 0).to(dtype))
    )


def by_indexing(picks, keys):
    mask = blank(picks, keys, False)
    mask[positions(len(picks))[:, None, None], positions(picks.shape[1])[:, None], picks] = True
    return mask


def past(tokens, keys):
    return positions(keys) <= positions(keys)[keys - tokens :, None]


def sparse(f, *args, calls=1, **keywords):
    result = compile_and_run(f, *args, **keywords)
    (rewrite,) = (r for r in result.report.rewrites if r.kind == "mla_attention")
    assert "sparse with" in rewrite.details and not rewrite.notes, result.report
    assert result.ops["attention"] == calls and "exp" not in result.ops, result.ops
    assert error_against_eager(result.output, f, *args) < TOLERANCE[torch.float32]
    (call,) = (call for call in result.calls("attention") if call["indices"] is not None)
    return result, call


MASKS = {
    "true into zeros": scattered,
    "false into ones": lambda p, n: ~blank(p, n, True).scatter_(-1, p, False),
    "a tensor of ones": lambda p, n: (
        blank(p, n, 0.0).scatter(-1, p, torch.ones_like(p).float()) > 0
    ),
    "zero into minus infinity": lambda p, n: blank(p, n, NEG).scatter(-1, p, 0.0),
    "equality": lambda p, n: (p[..., None] == positions(n)).any(-2),
    "indexing": by_indexing,
    "counts": lambda p, n: counted(p, n) > 0,
    "a sum of equalities": lambda p, n: (p[..., None] == positions(n)).sum(-2).bool(),
    "causal too": lambda p, n: scattered(p, n) & past(p.shape[1], n),
    "added to a causal mask": lambda p, n: (
        blank(p, n, NEG).scatter(-1, p, 0.0) + torch.where(past(p.shape[1], n), 0.0, NEG)
    ),
}
PADDED = {
    "a spare last column": lambda p, n: scattered(torch.where(p < 0, n, p), n + 1)[..., :n],
    "a spare first column": lambda p, n: scattered(p + 1, n + 1)[..., 1:],
    "clamped to key 0": lambda p, n: scattered(p.clamp_min(0), n),
    "left out of the counts": lambda p, n: counted(p, n, torch.float32) != 0,
    "wrapped to the last key": by_indexing,
    "wrapped to a spare column": lambda p, n: by_indexing(p, n + 1)[..., :n],
}


@pytest.mark.parametrize("name", [*MASKS, *PADDED])
def test_a_mask_of_picks_is_never_built(name):
    def f(q, kv, picks):
        return attend(q, kv, (MASKS | PADDED)[name](picks, kv.shape[1]))

    q, kv, picks = inputs()
    picks[..., 2] = -1 if name in PADDED else L - 1
    result, call = sparse(f, q, kv, picks)
    assert not {"scatter", "scatter_add", "index_put", "any", "sum", "bmm"} & set(result.ops), (
        result.ops
    )
    assert call["bias"] is None and call["causal"] == ("causal" in name)


@pytest.mark.parametrize("codegen", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_the_picks_of_a_top_k_need_no_sorting(codegen):
    def f(q, kv, relevance):
        seen = past(q.shape[1], kv.shape[1])
        picks = relevance.masked_fill(~seen, NEG).topk(min(K, kv.shape[1])).indices
        return attend(q, kv, scattered(picks, kv.shape[1]) & seen)

    for tokens, keys in (1, L), (12, 12), (3, 5):  # early tokens pick hidden keys
        q, kv, _ = inputs(tokens, keys)
        result, _ = sparse(f, q, kv, torch.randn(B, tokens, keys), codegen=codegen)
        assert "sort" not in result.ops


def test_a_top_k_may_write_which_of_its_picks_are_valid():
    def f(q, kv, relevance):
        values, picks = relevance.topk(K)
        return attend(q, kv, blank(picks, L, False).scatter(-1, picks, values > 1))

    result, _ = sparse(f, *inputs()[:2], torch.randn(B, 2, L))
    assert not {"scatter", "sort"} & set(result.ops)


@pytest.mark.parametrize("by_head", [False, True])
def test_picks_that_are_repeated_for_each_head(by_head):
    def f(q, kv, picks):
        scores = torch.einsum("bqhd,bkd->bhqk", q, kv) * SCALE
        picks = picks[:, None].expand(-1, H, -1, -1)
        picks = (picks + positions(H)[:, None, None]) % L if by_head else picks
        mask = torch.full_like(scores, NEG).scatter(-1, picks, 0.0)
        return (scores + mask).softmax(-1) @ kv[:, None, :, :C]

    (call,) = rewritten(f, *inputs()).calls("attention")
    assert call["indices"].meta["val"].shape == (B * 2 * (H if by_head else 1), K)


def test_sizes_may_change():
    def f(q, kv, relevance):
        picks = relevance.topk(min(K, kv.shape[1])).indices
        return attend(q, kv, scattered(picks, kv.shape[1]))

    sparse(f, *inputs()[:2], torch.randn(B, 2, L), dynamic=True)


def test_sorting_the_picks_fixes_no_size():
    def f(q, kv, picks):
        return attend(q, kv, scattered(picks, L), LOWEST)

    rows = {0: torch.export.Dim("batch", max=9), 1: torch.export.Dim("tokens", max=9)}
    shapes = ((rows, {0: rows[0]}, rows),)
    program = torch.export.export(Function(f), inputs(), dynamic_shapes=shapes)
    program, report = mla_fx.rewrite_exported(program)
    args = [x[:2] for x in inputs(tokens=5)]
    assert "sparse with" in report.rewrites[0].details
    assert error_against_eager(program.module()(*args), f, *args) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("kind", ["boolean", "bias", "by head"])
def test_other_masks_apply_to_the_picks(kind):
    def f(q, kv, picks, other):
        scores = torch.einsum("bqhd,bkd->bqhk", q, kv) * SCALE
        scores = scores + other if kind == "bias" else scores.masked_fill(~other, NEG)
        scores = scores.masked_fill(~scattered(picks, L)[:, :, None], NEG)
        return torch.einsum("bqhk,bkc->bqhc", scores.softmax(-1), kv[..., :C])

    other = torch.randn(B, 1, 1, L) if kind == "bias" else torch.rand(B, 2, 1, L) < 0.7
    if kind == "by head":
        other = torch.rand(B, 2, H, L) < 0.9
    result, call = sparse(f, *inputs(), other)
    assert "scatter" not in result.ops and (call["bias"] is None) == (kind == "boolean")


@pytest.mark.parametrize("fill", [NEG, LOWEST, -1e9])
@pytest.mark.parametrize("added", [False, True])
def test_a_row_without_picks_behaves_as_its_code_does(fill, added):
    def f(q, kv, picks, padding):
        allowed = PADDED["a spare last column"](picks, L) & padding
        return attend(q, kv, torch.where(allowed, 0.0, fill) if added else allowed, fill)

    q, kv, picks = inputs()
    picks[1, 0], padding = -1, torch.rand(B, 1, L) < 0.9
    padding[2] = False
    sparse(f, q, kv, picks, padding, calls=1 if fill == NEG else 2)


def test_sdpa_with_an_absorbed_projection():
    def f(q, latent, rope, weight, picks):
        k, v = F.linear(latent, weight).unflatten(-1, (H, 64)).transpose(1, 2).split(32, -1)
        k = torch.cat([k, rope[:, None].expand(-1, H, -1, -1)], -1)
        return F.scaled_dot_product_attention(q, k, v, scattered(picks, L)[:, None])

    _, kv, picks = inputs()
    weight = torch.randn(H * 64, C) / 8
    result, _ = sparse(f, torch.randn(B, H, 2, 32 + R), kv[..., :C], kv[..., C:], weight, picks)
    assert "absorbed" in result.report.rewrites[0].details


def test_picks_from_a_paged_cache():
    def f(q, pool, table, picks):
        return attend(q, pool[table].flatten(1, 2), scattered(picks, L))

    q, _, picks = inputs()
    result, _ = sparse(f, q, torch.randn(20, 8, D), torch.randperm(20)[:15].view(B, 5), picks)
    assert "index" not in result.ops


def test_layers_share_the_work_on_their_picks():
    def f(q, kv, other, picks):
        q = F.pad(attend(q, kv, scattered(picks, L)), (0, R))
        return attend(q, other, scattered(picks, L))

    q, kv, picks = inputs()
    result = rewritten(f, q, kv, torch.randn_like(kv), picks, count=2)
    first, second = result.calls("attention")
    assert first["indices"] is second["indices"] and result.ops["sort"] == 1


@pytest.mark.parametrize("sink", [False, True])
def test_a_window_joined_to_picked_entries(sink):
    def f(q, window, entries, picks, in_window, sinks):
        kv = torch.cat([window, entries], 1)
        picked = PADDED["a spare last column"](picks, L)
        masks = torch.where(in_window, 0.0, LOWEST if sink else NEG), torch.where(picked, 0.0, NEG)
        scores = torch.einsum("bqhd,bkd->bqhk", q, kv) * SCALE + torch.cat(masks, -1)[:, :, None]
        if not sink:
            return scores.softmax(-1) @ kv[:, None], scores.logsumexp(-1)
        scores = torch.cat([scores, sinks[:, None].expand(B, 2, H, 1)], -1)
        return scores.softmax(-1)[..., :-1] @ kv[:, None]

    q, entries, picks = inputs(low=-1)
    in_window = torch.rand(B, 2, 7) < 0.6
    picks[0], in_window[1], in_window[0, 0] = -1, False, False
    args = q, torch.randn(B, 7, D), entries, picks, in_window, torch.randn(H)
    result, _ = sparse(f, *args, calls=2)
    assert not {"cat", "scatter"} & set(result.ops), result.ops


def gathered(q, kv, picks):
    rows = kv[positions(B)[:, None, None], picks]
    scores = (q @ rows.mT * SCALE).masked_fill(picks[:, :, None] == -1, NEG)
    return scores.softmax(-1) @ rows[..., :C]


def test_a_gather_counts_a_repeated_pick_twice_and_wraps_a_negative_one():
    result = rewritten(gathered, *inputs(low=-3))
    (call,) = result.calls("attention")
    assert call["indices"] is not None and call["bias"] is None and "sort" not in result.ops


PADDED_GATHERS = {
    "clamped": (lambda p: p.clamp_min(0), lambda p: p >= 0, True),
    "clamped and widened": (lambda p: p.long().clamp(min=0), lambda p: ~(p < 0), True),
    "replaced": (lambda p: torch.where(p < 0, 5, p).long(), lambda p: p > -1, True),
    "wrapped": (lambda p: p, lambda p: p >= 0, True),
    "only -1 is hidden": (lambda p: p.clamp_min(0), lambda p: p != -1, False),
    "0 is hidden too": (lambda p: p.clamp_min(0), lambda p: p > 0, False),
    "the padding is shown": (lambda p: p.clamp_min(0), lambda p: p < 0, False),
    "clamped at 1": (lambda p: p.clamp_min(1), lambda p: p >= 0, False),
    "clamped at both ends": (lambda p: p.clamp(0, 9), lambda p: p >= 0, False),
    "the picks are replaced": (lambda p: torch.where(p < 0, p, 5), lambda p: p >= 0, False),
    "another token's mask": (lambda p: p.clamp_min(0), lambda p: p.flip(1) >= 0, False),
}
OWNERS = {
    "own keys": lambda kv, picks: kv[positions(B)[:, None, None], picks],
    "one pool": lambda kv, picks: kv[1][picks],
    "another request's keys": lambda kv, picks: kv[positions(B).flip(0)[:, None, None], picks],
    "keys by token": lambda kv, picks: kv[positions(B)[:, None], picks],
}


@pytest.mark.parametrize(
    "name, owner",
    [(name, "own keys") for name in PADDED_GATHERS] + [("clamped", name) for name in [*OWNERS][1:]],
)
def test_padded_picks_reach_the_op_as_they_are(name, owner):
    index, shown, as_they_are = PADDED_GATHERS[name]

    def f(q, kv, picks):
        rows = OWNERS[owner](kv, index(picks))
        scores = (q @ rows.mT * SCALE).masked_fill(~shown(picks)[:, :, None], NEG)
        return scores.softmax(-1) @ rows[..., :C]

    q, kv, picks = inputs(tokens=B)
    picks[..., 2:4], picks[..., 5] = torch.tensor([-1, -2]), 0
    result = rewritten(f, q, kv, picks.int())
    assert ("where" not in result.ops) == (as_they_are and "another" not in owner)


def test_a_gather_past_the_end_is_an_error(device):
    q, kv, picks = inputs()
    picks[0, 0, 0] = L
    if device == "cpu":
        with pytest.raises(IndexError, match="out of range"):
            compile_and_run(gathered, q, kv, picks)
    else:
        spoiled = compile_and_run(gathered, q, kv, picks).output.isnan()
        assert spoiled[0, 0].all() and spoiled.sum() == H * C


LOOK_ALIKES = {
    "picks are hidden": lambda p, n: ~scattered(p, n),
    "or a window": lambda p, n: scattered(p, n) | (positions(n) > 30),
    "picks are favoured": lambda p, n: blank(p, n, 0.0).scatter(-1, p, 2.0),
    "picks are counted": lambda p, n: (
        blank(p, n, 0.0).scatter_add(-1, p, torch.ones_like(p).float()).log()
    ),
    "picked twice": lambda p, n: counted(p, n) > 1,
    "picked just once": lambda p, n: (counted(p, n) > 0) & (counted(p, n) < 2),
    "counts that may wrap": lambda p, n: counted(p, n, torch.uint8) > 0,
    "counts that may cancel": lambda p, n: blank(p, n, 0).scatter_add(-1, p, p % 3 - 1) != 0,
    "only one token picks": lambda p, n: blank(p, n, False).scatter(-1, p[:, :1], True),
    "some picks are cleared": lambda p, n: blank(p, n, False).scatter(-1, p, p % 2 == 0),
    "tokens are picked": lambda p, n: blank(p, n, False).scatter(1, (p % 2).repeat(1, 1, 4), True),
    "every second column": lambda p, n: scattered(p, 2 * n)[..., ::2],
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_keep_their_mask(name):
    def f(q, kv, picks):
        return attend(q, kv, LOOK_ALIKES[name](picks, L))

    (call,) = rewritten(f, *inputs()).calls("attention")
    assert call["indices"] is None


def test_many_tokens_that_pick_most_keys_share_them():
    def f(q, kv, picks):
        return attend(q, kv, scattered(picks, 600))

    args = torch.randn(1, 8, H, D), torch.randn(1, 600, D), torch.randint(600, (1, 8, 500))
    options = {"mla_fx.executor": "torch"}  # else a GPU declines so much float32
    (call,) = rewritten(f, *args, options=options).calls("attention")
    assert call["indices"] is None
