"""Inputs for routed products, and a float64 reference that shares no code with the package."""

import torch

from tests.linear_cases import BF16, packed, weight_of

CLAMPED = {"swiglu_alpha": 1.702, "swiglu_limit": 1.5, "swiglu_offset": 1.0}


def operands(tokens, count, top, columns, depth, weights="mxfp4", dtype=BF16, device="cpu"):
    """Keywords of `expert_linear`. `weights` is "mxfp4", "nk" or "kn", for how they are stored."""
    given = {
        "x": (torch.randn(tokens, depth) / depth**0.5).to(device, dtype),
        "experts": torch.randint(count, (tokens, top)).to(device),
        "bias": torch.randn(count, columns).to(device, dtype),
    }
    if weights == "mxfp4":
        given["weight"], given["scales"] = packed(count, columns, depth, device=device)
    elif weights == "nk":
        given["weight"] = torch.randn(count, columns, depth).to(device, dtype)
    else:
        given["weight"] = torch.randn(count, depth, columns).to(device, dtype).mT
    return given


def with_features(given, features):
    """`features` is some of the words below."""
    given, (tokens, top) = dict(given), given["experts"].shape
    x, count = given["x"], len(given["weight"])
    for feature in features.split():
        if feature == "picks":
            given["x"] = (torch.randn(tokens, top, x.shape[1]) / x.shape[1] ** 0.5).to(x)
        elif feature == "sum":
            given["routing_weights"] = torch.rand(tokens, top).to(x.device)
        elif feature == "halves":
            given["swiglu"] = feature
        elif feature == "interleaved":
            given |= CLAMPED | {"swiglu": feature}
        elif feature == "negative":
            given["experts"] = (given["experts"] - count * (given["experts"] % 2)).int()
        elif feature == "grouped":  # the last row is in no group
            sizes = given.pop("experts")[1:, 0].bincount(minlength=count)
            given["group_ends"] = sizes.cumsum(0).int()
        else:
            assert feature == "unbiased"
            del given["bias"]
    return given


def reference(x, weight, experts=None, scales=None, bias=None, group_ends=None, **rest):
    if scales is not None:
        weight = weight_of(weight, scales, rest.get("code_table")).to(x.dtype)
    if experts is None:
        experts = (group_ends <= torch.arange(len(x), device=x.device)[:, None]).sum(1)
    rows = x.double()[:, None] if x.dim() == experts.dim() else x.double()
    y = rows.new_zeros(*experts.shape, weight.shape[1])
    for expert, matrix in enumerate(weight):
        chosen = (experts == expert) | (experts == expert - len(weight))
        product = rows @ matrix.double().T + (0 if bias is None else bias[expert].double())
        y = torch.where(chosen[..., None], product, y)
    if layout := rest.get("swiglu"):
        gate, up = y.chunk(2, -1) if layout == "halves" else (y[..., ::2], y[..., 1::2])
        if limit := rest.get("swiglu_limit"):
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        y = gate * torch.sigmoid(rest.get("swiglu_alpha", 1) * gate)
        y = y * (up + rest.get("swiglu_offset", 0))
    shares = rest.get("routing_weights")
    return y if shares is None else (y * shares.double()[..., None]).sum(1)
