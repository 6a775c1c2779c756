"""Gives each factor of an attention its place among the op's arguments."""

import math
from collections import Counter
from dataclasses import dataclass

from mla_fx.algebra.products import Factor, Power
from mla_fx.algebra.reads import Refusal
from mla_fx.formats import FP8_BLOCKS, FP8_TYPES
from mla_fx.patterns.attention.cache import Cache
from mla_fx.patterns.attention.operands import Operands


@dataclass(frozen=True)
class Scales:
    scores: Factor  # varies over rows at most
    latent: Factor  # dequantizes the latent, as key and as value
    rope: Factor
    latent_query: Factor  # what the two products do not share goes into their queries
    rope_query: Factor
    output: Factor


def _common(a: Factor, b: Factor) -> Factor:
    return Factor(1.0, tuple((Counter(a.powers) & Counter(b.powers)).elements()))


def _without(a: Factor, b: Factor) -> Factor:
    return Factor(
        a.constant / b.constant, tuple((Counter(a.powers) - Counter(b.powers)).elements())
    )


def _per_token(cache: Cache) -> Factor:
    stored = (*cache.paging.page, *cache.slot) if cache.paging else (*cache.batch, *cache.key)
    per_token = cache.factor.partition((*cache.key, *(cache.paging.page if cache.paging else ())))[
        0
    ]
    if not set(per_token.axes) <= set(stored):
        raise Refusal(
            "scores or weights are multiplied by something that varies over both queries and keys; "
            "express a mask with masked_fill or an additive bias"
        )
    if per_token.powers and cache.packed:
        raise Refusal("the cache has scales for blocks, and a further one for each token")
    return per_token


def _for_the_tensor(powers: tuple[Power, ...]) -> Factor:
    return Factor(1.0, tuple(power for power in powers if not power.axes))


def place_factors(operands: Operands, after: Factor) -> Scales:
    """`after` multiplies the output."""
    keys, values = operands.latent.cache, operands.values
    latent = _per_token(keys)
    if Counter(latent.powers) != Counter(_per_token(values).powers):
        raise Refusal(
            "the latent has one scale for each token as a key and another as a value; dequantize "
            "it once"
        )
    if not latent.powers and keys.data.dtype in FP8_TYPES and not keys.packed:
        latent = _for_the_tensor(_common(keys.factor, values.factor).powers)
    output = after * _without(values.factor, latent)
    first = operands.latent.query.factor * _without(keys.factor, latent)
    if not math.isfinite(first.constant) or first.constant == 0:
        raise Refusal(f"the scores are scaled by {first.constant}")
    if operands.rope is None:
        return Scales(first, latent, Factor(), Factor(), Factor(), output)
    cache = operands.rope.cache
    rope = _per_token(cache)
    is_one_block = cache.data.dtype in FP8_TYPES and cache.feature.extent in FP8_BLOCKS
    if keys.packed and rope.powers and not is_one_block:
        raise Refusal("the latent has scales for blocks, and the rope part one for each token")
    if not rope.powers and not latent.axes and cache.data.dtype == keys.data.dtype:
        rope = _common(cache.factor, latent)
    second = operands.rope.query.factor * _without(cache.factor, rope)
    scores = Factor(first.constant) * _common(first, second)
    rest = _without(second, scores)
    if math.isclose(rest.constant, 1.0, rel_tol=1e-7):
        rest = Factor(1.0, rest.powers)
    if not rope.powers and not rest.axes and cache.data.dtype in FP8_TYPES and not keys.packed:
        rope, rest = rest, Factor()
    return Scales(scores, latent, rope, _without(first, scores), rest, output)
