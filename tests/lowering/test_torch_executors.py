"""What only the torch executors have: tiles, and a bound on their scratch memory."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import peak_extra_bytes
from mla_fx.formats import dequantize_mxfp4
from mla_fx.lowering.torch import attention as torch_executor
from mla_fx.lowering.torch import attention_tiles
from mla_fx.lowering.torch import linear as linear_executor
from mla_fx.lowering.torch.unpacking import pair_table, unpack_mxfp4, widen
from mla_fx.ops import mxfp4_linear
from tests.attention_calls import CALLS
from tests.attention_cases import (
    BF16,
    FNUZ,
    FP8,
    FP32,
    MXFP4,
    assert_right,
    check,
    make_call,
    poison_unseen_slots,
    run,
)
from tests.linear_cases import TOLERANCE, packed, reference
from tests.numerics import relative_error

SCRATCH = 16e6
PROMPT = 2048


@pytest.fixture(params=[6, 32], ids=["some heads", "some tokens"])
def small_tiles(request, monkeypatch):
    rows = request.param
    for name in "CPU_BUDGET", "GPU_BUDGET":
        monkeypatch.setattr(attention_tiles, name, attention_tiles.Budget(floats=1, rows=rows))


@pytest.mark.parametrize("name", CALLS)
def test_many_small_tiles_agree_with_float64(name, small_tiles, device):
    check(poison_unseen_slots(CALLS[name]()), "torch", device)


@pytest.mark.parametrize("name", CALLS)
def test_the_path_of_a_gpu_which_looks_at_no_value(name, small_tiles, monkeypatch):
    call = poison_unseen_slots(CALLS[name]())
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert_right(call, torch_executor.run(None, call))


def test_a_larger_logit_in_a_later_tile_outweighs_the_lowest_bias(small_tiles, device):
    bias = torch.zeros(2, 1, 1, 64)
    bias[0, ..., :40], bias[1, ..., 20:] = torch.finfo(FP32).min, torch.finfo(FP32).min
    check(make_call([64, 64], bias=bias), "torch", device)


def prompt(**fields):
    return make_call([PROMPT], PROMPT, heads=8, widths=(32, 0), **fields)


def causal_bias():
    return torch.full((1, PROMPT, PROMPT), -math.inf).triu(1)[:, :, None]


LARGE = {
    "unmasked": prompt,
    "tokens as heads": lambda: make_call([PROMPT], heads=8 * PROMPT, widths=(32, 0)),
    "causal": lambda: prompt(causal=True),
    "window": lambda: prompt(causal=True, key_starts=torch.arange(PROMPT) - 100),
    "bias": lambda: prompt(bias=causal_bias()),
    "ragged pages": lambda: make_call(
        [PROMPT, 9], [PROMPT, 3], heads=8, widths=(32, 0), paging="indptr", causal=True
    ),
    "long bf16": lambda: make_call([16384], widths=(512, 64)),
    "long fp8 pages": lambda: make_call([16384], widths=(512, 64), cache=FP8, paging="table"),
    "long mxfp4": lambda: make_call([16384], widths=(512, 64), cache=MXFP4),
    "many requests": lambda: make_call([64] * 256, heads=2, widths=(512, 64)),
}


@pytest.mark.parametrize("name", LARGE)
def test_attention_needs_little_scratch_memory(name):
    call = LARGE[name]()
    assert call.q_latent.nbytes < peak_extra_bytes(run, (call, "torch")) < SCRATCH


@pytest.mark.parametrize("name, share", [("causal", 0.55), ("window", 0.1), ("bias", 0.75)])
def test_keys_that_a_block_cannot_see_are_skipped(name, share):
    def flops(call):
        with FlopCounterMode(display=False) as counter:
            torch_executor.run(None, call)
        return counter.get_total_flops()

    assert 0 < flops(LARGE[name]()) < share * flops(prompt())


@pytest.mark.parametrize(
    "batch, rows, columns, depth",
    [((), 1, 4096, 4096), ((), 256, 256, 16384), ((64,), 64, 64, 2048)],
)
def test_a_linear_needs_little_scratch_memory(batch, rows, columns, depth):
    args = torch.randn(*batch, rows, depth).to(BF16), *packed(*batch, columns, depth, device="cpu")
    assert 0 < peak_extra_bytes(lambda *a: mxfp4_linear(*a, executor="torch"), args) < SCRATCH


def test_a_linear_of_many_rows_expands_its_columns_in_steps(monkeypatch, device):
    monkeypatch.setattr(linear_executor, "WEIGHTS_AT_A_TIME", 1)
    x, bias = torch.randn(2, 40, 64, device=device), torch.randn(2, 90, device=device)
    args = x, *packed(2, 90, 64, device=device), bias
    got = mxfp4_linear(*args, executor="torch")
    assert relative_error(got, reference(*args)) < TOLERANCE[FP32]


def test_unpacking_agrees_with_the_definitions_on_every_byte(device):
    byte = torch.arange(256, dtype=torch.uint8, device=device)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    for dtype in FP8, FNUZ:
        torch.testing.assert_close(widen(byte.view(dtype)), byte.view(dtype).float(), **exactly)
    codes, scales = byte.expand(256, -1), byte[:, None].expand(-1, 16)
    for table in None, torch.randn(8, device=device), torch.randn(2, 256, device=device).T:
        got = unpack_mxfp4(codes, scales, pair_table(table, codes.device))
        torch.testing.assert_close(got, dequantize_mxfp4(codes, scales, FP32, table), **exactly)
