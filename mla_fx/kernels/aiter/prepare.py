"""The kernel before AITER: joins, scales and quantizes the queries, and lists the keys."""

import triton
import triton.language as tl

from mla_fx.kernels.aiter.arguments import (
    EMPTY,
    LATENT,
    ROPE,
    ROW,
    SPOILT,
    STRAY,
    Arguments,
    Given,
    Made,
    Sizes,
)
from mla_fx.kernels.aiter.lists import (
    keys_before_a_bad_page,
    locate,
    read_list,
    walk_masked_keys,
    write_list,
)
from mla_fx.kernels.aiter.queries import (
    encode,
    largest_finite,
    read_queries,
    read_scales,
    write_scales,
)

TICKETS, MEASURED, WAITED, LARGEST, COUNTERS = map(tl.constexpr, range(5))


@triton.jit
def prepare_kernel(ptr: Given, stride: Given, size: Sizes, made: Made, v: tl.constexpr) -> None:
    """A dynamic scale and a masked list depend on what other CTAs read.

    The grid is then twice as large: the first half to start measures, and the second waits for it.
    That cannot deadlock, since a CTA only waits for ones that are running.
    """
    a = Arguments(ptr, stride, size, made)
    if made.counters is None:
        _prepare(a, tl.program_id(0), None, v)
    else:
        ctas = size.lists * size.parts
        ticket = tl.atomic_add(made.counters + TICKETS, 1, sem="relaxed")
        if ticket < ctas:
            _measure(a, ticket, v)
            tl.debug_barrier()
            tl.atomic_add(made.counters + MEASURED, 1, sem="release")
        else:
            while tl.atomic_add(made.counters + MEASURED, 0, sem="relaxed") < ctas:
                pass
            tl.atomic_max(made.counters + MEASURED, 0, sem="acquire")
            largest = tl.atomic_add(made.counters + LARGEST, 0, sem="relaxed")
            if tl.atomic_add(made.counters + WAITED, 1, sem="acq_rel") == ctas - 1:
                tl.store(made.counters + tl.arange(0, COUNTERS), 0)
            _prepare(a, ticket - ctas, largest.to(tl.float32, bitcast=True), v)


@triton.jit
def _measure(a: Arguments, cta: tl.tensor, v: tl.constexpr) -> None:
    number, part = cta // a.size.parts, cta % a.size.parts
    if v.masked:
        tl.store(a.made.counts + cta, walk_masked_keys(a, read_list(a, number, v), part, None, v))
    if v.quantizes:
        scales, tokens = read_scales(a, v), a.size.tokens_each
        base, largest = part * v.rows, tl.zeros([], tl.float32)
        while base < tokens * v.padded_heads:
            row = base + tl.arange(0, v.rows)
            latent, rope = read_queries(a, scales, row, number * tokens, tokens, v)
            largest = tl.maximum(largest, tl.maximum(largest_finite(latent), largest_finite(rope)))
            base += a.size.parts * v.rows
        # As integers, sizes keep their order.
        tl.atomic_max(a.made.counters + LARGEST, largest.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def _prepare(a: Arguments, cta: tl.tensor, largest: tl.tensor, v: tl.constexpr) -> None:
    number, part = cta // a.size.parts, cta % a.size.parts
    scales, unit = read_scales(a, v), 1.0
    if v.quantizes:
        unit = tl.maximum(largest / (448.0 if v.element == "float8_e4m3fn" else 240.0), 2.0**-60)
    if cta == 0:
        write_scales(a, scales, unit, v)

    tokens = a.size.tokens_each
    first_token, first_place = number * tokens, number * tokens
    if a.made.kv_indices is not None:
        own = read_list(a, number, v)
        at = locate(a, own, number, part, v)
        write_list(a, own, at, number, part, v)
        first_token, first_place, tokens = own.first_token, at.first_token, at.tokens
        good_keys = number * 0
        if part * v.rows < tokens * v.padded_heads:
            good_keys = keys_before_a_bad_page(a, own, number, v)

    base = part * v.rows
    while base < tokens * v.padded_heads:
        row = base + tl.arange(0, v.rows)
        token, head = row // v.padded_heads, row % v.padded_heads
        latent, rope = read_queries(a, scales, row, first_token, tokens, v)
        if v.quantizes:
            latent, rope = latent * (1 / unit), rope * (1 / unit)
        place = first_place + token
        if a.made.kv_indices is not None:
            # Queries move forward by their list's padding, which the causal mask then hides.
            padding = tl.maximum(tokens - at.length, 0)
            place += tl.where(token < padding, tokens, 0) - padding
            seen = at.length - (tokens - 1 - token)
            outcome = tl.where(at.fits & (seen <= good_keys), place, SPOILT)
            outcome = tl.where(seen > 0, outcome, EMPTY)
            if a.made.places is None:  # every such result is NaN, which AITER then makes itself
                rope = tl.where(outcome[:, None] < 0, float("nan"), rope)
            else:
                outcome = tl.where(own.stray, STRAY, outcome)
                tl.store(
                    a.made.places + first_token + token, outcome, (token < tokens) & (head == 0)
                )
        first = a.made.q + (place * v.padded_heads + head)[:, None] * ROW
        inside = (token < tokens)[:, None]
        tl.store(first + tl.arange(0, LATENT)[None, :], encode(latent, v.element), inside)
        tl.store(first + LATENT + tl.arange(0, ROPE)[None, :], encode(rope, v.element), inside)
        base += a.size.parts * v.rows
