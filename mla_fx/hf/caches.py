"""Caches for `transformers` that keep each token's latent and rope part side by side."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import StaticCache, StaticLayer

from mla_fx import torch_internals
from mla_fx.lowering.device import gpu

_SCALES = ("token", "tensor")
_HEADROOM = 16  # how far later tokens may exceed the prompt under one scale for the tensor
_TINY = torch.finfo(torch.float32).tiny
# The sparse families' layer, which also holds their indexer's keys. It has had two names.
_IndexedLayer: Any = (
    getattr(cache_utils, "StaticCompressedLayer", None) or cache_utils.StaticIndexedLayer
)


class JointCache(StaticCache):
    """A static cache of MLA latents in the model's type, in one buffer a layer, as AITER needs."""

    def __init__(self, config: Any, max_cache_len: int) -> None:
        if not isinstance(max_cache_len, int) or max_cache_len < 1:
            raise ValueError(f"max_cache_len must be a positive integer, not {max_cache_len!r}.")
        text = config.get_text_config(decoder=True)
        super().__init__(config=config, max_cache_len=max_cache_len)
        latent_width, kinds = getattr(text, "kv_lora_rank", None), self._layer_kinds()
        if not latent_width or not any(type(layer) in kinds for layer in self.layers):
            raise ValueError(
                f"{type(self).__name__} stores MLA latents, and a {text.model_type!r} model caches "
                "none; use transformers.StaticCache."
            )
        widths = latent_width, text.qk_rope_head_dim
        self.layers: list[Any] = [
            kinds[type(layer)](max_cache_len, widths) if type(layer) in kinds else layer
            for layer in self.layers
        ]

    def _layer_kinds(self) -> dict[type, Any]:
        """What takes the place of each stock layer."""
        return {StaticLayer: _JointLayer, _IndexedLayer: _IndexedJointLayer}


class FP8Cache(JointCache):
    """A static cache of MLA latents in FP8, at about half the memory of bf16.

    It dequantizes in plain PyTorch, which `backend="mla_fx"` fuses into the attention kernel.

    `scales="token"` scales each token's latent and rope part by its own largest value, so an
    outlier costs only that token precision. `scales="tensor"` has one scale a layer, which AITER
    needs: the prompt sets it, in however many chunks, and a later token's values more than 16
    times the prompt's largest are clipped. The default is "tensor" on ROCm and "token" elsewhere.
    """

    def __init__(self, config: Any, max_cache_len: int, *, scales: str | None = None) -> None:
        scales = scales or ("tensor" if torch.version.hip else "token")
        if scales not in _SCALES:
            raise ValueError(f"scales={scales!r} is not valid. Choices: {_SCALES}.")
        super().__init__(config, max_cache_len)
        for layer in self.layers:
            if isinstance(layer, _FP8Layer):
                layer.per_token = scales == "token"

    def _layer_kinds(self) -> dict[type, Any]:
        return {StaticLayer: _FP8Layer, _IndexedLayer: _IndexedFP8Layer}


class _JointLayer(StaticLayer):
    """`keys` holds both parts, and `values` their scales, if they have any."""

    cache_name = "JointCache"

    def __init__(self, max_cache_len: int, widths: tuple[int, int]) -> None:
        super().__init__(max_cache_len=max_cache_len)
        self.latent_width, self.rope_width = widths

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The widths are the config's: `early_initialization` knows only those of a head."""
        self.dtype, self.device = key_states.dtype, key_states.device
        self.batch_size, self.num_heads = key_states.shape[0], 1
        slots = self.batch_size, 1, self.max_cache_len
        dtype, scales = self._storage(slots)
        width = self.latent_width + self.rope_width
        self.keys: Tensor = key_states.new_zeros((*slots, width), dtype=dtype)
        self.values: Tensor = key_states.new_zeros(scales, dtype=torch.float32)
        self.cumulative_length: Tensor = self.cumulative_length.to(self.device)
        torch_internals.keep_addresses(self.keys, self.values, self.cumulative_length)
        self.is_initialized: bool = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        for states, width in (key_states, self.latent_width), (value_states, self.rope_width):
            if (states.shape[1], states.shape[3]) != (1, width):
                since = "transformers 5.18 or later, or " * isinstance(self, _IndexedLayer)
                raise ValueError(
                    f"{self.cache_name} expects parts of shape [batch, 1, tokens, {width}], and "
                    f"this model caches {list(states.shape)}; use {since}transformers.StaticCache."
                )
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if key_states.shape[0] != self.keys.shape[0]:
            raise ValueError(
                f"This {self.cache_name} holds {self.keys.shape[0]} requests, and the batch has "
                f"{key_states.shape[0]}; make a new cache."
            )
        positions = torch.arange(key_states.shape[2], device=self.device) + self.cumulative_length
        parts = [key_states, value_states] if self.rope_width else [key_states]
        for number, stored in enumerate(self._stored(parts, positions)):
            _write(self.keys, positions, number * self.latent_width, stored.to(self.keys.dtype))
        self.cumulative_length.add_(key_states.shape[2])
        width = self.latent_width
        latent, rope = self._real(self.keys[..., :width], 0), self._real(self.keys[..., width:], 1)
        return latent.to(key_states.dtype), rope.to(value_states.dtype)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """In place, so that captured CUDA graphs stay valid."""
        if not self.is_initialized:
            return
        ours = self.keys, self.values
        for tensor in ours if self.values.dim() > 1 else ours[:1]:
            tensor.copy_(tensor[beam_idx.to(tensor.device)])
        # The stock layer is left to reorder only what else it holds, such as an indexer's keys.
        self.keys = self.values = self.keys.new_empty(len(self.keys), 0, dtype=torch.float32)
        try:
            super().reorder_cache(beam_idx)  # type: ignore[arg-type]
        finally:
            self.keys, self.values = ours

    def _storage(self, slots: tuple[int, ...]) -> tuple[torch.dtype, tuple[int, ...]]:
        """The type of `keys`, and the shape of `values`."""
        return self.dtype, (0,)

    def _stored(self, parts: list[Tensor], positions: Tensor) -> list[Tensor]:
        return parts

    def _real(self, codes: Tensor, part: int) -> Tensor:
        return codes


class _FP8Layer(_JointLayer):
    cache_name = "FP8Cache"
    per_token = True

    def _storage(self, slots: tuple[int, ...]) -> tuple[torch.dtype, tuple[int, ...]]:
        fnuz = self.device.type == "cuda" and gpu(self.device).arch == "gfx942"
        dtype = torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
        return dtype, (*slots, 2) if self.per_token else (1,)

    def _stored(self, parts: list[Tensor], positions: Tensor) -> list[Tensor]:
        parts, largest = [part.float() for part in parts], torch.finfo(self.keys.dtype).max
        peaks = [part.abs().amax(-1, keepdim=True) for part in parts]
        if not self.per_token:
            peak = torch.cat(peaks).nan_to_num(0.0, 0.0).amax()
            self._fit_scale(peak * _HEADROOM / largest, is_chunk=positions.shape[0] > 1)
        stored = []
        for number, (part, peak) in enumerate(zip(parts, peaks, strict=True)):
            scale = (peak / largest if self.per_token else self.values).clamp_min(_TINY)
            if self.per_token:
                _write(self.values, positions, number, scale)
            scaled = part / scale
            stored.append(
                torch.where(scaled.isfinite(), scaled.clamp(-largest, largest), torch.nan)
            )
        return stored

    def _fit_scale(self, wanted: Tensor, is_chunk: bool) -> None:
        """Padding may be zero or small, so any chunk of the prompt may raise the scale.

        That rewrites the whole buffer, which a decode step cannot afford.
        """
        is_unset = (self.cumulative_length == 0) | (self.values == 0)
        scale = self.values
        if is_chunk:
            # By a power of two, which does not round the stored values again.
            growth = torch.where(is_unset, 1, (wanted / scale).log2().ceil().clamp(0, 126).exp2())
            self.keys.copy_((self.keys.float() / growth).to(self.keys.dtype))
            scale = scale * growth
        self.values.copy_(torch.where(is_unset, wanted, scale))

    def _real(self, codes: Tensor, part: int) -> Tensor:
        scale = self.values[..., part : part + 1] if self.per_token else self.values
        return codes.float() * scale


class _IndexedJointLayer(_JointLayer, _IndexedLayer):
    pass


class _IndexedFP8Layer(_FP8Layer, _IndexedLayer):
    pass


def _write(buffer: Tensor, positions: Tensor, first_column: int, new: Tensor) -> None:
    """With neither a slice nor a `cat`, Inductor fuses this into the kernel that computes `new`."""
    columns = torch.arange(first_column, first_column + new.shape[-1], device=buffer.device)
    buffer[:, :, positions[:, None], columns] = new
