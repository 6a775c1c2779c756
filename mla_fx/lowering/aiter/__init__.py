"""What the `aiter` executors share. AITER is imported only once tensors are on an AMD GPU."""

from mla_fx.lowering.aiter import attention, linear
from mla_fx.lowering.registry import register

register("aiter", attention=attention, linear=linear)
