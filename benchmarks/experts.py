"""Whole expert layers: gate and up, SiLU, down, and the weighted sum.

Our time includes routing. The peers get their rows sorted beforehand, and Inductor compiles what
lies around their two products. `grouped_mm` gets bf16 weights, and Humming repacked ones.
"""

import functools
import re

import torch
import torch.nn.functional as F

from benchmarks.linear import has_humming, humming_layer
from benchmarks.rows import OURS, Row, notice
from benchmarks.timing import graph_microseconds, size_in_bytes
from mla_fx.formats import dequantize_mxfp4
from mla_fx.ops import expert_linear

GPT_OSS, V4_FLASH, V2_LITE = (32, 4, 2880, 2880), (128, 6, 4096, 2048), (64, 6, 2048, 1408)
# tokens, experts, top, hidden, inner
GROUPS = {
    "experts, MXFP4": [*((tokens, *GPT_OSS) for tokens in (1, 16, 256, 4096)), (32, *V4_FLASH)],
    "experts, bf16": [(tokens, *V2_LITE) for tokens in (1, 16, 256, 4096)],
}
ROUTINGS = 8  # take turns, so that the experts in use are not still in L2
TOLERANCE = 1e-2


def packed(experts, n, k):
    codes = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, device="cuda")
    return codes, torch.randint(117, 121, (experts, n, k // 32), dtype=torch.uint8, device="cuda")


def expanded(codes, scales):
    each = zip(codes, scales, strict=True)
    return torch.stack([dequantize_mxfp4(*expert, torch.bfloat16) for expert in each])


def routing(tokens, experts, top, hidden):
    shares, ids = torch.rand(tokens, experts, device="cuda").topk(top)
    return torch.randn(tokens, hidden, device="cuda").bfloat16(), ids, shares.bfloat16()


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def weighted_sum(y, shares, order=None):
    rows = y if order is None else y[order]
    return (rows.unflatten(0, shares.shape) * shares[..., None]).sum(1)


def exact(up, down, x, ids, shares):
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids.unique():
        token, pick = (ids == expert).nonzero(as_tuple=True)
        y = swiglu(x[token].double() @ up[expert].double().T) @ down[expert].double().T
        out[token] += y * shares[token, pick, None]
    return out


def ours(up, down):
    """Each contender is a function, and what makes its arguments from a routing."""

    def layer(x, ids, shares):
        inner = expert_linear(x, up[0], ids, scales=up[1], swiglu="halves")
        return expert_linear(inner, down[0], ids, scales=down[1], routing_weights=shares)

    return layer, lambda *given: given


def grouped_mm(up, down):
    @torch.compile(dynamic=False)
    def layer(x, tokens, ends, shares, order):
        inner = swiglu(F.grouped_mm(x[tokens], up.mT, offs=ends))
        return weighted_sum(F.grouped_mm(inner, down.mT, offs=ends), shares, order)

    def prepare(x, ids, shares):
        rows, ends = ids.flatten().argsort(), ids.flatten().bincount(minlength=len(up)).cumsum(0)
        return x, rows // ids.shape[1], ends.int(), shares, rows.argsort()

    return layer, prepare


def humming_product(codes, scales, rows):
    """A function of x, top and the sorted rows, and what sorts them."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    layer = humming_layer(codes, scales, num_experts=len(codes), pad_k_to_multiple=128)
    configs = get_heuristics_config(layer.humming_config, gemm_type="indexed")
    config = next(config for low, high, config in configs if low < rows <= high)
    settings = {"compute_config": {"gemm_type": "indexed"}, "tuning_config": config}

    def product(x, top, tables):
        names = "sorted_ids", "expert_ids", "num_tokens_padded"
        tables = dict(zip(names, tables, strict=True))
        return layer(x, top_k=top, valid_shape_m=rows, **tables, **settings)

    height = config["block_shape"][0]
    return product, lambda ids: generate_moe_tensors(ids, len(codes), "indexed", height)[2:]


def humming(up, down, rows):
    (first, sort_first), (second, sort_second) = (humming_product(*w, rows) for w in (up, down))
    gate, add = (torch.compile(fn, dynamic=False) for fn in (swiglu, weighted_sum))

    def layer(x, shares, first_tables, second_tables):
        inner = gate(first(x, shares.shape[1], first_tables))
        return add(second(inner, 1, second_tables), shares)

    return layer, lambda x, ids, shares: (x, shares, sort_first(ids), sort_second(ids))


def contenders(group, tokens, experts, top, hidden, inner):
    """With the weights in bf16, and the bytes that we read for one expert."""
    torch.compiler.reset()
    stored = packed(experts, 2 * inner, hidden), packed(experts, hidden, inner)
    plain = [expanded(*weight) for weight in stored]
    if "MXFP4" not in group:
        stored = [(weight, None) for weight in plain]
    found = {OURS: ours(*stored), "grouped_mm": grouped_mm(*plain)}
    if "MXFP4" in group and has_humming():
        found["Humming"] = humming(*stored, tokens * top)
    return found, plain, size_in_bytes(stored) // experts


def chosen(only):
    return [(g, shape) for g in GROUPS if re.search(only or "", g) for shape in GROUPS[g]]


def warm_up_jobs(only):
    return [functools.partial(warm, *row) for row in chosen(only)]


def warm(group, shape):
    for layer, prepare in contenders(group, *shape)[0].values():
        layer(*prepare(*routing(*shape[:4])))


def measure(group, shape):
    found, plain, expert_bytes = contenders(group, *shape)
    routings = [routing(*shape[:4]) for _ in range(ROUTINGS)]
    want, times, errors = exact(*plain, *routings[0]), {}, {}
    for name, (layer, prepare) in found.items():
        copies = [prepare(*given) for given in routings]
        errors[name] = ((layer(*copies[0]) - want).norm() / want.norm()).item()
        if not errors[name] < TOLERANCE:
            raise AssertionError(f"{name} is wrong at {shape}: relative error {errors[name]:.2g}")
        times[name] = graph_microseconds(layer, copies)
    in_use = sum(len(ids.unique()) for _, ids, _ in routings) / ROUTINGS
    moved = int(in_use * expert_bytes) + 2 * routings[0][0].nbytes
    figures = {"error": errors[OURS], "grouped_mm's error": errors["grouped_mm"]}
    return Row(
        group, "{} tokens, {} experts, top {}, {} x {}".format(*shape), times, moved, figures
    )


def rows(only):
    if not has_humming():
        notice("skipping Humming: pip install humming-kernels")
    for group, shape in chosen(only):
        yield measure(group, shape)
