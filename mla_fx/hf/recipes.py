"""Has the loader of `transformers` make the tensors that we name from the keys that we name."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from mla_fx.formats import SCALE_TYPES, decode_scales, dequantize_mxfp4
from mla_fx.hf.placement import Pieces

_PATTERN = "packed"  # the loader tells converters apart by their patterns


class Recipe(NamedTuple):
    keys: list[str]  # of the checkpoint
    make: Callable[[Mapping[str, Tensor]], Tensor]  # from those, on the device where it belongs


def keep_packed(name: str, pieces: Pieces) -> dict[str, Recipe]:
    fields = ("codes", "scales", "bias")[: len(pieces.first.keys)]
    return {
        f"{name}.{field}": Recipe(pieces.keys(number), functools.partial(pieces.join, number))
        for number, field in enumerate(fields)
    }


def expand_packed(pieces: Pieces, dtype: torch.dtype) -> Recipe:
    return Recipe(
        pieces.keys(0) + pieces.keys(1),
        lambda tensors: dequantize_mxfp4(pieces.join(0, tensors), pieces.join(1, tensors), dtype),
    )


def expand_fp8(
    tensors: Mapping[str, Tensor], key: str, block: tuple[int, int] | None, dtype: torch.dtype
) -> Recipe:
    """For a weight with a scale for each block, or one in all."""
    keys = [f"{key}_scale_inv", f"{key.removesuffix('.weight')}.scale"]
    if (scales_key := next((each for each in keys if each in tensors), None)) is None:
        raise ValueError(f"{key} is {tensors[key].dtype}, but its scales {keys[0]} are missing")
    rows, columns = tensors[key].shape
    height, width = block or (rows, columns)
    grid = [-(-rows // height), -(-columns // width)]
    if (given := list(torch.atleast_2d(tensors[scales_key]).shape)) != grid:
        raise ValueError(f"{scales_key} has shape {given}, but the blocks of {key} take {grid}")

    def make(tensors: Mapping[str, Tensor]) -> Tensor:
        scales = tensors[scales_key].view(grid)
        scales = decode_scales(scales) if scales.dtype in SCALE_TYPES else scales.float()
        scales = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
        return (tensors[key].float() * scales[:rows, :columns]).to(dtype)

    return Recipe([key, scales_key], make)


class _Book(ConversionOps):
    def __init__(self, recipes: Mapping[str, Recipe], targets: Mapping[str, str]) -> None:
        self.recipes, self.targets = recipes, targets

    def convert(self, input_dict: Any, full_layer_name: str, **_: Any) -> dict[str, Tensor]:
        tensors = {key: tensor for key, (tensor,) in input_dict.items()}
        return {full_layer_name: self.recipes[full_layer_name].make(tensors)}

    def __deepcopy__(self, memo: Any) -> "_Book":  # the loader copies a converter for each key
        return self


class RecipeConverter(WeightConverter):
    """Goes by a table, since no pattern can tell a packed weight from its unpacked neighbours."""

    def __init__(self, recipes: Mapping[str, Recipe], transforms: list[Any]) -> None:
        # A converter sees a key only after all renamings.
        renamings = copy.deepcopy([each for each in transforms if isinstance(each, WeightRenaming)])
        targets = {
            rename_source_key(key, renamings, [])[0]: target
            for target, recipe in recipes.items()
            for key in recipe.keys
        }
        super().__init__(_PATTERN, _PATTERN, [_Book(recipes, targets)])

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        target = self.operations[0].targets.get(key)
        return (key, None) if target is None else (target, _PATTERN)

    def add_tensor(self, target_key: str, source_key: str, pattern: str, future: Any) -> None:
        super().add_tensor(target_key, source_key, source_key, future)
