"""An FP8 latent cache for `transformers`. Importing this module imports `transformers`."""

from typing import Any

import torch
from torch import Tensor

from mla_fx import torch_internals
from mla_fx.lowering.device import gpu

try:
    from transformers.cache_utils import StaticCache, StaticLayer
except ImportError as error:
    raise ImportError(
        "mla_fx.hf needs transformers 5.15 or later: install the extra `hf`."
    ) from error

__all__ = ["FP8Cache"]

_SCALES = ("token", "tensor")
_HEADROOM = 16  # how far later tokens may exceed the prompt under one scale for the tensor
_TINY = torch.finfo(torch.float32).tiny


class FP8Cache(StaticCache):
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
        if not isinstance(max_cache_len, int) or max_cache_len < 1:
            raise ValueError(f"max_cache_len must be a positive integer, not {max_cache_len!r}.")
        text = config.get_text_config(decoder=True)
        super().__init__(config=config, max_cache_len=max_cache_len)
        latent_width = getattr(text, "kv_lora_rank", None)
        if not latent_width or not any(type(layer) is StaticLayer for layer in self.layers):
            raise ValueError(
                f"FP8Cache stores MLA latents, and a {text.model_type!r} model caches none; "
                "use transformers.StaticCache."
            )
        widths = latent_width, text.qk_rope_head_dim
        self.layers: list[Any] = [
            _FP8Layer(max_cache_len, widths, scales) if type(layer) is StaticLayer else layer
            for layer in self.layers
        ]


class _FP8Layer(StaticLayer):
    """`keys` holds each token's latent and rope part side by side, and `values` their scales."""

    def __init__(self, max_cache_len: int, widths: tuple[int, int], scales: str) -> None:
        super().__init__(max_cache_len=max_cache_len)
        self.latent_width, self.rope_width = widths
        self.per_token = scales == "token"

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The widths are the config's: `early_initialization` knows only those of a head."""
        batch = key_states.shape[0]
        self.dtype, self.device = key_states.dtype, key_states.device
        self.batch_size, self.num_heads = batch, 1
        fnuz = self.device.type == "cuda" and gpu(self.device).arch == "gfx942"
        slots = batch, 1, self.max_cache_len
        self.keys: Tensor = key_states.new_zeros(
            (*slots, self.latent_width + self.rope_width),
            dtype=torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn,
        )
        scales = (*slots, 2) if self.per_token else (1,)
        self.values: Tensor = key_states.new_zeros(scales, dtype=torch.float32)
        self.cumulative_length: Tensor = self.cumulative_length.to(self.device)
        torch_internals.keep_addresses(self.keys, self.values, self.cumulative_length)
        self.is_initialized: bool = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        for states, width in (key_states, self.latent_width), (value_states, self.rope_width):
            if (states.shape[1], states.shape[3]) != (1, width):
                raise ValueError(
                    f"FP8Cache expects parts of shape [batch, 1, tokens, {width}], and this model "
                    f"caches {list(states.shape)}; use transformers.StaticCache."
                )
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if key_states.shape[0] != self.keys.shape[0]:
            raise ValueError(
                f"This FP8Cache holds {self.keys.shape[0]} requests, and the batch has "
                f"{key_states.shape[0]}; make a new cache."
            )
        parts = key_states.float(), value_states.float()
        largest = torch.finfo(self.keys.dtype).max
        peaks = [part.abs().amax(-1, keepdim=True) for part in parts]
        positions = torch.arange(key_states.shape[2], device=self.device) + self.cumulative_length
        if not self.per_token:
            peak = torch.cat(peaks).nan_to_num(0.0, 0.0).amax()
            self._fit_scale(peak * _HEADROOM / largest, is_chunk=key_states.shape[2] > 1)
        for number, (part, peak) in enumerate(zip(parts, peaks, strict=True)):
            scale = (peak / largest if self.per_token else self.values).clamp_min(_TINY)
            if self.per_token:
                _write(self.values, positions, number, scale)
            scaled = part / scale
            clipped = torch.where(scaled.isfinite(), scaled.clamp(-largest, largest), torch.nan)
            _write(self.keys, positions, number * self.latent_width, clipped.to(self.keys.dtype))
        self.cumulative_length.add_(key_states.shape[2])
        width = self.latent_width
        latent, rope = self._real(self.keys[..., :width], 0), self._real(self.keys[..., width:], 1)
        return latent.to(key_states.dtype), rope.to(value_states.dtype)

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

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """In place, so that captured CUDA graphs stay valid."""
        if self.is_initialized:
            for tensor in (self.keys, self.values) if self.per_token else (self.keys,):
                tensor.copy_(tensor[beam_idx.to(tensor.device)])


def _write(buffer: Tensor, positions: Tensor, first_column: int, new: Tensor) -> None:
    """With neither a slice nor a `cat`, Inductor fuses this into the kernel that computes `new`."""
    columns = torch.arange(first_column, first_column + new.shape[-1], device=buffer.device)
    buffer[:, :, positions[:, None], columns] = new
