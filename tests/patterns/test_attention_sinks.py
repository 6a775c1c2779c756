"""A sink is a further logit that takes weight, but has no value."""

import pytest
import torch

from tests.graphs import compile_and_run, error_against_eager
from tests.patterns.latent import NEG, SCALE, TOLERANCE, B, C, D, H, L, live, refused, rewritten

pytestmark = pytest.mark.usefixtures("on_device")


def with_sink(attention):
    """The last request has no keys, and the first head's sink is minus infinity."""

    def f(q, kv, sinks, lengths):
        s = (q @ kv.mT * SCALE).masked_fill(~live(kv, lengths), NEG)
        return attention(s, sinks[:, None].expand(B, H, 1), kv[..., :C])

    sinks = torch.randn(H) + 4
    sinks[0] = NEG
    return f, torch.randn(B, H, D), torch.randn(B, L, D), sinks, torch.tensor([L, 7, 0])


def appended(s, z):
    return torch.cat([s, z], -1)


def peak(s):
    return s.amax(-1, keepdim=True)


def denominator(s, z, shift):
    return (s - shift).exp().sum(-1, keepdim=True) + (z - shift).exp()


def weights(s, z, shift):
    return (s - shift).exp() / denominator(s, z, shift)


def divided_last(s, z, v):
    shift = peak(appended(s, z))
    return (s - shift).exp() @ v / denominator(s, z, shift)


def lse(s):
    return s.logsumexp(-1, keepdim=True)


def by_a_stacked_lse(s, z, v):
    total = torch.stack([lse(s), z]).logsumexp(0)
    total[total == NEG] = torch.inf
    return (s - total).exp() @ v


def floored(s, z, v, floor=-1e30):
    shift = peak(s).clamp(min=floor)
    return (s - shift).exp() @ v / ((z - shift).exp() + (s - shift).exp().sum(-1, True))


SPELLINGS = {
    "last column": lambda s, z, v: appended(s, z).softmax(-1)[..., :-1] @ v,
    "first column": lambda s, z, v: appended(z, s).softmax(-1)[..., 1:] @ v,
    "shifted twice": lambda s, z, v: ((x := appended(s, z)) - peak(x)).softmax(-1)[..., :L] @ v,
    "NaN cleared": lambda s, z, v: appended(s, z).softmax(-1).nan_to_num()[..., :-1] @ v,
    "in the maximum and the sum": lambda s, z, v: weights(s, z, peak(s).maximum(z)) @ v,
    "first in the maximum": lambda s, z, v: weights(s, z, z.maximum(peak(s))) @ v,
    "in the sum only": lambda s, z, v: weights(s, z, peak(s)) @ v,
    "divided last": divided_last,
    "by the log-sum-exp": lambda s, z, v: (s - appended(s, z).logsumexp(-1, True)).exp() @ v,
    "a floor under the maximum": floored,
    "a floor under both": lambda s, z, v: weights(s, z, peak(s).maximum(z).clamp_min(-1e30)) @ v,
    "computed": lambda s, z, v: weights(s, y := z.sigmoid() * 6, peak(s).maximum(y)) @ v,
    "logaddexp": lambda s, z, v: (s - torch.logaddexp(lse(s), z)).exp() @ v,
    "first in logaddexp": lambda s, z, v: (s - torch.logaddexp(z, lse(s))).exp() @ v,
    "stacked on the log-sum-exp": by_a_stacked_lse,
    "sigmoid": lambda s, z, v: (s.softmax(-1) * (lse(s) - z).sigmoid()) @ v,
    "sigmoid written out": lambda s, z, v: (s.softmax(-1) / (1 + (z - lse(s)).exp())) @ v,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    assert "sink" in rewritten(*with_sink(SPELLINGS[name])).report.rewrites[0].details


SHARES = {
    "sigmoid": lambda total, z: (total - z).sigmoid(),
    "logaddexp": lambda total, z: (total - torch.logaddexp(total, z)).exp(),
}


@pytest.mark.parametrize("name", SHARES)
def test_a_sink_that_rescales_the_output(name):
    def attention(s, z, v):
        out = (s - lse(s)).exp() @ v * SHARES[name](lse(s), z)
        return out.masked_fill(lse(s) == NEG, 0)

    program = with_sink(attention)
    result = compile_and_run(*program)
    assert result.ops["attention"] == 1
    assert not result.ops["bmm"]
    assert error_against_eager(result.output, *program) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("counts", [True, False], ids=["with the sink", "of the keys"])
def test_log_sum_exp_beside_a_sink(counts):
    def attention(s, z, v):
        lse = (appended(s, z) if counts else s).logsumexp(-1)
        return SPELLINGS["last column"](s, z, v), lse * 2

    program = with_sink(attention)
    result = compile_and_run(*program)
    assert result.ops["attention"] == 1
    assert not result.ops["bmm"]
    assert error_against_eager(result.output, *program) < TOLERANCE[torch.float32]


LOOK_ALIKES = {
    "not shifted": (
        "not shifted",
        lambda s, z, v: (e := (s - peak(s)).exp()) / (e.sum(-1, True) + z.exp()) @ v,
    ),
    "in the maximum only": (
        "not divided",
        lambda s, z, v: (e := (s - peak(s).maximum(z)).exp()) / e.sum(-1, True) @ v,
    ),
    "another in the sum": (
        "not shifted",
        lambda s, z, v: weights(s, z * 2, peak(s).maximum(z)) @ v,
    ),
    "the wrong column dropped": (
        "",
        lambda s, z, v: appended(s, z).softmax(-1)[..., 1:] @ v,
    ),
    "another in the log-sum-exp": (
        "used elsewhere",
        lambda s, z, v: (SPELLINGS["last column"](s, z, v), appended(s, z + 1).logsumexp(-1)),
    ),
    "a floor among the scores": ("", lambda s, z, v: floored(s, z, v, floor=200.0)),
    "the sink's share": ("", lambda s, z, v: (s.softmax(-1) * (z - lse(s)).sigmoid()) @ v),
    "the maximum in the sigmoid": (
        "",
        lambda s, z, v: (s.softmax(-1) * (peak(s) - z).sigmoid()) @ v,
    ),
    "the larger for the sum": ("", lambda s, z, v: (s - lse(s).maximum(z)).exp() @ v),
    "logaddexp2": ("", lambda s, z, v: (s - torch.logaddexp2(lse(s), z)).exp() @ v),
    "taken from the scores": (
        "from the scores",
        lambda s, z, v: weights(s, s.mean(-1, True), peak(s)) @ v,
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    because, attention = LOOK_ALIKES[name]
    refused(*with_sink(attention), because=because)
