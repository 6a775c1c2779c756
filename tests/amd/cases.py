"""Calls at AITER's widths, and how its answers are judged."""

import pytest
import torch

from mla_fx.ops.attention import attention
from mla_fx.ops.policy import with_policy
from tests import attention_cases
from tests.attention_cases import poison_unseen_slots, reference, to_device
from tests.numerics import relative_error

C, R, D = 512, 64, 576
# AITER writes bf16, and factors that it cannot take round the queries to bf16 once more.
TOLERANCE = 2**-8
# FP8 has three mantissa bits. On a GPU, a kernel with FP8 queries rounds its weights to FP8 too.
FP8_TOLERANCE = 2**-4

on_gfx950 = pytest.mark.parametrize("arch", ["gfx950"])  # for what is the same on gfx942


def make_call(lengths, tokens=1, *, return_lse=False, scales=None, **keywords):
    """`scales` is None, "shared" (one for the cache) or "tensor" (one for each part)."""
    shared = scales == "shared"
    keywords |= {"return_lse": return_lse, "scales": "tensor" if shared else scales}
    call = attention_cases.make_call(lengths, tokens, **{"widths": (C, R), **keywords})
    return call._replace(rope_scale=call.latent_scale) if shared else call


def with_visible(call, visible):
    visible = visible[:, None, None]
    bias = torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)
    return call._replace(visible=visible, bias=bias)


def kernel_of(arguments):
    """The mode, the types, the heads and the tokens of a call that reached AITER."""
    mode = "persistent" if arguments.get("work_meta_data") is not None else "non-persistent"
    types = ("bf16" if arguments[name].itemsize == 2 else "fp8" for name in ("q", "kv_buffer"))
    sizes = arguments["q"].shape[1], arguments["max_seqlen_q"]
    return mode if "page_size" in arguments else "prefill", *types, *sizes


def check(amd, call, precision="full", want=None):
    """Runs the call on AITER, with NaN in every unseen slot. Returns the kernel that ran."""
    if want is None:
        want = reference(poison_unseen_slots(call))
    before = len(amd.attentions)
    out, lse = attention(*with_policy(to_device(call, amd.device), "aiter", precision))
    (arguments,) = amd.attentions[before:]
    kernel = kernel_of(arguments)
    coarse = kernel[1] == "fp8" and (precision == "fast" or amd.is_real)
    assert out.is_contiguous() and out.dtype == (call.out_dtype or torch.bfloat16)
    within = FP8_TOLERANCE if coarse else TOLERANCE
    # Token by token, or the large outputs of short requests would hide errors in long ones.
    assert max(relative_error(*pair) for pair in zip(out, want[0], strict=True)) < within
    if call.return_lse:
        torch.testing.assert_close(lse.cpu(), want[1].float(), rtol=0, atol=within, equal_nan=True)
        assert lse.is_contiguous()
    else:
        assert lse.shape == (0,)
    return kernel
