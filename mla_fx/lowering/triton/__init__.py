"""Our Triton kernels. Triton is imported only once there is something to plan."""

from mla_fx.lowering.registry import register
from mla_fx.lowering.triton import attention, experts, indexer, linear, quantize, top_k

register("triton", attention=attention, linear=linear, expert_linear=experts, quantize=quantize)
register("triton", indexer=indexer, top_k=top_k)
