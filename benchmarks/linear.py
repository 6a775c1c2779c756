"""bf16 activations times MXFP4 weights, written in plain PyTorch.

Inductor's time depends on the spelling, so it gets its fastest of three. cuBLAS gets weights that
are already bf16, and Humming gets weights that it has repacked ahead of time.
"""

import functools
import importlib.util
import re

import torch
import torch.nn.functional as F

import mla_fx
from benchmarks.rows import OURS, Row, notice
from benchmarks.timing import (
    cold_copies,
    graph_microseconds,
    peak_extra_bytes,
    size_in_bytes,
    wall_microseconds,
)
from mla_fx.formats import E2M1
from mla_fx.selfcheck.timing import LINEARS

# M, N, K.
GROUPS = {
    "linear": LINEARS,
    "linear, large weight": [(1, 7168, 16384), (16, 7168, 16384)],
    "linear, wall clock": [(4, 2880, 512)],
    # Shapes that had no part in fitting the launch rules.
    "linear, untuned shapes": [(2, 4608, 3584), (24, 18944, 3584), (100, 5120, 5120)],
    "linear, untuned layers": [
        (8, 12288, 4096),
        (48, 4096, 14336),  # Llama 3 8B, down
        (1, 28672, 4096),  # its gate and up
        (128, 6144, 4096),  # its queries, keys and values
        (32, 8192, 28672),  # Llama 3 70B, down
        (256, 10240, 8192),  # its queries, keys and values
        (4, 24576, 1536),  # DeepSeek-V3, queries
        (512, 7168, 2048),  # its shared expert, down
        (96, 4096, 7168),  # that expert's gate and up
        (16, 5120, 25600),  # Qwen3 32B, down
        (384, 5120, 8192),  # its attention's output
        (64, 2880, 4096),  # gpt-oss, attention's output
    ],
    "linear, untuned further layers": [
        *((3, 6144, 5120), (8, 7168, 20480), (14, 17408, 5120), (28, 10240, 5120)),
        *((56, 5120, 17408), (72, 24576, 4096), (160, 8192, 5120), (300, 4096, 14336)),
    ],
    # Rows drawn at random once the rule was final, on weights that it was not fitted to.
    "linear, untuned rows": [
        (2, 10240, 5120),
        (3, 12288, 4096),
        (6, 5120, 8192),
        (8, 10240, 8192),
        (14, 8192, 5120),
        (18, 17408, 5120),
        (26, 4096, 14336),
        (32, 6144, 5120),
        (40, 4096, 7168),
        (41, 24576, 4096),
        (64, 5120, 17408),
        (351, 7168, 20480),
    ],
}
TOLERANCE = 1e-2


def nibbles(codes):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()


def product(x, values, factors):
    blocks = values.unflatten(-1, (-1, 32)) * factors[..., None]
    return F.linear(x, blocks.flatten(-2).to(x.dtype))


def by_table(x, codes, scales, table):
    return product(x, table[nibbles(codes)], torch.exp2(scales.float() - 127))


def by_halves(x, codes, scales, table):
    halves = table[(codes & 15).int()], table[(codes >> 4).int()]
    return product(x, torch.stack(halves, -1).flatten(-2), torch.exp2(scales.float() - 127))


def by_bits(x, codes, scales, table):
    shifts = torch.arange(0, 8, 4, dtype=torch.int32, device=codes.device)
    code = (codes.int()[..., None] >> shifts).flatten(-2)
    size = torch.where(code & 6 == 0, (code & 1) * 0x3F000000, ((code & 7) << 22) + 0x3F000000)
    values = (size | ((code & 8) << 28)).view(torch.float32)
    return product(x, values, (scales.int() << 23).view(torch.float32))


SPELLINGS = by_table, by_halves, by_bits


def inputs(m, n, k, device="cuda"):
    x = torch.randn(m, k, device=device).bfloat16()
    codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(121, 128, (n, k // 32), dtype=torch.uint8, device=device)
    return x, codes, scales, torch.tensor(E2M1, device=device)


def compiled(spelling, backend):
    return torch.compile(spelling, backend=backend, dynamic=False, fullgraph=True)


def humming_layer(codes, scales, **settings):
    from humming.layer import HummingLayer

    layer = HummingLayer(
        shape_n=codes.shape[-2],
        shape_k=2 * codes.shape[-1],
        weight_config={"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
        pad_n_to_multiple=128,
        torch_dtype=torch.bfloat16,
        **settings,
    ).cuda()
    weight = {"weight": codes.view(torch.int32), "weight_scale": scales.view(torch.float8_e8m0fnu)}
    layer.load_from_tensors(weight)
    layer.transform()
    return layer


def humming(x, codes, scales, table):
    """A function and its arguments."""
    layer = humming_layer(codes, scales)
    repacked = {name: parameter.data for name, parameter in layer.named_parameters()}
    return lambda x, weight: torch.func.functional_call(layer, weight, (x,)), (x, repacked)


def has_humming():
    return importlib.util.find_spec("humming") is not None


def chosen(only):
    groups = [group for group in GROUPS if re.search(only or "", group)]
    return [(group, shape) for group in groups for shape in GROUPS[group]]


def warm_up_jobs(only):
    shapes = {shape for _, shape in chosen(only)}
    by_inductor = {shape for group, shape in chosen(only) if "untuned" not in group}
    # Humming compiles once for a weight, whatever M. It takes longest, so it goes first.
    weights = {shape[1:] for shape in shapes}
    jobs = [functools.partial(warm_humming, *weight) for weight in weights if has_humming()]
    jobs += [
        functools.partial(warm, s, "inductor", size) for size in by_inductor for s in SPELLINGS
    ]
    return jobs + [functools.partial(warm, by_table, "mla_fx", size) for size in shapes]


def warm(spelling, backend, shape):
    torch.compiler.reset()
    compiled(spelling, backend)(*inputs(*shape))


def warm_humming(n, k):
    fn, args = humming(*inputs(16, n, k))
    fn(*args)


def measure(group, shape):
    torch.compiler.reset()
    args = x, codes, scales, _ = inputs(*shape, device="cuda")
    weight = mla_fx.formats.dequantize_mxfp4(codes, scales, x.dtype)
    exact = x.double() @ weight.double().T
    errors = {}

    def microseconds(name, fn, args):
        errors[name] = ((fn(*args) - exact).norm() / exact.norm()).item()
        if not errors[name] < TOLERANCE:
            raise AssertionError(f"{name} is wrong at {shape}: relative error {errors[name]:.2g}")
        if "wall clock" in group:
            return wall_microseconds(fn, args)
        return graph_microseconds(fn, cold_copies(args))

    ours = compiled(by_table, "mla_fx")
    times = {OURS: microseconds(OURS, ours, args)}
    figures = {"error": errors[OURS], "peak extra MB": peak_extra_bytes(ours, args) / 1e6}
    if "untuned" not in group:
        times["eager"] = microseconds("eager", by_table, args)
        figures["eager's error"] = errors["eager"]
        each = [microseconds("Inductor", compiled(s, "inductor"), args) for s in SPELLINGS]
        times["Inductor"] = min(each)
    times["cuBLAS"] = microseconds("cuBLAS", F.linear, (x, weight))
    if has_humming():
        times["Humming"] = microseconds("Humming", *humming(*args))
    moved = None if "wall clock" in group else size_in_bytes(args) + 2 * exact.numel()
    return Row(group, " x ".join(map(str, shape)), times, moved, figures)


def rows(only):
    if not has_humming():
        notice("skipping Humming: pip install humming-kernels")
    for group, shape in chosen(only):
        yield measure(group, shape)
