"""Many rows over many tiles in one CTA: on Hopper, the rings of buffers and the lagging top."""

import pytest
import torch

from mla_fx.lowering.triton import attention as executor
from tests.attention_calls import WIDE, with_holes
from tests.attention_cases import BF16, FP8, FP16, check, make_call, poison_unseen_slots

pytestmark = pytest.mark.gpu
KEYS = 1000


@pytest.fixture(autouse=True)
def few_multiprocessors(monkeypatch, fresh_plans):
    """Else small problems are split until no CTA goes round a ring."""
    whole = executor.gpu
    monkeypatch.setattr(executor, "gpu", lambda device: whole(device)._replace(multiprocessors=2))


@pytest.mark.parametrize("tiles", range(9))
@pytest.mark.parametrize("heads", [64, 128])
def test_any_number_of_tiles(heads, tiles):
    lengths = [max(64 * tiles - 7, 0), 130]
    call = make_call(lengths, heads=heads, widths=WIDE, paging="indptr", page_size=64)
    check(poison_unseen_slots(call), "triton", "cuda")


@pytest.mark.parametrize("widths", [(512, 0), (512, 32), (384, 64), (256, 128), (16, 16)], ids=str)
def test_other_widths(widths):
    call = make_call([KEYS] * 2, 8, widths=widths, causal=True)
    check(call, "triton", "cuda")


KINDS = {
    "bf16": dict,
    "fp16": lambda: {"dtype": FP16},
    "largest logit": lambda: {"return_max_logit": True},
    "bias": lambda: {"bias": with_holes(2, 1, 1, KEYS)},
    "picks": lambda: {"picks": 700},
    "fp8 by token, bias": lambda: {
        "cache": FP8,
        "scales": "token",
        "bias": with_holes(2, 1, 1, KEYS),
    },
}
KEY = torch.arange(KEYS)
COURSES = {  # of the logits along the keys
    "creeping up": KEY / 64,
    "rising fast": KEY / 4,
    "falling": -KEY / 8,
    "a jump within the lag": (KEY == 700) * 5.0,
    "a jump that fp16 cannot hold": (KEY == 700) * 40.0,
}


@pytest.mark.parametrize("course", COURSES)
@pytest.mark.parametrize("kind", KINDS)
def test_logits_that_move_in_some_rows(kind, course):
    call = make_call([KEYS] * 2, heads=128, widths=WIDE, **KINDS[kind]())
    call.rope_cache[..., 0] = COURSES[course].to(call.rope_cache.dtype)
    if call.rope_scale is not None:
        call.rope_scale.fill_(1)
    call.q_rope[..., 0] = 0
    call.q_rope[0, :, 0] = call.q_rope[1, 3::37, 0] = 1 / call.scale
    check(poison_unseen_slots(call), "triton", "cuda")


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_rows_whose_first_tiles_are_masked(dtype):
    starts = torch.arange(8) * 130
    call = make_call([KEYS], 8, widths=WIDE, dtype=dtype, key_starts=starts, nan_if_empty=True)
    check(call, "triton", "cuda")
