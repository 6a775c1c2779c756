"""The eager ops on the installed Triton, with the Gluon kernels on and off.

The group "ops" needs no Inductor, so it runs on any Triton release beside any torch.
"""

import contextlib
import functools
import os
import re
import unittest.mock

import torch

from benchmarks import attention, linear
from benchmarks import attention_flashinfer as flashinfer
from benchmarks import attention_models as models
from benchmarks.attention_models import LATENT, SCALE
from benchmarks.rows import OURS, Row
from benchmarks.timing import cold_copies, graph_microseconds, graphs_in_turn, wall_microseconds
from mla_fx.lowering.registry import planned
from mla_fx.ops import mla_attention, mxfp4_linear
from mla_fx.selfcheck.timing import DECODES

GROUPS = "ops", "ops beside Inductor"
BY_THE_CLOCK = "eager call, wall clock"
PAGE_SIZE = 64

_BF16 = models.decode, models.decode_inputs
_FP8 = models.decode_fp8, models.fp8_inputs
_MXFP4 = models.decode_mxfp4, models.mxfp4_inputs
# The plain PyTorch of each row, what makes its inputs, and their sizes.
WORK = {
    "16 heads, 32 x 1024": (*_BF16, (16, 32, 1024)),
    "16 heads, 64 x 8192": (*_BF16, (16, 64, 8192)),
    "16 heads, 64 x 8192, FP8": (*_FP8, (16, 64, 8192)),
    "16 heads, 64 x 8192, MXFP4": (*_MXFP4, (16, 64, 8192)),
    "128 heads, 64 x 4096": (*_BF16, (128, 64, 4096)),
    "128 heads, 64 x 4096, FP8": (*_FP8, (128, 64, 4096)),
    "causal, 4 x 512 tokens of 4096": (models.prefill, models.prefill_inputs, (4, 512, 4096)),
    "linear 16 x 2112 x 7168": (linear.by_table, linear.inputs, (16, 2112, 7168)),
    "linear 64 x 7168 x 2048": (linear.by_table, linear.inputs, (64, 7168, 2048)),
    "linear 1 x 7168 x 16384": (linear.by_table, linear.inputs, (1, 7168, 16384)),
    "linear 48 x 4096 x 14336": (linear.by_table, linear.inputs, (48, 4096, 14336)),
    "linear 256 x 10240 x 8192": (linear.by_table, linear.inputs, (256, 10240, 8192)),
}


def _inputs(shape):
    _, inputs, sizes = WORK[shape]
    torch.manual_seed(0)
    with torch.device("cuda"):
        return inputs(*sizes)


def _op(shape, args):
    """The op as a function of the plain program's arguments."""
    if WORK[shape][0] is linear.by_table:
        return lambda x, codes, scales, _: mxfp4_linear(x, codes, scales)
    requests, keys, _ = args[1].shape
    tokens, pages = args[0].shape[1:-2].numel(), keys // PAGE_SIZE
    numbers = functools.partial(torch.arange, dtype=torch.int32, device="cuda")
    indices = (
        numbers(requests + 1) * tokens,
        numbers(requests + 1) * pages,
        numbers(requests * pages),
    )

    def paged(x):
        parts = x.view(-1, PAGE_SIZE, x.shape[-1])
        return parts.tensor_split([x.shape[-1] * LATENT // models.WIDTH], -1)

    def run(q, kv, scale=None, table=None):
        queries = q.flatten(0, -3).tensor_split([LATENT], -1)
        kv_scale = scale if table is None else paged(scale)
        out = mla_attention(
            *queries, *paged(kv), *indices, scale=SCALE, kv_scale=kv_scale, causal=tokens > 1
        )
        return out.view(*q.shape[:-1], LATENT)

    return run


@contextlib.contextmanager
def _gluon(setting):
    with unittest.mock.patch.dict(os.environ, MLA_FX_GLUON=setting):
        planned.cache_clear()  # plans have read the setting
        yield


def _stock(shape):
    """Inductor gets the fastest of a linear's spellings."""
    model = WORK[shape][0]
    spellings = linear.SPELLINGS if model is linear.by_table else [model]
    return [torch.compile(spelling, dynamic=False) for spelling in spellings]


def _warm(shape, gluon):
    args = _inputs(shape)
    if gluon is None:
        for stock in _stock(shape):
            stock(*args)
    else:
        with _gluon(gluon):
            _op(shape, args)(*args)


def _group(only):
    """The larger group holds the smaller."""
    return next((group for group in reversed(GROUPS) if re.search(only or "", group)), None)


def warm_up_jobs(only):
    settings = {None: [], GROUPS[0]: ["0", "1"], GROUPS[1]: [None, "0", "1"]}[_group(only)]
    return [functools.partial(_warm, shape, gluon) for gluon in settings for shape in WORK]


def _measure(group, shape):
    torch.compiler.reset()
    args = _inputs(shape)
    op, eager, copies = _op(shape, args), WORK[shape][0](*args), cold_copies(args)

    def checked(fn):
        if not attention.distance(fn(*args), eager) < attention.TOLERANCE:
            raise AssertionError(f"{fn} is wrong in {shape}")
        return fn

    times = {}
    for name, gluon in (OURS, "1"), (f"{OURS}, portable", "0"):
        with _gluon(gluon):
            times[name] = graph_microseconds(checked(op), copies)
    if group == GROUPS[1]:
        stock = dict(enumerate(map(checked, _stock(shape))))
        times["Inductor"] = min(graphs_in_turn(stock, copies).values())
    return Row(group, shape, times)


def _by_the_clock():
    """The smallest decode. Both get their views and index tensors beforehand."""
    with torch.device("cuda"):
        q, kv = models.decode_inputs(*DECODES[0])
        steps = torch.arange(len(q) + 1, dtype=torch.int32)
    pages, table, lengths = models.as_pages(models.decode, PAGE_SIZE, q, kv)
    parts = *q.tensor_split([LATENT], -1), *pages.tensor_split([LATENT], -1)
    indices = {"qo_indptr": steps, "kv_indptr": steps * table.shape[1]}
    indices |= {"kv_indices": table.flatten(), "kv_lens": lengths}
    contenders = {OURS: functools.partial(mla_attention, **indices, scale=SCALE)}
    if flashinfer.installed():
        contenders["FlashInfer"] = flashinfer.planned(q, pages, table, lengths).run
    for name, fn in contenders.items():
        if not attention.distance(fn(*parts), models.decode(q, kv)) < attention.TOLERANCE:
            raise AssertionError(f"{name} is wrong in {BY_THE_CLOCK}")
    times = {name: wall_microseconds(fn, parts) for name, fn in contenders.items()}
    return Row(BY_THE_CLOCK, "{} heads, {} x {}".format(*DECODES[0]), times)


def rows(only):
    if group := _group(only):
        yield from (_measure(group, shape) for shape in WORK)
    if re.search(only or "", BY_THE_CLOCK):
        yield _by_the_clock()
