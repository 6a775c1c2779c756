"""The fused operations, for eager code and for engines."""

from mla_fx.ops.attention import mla_attention
from mla_fx.ops.experts import expert_linear
from mla_fx.ops.linear import mxfp4_linear
from mla_fx.ops.quantize import quantize_mxfp4

__all__ = ["expert_linear", "mla_attention", "mxfp4_linear", "quantize_mxfp4"]
