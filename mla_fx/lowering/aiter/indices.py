"""Any cache as AITER wants it: rows of one buffer, and a list of rows for each request.

AITER's kernels ignore their page size, so every key gets an index of its own. Nothing here reads a
tensor on the host.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mla_fx.lowering.aiter.allow_list import MOST_SPARE_KEYS, ROW
from mla_fx.lowering.aiter.buffers import CACHE
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.torch_internals.names import assert_async

_REMEDY = "set mla_fx.executor to 'triton'"


class Listing(NamedTuple):
    """The masks are over AITER's tokens after `restore`. None means that no token is such."""

    kv_indices: Tensor  # may be longer than the lists
    kv_indptr: Tensor | None = None  # None: the lists are equally long, and fill kv_indices
    qo_indptr: Tensor | None = None  # None: the requests share the tokens equally
    arrange: Tensor | None = None  # the token whose query goes to each of AITER's places
    restore: Tensor | None = None  # the place that holds each token's result
    empty: Tensor | None = None  # sees no key
    stray: Tensor | None = None  # belongs to no request
    sees_bad_page: Tensor | None = None


def row_steps(cache: Tensor) -> tuple[int, int]:
    """How many rows lie between pages, and between the slots of a page."""
    return cache.stride(0) // ROW, cache.stride(1) // ROW


def rows_spanned(cache: Tensor) -> int:
    page_step, slot_step = row_steps(cache)
    return (cache.shape[0] - 1) * page_step + (cache.shape[1] - 1) * slot_step + 1


def kv_buffer(call: AttentionCall) -> Tensor:
    """A view that also covers whatever lies between the slots, which no index points to."""
    cache = call.latent_cache
    return cache.as_strided((rows_spanned(cache), 1, 1, ROW), (ROW, ROW, ROW, 1))


def table_entries(call: AttentionCall) -> int:
    return (call.latent_cache if call.kv_indices is None else call.kv_indices).shape[0]


def list_keys(call: AttentionCall, tokens_each: int | None) -> Listing:
    """`tokens_each` is as AITER sees it: more than one only under the causal mask."""
    bounds = call.kv_indptr, call.kv_lens, call.key_starts, call.key_ends, call.visible
    entries_each = table_entries(call) // call.requests
    if (
        tokens_each is not None
        and tokens_each <= entries_each * call.latent_cache.shape[1]
        and all(bound is None for bound in bounds)
        and (call.kv_indices is None or call.torch_indexing or tokens_each == 1)
    ):
        return _list_whole_pages(call, entries_each * call.requests)
    if tokens_each == 1 and call.q_latent.is_cuda:
        return list_with_triton(call)
    return list_with_torch(call, tokens_each)


def _list_whole_pages(call: AttentionCall, entries: int) -> Listing:
    cache = call.latent_cache
    page_size, (page_step, slot_step) = cache.shape[1], row_steps(cache)

    def rows_of(pages: Tensor) -> Tensor:
        slots = torch.arange(page_size, dtype=torch.int32, device=cache.device)
        return torch.add(slots * slot_step, pages.int()[:, None], alpha=page_step).flatten()

    if call.kv_indices is not None:
        pages, bad = _checked_pages(call, call.kv_indices[:entries])
        sees_bad = None if bad is None else bad.view(call.requests, -1).any(1)
        return Listing(rows_of(pages), sees_bad_page=sees_bad)
    (kv_indices,) = CACHE.get(
        ("rows", entries, page_size, page_step, slot_step),
        cache.device,
        lambda: [(entries * page_size, torch.int32)],
        lambda new: new[0].copy_(rows_of(torch.arange(entries, device=cache.device))),
        constant=True,
    )
    return Listing(kv_indices)


def _checked_pages(call: AttentionCall, pages: Tensor) -> tuple[Tensor, Tensor | None]:
    """Pages that are safe to read, and which of them stand for one outside the pool."""
    count = call.latent_cache.shape[0]
    if call.torch_indexing:  # the executor has refused those out of range
        return pages.remainder(count), None
    safe = pages.clamp(0, count - 1)
    return safe, safe != pages


def _running_total(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def _owners(offsets: Tensor, places: Tensor) -> Tensor:
    """The request of each place. Places past the last request count as its own."""
    return torch.searchsorted(offsets[1:-1], places, right=True)


def _table_slices(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Each request's first entry of the page table, and how many it has."""
    entries = table_entries(call)
    if call.kv_indptr is None:
        share = entries // call.requests
        first = torch.arange(call.requests, device=call.q_latent.device) * share
        return first, torch.full_like(first, share)
    stops = call.kv_indptr[1:] if call.kv_stops is None else call.kv_stops
    first = call.kv_indptr[: call.requests].long().clamp(0, entries)
    return first, (stops.long().clamp(0, entries) - first).clamp_min(0)


def each_token_a_request(call: AttentionCall) -> tuple[AttentionCall, Tensor]:
    """The same attention without qo_indptr, and which tokens no request owned."""
    tokens = call.q_latent.shape[0]
    offsets, token = _token_offsets(call, None), torch.arange(tokens, device=call.q_latent.device)
    owner, stray = _owners(offsets, token), (token < offsets[0]) | (token >= offsets[-1])
    first, count = (values[owner] for values in _table_slices(call))
    lengths = count * call.latent_cache.shape[1] if call.kv_lens is None else call.kv_lens[owner]
    if call.causal:
        lengths = lengths.clamp_min(0) - (offsets[1:][owner] - 1 - token)
    return call._replace(
        requests=tokens,
        qo_indptr=None,
        kv_indptr=first,  # its last entry is never read beside kv_stops
        kv_stops=first + count,
        kv_lens=lengths.masked_fill(stray, 0),
    ), stray


def _key_ranges(call: AttentionCall, one_token: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each request's first entry of the page table, its first visible key and its last plus one."""
    first, count = _table_slices(call)
    end = count * call.latent_cache.shape[1]
    if call.kv_lens is not None and not one_token:
        # AITER aligns the causal mask with the last key listed, and there is no such key to list.
        assert_async(
            ((call.kv_lens <= end) | (end == 0)).all(),
            f"mla_fx: AITER cannot mask causally by a length beyond the cache's; {_REMEDY}",
        )
    for bound in call.kv_lens, call.key_ends:
        end = end if bound is None else end.minimum(bound).clamp_min(0)
    if call.key_starts is None:
        return first, torch.zeros_like(end), end
    return first, end.minimum(call.key_starts).clamp_min(0), end


def _room(call: AttentionCall, tokens_each: int | None) -> int:
    """Enough for every slot and for the padding. Within bounds, also for slices that overlap."""
    slots = table_entries(call) * call.latent_cache.shape[1]
    if call.kv_stops is not None and tokens_each == 1:
        slots = max(slots, min(call.requests * slots, MOST_SPARE_KEYS))
    return slots + call.q_latent.shape[0] + call.requests


def _require_room(call: AttentionCall, listed: Tensor, room: int) -> None:
    if call.kv_indptr is not None:
        assert_async(
            listed <= room,
            f"mla_fx: AITER cannot take this many keys that requests share; {_REMEDY}",
        )


def list_with_triton(call: AttentionCall) -> Listing:
    from mla_fx.lowering.aiter.index_kernels import list_for_one_token

    room = _room(call, 1)
    sizes = table_entries(call), room, row_steps(call.latent_cache)
    kv_indices, kv_indptr, listed, flags = list_for_one_token(call, *sizes)
    _require_room(call, listed, room)
    unchecked = call.kv_indices is not None and not call.torch_indexing
    return Listing(
        kv_indices, kv_indptr, empty=flags[:, 0], sees_bad_page=flags[:, 1] if unchecked else None
    )


def list_with_torch(call: AttentionCall, tokens_each: int | None) -> Listing:
    """AITER needs a key for each token, so a shorter list is padded with its last key."""
    device, tokens = call.q_latent.device, call.q_latent.shape[0]
    entries, page_size = table_entries(call), call.latent_cache.shape[1]
    first_entry, start, end = _key_ranges(call, tokens_each == 1)
    if call.visible is None:
        lengths = end - start
    else:
        key = torch.arange(call.visible.shape[3], device=device)
        visible = call.visible[:, 0, 0] & (key >= start[:, None]) & (key < end[:, None])
        lengths = visible.sum(1)

    listed = lengths.clamp_min(1)
    if tokens_each != 1:
        token_offsets = _token_offsets(call, tokens_each)
        listed = listed.maximum(token_offsets.diff())
    kv_indptr = _running_total(listed)
    room = _room(call, tokens_each)
    _require_room(call, kv_indptr[-1], room)

    place = torch.arange(room, device=device)
    owner = _owners(kv_indptr, place)
    nth = (place - kv_indptr[owner]).minimum((lengths - 1).clamp_min(0)[owner])
    if call.visible is None:
        key = start[owner] + nth
    else:
        rank = _running_total(lengths)[owner] + nth
        key = torch.searchsorted(visible.flatten().cumsum(0), rank, right=True) % visible.shape[1]
    page = (first_entry[owner] + key // page_size).clamp_max(entries - 1)
    bad = None
    if call.kv_indices is not None:
        page, bad = _checked_pages(call, call.kv_indices[page].long())
    page_step, slot_step = row_steps(call.latent_cache)
    kv_indices = torch.add(key % page_size * slot_step, page, alpha=page_step)

    listing, begins, seen = Listing(kv_indices.int(), kv_indptr.int()), kv_indptr[:-1], lengths
    if tokens_each != 1:
        listing, begins, seen = _align_tokens(listing, token_offsets, lengths, tokens)
        listing = listing._replace(qo_indptr=None, stray=None) if tokens_each else listing
    if bad is not None:
        bad_before = _running_total(bad)
        listing = listing._replace(sees_bad_page=bad_before[begins + seen] > bad_before[begins])
    return listing._replace(empty=seen == 0)


def _token_offsets(call: AttentionCall, tokens_each: int | None) -> Tensor:
    if call.qo_indptr is not None:
        return call.qo_indptr.long().clamp(0, call.q_latent.shape[0]).cummax(0).values
    assert tokens_each is not None
    return torch.arange(call.requests + 1, device=call.q_latent.device) * tokens_each


def _align_tokens(
    listing: Listing, offsets: Tensor, lengths: Tensor, tokens: int
) -> tuple[Listing, Tensor, Tensor]:
    """Moves queries forward by their request's padding, which the causal mask then hides.

    Also returns where each token's keys begin in the list, and how many of them it sees.
    """
    assert listing.kv_indptr is not None
    token = torch.arange(tokens, device=offsets.device)
    qo_indptr = offsets - offsets[0]
    shift = (offsets.diff() - lengths).clamp_min(0) + offsets[0]
    owner = _owners(offsets, token)
    stray = (token < offsets[0]) | (token >= offsets[-1])
    seen = (lengths[owner] - (offsets[owner + 1] - 1 - token)).clamp_min(0).masked_fill(stray, 0)
    listing = listing._replace(
        qo_indptr=qo_indptr.int(),
        arrange=(token + shift[_owners(qo_indptr, token)]).clamp_max(tokens - 1),
        restore=(token - shift[owner]).clamp_min(0),
        stray=stray,
    )
    return listing, listing.kv_indptr[owner], seen  # type: ignore[index]
