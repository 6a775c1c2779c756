"""What the attention kernels receive: the same `Arguments` and `Variant` for each of them."""

import collections
import dataclasses
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from mla_fx.formats import Format
from mla_fx.ops.attention_call import READ_BY_KERNELS

# One thing for each tensor of the call, such as its pointer or strides. None where it is absent.
Tensors: Any = collections.namedtuple("Tensors", READ_BY_KERNELS)  # type: ignore[misc]


class Results(NamedTuple):
    out: Any
    lse: Any
    workspace: Any


class Sizes(NamedTuple):
    """Run-time numbers. None of them causes a compilation when it changes."""

    requests: Any
    tokens: Any
    tokens_each: Any  # without qo_indptr; 1 with indices
    entries: Any  # of the page table
    entries_each: Any  # without kv_indptr
    pages: Any
    page_size: Any
    picks: Any
    scale: Any
    q_tiles: Any = 0
    splits: Any = 1  # of each Q tile, under split-KV
    groups: Any = 0  # of CTAs, under stream-K
    slots: Any = 0  # for partial results


class Arguments(NamedTuple):
    ptr: Any  # `Tensors`
    stride: Any
    size: Sizes
    result: Results


class Tiling(NamedTuple):
    """The choices that change the speed and not the meaning."""

    rows: int  # (token, head) pairs that a CTA holds
    keys: int  # that it reads in one step
    columns: int  # of the latent part in one product
    warps: int
    stages: int  # in `hopper/wide.py`, 3 adds one to the `held_chunks`, and the rest have 2
    gluon: bool = False  # a key loop from `hopper`
    group_size: int = 1  # CTAs that take the same KV tiles for different rows, and so share L2


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResultVariant:
    """The compile-time constants that the combine kernel depends on."""

    heads: int
    latent_width: int
    rows: int = 0
    group_size: int = 1
    stream_k: bool
    nan_if_empty: bool
    max_logit: bool
    cuda_arch: int  # 90 for sm90; 0 where there is no PTX

    @property
    def padded_width(self) -> int:
        return triton.next_power_of_2(self.latent_width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant(ResultVariant):
    """All compile-time constants."""

    rope_width: int
    query: Format
    latent: Format
    rope: Format
    one_scale: bool  # the rope part's scores have the same factor as the latent part's
    word_bits: int  # a quantized cache is loaded in words of 8 or 16 bits; else 0
    aligned: bool  # so that tiles are copied asynchronously, 16 bytes at a time
    dot_dtype: Any
    dot_precision: str
    paged: bool
    page_size: int  # 0: known only at run time
    one_page_each: bool
    one_token_each: bool
    sparse: bool  # each token counts as a request, whose keys are its picks
    bias: str | None  # what it varies over besides the request: "key", "token" too, or any "row"
    keep_by_row: bool
    windows: bool  # the tokens of a request may see ranges of keys with gaps between them
    causal: bool
    torch_indexing: bool
    has_prepass: bool  # a kernel writes the Q tiles' costs, which depend on each token's range
    code_table: bool
    keys: int = 0
    columns: int = 0
    warps: int = 0
    stages: int = 0
    gluon: bool = False
    any_values: bool = False  # see `for_any_values`

    def tiled(self, tiling: Tiling) -> "Variant":
        group_size = tiling.group_size if self.stream_k else 1
        return dataclasses.replace(self, **tiling._replace(group_size=group_size)._asdict())

    @property
    def one_q_tile_each(self) -> bool:
        return self.one_token_each and self.heads <= self.q_tile_rows

    @property
    def has_bias(self) -> bool:
        """Padding among the picks counts as a bias of minus infinity."""
        return self.sparse or self.bias is not None

    @property
    def has_key_bias(self) -> bool:
        return self.has_bias and not self.bias_by_row

    @property
    def token_scales(self) -> int:
        return (self.latent.group == "token") + (self.rope.group == "token" and not self.one_scale)

    @property
    def in_pieces(self) -> "Variant":
        return dataclasses.replace(self, columns=128)

    @property
    def chunk_words(self) -> int:
        return self.chunk_columns // self.planes

    @property
    def rope_words(self) -> int:
        return self.rope_columns // self.rope_planes

    @property
    def bias_by_row(self) -> bool:
        return self.bias in ("token", "row")

    @property
    def bias_group(self) -> int:
        """So many adjacent rows are one token's, and have the same bias."""
        return math.gcd(self.heads, self.rows) if self.bias == "token" else 1

    @property
    def planes(self) -> int:
        """Values in a word. Plane i of a tile holds value i of every word."""
        return max(self.word_bits // self.latent.bits, 1)

    @property
    def rope_planes(self) -> int:
        return self.planes if self.rope.bits <= 8 else 1

    @property
    def narrow(self) -> bool:
        """Whether the key loop is that of `hopper/narrow.py`."""
        return self.gluon and self.rows == 16

    @property
    def wide(self) -> bool:
        """Whether it is that of `hopper/wide.py`."""
        return self.gluon and not self.narrow

    @property
    def held_chunks(self) -> int:
        """Of the queries, which the wide loop holds in registers to make room for a third stage."""
        return int(self.wide and self.stages == 3)

    @property
    def scorer_fences(self) -> bool:
        """Whether the wide loop's scoring group fences dequantized tiles.

        In the group that stores them, a fence waits for the next loads too. With scales by token
        that is still the cheaper place.
        """
        return self.latent.bits <= 8 and self.token_scales == 0

    @property
    def in_bits(self) -> bool:
        """Whether logits are to the base 2, which saves a product. A bias might overflow."""
        return self.wide and self.bias is None

    @property
    def unchained(self) -> bool:
        """Whether to hide from Triton that one product feeds another.

        It splits such a wgmma product by rows alone. With 64 rows, both warp groups would compute
        all the scores. It does not follow a value through a sum of products or through a branch.
        """
        return self.rows == 64 and self.warps == 8

    @property
    def shifted(self) -> bool:
        """See `planes.SHIFT`."""
        suits = self.narrow and self.latent.bits == 4 and self.dot_dtype == tl.bfloat16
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
        return self.narrow and self.latent.element == "float8_e4m3fn"

    @property
    def word_dtype(self) -> Any:
        return tl.uint16 if self.word_bits == 16 else tl.uint8

    @property
    def chunk_columns(self) -> int:
        return max(min(self.columns, self.padded_width), 16 * self.planes)

    @property
    def chunks(self) -> int:
        width = self.padded_width if self.wide else self.latent_width  # pieces must fill chunks
        return triton.cdiv(width, self.chunk_columns)

    @property
    def rope_columns(self) -> int:
        least = self.keys if self.wide else 16 * self.rope_planes  # its buffer takes the weights
        return max(triton.next_power_of_2(self.rope_width), least)

    @property
    def q_tile_rows(self) -> int:
        return self.rows * self.group_size

    @property
    def start_cost(self) -> int:
        """Of reading the queries and writing the result, in tiles."""
        return 128 // self.keys

    @property
    def for_results(self) -> ResultVariant:
        return ResultVariant(
            **{name: getattr(self, name) for name in ResultVariant.__annotations__}
        )

    @property
    def for_any_values(self) -> "Variant":
        """Takes any MXFP4 code table and scales, and anything in slots that no row sees.

        It is small, to add nothing to the usual path.
        """
        keys = self.keys if self.gluon else 16
        return dataclasses.replace(self, any_values=True, keys=keys, stages=1)
