"""Plain PyTorch, for any device."""

from mla_fx.lowering.registry import register
from mla_fx.lowering.torch import attention, linear, quantize

register("torch", attention=attention, linear=linear, quantize=quantize)
