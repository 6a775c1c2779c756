"""The indexer and the top-k compile for every target, within its shared memory.

Each target compiles in a process of its own, where Triton's interpreter is off.
"""

import sys

import pytest
import torch

from tests.kernels.test_linear_targets import TARGETS, kernels_that_fit

# tokens, type, whether with every scale and mask
PROBLEMS = (
    (1, torch.bfloat16, False),
    (64, torch.float8_e4m3fn, True),
    (64, torch.float32, False),
)


@pytest.mark.parametrize("arch", ["sm80", "sm90", "gfx942"])
@pytest.mark.sweep
def test_kernels_compile_and_fit(arch):
    assert kernels_that_fit(__file__, arch) == {"relevance_kernel", "top_k_kernel"}


def compile_for(gpu):
    from mla_fx.lowering.indexer_problem import describe_indexer, describe_top_k
    from mla_fx.lowering.triton.indexer_launch import IndexerPlan, TopKPlan
    from mla_fx.ops.indexer import IndexerCall, TopKCall

    def empty(*shape, dtype=torch.float32):
        return torch.empty(2, *shape, dtype=dtype, device="meta")

    for tokens, dtype, has_all in PROBLEMS:
        tensors = [empty(tokens, 64, 128, dtype=dtype), empty(999, 128, dtype=dtype)]
        tensors += [empty(tokens, 64)]
        if has_all:
            tensors += [empty(tokens, 64), empty(999), empty(999)]
            tensors += [empty(tokens, dtype=torch.int64)] * 2
            tensors += [empty(tokens, 999, dtype=torch.bool), empty(tokens, 999)]
        yield IndexerPlan(describe_indexer(IndexerCall(*tensors)), gpu, "full").kernel
    for _, kernel in TopKPlan(describe_top_k(TopKCall(empty(32768), 2048)), gpu).rounds:
        yield kernel


if __name__ == "__main__":
    for kernel in compile_for(TARGETS[sys.argv[1]]):
        print(kernel.binary.name, kernel.shared_memory)
