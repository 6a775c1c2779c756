"""`MXFP4Linear` and `convert_linears`."""

import copy
import pickle

import pytest
import torch
from torch import nn

from mla_fx.nn import MXFP4Linear, convert_linears
from mla_fx.ops import quantize_mxfp4
from tests.graphs import compile_and_run
from tests.linear_cases import BF16, FP16, FP32, TOLERANCE, reference, weight_of
from tests.numerics import relative_error


@pytest.fixture
def layer(device):
    return MXFP4Linear.from_linear(nn.Linear(64, 24, device=device, dtype=BF16))


def same_state(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize("bias", [False, True])
def test_from_linear(bias, device):
    linear = nn.Linear(64, 24, bias, device, BF16).eval()
    layer, x = (
        MXFP4Linear.from_linear(linear, scale_rule="even"),
        torch.randn(9, 64).to(device, BF16),
    )
    weight = quantize_mxfp4(linear.weight, scale_rule="even")
    assert relative_error(layer(x), reference(x, *weight, linear.bias)) < TOLERANCE[BF16]
    assert torch.equal(layer.weight, weight_of(*weight).to(BF16))
    assert not layer.training
    assert not bias or layer.bias.data_ptr() != linear.bias.data_ptr()


def test_the_state_dict_format(layer):
    assert {key: (t.dtype, tuple(t.shape)) for key, t in layer.state_dict().items()} == {
        "codes": (torch.uint8, (24, 32)),
        "scales": (torch.uint8, (24, 2)),
        "bias": (BF16, (24,)),
    }


def test_copies(layer, device):
    fresh = MXFP4Linear(64, 24, device=device, dtype=BF16)
    fresh.load_state_dict(layer.state_dict())
    for other in fresh, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert same_state(other, layer) and other.codes.data_ptr() != layer.codes.data_ptr()


@pytest.mark.parametrize("cast", [lambda m: m.to(FP16), nn.Module.half, lambda m: m.type(FP16)])
def test_a_cast_leaves_the_bytes(cast, layer):
    after = cast(nn.Sequential(copy.deepcopy(layer)))[0]
    assert after.codes.dtype == after.scales.dtype == torch.uint8
    assert torch.equal(after.codes, layer.codes) and torch.equal(after.scales, layer.scales)
    assert after.bias.dtype == after.weight.dtype == FP16


def test_the_meta_device(layer, device):
    with torch.device("meta"):
        assigned = MXFP4Linear.from_linear(nn.Linear(64, 24, dtype=BF16))
        assert assigned(torch.empty(2, 3, 64, dtype=BF16)).shape == (2, 3, 24)
    filled = copy.deepcopy(layer).to("meta").to_empty(device=device)
    assigned.load_state_dict(layer.state_dict(), assign=True)
    filled.load_state_dict(layer.state_dict())
    assert same_state(assigned, layer) and same_state(filled, layer)


def test_native_types_load_as_their_bytes(layer, device):
    state = layer.state_dict()
    state["codes"] = state["codes"].view(torch.float4_e2m1fn_x2)
    state["scales"] = state["scales"].view(torch.float8_e8m0fnu)
    fresh = MXFP4Linear(64, 24, device=device, dtype=BF16)
    fresh.load_state_dict(state)
    assert same_state(fresh, layer)


@pytest.mark.parametrize("spoil", [torch.Tensor.float, lambda scales: scales.repeat(1, 2)])
def test_wrong_scales_change_nothing(spoil, layer):
    before = copy.deepcopy(layer)
    state = {"codes": ~layer.codes, "scales": spoil(layer.scales), "bias": layer.bias + 1}
    with pytest.raises(RuntimeError, match=r"scales (is|has shape)"):
        layer.load_state_dict(state)
    assert same_state(layer, before)


def test_it_traces_to_one_op(layer, device):
    x = torch.randn(2, 3, 64).to(device, BF16)
    compiled = compile_and_run(layer, x, fullgraph=True)
    assert compiled.ops == {"linear": 1} and torch.equal(compiled.output, layer(x))
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_code_that_reads_the_weight_is_fused_again(layer, device):
    x = torch.randn(3, 64).to(device, BF16)
    compiled = compile_and_run(lambda x: nn.functional.linear(x, layer.weight, layer.bias), x)
    assert compiled.ops == {"linear": 1} and torch.equal(compiled.output, layer(x))


WRITES = [
    lambda layer: layer.weight.add_(1),
    lambda layer: layer.weight.data.copy_(torch.ones(24, 64)),
    lambda layer: layer.weight.detach().T[:3].zero_(),
    lambda layer: layer.weight.chunk(2)[1].__setitem__(0, 1),
    lambda layer: torch.mul(layer.weight, 2, out=layer.weight),
    lambda layer: nn.init.normal_(layer.weight),
    lambda layer: setattr(layer.weight, "data", layer.weight * 2),
    lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 2)),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weight_raises(write, mode, layer):
    with mode(), pytest.raises(RuntimeError, match="cannot be changed"):
        write(layer)


def test_the_weight_reads_as_any_tensor(layer):
    weight = layer.weight
    for copied in weight.clone(), weight.float(), copy.deepcopy(weight), weight + 0:
        assert type(copied) is torch.Tensor and torch.equal(copied.mul_(2), 2 * weight.to(copied))
    assert torch.equal(pickle.loads(pickle.dumps(weight)), weight) and repr(weight)
    assert torch.equal(nn.Parameter(weight).data, weight)
    x = torch.ones(64).to(weight).requires_grad_()
    with torch.enable_grad():
        nn.functional.linear(x, weight)[0].backward()
    assert torch.equal(x.grad, weight[0])


def test_autocast(layer, device):
    x = torch.randn(3, 64, device=device)
    assert layer(x).dtype == FP32
    with torch.autocast(device, BF16):
        assert torch.equal(layer(x), layer(x.to(BF16)))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_convert_linears():
    shared = nn.Linear(64, 64)
    model = nn.Sequential(shared, nn.Sequential(Doubling(64, 64), shared), nn.Linear(64, 8))
    assert convert_linears(model, lambda name, linear: linear.out_features > 8) == ["0"]
    assert [type(m) for m in (*model[1], model[2])] == [Doubling, MXFP4Linear, nn.Linear]
    assert model[0] is model[1][1]
    assert convert_linears(model) == ["2"]


def hooked():
    linear = nn.Linear(64, 8)
    linear.register_forward_hook(lambda *_: None)
    return linear


@pytest.mark.parametrize(
    "last, cause",
    [
        (lambda: nn.Linear(48, 8), "multiple of 32"),
        (lambda: nn.Linear(64, 8).double(), "float64"),
        (hooked, "hooks"),
    ],
)
def test_a_failed_conversion_changes_nothing(last, cause):
    model = nn.ModuleDict({"first": nn.Linear(64, 48), "last": last()})
    layers = list(model.values())
    with pytest.raises((TypeError, ValueError), match=f"last.*{cause}"):
        convert_linears(model)
    assert list(model.values()) == layers


def test_bad_arguments():
    with pytest.raises(ValueError, match="in_features is 48"):
        MXFP4Linear(48, 8)
    with pytest.raises(TypeError, match="Embedding"):
        MXFP4Linear.from_linear(nn.Embedding(8, 64))
    with pytest.raises(ValueError, match="from_linear"):
        convert_linears(nn.Linear(64, 8))
