"""Our Triton kernels. Triton is imported only once there is something to plan."""

from mla_fx.lowering.registry import register
from mla_fx.lowering.triton import attention, linear, quantize

register("triton", attention=attention, linear=linear, quantize=quantize)
