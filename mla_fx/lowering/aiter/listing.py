"""Which lists of cache rows AITER gets, as far as the shapes tell."""

from typing import NamedTuple

from mla_fx.kernels.aiter import ROW
from mla_fx.lowering.aiter import allow_list
from mla_fx.lowering.attention_problem import AttentionProblem


class Listing(NamedTuple):
    lists: int  # AITER's requests
    by_token: bool  # a list for each token, where a request may have several
    # A list's tokens as AITER sees them, or None if offsets decide. Tokens that all see the same
    # keys are one token with more heads.
    tokens_each: int | None
    tokens: int
    heads: int
    keys_each: int | None  # None unless the shapes fix it
    is_constant: bool  # they fix the rows too
    slots: int  # the room for all lists' keys
    may_overflow: bool  # requests or tokens that read the same keys could need more
    page_step: int  # in rows
    slot_step: int
    rows_spanned: int  # with whatever lies between the slots, which no list names


def listing_of(p: AttentionProblem) -> Listing:
    call = p.call
    tokens, heads, _ = call.q_latent.shape
    pages, page_size, _ = call.latent_cache.shape
    lists, tokens_each = call.requests, p.tokens_per_request
    is_ragged_decode = tokens_each is None and tokens <= lists
    by_token = is_ragged_decode or p.picks is not None
    if by_token:
        lists, tokens_each = tokens, 1
    elif tokens_each and not call.causal:
        tokens, heads, tokens_each = lists, heads * tokens_each, 1

    slots = p.entries * page_size
    most_each = slots if call.kv_indptr else slots // max(call.requests, 1)
    most = lists * most_each if by_token or call.kv_stops else slots
    room = min(most, max(slots, allow_list.MOST_SPARE_KEYS))
    if p.picks is not None:
        room = most = lists * p.picks
    bounds = call.qo_indptr, call.kv_indptr, call.kv_lens, call.key_starts, call.key_ends
    fixed = not (any(bounds) or call.visible or call.indices) and (tokens_each or 0) <= most_each
    page_step, slot_step = (
        stride // ROW * (size > 1)
        for size, stride in zip((pages, page_size), call.latent_cache.strides, strict=False)
    )
    return Listing(
        *(lists, by_token, tokens_each, tokens, heads),
        keys_each=most_each if fixed else None,
        is_constant=fixed and call.kv_indices is None,
        slots=room,
        may_overflow=room < most,
        page_step=page_step,
        slot_step=slot_step,
        rows_spanned=(pages - 1) * page_step + (page_size - 1) * slot_step + 1,
    )
