"""The Gluon attention kernel, with the key loop that suits the variant."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mla_fx.kernels.attention.arguments import Arguments
from mla_fx.kernels.attention.hopper.narrow import attend as narrow
from mla_fx.kernels.attention.hopper.wide import attend as wide
from mla_fx.kernels.attention.work import SCAN_BLOCK, for_each_item


@gluon.jit
def gluon_attention_kernel(a: Arguments, v: gl.constexpr) -> None:
    scan = gl.arange(0, SCAN_BLOCK, gl.BlockedLayout([1], [32], [v.warps], [0]))
    for_each_item(narrow if v.narrow else wide, a, scan, v)
