"""The calls that may reach AITER. Most others abort the process, and some are silently wrong.

Read from AITER v0.1.20: `hsa/<arch>/mla/mla_asm.csv`, `csrc/py_itfs_cu/asm_mla.cu`, `aiter/mla.py`
and the planner in `csrc/kernels/mla/metadata/`. None of it has been run on an AMD GPU.

Kernels that exist but are left out:

- FP8 queries at 64 heads on gfx942, which is reported to fault.
- FP8 queries at 16 heads and one token on gfx950 without a log-sum-exp, which is reported to
  corrupt a result now and then. The report takes the binary with a log-sum-exp as a reference, so
  we ask for that. AITER folds 48, 80, 96 and 112 heads onto the same binary, so we pad them.
- Non-persistent bf16 above 4 tokens a request, which is reported wrong at 8 on gfx942.
- Non-persistent FP8, and non-persistent bf16 at 32 heads on gfx950: a short request can merge
  splits that were never written.
- Several tokens a request where AITER folds heads into requests, since it rebinds the output.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

FP8_OF = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}

ALIGNMENT = 16  # bytes; the kernels load whole vectors
CACHE_BYTES = 2**32  # offsets into the cache wrap silently here, unless the kernel is `large`
MOST_REQUESTS = 2**16 - 1  # a request is a grid's second coordinate
MOST_ROWS = 2**20  # tokens times heads; their float32 partial results stay within 2 GiB
MOST_KEYS = 2**28  # their int32 indices stay within 2 GiB
# Requests that may read the same keys need room for the worst case, which is mostly never written.
MOST_SPARE_KEYS = 2**26
# Of the non-persistent decode. On gfx950, 16 is reported to give NaN now and then, and 8 not to.
MOST_SPLITS = {"gfx942": 16, "gfx950": 8}

GEMM_ARCHS = ("gfx950",)
GEMM_ELEMENTS = 2**31  # the GEMM's offsets into its operands are 32-bit


class Kernel(NamedTuple):
    """Every combination of its architectures, heads and tokens is allowed. All are causal."""

    mode: str  # "non-persistent" or "persistent" decode, or "prefill"
    queries: str  # "bf16" or "fp8"
    cache: str
    archs: tuple[str, ...]
    heads: tuple[int, ...]
    tokens: tuple[int, ...] | None  # the same for each request; None: any, and they may differ
    lse: tuple[bool, ...] = (False,)  # it may be asked for a log-sum-exp, or must be
    large: bool = False  # its offsets into the cache are 64-bit
    least_granularity: int = 16
    scales_values: bool = True  # False: it applies kv_scale to the scores alone


class Cell(NamedTuple):
    """One combination, which picks one of AITER's binaries."""

    mode: str
    queries: str
    cache: str
    heads: int
    tokens: int | None
    lse: bool

    def __str__(self) -> str:
        shape = f"{self.heads} heads x {self.tokens or 'any'}"
        return f"{self.mode} {self.queries}/{self.cache}, {shape}" + ", LSE" * self.lse


_MI300, _MI355, _BOTH = ("gfx942",), ("gfx950",), ("gfx942", "gfx950")
_MANY = (32, 48, 64, 80, 96, 112, 128)
_EITHER = False, True

KERNELS = (
    Kernel("non-persistent", "bf16", "bf16", _BOTH, (16,), (1,), _EITHER),
    Kernel("non-persistent", "bf16", "bf16", _BOTH, (16,), (2, 3, 4)),
    Kernel("non-persistent", "bf16", "bf16", _BOTH, (8, 128), (1,)),
    Kernel("non-persistent", "bf16", "bf16", _MI300, (32,), (1,)),
    Kernel("non-persistent", "bf16", "bf16", _MI355, (64,), (1,), large=True),
    Kernel("persistent", "bf16", "bf16", _MI300, (16,), (1, 2, 3, 4)),
    Kernel("persistent", "bf16", "bf16", _MI300, _MANY, (1,)),
    Kernel("persistent", "bf16", "bf16", _MI355, (16, *_MANY), (1, 2, 3, 4), _EITHER, large=True),
    Kernel("persistent", "bf16", "fp8", _BOTH, (16,), (1, 2, 3, 4)),
    Kernel("persistent", "bf16", "fp8", _BOTH, _MANY, (1,)),
    Kernel("persistent", "fp8", "fp8", _MI300, (16,), (1, 2)),
    Kernel("persistent", "fp8", "fp8", _MI300, (16,), (3, 4), scales_values=False),
    Kernel("persistent", "fp8", "fp8", _MI300, (32, 48, 80, 96, 112, 128), (1,)),
    Kernel("persistent", "fp8", "fp8", _MI355, (16,), (1,), (True,), large=True),
    Kernel("persistent", "fp8", "fp8", _MI355, (16,), (2,)),
    Kernel("persistent", "fp8", "fp8", _MI355, (16,), (3, 4), _EITHER, large=True),
    Kernel("persistent", "fp8", "fp8", _MI355, (32,), (1,)),
    # AITER's own test (op_tests/test_mla_persistent.py) never gives this one under 32 keys a split.
    Kernel("persistent", "fp8", "fp8", _MI355, (64,), (1,), _EITHER, True, least_granularity=32),
    Kernel("persistent", "fp8", "fp8", _MI355, (128,), (1,), _EITHER, large=True),
    Kernel("prefill", "bf16", "bf16", _BOTH, (16, 128), None),
)


def cells(arch: str) -> Iterator[Cell]:
    for kernel in (kernel for kernel in KERNELS if arch in kernel.archs):
        for sizes in itertools.product(kernel.heads, kernel.tokens or [None], kernel.lse):
            yield Cell(*kernel[:3], *sizes)
