"""NaN and finite fills give what eager code gives, or the code is left alone."""

import pytest
import torch

from tests.graphs import compile_and_run, error_against_eager
from tests.patterns.latent import NEG, SCALE, B, C, D, H, L, live, refused, rewritten

pytestmark = pytest.mark.usefixtures("on_device")


def program(attention, spoil=None):
    """The second request has no keys."""

    def f(q, kv, bias, lengths):
        return attention(q @ kv.mT * SCALE, kv[..., :C], bias, ~live(kv, lengths))

    args = torch.randn(B, H, D), torch.randn(B, L, D), torch.zeros(B, 1, L)
    if spoil is not None:
        which, place, value = spoil
        args[which][place] = value
    return f, *args, torch.tensor([L, 0, 7])


def terms(s):
    return (s - s.amax(-1, True)).exp()


def by_positive_sum(s):
    e = terms(s)
    return torch.where(e.sum(-1, True) > 0, e / e.sum(-1, True), 0.0)


@pytest.mark.parametrize("weights", [lambda s: s.softmax(-1).nan_to_num(), by_positive_sum])
@pytest.mark.parametrize(
    "spoil",
    [(0, (0, 1, 2), torch.nan), (1, (0, 3, C), torch.nan), (2, 0, torch.nan), (2, (0, 0, 3), -NEG)],
    ids=["query", "rope", "bias", "infinite bias"],
)
def test_cleared_weights_are_zero_whatever_made_them_nan(weights, spoil):
    result = rewritten(*program(lambda s, v, bias, hidden: weights(s + bias) @ v, spoil))
    assert (result.output[0, 1] == 0).all()


@pytest.mark.parametrize("fill", [-1e30, torch.finfo(torch.float32).min])
def test_a_fill_replaces_the_nan_of_a_padding_query(fill):
    def attention(s, v, bias, hidden):
        return s.masked_fill(hidden, fill).softmax(-1) @ v

    assert rewritten(*program(attention, (0, 1, torch.nan))).output.isfinite().all()


@pytest.mark.parametrize("scale", [1, 0.25])
def test_the_log_sum_exp_of_a_cleared_row_shows_its_finite_fill(scale):
    def attention(s, v, bias, hidden):
        s = s.masked_fill(hidden, -1e9) * scale
        return s.softmax(-1).masked_fill(hidden, 0) @ v, s.logsumexp(-1) * 2

    result = compile_and_run(*(args := program(attention)))
    assert result.ops["attention"] == 1 and not result.ops["bmm"]
    assert error_against_eager(result.output, *args) < 2e-5
    torch.testing.assert_close(result.output[1][1], torch.full([H], -2e9 * scale))


def test_a_huge_fill_rounds_a_log_sum_exp_so_that_the_row_is_the_sum_of_the_values():
    def attention(s, v, bias, hidden):
        s = s.masked_fill(hidden, -1e30)
        return (s - s.logsumexp(-1, True)).exp() @ v

    result = compile_and_run(*(args := program(attention)))
    assert result.ops["attention"] == 1 and not result.ops["bmm"]
    assert error_against_eager(result.output, *args) < 2e-5


def divided_after_clearing(s, v, bias, hidden):
    e = terms(s.masked_fill(hidden, NEG))
    return e.masked_fill(hidden, 0) @ v / e.sum(-1, True)


def test_weights_that_are_cleared_before_their_sum_divides_them():
    rewritten(*program(divided_after_clearing, (2, (0, 0, 3), torch.nan)))


def cleared_key_by_key(s, v, bias, hidden):
    e = (s + bias).exp().nan_to_num()
    return e / e.sum(-1, True) @ v


def two_fills(s, v, bias, hidden):
    first = live(v, torch.ones(B, dtype=torch.long, device=v.device))
    s = s.masked_fill(hidden, -1e9).masked_fill(first, -1e12)
    return s.softmax(-1).masked_fill(hidden | first, 0) @ v, s.logsumexp(-1)


def scaled_away(s, v, bias, hidden):
    return (s.masked_fill(hidden, -1e9) * 1e-9).softmax(-1).masked_fill(hidden, 0) @ v


@pytest.mark.parametrize(
    ("because", "attention"),
    [
        ("key by key", cleared_key_by_key),
        ("show a finite fill", two_fills),
        ("scaled until", scaled_away),
    ],
)
def test_look_alikes(because, attention):
    refused(*program(attention, (2, (0, 0, 3), torch.nan)), because=because)
