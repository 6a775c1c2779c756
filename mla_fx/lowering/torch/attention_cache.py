"""Reads a range of some requests' keys in plain PyTorch, however the cache is stored."""

from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.formats import MXFP4, Format
from mla_fx.lowering.torch.unpacking import pair_table, unpack_mxfp4, widen
from mla_fx.ops.attention_call import AttentionCall, cache_formats


class Keys(NamedTuple):
    latent: Tensor  # float32 [requests, keys, width]; it may be a view of the cache
    rope: Tensor
    bad_page: Tensor | None  # [requests, keys]: which lie in no page


class Cache:
    def __init__(
        self, call: AttentionCall, first_entries: Tensor, picks: Tensor | None = None
    ) -> None:
        """`first_entries` is where each request's part of the page table starts."""
        self.call, self.first_entries, self.picks = call, first_entries, picks
        pool = call.latent_cache
        self.dense = (
            call.kv_indptr is None and call.kv_indices is None and len(pool) == call.requests
        )
        self.formats = cache_formats(call)
        self.pairs = pair_table(call.code_table, pool.device) if MXFP4 in self.formats else None

    def read(self, requests: slice | Tensor, keys: slice) -> Keys:
        call = self.call
        pages, page_size, _ = call.latent_cache.shape
        if self.dense and self.picks is None:
            return Keys(*self._parts(requests, keys), None)
        key = torch.arange(keys.start, keys.stop, device=call.q_latent.device)
        key = key if self.picks is None else self.picks[requests, keys]
        page = self.first_entries[requests, None] + key // page_size
        if pages == 0:
            latent, rope = (key.new_zeros(*page.shape, q.shape[2]).float() for q in call[:2])
            return Keys(latent, rope, torch.ones_like(page, dtype=torch.bool))
        bad_page = None
        if call.kv_indices is not None:
            page = call.kv_indices[page.clamp_max(len(call.kv_indices) - 1)].long()
            if call.torch_indexing:
                page = torch.where(page < 0, page + pages, page)
            bad_page = (page < 0) | (page >= pages)
        return Keys(*self._parts(page.clamp(0, pages - 1), key % page_size), bad_page)

    def _parts(self, page: slice | Tensor, slot: slice | Tensor) -> tuple[Tensor, Tensor]:
        def values(format: Format, pool: Tensor, scale: Tensor | None) -> Tensor:
            stored = _select(pool, page, slot)
            if scale is not None and format.group != "tensor":
                scale = _select(scale, page, slot)
            if format == MXFP4:
                return unpack_mxfp4(stored, scale, self.pairs)  # type: ignore[arg-type]
            return format.dequantize(widen(stored), scale)

        call = self.call
        latent = values(self.formats[0], call.latent_cache, call.latent_scale)
        if call.q_rope.shape[2] == 0:
            return latent, latent[..., :0]
        return latent, values(self.formats[1], call.rope_cache, call.rope_scale)


def _select(pool: Tensor, page: slice | Tensor, slot: slice | Tensor) -> Tensor:
    if pool.element_size() == 1 and pool.dtype != torch.uint8:  # not every device can index FP8
        return _select(pool.view(torch.uint8), page, slot).view(pool.dtype)
    page_size = pool.shape[1]
    flat = page_size == 1 or pool.stride(0) == page_size * pool.stride(1)
    if flat and isinstance(page, Tensor) and isinstance(slot, Tensor):  # copies whole rows
        rows = pool.flatten(0, 1).index_select(0, (page * page_size + slot).flatten())
        return rows.unflatten(0, page.shape)
    return pool[page, slot]
