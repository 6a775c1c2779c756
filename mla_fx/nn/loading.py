"""`load_checkpoint`. Everything is checked before anything changes."""

import warnings
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from mla_fx.errors import MlaFxWarning
from mla_fx.formats import CODE_TYPES, SCALE_TYPES, as_bytes
from mla_fx.nn.checkpoints import PackedWeight, other_tensors, packed_weights
from mla_fx.nn.conventions import Conventions, conventions_of
from mla_fx.nn.files import Source, read_tensors
from mla_fx.nn.slots import Slot

_KEYS_OF_A_SLOT = "", "_bias", ".weight", ".bias", ".codes", ".scales"


def load_checkpoint(model: nn.Module, source: Source, *, strict: bool = True) -> list[str]:
    """Loads a checkpoint without expanding its MXFP4 weights. Returns those layers' names.

    `source` is a safetensors file, a folder of them, or a state dict. Each `nn.Linear` whose weight
    is packed becomes an `MXFP4Linear`, and other tensors load as usual. What was on the meta device
    ends up on the CPU. With `strict`, a missing or unexpected key is an error.
    """
    conventions = conventions_of(model)
    slots = conventions.slots()
    tensors = read_tensors(source)
    packed = packed_weights(tensors)
    packed, plain = conventions.in_model_names(packed, other_tensors(tensors, packed), slots)
    packed = _weights_that_fit(model, slots, packed, strict)

    filled = {slots[name] for name in packed}
    replaced = {name + end for name in slots if slots[name] in filled for end in _KEYS_OF_A_SLOT}
    state = {
        key: tensor
        for key, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and key not in replaced
    }
    values = _values_that_fit(state, plain)
    missing = [key for key, tensor in state.items() if tensor not in values]
    _check_keys(missing, [key for key in plain if key not in state], strict)
    buffers = conventions.computed_buffers()
    _require_nothing_on_meta(model, {*replaced, *buffers, *state} - {*missing})
    if missing:
        message = f"the checkpoint lacks {some(missing)}, so the model keeps its own values there"
        warnings.warn(message, MlaFxWarning, stacklevel=2)

    names = list(packed)
    for name in names:
        device = slots[name].device
        slots[name].fill(packed.pop(name).copy_to("cpu" if device.type == "meta" else device))
    _load_plain(conventions, state, values)
    for key, buffer in buffers.items():
        _set(model, key, buffer)
    conventions.note_packed_layers()
    return names


def some(keys: Collection[str]) -> str:
    more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    return ", ".join(list(keys)[:5]) + more


def _weights_that_fit(
    model: nn.Module, slots: Mapping[str, Slot], packed: Mapping[str, PackedWeight], strict: bool
) -> dict[str, PackedWeight]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, weight in packed.items():
        key = weight.keys[0]
        if name in slots:
            slots[name].check_fits(name, key, weight.shape, weight.bias is not None)
        elif name in modules:
            raise ValueError(
                f"{key} is packed, but the model has a {type(modules[name]).__name__} there; "
                f"{name} must be an nn.Linear or an MXFP4Linear. MXFP4Linear.from_checkpoint reads "
                "one layer for use elsewhere"
            )
        elif strict:
            raise ValueError(f"{key} is packed, but the model has no such module as {name}")
    return {name: weight for name, weight in packed.items() if name in slots}


def _values_that_fit(
    state: Mapping[str, Tensor], plain: Mapping[str, Tensor]
) -> dict[Tensor, Tensor]:
    """The checkpoint's value for each tensor of the model. Tied weights need only one of theirs."""
    values: dict[Tensor, Tensor] = {}
    for key, have in state.items():
        if (given := plain.get(key)) is None:
            continue
        if have.shape != given.shape:
            raise ValueError(
                f"{key} has shape {list(given.shape)}, but the model's is {list(have.shape)}"
            )
        if have.dtype == torch.uint8 and given.dtype in CODE_TYPES + SCALE_TYPES:
            given = as_bytes(given)  # a copy would convert by value: E8M0's 0.5 to the byte 0
        elif given.dtype != have.dtype and given.itemsize == 1 and have.is_floating_point():
            raise ValueError(f"{key} is {given.dtype}, a quantized format other than MXFP4")
        elif given.is_floating_point() and have.dtype == torch.uint8:
            raise ValueError(f"{key} is {given.dtype}, but the model's holds bytes")
        if given.is_meta:
            raise ValueError(f"{key} is on the meta device in the checkpoint, so it has no values")
        if have in values and not torch.equal(values[have], given):
            raise ValueError(f"the model ties {key} to a weight that differs in the checkpoint")
        values[have] = given
    return values


def _check_keys(missing: list[str], unexpected: list[str], strict: bool) -> None:
    if strict and missing:
        also = f", and the model lacks {some(unexpected)}" if unexpected else ""
        raise ValueError(f"the checkpoint lacks {some(missing)}{also}")
    if strict and unexpected:
        raise ValueError(f"the model lacks {some(unexpected)}; strict=False skips these")


def _require_nothing_on_meta(model: nn.Module, loaded: Collection[str]) -> None:
    left = [
        key
        for prefix, module in model.named_modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(value, Tensor) and value.is_meta
        if (key := f"{prefix}.{name}".lstrip(".")) not in loaded
    ]
    if left:
        raise ValueError(
            f"the checkpoint has no values for {some(left)}, which would stay on the meta device; "
            "build those on a real device"
        )


@torch.no_grad()
def _load_plain(
    conventions: Conventions, state: Mapping[str, Tensor], values: dict[Tensor, Tensor]
) -> None:
    real: dict[Tensor, Tensor] = {}  # for each meta tensor, so that tied weights stay tied
    for key, have in state.items():
        if (given := values.pop(have, None)) is not None:
            dtype = conventions.dtype_to_load(key, have)
            if have.is_meta:
                value = given.to("cpu", dtype, copy=True)
                is_parameter = isinstance(have, nn.Parameter)
                real[have] = nn.Parameter(value, have.requires_grad) if is_parameter else value
            elif dtype == have.dtype:
                have.copy_(given)
            else:
                have.data = given.to(have.device, dtype, copy=True)
        if have in real:
            _set(conventions.model, key, real[have])


def _set(model: nn.Module, key: str, value: Tensor) -> None:
    owner, _, name = key.rpartition(".")
    setattr(model.get_submodule(owner), name, value)
