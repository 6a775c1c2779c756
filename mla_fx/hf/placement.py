"""Finds where a checkpoint's weights go in a model, by the renamings of `transformers` itself."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from mla_fx.formats import as_bytes
from mla_fx.nn.checkpoints import PackedWeight
from mla_fx.nn.slots import Slot

# Quantizers split the experts up even where the model's own files stack them, as in gpt-oss.
_SPLIT_BY_QUANTIZERS = (
    (("gate_proj", "up_proj"), "gate_up_proj"),
    (("gate_up_proj",), "gate_up_proj"),
    (("down_proj",), "down_proj"),
)


class Names:
    """Turns a checkpoint's keys into those of the unpacked model."""

    def __init__(
        self, model: Any, slots: Mapping[str, Slot], key_mapping: dict[str, str] | None = None
    ) -> None:
        transforms = get_model_conversion_mapping(model, key_mapping)
        self.renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self.prefix = model.base_model_prefix
        self.slot_of = {name + slot.weight_ending: name for name, slot in slots.items()}
        self.keys = dict.fromkeys([*model.state_dict(), *self.slot_of], True)

    def find(self, key: str, further: Collection[Any] = ()) -> tuple[str | None, Any, str]:
        """The model's key, if it has one; the converter on the way; and the pattern it matched."""
        for renamings, converters in (self.renamings, [*self.converters, *further]), ([], []):
            new, pattern = rename_source_key(key, renamings, converters, self.prefix, self.keys)
            if new in self.keys:
                converter = next((c for c in converters if pattern in c.source_patterns), None)
                return new, converter, pattern
        return None, None, ""


class Pieces(NamedTuple):
    """The packed weights of a checkpoint that make one weight of the model."""

    parts: list[list[PackedWeight]]  # such as gate and up; of each, one weight or one an expert
    one_by_one: bool
    interleaved: bool

    @property
    def first(self) -> PackedWeight:
        return self.parts[0][0]

    @property
    def shape(self) -> list[int]:
        *experts, rows, depth = self.first.shape
        return [*[len(self.parts[0])] * self.one_by_one, *experts, len(self.parts) * rows, depth]

    def keys(self, field: int) -> list[str]:
        """Fields count as in `PackedWeight`: codes, scales, bias."""
        return [weight.keys[field] for part in self.parts for weight in part]

    def join(self, field: int, tensors: Mapping[str, Tensor] | None = None) -> Tensor:
        """From `tensors`, if a loader has read the pieces again. A lone piece is not copied."""
        like: Any = self.first[field]

        def piece(weight: PackedWeight) -> Tensor:
            tensor: Any = weight[field] if tensors is None else tensors[weight.keys[field]]
            return tensor if field == 2 else as_bytes(tensor).view(like.shape)

        parts = [list(map(piece, part)) for part in self.parts]
        stacks = [torch.stack(part) if self.one_by_one else part[0] for part in parts]
        if len(stacks) == 1:
            return stacks[0]
        rows = len(self.shape) - 2
        return torch.stack(stacks, rows + self.interleaved).flatten(rows, rows + 1)

    def joined(self) -> PackedWeight:
        bias = None if self.first.bias is None else self.join(2)
        return PackedWeight(self.join(0), self.join(1), bias, self.first.keys)


def place_packed(
    names: Names, slots: Mapping[str, Slot], packed: Mapping[str, PackedWeight]
) -> tuple[dict[str, Pieces], dict[str, PackedWeight]]:
    """The pieces for each slot or other key of the model, and the weights that have no place."""
    further = [
        WeightConverter(
            [f"experts.*.{part}.weight" for part in parts], f"experts.{stack}", [MergeModulelist()]
        )
        for parts, stack in _SPLIT_BY_QUANTIZERS
    ]
    found: dict[str, dict[tuple[int, int], PackedWeight]] = defaultdict(dict)
    layouts, left = {}, {}
    for name, weight in packed.items():
        places = (names.find(key, further) for key in (f"{name}.weight", name))
        key, converter, pattern = next((place for place in places if place[0]), (None, None, ""))
        if key is None:
            left[name] = weight
            continue
        patterns = converter.source_patterns if converter else [pattern]
        one_by_one = converter is not None and _stacks_experts(converter, weight)
        expert = int(re.findall(r"\.(\d+)\.", name)[-1]) if one_by_one else 0
        target = names.slot_of.get(key, key)
        other = found[target].setdefault((patterns.index(pattern), expert), weight)
        if other is not weight:
            raise ValueError(f"{other.keys[0]} and {weight.keys[0]} both hold {target}")
        layouts[target] = patterns, one_by_one
    placed = {}
    for target, pieces in found.items():
        patterns, one_by_one = layouts[target]
        interleaved = getattr(slots.get(target), "is_interleaved", False)
        placed[target] = Pieces(_in_order(target, pieces, patterns), one_by_one, interleaved)
    return placed, left


def place_plain(names: Names, model: Any, plain: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames and stacks unpacked tensors. Those without a place keep their names."""
    placed, groups = {}, {}
    for key in sorted(plain, key=dot_natural_key):
        new, converter, pattern = names.find(key)
        if converter is None:
            placed[new or key] = plain[key]
            continue
        if new not in groups:
            groups[new] = copy.deepcopy(converter)
        groups[new].add_tensor(new, key, pattern, plain[key])
    for new, group in groups.items():
        try:
            converted = group.convert(new, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            first = min(group.layer_targets[new], key=dot_natural_key)
            raise ValueError(f"{first} and its siblings do not make {new}: {error}") from error
        placed |= {key: t[0] if isinstance(t, list) else t for key, t in converted.items()}
    return placed


def _stacks_experts(converter: Any, weight: PackedWeight) -> bool:
    """A transpose does not count: a packed weight is [out, in], however the model keeps it."""
    kinds = set(map(type, converter.operations))
    if len(converter.target_patterns) > 1 or kinds - {MergeModulelist, Concatenate, Transpose}:
        raise ValueError(
            f"{weight.keys[0]} is packed, so it cannot go through {converter.operations}, as this "
            "model's weights must"
        )
    return MergeModulelist in kinds


def _in_order(
    target: str, pieces: Mapping[tuple[int, int], PackedWeight], patterns: list[str]
) -> list[list[PackedWeight]]:
    first, count = next(iter(pieces.values())), 1 + max(expert for _, expert in pieces)
    for part, pattern in enumerate(patterns):
        for expert in range(count):
            if (weight := pieces.get((part, expert))) is None:
                name = pattern.replace("*", str(expert)).replace("\\", "").strip(".")
                raise ValueError(
                    f"{first.keys[0]} is packed, but the checkpoint has no packed {name} to go "
                    f"with it into {target}"
                )
            if (weight.shape, weight.bias is None) != (first.shape, first.bias is None):
                raise ValueError(
                    f"{weight.keys[0]}, of shape {weight.shape}, differs in shape or bias from "
                    f"{first.keys[0]}, of shape {first.shape}"
                )
    return [[pieces[part, expert] for expert in range(count)] for part in range(len(patterns))]
