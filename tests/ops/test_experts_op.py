"""`mla_fx.ops.expert_linear`."""

import pytest
import torch

from mla_fx.ops import expert_linear
from tests.expert_cases import operands, reference, with_features
from tests.linear_cases import BF16, FP16, FP32, TOLERANCE
from tests.numerics import relative_error

FEATURES = "", "picks sum", "halves negative", "interleaved sum unbiased", "grouped interleaved"


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("weights", ["mxfp4", "nk", "kn"])
@pytest.mark.parametrize("executor", ["auto", "torch"])
def test_against_float64(executor, weights, features, device):
    for dtype in BF16, FP16, FP32:
        given = with_features(operands(9, 5, 3, 24, 96, weights, dtype, device), features)
        got = expert_linear(**given, executor=executor)
        assert got.dtype == dtype and got.is_contiguous()
        # The gate and the sum each round once more.
        assert relative_error(got, reference(**given)) < TOLERANCE[dtype] * (2 if features else 1)


@pytest.mark.parametrize("weights", ["mxfp4", "nk"])
@pytest.mark.parametrize("sizes", [(0, 2, 8, 32), (3, 0, 8, 32), (3, 2, 0, 32), (3, 2, 8, 0)])
def test_nothing_to_multiply(sizes, weights, device):
    tokens, top, columns, depth = sizes
    for features in "", "sum":
        given = operands(tokens, 4, top, columns, depth, weights, FP32, device)
        given = with_features(given, features)
        assert relative_error(expert_linear(**given), reference(**given)) < TOLERANCE[FP32]


@pytest.mark.parametrize("number", [5, -6, 2**40])
def test_an_expert_out_of_range_raises_on_the_cpu(number):
    given = operands(4, 5, 2, 8, 32)
    given["experts"][2, 1] = number
    with pytest.raises(IndexError, match=f"holds {number}, but there are 5 experts"):
        expert_linear(**given)


@pytest.mark.parametrize("ends", [[2, 1, 4], [-1, 1, 4], [1, 2, 5]])
def test_impossible_groups_raise_on_the_cpu(ends):
    given = operands(4, 3, 1, 8, 32) | {"experts": None, "group_ends": torch.tensor(ends)}
    with pytest.raises(IndexError, match="must rise from 0 to at most 4"):
        expert_linear(**given)


BAD = {
    "x is torch.float64": lambda g: {"x": g["x"].double()},
    "weight is torch.uint8, but without scales": lambda g: {"scales": None},
    "weight is torch.float32, but with scales": lambda g: {"weight": g["weight"].float()},
    "weight is a NoneType": lambda g: {"weight": None},
    "weight has shape .* must be": lambda g: {"weight": g["weight"][0]},
    "weight has shape .* must be an expert": lambda g: {"weight": g["weight"][:0]},
    "as weight.mT": lambda g: {"weight": g["x"].new_ones(3, 64, 7), "scales": None},
    "x has shape .* multiple of 32": lambda g: {"x": g["x"][:, :48]},
    r"scales has shape .* must be \[3, 7, 2\]": lambda g: {"scales": g["scales"][:2]},
    r"bias has shape \[7\]": lambda g: {"bias": g["bias"][0]},
    "experts is torch.float32": lambda g: {"experts": g["experts"].float()},
    "experts is on meta": lambda g: {"experts": g["experts"].to("meta")},
    r"experts has shape \[10\]": lambda g: {"experts": g["experts"].flatten()},
    r"experts has shape .* must be \[5, 1\]": lambda g: {"x": g["x"][:, None]},
    "either experts or group_ends": lambda g: {"experts": None},
    r"group_ends has shape \[5\]": lambda g: {"experts": None, "group_ends": g["experts"][:, 0]},
    "routing_weights has shape": lambda g: {"routing_weights": g["x"]},
    "swiglu is 'gelu'": lambda g: {"swiglu": "gelu"},
    "swiglu needs an even N": lambda g: {"swiglu": "halves"},
    "need swiglu": lambda g: {"swiglu_limit": 7.0},
    "executor is 'cuda'": lambda g: {"executor": "cuda"},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message, device):
    given = operands(5, 3, 2, 7, 64, device=device)
    with pytest.raises((TypeError, ValueError), match=message):
        expert_linear(**given | BAD[message](given))


def test_autocast_does_not_reach_inside(device):
    given = with_features(operands(5, 3, 2, 8, 64, "nk", FP32, device), "halves sum")
    with torch.autocast(device, BF16):
        got = expert_linear(**given)
    assert got.dtype == FP32 and relative_error(got, reference(**given)) < TOLERANCE[FP32]


def test_opcheck(device):
    given = with_features(operands(5, 3, 2, 8, 64, device=device), "sum interleaved")
    torch.library.opcheck(torch.ops.mla_fx.expert_linear.default, (), given)


@pytest.mark.parametrize(
    "weights, features, compiled",
    [(weights, features, False) for weights in ("mxfp4", "kn") for features in FEATURES]
    + [("mxfp4", "interleaved sum", True), ("nk", "grouped halves", True)],
)
def test_gradients_keep_no_expanded_weight(weights, features, compiled, device):
    given = with_features(operands(6, 4, 2, 40, 64, weights, FP32, device), features)
    leaves = [given[n].requires_grad_() for n in ("x", "bias", "routing_weights") if n in given]
    fn = torch.compile(expert_linear, backend="aot_eager", fullgraph=True, dynamic=True)
    kept = []
    with torch.enable_grad():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            got = (fn if compiled else expert_linear)(**given)
        losses = got.sin().sum(), reference(**given).sin().sum()
        pairs = zip(*(torch.autograd.grad(loss, leaves) for loss in losses), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < TOLERANCE[FP32]
    large = {tensor.data_ptr() for tensor in kept if tensor.numel() >= 40 * 64}
    assert large == {given["weight"].data_ptr()}


def test_the_weights_gradient_is_refused_by_name(device):
    given = operands(5, 3, 2, 8, 64, "nk", FP32, device)
    given["weight"].requires_grad_()
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="no gradient for weight"):
        expert_linear(**given).sum().backward()
