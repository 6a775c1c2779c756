"""`transformers` models: one decode step, and `generate`."""

import functools
import math
import os
import re

import torch
import transformers
from packaging.version import Version

from benchmarks import deepseek
from benchmarks.isolated import Contender, in_turn, one_at_a_time
from benchmarks.rows import OURS, Row, notice
from benchmarks.timing import (
    graph_microseconds,
    kernel_microseconds,
    peak_extra_bytes,
    seconds,
    wall_microseconds,
)

BACKENDS = {OURS: "mla_fx", "Inductor": "inductor"}
SMALL_VOCABULARY = {"vocab_size": 1024}  # a step's rows are about the layers
STEPS = {
    "cuda": [
        (deepseek.V2_LITE, 1, 8192),
        (deepseek.V2_LITE, 32, 4096),
        ({**deepseek.V3, "num_key_value_heads": 128}, 8, 4096),
    ],
    "cpu": [({**deepseek.V2_LITE, "hidden_size": 512, "intermediate_size": 2048}, 2, 2048)],
}
SPARSE_LENGTHS = 8192, 65536, 131072  # Inductor takes only the second
SPARE_SLOTS = 32  # each timed step appends a token
GENERATE_LAYERS = 27  # as V2-Lite, but all dense
GENERATE_BATCH, CONTEXT, NEW_TOKENS = 16, 4096, 56
GENERATE_ROUNDS = 15
ATTENTION_KERNELS = ("attention_kernel", "combine_kernel", "schedule_kernel")


def _in_attention(times):
    return sum(time for name, time in times.items() if name.endswith(ATTENTION_KERNELS))


def prepare_step(backend, sizes, batch, length, device, family="deepseek_v3"):
    model = deepseek.build(family, {**sizes, **SMALL_VOCABULARY}, 2, 2, device)
    held = length - SPARE_SLOTS
    cache = deepseek.filled_cache(model, batch, held, length)
    tokens = torch.randint(1, 1024, (batch, 1), device=device)
    mask = torch.ones(batch, length, dtype=torch.long, device=device)

    def step():
        return model(tokens, attention_mask=mask, past_key_values=cache).logits

    compiled, figures = torch.compile(step, backend=backend), {}
    compiled()
    torch.cuda.empty_cache()

    def from_the_start(function):
        deepseek.rewind(cache, held)
        return function()

    def microseconds():
        # Rounding swaps picks at the edge of a top-k, so the check shows fewer keys than it picks.
        mask.bernoulli_(min(getattr(model.config, "index_topk", math.inf) / length * 0.8, 1))
        deepseek.require_agreement(*map(from_the_start, (compiled, step)))
        mask.fill_(1)
        if device == "cpu":
            return wall_microseconds(compiled, (), calls=2)
        torch.cuda.empty_cache()
        figures["peak extra MB"] = peak_extra_bytes(compiled, ()) / 1e6
        if backend == "mla_fx":
            figures["in attention"] = _in_attention(kernel_microseconds(compiled, calls=4))
        # One copy of the inputs will do: the weights alone outgrow L2.
        return graph_microseconds(compiled, [()])

    return Contender(microseconds, lambda _: figures)


def prepare_generate(backend, fp8):
    from transformers import CompileConfig

    layers = GENERATE_LAYERS
    model = deepseek.build("deepseek_v2", deepseek.V2_LITE, layers, layers, "cuda")
    cache = deepseek.filled_cache(model, GENERATE_BATCH, CONTEXT - 1, CONTEXT + NEW_TOKENS, fp8)
    prompt = torch.randint(1, 1024, (GENERATE_BATCH, CONTEXT), device="cuda")
    settings = {"attention_mask": torch.ones_like(prompt), "past_key_values": cache}
    settings |= {"compile_config": CompileConfig(backend=backend), "do_sample": False}

    def generate(count, **more):
        deepseek.rewind(cache, CONTEXT - 1)
        return model.generate(prompt, max_new_tokens=count, **settings, **more)

    def second_logits(**more):  # the first token comes from the prompt's pass, never compiled
        return generate(2, output_logits=True, return_dict_in_generate=True, **more).logits[1]

    deepseek.require_agreement(second_logits(), second_logits(disable_compile=True), tolerance=0.1)
    generate(6)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()

    # The host takes a quarter of a step or more, so all contenders get the same core.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    def step_microseconds():
        """Without what `generate` spends before its first compiled step."""
        short, long = (seconds(lambda n=n: generate(n)) for n in (4, NEW_TOKENS))
        return (long - short) / (NEW_TOKENS - 4) * 1e6

    def describe(step):
        figures = {
            "tokens/s": GENERATE_BATCH / step * 1e6,
            "peak MB": torch.cuda.max_memory_reserved() / 1e6,  # with the CUDA graphs' pool
            "cache MB": deepseek.cache_bytes(cache) / 1e6,
        }
        if backend == "mla_fx":
            short, long = (kernel_microseconds(lambda n=n: generate(n)) for n in (2, 10))
            each = {name: time / 8 for name, time in (long - short).items()}
            attention = _in_attention(each)
            figures |= {
                "in attention": attention,
                "in other kernels": sum(each.values()) - attention,
            }
        return figures

    return Contender(step_microseconds, describe, GENERATE_ROUNDS)


def _step_jobs(device):
    for sizes, batch, length in STEPS[device]:
        shape = f"{sizes['num_attention_heads']} heads, batch {batch}, length {length}"
        for name, backend in BACKENDS.items():
            job = functools.partial(prepare_step, backend, sizes, batch, length, device)
            yield ("transformers step", shape, name), job


def _sparse_jobs():
    if Version(transformers.__version__).release[:2] != (5, 18):
        notice("the sparse steps are skipped: they fill the caches of transformers 5.18")
        return
    for length in SPARSE_LENGTHS:
        for name, backend in BACKENDS.items():
            job = functools.partial(prepare_step, backend, {}, 2, length, "cuda", "deepseek_v32")
            if name == OURS or length == SPARSE_LENGTHS[1]:
                yield ("sparse step", f"batch 2, length {length}", name), job


def _generate_jobs():
    shape = f"{GENERATE_LAYERS} layers, batch {GENERATE_BATCH}, context {CONTEXT}"
    contenders = [(name, backend, False) for name, backend in BACKENDS.items()]
    for name, backend, fp8 in [*contenders, (f"{OURS} FP8Cache", "mla_fx", True)]:
        yield ("generate, dense", shape, name), functools.partial(prepare_generate, backend, fp8)


def rows(only=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_a_gpu = device == "cuda"
    for jobs, run in (
        (_step_jobs(device), one_at_a_time),
        (_sparse_jobs() if on_a_gpu else (), one_at_a_time),
        (_generate_jobs() if on_a_gpu else (), in_turn),
    ):
        if chosen := {key: job for key, job in jobs if re.search(only or "", key[0])}:
            notice(f"compiling {len(chosen)} models")
            yield from as_rows(run(chosen))


def as_rows(results):
    found = {}
    for (group, shape, name), (microseconds, figures) in results.items():
        row = found.setdefault((group, shape), Row(group, shape, {}))
        row.microseconds[name] = microseconds
        row.figures_of[name] = figures
    return found.values()
