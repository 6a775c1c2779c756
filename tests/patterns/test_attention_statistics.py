"""The largest logit as a further output, and the scores' mask inside a written-out softmax."""

import math

import pytest
import torch

from tests.patterns.latent import NEG, SCALE, B, C, D, H, L, live, refused, rewritten

pytestmark = pytest.mark.usefixtures("on_device")

LN2 = math.log(2)


def over_masked_scores(attention, fill=NEG):
    """The last request has no keys."""

    def f(q, kv, sinks, lengths):
        seen = live(kv, lengths)
        s = (q @ kv.mT * SCALE).masked_fill(~seen, fill)
        return attention(s, seen, sinks, kv[..., :C])

    sinks = torch.randn(H, 1) + 4
    return f, torch.randn(B, H, D), torch.randn(B, L, D), sinks, torch.tensor([L, 7, 0])


def in_base_2(s, seen, z, v):
    s = s / LN2
    lse = (s * LN2).logsumexp(-1, True) / LN2
    return (s - lse).exp2() @ v, s.max(-1).values, lse


def shared_with_the_softmax(s, seen, z, v):
    top = s.amax(-1, True)
    shift = top.clamp(min=-1e30)
    total = (e := (s - shift).exp()).sum(-1, True)
    return e @ v / total.clamp_min(1e-9), top * 2, total.log() + shift


def with_the_sink(s, seen, z, v):
    both = torch.cat([s, z.expand(B, H, 1)], -1)
    return both.softmax(-1)[..., :-1] @ v, both.amax(-1), s.amax(-1)


LARGEST = {
    "amax": lambda s, seen, z, v: (s.softmax(-1) @ v, s.amax(-1)),
    "over all heads too": lambda s, seen, z, v: (s.softmax(-1) @ v, s.amax(-1).amax(0)),
    "beside the LSE, in base 2": in_base_2,
    "shared with the softmax": shared_with_the_softmax,
    "with and without the sink": with_the_sink,
}


@pytest.mark.parametrize("name", LARGEST)
def test_the_largest_logit(name):
    result = rewritten(*over_masked_scores(LARGEST[name]), codegen=name == "amax")
    assert "largest logit" in result.report.rewrites[0].details


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("is_cleared", [False, True])
def test_the_largest_logit_of_a_filled_row_is_the_fill(fill, is_cleared):
    def attention(s, seen, z, v):
        p = s.softmax(-1).masked_fill(~seen, 0) if is_cleared else s.softmax(-1)
        return p @ v, s.amax(-1)[:2], s.amax(-1)[2] / fill

    rewritten(*over_masked_scores(attention, fill))


OTHER_STATISTICS = {
    "the smallest": lambda s: s.amin(-1),
    "the largest of the negated": lambda s: (-s).amax(-1),
    "where the largest is": lambda s: s.max(-1).indices.float(),
    "over the heads": lambda s: s.amax(1),
    "of some keys": lambda s: s[..., 1:].amax(-1),
    "the largest weight": lambda s: s.softmax(-1).amax(-1),
}


@pytest.mark.parametrize("name", OTHER_STATISTICS)
def test_other_statistics_need_the_scores(name):
    def attention(s, seen, z, v):
        return s.softmax(-1) @ v, OTHER_STATISTICS[name](s)

    refused(*over_masked_scores(attention), because="used elsewhere")


def floored(s):
    return s.amax(-1, True).clamp_min(-1e30)


def sunk(e, z, shift, v):
    return e @ v / (e.sum(-1, True) + (z - shift).exp())


def by_a_test_of_the_mask(s, seen, z, v):
    has_keys, top = seen.any(-1, True), s.amax(-1, True)
    shift = torch.where(has_keys, top, 0.0)
    total = (e := torch.where(seen, (s - shift).exp(), 0.0)).sum(-1, True)
    out = e @ v / (total + (z - shift).exp()).clamp_min(1e-37)
    return out, top, torch.where(has_keys, top + total.log(), math.inf)


MASKED_INSIDE = {
    "chosen": lambda s, seen, z, v: sunk((s - (m := floored(s))).exp().where(seen, 0), z, m, v),
    "multiplied": lambda s, seen, z, v: sunk((s - (m := floored(s))).exp() * seen, z, m, v),
    "by a guarded sum": lambda s, seen, z, v: (
        (
            (e := (s - s.amax(-1, True)).exp().masked_fill(~seen, 0))
            / e.sum(-1, True).clamp_min(1e-9)
        )
        @ v
    ),
}


@pytest.mark.parametrize("fill", [NEG, -1e30])
@pytest.mark.parametrize("name", MASKED_INSIDE)
def test_the_scores_mask_inside_the_softmax(name, fill):
    rewritten(*over_masked_scores(MASKED_INSIDE[name], fill))


def test_a_shift_that_is_guarded_by_the_mask():
    rewritten(*over_masked_scores(by_a_test_of_the_mask))


@pytest.mark.parametrize("name", MASKED_INSIDE)
def test_another_mask_inside_the_softmax_is_refused(name):
    def attention(s, seen, z, v):
        return MASKED_INSIDE[name](s, seen.roll(1, -1), z, v)

    refused(*over_masked_scores(attention), because="another mask")


def test_a_sink_of_nan_shows_in_a_row_without_keys():
    f, q, kv, sinks, lengths = over_masked_scores(by_a_test_of_the_mask)
    sinks[0], sinks[1] = math.nan, NEG
    out = rewritten(f, q, kv, sinks, lengths).output[0]
    assert out[2, 0].isnan().all() and not out[2, 1:].any()


def test_a_floor_above_a_filled_row_is_refused():
    def attention(s, seen, z, v):
        return (e := (s - floored(s)).exp()) @ v / e.sum(-1, True).clamp_min(1e-9)

    refused(*over_masked_scores(attention, fill=-1e35), because="has a floor")
