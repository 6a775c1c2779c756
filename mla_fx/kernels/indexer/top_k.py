"""An exact top-k of a chunk that one CTA holds in registers.

It searches for the k-th largest value by counting, and then keeps what reaches it, in order. A
longer row takes rounds, each on the picks of the last. There are no atomics, so results repeat.

Comparisons are negated, as in `~(x < pivot)`, so that NaN counts as the largest value.
"""

import triton
import triton.language as tl

from mla_fx.kernels.common.pdl import pdl_launch_dependents, pdl_wait

_SIGN = tl.constexpr(-(2**31))
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def top_k_kernel(
    x: tl.tensor,
    origins: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    row_stride: tl.tensor,
    length: tl.tensor,
    k: tl.tensor,
    kept: tl.tensor,
    WARPS: tl.constexpr,
    LANES: tl.constexpr,
    EACH: tl.constexpr,
    GUESSES: tl.constexpr,
    CUDA_ARCH: tl.constexpr,
) -> None:
    """`origins` has the indices of x's elements after the first round. Each row keeps `kept`."""
    THREADS: tl.constexpr = WARPS * LANES
    CHUNK: tl.constexpr = EACH * THREADS
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK
    start, out = row * row_stride + first, row * kept + tl.program_id(1) * k
    k = tl.minimum(k, length - first)
    # A warp holds consecutive elements, so that a prefix sum crosses warps only once.
    flat = tl.arange(0, CHUNK)
    place = (flat // LANES % WARPS * EACH + flat // THREADS) * LANES + flat % LANES
    pdl_wait(CUDA_ARCH)
    pdl_launch_dependents(CUDA_ARCH)
    # The padding comes last and loses every tie, so it is never picked.
    stored = tl.load(x + start + place, place < length - first, -_INFINITY)
    if stored.dtype == tl.bfloat16:  # a shift keeps subnormal numbers on every target
        wide = (stored.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = stored.to(tl.float32)

    threshold, reaching = _search(wide, k, THREADS, GUESSES)
    # Flags that left the branches would not fit the predicate registers, so slots do.
    if reaching == k:
        slot = _slots(~(wide < threshold), WARPS, LANES)
    else:
        is_above = ~(wide <= threshold)
        has_room = _slots(wide == threshold, WARPS, LANES) < k - _count(is_above, THREADS)
        slot = _slots(is_above | has_room, WARPS, LANES)
    is_picked = slot < k  # also where there are more NaNs than that
    index = first + place
    if origins is not None:
        index = tl.load(origins + start + place, is_picked)
    tl.store(values + out + slot, stored, is_picked)
    tl.store(indices + out + slot, index, is_picked)


@triton.jit
def _search(x: tl.tensor, k: tl.tensor, THREADS: tl.constexpr, GUESSES: tl.constexpr) -> tl.tuple:
    """A threshold and how many elements reach it: k, unless it is tied or there are k NaNs.

    It lies between the ranks `low` and `high`. The first steps interpolate the logarithm of the
    count (the Illinois method). The rest halve the range, so 32 more end the search.
    """
    low, high = _rank(tl.min(x)), _rank(tl.max(x))
    reaching, above, step = k * 0 + x.shape[0], k * 0, k * 0
    excess, lack, raised_low = _log_ratio(reaching, k), _log_ratio(k, above), k < 0
    while (low < high) & (reaching != k):
        share = excess / (excess + lack)
        guess = _rank(_value(low) * (1 - share) + _value(high) * share)
        middle = tl.minimum((low >> 1) + (high >> 1) + 1, high)
        pivot = tl.where((step < GUESSES) & (low < guess) & (guess <= high), guess, middle)
        # Masked keys share the lowest value, far from the rest: the first step drops just those.
        is_masked = (step == 0) & (_value(low) < -1e4)
        pivot = tl.where(is_masked, low + 1, pivot)
        found = _count(~(x < _value(pivot)), THREADS)
        # A step that drops nothing has met a gap, as between tied values. Close it.
        if found >= k:
            low = pivot
            if is_masked | (found == reaching):
                low = _rank(tl.min(tl.where(x >= _value(pivot), x, _value(high))))
            reaching, excess = found, _log_ratio(found, k)
            lack *= tl.where(raised_low, 0.5, 1.0)
        else:
            high = pivot - 1
            if found == above:
                high = _rank(tl.max(tl.where(x < _value(pivot), x, _value(low))))
            above, lack = found, _log_ratio(k, found)
            excess *= tl.where(raised_low, 1.0, 0.5)
        step, raised_low = step + 1, found >= k
    return _value(low), reaching


@triton.jit
def _rank(value: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float32 does. Both zeros are 0, and NaN is taken for infinity."""
    bits = tl.where(value == value, value, _INFINITY).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | _SIGN, rank).to(tl.float32, bitcast=True)


@triton.jit
def _log_ratio(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Roughly, and times a constant: a float's bits grow as its logarithm does."""
    difference = (a + 0.5).to(tl.int32, bitcast=True) - (b + 0.5).to(tl.int32, bitcast=True)
    return difference.to(tl.float32)


@triton.jit
def _count(flags: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """A thread sums in float32, which has twice the throughput of integers."""
    ones = tl.where(flags, 1.0, 0.0).reshape(flags.shape[0] // THREADS, THREADS)
    return tl.sum(tl.sum(ones, 0).to(tl.int32))


@triton.jit
def _slots(flags: tl.tensor, WARPS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Numbers the flagged elements by place, and gives the others a number beyond any k.

    Four prefix sums cross the lanes together, a byte each.
    """
    WORDS: tl.constexpr = flags.shape[0] // (4 * WARPS * LANES)
    shift = tl.arange(0, 4)[None, :, None, None] * 8
    packed = tl.sum(
        tl.where(flags.reshape(WORDS, 4, WARPS, LANES), 1 << shift, 0), 1, keep_dims=True
    )
    totals = tl.sum(packed, 3, keep_dims=True)
    earlier_bytes = (totals << 8) + (totals << 16) + (totals << 24)
    in_word = (tl.cumsum(packed, 3) - packed + earlier_bytes) >> shift & 255
    words = (earlier_bytes >> 24 & 255) + (totals >> 24)
    warps = tl.sum(words, 0, keep_dims=True)
    earlier = (tl.cumsum(words, 0) - words) + (tl.cumsum(warps, 2) - warps)
    is_flagged = (packed >> shift & 1) != 0
    return tl.where(is_flagged, in_word + earlier, flags.shape[0]).reshape(flags.shape[0])
