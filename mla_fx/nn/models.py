"""Packs the layers of a whole model. Everything is checked before anything changes."""

from collections.abc import Callable, Mapping

from torch import nn

from mla_fx.nn.conventions import conventions_of
from mla_fx.nn.slots import Slot, linear_slots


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
    return convert(model, linear_slots(model), filter, scale_rule)


def convert(
    model: nn.Module, slots: Mapping[str, Slot], filter: Callable[..., bool] | None, scale_rule: str
) -> list[str]:
    first_names: dict[Slot, str] = {}
    for name, slot in slots.items():
        first_names.setdefault(slot, name)
    weights = {
        name: slot.quantize(name, scale_rule)
        for slot, name in first_names.items()
        if not slot.packed and (filter is None or filter(name, slot.module))
    }
    for name, weight in weights.items():
        slots[name].fill(weight)
    conventions_of(model).note_packed_layers()
    return list(weights)
