"""The sparse indexer beside Inductor and DeepGEMM, and its top-k beside `torch.topk`."""

import functools
import importlib.util
import re

import torch

from benchmarks.rows import OURS, Row, notice
from benchmarks.timing import cold_copies, graphs_in_turn, peak_extra_bytes, size_in_bytes
from mla_fx.ops.indexer import top_k

HEADS, WIDTH, PICKS = 64, 128, 2048
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
TOP_K_SHAPES = (2, 65536), (8, 131072), (64, 32768), (512, 16384)
# requests, tokens, keys, type
INDEXER_SHAPES = (
    (2, 1, 65536, BF16),
    (64, 1, 32768, BF16),
    (64, 1, 32768, FP8),
    (1, 4096, 4096, BF16),
    (1, 4096, 131072, BF16),
    (1, 4096, 131072, FP8),
)
MOST_SCORES = 1 << 31  # for Inductor, which stores those of each head
TOLERANCE = 1e-3  # FP8 tensor cores sum with few bits


def relevance(probes, keys, weights, ends, scales=None):
    scores = torch.einsum("bqhd,bkd->bqhk", probes.float(), keys.float()).relu()
    total = (scores * weights[..., None]).sum(2)
    total = total if scales is None else total * scales[:, None]
    key = torch.arange(keys.shape[1], device=keys.device)
    return total.masked_fill(key >= ends[..., None], -torch.inf)


def inputs(batch, tokens, length, dtype):
    torch.manual_seed(0)
    with torch.device("cuda"):
        probes, keys = torch.randn(batch, tokens, HEADS, WIDTH), torch.randn(batch, length, WIDTH)
        ends = (torch.arange(tokens, dtype=torch.int32) + length - tokens + 1).repeat(batch, 1)
        scales = [torch.rand(batch, length) + 0.5] if dtype == FP8 else []
        return probes.to(dtype), keys.to(dtype), torch.randn(batch, tokens, HEADS), ends, *scales


def by_deep_gemm(probes, keys, weights, ends, scales):
    import deep_gemm

    bounds = torch.zeros_like(ends[0]), ends[0]
    return deep_gemm.fp8_mqa_logits(probes[0], (keys[0], scales[0]), weights[0], *bounds, True)[
        None
    ]


def _compiled(batch, tokens, length, dtype):
    build = functools.partial(torch.compile, relevance, dynamic=False)
    found = {OURS: build(backend="mla_fx")}
    if dtype == FP8:
        found[f"{OURS}, fast"] = build(backend="mla_fx", options={"mla_fx.precision": "fast"})
    if batch * tokens * HEADS * length <= MOST_SCORES:
        found["Inductor"] = build()
    return found


def _warm(shape, name):
    _compiled(*shape)[name](*inputs(*shape))


def warm_up_jobs(only):
    shapes = INDEXER_SHAPES if re.search(only or "", "indexer") else ()
    return [functools.partial(_warm, shape, name) for shape in shapes for name in _compiled(*shape)]


def _check(name, fn, args):
    """On a few tokens, whose scores fit in memory."""
    probes, keys, weights, ends, *scales = args
    some = slice(None, None, 511)
    want = relevance(probes[:, some], keys, weights[:, some], ends[:, some], *scales)
    got, shown = fn(*args)[:, some], want.isfinite()
    error = (got - want)[shown].norm() / want[shown].norm()
    if not (torch.equal(got.isfinite(), shown) and error < TOLERANCE):
        raise AssertionError(f"{name} is wrong, with an error of {error:.2g}")


def _indexer_row(batch, tokens, length, dtype):
    torch.compiler.reset()
    args, contenders = inputs(batch, tokens, length, dtype), _compiled(batch, tokens, length, dtype)
    if dtype == FP8 and batch == 1:
        if importlib.util.find_spec("deep_gemm"):
            contenders["DeepGEMM"] = by_deep_gemm
        else:
            notice("DeepGEMM is not installed")
    for name, fn in contenders.items():
        _check(name, fn, args)
    times = graphs_in_turn(contenders, cold_copies(args) if tokens == 1 else [args])
    peak = peak_extra_bytes(lambda *args: top_k(contenders[OURS](*args), PICKS), args)
    figures = {"TFLOP/s": 2e-6 * HEADS * WIDTH * args[3].sum().item() / times[OURS]}
    figures["peak extra MB, with the top-k"] = peak / 1e6
    shape = f"{batch} x {tokens} tokens, {length} keys, {'FP8' if dtype == FP8 else 'bf16'}"
    return Row("indexer", shape, times, size_in_bytes(args) + 4 * batch * tokens * length, figures)


def _top_k_row(count, length):
    torch.manual_seed(0)
    x = torch.randn(count, length, device="cuda")
    contenders = {
        OURS: lambda x: top_k(x, PICKS),
        "torch.topk": lambda x: x.topk(PICKS),
        "torch.topk, unsorted": lambda x: x.topk(PICKS, sorted=False),
    }
    values = x.gather(1, top_k(x, PICKS)[1]).sort(descending=True).values
    if not torch.equal(values, x.topk(PICKS).values):
        raise AssertionError(f"the top-k of {count} x {length} is wrong")
    # The search takes more steps on some rows than on others, so each call gets new ones.
    copies = [(torch.randn_like(x),) for _ in range(8)]
    return Row("top-k", f"{count} x {length}", graphs_in_turn(contenders, copies))


def rows(only):
    for group, measure, shapes in (
        ("top-k", _top_k_row, TOP_K_SHAPES),
        ("indexer", _indexer_row, INDEXER_SHAPES),
    ):
        if re.search(only or "", group):
            yield from (measure(*shape) for shape in shapes)
