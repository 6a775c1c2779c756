"""A mask's integers wrap, narrow and compare as they do in eager code."""

import math
import sys

import pytest
import torch

from tests.patterns.latent import B, D, H, L, attend, positions, rewritten

pytestmark = pytest.mark.usefixtures("on_device")

TOP, TOP32, T = sys.maxsize, 2**31 - 1, 3
LENGTH, START, TENSOR = {"kv_lens"}, {"key_starts"}, {"bias", "key_starts", "key_ends"}
CAUSAL = {"causal", "kv_lens"}


def tokens():
    return positions(T)[:, None]


# The op's arguments, the mask over keys k, and the values of n. Any m is 2.
MASKS = {
    "spelled twice": (LENGTH, lambda k, n, m: (k < n + m + 1) & (k <= m + n), [3, 9, TOP - 2]),
    "causal, spelled twice": (
        CAUSAL,
        lambda k, n, m: (k < n + m + tokens() + 1) & (k <= tokens() + m + n),
        [3, 9, 0],
    ),
    "a sum that is causal in int32": (
        CAUSAL,
        lambda k, n, m: (k < (end := n.int() + m.int())) & (k <= end - T + tokens()),
        [3, 9, 2**40 + 20],
    ),
    "no last key": (LENGTH, lambda k, n, m: k <= n, [3, TOP, -TOP - 1]),
    "no first key": (START, lambda k, n, m: k > n, [3, TOP, -TOP - 1]),
    "no last key in int32": (LENGTH, lambda k, n, m: k.int() <= n.int(), [3, TOP32, -TOP32]),
    "a sum that wraps": (LENGTH, lambda k, n, m: k < n + n + m, [3, 2**63 - 1, -TOP + 2]),
    "a product that wraps": (LENGTH, lambda k, n, m: k < 4 * n.int(), [3, 2**30 + 2, 2**29]),
    "narrowed": (LENGTH, lambda k, n, m: k < n.int(), [3, (7 << 32) + 4, 2**31]),
    "narrowed by a scalar": (LENGTH, lambda k, n, m: k.int() < n[0, 0, 0, 0], [2**32 + 5, 0, 0]),
    "a distance": (START, lambda k, n, m: n - k < m * 5, [3, 30, TOP]),
    "a distance without a limit": (START, lambda k, n, m: m - k < n, [-3, TOP, -TOP]),
    "two large numbers": (START, lambda k, n, m: n - k < TOP - 9, [3, TOP, TOP - 5]),
    "keys that wrap": (TENSOR, lambda k, n, m: k + n > m, [-3, TOP, TOP - 9]),
    "keys that wrap by a constant": (TENSOR, lambda k, n, m: k.int() + (TOP32 - 9) > n, [3, 0, 9]),
}


def mask_arguments(result):
    (call,) = result.calls("attention")
    return {name for name in TENSOR | CAUSAL if call[name]}


@pytest.mark.parametrize("name", MASKS)
def test_integer_masks(name):
    wanted, allowed, values = MASKS[name]

    def f(q, kv, n, m):
        return attend(q, kv, allowed(positions(L), n, m))

    n = torch.tensor(values).view(B, 1, 1, 1)
    args = torch.randn(B, H, T, D), torch.randn(B, 1, L, D), n, torch.full_like(n, 2)
    assert mask_arguments(rewritten(f, *args, codegen=name == "no last key")) == wanted


def test_a_python_integer_without_a_limit():
    def f(q, kv, last):
        return attend(q, kv, positions(L) <= last.item())

    rewritten(f, torch.randn(B, H, D), torch.randn(B, L, D), torch.tensor(TOP), fullgraph=True)


@pytest.mark.parametrize(
    ("test", "wanted"),
    [
        (lambda x: x >= -1e30, TENSOR),
        (lambda x: x > -1e30, LENGTH),
        (lambda x: x != -1e30, LENGTH),
        (lambda x: x >= torch.full([], -1e30, dtype=torch.float64), TENSOR),
        (lambda x: x.half() <= torch.full([], -1e35, dtype=torch.float64), START),
    ],
    ids=["at least", "above", "unequal", "a wider scalar", "both overflow"],
)
def test_a_threshold_is_compared_in_the_tensors_type(test, wanted):
    def f(q, kv):
        return attend(q, kv, test(torch.where(positions(L) < 9, 0.0, -1e30)))

    assert mask_arguments(rewritten(f, torch.randn(B, H, D), torch.randn(B, L, D))) == wanted


@pytest.mark.parametrize(
    "length", [lambda n: int(n * 0.7), lambda n: math.ceil(n / 3) + 1], ids=["int", "ceil"]
)
def test_a_length_that_is_a_fraction_of_a_dynamic_size(length):
    def f(q, kv):
        return attend(q, kv, positions(kv.shape[1]) < length(kv.shape[1]))

    result = rewritten(f, torch.randn(B, H, D), torch.randn(B, L, D), dynamic=True)
    assert mask_arguments(result) == LENGTH
