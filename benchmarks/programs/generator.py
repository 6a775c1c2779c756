"""Draws the programs. The same seed gives the same ones."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from benchmarks.programs import attention, linear
from benchmarks.programs.attention import Attention
from benchmarks.programs.linear import Linear
from mla_fx.formats import BLOCK

Program = Attention | Linear

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
MOST_BYTES = 3e9  # so that many programs fit on one GPU side by side
MOST_FLOPS = {BF16: 2e12, FP16: 2e12, FP32: 2e11}  # a few milliseconds

# A rewrite is most likely to lose on these, so every seed has them.
HARD: tuple[Program, ...] = (
    Attention("hard", 16, 8, 16, 4096, mask="boolean"),
    Attention("hard", 16, 2, 128, 4096, mask="boolean"),
    Attention("hard", 2, 128, 64, 8192, mask="boolean"),
    Attention("hard", 1, 512, 16, 512, dtype=FP32),
    Attention("hard", 8, 2048, 8, 2048, latent=64, rope=0, mask="causal", spelling="sdpa"),
    Attention("hard", 2, 4096, 16, 4096, latent=128, rope=0, mask="causal", spelling="sdpa"),
    Attention("hard", 32, 1, 16, 4096, latent=1024),
    Attention("hard", 8, 16, 20, 1500, latent=1280, rope=0, head=64, spelling="sdpa"),
    Linear("hard", 128, 4096, 4096, FP32),
)

# How many of each family, and its requests, tokens and keys. None is as many tokens as keys.
FAMILIES = {
    "decode": (17, (1, 2, 4, 8, 24, 64, 128, 256), (1,), (128, 500, 1024, 3000, 8192, 32768)),
    "draft": (9, (1, 4, 16, 64), (2, 3, 4, 8, 16), (256, 1000, 4096, 16384)),
    "chunk": (8, (1, 2, 4, 8), (32, 64, 100, 256, 512), (1024, 2048, 5000, 8192)),
    "prefill": (7, (1, 2, 8), (None,), (64, 300, 1024, 2048, 4096)),
}
HEADS = (1, 4, 8, 16, 16, 16, 20, 32, 40, 64, 128, 128)
# Latent and rope: DeepSeek's most often, then other models', narrow, odd and too wide ones.
WIDTHS = (
    *[(512, 64)] * 7,
    *[(256, 32), (256, 64), (512, 0), (128, 32), (64, 0), (32, 16), (200, 24), (75, 10)],
    *[(768, 64), (1024, 128)],
)
LINEAR_ROWS = (1, 1, 3, 8, 16, 32, 64, 100, 256, 512, 1024, 2048, 4096, 8192)
WEIGHTS = (
    *[(64, 128), (256, 512), (1000, 416), (2880, 2880), (2112, 7168), (7168, 2048)],
    *[(4096, 4096), (14336, 4096), (7168, 16384)],
)


class Dealer:
    """Deals each list of choices like a shuffled deck, so that every seed meets every choice."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._decks: dict[tuple[Any, ...], list[Any]] = {}

    def __call__(self, choices: Sequence[Any]) -> Any:
        deck = self._decks.setdefault(tuple(choices), [])
        if not deck:
            deck += self._random.sample(choices, len(choices))
        return deck.pop()


def _attention(deal: Dealer, family: str) -> Attention:
    requests, tokens, keys = map(deal, FAMILIES[family][1:])
    latent, rope = deal(WIDTHS)
    packs = latent % BLOCK == rope % BLOCK == 0
    cache = deal(("plain",) * 4 + (attention.CACHES if packs else attention.CACHES[:-1]))
    splits = cache == "plain" and rope
    layout = deal(attention.LAYOUTS if splits else ("joint", "paged", "length_first"))
    page = deal((1, 16, 64, 256)) if layout == "paged" else 1
    keys = -(-keys // page) * page
    masks = {
        "decode": ("unmasked", "unmasked", "lengths", "lengths", "window", "boolean", "additive"),
        "prefill": ("causal", "causal", "causal", "causal", "unmasked", "window", "additive"),
    }.get(family, attention.MASKS)
    return Attention(
        family,
        requests,
        tokens or keys,
        deal(HEADS),
        keys,
        latent,
        rope,
        dtype=deal((BF16, BF16, BF16, BF16, FP16, FP16, FP32)),
        cache=cache,
        layout=layout,
        page=page,
        mask=deal(masks),
        spelling=deal(("matmul", "matmul", "sdpa", *attention.SPELLINGS)),
        head=deal((0, 0, 0, 0, 0, 0, 64, 128)),
    )


def _linear(deal: Dealer) -> Linear:
    dtype, spelling = deal((BF16, BF16, FP16, FP32)), deal(tuple(linear.SPELLINGS))
    bias = deal((False, False, True))
    return Linear("linear", deal(LINEAR_ROWS), *deal(WEIGHTS), dtype, spelling, bias)


def _drawn(deal: Dealer) -> Iterator[Program]:
    for family, (count, *_) in FAMILIES.items():
        yield from (_attention(deal, family) for _ in range(count))
    yield from (_linear(deal) for _ in LINEAR_ROWS)


def _fitted(program: Program) -> Program:
    while program.bytes() > MOST_BYTES or program.flops() > MOST_FLOPS[program.dtype]:
        program = program.halved()
    return program


def programs(seed: int) -> dict[str, Program]:
    """By name. The linears compile fastest, so they come last."""
    return {program.name: program for program in (*HARD, *map(_fitted, _drawn(Dealer(seed))))}
