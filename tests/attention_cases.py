"""Random attention calls, and their answers in float64, worked out one token at a time."""

import itertools
import math

import torch

from mla_fx.ops.attention import attention
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.ops.policy import with_policy
from tests.numerics import relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FP8, FNUZ, MXFP4 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.uint8
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
# One unit in the last place of the output: the interpreter truncates where a GPU rounds.
TOLERANCE = {BF16: 2**-8, FP16: 2**-10, FP32: 1e-5}


def run(call, executor):
    return attention(*with_policy(call, executor))


def to_device(call, device):
    """Keeps strides, offsets, and which tensors are one or share memory."""
    moved, storages = {}, {}

    def move(t):
        if isinstance(t, torch.Tensor) and id(t) not in moved:
            own = t.untyped_storage()
            storage = storages.setdefault(id(own), own.to(device=torch.device(device)))
            empty = torch.empty(0, dtype=t.dtype, device=device)
            moved[id(t)] = empty.set_(storage, t.storage_offset(), t.shape, t.stride())
        return moved.get(id(t), t)

    return AttentionCall(*map(move, call))


def powers_of_two(scale):
    exponent = scale.view(torch.uint8).double()
    return torch.where(exponent == 255, math.nan, 2 ** (exponent - 127))


def real_values(pool, scale, code_table):
    if pool.dtype != MXFP4 and scale is not None and scale.dim() == 3:
        factors = scale.double() if scale.itemsize > 1 else powers_of_two(scale)
        return pool.double() * factors.repeat_interleave(pool.shape[2] // max(scale.shape[2], 1), 2)
    if pool.dtype != MXFP4:
        return pool.double() * (1 if scale is None else scale.double()[..., None])
    table = torch.tensor(E2M1) if code_table is None else code_table
    values = torch.empty(*pool.shape[:2], 2 * pool.shape[2], dtype=torch.float64)
    values[..., 0::2] = table.double()[pool.long() % 16]
    values[..., 1::2] = table.double()[pool.long() // 16]
    if values.shape[2] == 0:
        return values
    return values * powers_of_two(scale).repeat_interleave(32, 2)


def token_masks(call):
    """For each token of a request: its number, and its keys' pages, slots, visibility and masks."""
    tokens, heads, _ = call.q_latent.shape
    pages, page_size, _ = call.latent_cache.shape
    table = torch.arange(pages) if call.kv_indices is None else call.kv_indices.long()
    for r in range(call.requests):
        each = tokens // call.requests
        first, stop = (r * each, r * each + each)
        if call.qo_indptr is not None:
            first, stop = call.qo_indptr[r : r + 2].tolist()
        if call.kv_indptr is None:
            own = table.view(call.requests, -1)[r]
        else:
            stops = call.kv_indptr[1:] if call.kv_stops is None else call.kv_stops
            own = table[call.kv_indptr[r] : stops[r]]
        held = len(own) * page_size
        length = held if call.kv_lens is None else int(call.kv_lens[r])
        for t in range(first, stop):
            key = torch.arange(held) if call.indices is None else call.indices[t].long()
            end = length - (stop - 1 - t) if call.causal else length
            visible = ((key >= 0) & (key < min(max(end, 0), held))).expand(heads, -1)
            if call.key_starts is not None:
                visible = visible & (key >= call.key_starts[t])
            if call.key_ends is not None:
                visible = visible & (key < call.key_ends[t])
            shape, at = (call.requests, each, heads, len(key)), (r, t - first)
            if call.indices is not None:
                shape, at = (tokens, 1, heads, len(key)), (t, 0)
            bias, keep = torch.zeros(()), torch.tensor(True)
            if call.bias is not None:
                bias = call.bias.expand(shape)[at]
            if call.keep_scores is not None:
                keep = call.keep_scores.expand(shape)[at]
            visible = visible & (bias != -math.inf)
            key = key.clamp(0, max(held - 1, 0))
            yield t, own[key // page_size] if held else key, key % page_size, visible, bias, keep


def reference(call):
    call = to_device(call, "cpu")
    tokens, heads, width = call.q_latent.shape
    latent = real_values(call.latent_cache, call.latent_scale, call.code_table)
    rope = real_values(call.rope_cache, call.rope_scale, call.code_table)
    out = torch.zeros(tokens, heads, width, dtype=torch.float64)
    lse = torch.full((tokens, heads), -math.inf, dtype=torch.float64)
    top = lse.clone()
    for t, page, slot, visible, bias, keep in token_masks(call):
        used = visible.any(0)
        values, ropes = latent[page[used], slot[used]], rope[page[used], slot[used]]
        scores = torch.zeros(visible.shape, dtype=torch.float64)
        scores[:, used] = call.q_latent[t].double() @ values.T + call.q_rope[t].double() @ ropes.T
        scores *= call.scale
        if call.row_scale is not None:
            scores *= call.row_scale.expand(tokens, heads)[t, :, None]
        logits = (scores.where(keep, 0) + bias).where(visible, -math.inf)[:, used]
        empty = math.nan if call.nan_if_empty else 0
        out[t] = (logits.softmax(1) @ values).where(visible.any(1, keepdim=True), empty)
        lse[t] = logits.logsumexp(1) / math.log(2)
        top[t] = logits.amax(1) if logits.numel() else -math.inf
    return out, torch.stack([lse, top], -1) if call.return_max_logit else lse


def assert_right(call, got):
    out, lse = got
    want_out, want_lse = reference(call)
    assert out.is_contiguous()
    # 16-bit queries have 16-bit weights, whatever the output's type.
    tolerance = max(TOLERANCE[out.dtype], TOLERANCE.get(call.q_latent.dtype, 0))
    assert relative_error(out, want_out) < tolerance
    if call.return_lse:
        torch.testing.assert_close(
            lse.cpu(), want_lse.float(), rtol=1e-5, atol=1e-4, equal_nan=True
        )
    else:
        assert lse.shape == (0,)


def check(call, executor, device):
    call = to_device(call, device)
    assert_right(call, run(call, executor))


def poison_unseen_slots(call):
    """Fills every slot that no row sees with NaN, and its scales too."""
    unseen = torch.ones(call.latent_cache.shape[:2], dtype=torch.bool)
    for _, page, slot, visible, _, _ in token_masks(call):
        unseen[page[visible.any(0)], slot[visible.any(0)]] = False
    for t in call.latent_cache, call.rope_cache, call.latent_scale, call.rope_scale:
        if t is not None and t.shape[:2] == unseen.shape and t.numel() > 1:
            if t.element_size() > 1:
                t[unseen] = math.nan
            else:
                t.view(torch.uint8)[unseen] = 0x80 if t.dtype == FNUZ else 0xFF
    return call


def _parts(make, shape, widths, layout):
    """Two tensors [*shape, width], laid out as asked."""
    first, second = widths
    if layout == "separate":
        return make(*shape, first), make(*shape, second)
    if layout == "joint":
        both = make(*shape, first + second)
    elif layout == "unaligned":
        both = make(shape[0], 2, shape[1], first + second + 3)[:, 1, :, 3:]
    else:
        assert layout == "columns first"
        both = make(first + second, shape[1], shape[0]).permute(2, 1, 0)
    return both[..., :first], both[..., first:]


def _indptr(counts, dtype):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=dtype)


def make_call(
    lengths,
    tokens=1,
    *,
    heads=16,
    widths=(64, 32),
    dtype=BF16,
    cache=None,
    scales=None,
    rope=None,
    picks=None,
    paging="dense",
    page_size=16,
    layout="joint",
    index_dtype=torch.int32,
    **fields,
):
    """A call on the CPU. `tokens` is one count for all requests, or a list.

    `paging` is "dense", "table" (as many shuffled pages for each request) or "indptr".
    `scales` of a floating cache are None, "tensor", "token" or "shared" (by both parts), or a
    block's columns and the scales' type. `rope` is the type of an unscaled rope part.
    `picks` of each token are random, with repeats and padding.
    """
    cache, requests = cache or dtype, len(lengths)
    total = tokens * requests if isinstance(tokens, int) else sum(tokens)
    call = {"requests": requests, "scale": sum(widths) ** -0.5, "return_lse": True}
    if not isinstance(tokens, int):
        call["qo_indptr"] = _indptr(tokens, index_dtype)
    if paging == "dense":
        pages, page_size = requests, max(*lengths, 1)
    else:
        counts = [-(-n // page_size) for n in lengths]
        if paging == "table":
            counts = [max(*counts, 1)] * requests
        else:
            call["kv_indptr"] = _indptr(counts, index_dtype)
        pages = sum(counts) + 2
        call["kv_indices"] = torch.randperm(pages, dtype=index_dtype)[2:]
    if paging != "dense" or set(lengths) != {page_size}:
        call["kv_lens"] = torch.tensor(lengths, dtype=index_dtype)

    def normal(dtype):
        return lambda *shape: torch.randn(shape).to(dtype)

    def uniform(low, high):
        return lambda *shape: torch.randint(low, high, shape, dtype=torch.uint8)

    slots = pages, page_size
    queries = _parts(normal(dtype), (total, heads), widths, layout)
    if cache == MXFP4:
        pools = _parts(uniform(0, 256), slots, [w // 2 for w in widths], layout)
        factors = _parts(uniform(123, 128), slots, [w // 32 for w in widths], layout)
    elif isinstance(scales, tuple):
        block, kind = scales
        pools = _parts(normal(cache), slots, widths, layout)
        # Kernels round a scaled value to 16 bits. With such scales that changes nothing.
        make = (
            uniform(123, 129)
            if kind.itemsize == 1
            else lambda *shape: torch.randint(4, 16, shape) / 8
        )
        factors = [make(*slots, w // min(block, w or 1)) for w in widths]
        factors = [x.view(kind) if kind.itemsize == 1 else x.to(kind) for x in factors]
    else:
        pools = _parts(normal(cache), slots, widths, layout)
        shape = (1, 1) if scales == "tensor" else slots
        factors = [None if scales is None else torch.rand(shape) + 0.25 for _ in range(2)]
        factors[1] = factors[scales != "shared"]
    if rope is not None:
        pools, factors = (pools[0], normal(rope)(*slots, widths[1])), (factors[0], None)
    if picks is not None:
        call["indices"] = torch.randint(-3, max(lengths) + 3, (total, picks), dtype=index_dtype)
    call["latent_scale"], call["rope_scale"] = factors
    return AttentionCall(*queries, *pools, **call | fields)
