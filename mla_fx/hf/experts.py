"""Runs the experts of a `transformers` MoE with our routed product."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from mla_fx.nn.linear import PackedLayer, autocast
from mla_fx.ops.experts import expert_linear
from mla_fx.ops.experts_call import Swiglu

NAME = "mla_fx"  # in the registries of transformers


class PackedExperts(PackedLayer):
    """Takes the place of a stack of experts' weights, such as `gate_up_proj`, and of its bias."""

    _is_hf_initialized = True  # or transformers would fill it with random values

    def forward(self, x: Tensor, experts: Tensor | None, **options: Any) -> Tensor:
        x = autocast(x)
        return expert_linear(x, self.codes, experts, scales=self.scales, bias=self.bias, **options)


def routed_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Two ops, with the gate in the first and the weighted sum in the second."""
    if not torch.compiler.is_compiling():
        find_fused_gate(self)
    if not getattr(self, "has_gate", True):
        inner = self.act_fn(_product(self, "up_proj", hidden_states, top_k_index))
    elif gate := getattr(self, "_fused_gate", None):
        inner = _product(self, "gate_up_proj", hidden_states, top_k_index, **gate)
    else:
        inner = _product(self, "gate_up_proj", hidden_states, top_k_index)
        inner = _apply_gate(self, inner.flatten(0, 1)).unflatten(0, top_k_index.shape)
    if getattr(self, "has_post_expert_norm", False):
        each = _product(self, "down_proj", inner, top_k_index).flatten(0, 1)
        each = self._apply_post_expert_norm(each, top_k_index.flatten())
        out = (each.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1)
    else:
        out = _product(self, "down_proj", inner, top_k_index, routing_weights=top_k_weights)
    return out.to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(NAME, routed_forward)


def find_fused_gate(module: Any) -> None:
    """Tries the module's gate against the op's, since each family spells its own."""
    if hasattr(module, "_fused_gate"):
        return
    module._fused_gate = {}
    activation = getattr(module, "act_fn", None)
    has_weights = isinstance(activation, nn.Module) and activation.state_dict()
    if has_weights or not getattr(module, "has_gate", True):
        return

    def settings(default: float, *names: str) -> list[float]:
        values = (getattr(module, name, None) for name in names)
        return [default, *(float(value) for value in values if isinstance(value, int | float))]

    sizes = torch.logspace(-2, 5, 29, dtype=torch.float32, device="cpu")
    probe = torch.cartesian_prod(*2 * [torch.cat([sizes, -sizes])])  # one gate and one up a row
    probe = torch.cat([probe, probe.flip(0)], 1)
    wanted = _apply_gate(module, probe)
    for gate in itertools.starmap(
        Swiglu,
        itertools.product(
            ("halves", "interleaved"),
            settings(1.0, "alpha", "swiglu_alpha"),
            settings(math.inf, "limit", "swiglu_limit"),
            (0.0, 1.0),
        ),
    ):
        if torch.allclose(gate(probe), wanted, rtol=1e-5, atol=1e-12):
            module._fused_gate = {
                "swiglu": gate.layout,
                "swiglu_alpha": gate.alpha,
                "swiglu_limit": None if gate.limit == math.inf else gate.limit,
                "swiglu_offset": gate.offset,
            }
            return


def longcat_forward(self: Any, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """The experts past the routed ones return their input."""
    is_routed = experts < self.num_routed_experts
    routed = routed_forward(self, x, experts * is_routed, weights * is_routed)
    return routed + (x * (weights * ~is_routed).sum(-1, keepdim=True)).to(x.dtype)


def llama4_forward(self: Any, x: Tensor) -> Tensor:
    """Each expert has an equal run of the rows."""
    rows = x.shape[0] // self.num_experts
    ends = torch.arange(1, self.num_experts + 1, device=x.device) * rows
    inner = _apply_gate(self, _product(self, "gate_up_proj", x, None, group_ends=ends))
    return _product(self, "down_proj", inner, None, group_ends=ends)


def dbrx_forward(self: Any, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    rows, mlp = x.flatten(0, -2), self.mlp
    inner = mlp.activation_fn(mlp.w1(rows, experts)) * mlp.v1(rows, experts)
    return mlp.w2(inner, experts, routing_weights=weights).view_as(x)


def grouped_forward(self: Any, x: Tensor, counts: Tensor | list[int]) -> Tensor:
    """One product, of rows that are sorted by expert."""
    ends = torch.as_tensor(counts, device=x.device).long().cumsum(0)
    return self.weight(x, None, group_ends=ends)


def _apply_gate(module: Any, both: Tensor) -> Tensor:
    if hasattr(module, "_apply_gate"):
        return module._apply_gate(both)
    gate, up = both.chunk(2, -1)
    return module.act_fn(gate) * up


def _product(module: Any, name: str, x: Tensor, experts: Tensor | None, **options: Any) -> Tensor:
    weight = getattr(module, name)
    if isinstance(weight, PackedExperts):
        return weight(x, experts, **options)
    weight = weight.mT if getattr(module, "is_transposed", False) else weight
    bias = getattr(module, f"{name}_bias", None)
    return expert_linear(x.to(weight.dtype), weight, experts, bias=bias, **options)
