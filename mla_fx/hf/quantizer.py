"""Our entry in the quantizer registry of `transformers`, whose loader does the rest."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import AutoHfQuantizer, HfQuantizer
from transformers.quantizers.auto import register_quantizer

from mla_fx.formats import BLOCK
from mla_fx.hf.conventions import TransformersConventions
from mla_fx.hf.experts import NAME
from mla_fx.hf.placement import Names, Pieces, place_packed
from mla_fx.hf.recipes import Recipe, RecipeConverter, expand_fp8, expand_packed, keep_packed
from mla_fx.hf.saving import PackedConfig, note_packed_layers, quantization_of, untie_packed_layers
from mla_fx.hf.stacks import Stack
from mla_fx.nn.checkpoints import PackedWeight, other_tensors, packed_weights
from mla_fx.nn.files import read_files
from mla_fx.nn.slots import Slot

# How activations were quantized, which we do not do.
_IDLE = "input_scale", "output_scale", "input_zero_point", "output_zero_point", "activation_scale"


def is_quantized(key: str, tensor: Tensor) -> bool:
    is_narrow = tensor.itemsize == 1 and tensor.dtype != torch.bool
    return is_narrow or (key.endswith(("weight", "_packed")) and not tensor.is_floating_point())


def fp8_up_projections(tensors: Mapping[str, Tensor]) -> list[str]:
    keys = (key for key in tensors if key.endswith(".kv_b_proj.weight"))
    return [key for key in keys if tensors[key].dtype == torch.float8_e4m3fn]


class _KeepsPacked(HfQuantizer):
    """Takes over the MXFP4 layers. The next class in line handles those in other formats."""

    packed_config: PackedConfig
    recipes: dict[str, Recipe]

    def preprocess_model(self, model: Any, **keywords: Any) -> None:
        files = keywords["checkpoint_files"] or []
        if not files or not all(file.endswith(".safetensors") for file in files):
            raise ValueError("MXFP4 weights load only from safetensors files")
        tensors, others = read_files(files), self.packed_config.others
        packed = packed_weights(tensors, skip_other_formats=others is not None)
        plain = other_tensors(tensors, packed)
        _check_plain(plain, packed, others)
        conventions = TransformersConventions(model)
        slots, state = conventions.slots(), model.state_dict()
        names = Names(model, slots, self.packed_config.key_mapping)
        placed, _ = place_packed(names, slots, packed)
        if placed and getattr(model.config, "distributed_config", None):
            raise ValueError("packed layers cannot be sharded; spread them with `device_map`")

        super().preprocess_model(model, **keywords)
        self.recipes = {}
        for target, pieces in placed.items():
            if target in slots:
                self.recipes |= keep_packed(target, pieces)
                _make_room(model, target, slots[target], pieces, tensors)
            else:  # an embedding, or a subclass of nn.Linear
                _check_shape(pieces.first.keys[0], pieces.shape, state[target].shape)
                self.recipes[target] = expand_packed(pieces, state[target].dtype)
        if others and others["quant_method"] == "fp8":
            self._expand_up_projections(model, names, slots, plain)
        untie_packed_layers(model)

        now = model.state_dict()
        self.expected = {
            key: (have.shape, conventions.dtype_to_load(key, have))
            for key, have in now.items()
            if key not in state or (have.shape, have.dtype) == (state[key].shape, state[key].dtype)
            if key in state or key in self.recipes
        }

    def _expand_up_projections(
        self, model: Any, names: Names, slots: Mapping[str, Slot], plain: Mapping[str, Tensor]
    ) -> None:
        """The FP8 kernel is opaque to the pass, which absorbs only a product that it can see."""
        config, expanded = self.quantization_config, []
        for key in fp8_up_projections(plain):
            if (name := names.slot_of.get(names.find(key)[0] or "")) is not None:
                slot = slots[name]
                slot.put(slot.module)
                recipe = expand_fp8(plain, key, config.weight_block_size, slot.dtype)
                self.recipes[f"{name}.weight"] = recipe
                expanded.append(name)
        config.modules_to_not_convert = [*self.modules_to_not_convert, *expanded]

    def update_weight_conversions(self, *arguments: Any, **keywords: Any) -> list[Any]:
        transforms = super().update_weight_conversions(*arguments, **keywords)
        return [RecipeConverter(self.recipes, transforms), *transforms]

    def get_new_dtype(self, converter: Any, *arguments: Any) -> torch.dtype | None:
        if isinstance(converter, RecipeConverter):
            return None
        return super().get_new_dtype(converter, *arguments)

    def postprocess_model(self, model: Any, **keywords: Any) -> Any:
        # With any quantizer, some releases check no shape, and cast no tensor that they renamed.
        for key, (shape, dtype) in self.expected.items():
            tensor = model.get_parameter_or_buffer(key)
            _check_shape(key, tensor.shape, shape)
            if tensor.dtype != dtype and min(tensor.itemsize, dtype.itemsize) > 1:
                tensor.data = tensor.data.to(dtype)
        self.recipes, self.expected = {}, {}  # they keep the files mapped
        super().postprocess_model(model, **keywords)
        note_packed_layers(model)
        if quantization_of(model.config) and not hasattr(model, "hf_quantizer"):
            # The other quantizer expanded its layers, and left.
            model.is_quantized, model.hf_quantizer = True, _Registered(PackedConfig())
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        model = super()._dequantize(model, dtype=dtype)
        for slot in TransformersConventions(model).slots().values():
            slot.expand(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        model._weight_conversions = None
        return model


class _NoOthers(HfQuantizer):
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        return model


class _OnlyPacked(_KeepsPacked, _NoOthers):
    pass


@register_quantizer(NAME)
class _Registered(HfQuantizer):
    """Extends the quantizer of the other layers, so that they load exactly as they would."""

    def __new__(cls, config: PackedConfig, pre_quantized: bool = True) -> Any:
        if config.others is None:
            quantizer = _OnlyPacked(config, pre_quantized=pre_quantized)
        else:
            quantizer = AutoHfQuantizer.from_config(config.others, pre_quantized=pre_quantized)
            quantizer.__class__ = _extended(quantizer.__class__)
        quantizer.packed_config, quantizer.recipes = config, {}
        return quantizer


@functools.cache
def _extended(theirs: type) -> type:
    return type(f"Packed{theirs.__name__}", (_KeepsPacked, theirs), {})


def _make_room(
    model: nn.Module, name: str, slot: Slot, pieces: Pieces, tensors: Mapping[str, Tensor]
) -> None:
    key, has_bias = pieces.first.keys[0], pieces.first.bias is not None
    slot.check_fits(name, key, pieces.shape, has_bias)
    if tensors[key].dtype == torch.float4_e2m1fn_x2:
        raise ValueError(
            f"{key} is stored as F4, which the loader of transformers cannot read; "
            "mla_fx.nn.load_checkpoint can"
        )
    if isinstance(slot, Stack):  # the other quantizer may have replaced it
        model.set_submodule(slot.module_name, slot.module)
    *rows, depth = pieces.shape
    # In the file's types, to which the loader casts: E8M0 to uint8 would go by value.
    codes, scales = (
        torch.empty(*rows, depth // size, dtype=tensors[each].dtype, device="meta")
        for size, each in zip((2, BLOCK), pieces.first.keys, strict=False)
    )
    slot.fill(PackedWeight(codes, scales, torch.empty(rows, device="meta") if has_bias else None))
    assert slot.packed is not None
    slot.packed._is_hf_initialized = True  # type: ignore[assignment]


def _check_plain(
    plain: Mapping[str, Tensor], packed: Mapping[str, PackedWeight], others: Any
) -> None:
    for key, tensor in plain.items():
        if others is None and tensor.dim() > 1 and is_quantized(key, tensor):
            raise ValueError(
                f"{key} is {tensor.dtype}, but is no part of a whole MXFP4 weight, and the "
                "config names no other format"
            )
        layer = key
        while layer := layer.rpartition(".")[0]:
            if layer in packed and not key.endswith(_IDLE):  # an online rotation, say
                raise ValueError(f"{key} belongs to a packed layer, which has no use for it")


def _check_shape(key: str, given: Any, wanted: Any) -> None:
    if list(given) != list(wanted):
        raise ValueError(f"{key} has shape {list(given)}, but the model's is {list(wanted)}")
