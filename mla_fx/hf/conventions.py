"""Lets `mla_fx.nn` treat a `transformers` model as `from_pretrained` does."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mla_fx.hf.placement import Names, place_packed, place_plain
from mla_fx.hf.saving import note_packed_layers
from mla_fx.hf.stacks import stack_slots
from mla_fx.nn.checkpoints import PackedWeight
from mla_fx.nn.conventions import Conventions
from mla_fx.nn.slots import Slot


class TransformersConventions(Conventions):
    """The model may also be a part of a `transformers` model, or hold one."""

    model: Any

    def slots(self) -> dict[str, Slot]:
        return super().slots() | stack_slots(self.model)

    def in_model_names(
        self, packed: dict[str, PackedWeight], plain: dict[str, Tensor], slots: Mapping[str, Slot]
    ) -> tuple[dict[str, PackedWeight], dict[str, Tensor]]:
        if not isinstance(self.model, PreTrainedModel):
            return packed, plain
        names = Names(self.model, slots)
        placed, left = place_packed(names, slots, packed)
        for target, pieces in placed.items():
            left[target if target in slots else target.rpartition(".")[0]] = pieces.joined()
        return left, place_plain(names, self.model, plain)

    def dtype_to_load(self, key: str, have: Tensor) -> torch.dtype:
        """Routers' biases and the like stay in float32."""
        if isinstance(self.model, PreTrainedModel):
            for pattern, dtype in self.model._get_dtype_plan(have.dtype).items():
                if re.search(pattern.replace("*", ".*"), key):
                    return dtype
        return have.dtype

    def computed_buffers(self) -> dict[str, Tensor]:
        """Rotary tables and the like, from `_init_weights` on a copy of their module."""
        buffers = {}
        owners: dict[str, Any] = {}  # for each module, the innermost model that it is part of
        for prefix, module in self.model.named_modules():
            outer = owners.get(prefix.rpartition(".")[0])
            owners[prefix] = owner = module if isinstance(module, PreTrainedModel) else outer
            own = dict(module.named_buffers(recurse=False))
            names = [n for n in module._non_persistent_buffers_set & own.keys() if own[n].is_meta]
            if not names or owner is None:
                continue
            twin = copy.deepcopy(module)
            for name in names:
                unset = torch.nan if own[name].is_floating_point() else 0
                setattr(twin, name, torch.full_like(own[name], unset, device="cpu"))
            with torch.no_grad():
                owner._init_weights(twin)
            for name in names:
                if not (value := getattr(twin, name)).isnan().any():
                    buffers[f"{prefix}.{name}".lstrip(".")] = value
        return buffers

    def note_packed_layers(self) -> None:
        note_packed_layers(self.model)
