"""What the linear kernels take."""

import dataclasses
from typing import Any, NamedTuple


class Routing(NamedTuple):
    """Which expert each row goes to. Row r is pick r % top of token r // top."""

    choices: Any  # each row's expert [tokens, top], or where each expert's rows end [experts]
    # What `routing_kernel` writes. Without `sorted_rows`, each CTA reads `choices` itself.
    tile_experts: Any  # [row_tiles], and -1 for a tile that is not needed
    tile_rows: Any  # [row_tiles, ROWS], padded with the number of rows
    row_tiles: Any
    top: Any
    choices_stride: Any
    choices_pick_stride: Any
    x_pick_stride: Any


class Gate(NamedTuple):
    """SwiGLU in the epilogue."""

    alpha: Any
    limit: Any
    offset: Any


@dataclasses.dataclass(frozen=True)
class Features:
    """What a kernel is compiled for, beyond a plain linear."""

    k_strides: bool = False
    scale_words: bool = False  # every row of scales is whole, aligned words
    routing: bool = False
    sorted_rows: bool = False
    gate: bool = False
    interleaved_gate: bool = False  # else the gates are the first half of the weight's rows
    gate_run: int = 1  # in a tile, so many gates take turns with their ups


class Arguments(NamedTuple):
    """Rows of `x` are dense. The pipelined kernel takes only packed weights, and no `k_strides`."""

    x: Any  # [batch, rows, depth], or with routing [tokens, top, depth]
    weight: Any  # [batch, columns, depth / 2] codes, or [batch, columns, depth] without scales
    scales: Any  # [batch, columns, depth / 32], or None
    bias: Any  # [batch, columns], or None
    table: Any  # the codes' values, flat, or None
    out: Any  # [splits, batch, rows, columns], or with routing [rows, columns]; contiguous
    batch: Any  # with routing, the experts
    rows: Any
    columns: Any  # of `out`. With a gate, the weight, scales and bias have twice as many.
    depth: Any
    steps: Any  # that each split of K takes
    x_batch_stride: Any
    x_stride: Any
    weight_batch_stride: Any
    weight_stride: Any
    scales_batch_stride: Any
    scales_stride: Any
    bias_batch_stride: Any
    bias_stride: Any
    k_strides: Any = None  # of the weight and the scales, unless their rows are dense and aligned
    routing: Any = None
    gate: Any = None
    has: Any = Features()
