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
    (256, 7168, 7168, torch.bfloat16, None),
    (40, 7168, 2048, torch.float32, (8,)),
)


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.sweep
def test_kernels_compile_and_fit(arch):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, arch]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    used = [line.split() for line in child.stdout.splitlines()]
    names = {"portable_kernel", "add_splits_kernel", "dequantize_kernel", "quantize_kernel"}
    assert {name for name, _ in used} >= names
    assert max(int(size) for _, size in used) <= TARGETS[arch].shared_memory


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
                assert tiling.kernel != "wgmma" or arch == "sm90"
                assert tiling.kernel == "portable" or arch.startswith("sm")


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
        for tiling in portable or found[:1]:
            yield kernels.product_launch(problem, tiling, gpu.arch)
    yield kernels.sum_launch(problem, 4, gpu.arch)
    yield kernels.dequantize_launch(problem, gpu.arch)
    yield quantize_launch(empty(64, 64, dtype=torch.bfloat16), "even", gpu.arch)


if __name__ == "__main__":
    for launch in compile_for(TARGETS[sys.argv[1]]):
        print(launch.kernel.binary.name, launch.kernel.shared_memory)
