"""AITER's offsets, work buffers and plan, made no more often than their contents change."""

from typing import Any

import torch
from torch import Tensor

from mla_fx.lowering.aiter.buffers import CACHE, Buffers, Layouts
from mla_fx.lowering.aiter.installation import Aiter
from mla_fx.lowering.aiter.listing import Listing
from mla_fx.lowering.aiter.routes import Route
from mla_fx.lowering.aiter.settings import decode_settings, non_persistent_splits
from mla_fx.lowering.attention_problem import AttentionProblem

# In the order of get_mla_metadata_info_v1, and under the names of mla_decode_fwd. The first holds
# the addresses of the next two, so none may be copied or moved.
WORK = (
    "work_meta_data",
    "work_indptr",
    "work_info_set",
    "reduce_indptr",
    "reduce_final_map",
    "reduce_partial_map",
)


class Metadata:
    """For calls of one layout. The buffers are the cache's, so that memory stays bounded."""

    def __init__(self, p: AttentionProblem, listing: Listing, route: Route, aiter: Aiter) -> None:
        self.device, self.listing, self.route, self.aiter = p.device, listing, route, aiter
        self.persistent = route.kernel.mode == "persistent"
        self.fixed = listing.keys_each is not None
        self.types = route.q_dtype, p.latent.dtype
        self.page_size = p.call.latent_cache.shape[1]
        self.splits = non_persistent_splits(listing.lists, aiter.compute_units, aiter.arch)
        self.settings = decode_settings(listing.lists, listing.slots // listing.lists)
        self.work_key = route, listing.lists, listing.tokens_each
        rows = self.page_size, listing.page_step, listing.slot_step
        self.constants_key = self.work_key, listing.keys_each, listing.is_constant and rows

    def get(
        self, qo_indptr: Tensor | None, kv_indptr: Tensor | None, kv_indices: Tensor | None
    ) -> tuple[Buffers, dict[str, Any]]:
        """Adds what the shapes fix. Returns AITER's four index tensors, and a decode's keywords."""
        constants = CACHE.get(self.constants_key, self.device, self._layouts, self._fill, True)
        even_tokens, even_keys, splits_indptr, ones, rows, *work = constants
        indices = (
            even_tokens if qo_indptr is None else qo_indptr,
            even_keys if kv_indptr is None else kv_indptr,
            rows if kv_indices is None else kv_indices,
            ones,
        )
        if not self.persistent:
            # AITER's own offsets would come from an LRU cache that knows no device and frees them
            # under a captured graph.
            return indices, {"num_kv_splits": self.splits, "num_kv_splits_indptr": splits_indptr}
        if not self.fixed:
            work = [*CACHE.get(self.work_key, self.device, self._work_layouts, None, False)]
            self._plan(*indices[:2], ones, work)  # a plan for other lengths would be silently wrong
        # Without num_kv_splits AITER may ignore the plan. This is the value that it would derive.
        return indices, dict(zip(WORK, work, strict=True), num_kv_splits=work[1].shape[0] - 1)

    def _layouts(self) -> Layouts:
        lists, slots = self.listing.lists, self.listing.slots
        sizes = lists + 1, lists + 1, lists + 1, lists, slots if self.listing.is_constant else 0
        work = self._work_layouts() if self.persistent and self.fixed else []
        return [*((size, torch.int32) for size in sizes), *work]

    def _work_layouts(self) -> Layouts:
        sizes = self.listing.lists, self.listing.tokens_each, self.route.heads
        return self.aiter.get_mla_metadata_info_v1(*sizes, *self.types, is_sparse=False)

    def _fill(self, buffers: Buffers) -> None:
        listing = self.listing
        qo_indptr, kv_indptr, _, ones, rows, *work = buffers

        def numbers(count: int) -> Tensor:
            return torch.arange(count, dtype=torch.int32, device=self.device)

        number = numbers(listing.lists + 1)
        steps = listing.tokens_each or 0, listing.keys_each or 0, self.splits
        for offsets, step in zip(buffers, steps, strict=False):
            torch.mul(number, step, out=offsets)
        ones.fill_(1)
        if listing.is_constant:
            by_page = rows.view(-1, self.page_size)
            slots = numbers(self.page_size) * listing.slot_step
            torch.add(slots, numbers(len(by_page))[:, None], alpha=listing.page_step, out=by_page)
        if work:
            self._plan(qo_indptr, kv_indptr, ones, work)

    def _plan(self, qo_indptr: Tensor, kv_indptr: Tensor, ones: Tensor, work: list[Tensor]) -> None:
        pointers, work_indptr, work_info_set, *reduction = work
        self.aiter.get_mla_metadata_v1(
            *(qo_indptr, kv_indptr, ones, self.route.heads, 1, True),
            *(pointers, work_info_set, work_indptr, *reduction),  # not the order they came in
            kv_granularity=max(self.settings.kv_granularity, self.route.kernel.least_granularity),
            max_seqlen_qo=self.listing.tokens_each,
            uni_seqlen_qo=self.listing.tokens_each,
            max_split_per_batch=self.settings.max_split_per_batch,
            dtype_q=self.types[0],
            dtype_kv=self.types[1],
        )
