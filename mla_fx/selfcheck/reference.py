"""Small problems, and their answers in float64 on the CPU. No executor's code is involved."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.formats import dequantize_mxfp4, quantize_mxfp4
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.ops.linear_call import LinearCall

LATENT, ROW, PAGE_SIZE = 512, 576, 16
SCALE = 0.07  # peaked enough that a dropped key shows


class Attention(NamedTuple):
    """Causal attention over shuffled pages. Every slot that no request sees holds NaN."""

    heads: int = 16
    tokens: int = 1
    q_dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype = torch.bfloat16
    # One that is split, an empty one, one that is a key longer than a tile, and a single key.
    lengths: tuple[int, ...] = (333, 0, 17, 1)
    slots_each: int = 336  # in the page table
    lse: bool = False


def attention_problem(a: Attention, device: torch.device) -> tuple[AttentionCall, Tensor, Tensor]:
    """The call, its output and its log-sum-exp."""
    counts = [-(-length // PAGE_SIZE) for length in a.lengths]
    shuffled = (torch.randperm(sum(counts)) + 1).split(counts)  # page 0 stays NaN
    pool = torch.full((sum(counts) + 1, PAGE_SIZE, ROW), math.nan)
    table = torch.zeros(len(counts), a.slots_each // PAGE_SIZE, dtype=torch.int32)
    q = torch.randn(len(counts), a.tokens, a.heads, ROW).to(a.q_dtype)
    q_scale, kv_scale = (0.75 if t.itemsize == 1 else None for t in (a.q_dtype, a.cache_dtype))
    outputs, lses = [], []
    for request, (pages, length) in enumerate(zip(shuffled, a.lengths, strict=True)):
        table[request, : len(pages)] = pages
        stored, key = torch.randn(length, ROW).to(a.cache_dtype).float(), torch.arange(length)
        pool[pages[key // PAGE_SIZE], key % PAGE_SIZE] = stored
        queries, keys = q[request].double() * (q_scale or 1), stored.double() * (kv_scale or 1)
        out, lse = attend(queries, keys)
        outputs.append(out)
        lses.append(lse)

    def scale(value: float | None) -> Tensor | None:
        return None if value is None else torch.full((1, 1), value, device=device)

    q, pool = q.flatten(0, 1).to(device), pool.to(a.cache_dtype).to(device)
    cache_scale = scale(kv_scale)
    call = AttentionCall(
        *(q[..., :LATENT], q[..., LATENT:], pool[..., :LATENT], pool[..., LATENT:]),
        requests=len(counts),
        kv_indices=table.flatten().to(device),
        kv_lens=torch.tensor(a.lengths, dtype=torch.int32, device=device),
        row_scale=scale(q_scale),
        latent_scale=cache_scale,
        rope_scale=cache_scale,
        scale=SCALE,
        causal=True,
        return_lse=a.lse,
    )
    return call, torch.cat(outputs), torch.cat(lses)


def attend(q: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """One request: q [tokens, heads, 576] over keys [length, 576]."""
    seen = torch.ones(len(q), len(keys), dtype=torch.bool).tril(len(keys) - len(q))[:, None]
    scores = (q.double() @ keys.double().T * SCALE).masked_fill(~seen, -math.inf)
    weights = scores.softmax(-1).masked_fill(~seen, 0)
    return weights @ keys[:, :LATENT].double(), scores.logsumexp(-1) / math.log(2)


def linear_problem(
    shape: tuple[int, int, int], rounded: bool, device: torch.device
) -> tuple[LinearCall, Tensor]:
    """`shape` is M, N and K. `rounded` activations are MXFP4 already."""
    rows, columns, depth = shape
    x = torch.randn(rows, depth).bfloat16()
    if rounded:
        x = dequantize_mxfp4(*quantize_mxfp4(x), torch.bfloat16)
    codes = torch.randint(256, (columns, depth // 2), dtype=torch.uint8)
    scales = torch.randint(121, 128, (columns, depth // 32), dtype=torch.uint8)
    out = x.double() @ dequantize_mxfp4(codes, scales, torch.float64).T
    call = LinearCall(x.to(device), codes.to(device), scales.to(device))
    return call._replace(quantized_activations=rounded), out


def relative_error(got: Tensor, want: Tensor) -> float:
    """The worst token's relative L2 error, or NaN unless the infinities agree.

    Over the whole tensor, the large outputs of short requests would hide errors in long ones.
    """
    got, finite = got.cpu().double(), want.isfinite()
    if got.shape != want.shape or not torch.equal(got[~finite], want[~finite]):
        return math.nan
    error, size = (t.where(finite, 0).flatten(1).norm(dim=1) for t in (got - want, want))
    return float((error / size.clamp_min(1e-30)).max())
