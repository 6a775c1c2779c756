"""Latent attention written in plain PyTorch: decode, quantized and paged caches, and prefill."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

import mla_fx  # noqa: F401 (registers the backend)
from benchmarks import attention_flashinfer as flashinfer
from benchmarks import attention_flashmla as flashmla
from benchmarks import attention_models as models
from benchmarks.rows import OURS, Row, notice
from benchmarks.timing import (
    cold_copies,
    graph_microseconds,
    peak_extra_bytes,
    size_in_bytes,
    wall_microseconds,
)
from mla_fx.selfcheck.timing import DECODES, WIDE_DECODE

TOLERANCE = 2e-2
EXACT_REQUESTS = 2  # that are also worked out in float64
ALL_PEERS = ("eager", "Inductor", "FlashInfer")
LIBRARIES = {"FlashInfer": flashinfer, "FlashMLA": flashmla}
ON_FP8 = "FlashInfer on FP8"


class Case(NamedTuple):
    group: str
    shape: str
    model: Callable
    inputs: Callable
    sizes: tuple
    peers: tuple = ALL_PEERS
    twin: "Case | None" = None  # our own speed on an easier form of the same work
    bytes_read: int | None = None  # where that is only a part of the inputs


def decode_cases(group, shapes, model=models.decode, inputs=models.decode_inputs, peers=ALL_PEERS):
    for sizes in shapes:
        yield Case(group, "{} heads, {} x {}".format(*sizes), model, inputs, sizes, peers)


def sparse_cases():
    two = [(128, 64, 1, 32768), (64, 8, 1, 131072)]  # heads, batch, tokens, length
    prompt, drafts = (128, 1, 512, 16384), (128, 128, 2, 8192)
    for group, model, inputs, third, peers in (
        ("top-k mask", models.top_k_masked, models.relevance_inputs, prompt, ("FlashMLA",)),
        ("gathered", models.gathered, models.gathered_inputs, prompt, tuple(LIBRARIES)),
        ("records", models.gathered_records, models.record_inputs, drafts, ("FlashMLA",)),
    ):
        for sizes in *two, third:
            heads, batch, tokens, length = sizes
            rows = batch * (tokens * heads + min(tokens * models.PICKS, length))
            shape = "{} heads, {} x {} of {}".format(*sizes)
            row_bytes = 656 if group == "records" else 2 * models.WIDTH
            yield Case(
                f"sparse, {group}", shape, model, inputs, sizes, peers, None, rows * row_bytes
            )


def cases():
    both = (*ALL_PEERS, "FlashMLA")
    yield from decode_cases("decode bf16", DECODES, peers=both)
    fp8 = models.decode_fp8, models.fp8_inputs
    yield from decode_cases("decode FP8", DECODES, *fp8, peers=(*ALL_PEERS, ON_FP8))
    yield from decode_cases("decode MXFP4", DECODES, models.decode_mxfp4, models.mxfp4_inputs)
    many = [WIDE_DECODE, (128, 8, 32768), (64, 32, 8192)]
    yield from decode_cases("decode, many heads", many, peers=both)
    yield from decode_cases("decode FP8, many heads", many[:1], *fp8, peers=("FlashMLA", ON_FP8))
    for sizes in (1, 1024, 1024), (4, 512, 4096), (16, 64, 2048), (64, 4, 4096):
        shape = "{} x {} new tokens of {}".format(*sizes)
        yield Case("prefill", shape, models.prefill, models.prefill_inputs, sizes, both)
    yield from sparse_cases()

    paged = models.decode_paged, models.paged_inputs
    contiguous = next(decode_cases("contiguous", [(16, 64, 8192)]))
    for page_size in 1, 16, 64:
        shape, sizes = f"64 x 8192, pages of {page_size}", (page_size, [8192] * 64)
        yield Case("decode, paged", shape, *paged, sizes, twin=contiguous)
    equal = Case("equal lengths", "", *paged, (64, [2032] * 64))
    sizes = 64, [65536] + [1024] * 63
    yield Case("decode, ragged", "65536 and 63 x 1024", *paged, sizes, twin=equal)

    longer = [(16, 8, length) for length in (8192, 32768, 131072)]
    yield from decode_cases("decode, growing length", longer, peers=("FlashInfer",))
    # These had no part in fitting the launch rules.
    untuned = [(16, 100, 3008), (20, 48, 2048), (64, 7, 20032)]
    yield from decode_cases("decode, untuned shapes", untuned, peers=("FlashInfer",))
    yield from decode_cases("decode, wall clock", DECODES[:1])


def chosen(only):
    return [case for case in cases() if re.search(only or "", case.group)]


def inputs_of(case):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return case.inputs(*case.sizes)


def compiled(case, backend):
    options = {"mla_fx.strict": True} if backend == "mla_fx" else None
    return torch.compile(case.model, backend=backend, dynamic=False, options=options)


def warm(case, backend):
    torch.compiler.reset()
    compiled(case, backend)(*inputs_of(case))
    torch.cuda.empty_cache()


def warm_up_jobs(only):
    found = chosen(only)
    jobs = [flashinfer.warm_up] if found and flashinfer.installed() else []  # the longest first
    jobs += [functools.partial(warm, c, "inductor") for c in found if "Inductor" in c.peers]
    found += [case.twin for case in found if case.twin]
    return jobs + [functools.partial(warm, case, "mla_fx") for case in found]


def exact_answer(case, args):
    first = [x[:EXACT_REQUESTS] if x.dim() > 1 else x for x in args]
    if case.model is models.decode_paged:
        first[1], first[3] = args[1], args[3][:EXACT_REQUESTS]
    return case.model(*[x.double() if x.dtype == torch.bfloat16 else x for x in first])


def distance(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def measure(case):
    torch.compiler.reset()
    args = inputs_of(case)
    eager, exact = case.model(*args), exact_answer(case, args)
    contenders = {OURS: compiled(case, "mla_fx"), "eager": case.model}
    contenders["Inductor"] = compiled(case, "inductor")
    copies = cold_copies(args, case.bytes_read)
    times, errors = {}, {"eager": distance(eager[:EXACT_REQUESTS], exact)}
    for name in OURS, *case.peers:
        if name in contenders:
            fn = contenders[name]
        elif name == ON_FP8 and not flashinfer.on_hopper():
            continue
        elif (library := LIBRARIES[name.split()[0]]).installed():
            # They come last, so their inputs can replace the others'.
            settings = {"keeps_fp8": True} if name == ON_FP8 else {}
            fn, own_args = library.contender(case.model, *args, **settings)
            del copies
            copies = cold_copies(own_args, case.bytes_read)
        else:
            continue
        answer = fn(*copies[0])
        errors[name] = distance(answer[:EXACT_REQUESTS], exact)
        if not (errors[name] < TOLERANCE and distance(answer, eager) < TOLERANCE):
            raise AssertionError(f"{name} is wrong in {case.group}, {case.shape}")
        if "wall clock" in case.group:
            times[name] = wall_microseconds(fn, copies[0])
        else:
            times[name] = graph_microseconds(fn, copies)
    if case.model in (models.decode_fp8, models.decode_mxfp4):
        times = {f"{name} on bf16" if name in LIBRARIES else name: t for name, t in times.items()}
    peak = peak_extra_bytes(contenders[OURS], args)
    figures = {"error": errors[OURS], "eager's error": errors["eager"], "peak extra MB": peak / 1e6}
    figures["peak, % of the cache"] = 100 * peak / size_in_bytes(args[1:])
    return Row(
        case.group, case.shape, times, case.bytes_read or size_in_bytes((args, eager)), figures
    )


def rows(only):
    found = chosen(only)
    for name, library in LIBRARIES.items():
        if found and not library.installed():
            notice(f"{name} is skipped: pip install {library.PACKAGE}")
    twin_times = {}
    for case in found:
        row = measure(case)
        if twin := case.twin:
            if twin.group not in twin_times:
                twin_times[twin.group] = measure(twin._replace(peers=())).microseconds[OURS]
            row.microseconds[f"{OURS}, {twin.group}"] = twin_times[twin.group]
        yield row
