"""Compiles attention problems for a GPU that need not be present, and prints what they take.

It is a script because a process whose kernels are interpreted cannot compile them.
"""

import json
import sys

import torch

from mla_fx.lowering.attention_problem import describe
from mla_fx.lowering.device import Gpu
from mla_fx.lowering.triton.attention_kernels import compile_kernels, tilings_for
from tests.attention_cases import BF16, E2M1, FNUZ, FP8, FP32, MXFP4, make_call


def calls(arch):
    """The widest that the kernels take, since those need the most shared memory."""
    widths = (512, 64)
    fp8 = FNUZ if arch == "gfx942" else FP8
    by_token = {"cache": fp8, "scales": "token", "widths": widths}
    records = {"cache": fp8, "scales": (128, FP32), "rope": BF16, "widths": widths, "picks": 64}
    return {
        "decode": make_call([64] * 2, widths=widths),
        "prefill": make_call([64] * 2, [8, 8], widths=widths, paging="indptr", causal=True),
        "ragged decode": make_call([64] * 2, [1, 1], widths=widths, paging="indptr"),
        "windows": make_call([64] * 2, [1, 1], widths=(128, 0), key_starts=torch.tensor([3, 9])),
        "fp8": make_call([64], cache=fp8, scales="shared", widths=widths),
        "mxfp4": make_call([64], cache=MXFP4, widths=widths),
        "float32": make_call([64], dtype=FP32, widths=(512, 128)),
        "fp8 prefill": make_call([64], 4, **by_token),
        "fp8 static cache, 128 heads": make_call(
            [64, 9], heads=128, bias=torch.zeros(2, 1, 1, 64), **by_token
        ),
        "fp8 static cache": make_call([64, 9], bias=torch.zeros(2, 1, 1, 64), **by_token),
        # Narrower on purpose: ptxas crashes on this one without the fence in `narrow._no_sums`.
        "mxfp4 with a table": make_call(
            [70, 9], cache=MXFP4, widths=(256, 32), code_table=torch.tensor(E2M1)
        ),
        "picked records": make_call([64], **records),
        "picked records, 64 heads": make_call([64], heads=64, **records),
        "tree": make_call([64] * 2, 4, widths=widths, bias=torch.zeros(2, 4, 1, 64)),
        "masked": make_call([64], 4, widths=(512, 128), bias=torch.zeros(1, 1, 1, 64)),
    }


def main(arch, shared_memory, *names):
    report = {}
    for name in names:
        call = calls(arch)[name]
        problem = describe(call)
        candidates = tilings_for(problem, arch)
        gpu = Gpu(arch, 100, int(shared_memory))
        fitting = filter(None, (compile_kernels(problem, gpu, t) for t in candidates))
        kernels = next(fitting, None)
        ptx = kernels and kernels.attend.binary.asm.get("ptx", "")
        report[name] = kernels and {
            "shared_memory": [kernel.shared_memory for kernel in kernels[1:] if kernel],
            "stages": kernels.variant.stages,
            "gluon": kernels.variant.gluon,
            "wide_loads": ptx.count("ld.global.b16") < 64,
            "tensor_cores": any(
                instruction in ptx + kernels.attend.binary.asm.get("amdgcn", "")
                for instruction in ("mma.", "mma_async", "v_mfma")
            ),
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
