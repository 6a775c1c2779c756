"""Roughly how long an attention takes on our executors, to be set against stock Inductor.

The GPU rates are an H200's. Only the ratio of the two times counts, and GPUs differ far less in
their FLOPs a byte than in either.
"""

from typing import NamedTuple

import torch

from mla_fx.kernels.common.trials import gluon_is_on
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.device import gpu
from mla_fx.lowering.layouts import has_aligned_rows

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


def estimate(p: AttentionProblem) -> Time:
    """For the Triton executor on a GPU, or the torch executor on a CPU."""
    call = p.call
    keys = p.entries * call.latent_cache.shape[1]
    tokens = call.q_latent.shape[0] / max(call.requests, 1)
    requests, is_causal = call.requests, call.causal
    if p.picks is not None:
        requests, tokens, is_causal = call.q_latent.shape[0], 1, False
        keys = requests * p.picks
    stored = min(keys, p.entries * call.latent_cache.shape[1])
    rows, width = tokens * p.heads, 2 * p.latent_width + p.rope_width
    seen = 1 - min((tokens - 1) * requests / max(keys, 1), 1) / 2 if is_causal else 1
    machine = rates(p.device)
    if p.device.type != "cuda":  # the softmax takes as long as 350 more columns
        return Time(keys * seen * rows * 2 * (width + 350) / machine.flops_float32, 0)

    slot_bytes = (p.latent_width * p.latent.bits + p.rope_width * p.rope.bits) / 8
    is_aligned = has_aligned_rows(call.latent_cache) and has_aligned_rows(call.rope_cache)
    # Unaligned rows are read one value at a time.
    reading = stored * slot_bytes / machine.bytes * (1 if is_aligned else 80)
    tile, picoseconds = _time_of_a_score(p, rows, width, is_aligned)
    scoring = (keys * seen + _START_KEYS * requests) * -(-rows // tile) * tile * picoseconds / 1e6
    # The kernel and the merge, and then what lengths, ranges and masks add before them.
    ranges = bool(call.key_starts or call.key_ends)
    extras = bool(call.kv_lens or ranges) + (ranges and tokens > 1) + (p.bias is not None)
    return Time(max(reading, scoring), (6.0 if tile == 16 else 8.5) + 2.0 * extras)


def _time_of_a_score(
    p: AttentionProblem, rows: float, width: int, is_aligned: bool
) -> tuple[int, float]:
    """A tile's rows, and the picoseconds for each row and key. `width` is of both products."""
    quantized = p.latent.bits <= 8
    if torch.float32 in (p.call.q_latent.dtype, p.latent.dtype):
        return 16, 10 + 0.125 * width * (1 + quantized / 2)
    is_hopper = gpu(p.device).arch == "sm90"
    is_tuned = is_hopper and is_aligned and gluon_is_on()
    if rows <= 16:
        return 16, 2 + width * (0.008 if is_tuned or not p.latent.block else 0.024)
    masked = 0.5 * (p.bias is not None)
    if is_tuned:
        return 64, 1.2 + 3 * quantized + masked + 0.0018 * width
    if is_hopper and rows > 32:
        return 64, 1.2 + 3 * quantized + 4 * masked + 0.0036 * width
    return 32, 2 + 3 * quantized + 4 * masked + 0.011 * width
