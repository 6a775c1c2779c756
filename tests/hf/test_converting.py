"""`convert_experts`, and running, training and saving what it makes."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from torch import nn

import mla_fx.hf
from mla_fx.formats import quantize_mxfp4
from mla_fx.nn import convert_linears
from tests.hf.checkpoints import MOES, assert_agree, edit_config, logits, packed_names, small_moe
from tests.linear_cases import weight_of
from tests.numerics import relative_error

TRANSPOSED = "aria_text", "gpt_oss", "llama4_text"


def packed_and_rounded(family, **settings):
    """The model with packed experts, and its twin with the same values in plain tensors."""
    model = small_moe(family, **settings)
    twin = copy.deepcopy(model)
    names = mla_fx.hf.convert_experts(model)
    for name in names:
        weight, layer = twin.get_parameter(name), model.get_submodule(name)
        weight = weight.view(layer.experts, -1, weight.shape[-1])
        weight = weight.mT if family in TRANSPOSED or name.endswith(".w2") else weight
        weight.copy_(weight_of(*quantize_mxfp4(weight)))
    assert names == packed_names(model) != []
    return model, twin


@pytest.mark.parametrize("family", MOES)
def test_each_family_converts_saves_and_loads(family, tmp_path, device):
    model, twin = packed_and_rounded(family)
    assert_agree(model.to(device), twin, 1e-4)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    for load in mla_fx.hf.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained:
        loaded = load(tmp_path).to(device)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(logits(loaded), logits(model))
    loaded.dequantize()
    assert_agree(loaded, twin)


@pytest.mark.parametrize("keeps_format", [False, True])
def test_linears_and_a_tied_output_layer_too(keeps_format, tmp_path):
    model = small_moe("granitemoe", torch.bfloat16)
    mla_fx.hf.convert_experts(model, lambda name, experts: ".1." in name)
    convert_linears(model)
    model.tie_weights()
    model.save_pretrained(tmp_path, save_original_format=keeps_format)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded.save_pretrained(tmp_path)  # over the files that it is mapped from
    for each in loaded, mla_fx.hf.from_pretrained(tmp_path):
        assert len(packed_names(each)) == 11
        assert torch.equal(logits(each), logits(model))


@pytest.mark.parametrize("convert", [convert_linears, mla_fx.hf.convert_experts])
def test_a_loader_without_mla_fx_fails_and_makes_up_no_weights(convert, tmp_path):
    convert(model := small_moe("deepseek_v3"))
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    edit_config(tmp_path, quantization_config=config | {"quant_method": "not registered"})
    with pytest.raises(RuntimeError, match="mismatched"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_experts_that_are_linears():
    expert = {"up": nn.Linear(32, 8)}
    model = nn.ModuleDict({"experts": nn.ModuleDict(expert), "router": nn.Linear(32, 8)})
    assert mla_fx.hf.convert_experts(model) == ["experts.up"]
    with pytest.raises(ValueError, match="no routed experts"):
        mla_fx.hf.convert_experts(nn.Sequential(nn.Linear(32, 8)))


def test_a_failed_conversion_changes_nothing():
    model = small_moe("mixtral", intermediate_size=48)
    with pytest.raises(ValueError, match=r"experts\.down_proj.*multiple of 32"):
        mla_fx.hf.convert_experts(model)
    assert not packed_names(model) and not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("family", ["gpt_oss", "longcat_flash"])
def test_copies_run_on_their_own_weights(family):
    model, twin = packed_and_rounded(family)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.get_submodule(packed_names(model)[0]).codes.zero_()
    for each in copies:
        assert_agree(each, twin, 1e-4)


def test_the_models_choice_of_experts_does_not_reach_packed_ones():
    model, twin = packed_and_rounded("gpt_oss")
    twin.set_experts_implementation("mla_fx")
    for choice in "eager", "batched_mm":
        model.set_experts_implementation(choice)
        assert_agree(model, twin, 1e-4)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4", "gpt_oss"])
def test_a_layer_is_two_ops(family, device):
    model, _ = packed_and_rounded(family)
    experts = model.model.layers[1].mlp.experts.to(device)
    x, ids, weights = torch.randn(3, 64), torch.randint(4, (3, 2)), torch.rand(3, 2)
    inputs = x.to(device), ids.to(device), weights.to(device)
    graph = torch.export.export(experts, inputs, strict=True).graph
    calls = [str(node.target) for node in graph.nodes if node.op == "call_function"]
    assert [call for call in calls if "aten.to" not in call and "assert" not in call] == 2 * [
        "mla_fx.expert_linear.default"
    ]


@pytest.mark.sweep
def test_generate_compiles_a_loaded_model(tmp_path, device):
    model, twin = packed_and_rounded("gpt_oss")
    model.save_pretrained(tmp_path)
    model, ids = mla_fx.hf.from_pretrained(tmp_path).to(device), torch.randint(3, 128, (2, 7))
    config = transformers.CompileConfig(backend="mla_fx", fullgraph=True)
    config._compile_all_devices = True
    tokens = model.generate(
        ids.to(device), max_new_tokens=6, cache_implementation="static", compile_config=config
    )
    assert hasattr(model, "_compiled_call")
    assert torch.equal(tokens.cpu(), twin.generate(ids, max_new_tokens=6))


@pytest.mark.parametrize("packs_attention", [False, True])
def test_lora_trains_through_packed_layers(packs_attention, tmp_path):
    peft = pytest.importorskip("peft")
    model, twin = packed_and_rounded("gpt_oss")
    for name in convert_linears(model, lambda name, _: packs_attention and "attn" in name):
        twin.get_submodule(name).weight.copy_(model.get_submodule(name).weight)
    model.save_pretrained(tmp_path / "base")
    ids, gradients = torch.randint(3, 128, (2, 9)), []
    for each in twin, mla_fx.hf.from_pretrained(tmp_path / "base"):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        tuned = peft.get_peft_model(each, config)
        with torch.enable_grad():
            tuned(ids, labels=ids).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in tuned.parameters() if p.requires_grad])
        )
    assert relative_error(gradients[1], gradients[0]) < 1e-3
    tuned.save_pretrained(tmp_path / "adapter")
    assert_agree(mla_fx.hf.from_pretrained(tmp_path / "adapter"), tuned)
    if packs_attention:
        with pytest.raises(RuntimeError, match="cannot be changed"):
            tuned.merge_and_unload()
