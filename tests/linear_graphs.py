"""The plainest dequantization, and what tests ask of a rewritten linear."""

import torch

from tests.graphs import compile_and_run, error_against_eager
from tests.linear_cases import E2M1

# These may stay in the graph, since they cost nothing.
MOVEMENT = {"view", "permute", "slice", "select", "expand", "unsqueeze", "squeeze", "alias"}


def nibbles(codes):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()


def values(codes, table=E2M1):
    return torch.tensor(table, device=codes.device)[nibbles(codes)]


def factors(scales, bias=127):
    return torch.exp2(scales.float() - bias).repeat_interleave(32, -1)


def dequantize(codes, scales):
    return values(codes) * factors(scales)


def assert_fused(fn, *args, count=1, left=(), tolerance=5e-3, **keywords):
    compiled = compile_and_run(fn, *args, **keywords)
    assert [r.kind for r in compiled.report.rewrites] == ["mxfp4_linear"] * count, compiled.report
    assert {miss.kind for miss in compiled.report.misses} <= {"graph"}, compiled.report
    assert compiled.ops["linear"] == count
    if left is not None:
        assert set(compiled.ops) - MOVEMENT - {"sym_size"} == {"linear", *left}, compiled.ops
    assert (error := error_against_eager(compiled.output, fn, *args)) < tolerance, error
    return compiled
