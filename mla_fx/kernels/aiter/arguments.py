"""What the kernels around AITER receive.

AITER reads a list of cache rows for each of its requests. A list serves one of the call's
requests, or one of its tokens where those see different keys.
"""

import dataclasses
from typing import Any, NamedTuple

import triton.language as tl

from mla_fx.kernels import aiter

LATENT, ROPE, ROW = map(tl.constexpr, (aiter.LATENT, aiter.ROPE, aiter.ROW))
# In `places`, for a token whose result is not AITER's.
EMPTY, STRAY, SPOILT = map(tl.constexpr, (-1, -2, -3))
MOST_MASKED_PARTS = tl.constexpr(16)


class Given(NamedTuple):
    """A pointer or the strides for each of the call's tensors. None where it is absent."""

    q_latent: Any
    q_rope: Any
    qo_indptr: Any
    kv_indptr: Any
    kv_stops: Any
    kv_indices: Any
    kv_lens: Any
    key_starts: Any
    key_ends: Any
    visible: Any
    indices: Any
    row_scale: Any
    latent_scale: Any
    rope_scale: Any


class Made(NamedTuple):
    """What the first kernel writes. None where it is not needed."""

    # For AITER.
    q: Any = None
    q_scale: Any = None
    kv_scale: Any = None
    qo_indptr: Any = None
    kv_indptr: Any = None
    kv_indices: Any = None
    # For the second kernel.
    out_scale: Any = None
    places: Any = None  # for each token, which of AITER's holds its result
    # For assertions.
    lists_fit: Any = None
    lengths_fit: Any = None
    # From its measuring CTAs to the others.
    counts: Any = None  # [lists, parts]
    counters: Any = None  # zero between launches


class Sizes(NamedTuple):
    requests: Any
    lists: Any
    parts: Any  # the CTAs that share a list's keys and queries
    tokens: Any  # as AITER counts them
    tokens_each: Any  # of a list, unless offsets decide
    request_tokens: Any  # likewise, of a request
    picks: Any
    entries: Any  # of the page table
    entries_each: Any
    pages: Any
    page_size: Any
    page_step: Any  # in rows of the cache
    slot_step: Any
    slots: Any  # the lists' room, without that for padding
    room: Any
    query_scale: Any  # the part of the call's scale that AITER does not take


class Arguments(NamedTuple):
    ptr: Given
    stride: Given
    size: Sizes
    made: Made


@dataclasses.dataclass(frozen=True)
class Variant:
    heads: int
    folded_heads: int  # more, where tokens that see the same keys count as one
    padded_heads: int
    by_token: bool  # a list for each token, where a request may have several
    ragged: bool  # offsets decide how many tokens a list has
    masked: bool  # a list's keys are picked or masked, and so not a range
    causal: bool
    torch_indexing: bool
    nan_if_empty: bool
    # As PyTorch names the types.
    q_latent_element: str
    q_rope_element: str
    element: str  # of AITER's queries
    keeps_fp8: bool
    quantizes: bool
    scales_values: bool
    rows: int  # (token, head) pairs in one step
    keys: int  # in one step
