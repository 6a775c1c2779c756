"""A generated program, with the inputs that it can be called on."""

import random
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F

H, C, R = 2, 8, 4
D = C + R


class Sizes(NamedTuple):
    batch: int
    tokens: int
    keys: int


class Case:
    """`lines` are the body of a function. `inputs(sizes)` draws its arguments, by name.

    Programs are text so that a failure prints something to paste into a test.
    """

    rewrites = None  # how many there must be, if that is known
    reads_data = False  # through `.item()`, which only Dynamo and export trace
    by_example = False  # it branches on data too, so it is for `mla_fx.compile`
    keeps_strides = False  # stock PyTorch itself keeps them only in plain code

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.sizes = Sizes(3, self.pick([1, 5]), 7)
        self.tolerance = 1e-4
        self.lines = self.write()

    def write(self):
        raise NotImplementedError

    def inputs(self, sizes):
        raise NotImplementedError

    def __str__(self):
        body = "".join(f"\n    {line}" for line in self.lines)
        return f"def f({', '.join(self.inputs(self.sizes))}):{body}"

    def function(self):
        names = {"torch": torch, "F": F, "H": H, "C": C, "R": R, "D": D, "MAX": sys.maxsize}
        names |= {"inf": torch.inf, "nan": torch.nan, "__name__": __name__}
        exec(str(self), names)
        return names["f"]

    def arguments(self, sizes):
        return tuple(self.inputs(sizes).values())

    def dynamic_dims(self):
        """For each argument, the name in `Sizes` of each dimension that follows one."""
        usual = self.arguments(self.sizes)
        found = [{} for _ in usual]
        for name, size in self.sizes._asdict().items():
            grown = self.arguments(self.sizes._replace(**{name: size + 1})) if size > 1 else usual
            for dims, before, after in zip(found, usual, grown, strict=True):
                pairs = enumerate(zip(before.shape, after.shape, strict=True))
                dims |= {dim: name for dim, (old, new) in pairs if old != new}
        return found


def queries_and_cache(sizes):
    batch, tokens, keys = sizes
    return {"q": torch.randn(batch, H, tokens, D), "kv": torch.randn(batch, 1, keys, D)}
