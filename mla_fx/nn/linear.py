"""`MXFP4Linear`, and what it shares with a stack of packed experts."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from mla_fx.formats import BLOCK, CODE_TYPES, FLOAT_TYPES, SCALE_TYPES, as_bytes, dequantize_mxfp4
from mla_fx.nn.checkpoints import PackedWeight, find_packed_weight
from mla_fx.nn.files import Source, read_tensors
from mla_fx.nn.read_only import FROZEN, read_only
from mla_fx.ops.linear import mxfp4_linear
from mla_fx.ops.quantize import quantize_mxfp4

Layer = TypeVar("Layer", bound="PackedLayer")


class PackedLayer(nn.Module):
    """Holds a frozen MXFP4 weight, or one for each expert, and a bias."""

    codes: Tensor
    scales: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        experts: int | None = None,
    ) -> None:
        nn.Module.__init__(self)  # not that of nn.Linear, which would allocate the weight
        if in_features % BLOCK:
            raise ValueError(f"MXFP4Linear: in_features is {in_features}, not a multiple of 32")
        self.in_features, self.out_features, self.experts = in_features, out_features, experts
        self._dtype = dtype or torch.get_default_dtype()
        rows = (out_features,) if experts is None else (experts, out_features)
        for name, length in ("codes", in_features // 2), ("scales", in_features // BLOCK):
            self.register_buffer(name, torch.zeros(*rows, length, dtype=torch.uint8, device=device))
        zeros = nn.Parameter(torch.zeros(rows, dtype=dtype, device=device)) if bias else None
        self.register_parameter("bias", zeros)

    @classmethod
    def _holding(cls: type[Layer], packed: PackedWeight, dtype: torch.dtype) -> Layer:
        *experts, columns, length = packed.codes.shape
        layer = cls(2 * length, columns, False, "meta", dtype, experts=next(iter(experts), None))
        layer.codes, layer.scales = packed.codes, packed.scales
        if (bias := packed.bias) is not None:
            learns = bias.requires_grad or not isinstance(bias, nn.Parameter)
            layer.bias = nn.Parameter(bias.detach().to(dtype, copy=True), learns)
        return layer

    @property
    def weight(self) -> Tensor:
        """A dequantized copy, for code that reads a linear's weight. Writing to it raises."""
        return read_only(dequantize_mxfp4(self.codes, self.scales, self._dtype))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(FROZEN)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        experts = "" if self.experts is None else f", experts={self.experts}"
        return f"{sizes}, bias={self.bias is not None}{experts}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedLayer":
        def keeping_bytes(tensor: Tensor) -> Tensor:
            if tensor.dtype != torch.uint8:
                return fn(tensor)
            # Module.type casts integer buffers too. Take only the device from such a call.
            sample = fn(tensor.new_empty(0))
            return fn(tensor) if sample.dtype == torch.uint8 else tensor.to(sample.device)

        dtype = fn(self.codes.new_empty(0, dtype=self._dtype)).dtype
        super()._apply(keeping_bytes, recurse)
        self._dtype = dtype
        return self

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, *rest: Any
    ) -> None:
        """A plain copy would convert by value: E8M0's 0.5 to the byte 0, say."""
        errors, count = rest[-1], len(rest[-1])
        for name, types in ("codes", CODE_TYPES), ("scales", SCALE_TYPES):
            if not isinstance(given := state_dict.get(prefix + name), Tensor):
                continue
            shape = list(getattr(self, name).shape)
            if given.dtype not in types:
                errors.append(f"{prefix}{name} is {given.dtype}, but MXFP4 needs one of {types}")
            elif list(given.shape) != shape:
                errors.append(f"{prefix}{name} has shape {list(given.shape)}, not {shape}")
            else:
                state_dict[prefix + name] = as_bytes(given)
        if len(errors) == count:  # never new codes beside old scales
            super()._load_from_state_dict(state_dict, prefix, *rest)


class MXFP4Linear(PackedLayer, nn.Linear):  # type: ignore[override, misc]
    """`nn.Linear` with a frozen MXFP4 weight. The output has the input's type.

    The state dict holds `codes`, uint8 [out, in / 2] with the low nibble first; `scales`, uint8
    [out, in / 32] in E8M0; and `bias`, [out]. With `experts`, each gains a first dimension of that
    size, and the input is [experts, rows, in]. A new layer is all zeros.
    """

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, scale_rule: str = "floor") -> "MXFP4Linear":
        """A quantized copy. `scale_rule` is that of `mla_fx.ops.quantize_mxfp4`."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"MXFP4Linear.from_linear: got a {type(linear).__name__}, not a Linear")
        packed = PackedWeight(*quantize_mxfp4(linear.weight, scale_rule=scale_rule), linear.bias)
        return cls._holding(packed, linear.weight.dtype).train(linear.training)

    @classmethod
    def from_checkpoint(cls, source: Source, name: str) -> "MXFP4Linear":
        """One layer of a checkpoint, on the CPU. `source` is as for `load_checkpoint`.

        `name` is what the layer's keys begin with: "model.layers.0.mlp.experts.down_proj".
        """
        tensors = read_tensors(source, prefix=name.removesuffix("_weight"))
        packed = find_packed_weight(tensors, name)
        dtype = torch.bfloat16 if packed.bias is None else packed.bias.dtype
        return cls._holding(packed.copy_to("cpu"), dtype)

    def forward(self, input: Tensor) -> Tensor:
        return mxfp4_linear(autocast(input), self.codes, self.scales, self.bias)


def autocast(input: Tensor) -> Tensor:
    """As `nn.Linear` casts its input."""
    device = input.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and input.dtype in FLOAT_TYPES:
        return input.to(torch.get_autocast_dtype(device))
    return input
