"""What a model's library adds to PyTorch's rules for state dicts."""

import sys
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mla_fx.nn.checkpoints import PackedWeight
from mla_fx.nn.slots import Slot, linear_slots


class Conventions:
    """Those of a plain module: none. `mla_fx.hf.conventions` has those of `transformers`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def slots(self) -> dict[str, Slot]:
        return linear_slots(self.model)

    def in_model_names(
        self, packed: dict[str, PackedWeight], plain: dict[str, Tensor], slots: Mapping[str, Slot]
    ) -> tuple[dict[str, PackedWeight], dict[str, Tensor]]:
        return packed, plain

    def dtype_to_load(self, key: str, have: Tensor) -> torch.dtype:
        return have.dtype

    def computed_buffers(self) -> dict[str, Tensor]:
        """Values for buffers on the meta device that no checkpoint holds."""
        return {}

    def note_packed_layers(self) -> None:
        """After a change of layers, so that the library's own saving and loading still work."""


def conventions_of(model: nn.Module) -> Conventions:
    """Imports `transformers` only if the user has, and if `mla_fx.hf` supports that release."""
    if library := sys.modules.get("transformers"):
        release = tuple(map(int, library.__version__.split(".")[:2]))
        classes = {cls for module in model.modules() for cls in type(module).__mro__}
        if release >= (5, 15) and any(c.__module__.startswith("transformers.") for c in classes):
            from mla_fx.hf.conventions import TransformersConventions

            return TransformersConventions(model)
    return Conventions(model)
