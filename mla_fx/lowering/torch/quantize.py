"""The quantizer in plain PyTorch."""

import torch
from torch import Tensor

from mla_fx.formats import quantize_mxfp4
from mla_fx.ops.policy import Policy
from mla_fx.ops.quantize import QuantizeCall


def supports(device: torch.device, policy: Policy) -> str | None:
    return None


def run(plan: object, call: QuantizeCall) -> tuple[Tensor, Tensor]:
    return quantize_mxfp4(*call)
