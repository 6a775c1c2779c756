"""The places in a model where a packed weight can go."""

import torch
from torch import Tensor, nn

from mla_fx.formats import dequantize_mxfp4
from mla_fx.nn.checkpoints import PackedWeight
from mla_fx.nn.linear import MXFP4Linear, PackedLayer
from mla_fx.ops.quantize import quantize_mxfp4


class Slot:
    """A linear layer. `mla_fx.hf` extends this to a stack of experts."""

    weight_ending = ".weight"  # what follows the slot's name in the key of the unpacked weight

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parents: list[tuple[nn.Module, str]] = []  # all, so that shared layers stay shared

    @property
    def packed(self) -> PackedLayer | None:
        return self.module if isinstance(self.module, PackedLayer) else None

    def unpacked(self) -> tuple[Tensor, Tensor | None]:
        """The weight as [out, in] or [experts, out, in], and the bias."""
        return self.module.weight, self.module.bias  # type: ignore[return-value]

    @property
    def device(self) -> torch.device:
        return (self.packed.codes if self.packed else self.unpacked()[0]).device

    @property
    def dtype(self) -> torch.dtype:
        return self.packed._dtype if self.packed else self.unpacked()[0].dtype

    def check_fits(self, name: str, key: str, shape: list[int], has_bias: bool) -> None:
        """`key` holds a weight of that shape in the checkpoint."""
        self.require_no_hooks(name)
        if layer := self.packed:
            wanted, bias = PackedWeight(layer.codes, layer.scales, None).shape, layer.bias
        else:
            weight, bias = self.unpacked()  # type: ignore[assignment]
            wanted = list(weight.shape)
        if shape != wanted:
            raise ValueError(f"{key} holds a weight of shape {shape}, but {name} is {wanted}")
        if has_bias != (bias is not None):
            raise ValueError(
                f"only the {'checkpoint' if has_bias else 'model'} has a bias for {name}"
            )

    def require_no_hooks(self, name: str) -> None:
        module = self.module
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            raise ValueError(
                f"{name} has hooks that a new layer would lose, so nothing was changed; add them "
                "later"
            )

    def quantize(self, name: str, scale_rule: str) -> PackedWeight:
        self.require_no_hooks(name)
        weight, bias = self.unpacked()
        try:
            return PackedWeight(*quantize_mxfp4(weight, scale_rule=scale_rule), bias)
        except (TypeError, ValueError) as error:
            message = f"cannot convert {name}, so nothing was changed; `filter` can skip it"
            raise type(error)(f"{message}: {error}") from error

    def fill(self, weight: PackedWeight) -> None:
        self.put(MXFP4Linear._holding(weight, self.dtype))

    def expand(self, dtype: torch.dtype) -> None:
        if layer := self.packed:
            linear = nn.Linear(layer.in_features, layer.out_features, False, "meta")
            linear.weight = nn.Parameter(dequantize_mxfp4(layer.codes, layer.scales, dtype))
            linear.bias = layer.bias  # type: ignore[assignment]
            self.put(linear)

    def put(self, layer: nn.Module) -> None:
        self.module = layer.train(self.module.training)
        for parent, name in self.parents:
            setattr(parent, name, layer)


def linear_slots(model: nn.Module) -> dict[str, Slot]:
    """By name. Subclasses of `nn.Linear` are left out, since they may compute something else."""
    slots: dict[nn.Module, Slot] = {}
    named = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name and type(module) in (nn.Linear, MXFP4Linear):
            named[name] = slots.setdefault(module, Slot(module))
            parent, _, child = name.rpartition(".")
            named[name].parents.append((model.get_submodule(parent), child))
    return named
