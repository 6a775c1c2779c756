"""Loading packed checkpoints."""

import copy
import json

import pytest
import torch
from torch import nn

from mla_fx import MlaFxWarning
from mla_fx.nn import MXFP4Linear, load_checkpoint
from tests.linear_cases import BF16, TOLERANCE, packed, reference
from tests.numerics import relative_error

save_file = pytest.importorskip("safetensors.torch").save_file


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 64, dtype=BF16)
        self.up = nn.Linear(64, 24, dtype=BF16)
        self.head = nn.Linear(64, 10, bias=False, dtype=BF16)
        self.head.weight = self.embed.weight


def blocks(codes):
    return codes.unflatten(-1, (-1, 16))


PRODUCERS = {
    "ours": lambda c, s, b: {"up.codes": c, "up.scales": s, "up.bias": b},
    "Quark": lambda c, s, b: {"up.weight": c, "up.weight_scale": s, "up.bias": b},
    "compressed-tensors": lambda c, s, b: {
        "up.weight_packed": c,
        "up.weight_scale": s,
        "up.bias": b,
    },
    "gpt-oss": lambda c, s, b: {"up_blocks": blocks(c), "up_scales": s, "up_bias": b},
    "DeepSeek-V4": lambda c, s, b: {
        "up.weight": c.view(torch.int8),
        "up.scale": s.view(torch.float8_e8m0fnu),
        "up.bias": b,
    },
    "native types": lambda c, s, b: {
        "up.weight": c.view(torch.float4_e2m1fn_x2),
        "up.weight_scale": s.view(torch.float8_e8m0fnu),
        "up.bias": b,
    },
}


def checkpoint(producer="Quark"):
    parts = *packed(24, 64), torch.randn(24).to(BF16)
    return parts, {**PRODUCERS[producer](*parts), "embed.weight": torch.randn(10, 64).to(BF16)}


def assert_loaded(model, parts, tensors, device):
    assert type(model.up) is MXFP4Linear and model.up.codes.device.type == device
    assert all(
        map(torch.equal, (model.up.codes.cpu(), model.up.scales.cpu(), model.up.bias.cpu()), parts)
    )
    assert model.head.weight is model.embed.weight
    assert torch.equal(model.embed.weight.cpu(), tensors["embed.weight"])


@pytest.mark.parametrize("producer", PRODUCERS)
def test_each_producers_names(producer, tmp_path, device):
    parts, tensors = checkpoint(producer)
    save_file(tensors, tmp_path / "model.safetensors")
    model = Model().to(device)
    assert load_checkpoint(model, tmp_path / "model.safetensors") == ["up"]
    assert_loaded(model, parts, tensors, device)


def test_shards_into_a_meta_model(tmp_path):
    parts, tensors = checkpoint()
    places = {key: f"part{number % 2}.safetensors" for number, key in enumerate(tensors)}
    for file in set(places.values()):
        save_file({k: t for k, t in tensors.items() if places[k] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with torch.device("meta"):
        model = Model()
    load_checkpoint(model, str(tmp_path))
    assert_loaded(model, parts, tensors, "cpu")


def test_a_saved_model_loads_into_a_plain_or_a_converted_one():
    parts, tensors = checkpoint()
    saved, other = Model(), Model()
    load_checkpoint(saved, tensors)
    for _ in range(2):
        load_checkpoint(other, saved.state_dict())
        assert_loaded(other, parts, tensors, "cpu")
    assert other.up.codes.data_ptr() != saved.up.codes.data_ptr()


def test_what_compressed_tensors_writes():
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"])
    dense = {
        "weight": torch.randn(24, 64).to(BF16),
        "weight_scale": 2.0 ** torch.randint(-3, 0, (24, 2)),
    }
    state = MXFP4PackedCompressor.compress(dense, scheme)
    layer = MXFP4Linear.from_checkpoint({f"up.{key}": t for key, t in state.items()}, "up")
    assert torch.equal(layer.weight, MXFP4PackedCompressor.decompress(state, scheme)["weight"])


@pytest.mark.parametrize(
    "name, keys",
    [
        (
            "experts.down_proj",
            ("experts.down_proj_blocks", "experts.down_proj_scales", "experts.down_proj_bias"),
        ),
        ("mlp.mlp1_weight", ("mlp.mlp1_weight.blocks", "mlp.mlp1_weight.scales", "mlp.mlp1_bias")),
    ],
)
def test_gpt_oss_experts(name, keys, tmp_path, device):
    codes, scales = packed(3, 24, 96)
    x, bias = torch.randn(3, 5, 96).to(BF16), torch.randn(3, 24).to(BF16)
    save_file(
        dict(zip(keys, (blocks(codes), scales, bias), strict=True)), tmp_path / "a.safetensors"
    )
    layer = MXFP4Linear.from_checkpoint(tmp_path, name).to(device)
    assert layer.experts == 3
    assert relative_error(layer(x.to(device)), reference(x, codes, scales, bias)) < TOLERANCE[BF16]
    with pytest.raises(ValueError, match=r"no packed weight experts\.up_proj"):
        MXFP4Linear.from_checkpoint(tmp_path, "experts.up_proj")


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


FAULTS = {
    "up.weight_scale are missing": {"up.weight_scale": None},
    "up.weight_global_scale .* NVFP4": {"up.weight_global_scale": torch.ones(1)},
    "up.weight_scale is .* NVFP4": {"up.weight_scale": zeros(24, 4, dtype=torch.float8_e4m3fn)},
    "up.weight is torch.float8_e4m3fn": {"up.weight": zeros(24, 64, dtype=torch.float8_e4m3fn)},
    "up.weight has shape .* each 16 bytes": {"up.weight_scale": zeros(24, 4)},
    r"up.weight holds .* \[24, 32\]": {"up.weight": zeros(24, 16), "up.weight_scale": zeros(24, 1)},
    "only the model has a bias": {"up.bias": None},
    r"up.bias is .* \[23\]": {"up.bias": torch.zeros(23)},
    "down.weight is packed, .* no such": {
        "down.weight": zeros(4, 16),
        "down.weight_scale": zeros(4, 1),
    },
    "embed.weight has shape": {"embed.weight": torch.zeros(11, 64)},
    "embed.weight is .* other than MXFP4": {"embed.weight": zeros(10, 64, dtype=torch.float8_e5m2)},
    "checkpoint lacks embed.weight": {"embed.weight": None},
    "ties head.weight to a weight that differs": {"head.weight": torch.zeros(10, 64).to(BF16)},
    "model lacks extra": {"extra": torch.zeros(1)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_checkpoint_is_named_and_changes_nothing(message):
    tensors = {key: t for key, t in (checkpoint()[1] | FAULTS[message]).items() if t is not None}
    model = Model()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        load_checkpoint(model, tensors)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_without_strict_the_rest_loads():
    parts, tensors = checkpoint()
    model = Model()
    draft = {"draft.weight": zeros(4, 16), "draft.weight_scale": zeros(4, 1)}
    assert load_checkpoint(model, tensors | draft | {"extra": zeros(1)}, strict=False) == ["up"]
    assert_loaded(model, parts, tensors, "cpu")


def test_missing_keys_are_never_passed_over_in_silence():
    tensors = checkpoint()[1]
    del tensors["embed.weight"]
    with pytest.raises(ValueError, match=r"lacks embed\.weight, head\.weight$"):
        load_checkpoint(Model(), tensors)
    with pytest.warns(MlaFxWarning, match=r"embed\.weight"):
        load_checkpoint(Model(), tensors, strict=False)


def test_nothing_is_left_on_the_meta_device():
    with torch.device("meta"):
        model = Model()
        model.embed.register_buffer("table", torch.ones(3), persistent=False)
    with pytest.raises(ValueError, match=r"no values for embed\.table"):
        load_checkpoint(model, checkpoint()[1])
    assert type(model.up) is nn.Linear and model.embed.weight.is_meta


def test_a_layer_alone_takes_e8m0_scales_as_bytes():
    codes, scales = packed(24, 64)
    layer = MXFP4Linear(64, 24, bias=False)
    load_checkpoint(layer, {"codes": codes, "scales": scales.view(torch.float8_e8m0fnu)})
    assert torch.equal(layer.scales, scales)


def index_of(*files):
    return json.dumps({"weight_map": dict(enumerate(files))})


INDEX, SHARD = "model.safetensors.index.json", "model-00001-of-00001.safetensors"
# The file with the weights, and what lies beside it. None is a file with other tensors.
FOLDERS = [
    ("model.safetensors", {INDEX: index_of("gone.safetensors"), "other.safetensors": None}),
    ("model.safetensors", {INDEX: "{"}),
    ("model.safetensors", {"consolidated.safetensors": None, "model.fp16.safetensors": None}),
    (SHARD, {INDEX: "\ufeff" + index_of(SHARD), "model.safetensors": None}),
    (SHARD, {INDEX: index_of("model-00001-of-00002.safetensors"), "other.safetensors": None}),
    ("mine.safetensors", {"._mine.safetensors": "macOS", "adapter_model.safetensors": None}),
    ("consolidated.safetensors", {}),
]


@pytest.mark.parametrize("weights, beside", FOLDERS)
def test_folders_as_people_have_them(weights, beside, tmp_path, monkeypatch):
    parts, tensors = checkpoint()
    (folder := tmp_path / "my [model]").mkdir()
    save_file(tensors, folder / weights)
    for name, text in beside.items():
        if text is None:
            save_file({"up.weight": torch.zeros(1)}, folder / name)
        else:
            (folder / name).write_text(text, "utf-8")
    monkeypatch.setenv("HOME", str(tmp_path))
    load_checkpoint(model := Model(), "~/my [model]")
    assert_loaded(model, parts, tensors, "cpu")


@pytest.mark.parametrize("text", ["", "{}", "[]", '{"weight_map": {"a": 1}}', index_of()])
def test_a_damaged_index_is_named(text, tmp_path):
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(ValueError, match=INDEX):
        load_checkpoint(Model(), tmp_path)


def test_missing_and_cut_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        load_checkpoint(Model(), tmp_path)
    path = tmp_path / "model.safetensors"
    save_file(checkpoint()[1], path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        load_checkpoint(Model(), tmp_path)
