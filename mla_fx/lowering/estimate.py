"""Roughly how long an attention takes on our executors, to be set against stock Inductor.

The GPU rates are an H200's. Only the ratio of the two times counts, and GPUs differ far less in
their FLOPs a byte than in either.
"""

from typing import NamedTuple

import torch

from mla_fx.kernels.common.trials import gluon_is_on
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.device import gpu
from mla_fx.ops.attention_call import AttentionCall

_START_KEYS = 160  # reading a tile of queries and writing its result takes as long as these


class Time(NamedTuple):
    """In microseconds."""

    work: float
    launches: float  # what no smaller problem would save


class Rates(NamedTuple):
    """Of PyTorch's own kernels, each microsecond."""

    bytes: float
    flops_16_bit: float
    flops_float32: float
    launch: float  # microseconds


def rates(device: torch.device) -> Rates:
    if device.type == "cuda":
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return Rates(4e6, 6.5e8, 3.2e8 if tf32 else 5e7, 2.0)
    has_bf16 = torch.cpu.get_capabilities().get("avx512_bf16")
    return Rates(2e4, 2.5e5 if has_bf16 else 2e4, 1e5, 0.0)


def estimate(call: AttentionCall, p: AttentionProblem) -> Time:
    """For the Triton executor on a GPU, or the torch executor on a CPU. Fake tensors will do."""
    pages, page_size, _ = call.latent_cache.shape
    entries = pages if call.kv_indices is None else len(call.kv_indices)
    keys, tokens = entries * page_size, len(call.q_latent) / max(call.requests, 1)
    rows, width = tokens * p.heads, 2 * p.latent_width + p.rope_width
    seen = 1 - min((tokens - 1) * call.requests / max(keys, 1), 1) / 2 if p.causal else 1
    machine = rates(p.device)
    if p.device.type != "cuda":  # the softmax takes as long as 350 more columns
        return Time(keys * seen * rows * 2 * (width + 350) / machine.flops_float32, 0)

    pools = [pool for pool in (call.latent_cache, call.rope_cache) if pool.shape[2]]
    slot_bytes = sum(pool.shape[2] * pool.itemsize for pool in pools)
    is_aligned = all(
        pool.stride(2) == 1
        and (pool.shape[2] * pool.itemsize | pool.stride(1) * pool.itemsize) % 16 == 0
        for pool in pools
    )
    # Unaligned rows are read one value at a time.
    reading = keys * slot_bytes / machine.bytes * (1 if is_aligned else 80)
    tile, picoseconds = _time_of_a_score(p, rows, width, is_aligned)
    scoring = (
        (keys * seen + _START_KEYS * call.requests) * -(-rows // tile) * tile * picoseconds / 1e6
    )
    # The kernel and the merge, and then what lengths, ranges and masks add before them.
    ranges = p.has_key_starts or p.has_key_ends
    extras = (p.has_kv_lens or ranges) + (ranges and tokens > 1) + (p.bias is not None)
    return Time(max(reading, scoring), (6.0 if tile == 16 else 8.5) + 2.0 * extras)


def _time_of_a_score(
    p: AttentionProblem, rows: float, width: int, is_aligned: bool
) -> tuple[int, float]:
    """A tile's rows, and the picoseconds for each row and key. `width` is of both products."""
    quantized = p.cache_dtype.itemsize == 1
    if torch.float32 in (p.q_dtype, p.cache_dtype):
        return 16, 10 + 0.125 * width * (1 + quantized / 2)
    is_hopper = gpu(p.device).arch == "sm90"
    is_tuned = is_hopper and is_aligned and gluon_is_on()
    if rows <= 16:
        mxfp4 = p.cache_dtype == torch.uint8
        return 16, 2 + width * (0.008 if is_tuned or not mxfp4 else 0.024)
    masked = 0.5 * (p.bias is not None)
    if is_tuned:
        return 64, 1.2 + 3 * quantized + masked + 0.0024 * width
    if is_hopper and rows > 32:
        return 64, 1.2 + 3 * quantized + 4 * masked + 0.0036 * width
    return 32, 2 + 3 * quantized + 4 * masked + 0.011 * width
