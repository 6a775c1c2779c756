"""Named attention calls that span the contract of `AttentionCall`."""

import math

import torch

from tests.attention_cases import BF16, E2M1, FNUZ, FP8, FP16, FP32, MXFP4, make_call

WIDE = (512, 64)
LOWEST = torch.finfo(FP32).min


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
