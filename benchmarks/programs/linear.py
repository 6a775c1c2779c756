"""An MXFP4 linear, described by the choices that its author made."""

import dataclasses

import torch
from torch import Tensor

from benchmarks import linear

SPELLINGS = {spelling.__name__: spelling for spelling in linear.SPELLINGS}


@dataclasses.dataclass(frozen=True)
class Linear:
    family: str
    rows: int
    outputs: int
    depth: int
    dtype: torch.dtype = torch.bfloat16
    spelling: str = "by_table"
    bias: bool = False

    @property
    def name(self) -> str:
        shape = f"{self.rows}x{self.outputs}x{self.depth}"
        dtype = str(self.dtype).removeprefix("torch.")
        return "-".join([self.family, shape, dtype, self.spelling, *["bias"] * self.bias])

    def flops(self) -> int:
        return 2 * self.rows * self.outputs * self.depth

    def bytes(self) -> int:
        """A generous estimate of what the program holds when it runs eagerly."""
        return 20 * self.outputs * self.depth + 12 * self.rows * (self.outputs + self.depth)

    def halved(self) -> "Linear":
        return dataclasses.replace(self, outputs=self.outputs // 2)

    def tiny(self) -> "Linear":
        return dataclasses.replace(self, rows=min(self.rows, 5), outputs=24, depth=64)

    def inputs(self) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """The rows, the packed weight and the bias, on the default device."""
        x, *weight = linear.inputs(self.rows, self.outputs, self.depth, device=None)
        bias = torch.randn(self.outputs, dtype=self.dtype) if self.bias else None
        # Drawn again, so that wider types have bits that bf16 cannot hold.
        return torch.randn_like(x, dtype=self.dtype), weight, bias

    def run(self, x: Tensor, weight: list[Tensor], bias: Tensor | None) -> Tensor:
        out = SPELLINGS[self.spelling](x, *weight)
        return out if bias is None else out + bias
