"""The whole contract of `AttentionCall`, on each executor, against float64."""

import math
import random

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.attention_calls import CALLS, WIDE, ints, with_holes
from tests.attention_cases import (
    BF16,
    FNUZ,
    FP8,
    FP16,
    FP32,
    MXFP4,
    assert_right,
    check,
    make_call,
    poison_unseen_slots,
    run,
    to_device,
)

GPU = torch.cuda.is_available()
pytestmark = pytest.mark.parametrize("executor", ["torch", "triton"])


# One for each of the portable kernel's tilings and formats.
PORTABLE = (
    *("dense", "128 heads", "ragged prefill", "draft tree", "wide windows with gaps", "fp8"),
    *("fp8 static cache", "fp8 prefill", "mxfp4", "mxfp4 prefill", "scaled bf16", "fnuz"),
)


@pytest.mark.parametrize("name", CALLS)
def test_agrees_with_float64_whatever_unseen_slots_hold(name, executor, device):
    check(poison_unseen_slots(CALLS[name]()), executor, device)


@pytest.mark.parametrize(
    "name", ["draft tree", "two drafts", "fp8 draft tree", "wide windows with gaps"]
)
def test_masks_by_token_over_a_cache_without_nan(name, executor, device):
    """Only NaN in an unseen slot makes the kernel take its second, slower pass."""
    check(CALLS[name](), executor, device)


def test_a_nan_score_does_not_reach_the_tokens_that_mask_it(executor, device):
    call = CALLS["draft tree"]()
    call.bias[0, :, 0, 7] = torch.tensor([0.0, *[-math.inf] * 5])
    call.rope_cache[0, 7] = math.nan
    out, _ = got = run(to_device(call, device), executor)
    assert out.isnan().any(2).any(1).tolist() == [True] + [False] * 11
    assert_right(call, got)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PORTABLE)
def test_the_portable_kernel_where_a_gluon_one_would_run(name, executor, portable):
    check(poison_unseen_slots(CALLS[name]()), executor, "cuda")


@pytest.mark.parametrize("shift, heads", [(-1024, 16), (1024, 16), (1024, 80)])
def test_logits_far_from_zero(shift, heads, executor, device):
    call = make_call([300, 300], heads=heads, widths=WIDE, scale=1 / 16)
    for t in call[:4]:
        t.round_()
    call.q_rope[..., -1], call.rope_cache[..., -1] = shift, 1024
    check(call, executor, device)


@pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
def test_fp8_takes_queries_and_scales_outside_the_range_of_fp16(size, executor, device):
    call = make_call([200, 9], cache=FP8, scales="token", paging="table")
    for t in call.q_latent, call.q_rope:
        t /= size
    for t in call.latent_scale, call.rope_scale:
        t *= size
    check(call, executor, device)


@pytest.mark.parametrize("exponent", [-100, 100])
def test_mxfp4_takes_scales_outside_the_range_of_fp16(exponent, executor, device):
    call = make_call([200, 70], cache=MXFP4, paging="table", widths=WIDE)
    for t in call.q_latent, call.q_rope:
        t *= 2.0**-exponent
    for t in call.latent_scale, call.rope_scale:
        t.copy_(t.int() + exponent)
    check(call, executor, device)


def loud_keys_that_score_low(call):
    """Their rope scores overflow on the way, to minus infinity, and are small in the end."""
    call.q_rope.fill_(2.0**-72)
    call.rope_cache[0, ::2], call.rope_scale[0, ::2] = 0xAA, 127 + 70


def faint_keys_under_loud_queries(call):
    call.q_rope.mul_(2.0**90)
    call.rope_scale.sub_(90)


def faint_values_beside_usual_keys(call):
    call.latent_scale.sub_(80)


def loud_values_in_one_tile(call):
    call.q_latent.mul_(2.0**-80)
    call.latent_scale[0, 64:128].add_(80)


@pytest.mark.parametrize(
    "change",
    [
        loud_keys_that_score_low,
        faint_keys_under_loud_queries,
        faint_values_beside_usual_keys,
        loud_values_in_one_tile,
    ],
)
def test_mxfp4_takes_extreme_scales_in_one_part(change, executor, device):
    call = make_call([150], cache=MXFP4, widths=WIDE)
    change(call)
    check(call, executor, device)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[4000, 70], [30000], [130, 1, 0, 64] * 50])
def test_long_and_many_requests(lengths, executor):
    check(poison_unseen_slots(make_call(lengths, paging="indptr", widths=WIDE)), executor, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bf16", "fp8", "mxfp4"])
def test_a_bias_keeps_step_with_many_tiles(name, executor):
    cache, scales = {"bf16": (BF16, None), "fp8": (FP8, "token"), "mxfp4": (MXFP4, None)}[name]
    bias = with_holes(70, 1, 1, 1280)
    call = make_call(
        [1280] * 70, cache=cache, scales=scales, widths=WIDE, paging="table", bias=bias
    )
    check(poison_unseen_slots(call), executor, "cuda")


@pytest.mark.parametrize(
    "name, field",
    [
        ("dense", "rope_cache"),
        ("dense", "q_latent"),
        ("fp8", "rope_cache"),
        ("mxfp4 prefill", "rope_scale"),
        ("wide mxfp4", "rope_scale"),
        ("bias by key", "bias"),
    ],
)
def test_a_visible_nan_reaches_the_output(name, field, executor, device):
    call = CALLS[name]()
    spoiled = getattr(call, field)
    spoiled[(0,) * spoiled.dim()] = 255 if spoiled.dtype == torch.uint8 else math.nan
    got = run(to_device(call, device), executor)
    assert got[0][0, 0].isnan().all()
    assert_right(call, got)


@pytest.mark.parametrize("page", [-1, 10**6, -(2**31)])
def test_a_bad_page_spoils_only_its_request(page, executor, device):
    call = make_call([40, 300, 40], paging="indptr")
    good = run(to_device(call, device), executor)[0]
    call.kv_indices[9] = page
    out = run(to_device(call, device), executor)[0]
    assert out[1].isnan().all()
    assert torch.equal(out[::2], good[::2])


def test_entries_past_a_length_may_hold_anything(executor, device):
    call = make_call([40, 300], paging="table")
    good = run(to_device(call, device), executor)[0]
    call.kv_indices[3:19] = 10**6
    assert torch.equal(run(to_device(call, device), executor)[0], good)


def test_bad_indptrs_stay_in_bounds_and_spare_a_good_request(executor, device):
    call = make_call([40, 50, 60], [1, 1, 1], paging="indptr")
    good = run(to_device(call, device), executor)[0]
    call.qo_indptr[2:], call.kv_indptr[2:] = ints(10**6, 2), ints(10**6, -7)
    torch.testing.assert_close(run(to_device(call, device), executor)[0][0], good[0])


@pytest.mark.parametrize("rest", [(0, 5, 2, 6), (6, -3, 2**40, 1), (-1, -1, -1, -1)])
def test_a_falling_qo_indptr_stays_in_bounds(rest, executor, device):
    call = make_call([40] * 5, [1, 2, 1, 1, 1], paging="indptr", index_dtype=torch.int64)
    call.qo_indptr[2:] = ints(*rest)
    assert run(to_device(call, device), executor)[0].shape == call.q_latent.shape


def test_torch_indexing_counts_negative_pages_from_the_end(executor, device):
    call = make_call([40, 60], paging="table", torch_indexing=True)
    call.kv_indices[::2] -= len(call.latent_cache)
    check(call, executor, device)


def test_torch_indexing_rejects_an_unused_page_out_of_range(executor, device):
    call = make_call([4, 60], paging="table", torch_indexing=True)
    call.kv_indices[3] = len(call.latent_cache)
    if device == "cuda" and executor == "triton":
        assert run(to_device(call, device), executor)[0].isnan().all(2).all(1).tolist() == [1, 0]
    else:  # on a GPU the torch executor's device assert would end this process's CUDA context
        with pytest.raises(IndexError, match="page 10 is out of range"):
            run(call, executor)


def test_autocast_changes_nothing(executor, device):
    with torch.autocast(device, BF16):
        check(CALLS["float32"](), executor, device)


KINDS = {
    "heads": [1, 5, 16, 20, 64] if GPU else [1, 5, 16, 20],
    "widths": [(64, 0), (96, 32), (256, 128), WIDE],
    "dtype": [BF16, BF16, FP16, FP32],
    "cache": [None, None, FP8, FNUZ, MXFP4],
    "scales": [None, "tensor", "token", "shared"],
    "paging": ["dense", "table", "indptr"],
    "page_size": [1, 3, 16, 64],
    "layout": ["joint", "joint", "separate", "unaligned", "columns first"],
    "index_dtype": [torch.int32, torch.int64],
    "causal": [False, True],
}
TOKENS = 8 if GPU else 4


@pytest.mark.parametrize("number", range(14 if GPU else 6))
@pytest.mark.sweep
def test_random_calls(number, executor, device):
    """On a GPU a kind of call is one compilation, so each kind gets many lengths and tables."""
    dice = random.Random(number)
    kind = {name: dice.choice(choices) for name, choices in KINDS.items()}

    @seed(number)
    @settings(
        max_examples=30 if GPU else 3,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        lengths=st.lists(st.integers(0, 900 if GPU else 120), min_size=4, max_size=4),
        cuts=st.lists(st.integers(0, TOKENS), min_size=3, max_size=3),
    )
    def agrees(lengths, cuts):
        torch.manual_seed(sum(lengths))
        tokens = torch.tensor([0, *sorted(cuts), TOKENS]).diff().tolist()
        check(poison_unseen_slots(make_call(lengths, tokens, **kind)), executor, device)

    agrees()
