"""`generate` on unmodified `transformers` models gives eager's tokens, through the fused op."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import transformers

import mla_fx
from mla_fx import backend
from tests.graphs import compile_and_run, error_against_eager, inductor
from tests.models.families import CACHE, FAMILIES, left_padded, small_model


@contextlib.contextmanager
def recorded(codegen):
    """The report of each graph that is compiled."""
    reports, rewrite_graph = [], backend.rewrite_graph

    def recording(*args):
        reports.append(rewrite_graph(*args))
        return reports[-1]

    with (
        mock.patch.object(backend, "rewrite_graph", recording),
        torch._functorch.config.patch(enable_autograd_cache=False),
        inductor(codegen),
    ):
        yield reports


def compile_config():
    config = transformers.CompileConfig(backend="mla_fx")
    config._compile_all_devices = True  # otherwise only on a GPU
    return config


def generate(model, prompt, count=6, **settings):
    torch.manual_seed(1)
    prompt = {name: tensor.to(model.device) for name, tensor in prompt.items()}
    return model.generate(**prompt, max_new_tokens=count, **settings)


def assert_fused(reports, device):
    rewrites = [rewrite for report in reports for rewrite in report.rewrites]
    assert rewrites, [report.misses for report in reports]
    assert {r.executor for r in rewrites} == {"torch" if device == "cpu" else "triton"}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep
def test_greedy_tokens_of_every_family(family, device):
    model, prompt = small_model(family).to(device), left_padded()
    want = generate(model, prompt, cache_implementation="static", disable_compile=True)
    with recorded(codegen=device != "cpu" or family == "deepseek_v3") as reports:
        if family == "kimi_linear":  # transformers does not compile its hybrid cache by itself
            model.compile(backend="mla_fx")
            got = generate(model, prompt)
        else:
            got = generate(
                model, prompt, cache_implementation="static", compile_config=compile_config()
            )
    assert torch.equal(got, want)
    assert_fused(reports, device)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_bf16_step_does_not_read_the_empty_slots(attention, device):
    model = small_model("deepseek_v3", torch.bfloat16, attention, first_k_dense_replace=2)
    model, cache = model.to(device), transformers.StaticCache(model.config, 200)
    model(torch.randint(128, (2, 30), device=device), **{CACHE: cache})

    def step(token, cache):
        return model(token, **{CACHE: cache}).logits

    token, poisoned = torch.randint(128, (2, 1), device=device), copy.deepcopy(cache)
    for layer in poisoned.layers:
        layer.keys[:, :, 30:] = torch.nan
    assert (
        error_against_eager(compile_and_run(step, token, poisoned).output, step, token, cache)
        < 4e-2
    )


SETTINGS = {
    "dynamic cache": {},
    "sampling": {"do_sample": True, "top_k": 20},
    "beam search": {"num_beams": 3},
    "beam search, static cache": {
        "num_beams": 2,
        "cache_implementation": "static",
        "disable_compile": True,
    },
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.sweep
def test_a_compiled_model_stops_compiling(name, device):
    attention = "eager" if name == "sampling" else "sdpa"
    model = small_model("deepseek_v3", attention=attention, num_hidden_layers=1).to(device)
    prompt, settings = left_padded(), SETTINGS[name]
    want = generate(model, prompt, 14, **settings)
    model.compile(backend="mla_fx")
    with recorded(codegen=device != "cpu") as reports:
        got = generate(model, prompt, 14, **settings)
    assert torch.equal(got, want)
    assert_fused(reports, device)
    assert len(reports) <= 3  # the prompt, the first step, and all further steps


def test_a_long_prompt_stays_expanded_and_the_report_says_why():
    model = small_model("deepseek_v3", num_hidden_layers=1)
    with inductor(codegen=False):
        report = mla_fx.explain(model)(torch.randint(128, (1, 200)))
    assert not report.rewrites
    assert "prompt of 200 tokens" in report.misses[0].reason


def test_mxfp4_linears_and_absorption_in_one_model(device):
    model = small_model("deepseek_v3", torch.bfloat16, first_k_dense_replace=2).to(device)
    mla_fx.nn.convert_linears(model)
    assert isinstance(model.model.layers[0].self_attn.kv_b_proj, mla_fx.nn.MXFP4Linear)
    cache = transformers.StaticCache(model.config, 40)
    model(torch.randint(128, (2, 30), device=device), **{CACHE: cache})

    def step(token, cache):
        return model(token, **{CACHE: cache}).logits

    args = torch.randint(128, (2, 1), device=device), cache
    result = compile_and_run(step, *args, fullgraph=True)
    assert sum("absorbed" in rewrite.details for rewrite in result.report.rewrites) == 2
    linears = sum(isinstance(module, mla_fx.nn.MXFP4Linear) for module in model.modules())
    assert result.ops["linear"] == linears - 2
    assert error_against_eager(result.output, step, *args) < 4e-2
