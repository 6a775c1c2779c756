"""The linear kernels and the quantizer compile for every target, within its shared memory.

Each target compiles in a process of its own, where Triton's interpreter is off.
"""

import os
import subprocess
import sys

import pytest
import torch

from mla_fx.kernels.linear.tilings import Shape, tilings
from mla_fx.lowering.device import Gpu

TARGETS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("sm80", 108, 163 * 1024),
        Gpu("sm89", 128, 99 * 1024),
        Gpu("sm90", 132, 227 * 1024),
        Gpu("sm100", 148, 227 * 1024),
        Gpu("gfx942", 304, 64 * 1024),
        Gpu("gfx950", 256, 160 * 1024),
    )
}
# rows, columns, depth, type, table: each kind of kernel, and the tiles that need the most memory
PROBLEMS = (
    (1, 512, 7168, torch.bfloat16, (16,)),
    (32, 7168, 16384, torch.float16, None),
    (64, 7168, 2080, torch.bfloat16, (256, 2)),
    (150, 7168, 7168, torch.bfloat16, None),
    (256, 7168, 7168, torch.bfloat16, None),
    (40, 7168, 2048, torch.float32, (8,)),
)
# tokens, how the weight is stored, type, features
ROUTED = (
    (1, "mxfp4", torch.bfloat16, "interleaved sum"),
    (64, "mxfp4", torch.float16, "grouped halves"),
    (2048, "mxfp4", torch.bfloat16, "halves"),
    (16, "kn", torch.bfloat16, "halves"),
    (2048, "nk", torch.float32, "picks"),
)


def kernels_that_fit(script, arch):
    """The names of those that it compiles. This process's kernels are interpreted, so it cannot."""
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script, arch]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    used = [line.split() for line in child.stdout.splitlines()]
    assert max(int(size) for _, size in used) <= TARGETS[arch].shared_memory
    return {name for name, _ in used}


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.sweep
def test_kernels_compile_and_fit(arch):
    names = {"portable_kernel", "add_splits_kernel", "dequantize_kernel", "quantize_kernel"}
    names |= {"routing_kernel", "weighted_sum_kernel"}
    assert kernels_that_fit(__file__, arch) >= names


@pytest.mark.parametrize("arch", TARGETS)
def test_every_shape_has_a_tiling_whose_splits_all_have_work(arch):
    for _ in range(300):
        batch, rows, columns, blocks = (int(2 ** (torch.rand(()) * n)) for n in (7, 12, 17, 10))
        for itemsize in 2, 4:
            found = tilings(Shape(batch, rows, columns, blocks), *TARGETS[arch], itemsize, True)
            assert found
            for tiling in found:
                each = tiling.steps(blocks) * tiling.blocks
                assert each * (tiling.splits - 1) < blocks <= each * tiling.splits
                assert tiling.kernel not in ("wgmma", "specialized") or arch == "sm90"
                assert tiling.kernel == "portable" or arch.startswith("sm")


def test_activations_are_reordered_only_for_a_large_weight():
    def kernel(*shape):
        return tilings(Shape(*shape), *TARGETS["sm90"], 2, True)[0].kernel

    assert kernel(1, 128, 8192, 256) == "specialized"
    assert "specialized" not in (kernel(32, 256, 128, 224), kernel(1, 64, 2048, 64))


def compile_for(gpu):
    from mla_fx.lowering.linear_problem import describe
    from mla_fx.lowering.triton import linear_kernels as kernels
    from mla_fx.lowering.triton.quantize_launch import quantize_launch
    from mla_fx.ops.linear_call import LinearCall

    def empty(*shape, dtype=torch.uint8):
        return torch.empty(shape, dtype=dtype, device="meta")

    for rows, columns, depth, dtype, table in PROBLEMS:
        x, bias = empty(rows, depth, dtype=dtype), empty(columns, dtype=dtype)
        weight = empty(columns, depth // 2), empty(columns, depth // 32)
        problem = describe(LinearCall(x, *weight, bias, table and empty(*table, dtype=dtype)))
        # The portable kernel has few tiles, and the compiler decides how much memory they take.
        found = kernels.candidate_tilings(problem, gpu, gluon=True)
        portable = {t._replace(splits=1) for t in found if t.kernel == "portable"}
        specialized = {t._replace(splits=1) for t in found if t.kernel == "specialized"}
        for tiling in portable or [found[0], *specialized]:
            yield kernels.product_launch(problem, tiling, gpu.arch)
        for tiling in specialized:
            yield kernels.reorder_launch(problem, tiling, gpu.arch)
            yield kernels.product_launch(problem, tiling._replace(splits=2), gpu.arch)
            yield kernels.sum_launch(problem, tiling._replace(splits=2), gpu.arch)
    yield kernels.sum_launch(problem, found[0]._replace(splits=4), gpu.arch)
    yield kernels.dequantize_launch(problem, gpu.arch)
    yield quantize_launch(empty(64, 64, dtype=torch.bfloat16), "even", gpu.arch)


def compile_routed_for(gpu):
    from mla_fx.lowering.experts_problem import describe
    from mla_fx.lowering.triton.experts_launch import Plan
    from mla_fx.ops.experts_call import ExpertLinearCall
    from tests.expert_cases import operands, with_features

    for tokens, weights, dtype, features in ROUTED:
        given = with_features(operands(tokens, 4, 2, 64, 64, weights, dtype), features)
        plan = Plan(describe(ExpertLinearCall(**given)), gpu, search=False)
        yield from plan.compile(plan.tilings(gluon=True)[0]).launches


if __name__ == "__main__":
    target = TARGETS[sys.argv[1]]
    for launch in [*compile_for(target), *compile_routed_for(target)]:
        print(launch.kernel.binary.name, launch.kernel.shared_memory)
