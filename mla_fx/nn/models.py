"""Puts `MXFP4Linear`s into a whole model. Everything is checked before anything changes."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from mla_fx.nn.checkpoints import PackedWeight, Source, packed_weights, read_tensors
from mla_fx.nn.linear import MXFP4Linear


def convert_linears(
    model: nn.Module,
    filter: Callable[[str, nn.Linear], bool] | None = None,
    *,
    scale_rule: str = "floor",
) -> list[str]:
    """Quantizes, in place, each `nn.Linear` that `filter(name, linear)` accepts. Returns the names.

    Subclasses of `nn.Linear` are left alone, since they may compute something else.
    """
    if type(model) is nn.Linear:
        raise ValueError(
            "convert_linears: the model is itself a Linear; use MXFP4Linear.from_linear"
        )
    layers: dict[nn.Module, MXFP4Linear] = {}
    names = []
    for name, module in model.named_modules():
        if type(module) is not nn.Linear or not (filter is None or filter(name, module)):
            continue
        _require_no_hooks(name, module)
        try:
            layers[module] = MXFP4Linear.from_linear(module, scale_rule=scale_rule)
        except (TypeError, ValueError) as error:
            message = (
                f"cannot convert {name}, so nothing was changed; `filter` can skip it: {error}"
            )
            raise type(error)(message) from error
        names.append(name)
    _replace(model, layers)
    return names


def load_checkpoint(model: nn.Module, source: Source, *, strict: bool = True) -> list[str]:
    """Loads a checkpoint without expanding its MXFP4 weights. Returns those layers' names.

    `source` is a safetensors file, a folder of them, or a state dict. Each `nn.Linear` whose weight
    is packed becomes an `MXFP4Linear`, and other tensors load as usual. What was on the meta device
    ends up on the CPU. With `strict`, a missing or unexpected key is an error.
    """
    tensors = read_tensors(source)
    packed = packed_weights(tensors)
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, weight in packed.items():
        _check_layer(name, modules.get(name), weight)
    replaced = {modules[name]: weight for name, weight in packed.items()}

    used = {key for weight in packed.values() for key in weight.keys}
    plain = {key: tensor for key, tensor in tensors.items() if key not in used}
    state = {
        key: tensor
        for key, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and modules.get(key.rpartition(".")[0]) not in replaced
    }
    _check_plain(state, plain, strict)

    layers = {module: _layer_like(module, weight) for module, weight in replaced.items()}
    _load_plain(modules, state, plain)
    _replace(model, layers)
    return list(packed)


def _require_no_hooks(name: str, module: nn.Module) -> None:
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        raise ValueError(
            f"{name} has hooks that a new layer would lose, so nothing was changed; add them later"
        )


def _check_layer(name: str, module: nn.Module | None, weight: PackedWeight) -> None:
    if module is None or type(module) not in (nn.Linear, MXFP4Linear):
        found = "no such module" if module is None else f"a {type(module).__name__} there"
        raise ValueError(
            f"{weight.keys[0]} is packed, but the model has {found}; {name} must be an nn.Linear "
            "or an MXFP4Linear. MXFP4Linear.from_checkpoint reads one layer for use elsewhere"
        )
    _require_no_hooks(name, module)
    experts = getattr(module, "experts", None)
    wanted = [*([] if experts is None else [experts]), module.out_features, module.in_features]
    given = [*weight.codes.shape[:-1], 2 * weight.codes.shape[-1]]
    if given != wanted:
        raise ValueError(
            f"{weight.keys[0]} holds a weight of shape {given}, but {name} is {wanted}"
        )
    if (module.bias is None) != (weight.bias is None):
        which = "the model" if weight.bias is None else "the checkpoint"
        raise ValueError(f"only {which} has a bias for {name}")


def _check_plain(state: Mapping[str, Tensor], plain: Mapping[str, Tensor], strict: bool) -> None:
    for key in state.keys() & plain.keys():
        have, given = state[key], plain[key]
        if have.shape != given.shape:
            raise ValueError(
                f"{key} has shape {list(given.shape)}, but the model's is {list(have.shape)}"
            )
        if given.dtype != have.dtype and given.itemsize == 1 and have.is_floating_point():
            raise ValueError(f"{key} is {given.dtype}, a quantized format other than MXFP4")
    loaded = {id(state[key]) for key in state.keys() & plain.keys()}  # tied weights are saved once
    missing = [key for key, tensor in state.items() if id(tensor) not in loaded]
    unexpected = [key for key in plain if key not in state]
    if strict and (missing or unexpected):
        raise ValueError(
            f"the checkpoint lacks {_some(missing)}, and the model lacks {_some(unexpected)}; "
            "strict=False loads the rest"
        )


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    return ", ".join(keys[:5]) + more or "nothing"


def _layer_like(module: nn.Module, weight: PackedWeight) -> MXFP4Linear:
    if isinstance(module, MXFP4Linear):
        device, dtype = module.codes.device, module._dtype
    else:
        device, dtype = module.weight.device, module.weight.dtype  # type: ignore[assignment]
    copy = weight.copy_to("cpu" if device.type == "meta" else device)
    return MXFP4Linear._holding(copy, dtype).train(module.training)


@torch.no_grad()
def _load_plain(
    modules: Mapping[str, nn.Module], state: Mapping[str, Tensor], plain: Mapping[str, Tensor]
) -> None:
    real: dict[int, Tensor] = {}  # for each meta tensor, so that tied weights stay tied
    for key in state.keys() & plain.keys():
        have = state[key]
        if not have.is_meta:
            have.copy_(plain[key])
            continue
        value = plain[key].to("cpu", have.dtype, copy=True)
        is_parameter = isinstance(have, nn.Parameter)
        real[id(have)] = nn.Parameter(value, have.requires_grad) if is_parameter else value
    for key, have in state.items():
        if id(have) in real:
            owner, _, name = key.rpartition(".")
            setattr(modules[owner], name, real[id(have)])


def _replace(model: nn.Module, layers: Mapping[nn.Module, MXFP4Linear]) -> None:
    """Wherever each module occurs, so that shared layers stay shared."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child is not None and child in layers:
                setattr(parent, name, layers[child])
