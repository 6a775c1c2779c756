"""Finds the stacks of experts' weights in a `transformers` model, and packs them."""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mla_fx.formats import dequantize_mxfp4
from mla_fx.hf import experts
from mla_fx.hf.experts import PackedExperts
from mla_fx.nn.checkpoints import PackedWeight
from mla_fx.nn.linear import PackedLayer
from mla_fx.nn.models import convert
from mla_fx.nn.slots import Slot, linear_slots


class _Family(NamedTuple):
    """Experts that do not use the registry of `transformers`."""

    forward: Callable[..., Tensor]
    stacks: tuple[str, ...] = "gate_up_proj", "down_proj"
    transposed: tuple[str, ...] = ()  # the stacks that are stored as [experts, in, out]


_FAMILIES = {
    "AriaGroupedExpertsGemm": _Family(experts.grouped_forward, ("weight",), ("weight",)),
    "DbrxExperts": _Family(experts.dbrx_forward, ("mlp.w1", "mlp.v1", "mlp.w2"), ("mlp.w2",)),
    "JetMoeParallelExperts": _Family(experts.grouped_forward, ("weight",)),
    "Llama4TextExperts": _Family(experts.llama4_forward, transposed=("gate_up_proj", "down_proj")),
    "LongcatFlashExperts": _Family(experts.longcat_forward),
    "Step3p7Experts": _Family(experts.routed_forward),
}


class Stack(Slot):
    """One weight of a module of experts. The module stays, with its gate and its other tensors."""

    weight_ending = ""
    module: Any

    def __init__(self, module: nn.Module, module_name: str, path: str) -> None:
        super().__init__(module)
        self.module_name = module_name
        self.family = None if _uses_registry(module) else _FAMILIES[type(module).__name__]
        holder, _, self.attribute = path.rpartition(".")
        self.holder = module.get_submodule(holder)
        self.is_transposed = path in self.family.transposed if self.family else module.is_transposed
        self.is_interleaved = not getattr(module, "is_concatenated", True)

    @property
    def packed(self) -> PackedLayer | None:
        stack = getattr(self.holder, self.attribute)
        return stack if isinstance(stack, PackedLayer) else None

    def unpacked(self) -> tuple[Tensor, Tensor | None]:
        weight = getattr(self.holder, self.attribute)
        if weight.dim() == 2:
            weight = weight.unflatten(0, (self.module.num_experts, -1))
        bias = getattr(self.holder, f"{self.attribute}_bias", None)
        return (weight.mT if self.is_transposed else weight), bias

    def require_no_hooks(self, name: str) -> None:
        """Hooks stay with the module, but for those that replace its `forward`."""
        if self.family and "forward" in vars(self.module) and not self._is_taken_over:
            super().require_no_hooks(name)

    def fill(self, weight: PackedWeight) -> None:
        layer = PackedExperts._holding(weight, self.dtype).train(self.module.training)
        self._replace(layer, None)
        if self._is_taken_over:
            return
        module = self.module
        module._is_hf_initialized = True  # its `_init_weights` would look for the stacks
        module._unpacked_config = getattr(module, "config", None)
        if self.family:
            module.is_transposed = self.is_transposed
            module.forward = functools.partial(self.family.forward, module)
        else:  # the module's own, so that no choice of implementation for the model reaches it
            module.config = types.SimpleNamespace(_experts_implementation=experts.NAME)
        if self.attribute in ("gate_up_proj", "down_proj"):
            experts.find_fused_gate(module)

    def expand(self, dtype: torch.dtype) -> None:
        if layer := self.packed:
            weight = dequantize_mxfp4(layer.codes, layer.scales, dtype)
            weight = (weight.mT if self.is_transposed else weight).contiguous()
            is_flat = self.holder is not self.module  # DBRX
            self._replace(nn.Parameter(weight.flatten(0, 1) if is_flat else weight), layer.bias)
        if self._is_taken_over:
            config = vars(self.module).pop("_unpacked_config")
            if self.family:
                del self.module.forward
            else:
                self.module.config = config

    @property
    def _is_taken_over(self) -> bool:
        return "_unpacked_config" in vars(self.module)

    def _replace(self, weight: nn.Module | nn.Parameter, bias: nn.Parameter | None) -> None:
        delattr(self.holder, self.attribute)
        setattr(self.holder, self.attribute, weight)
        if hasattr(self.holder, bias_name := f"{self.attribute}_bias"):
            setattr(self.holder, bias_name, bias)


def stack_slots(model: nn.Module) -> dict[str, Slot]:
    slots: dict[str, Slot] = {}
    for name, module in model.named_modules():
        if _uses_registry(module):
            paths: tuple[str, ...] = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        elif family := _FAMILIES.get(type(module).__name__):
            paths = family.stacks
        else:
            continue
        for path in paths:
            slot = Stack(module, name, path)
            if getattr(slot.holder, slot.attribute) is not None:
                slots[f"{name}.{path}".lstrip(".")] = slot
    return slots


def _uses_registry(module: nn.Module) -> bool:
    return hasattr(module, "is_concatenated") and hasattr(module, "has_gate")


def convert_experts(
    model: nn.Module,
    filter: Callable[[str, nn.Module], bool] | None = None,
    *,
    scale_rule: str = "floor",
) -> list[str]:
    """Quantizes, in place, the routed experts of a `transformers` MoE. Returns the weights' names.

    `filter(name, module)` is asked for each module of experts, or for each `nn.Linear` where the
    experts are made of those. Routers and shared experts are left to `convert_linears`.
    """
    lists = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if name.split(".")[-1] == "experts" and isinstance(module, nn.ModuleList | nn.ModuleDict)
    )
    linears = {name: slot for name, slot in linear_slots(model).items() if name.startswith(lists)}
    slots = stack_slots(model) | linears
    if not slots:
        raise ValueError(
            f"convert_experts: found no routed experts in this {type(model).__name__}; "
            "mla_fx.nn.convert_linears packs linear layers"
        )
    if filter is not None:  # by the module, so that its stacks are packed together
        names = {name: getattr(slot, "module_name", name) for name, slot in slots.items()}
        slots = {name: slot for name, slot in slots.items() if filter(names[name], slot.module)}
    return convert(model, slots, None, scale_rule)
