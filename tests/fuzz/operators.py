"""Graphs without attention, from the samples with which PyTorch tests its own ops."""

import functools
import itertools

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tests.fuzz.cases import Case

# These give the search for softmaxes and unpacked weights something to look at.
SEQUELS = [
    "y",
    "y.float().softmax(-1)",
    "y.float().softmax(-1) @ y.float().cos().mT if y.ndim > 1 and y.size(-1) == y.size(-2) else y",
    "(y.float().exp() * y.float()).sum(0) / y.float().exp().sum()",
    "((y.to(torch.uint8) >> 4) * y.float().sin()).sum(-1)",
]
TYPES = [torch.float32, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


@functools.cache
def _operators():
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    return [op for op in op_db if not op.supported_dtypes("cpu").isdisjoint(TYPES)]


class Operator(Case):
    rewrites = 0

    def write(self):
        self.op, samples = None, []
        while not samples:
            self.op = self.pick(_operators())
            dtype = self.pick([t for t in TYPES if t in self.op.supported_dtypes("cpu")])
            samples = list(itertools.islice(self.op.sample_inputs("cpu", dtype), 30))
        sample = self.pick(samples)
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.sequel = self.pick(SEQUELS)
        return [f"y = {self.op.full_name}({sample.summary()})", f"return {self.sequel}"]

    def inputs(self, sizes):
        return {f"x{n}": leaf for n, leaf in enumerate(self.leaves) if torch.is_tensor(leaf)}

    def function(self):
        sequel = eval(f"lambda y: {self.sequel}", {"torch": torch})

        def f(*tensors):
            given = iter(tensors)
            leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
            first, args, kwargs = tree_unflatten(leaves, self.structure)
            results = tree_leaves(self.op.op(first, *args, **kwargs))
            return [sequel(y) for y in results if torch.is_tensor(y)]

        return f
