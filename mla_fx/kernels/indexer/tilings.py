"""How the indexer's kernels are cut into CTAs. Importing this does not import Triton."""

import dataclasses
from typing import NamedTuple

MOST_HEADS = MOST_WIDTH = 256
LONGEST_SPAN = 4096
CHUNKS = (1024, 4096, 8192, 16384)  # what one CTA of the top-k holds
MOST_THREADS = 512


def padded(size: int, least: int = 16) -> int:
    return max(1 << (size - 1).bit_length(), least)


class Tiling(NamedTuple):
    tokens: int
    keys: int
    warps: int
    stages: int
    waves: int  # CTAs for each multiprocessor, where the keys are split to make work


@dataclasses.dataclass(frozen=True)
class Variant:
    """The relevance kernel's compile-time constants."""

    tokens: int
    keys: int
    heads: int
    padded_heads: int
    width: int
    padded_width: int
    probe_element: str  # as PyTorch names the type
    key_element: str
    product: str  # as Triton does
    input_precision: str
    cuda_arch: int


def tiling_for(
    tokens: int, heads: int, width: int, itemsize: int, reads_a_mask: bool, shared_memory: int
) -> Tiling:
    """Several tokens share each tile of keys, or the L2 cache could not feed the tensor cores."""
    row = padded(width) * itemsize * (2 if itemsize == 4 else 1)  # a float32 is split in two
    # A mask's loads are not pipelined, so more CTAs, and smaller ones, must hide them.
    columns = min(128 if reads_a_mask else 256, shared_memory // 3 // row)
    together = min(padded(tokens, 1), padded(columns // padded(heads) + 1, 2) // 2, 4)
    spare = shared_memory - together * padded(heads) * row
    keys = 64 if spare >= 3 * 64 * row else 16
    is_deep = spare >= 4 * keys * row and not (reads_a_mask and together > 1)
    return Tiling(together, keys, 4, 3 if is_deep else 2, 3 if together == 1 else 2)


def span_for(tiling: Tiling, token_blocks: int, length: int, multiprocessors: int) -> int:
    """The keys of one CTA."""
    splits = max(tiling.waves * multiprocessors // token_blocks, 1)
    tiles = -(-length // (splits * tiling.keys))
    return min(tiles * tiling.keys, LONGEST_SPAN // (2 if tiling.tokens == 1 else 1))


class Round(NamedTuple):
    """Each `chunk` of a row's `length` elements passes on its top k, which makes `kept`."""

    length: int
    chunk: int
    kept: int


def rounds_for(length: int, k: int) -> list[Round]:
    """Needs a row that fits one chunk, or a k of at most half of one."""
    chunk = next((size for size in CHUNKS if size >= length), CHUNKS[-1])
    kept = length // chunk * k + min(length % chunk, k)
    return [Round(length, chunk, kept), *(rounds_for(kept, k) if length > chunk else ())]
