"""Tuning choices, from published entries to a kernel competition on the MI355X.

`origin` is an entry's number. The attention entries were tuned at 16 heads, one token a request
and equal lengths. We have timed none of them, and no choice here affects what is computed.
"""

import math
from typing import Any, NamedTuple

from mla_fx.lowering.aiter.allow_list import MOST_SPLITS

# From this many requests AITER found its persistent bf16 decode the slower one (aiter/mla.py).
PERSISTENT_BELOW_REQUESTS = 32
# Our own guess: with fewer slots than this, over all requests, a plan costs more than it saves.
PERSISTENT_FROM_KEYS = 60_000
NO_CAP = -1


class Decode(NamedTuple):
    most_requests: float
    most_keys: float  # a request
    kv_granularity: int
    max_split_per_batch: int
    origin: str


DECODE = (  # the first row that fits
    Decode(4, 1024, 64, NO_CAP, "747474"),
    Decode(4, math.inf, 128, NO_CAP, "747474"),
    Decode(32, math.inf, 32, NO_CAP, "747474"),
    Decode(64, 1024, 16, 8, "747474 and 602280"),
    # Entry 602280 caps these at 16, which never binds: it allows more splits than there are CUs.
    Decode(math.inf, math.inf, 16, NO_CAP, "747474"),
)


class Gemm(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    waves_per_eu: int
    splits: int = 1


# Entry 671354, by (M, N, K).
GEMM = {
    (4, 2880, 512): Gemm(4, 128, 256, 3),
    (16, 2112, 7168): Gemm(4, 128, 256, 3, splits=16),
    (32, 2880, 512): Gemm(4, 128, 512, 2),
    (32, 4096, 512): Gemm(4, 128, 512, 2),
    (64, 7168, 2048): Gemm(16, 128, 256, 2),
    (256, 3072, 1536): Gemm(16, 256, 256, 2),
}
# Other shapes, by their largest M. The entry gives them all the first; ours borrow from its larger
# shapes, because tiles of 4 rows read the weight again for every 4 rows.
GEMM_BY_ROWS = (32, (4, 2880, 512)), (64, (64, 7168, 2048)), (math.inf, (256, 3072, 1536))


def prefers_persistent(requests: int, keys: int) -> bool:
    """For a bf16 cache. An FP8 decode always is persistent."""
    return requests < PERSISTENT_BELOW_REQUESTS and keys >= PERSISTENT_FROM_KEYS


def non_persistent_splits(requests: int, compute_units: int, arch: str) -> int:
    return min(max(compute_units // requests, 1), MOST_SPLITS[arch])


def decode_settings(requests: int, keys_each: int) -> Decode:
    return next(r for r in DECODE if requests <= r.most_requests and keys_each <= r.most_keys)


def tuned_shape(rows: int, columns: int, depth: int) -> tuple[int, int, int]:
    """The shape whose settings this one takes."""
    own = rows, columns, depth
    return own if own in GEMM else next(shape for most, shape in GEMM_BY_ROWS if rows <= most)


def gemm_config(rows: int, columns: int, depth: int) -> dict[str, Any]:
    gemm = GEMM[tuned_shape(rows, columns, depth)]
    return {
        "BLOCK_SIZE_M": gemm.block_m,
        "BLOCK_SIZE_N": gemm.block_n,
        "BLOCK_SIZE_K": gemm.block_k,
        "GROUP_SIZE_M": 1,
        "NUM_KSPLIT": gemm.splits,
        "num_warps": 4,
        "num_stages": 2,
        "waves_per_eu": gemm.waves_per_eu,
        "matrix_instr_nonkdim": 16,
        "cache_modifier": None,
    }
