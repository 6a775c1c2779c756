"""What each executor is asked to compute."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.lowering.aiter import allow_list, installation, settings
from mla_fx.lowering.aiter.allow_list import Cell
from mla_fx.ops.attention import attention
from mla_fx.ops.linear import linear
from mla_fx.ops.policy import Policy, with_policy
from mla_fx.selfcheck import reference
from mla_fx.selfcheck.reference import LATENT, PAGE_SIZE, ROW, SCALE, Attention, relative_error

BF16_TOLERANCE = 2**-7  # the weights and the output are each rounded to bf16
FP8_TOLERANCE = 2**-4  # with FP8 queries AITER's matrix products are FP8, the weights included


class Case(NamedTuple):
    name: str
    error: Callable[[Policy, torch.device], float]  # runs it
    tolerance: float = BF16_TOLERANCE
    precision: str = "full"


def fp8_of(device: torch.device) -> torch.dtype:
    return allow_list.FP8_OF.get(installation.architecture(device) or "", torch.float8_e4m3fn)


def cases_for(executor: str, device: torch.device) -> list[Case]:
    fp8 = fp8_of(device)
    paged_fp8 = Attention(cache_dtype=fp8)
    cases = [
        Case("torch.compile, bf16 decode", _compiled),
        Case("paged FP8 decode", functools.partial(_attention, paged_fp8)),
    ]
    if executor != "torch" and device.type == "cuda":
        cases.append(Case("graph replay with new lengths", functools.partial(_replay, paged_fp8)))
    if executor == "aiter":
        return [*cases, *_aiter_cases(device, fp8)]
    drafts = Attention(tokens=3, lse=True)
    return [
        *cases,
        Case("causal bf16, 3 tokens", functools.partial(_attention, drafts)),
        Case(
            "causal FP8, 3 tokens", functools.partial(_attention, drafts._replace(cache_dtype=fp8))
        ),
        Case("MXFP4 linear, 256 rows", functools.partial(_linear, (256, 3072, 512), False)),
        Case("MXFP4 linear", functools.partial(_linear, (16, 256, 512), False)),
    ]


def shape_of(cell: Cell, fp8: torch.dtype) -> Attention:
    """An attention that reaches this cell of the allow-list."""
    types = (fp8 if name == "fp8" else torch.bfloat16 for name in (cell.queries, cell.cache))
    shape = Attention(cell.heads, cell.tokens or 9, *types, lse=cell.lse)  # type: ignore[arg-type, misc]
    if cell.mode == "persistent" and cell.cache == "bf16":
        return shape._replace(slots_each=settings.PERSISTENT_FROM_KEYS)
    return shape


def tolerance_of(cell: Cell) -> float:
    return FP8_TOLERANCE if cell.queries == "fp8" else BF16_TOLERANCE


def _aiter_cases(device: torch.device, fp8: torch.dtype) -> Iterator[Case]:
    """Every cell of the allow-list, and every row of the published settings."""
    arch = installation.architecture(device) or ""
    for cell in allow_list.cells(arch):
        yield Case(
            str(cell), functools.partial(_attention, shape_of(cell, fp8)), tolerance_of(cell)
        )
    yield Case("bf16 decode, NaN without keys", _nan_if_empty)
    yield Case("sparse FP8 decode", functools.partial(_sparse, Attention(cache_dtype=fp8)))
    paged_fp8 = Attention(cache_dtype=fp8)
    for requests, keys in (4, 2048), (32, 64), (64, 64), (80, 64):
        shape = paged_fp8._replace(lengths=(keys - 3,) * requests, slots_each=keys)
        yield Case(f"FP8 decode, {requests} x {keys} keys", functools.partial(_attention, shape))
    run = functools.partial(_attention, paged_fp8)
    yield Case("FP8 decode, queries quantized", run, FP8_TOLERANCE, "fast")
    if arch in allow_list.GEMM_ARCHS:
        for sizes in settings.GEMM:
            name = "MXFP4 linear, " + " x ".join(map(str, sizes))
            yield Case(name, functools.partial(_linear, sizes, True))


def _worst(errors: list[float]) -> float:
    return float(torch.tensor(errors).max())  # Python's max can lose a NaN


def _attention(shape: Attention, policy: Policy, device: torch.device) -> float:
    call, *wanted = reference.attention_problem(shape, device)
    results = attention(*with_policy(call, *policy))[: 1 + shape.lse]
    return _worst([relative_error(*pair) for pair in zip(results, wanted, strict=False)])


def _nan_if_empty(policy: Policy, device: torch.device) -> float:
    """AITER itself must make that NaN, of a query that is."""
    call, wanted, lse = reference.attention_problem(Attention(), device)
    out, _ = attention(*with_policy(call._replace(nan_if_empty=True), *policy))
    empty = lse.isinf().all(1)
    return (
        relative_error(out.cpu()[~empty], wanted[~empty])
        if out.cpu()[empty].isnan().all()
        else math.nan
    )


def _sparse(shape: Attention, policy: Policy, device: torch.device) -> float:
    """Every key is picked, in any order and among padding."""
    call, wanted, _ = reference.attention_problem(shape, device)
    picks = torch.rand(len(wanted), 2048).argsort().to(device) - 100
    return relative_error(attention(*with_policy(call._replace(indices=picks), *policy))[0], wanted)


def _linear(
    shape: tuple[int, int, int], rounded: bool, policy: Policy, device: torch.device
) -> float:
    call, wanted = reference.linear_problem(shape, rounded, device)
    return relative_error(linear(*with_policy(call, *policy)), wanted)


def _replay(shape: Attention, policy: Policy, device: torch.device) -> float:
    call, _, _ = reference.attention_problem(shape, device)
    attention(*with_policy(call, *policy))  # nothing can be compiled during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = attention(*with_policy(call, *policy))
    # The same number of pages, so that the new problem fits the captured tensors.
    other, wanted, _ = reference.attention_problem(
        shape._replace(lengths=shape.lengths[::-1]), device
    )
    for captured, new in zip(call, other, strict=True):
        if isinstance(captured, Tensor):
            captured.copy_(new)  # type: ignore[arg-type]
    graph.replay()
    return relative_error(out, wanted)


def _decode(q: Tensor, cache: Tensor) -> Tensor:
    return (q @ cache.mT * SCALE).softmax(-1) @ cache[..., :LATENT]


def _compiled(policy: Policy, device: torch.device) -> float:
    """Twice, since the second call reuses what the first has planned."""
    options = {"mla_fx.executor": policy.executor, "mla_fx.strict": True}
    compiled = torch.compile(_decode, backend="mla_fx", options=options)  # type: ignore[arg-type]
    errors = []
    for _ in range(2):
        q, cache = (torch.randn(3, size, ROW).bfloat16() for size in (16, 5 * PAGE_SIZE))
        wanted = [
            reference.attend(rows[None], keys)[0] for rows, keys in zip(q, cache, strict=True)
        ]
        errors.append(relative_error(compiled(q.to(device), cache.to(device)), torch.cat(wanted)))
    return _worst(errors)
