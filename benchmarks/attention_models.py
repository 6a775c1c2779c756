"""The plain PyTorch that the attention benchmark compiles, and its inputs.

Each model takes the queries and then a cache. These are the spellings that stock Inductor and
eager run fastest.
"""

import torch

from mla_fx.formats import E2M1

LATENT, ROPE = 512, 64
WIDTH = LATENT + ROPE
SCALE = WIDTH**-0.5
PICKS = 2048


def widen(x):
    return x if x.dtype == torch.float64 else x.float()


def decode(q, kv):
    return widen(q @ kv.mT * SCALE).softmax(-1).to(q.dtype) @ kv[..., :LATENT]


def masked(q, kv, visible):
    scores = widen(q @ kv.mT * SCALE).masked_fill(~visible, float("-inf"))
    return scores.softmax(-1).to(q.dtype) @ kv[..., :LATENT]


def from_fp8(q, kv, scale):
    return (kv.float() * scale).to(q.dtype)


def from_mxfp4(q, codes, scales, table):
    values = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
    blocks = values.unflatten(-1, (-1, 32)) * torch.exp2(scales.float() - 127)[..., None]
    return blocks.flatten(-2).to(q.dtype)


def decode_fp8(q, kv, scale):
    return decode(q, from_fp8(q, kv, scale))


def decode_mxfp4(q, codes, scales, table):
    return decode(q, from_mxfp4(q, codes, scales, table))


def decode_paged(q, pages, table, lengths):
    kv = pages[table].flatten(1, 2)
    return masked(q, kv, torch.arange(kv.shape[1], device=q.device) < lengths[:, None, None])


def prefill(q, kv):
    batch, tokens, heads, _ = q.shape
    position = torch.arange(tokens, device=q.device) + (kv.shape[1] - tokens)
    visible = torch.arange(kv.shape[1], device=q.device) <= position[:, None, None]
    scores = widen(q.flatten(1, 2) @ kv.mT * SCALE).unflatten(1, (tokens, heads))
    weights = scores.masked_fill(~visible, float("-inf")).softmax(-1).to(q.dtype)
    return (weights.flatten(1, 2) @ kv[..., :LATENT]).view(batch, tokens, heads, LATENT)


def top_k_masked(q, kv, relevance):
    picks = relevance.topk(PICKS).indices
    visible = torch.zeros_like(relevance, dtype=torch.bool).scatter(-1, picks, True)
    scores = widen(q.flatten(1, 2) @ kv.mT * SCALE).unflatten(1, q.shape[1:3])
    weights = scores.masked_fill(~visible[:, :, None], float("-inf")).softmax(-1).to(q.dtype)
    return (weights.flatten(1, 2) @ kv[..., :LATENT]).unflatten(1, q.shape[1:3])


def picked(kv, picks):
    return kv[torch.arange(len(kv), device=kv.device)[:, None, None], picks.clamp_min(0)]


def gathered(q, kv, picks):
    return masked(q, picked(kv, picks), picks[:, :, None] >= 0)


def gathered_records(q, records, picks):
    """DeepSeek-V3.2's 656 bytes a token."""
    codes, scales, rope = picked(records, picks).split([LATENT, 16, 2 * ROPE], -1)
    blocks = codes.view(torch.float8_e4m3fn).float().unflatten(-1, (4, -1))
    latent = (blocks * scales.view(torch.float32)[..., None]).flatten(-2)
    kv = torch.cat([latent.to(q.dtype), rope.view(torch.bfloat16).to(q.dtype)], -1)
    return masked(q, kv, picks[:, :, None] >= 0)


def normal(*shape):
    return torch.randn(*shape, WIDTH, dtype=torch.bfloat16)


def decode_inputs(heads, batch, length):
    return normal(batch, heads), normal(batch, length)


def fp8_inputs(heads, batch, length):
    kv = normal(batch, length).mul_(64).to(torch.float8_e4m3fn)
    return normal(batch, heads), kv, torch.tensor([1 / 64])


def mxfp4_inputs(heads, batch, length):
    codes = torch.randint(0, 256, (batch, length, WIDTH // 2), dtype=torch.uint8)
    scales = torch.randint(124, 127, (batch, length, WIDTH // 32), dtype=torch.uint8)
    return normal(batch, heads), codes, scales, torch.tensor(E2M1)


def paged_inputs(page_size, lengths):
    """Shuffled pages, in a table that is padded with page 0."""
    lengths = torch.tensor(lengths, dtype=torch.int32)
    counts = -(-lengths // page_size)
    used = torch.arange(int(counts.max())) < counts[:, None]
    table = torch.zeros(used.shape, dtype=torch.int32)
    table[used] = torch.randperm(int(counts.sum()), dtype=torch.int32)
    return normal(len(lengths), 16), normal(int(counts.sum()), page_size), table, lengths


def prefill_inputs(batch, tokens, length):
    return normal(batch, tokens, 16), normal(batch, length)


def relevance_inputs(heads, batch, tokens, length):
    """No two keys are equally relevant, so every top-k picks the same."""
    relevance = torch.randn(batch, tokens, length).argsort(-1).float() / length
    relevance = torch.special.ndtri(relevance + 0.5 / length)
    return normal(batch, tokens, heads), normal(batch, length), relevance


def gathered_inputs(*sizes):
    q, kv, relevance = relevance_inputs(*sizes)
    return q, kv, relevance.topk(PICKS).indices.int()


def record_inputs(*sizes):
    q, kv, picks = gathered_inputs(*sizes)
    scales = (torch.rand(*kv.shape[:2], 4) + 0.5) / 64
    fields = kv[..., :LATENT].mul(64).to(torch.float8_e4m3fn), scales, kv[..., LATENT:]
    return q, torch.cat([field.view(torch.uint8) for field in fields], -1), picks


def flat_picks(picks, length):
    """As slots of one pool."""
    first = torch.arange(len(picks), dtype=torch.int32, device=picks.device) * length
    return picks.int() + first[:, None, None]


def as_pages(model, page_size, q, *cache):
    """A dense or paged model's cache as bf16 pages, a table and lengths."""
    if model is decode_paged:
        return cache
    read = {decode_fp8: from_fp8, decode_mxfp4: from_mxfp4}
    kv = read[model](q, *cache) if model in read else cache[0]
    pages = kv.view(-1, page_size, WIDTH)
    table = torch.arange(len(pages), dtype=torch.int32, device=q.device).view(len(q), -1)
    return pages, table, torch.full((len(q),), kv.shape[1], dtype=torch.int32, device=q.device)
