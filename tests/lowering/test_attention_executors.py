"""The whole contract of `AttentionCall`, on each executor, against float64."""

import math
import random

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.attention_cases import (
    BF16,
    E2M1,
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
WIDE = (512, 64)
LOWEST = torch.finfo(FP32).min
pytestmark = pytest.mark.parametrize("executor", ["torch", "triton"])


def with_holes(*shape):
    return torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, -math.inf)


def padded_on_both_sides(requests, keys):
    key, number = torch.arange(keys), torch.arange(requests)[:, None]
    hidden = (key < 20 * number) | (key >= keys - 9 * number) | (number == 3)
    return torch.zeros(requests, keys).masked_fill(hidden, -math.inf)[:, None, None]


def only_lowest_for_one_request():
    bias = torch.zeros(2, 1, 1, 150)
    bias[0], bias[1, ..., 70:] = LOWEST, LOWEST
    return bias


def ints(*values):
    return torch.tensor(values)


CALLS = {
    "dense": lambda: make_call([300, 300], widths=WIDE),
    "one key": lambda: make_call([1, 1], widths=WIDE),
    "no lse": lambda: make_call([70], return_lse=False),
    "fp16": lambda: make_call([90, 90], dtype=FP16, heads=20, widths=(256, 32)),
    "float32": lambda: make_call([150, 40], dtype=FP32, widths=WIDE),
    "float32 over bf16": lambda: make_call([70], dtype=FP32, cache=BF16),
    "float32 output": lambda: make_call([70, 9], out_dtype=FP32),
    "no rope": lambda: make_call([70, 5], widths=(128, 0), heads=5),
    "odd widths": lambda: make_call([70], widths=(323, 7), heads=1),
    "narrow": lambda: make_call([70], widths=(8, 128), heads=33),
    "unaligned": lambda: make_call([70, 20], layout="unaligned", paging="table"),
    "columns first": lambda: make_call([70, 70], layout="columns first"),
    "128 heads": lambda: make_call([330], heads=128, widths=WIDE, layout="separate"),
    "pages of 1": lambda: make_call([150, 0, 33], paging="indptr", page_size=1, widths=WIDE),
    "pages of 7": lambda: make_call([99, 8], paging="table", page_size=7, index_dtype=torch.int64),
    "pages of 128": lambda: make_call([400, 8], paging="indptr", page_size=128),
    "one long request": lambda: make_call([3, 1500, 2, 40], paging="indptr"),
    "nearly equal lengths": lambda: make_call([500, 470], paging="indptr"),
    "equal but for an empty one": lambda: make_call([60, 0, 60], [1, 1, 1], nan_if_empty=True),
    "empty is nan": lambda: make_call([0, 80], nan_if_empty=True),
    "drafts straddle a split": lambda: make_call([259], 6, causal=True),
    "more tokens than keys": lambda: make_call([3, 40], 5, causal=True, nan_if_empty=True),
    "ragged prefill": lambda: make_call(
        [200, 30, 0, 70], [1, 9, 2, 0], paging="indptr", causal=True, widths=WIDE
    ),
    "tokens at both ends": lambda: make_call(
        [9, 0, 70, 5, 1, 33, 8, 40], [7, 0, 1, 0, 0, 1, 0, 8], heads=5, causal=True
    ),
    "ragged windows": lambda: make_call([150, 90], [3, 1], key_starts=ints(0, 100, 60, 35)),
    "stray tokens": lambda: make_call(
        [50, 0], [4, 4], qo_indptr=ints(2, 3, 6), nan_if_empty=True, paging="indptr"
    ),
    "stops": lambda: make_call(
        [48, 48], paging="indptr", kv_indptr=ints(3, 0, 0), kv_stops=ints(6, 2), kv_lens=None
    ),
    "pages in order": lambda: make_call([40, 17], paging="indptr", kv_indices=None),
    "wild lengths": lambda: make_call(
        [40] * 4, 3, causal=True, kv_lens=ints(41, -5, 2**40, -(2**63))
    ),
    "window": lambda: make_call([150] * 2, key_starts=ints(70, -9), key_ends=ints(2**35, 20)),
    "windows with gaps": lambda: make_call(
        [150], 3, heads=4, key_starts=ints(0, 100, 60), key_ends=ints(10, 140, 50)
    ),
    "ends by token": lambda: make_call([150] * 2, 3, key_ends=ints(5, 150, 0, 77, 1, 30)),
    "bias by key": lambda: make_call([150] * 2, bias=with_holes(2, 1, 1, 150), widths=WIDE),
    "bias pads": lambda: make_call([170] * 5, bias=padded_on_both_sides(5, 170)),
    "bias by token": lambda: make_call([70] * 5, 3, heads=8, bias=with_holes(1, 3, 1, 70)),
    "bias by head": lambda: make_call([70] * 5, 2, heads=3, bias=with_holes(5, 1, 3, 70)),
    "draft tree": lambda: make_call([330] * 2, 6, widths=WIDE, bias=with_holes(2, 6, 1, 330)),
    "two drafts": lambda: make_call([200], 2, heads=8, widths=WIDE, bias=with_holes(1, 2, 1, 200)),
    "bias by token, 20 heads": lambda: make_call([200], 4, heads=20, bias=with_holes(1, 4, 1, 200)),
    "bias by token and head": lambda: make_call([200], 2, heads=24, bias=with_holes(1, 2, 24, 200)),
    "fp8 draft tree": lambda: make_call(
        [200], 3, cache=FP8, scales="token", widths=WIDE, bias=with_holes(1, 3, 1, 200)
    ),
    "mxfp4 windows with gaps": lambda: make_call(
        [200], 2, heads=8, cache=MXFP4, widths=WIDE, key_starts=ints(9, 150), key_ends=ints(70, 190)
    ),
    "wide windows with gaps": lambda: make_call(
        [330],
        3,
        widths=WIDE,
        paging="table",
        key_starts=ints(9, 250, 70),
        key_ends=ints(60, 330, 200),
    ),
    "sliding window": lambda: make_call(
        [330], 5, widths=WIDE, causal=True, key_starts=torch.arange(61, 66)
    ),
    "lowest bias": lambda: make_call(
        [150] * 2, bias=only_lowest_for_one_request(), return_lse=False
    ),
    "kept scores": lambda: make_call([70] * 2, 2, keep_scores=torch.rand(2, 2, 1, 70) < 0.5),
    "kept keys": lambda: make_call([70] * 2, 3, keep_scores=torch.rand(1, 1, 1, 70) < 0.5),
    "row scale": lambda: make_call([70, 9], 2, row_scale=torch.tensor([[1.0], [-2], [0], [0.5]])),
    "head scale": lambda: make_call([70], 3, row_scale=torch.randn(1, 16), scale=-0.1),
    "scaled bf16 decode": lambda: make_call([70], scales="shared"),
    "scaled bf16": lambda: make_call([70, 9], 4, scales="shared", paging="table"),
    "fp8": lambda: make_call([200] * 2, cache=FP8, scales="tensor", widths=WIDE),
    "fp8 by token": lambda: make_call([200, 9], cache=FP8, scales="token", paging="table"),
    "wide fp8 by token": lambda: make_call(
        [200, 9], cache=FP8, scales="token", paging="table", page_size=3, widths=WIDE
    ),
    "fp8 masked": lambda: make_call(
        [150], 2, heads=5, cache=FP8, scales="shared", widths=(96, 0), bias=with_holes(1, 1, 1, 150)
    ),
    "fp8 static cache": lambda: make_call(
        [700] * 2,
        cache=FP8,
        scales="token",
        widths=WIDE,
        bias=with_holes(2, 1, 1, 700),
        key_starts=ints(130, 0),
        key_ends=ints(690, 601),
    ),
    "fp8 prefill": lambda: make_call([200], 5, cache=FP8, scales="token", causal=True, widths=WIDE),
    "fp8 unaligned": lambda: make_call([70], cache=FP8, layout="unaligned"),
    "fp8 queries": lambda: make_call([70], dtype=FP8, row_scale=torch.full((1, 1), 0.3)),
    "fp8 queries over bf16": lambda: make_call([70], dtype=FNUZ, cache=BF16),
    "wide fnuz": lambda: make_call([70], cache=FNUZ, scales="tensor", widths=(256, 32)),
    "fnuz": lambda: make_call([70, 9], 3, cache=FNUZ, dtype=FP16, scales="shared"),
    "fp8 under float32": lambda: make_call([70], cache=FP8, dtype=FP32, scales="shared"),
    "mxfp4": lambda: make_call([200, 70], cache=MXFP4, paging="table", widths=WIDE),
    "wide mxfp4": lambda: make_call([150], cache=MXFP4, widths=WIDE),
    "mxfp4 prefill": lambda: make_call([150], 5, cache=MXFP4, causal=True, widths=WIDE),
    "mxfp4 masked": lambda: make_call(
        [150], cache=MXFP4, dtype=FP16, widths=(320, 0), bias=with_holes(1, 1, 1, 150)
    ),
    "mxfp4 masked pages": lambda: make_call(
        [320, 320], cache=MXFP4, paging="table", widths=WIDE, bias=with_holes(2, 1, 1, 320)
    ),
    "mxfp4 unaligned": lambda: make_call([70], cache=MXFP4, layout="unaligned"),
    "e2m1 table": lambda: make_call(
        [70, 9], cache=MXFP4, widths=(256, 32), code_table=torch.tensor(E2M1)
    ),
    "wide e2m1 table": lambda: make_call(
        [200, 9], cache=MXFP4, widths=WIDE, code_table=torch.tensor(E2M1)
    ),
    "other table": lambda: make_call(
        [70, 9], cache=MXFP4, widths=(256, 32), code_table=torch.randn(16).bfloat16().float()
    ),
    "no requests": lambda: make_call([5], [0], requests=0, qo_indptr=ints(0), kv_lens=None),
    "no pages": lambda: make_call([0, 0], paging="indptr"),
}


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
