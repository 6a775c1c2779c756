"""What the attention kernels receive: the same `Arguments` and `Variant` for each of them."""

import dataclasses
from typing import Any, NamedTuple

import triton
import triton.language as tl


class Tensors(NamedTuple):
    """One thing for each tensor, such as its pointer or its strides. None where it is absent."""

    q_latent: Any
    q_rope: Any
    latent: Any
    rope: Any
    qo_indptr: Any
    kv_indptr: Any
    kv_stops: Any
    kv_indices: Any
    kv_lens: Any
    key_starts: Any
    key_ends: Any
    bias: Any
    keep_scores: Any
    row_scale: Any
    latent_scale: Any
    rope_scale: Any
    code_table: Any


class Results(NamedTuple):
    out: Any
    lse: Any
    workspace: Any


class Sizes(NamedTuple):
    """Run-time numbers. None of them causes a compilation when it changes."""

    requests: Any
    tokens: Any
    tokens_each: Any  # without qo_indptr
    entries: Any  # of the page table
    entries_each: Any  # without kv_indptr
    pages: Any
    page_size: Any
    bias_tokens: Any
    bias_heads: Any
    q_tiles: Any
    splits: Any  # of each Q tile, under split-KV
    groups: Any  # of CTAs, under stream-K
    slots: Any  # for partial results
    scale: Any


class Arguments(NamedTuple):
    ptr: Tensors
    stride: Tensors
    size: Sizes
    result: Results


class Tiling(NamedTuple):
    """The choices that change the speed and not the meaning."""

    rows: int  # (token, head) pairs that a CTA holds
    keys: int  # that it reads in one step
    columns: int  # of the latent part in one product
    warps: int
    stages: int
    gluon: bool = False  # a key loop from `hopper`
    group_size: int = 1  # CTAs that take the same KV tiles for different rows, and so share L2


@dataclasses.dataclass(frozen=True)
class ResultVariant:
    """The compile-time constants that the combine kernel depends on."""

    heads: int
    latent_width: int
    rows: int
    group_size: int
    stream_k: bool
    nan_if_empty: bool
    cuda_arch: int  # 90 for sm90; 0 where there is no PTX

    @property
    def padded_width(self) -> int:
        return triton.next_power_of_2(self.latent_width)


@dataclasses.dataclass(frozen=True)
class Variant(ResultVariant):
    """All compile-time constants."""

    rope_width: int
    q_format: str  # "float", "e4m3fn" or "e4m3fnuz"
    cache_format: str  # those, or "mxfp4"
    word_bits: int  # a quantized cache is loaded in words of 8 or 16 bits; else 0
    dot_dtype: Any
    dot_precision: str
    page_size: int  # 0: known only at run time
    one_page_each: bool
    latent_scale: str | None  # "tensor", "token" or "block"
    rope_scale: str | None
    one_scale: bool  # the rope part has the latent part's scale
    bias_by_row: bool
    bias_group: int  # so many adjacent rows are one token's, and have the same bias
    keep_by_row: bool
    windows: bool  # the tokens of a request may see ranges of keys with gaps between them
    causal: bool
    torch_indexing: bool
    keys: int
    columns: int
    warps: int
    stages: int
    gluon: bool
    has_prepass: bool  # a kernel writes the Q tiles' costs; else they follow from lengths
    one_q_tile_each: bool
    code_table: bool
    any_values: bool = False  # see `for_any_values`

    @property
    def planes(self) -> int:
        """Values in a word. Plane i of a tile holds value i of every word."""
        return max(self.word_bits // (4 if self.cache_format == "mxfp4" else 8), 1)

    @property
    def narrow(self) -> bool:
        """Whether the key loop is that of `hopper/narrow.py`."""
        return self.gluon and self.rows == 16

    @property
    def unchained(self) -> bool:
        """Whether to hide from Triton that one product feeds another.

        It splits such a wgmma product by rows alone. With 64 rows, both warp groups would compute
        all the scores. It does not follow a value through a sum of products or through a branch.
        """
        return self.rows == 64 and self.warps == 8

    @property
    def shifted(self) -> bool:
        """See `formats.SHIFT`."""
        suits = self.narrow and self.cache_format == "mxfp4" and self.dot_dtype == tl.bfloat16
        return suits and not self.any_values

    @property
    def masked_by_row(self) -> bool:
        """Whether a CTA's range of keys may hold slots that only all rows' masks together hide."""
        return self.windows or self.bias_by_row

    @property
    def reads_unseen_slots(self) -> bool:
        """Their weights are zero, so they do no harm unless they hold NaN or infinity."""
        return self.masked_by_row and not self.any_values

    @property
    def look_up_codes(self) -> bool:
        return self.code_table and self.any_values

    @property
    def keys_in_pairs(self) -> bool:
        """For the scores, plane i holds word i of every two. That saves FP8 a permutation."""
        return self.narrow and self.cache_format == "e4m3fn"

    @property
    def word_dtype(self) -> Any:
        return tl.uint16 if self.word_bits == 16 else tl.uint8

    @property
    def chunk_columns(self) -> int:
        return max(min(self.columns, self.padded_width), 16 * self.planes)

    @property
    def chunks(self) -> int:
        return triton.cdiv(self.latent_width, self.chunk_columns)

    @property
    def rope_columns(self) -> int:
        return max(triton.next_power_of_2(self.rope_width), 16 * self.planes)

    @property
    def q_tile_rows(self) -> int:
        return self.rows * self.group_size

    @property
    def start_cost(self) -> int:
        """Of reading the queries and writing the result, in tiles."""
        return 128 // self.keys

    @property
    def for_results(self) -> ResultVariant:
        return ResultVariant(*(getattr(self, f.name) for f in dataclasses.fields(ResultVariant)))

    @property
    def for_any_values(self) -> "Variant":
        """Takes any MXFP4 code table and scales, and anything in slots that no row sees.

        It is small, to add nothing to the usual path.
        """
        keys = self.keys if self.gluon else 16
        return dataclasses.replace(self, any_values=True, keys=keys, stages=1)
