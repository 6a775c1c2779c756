"""How many kernels a warm call launches beside AITER's own."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from mla_fx.kernels.common import launch
from mla_fx.lowering import registry
from mla_fx.lowering.aiter import attention as aiter_executor
from mla_fx.lowering.aiter import installation
from mla_fx.ops.attention import attention
from mla_fx.ops.linear import linear
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import with_policy
from tests.amd.cases import check, make_call, on_gfx950, with_visible
from tests.attention_cases import BF16, FP32, to_device
from tests.linear_cases import operands

DECODE, PLANNER, GEMM = "mla_decode_fwd", "get_mla_metadata_v1", "gemm_a16wfp4"


class Launched(TorchDispatchMode):
    """In order: PyTorch's ops that do work, "ours" for a Triton kernel, and AITER's functions."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.names.append(op.name())
        return op(*args, **(kwargs or {}))

    def as_one(self, name, function):
        def call(*args, **keywords):
            self.names.append(name)
            with _disable_current_modes():
                return function(*args, **keywords)

        return call


def launched(op, call, precision="full"):
    log, aiter = Launched(), installation.find()
    functions = {name: log.as_one(name, getattr(aiter, name)) for name in installation.SIGNATURES}
    call = with_policy(call, "aiter", precision)
    registry.planned.cache_clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(installation, "find", lambda: aiter._replace(**functions))
        )
        for kind in launch.CompiledKernel, launch.InterpretedKernel:
            stack.enter_context(
                mock.patch.object(kind, "__call__", log.as_one("ours", kind.__call__))
            )
        op(*call)
        log.names.clear()
        with log:
            op.directly(*call)
    return log.names


def around(amd, call, precision="full"):
    check(amd, call, precision)
    return launched(attention, to_device(call, amd.device), precision)


@pytest.mark.parametrize("tokens", [1, 3])
def test_none_for_bf16(amd, tokens):
    assert around(amd, make_call([9, 9], tokens, causal=True)) == [DECODE]


@on_gfx950
def test_one_to_join_bf16_queries_even_under_the_same_plan(amd):
    call, other = make_call([9, 9]), make_call([9, 9])
    assert around(amd, call) == [DECODE]
    assert around(amd, call._replace(q_rope=other.q_rope)) == ["ours", DECODE]


@pytest.mark.parametrize("queries", ["full", "fast", "quantized by the graph"])
@pytest.mark.parametrize("lengths", [[9, 9], [9, 0]])
def test_two_for_an_fp8_cache(amd, queries, lengths):
    dtype = BF16 if queries in ("full", "fast") else amd.fp8
    call = make_call(lengths, dtype=dtype, cache=amd.fp8, scales="shared", layout="joint")
    call = call._replace(q_rope=call.q_rope.clone(), row_scale=torch.full((1, 1), 0.5))
    planner = [PLANNER] * (call.kv_lens is not None)
    precision = "fast" if queries == "fast" else "full"
    assert around(amd, call, precision) == ["ours", *planner, DECODE, "ours"]


@on_gfx950
def test_the_graphs_fp8_queries_keep_their_bits(amd):
    call = make_call([9, 9], dtype=amd.fp8, scales="shared", row_scale=torch.full((1, 1), 0.3))
    check(amd, call)
    given = torch.cat([part.view(torch.uint8) for part in call[:2]], 2)
    assert torch.equal(amd.attentions[0]["q"].view(torch.uint8).cpu(), given)


@on_gfx950
@pytest.mark.parametrize("lengths", ["dense", "table", "indptr", "mask", "picks"])
def test_lengths_add_one_for_bf16_and_one_more_to_write_zeros(amd, lengths):
    paging = lengths if lengths in ("table", "indptr") else "dense"
    call = make_call([9, 0], paging=paging, page_size=4, picks=6 if lengths == "picks" else None)
    if lengths == "mask":
        call = with_visible(call, torch.rand(2, 9) < 0.7)
    assert around(amd, call._replace(nan_if_empty=True)) == ["ours", DECODE]
    assert around(amd, call) == ["ours", DECODE, "ours"]


@on_gfx950
def test_one_for_a_log_sum_exp_in_float32(amd):
    assert around(amd, make_call([9, 9], return_lse=True, out_dtype=FP32)) == [DECODE, "ours"]


@on_gfx950
@pytest.mark.parametrize("bias", [None, BF16, FP32])
def test_none_for_a_linear_and_one_for_its_bias(amd, bias):
    x, codes, scales = operands(6, 40, 256, device=amd.device)
    call = LinearCall(x.view(2, 3, 256), codes, scales, bias and x.new_ones(40, dtype=bias))
    assert launched(linear, call, "fast") == [GEMM, *["aten::add.out"] * (bias is not None)]


@on_gfx950
def test_a_layout_that_was_seen_is_not_routed_again(amd):
    first, second = (make_call([9, n], cache=amd.fp8, scales="shared") for n in (4, 7))
    check(amd, first)
    with mock.patch.object(aiter_executor, "_route_or_reason", side_effect=AssertionError):
        check(amd, second)
