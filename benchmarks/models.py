"""`transformers` models: one decode step, and `generate`."""

import functools
import os
import re

import torch

from benchmarks import deepseek
from benchmarks.isolated import Contender, in_turn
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
SPARE_SLOTS = 32  # each timed step appends a token
# V2-Lite has 27 layers. All contenders share the GPU, so those with experts have fewer.
GENERATE_LAYERS = {"dense": 27, "MoE": 12, "grouped MoE": 12}
GENERATE_BATCH, CONTEXT, NEW_TOKENS = 16, 4096, 56
GENERATE_ROUNDS = 15
ATTENTION_KERNELS = ("attention_kernel", "combine_kernel", "schedule_kernel")


def prepare_step(backend, sizes, batch, length, device):
    model = deepseek.build("deepseek_v3", {**sizes, **SMALL_VOCABULARY}, 2, 2, device)
    held = length - SPARE_SLOTS
    cache = deepseek.filled_cache(model, batch, held, length)
    tokens = torch.randint(1, 1024, (batch, 1), device=device)
    mask = torch.ones(batch, length, dtype=torch.long, device=device)

    def step():
        return model(tokens, attention_mask=mask, past_key_values=cache).logits

    want, compiled = step(), torch.compile(step, backend=backend)
    deepseek.rewind(cache, held)
    deepseek.require_agreement(compiled(), want)
    if device == "cpu":
        return Contender(lambda: wall_microseconds(compiled, (), calls=2), lambda _: {})
    torch.cuda.empty_cache()
    figures = {"peak extra MB": peak_extra_bytes(compiled, ()) / 1e6}
    # One copy of the inputs will do: the weights alone outgrow L2.
    return Contender(lambda: graph_microseconds(compiled, [()]), lambda _: figures)


def prepare_generate(backend, kind, fp8):
    from transformers import CompileConfig

    layers = GENERATE_LAYERS[kind]
    dense_layers = layers if kind == "dense" else 1
    model = deepseek.build("deepseek_v2", deepseek.V2_LITE, layers, dense_layers, "cuda")
    if kind == "grouped MoE":
        deepseek.keep_experts_grouped(model)
    cache = deepseek.filled_cache(model, GENERATE_BATCH, CONTEXT - 1, CONTEXT + NEW_TOKENS, fp8)
    prompt = torch.randint(1, 1024, (GENERATE_BATCH, CONTEXT), device="cuda")
    settings = {"attention_mask": torch.ones_like(prompt), "past_key_values": cache}
    settings |= {"compile_config": CompileConfig(backend=backend), "do_sample": False}

    def generate(count, **more):
        deepseek.rewind(cache, CONTEXT - 1)
        return model.generate(prompt, max_new_tokens=count, **settings, **more)

    def second_logits(**more):  # the first token comes from the prompt's pass, never compiled
        return generate(2, output_logits=True, return_dict_in_generate=True, **more).logits[1]

    # A router may pick another expert after any rounding, so the typical request is compared.
    got, want = second_logits(), second_logits(disable_compile=True)
    typical = ((got - want).norm(dim=1) / want.norm(dim=1)).argsort()[GENERATE_BATCH // 2]
    deepseek.require_agreement(got[typical], want[typical], tolerance=0.1)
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
            attention = sum(t for name, t in each.items() if name.endswith(ATTENTION_KERNELS))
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


def _generate_jobs():
    for kind, layers in GENERATE_LAYERS.items():
        shape = f"{layers} layers, batch {GENERATE_BATCH}, context {CONTEXT}"
        contenders = [(name, backend, False) for name, backend in BACKENDS.items()]
        contenders += [(f"{OURS} FP8Cache", "mla_fx", True)] if kind == "dense" else []
        for name, backend, fp8 in contenders:
            job = functools.partial(prepare_generate, backend, kind, fp8)
            yield (f"generate, {kind}", shape, name), job


def rows(only=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    jobs = dict([*_step_jobs(device), *(_generate_jobs() if device == "cuda" else ())])
    jobs = {key: job for key, job in jobs.items() if re.search(only or "", key[0])}
    if not jobs:
        return
    notice(f"compiling {len(jobs)} models")
    yield from as_rows(in_turn(jobs))


def as_rows(results):
    found = {}
    for (group, shape, name), (microseconds, figures) in results.items():
        row = found.setdefault((group, shape), Row(group, shape, {}))
        row.microseconds[name] = microseconds
        row.figures_of[name] = figures
    return found.values()
