"""FP8 caches with scales for blocks, as separate tensors or as fields of a record."""

import pytest
import torch

from tests.graphs import compile_and_run, error_against_eager
from tests.patterns.latent import NEG, TOLERANCE, B, H, positions, rewritten

pytestmark = pytest.mark.usefixtures("on_device")
BF16, FP8, E8M0 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu
C, R, SLOTS = 256, 64, 8


def attend(q, latent, rope, allowed=None):
    kv = torch.cat([latent.to(q.dtype), rope.to(q.dtype)], -1)
    kv = kv.flatten(1, -2)
    scores = (q @ kv.mT).float() * 0.1
    scores = scores if allowed is None else scores.masked_fill(~allowed, NEG)
    return scores.softmax(-1).to(q.dtype) @ kv[..., :C]


def by_blocks(codes, scales):
    return (codes.float().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def fp8(*shape):
    return (torch.randn(shape) * 30).to(FP8)


def floats(*shape):
    return (torch.rand(shape) + 0.2) / 30


def exponents(*shape):
    return torch.randint(120, 124, shape, dtype=torch.uint8)


def queries(dtype=BF16):
    return torch.randn(B, H, C + R, dtype=dtype)


def table():
    return torch.randperm(12)[:9].view(B, 3)


def in_place(f, *args, dtype=BF16, **keywords):
    result = rewritten(f, *args, dtype=dtype, **keywords)
    assert not result.report.rewrites[0].notes, result.report
    assert not {"index", "exp2", "cat"} & set(result.ops), result.ops
    (call,) = result.calls("attention")
    return call["latent_format"], call["rope_format"]


SPELLINGS = {
    "unflatten": (by_blocks, floats, "float"),
    "repeat_interleave": (
        lambda c, s: c.to(BF16) * s.repeat_interleave(C // s.shape[-1], -1),
        floats,
        "float",
    ),
    "indexing": (
        lambda c, s: c.float() * s[..., positions(C) // (C // s.shape[-1])],
        floats,
        "float",
    ),
    "exp2": (lambda c, s: by_blocks(c, (s.float() - 127).exp2()), exponents, "e8m0"),
    "shift": (lambda c, s: by_blocks(c, (s.int() << 23).view(torch.float32)), exponents, "e8m0"),
    "view": (lambda c, s: by_blocks(c, s.view(E8M0).float()), exponents, "e8m0"),
}


@pytest.mark.parametrize("name, block", zip(SPELLINGS, [128, 64, 32] * 2, strict=True))
@pytest.mark.parametrize("paged", [False, True])
def test_blocks_beside_a_bf16_rope_part(name, block, paged):
    dequantize, make_scales, kind = SPELLINGS[name]

    def f(q, codes, scales, rope, table):
        pages = table if paged else slice(B)
        return attend(q, dequantize(codes[pages], scales[pages]), rope[pages])

    pools = (
        fp8(12, SLOTS, C),
        make_scales(12, SLOTS, C // block),
        torch.randn(12, SLOTS, R).to(BF16),
    )
    assert in_place(f, queries(), *pools, table()) == (f"float8_e4m3fn/{kind}/{block}", "bfloat16")


@pytest.mark.parametrize("block", [32, 64])
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
def test_blocks_over_both_parts(block, dtype):
    def f(q, codes, scales, table):
        return attend(q, *by_blocks(codes[table], scales[table]).split([C, R], -1))

    args = queries(dtype), fp8(12, SLOTS, C + R), floats(12, SLOTS, (C + R) // block), table()
    assert in_place(f, *args, dtype=dtype) == (f"float8_e4m3fn/float/{block}",) * 2


def test_a_scale_for_each_token_beside_a_bf16_rope_part():
    def f(q, codes, scales, rope):
        return attend(q, codes.float() * scales, rope)

    args = queries(), fp8(B, 20, C), floats(B, 20, 1), torch.randn(B, 20, R).to(BF16)
    assert in_place(f, *args) == ("float8_e4m3fn/float/token", "bfloat16")


def records(*slots, blocks=2, spare=0):
    fields = (
        fp8(*slots, C),
        floats(*slots, blocks),
        torch.randn(*slots, R).to(BF16),
        fp8(*slots, spare),
    )
    return torch.cat([field.view(torch.uint8) for field in fields], -1)


def fields(found, blocks=2):
    codes, scales, rope = found[..., : C + 4 * blocks + 2 * R].split([C, 4 * blocks, 2 * R], -1)
    scales, rope = scales.contiguous().view(torch.float32), rope.contiguous().view(BF16)
    return by_blocks(codes.view(FP8), scales), rope


@pytest.mark.parametrize("codegen", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("way", ["dense", "paged", "gathered", "masked"])
def test_records_of_bytes(way, codegen):
    def f(q, pool, table, picks):
        if way == "gathered":
            return attend(q, *fields(pool.flatten(0, 1)[picks.clamp_min(0)]), picks[:, None] >= 0)
        mask = torch.zeros(B, 3 * SLOTS, dtype=torch.bool, device=q.device).scatter(
            1, picks.abs(), True
        )
        found = pool[:9].unflatten(0, (B, 3)) if way == "dense" else pool[table]
        return attend(q, *fields(found), mask[:, None] if way == "masked" else None)

    args = queries(), records(12, SLOTS), table(), torch.randint(-1, 3 * SLOTS, (B, 10))
    assert in_place(f, *args, codegen=codegen) == ("float8_e4m3fn/float/128", "bfloat16")


def test_one_scale_in_each_record():
    def f(q, pool, table):
        return attend(q, *fields(pool[table], blocks=1))

    found = in_place(f, queries(), records(12, SLOTS, blocks=1), table())
    assert found == ("float8_e4m3fn/float/token", "bfloat16")


LOOK_ALIKES = {
    "blocks of 16": lambda c, s: by_blocks(c, s.repeat(1, 1, 1, 4)),
    "interleaved blocks": lambda c, s: c.float() * s.repeat(1, 1, 1, C // 4),
    "a zero point": lambda c, s: by_blocks(c.float() - 3, s),
    "a division": lambda c, s: (c.float().unflatten(-1, (4, -1)) / (1 / s[..., None])).flatten(-2),
    "another exponent bias": lambda c, s: by_blocks(c, ((s * 99).byte().float() - 7).exp2()),
    "scales of the next slot": lambda c, s: by_blocks(c, s.roll(1, 2)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_dequantized_by_the_graph(name):
    def f(q, codes, scales, rope, table):
        return attend(q, LOOK_ALIKES[name](codes[table], scales[table]), rope[table])

    pools = fp8(12, SLOTS, C), floats(12, SLOTS, 4), torch.randn(12, SLOTS, R).to(BF16)
    assert rewritten(f, queries(), *pools, table(), dtype=BF16).report.rewrites[0].notes


def test_records_whose_fields_cannot_be_viewed_are_gathered_first():
    def f(q, pool, table):
        return attend(q, *fields(pool[table]))

    args = queries(), records(12, SLOTS, spare=1), table()
    result = compile_and_run(f, *args)
    assert result.report.rewrites[0].notes and result.ops["index"]
    assert error_against_eager(result.output, f, *args) < TOLERANCE[BF16]
