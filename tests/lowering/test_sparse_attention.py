"""Picks, block scales and the largest logit, on each executor."""

import math

import pytest
import torch

from tests.attention_cases import (
    BF16,
    FNUZ,
    FP8,
    FP16,
    FP32,
    MXFP4,
    assert_right,
    make_call,
    poison_unseen_slots,
    run,
    to_device,
)

WIDE, E8M0 = (512, 64), torch.float8_e8m0fnu
RECORDS = {"cache": FP8, "scales": (128, FP32), "rope": BF16, "widths": WIDE}


def hiding(*shape):
    return torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, -math.inf)


CALLS = {
    "picks": lambda: make_call([90, 90], picks=70),
    "picks, wide": lambda: make_call([300, 40], picks=200, widths=WIDE),
    "picks, 128 heads": lambda: make_call([300], 2, heads=128, picks=130, widths=WIDE),
    "picks, 20 heads": lambda: make_call([50, 9], 3, heads=20, picks=33, causal=True),
    "picks in pages": lambda: make_call(
        [70, 200], 2, paging="table", picks=140, index_dtype=torch.int64, widths=WIDE
    ),
    "picks in odd pages": lambda: make_call(
        [70, 31], heads=40, paging="table", page_size=7, picks=40, widths=WIDE
    ),
    "ragged picks": lambda: make_call(
        [70, 0, 5, 40, 9], [3, 1, 0, 2, 1], paging="indptr", picks=40, causal=True
    ),
    "picks within windows": lambda: make_call(
        [80], 2, picks=60, key_starts=torch.tensor([10, 50]), key_ends=torch.tensor([30, 50])
    ),
    "picks with a bias": lambda: make_call(
        [80], 2, picks=70, bias=hiding(2, 1, 1, 70), widths=WIDE
    ),
    "picks with a bias, 64 heads": lambda: make_call(
        [80], 2, heads=64, picks=70, bias=hiding(2, 1, 1, 70), widths=WIDE
    ),
    "picks with a bias by head": lambda: make_call(
        [80], 2, picks=70, bias=hiding(1, 1, 16, 70), keep_scores=torch.rand(2, 1, 1, 70) < 0.8
    ),
    "no picks": lambda: make_call([20], picks=0, nan_if_empty=True),
    "only padding": lambda: make_call([0, 90], picks=150, nan_if_empty=True),
    "fp8 picks": lambda: make_call([90, 9], cache=FP8, scales="token", picks=70, widths=WIDE),
    "mxfp4 picks": lambda: make_call([90, 9], cache=MXFP4, picks=70, widths=WIDE),
    "records": lambda: make_call([150, 9], **RECORDS),
    "paged records": lambda: make_call([150, 70], 3, paging="table", causal=True, **RECORDS),
    "picked records": lambda: make_call([150, 70], picks=70, **RECORDS),
    "picked records, 64 heads": lambda: make_call([150], 2, heads=64, picks=140, **RECORDS),
    "blocks of 32": lambda: make_call([70], cache=FP8, scales=(32, E8M0), widths=(512, 0)),
    "blocks of 64": lambda: make_call([70], 4, cache=FP8, scales=(64, torch.uint8), widths=WIDE),
    "blocks, 320 wide": lambda: make_call([200], 4, cache=FP8, scales=(64, FP32), widths=(320, 32)),
    "blocks under fp16": lambda: make_call([70], dtype=FP16, cache=FNUZ, scales=(32, BF16)),
    "blocks under float32": lambda: make_call(
        [70], dtype=FP32, cache=FP8, scales=(64, FP32), rope=BF16
    ),
    "unaligned blocks": lambda: make_call([70], cache=FP8, scales=(32, FP32), layout="unaligned"),
    "token scales beside bf16": lambda: make_call(
        [70], cache=FP8, scales="token", rope=BF16, widths=WIDE
    ),
    "token scales beside bf16, 64 rows": lambda: make_call(
        [70], 4, cache=FP8, scales="token", rope=BF16, widths=WIDE
    ),
    "largest logit": lambda: make_call([300, 0, 9], return_max_logit=True),
    "largest logit of picks": lambda: make_call([90], 2, picks=20, return_max_logit=True),
}


@pytest.fixture(params=["torch", "triton"])
def executor(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.mark.parametrize("name", CALLS)
def test_agrees_with_float64_whatever_unseen_slots_hold(name, executor, device):
    call = to_device(poison_unseen_slots(CALLS[name]()), device)
    assert_right(call, run(call, executor))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_the_portable_kernel_agrees(name, portable):
    call = to_device(poison_unseen_slots(CALLS[name]()), "cuda")
    assert_right(call, run(call, "triton"))


def test_block_scales_of_many_digits_err_as_one_more_rounding(executor, device):
    call = make_call([150], 4, **RECORDS)._replace(return_lse=False)
    call = to_device(call._replace(latent_scale=torch.rand(1, 150, 4) + 0.25), device)
    assert_right(call, run(call, executor))


def test_wild_picks_are_padding(executor, device):
    call = make_call([40], picks=9, index_dtype=torch.int64)
    call.indices[0, :5] = torch.tensor([2**32 + 3, -(2**32) + 3, 2**63 - 1, -(2**63), 40])
    call = to_device(call, device)
    assert_right(call, run(call, executor))


def test_tokens_of_no_request_are_zero(executor, device):
    call = make_call([40, 0], [2, 2], paging="indptr", picks=130, nan_if_empty=True)
    call = to_device(call._replace(qo_indptr=torch.tensor([1, 2, 3])), device)
    assert_right(call, run(call, executor))


def test_a_pick_in_a_missing_page_spoils_only_its_token(executor, device):
    call = make_call([32], 2, paging="table", indices=torch.tensor([[3, 20], [3, 5]]))
    call.kv_indices[1] = 99
    out, _ = run(to_device(call, device), executor)
    assert out[0].isnan().all() and out[1].isfinite().all()
