"""The quantizer on our Triton kernel."""

import torch
from torch import Tensor

from mla_fx.formats import quantize_mxfp4
from mla_fx.lowering.device import why_no_triton
from mla_fx.ops.policy import Policy
from mla_fx.ops.quantize import QuantizeCall


def supports(device: torch.device, policy: Policy) -> str | None:
    return why_no_triton(device, forced=False)


def run(plan: object, call: QuantizeCall) -> tuple[Tensor, Tensor]:
    from mla_fx.lowering.triton.quantize_launch import quantize

    return quantize(*call) if call.weight.numel() else quantize_mxfp4(*call)
