"""One attention site, read whole."""

from dataclasses import dataclass, replace

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, operation
from mla_fx.algebra.products import Factor
from mla_fx.algebra.reads import Axis, Group, Read, Refusal, Space, axes_of, extent_of
from mla_fx.algebra.terms import Term, axes_in, lift
from mla_fx.formats import FLOAT_TYPES, FP8_TYPES, MXFP4, Format
from mla_fx.patterns.attention.biases import ValueBias, require_key_bias_to_cancel, value_bias
from mla_fx.patterns.attention.cache import Cache
from mla_fx.patterns.attention.conditions import Condition, Limit
from mla_fx.patterns.attention.consumers import nodes_read, other_consumers
from mla_fx.patterns.attention.cost import require_absorption_to_pay
from mla_fx.patterns.attention.joins import Part, joined_parts
from mla_fx.patterns.attention.lse import Statistic, over_a_finite_fill
from mla_fx.patterns.attention.masks import Mask, dense_mask, read_mask, varying_axes
from mla_fx.patterns.attention.operands import Operands, candidates, why_not_latent
from mla_fx.patterns.attention.outline import Outline, endings, read_outline
from mla_fx.patterns.attention.paging import Window
from mla_fx.patterns.attention.scales import Scales, place_factors
from mla_fx.patterns.attention.sites import EXPONENTIALS
from mla_fx.patterns.attention.weighting import Unnormalised
from mla_fx.patterns.refusals import Declined

aten = torch.ops.aten


@dataclass(frozen=True)
class Corrections:
    """What the graph does beyond the op: in rare rows, by a sink, or by a projection's bias."""

    rows_kept: tuple[Condition, ...] = ()  # other rows are zero
    sink: Term | None = None  # a logit, in natural units, that takes weight but has no value
    guards_sink: bool = False
    guards_nan_sink: bool = False
    overflows_in: torch.dtype | None = None  # the softmax subtracts no maximum
    clears_nan: bool = False
    sums_filled_rows: bool = False  # `exp(s - logsumexp(s))` is 1 where a huge fill is the highest
    value_bias: ValueBias | None = None

    @property
    def need_lse(self) -> bool:
        return bool(self.sink or self.overflows_in or self.clears_nan)


@dataclass(frozen=True)
class Attention:
    output: Read
    feature: Axis  # the output's
    batch: Group
    tokens: Group
    heads: Group
    key: Group
    operands: Operands
    scales: Scales
    mask: Mask
    nan_if_empty: bool
    corrections: Corrections
    lse: tuple[Statistic, ...]
    guards: tuple[sympy.Basic, ...]
    # Where requests have different numbers of tokens: `tokens` then runs over all of them.
    token_window: Window | None = None
    has_fp16_mask: bool = False  # so its finite fills go no lower than -65,504
    may_have_no_keys: bool = False  # not even hidden ones
    zeroes_absent_keys: bool = False  # the result is then zero, and would not be by itself
    parts: tuple[Part, ...] = ()  # if any, each is attended to by itself, under a mask of its own

    @property
    def rows(self) -> list[Group]:
        """The layout of the op's queries and results, short of their features."""
        return [self.tokens if self.token_window else (*self.batch, *self.tokens), self.heads]

    def format_of(self, cache: Cache, scale: Factor) -> Format:
        if cache.format is not None:
            return cache.format
        dtype = pool_type(self.operands, cache)
        if scale == Factor():
            return Format.of(dtype)
        if self.operands.values.format:  # beside blocks, the rope part is one
            return Format.of(dtype, "float", int(cache.feature.extent))
        return Format.of(dtype, "float", "token" if scale.axes else "tensor")

    @property
    def outputs(self) -> list[Read]:
        return [self.output, *(lse.output for lse in self.lse)]


def match_attention(facts: Facts, site: Node) -> Attention:
    if operation(site) in EXPONENTIALS:
        raise Refusal(
            "this softmax's weights leave the graph before they meet the values",
            "; if a graph break lies between them, remove it (fullgraph=True shows its cause)",
        )
    refusals: list[Refusal] = []
    for ending in endings(site):
        space = Space(facts)
        try:
            return space.solve(lambda: _match(space, site, ending))  # noqa: B023
        except Refusal as refusal:
            refusals.append(refusal)
    telling = [refusal for refusal in refusals if not isinstance(refusal, Unnormalised)]
    raise (telling or refusals or [Refusal("the attention's result is not used")])[0]


def _match(space: Space, site: Node, ending: Node) -> Attention:
    outline = read_outline(space, site, ending)
    if outline.output.dtype not in FLOAT_TYPES:
        raise Refusal(
            f"the result is {outline.output.dtype}; the kernels take bf16, fp16 and float32"
        )
    if any(axis.extent == 0 for axis in (*outline.output.axes, *axes_of(outline.key))):
        raise Declined("there are no keys or no queries, so there is nothing to fuse")
    refusal = None
    for operands in candidates(space, outline):
        try:
            return _assemble(space, outline, operands)
        except Refusal as error:
            refusal = error
    raise refusal or why_not_latent(space, outline)


def _assemble(space: Space, outline: Outline, operands: Operands) -> Attention:
    if _needs_float32(operands):
        operands = replace(operands, values=replace(operands.values, precision=torch.float32))
    key, values = axes_of(outline.key), operands.values
    _require_kernel_can_read(space, outline, operands)
    scales = place_factors(operands, outline.factor.partition(key)[1])
    batch = values.batch
    rows = tuple(a for a in outline.output.axes if a not in (*batch, outline.feature))
    weights = [cache.projection.weight_axes for cache in operands.caches if cache.projection]
    if any(axis in batch for weight in weights for axis in weight):
        raise Refusal("the up-projection differs from request to request, so it is not absorbed")
    heads = _heads(space, outline, rows, weights)
    tokens = tuple(axis for axis in rows if axis not in heads)
    corrections = replace(_corrections(space, outline), value_bias=value_bias(outline, operands))
    mask, parts = _mask_and_parts(space, outline, operands, corrections, tokens, heads)
    if mask.bias is not None and values.is_sliced:
        raise Refusal("a bias over keys that `.item()` sliced cannot follow them into their pool")
    if values.is_sliced and values.projection and values.projection.has_bias:
        raise Refusal("the values' projection has a bias, and `.item()` may leave no keys")
    inputs = nodes_read((operands.sides, scales, mask, corrections))
    lse = other_consumers(space, outline, operands, inputs)
    if weights:  # late, so that a prompt does not hide what also stops a decode step
        require_absorption_to_pay(
            space, operands, extent_of(tokens), extent_of(key), _attended(key, mask, parts)
        )
    require_key_bias_to_cancel(outline, operands, returns_lse=bool(lse))
    may_have_no_keys = values.is_sliced or space.may_be_zero(extent_of(key))
    if may_have_no_keys and outline.nan_without_keys and not outline.nan_if_empty:
        raise Refusal("there may be no keys, and the sum over none then divides; guard that sum")
    # A product over no keys at all is zero, though a row of hidden keys may be NaN.
    is_zero = may_have_no_keys and not outline.nan_without_keys
    nan_if_empty = outline.nan_if_empty and not (is_zero and mask == Mask())
    changes_zero = nan_if_empty or corrections.sink or corrections.value_bias
    return Attention(
        outline.output,
        outline.feature,
        batch,
        tokens,
        heads,
        key,
        operands,
        scales,
        mask,
        nan_if_empty,
        corrections,
        tuple(over_a_finite_fill(found, outline.scores, may_have_no_keys) for found in lse),
        tuple(space.guards),
        has_fp16_mask=outline.masks_for_cudnn or operands.dtype == torch.float16,
        may_have_no_keys=may_have_no_keys,
        zeroes_absent_keys=is_zero and bool(changes_zero),
        parts=parts,
    )


def _mask_and_parts(
    space: Space,
    outline: Outline,
    operands: Operands,
    corrections: Corrections,
    tokens: Group,
    heads: Group,
) -> tuple[Mask, tuple[Part, ...]]:
    scores, key = outline.scores, outline.key
    if corrections.sums_filled_rows or operands.values.is_sliced:
        return dense_mask(space, scores, key, tokens, heads), ()
    mask = read_mask(space, scores, key, tokens, heads)
    parts = () if mask.picks else joined_parts(space, scores, operands, axes_of(key), tokens, heads)
    # A huge fill leaves the LSE no digits for the number of keys, by which parts are weighed.
    may_be_filled = any(part.mask.bias and not part.mask.visible for part in parts)
    return mask, () if may_be_filled and corrections.sink is None else parts


def _attended(key: Group, mask: Mask, parts: tuple[Part, ...]) -> sympy.Expr:
    """The keys that a token reads."""
    if parts:
        return sum(_attended(part.key, part.mask, ()) for part in parts)
    return extent_of(mask.picks.nth if mask.picks else key)


def pool_type(operands: Operands, cache: Cache) -> torch.dtype:
    """The type in which the op takes a floating cache. One that is stored otherwise is cast."""
    dtype, latent = cache.data.dtype, operands.values.data.dtype
    is_alike = latent.itemsize == 1 or len({c.data.dtype for c in operands.caches}) == 1
    as_stored = is_alike and (dtype.itemsize == 1 or operands.dtype == torch.float32)
    return dtype if as_stored else operands.dtype


def _needs_float32(operands: Operands) -> bool:
    """fp16 cannot hold all that block scales reach. And a cast would copy a sliced pool whole."""
    if operands.values.packed:
        unpacked = {cache.unpacked_type for cache in operands.caches if cache.packed}
        return operands.dtype == torch.float16 and unpacked != {torch.float16}
    return operands.values.is_sliced and operands.values.data.dtype != pool_type(
        operands, operands.values
    )


def _casts_unused_pages(space: Space, operands: Operands, cache: Cache) -> bool:
    if cache.packed or not cache.paging or cache.data.dtype == pool_type(operands, cache):
        return False
    spare = extent_of((*cache.paging.page, *cache.slot)) - extent_of((*cache.batch, *cache.key))
    return space.facts.hint(spare > 0) != sympy.false


def _require_kernel_can_read(space: Space, outline: Outline, operands: Operands) -> None:
    dtype, stored = operands.dtype, {cache.data.dtype for cache in operands.caches}
    latent = operands.values.data.dtype
    usable = {*FLOAT_TYPES, latent} if latent in FP8_TYPES else set(FLOAT_TYPES)
    if not (stored <= usable or operands.values.format == MXFP4):
        raise Refusal(f"the caches are stored as {', '.join(sorted(map(str, stored)))}")
    for cache in operands.caches:
        narrows = cache.data.dtype.itemsize > 1 and dtype not in (cache.data.dtype, torch.float32)
        if cache.is_rescaled and narrows:
            raise Refusal("the cache is scaled before it is narrowed")
        if _casts_unused_pages(space, operands, cache):
            raise Refusal("the whole pool would be cast, where the graph casts what it gathers")
        if not set(cache.nonzero) <= set(outline.scores.visible):
            raise Refusal("the cache is zeroed by another mask than the one on the scores")
        rows = set(outline.output.axes) - set(cache.batch)
        zeroing = (c.bound.term if isinstance(c, Limit) else c.term for c in cache.nonzero)
        if rows & set(axes_in(*zeroing)):
            raise Refusal("the cache is zeroed differently for each query")
        if cache.packed and not set(cache.packed.scales.axes) <= set(cache.data.axes):
            raise Refusal("the block scales are laid out differently from their codes")
        if not cache.paging and not set(cache.key) <= set(cache.data.axes):
            raise Refusal("every key is the same")


def _heads(space: Space, outline: Outline, rows: Group, weights: list[Group]) -> Group:
    """Heads and query tokens are both just rows, except to a projection and to a mask."""
    if weights:
        return tuple(axis for axis in rows if any(axis in weight for weight in weights))
    limited, masked = varying_axes(space, outline.scores, outline.key)
    # Kernels are compiled for a number of heads, so a size that changes counts as tokens.
    heads = tuple(axis for axis in rows if axis not in masked and axis.extent.is_number)
    free = [a for a in rows if a not in masked] or [a for a in rows if a not in limited]
    return heads or tuple(free[-1:])


def _corrections(space: Space, outline: Outline) -> Corrections:
    softmax = outline.softmax
    if softmax is None:
        return Corrections()
    assert softmax.logits is not None
    if softmax.sink is not None and softmax.temperature != 1:
        raise Refusal("the softmax has a sink and scales its logits inside; scale them before it")
    return Corrections(
        outline.rows_kept,
        softmax.sink and lift(space, softmax.sink),
        outline.guards_sink,
        outline.guards_nan_sink,
        None if softmax.is_shifted else softmax.logits.dtype,
        outline.clears_nan,
        softmax.subtracts_lse and outline.scores.offset is not None,
    )
