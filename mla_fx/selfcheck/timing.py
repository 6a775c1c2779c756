"""`--time`: the benchmarks' decodes and linears, on each executor."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_fx.formats import BLOCK
from mla_fx.lowering.triton.autotune import measure
from mla_fx.ops.attention import attention
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.ops.linear import linear
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import with_policy
from mla_fx.selfcheck.cases import fp8_of
from mla_fx.selfcheck.reference import LATENT, ROW, SCALE

# Heads, requests and keys: the shapes of GPU MODE's amd-mixed-mla problem, and one with all heads.
DECODES = [(16, requests, keys) for requests in (4, 32, 64, 256) for keys in (1024, 8192)]
WIDE_DECODE = 128, 64, 4096
# M, N and K: those of its amd-mxfp4-mm problem.
LINEARS = [
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
]
METHOD = (
    "Times are medians of one call after a flush of the GPU's caches, replayed from a graph but "
    "for the torch executor. Rates count the cache or the weight."
)


class Timing(NamedTuple):
    name: str
    op: Any
    make_call: Callable[[torch.device], tuple[Any, int]]  # and the bytes that it must read
    precision: str = "full"


def timings_for(executor: str) -> Iterator[Timing]:
    """Only AITER has kernels of its own for precision "fast", and its GEMM needs that."""
    fast = executor == "aiter"
    kinds = [("bf16", "full"), ("FP8", "full"), ("FP8", "fast") if fast else ("MXFP4", "full")]
    for cache, precision in kinds:
        for shape in [*DECODES, WIDE_DECODE]:
            name = f"decode {cache}{', fast' * (precision == 'fast')}, " + "{} heads, {} x {}"
            make_call = functools.partial(decode_call, cache, *shape)
            yield Timing(name.format(*shape), attention, make_call, precision)
    for shape in LINEARS:
        name = f"linear{', fast,' * fast} " + " x ".join(map(str, shape))
        yield Timing(name, linear, functools.partial(_linear, *shape), "fast" if fast else "full")


def _packed(*shape: int, device: torch.device) -> tuple[Tensor, Tensor]:
    *rows, width = shape
    random = functools.partial(torch.randint, dtype=torch.uint8, device=device)
    return random(0, 256, (*rows, width // 2)), random(123, 127, (*rows, width // BLOCK))


def decode_call(
    cache: str, heads: int, requests: int, keys: int, device: torch.device
) -> tuple[AttentionCall, int]:
    def parts(joint: Tensor) -> tuple[Tensor, ...]:
        return joint.tensor_split([joint.shape[-1] * LATENT // ROW], -1)

    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    scales: Any = None, None
    if cache == "MXFP4":
        pool, exponents = _packed(requests, keys, ROW, device=device)
        scales, size = parts(exponents), pool.nbytes + exponents.nbytes
    else:
        pool = normal(requests, keys, ROW)
        if cache == "FP8":
            pool, scales = pool.to(fp8_of(device)), [torch.full((1, 1), 0.75, device=device)] * 2
        size = pool.nbytes
    tensors: Any = *parts(normal(requests, heads, ROW)), *parts(pool)
    call = AttentionCall(*tensors, requests)  # type: ignore[call-arg]
    return call._replace(latent_scale=scales[0], rope_scale=scales[1], scale=SCALE), size


def _linear(rows: int, columns: int, depth: int, device: torch.device) -> tuple[LinearCall, int]:
    codes, scales = _packed(columns, depth, device=device)
    x = torch.randn(rows, depth, dtype=torch.bfloat16, device=device)
    return LinearCall(x, codes, scales), codes.nbytes + scales.nbytes


def time(timing: Timing, executor: str, device: torch.device) -> str:
    call, size = timing.make_call(device)
    run: Callable[[], Any] = functools.partial(
        timing.op, *with_policy(call, executor, timing.precision)
    )
    if device.type == "cuda" and executor != "torch":
        run = _captured(run).replay
    (seconds,) = measure([run], lambda candidate: candidate(), device)
    return f"{seconds * 1e6:9.1f} us {size / seconds / 1e9:7.0f} GB/s"


def _captured(run: Callable[[], Any]) -> torch.cuda.CUDAGraph:
    run()  # compiles, and makes AITER's plan
    # The default stream for captures stays on the first device that used it.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        run()
    return graph
