"""Inputs for code with routed experts, and what tests ask of its rewrite."""

import torch

from tests.graphs import compile_and_run, error_against_eager
from tests.linear_cases import BF16
from tests.linear_graphs import MOVEMENT, dequantize

T, E, TOP, N, K = 5, 6, 3, 64, 96
# Forced, the pass also takes what it would decline for speed.
FORCED = {"options": {"mla_fx.executor": "triton" if torch.cuda.is_available() else "torch"}}


def randn(*shape, device, dtype=BF16):
    return (torch.randn(shape) / shape[-1] ** 0.5 * 4).to(device, dtype)


def unpack(codes, scales):
    return dequantize(codes, scales).to(BF16)


def features(call):
    """What one call of the op has fused."""
    names = "scales", "bias", "group_ends", "routing_weights", "swiglu"
    found = {call[name] if name == "swiglu" else name for name in names if call[name] is not None}
    is_shared = call["experts"] and call["x"].meta["val"].ndim == call["experts"].meta["val"].ndim
    return found | ({"shared"} if is_shared and call["experts"].meta["val"].ndim == 2 else set())


def assert_routed(fn, *args, fused=("",), left=(), tolerance=1e-2, **keywords):
    """`fused` has the `features` of each call, as words. `left` are the other ops that may stay."""
    compiled = compile_and_run(fn, *args, **keywords)
    calls, wanted = compiled.calls("expert_linear"), [set(words.split()) for words in fused]
    assert [*map(features, calls)] == wanted, compiled.report
    kinds = ["mxfp4_linear" if "scales" in words else "expert_linear" for words in wanted]
    assert [(r.kind, r.notes) for r in compiled.report.rewrites] == [(kind, ()) for kind in kinds]
    assert not compiled.report.misses, compiled.report
    if left is not None:
        assert set(compiled.ops) - MOVEMENT - {"sym_size", "expert_linear"} <= {*left}, compiled.ops
    assert (error := error_against_eager(compiled.output, fn, *args)) < tolerance, error
    return compiled
