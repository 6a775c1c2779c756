"""Linear layers whose weights stay packed in MXFP4."""

from mla_fx.nn.linear import MXFP4Linear
from mla_fx.nn.loading import load_checkpoint
from mla_fx.nn.models import convert_linears

__all__ = ["MXFP4Linear", "convert_linears", "load_checkpoint"]
