"""Lists the visible keys of one-token requests in two kernels, where PyTorch takes some thirty.

`indices.py` defines the result. Importing this imports Triton.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mla_fx.ops.attention_call import AttentionCall

KEYS_A_STEP = 1024
MOST_PROGRAMS_A_REQUEST = 64
_SIZES = ["entries", "entries_each", "page_size", "visible_stride"]  # these change between steps


@triton.jit(do_not_specialize=_SIZES)
def measure_requests(
    ranges: tl.tensor,
    listed: tl.tensor,
    flags: tl.tensor,
    kv_indptr: tl.tensor,
    kv_stops: tl.tensor,
    kv_lens: tl.tensor,
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    visible: tl.tensor,
    entries: int,
    entries_each: int,
    page_size: int,
    visible_stride: int,
    STEP: tl.constexpr,
) -> None:
    """Stores each request's first entry, its range of keys, its list's length and its flags."""
    request = tl.program_id(0).to(tl.int64)
    if kv_indptr is None:
        first = request * entries_each
        stop = first + entries_each
    else:
        first = tl.minimum(tl.maximum(tl.load(kv_indptr + request).to(tl.int64), 0), entries)
        stop = tl.minimum(tl.maximum(tl.load(kv_stops + request).to(tl.int64), first), entries)
    end = (stop - first) * page_size
    if kv_lens is not None:
        end = tl.maximum(tl.minimum(end, tl.load(kv_lens + request)), 0)
    if key_ends is not None:
        end = tl.maximum(tl.minimum(end, tl.load(key_ends + request)), 0)
    start = end * 0
    if key_starts is not None:
        start = tl.maximum(tl.minimum(end, tl.load(key_starts + request)), 0)

    length = end - start
    if visible is not None:
        counts = tl.zeros([STEP], tl.int32)
        base = start
        while base < end:
            key = base + tl.arange(0, STEP)
            shown = tl.load(visible + request * visible_stride + key, key < end, other=0)
            counts += (shown != 0).to(tl.int32)
            base += STEP
        length = tl.sum(counts).to(tl.int64)

    tl.store(ranges + 3 * request, first)
    tl.store(ranges + 3 * request + 1, start)
    tl.store(ranges + 3 * request + 2, end)
    tl.store(listed + request, tl.maximum(length, 1))
    tl.store(flags + 2 * request, (length == 0).to(tl.uint8))
    tl.store(flags + 2 * request + 1, 0)


@triton.jit(do_not_specialize=["room", "pages", "page_size", "page_step", "visible_stride"])
def write_indices(
    kv_indices: tl.tensor,
    kv_indptr: tl.tensor,
    flags: tl.tensor,
    ranges: tl.tensor,
    totals: tl.tensor,
    table: tl.tensor,
    visible: tl.tensor,
    room: int,
    pages: int,
    page_size: int,
    page_step: int,
    slot_step: int,
    visible_stride: int,
    WRAPS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A request's programs take turns at its keys. Under a mask it has one, which counts them."""
    request = tl.program_id(0).to(tl.int64)
    first = tl.load(ranges + 3 * request)
    start = tl.load(ranges + 3 * request + 1)
    end = tl.load(ranges + 3 * request + 2)
    written = tl.load(totals + request - 1, request > 0, other=0)
    if tl.program_id(1) == 0:
        total = tl.load(totals + request)
        tl.store(kv_indptr + request + 1, total.to(tl.int32))
        tl.store(kv_indptr, 0, request == 0)
        # Row 0 is an empty request's one key, and follows the last list in case AITER reads ahead.
        tl.store(kv_indices + written, 0, (tl.load(flags + 2 * request) != 0) & (written < room))
        if request == tl.num_programs(0) - 1:
            ahead = total + tl.arange(0, STEP)
            tl.store(kv_indices + ahead, 0, ahead < room)

    base = start + tl.program_id(1) * STEP
    while base < end:
        key = base + tl.arange(0, STEP)
        shown = key < end
        if visible is None:
            place = written + key - start
        else:
            shown = tl.load(visible + request * visible_stride + key, shown, other=0) != 0
            place = written + tl.cumsum(shown.to(tl.int32), 0) - 1
            written += tl.sum(shown.to(tl.int32))
        narrow = key.to(tl.int32)  # a GPU has no 64-bit division
        page = first + narrow // page_size
        if table is not None:
            page = tl.load(table + page, shown, other=0).to(tl.int64)
            if WRAPS:
                page = tl.where(page < 0, page + pages, page)
            outside = (page < 0) | (page >= pages)
            tl.store(flags + 2 * request + 1, 1, tl.max(outside.to(tl.int32)) > 0)
            page = tl.minimum(tl.maximum(page, 0), pages - 1)
        row = page * page_step + narrow % page_size * slot_step
        tl.store(kv_indices + place, row.to(tl.int32), shown & (place < room))
        base += tl.num_programs(1) * STEP


def list_for_one_token(
    call: AttentionCall, entries: int, room: int, steps: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """kv_indices, kv_indptr, the lists' total length, and [requests, 2]: empty, sees a bad page."""
    requests, (pages, page_size, _) = call.requests, call.latent_cache.shape
    device = call.q_latent.device
    stops = call.kv_stops
    if stops is None and call.kv_indptr is not None:
        stops = call.kv_indptr[1:]
    given = call.kv_indptr, stops, call.kv_lens, call.key_starts, call.key_ends, call.kv_indices
    *bounds, table = (None if t is None else t.contiguous() for t in given)
    visible, visible_stride = None, 0
    if call.visible is not None:
        visible = call.visible.contiguous().view(torch.uint8)
        visible_stride = visible.shape[3] if visible.shape[0] > 1 else 0

    ranges = torch.empty(3 * requests, dtype=torch.int64, device=device)
    listed = torch.empty(requests, dtype=torch.int64, device=device)
    flags = torch.empty(requests, 2, dtype=torch.uint8, device=device)
    kv_indices = torch.empty(room, dtype=torch.int32, device=device)
    kv_indptr = torch.empty(requests + 1, dtype=torch.int32, device=device)
    sizes = entries, entries // requests, page_size, visible_stride
    measure_requests[(requests,)](ranges, listed, flags, *bounds, visible, *sizes, KEYS_A_STEP)
    totals = listed.cumsum(0)
    programs = min(
        triton.cdiv(entries * page_size, requests * KEYS_A_STEP), MOST_PROGRAMS_A_REQUEST
    )
    write_indices[requests, programs if visible is None else 1](
        *(kv_indices, kv_indptr, flags, ranges, totals, table, visible),
        *(room, pages, page_size, *steps, visible_stride, call.torch_indexing, KEYS_A_STEP),
    )
    return kv_indices, kv_indptr, totals[-1], flags.view(torch.bool)
