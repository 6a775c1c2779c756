"""Plain PyTorch, for any device."""

from mla_fx.lowering.registry import register
from mla_fx.lowering.torch import attention, experts, indexer, linear, quantize, top_k

register("torch", attention=attention, linear=linear, expert_linear=experts, quantize=quantize)
register("torch", indexer=indexer, top_k=top_k)
