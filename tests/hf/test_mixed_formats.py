"""Checkpoints with layers in other formats, which the quantizers of `transformers` load."""

import json

import pytest
import torch
import transformers
from torch import nn
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import mla_fx.hf
from tests.hf import checkpoints as files
from tests.hf.checkpoints import (
    assert_agree,
    block_fp8,
    edit_config,
    edit_tensors,
    logits,
    packed_names,
    small_moe,
    write_packed,
)
from tests.models.families import CACHE

pytest.importorskip("accelerate")

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}


@pytest.fixture
def stays_fp8(monkeypatch):
    """As on a GPU. The layers then load, but need a kernel from the hub to run."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)


def with_fp8(folder, model, producer, pattern, scales=".weight_scale_inv", **settings):
    """Writes MXFP4 experts beside FP8 layers. Returns the model with the same values, unpacked."""
    wanted = write_packed(model, folder, producer, files.EXPERTS if producer else "nothing")
    values = {}

    def change(tensors):
        changes, exact = block_fp8(tensors, pattern, 16)
        values.update(exact)
        return {key.replace(".weight_scale_inv", scales): t for key, t in changes.items()}

    edit_tensors(folder, change)
    edit_config(folder, quantization_config=FP8 | settings)
    wanted.save_pretrained(folder / "unpacked")
    edit_tensors(folder / "unpacked", lambda _: values)
    return type(wanted).from_pretrained(folder / "unpacked")


def deepseek_v4(folder):
    pattern = r"\.(wq_a|wq_b|wkv|wo_a|wo_b|shared_experts\.w\d)\.weight"
    model = small_moe("deepseek_v4", expert_dtype="fp4")
    return with_fp8(folder, model, files.deepseek_v4, pattern, ".scale")


def deepseek_v3(folder, **settings):
    return with_fp8(
        folder, small_moe("deepseek_v3"), None, r"_proj(_with_mqa)?\.weight", **settings
    )


def test_deepseek_v4_with_its_fp8_layers_expanded(tmp_path):
    wanted, config = deepseek_v4(tmp_path), transformers.FineGrainedFP8Config(dequantize=True)
    model = mla_fx.hf.from_pretrained(tmp_path, quantization_config=config)
    assert len(packed_names(model)) == 4 and model.hf_quantizer.is_trainable
    assert_agree(model, wanted, 1e-4)
    model.save_pretrained(tmp_path / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert torch.equal(logits(again), logits(model))


def test_deepseek_v4_with_its_fp8_layers_kept(tmp_path, stays_fp8):
    deepseek_v4(tmp_path)
    model = mla_fx.hf.from_pretrained(tmp_path)
    usual = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    state = model.state_dict()
    assert len(packed_names(model)) == 4
    assert state["model.layers.0.self_attn.q_a_proj.weight"].dtype == torch.float8_e4m3fn
    assert_same({k: t for k, t in state.items() if ".experts." not in k}, usual)
    model.save_pretrained(tmp_path / "again")
    for load in mla_fx.hf.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained:
        assert_same(state, load(tmp_path / "again").state_dict())


def assert_same(part, whole):
    for key, tensor in part.items():
        assert tensor.dtype == whole[key].dtype, key
        assert torch.equal(tensor.float(), whole[key].float()), key


def test_only_the_up_projection_of_block_fp8_is_expanded(tmp_path, stays_fp8):
    wanted = deepseek_v3(tmp_path)
    model = mla_fx.hf.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path / "again")
    saved = json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]
    assert saved["quant_method"] == "fp8"  # so any engine still reads it
    usual = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    for each in model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again"):
        assert all(type(layer.self_attn.kv_b_proj) is nn.Linear for layer in each.model.layers)
        state = each.state_dict()
        assert_same({k: t for k, t in state.items() if "kv_b_proj" in k}, wanted.state_dict())
        assert_same({k: t for k, t in state.items() if "kv_b_proj" not in k}, usual)


@pytest.mark.sweep
def test_that_up_projection_is_absorbed(tmp_path, stays_fp8):
    model = small_moe("deepseek_v3", first_k_dense_replace=2)
    linears = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    others = [name for name in linears if "kv_b_proj" not in name]  # so that it runs on a CPU
    wanted = with_fp8(tmp_path, model, None, "kv_b_proj", modules_to_not_convert=others)
    model, ids = mla_fx.hf.from_pretrained(tmp_path), torch.randint(3, 128, (2, 300))
    cache, results = transformers.StaticCache(model.config, 320), []
    model(ids[:, :-1], **{CACHE: cache})
    report = mla_fx.explain(lambda: results.append(model(ids[:, -1:], **{CACHE: cache}).logits))()
    assert ["absorbed" in rewrite.details for rewrite in report.rewrites] == [True, True]
    torch.testing.assert_close(results[0], wanted(ids).logits[:, -1:], atol=1e-4, rtol=1e-4)


def test_scales_of_other_blocks_are_named(tmp_path, stays_fp8):
    deepseek_v3(tmp_path, weight_block_size=[32, 32])
    with pytest.raises(ValueError, match=r"kv_b_proj\.weight_scale_inv has shape"):
        mla_fx.hf.from_pretrained(tmp_path)


def test_compressed_tensors_with_int8_layers_beside_mxfp4(tmp_path):
    presets = pytest.importorskip("compressed_tensors.quantization")
    wanted = write_packed(small_moe("deepseek_v3"), tmp_path, files.compressed_tensors)
    key = "model.layers.0.self_attn.o_proj.weight"
    codes, scales = torch.randint(-127, 128, (64, 128)).char(), torch.rand(64, 1) / 500
    wanted.get_parameter(key).copy_(codes * scales)
    edit_tensors(tmp_path, lambda _: {key: codes, f"{key}_scale": scales})
    int8 = presets.preset_name_to_scheme("W8A16", [key.removesuffix(".weight")])
    mxfp4 = presets.preset_name_to_scheme("MXFP4A16", [r"re:.*\.experts\..*"])
    int8.weights = presets.QuantizationArgs(num_bits=8, strategy="channel")
    int8.format, mxfp4.format = "int-quantized", "mxfp4-pack-quantized"
    config = presets.QuantizationConfig(
        config_groups={"0": int8, "1": mxfp4},
        format="mixed-precision",
        quantization_status="compressed",
    )
    edit_config(tmp_path, quantization_config=json.loads(config.model_dump_json()))
    model = mla_fx.hf.from_pretrained(tmp_path)
    assert len(packed_names(model)) == 2
    assert_agree(model, wanted, 1e-4)
