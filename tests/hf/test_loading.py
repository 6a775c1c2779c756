"""`mla_fx.hf.from_pretrained`, and `load_checkpoint` on the same folders."""

import re

import pytest
import torch
import transformers

import mla_fx.hf
from mla_fx.nn import load_checkpoint
from tests.hf import checkpoints as files
from tests.hf.checkpoints import (
    EXPERTS,
    assert_agree,
    edit_config,
    edit_tensors,
    logits,
    packed_names,
    small_moe,
    write_packed,
)

ALL = EXPERTS + r"|_proj(_with_mqa)?\.weight"
CASES = [
    ("gpt_oss", files.gpt_oss, EXPERTS, 4),
    ("deepseek_v4", files.deepseek_v4, EXPERTS, 4),
    ("deepseek_v3", files.compressed_tensors, ALL, 18),
    ("deepseek_v3", files.quark, ALL, 18),
    ("deepseek_v3", files.ours_with_e8m0, ALL, 18),
    ("deepseek_v3", files.quark, r"experts\.\d+\.down_proj", 1),
    ("mixtral", files.compressed_tensors, ALL, 12),
    ("granitemoe", files.quark, ALL, 12),
    ("llama4_text", files.quark, EXPERTS, 4),
    ("nemotron_h", files.compressed_tensors, EXPERTS, 2),
]


@pytest.mark.parametrize("family, producer, pattern, count", CASES, ids=range(len(CASES)))
def test_each_producers_checkpoint(family, producer, pattern, count, tmp_path, device):
    wanted = write_packed(small_moe(family), tmp_path, producer, pattern)
    model, info = mla_fx.hf.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    with torch.device("meta"):
        other = small_moe(family)
    assert sorted(load_checkpoint(other, tmp_path)) == sorted(packed_names(model))
    assert len(packed_names(model)) == count
    for each in model, other:
        assert_agree(each.to(device), wanted, 1e-4)


@pytest.mark.parametrize("is_split", [False, True])
def test_gpt_oss_with_experts_one_by_one(is_split, tmp_path):
    """Quark keeps gate and up interleaved, and other quantizers part them."""
    wanted = write_packed(small_moe("gpt_oss"), tmp_path, files.quark)
    endings = {None: "weight", "_scale": "weight_scale", "_bias": "bias"}

    def unstack(tensors):
        changes = {}
        for key, stack in tensors.items():
            if match := re.fullmatch(r"(.*experts)\.(\w+_proj)(_\w+)?", key):
                changes[key], parts = None, {match[2]: stack}
                if is_split and match[2] == "gate_up_proj":
                    parts = {"gate_proj": stack[:, 0::2], "up_proj": stack[:, 1::2]}
                for name, part in parts.items():
                    for number, tensor in enumerate(part):
                        changes[f"{match[1]}.{number}.{name}.{endings[match[3]]}"] = tensor
        return changes

    edit_tensors(tmp_path, unstack)
    assert_agree(mla_fx.hf.from_pretrained(tmp_path), wanted, 1e-4)


def test_a_packed_embedding_is_expanded(tmp_path):
    wanted = write_packed(small_moe("granitemoe"), tmp_path, files.quark, "embed_tokens")
    model = mla_fx.hf.from_pretrained(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(logits(model), logits(wanted))


def test_types_follow_the_keyword_but_for_the_routers_bias(tmp_path):
    wanted = write_packed(small_moe("deepseek_v4"), tmp_path, files.deepseek_v4)
    wanted.save_pretrained(tmp_path / "unpacked")
    usual = type(wanted).from_pretrained(tmp_path / "unpacked", dtype="bfloat16").state_dict()
    load_checkpoint(other := small_moe("deepseek_v4", torch.bfloat16), tmp_path)
    for model in mla_fx.hf.from_pretrained(tmp_path, dtype="bfloat16"), other:
        state = model.state_dict()
        assert state["model.layers.0.mlp.gate.e_score_correction_bias"].dtype == torch.float32
        for key in state.keys() & usual.keys():
            torch.testing.assert_close(state[key], usual[key], rtol=0, atol=0)


def test_a_draft_layer_and_settings_of_the_config(tmp_path):
    write_packed(small_moe("deepseek_v3", num_hidden_layers=3), tmp_path, files.quark, ALL)
    model = mla_fx.hf.from_pretrained(tmp_path, num_hidden_layers=2, attn_implementation="eager")
    assert len(packed_names(model)) == 18 and model.config._attn_implementation == "eager"


def test_a_key_mapping(tmp_path):
    wanted = write_packed(small_moe("gpt_oss"), tmp_path, files.gpt_oss)
    edit_tensors(
        tmp_path,
        lambda all: dict.fromkeys(all) | {k.replace("mlp", "moe"): t for k, t in all.items()},
    )
    assert_agree(mla_fx.hf.from_pretrained(tmp_path, key_mapping={"moe": "mlp"}), wanted, 1e-4)


def test_layers_on_the_disk(tmp_path):
    pytest.importorskip("accelerate")
    wanted = write_packed(small_moe("gpt_oss"), tmp_path, files.gpt_oss)
    parts = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    places = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    model = mla_fx.hf.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    assert model.model.layers[1].mlp.experts.down_proj.codes.is_meta
    assert_agree(model, wanted, 1e-4)


def test_an_unpacked_checkpoint_loads_as_usual(tmp_path, monkeypatch):
    (saved := small_moe("mixtral")).save_pretrained(tmp_path / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    model = mla_fx.hf.from_pretrained("~/model")
    assert not hasattr(model, "hf_quantizer") and torch.equal(logits(model), logits(saved))


def test_the_newer_of_two_saves_in_one_folder(tmp_path):
    small_moe("mixtral").save_pretrained(tmp_path)
    mla_fx.hf.convert_experts(saved := small_moe("mixtral"))
    for shard_size in "50KB", "1GB":
        saved.save_pretrained(tmp_path, max_shard_size=shard_size)
        load_checkpoint(other := small_moe("mixtral"), tmp_path)
        for model in other, mla_fx.hf.from_pretrained(tmp_path):
            assert torch.equal(logits(model), logits(saved))


EXPERT = "model.layers.1.mlp.experts.{}.{}_proj.weight".format
FAULTS = {
    f"{EXPERT(2, 'up')}_scale are missing": {EXPERT(2, "up") + "_scale": None},
    "experts.2.up_proj": {EXPERT(2, "up"): None},
    "no packed mlp.experts.2.up_proj": {EXPERT(2, "up"): None, EXPERT(2, "up") + "_scale": None},
    r"shape \[11, 64, 32\]": {EXPERT(11, "down"): None, EXPERT(11, "down") + "_scale": None},
    "experts.3.up_proj.weight has shape": {EXPERT(3, "up"): torch.zeros(32, 16).byte()},
    "experts.3.up_proj.weight, of shape": {
        EXPERT(3, "up"): torch.zeros(31, 32).byte(),
        EXPERT(3, "up") + "_scale": torch.zeros(31, 2).byte(),
    },
    "lacks model.norm.weight": {"model.norm.weight": None},
    "lm_head.weight is torch.float8": {
        "lm_head.weight": torch.ones(128, 64).to(torch.float8_e4m3fn)
    },
    "up_proj.weight_scale_2 .* NVFP4": {EXPERT(0, "up") + "_scale_2": torch.ones(1)},
    "up_proj.rotation": {EXPERT(0, "up").replace("weight", "rotation"): torch.eye(64)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_damaged_checkpoint_is_named(message, tmp_path):
    write_packed(model := small_moe("deepseek_v3"), tmp_path, files.quark)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    edit_tensors(tmp_path, lambda _: FAULTS[message])
    with pytest.raises(ValueError, match=message):
        mla_fx.hf.from_pretrained(tmp_path)
    before = logits(model)
    with pytest.raises(ValueError, match=message):
        load_checkpoint(model, tmp_path)
    assert not packed_names(model) and torch.equal(logits(model), before)


def test_a_tensor_of_another_shape_is_refused(tmp_path):
    """By us, or by the releases of transformers that check it beside a quantizer."""
    write_packed(small_moe("gpt_oss"), tmp_path, files.gpt_oss)
    edit_tensors(tmp_path, lambda _: {"model.norm.weight": torch.ones(1)})
    with pytest.raises((ValueError, RuntimeError), match=r"norm\.weight has shape|mismatched"):
        mla_fx.hf.from_pretrained(tmp_path)


def test_a_cut_or_missing_shard_is_named(tmp_path):
    mla_fx.hf.convert_experts(model := small_moe("mixtral"))
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    shard = min(tmp_path.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=shard.name):
        mla_fx.hf.from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        mla_fx.hf.from_pretrained(tmp_path)


def test_dequantize_gives_the_unpacked_model(tmp_path):
    wanted = write_packed(small_moe("gpt_oss"), tmp_path, files.quark, ALL)
    model = mla_fx.hf.from_pretrained(tmp_path)
    model.dequantize()
    model.save_pretrained(tmp_path / "unpacked")
    for each in model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "unpacked"):
        assert not packed_names(each) and torch.equal(logits(each), logits(wanted))
