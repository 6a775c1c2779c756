"""Reads a site as `softmax(scores) @ values`, before asking where keys and values come from."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import arguments, is_tensor, operation, value_of
from mla_fx.algebra.movement import RESHAPES, follow, follow_casts, operand
from mla_fx.algebra.products import Factor, Scaling, contraction, factor_of, scalings
from mla_fx.algebra.reads import Axis, Read, Refusal, Space, axes_of
from mla_fx.algebra.selections import zeroings
from mla_fx.algebra.terms import Apply, Term, axes_in, constant_of, lift
from mla_fx.patterns.attention.conditions import Condition, Limit, conditions
from mla_fx.patterns.attention.forms import Value, divide
from mla_fx.patterns.attention.integers import Integer
from mla_fx.patterns.attention.scores import Product, ScoreReader, Scores
from mla_fx.patterns.attention.sites import FUSED_ATTENTION
from mla_fx.patterns.attention.softmax import Softmax
from mla_fx.patterns.refusals import Declined

aten, prims = torch.ops.aten, torch.ops.prims

_REARRANGEMENTS = (*RESHAPES, aten.permute, aten.clone, prims.convert_element_type)
_HIGHEST_FILL = -1e6  # after any scale


@dataclass(frozen=True)
class Outline:
    """`output = factor * sum(softmax(scores) * values over key)`, and 0 outside `rows_kept`."""

    output: Read
    key: sympy.Expr
    feature: Axis
    scores: Scores
    values: Read
    factor: Factor
    nan_if_empty: bool
    rows_kept: tuple[Condition, ...] = ()
    softmax: Softmax | None = None  # absent for a fused op
    guards_sink: bool = False  # a row without keys is zero even if its sink is minus infinity
    masks_for_cudnn: bool = False  # the offset is what PyTorch makes of a boolean mask there
    clears_nan: bool = False  # a row of weights that would be NaN is zero
    nan_without_keys: bool = False  # an empty product is zero, unless its sum then divides it


class Unnormalised(Refusal):
    """The weights are exponentials whose sum has not divided them, or not yet."""


def endings(site: Node) -> Iterator[Node]:
    """The nodes at which an attention around this product may end, in the order to try them."""
    if operation(site) in FUSED_ATTENTION:
        yield from (user for user in site.users if user.args[1:] == (0,))
        return
    chain = [site]
    while len(users := _data_users(chain[-1])) == 1:
        if operation(users[0]) not in (*_REARRANGEMENTS, aten.mul, aten.div):
            break
        chain.append(users[0])
    for position, node in enumerate(chain):
        if operation(node) in _REARRANGEMENTS:
            continue
        # Ending after the cast to 16 bits lets the kernel write that type.
        for later in chain[position + 1 :]:
            if operation(later) not in _REARRANGEMENTS:
                break
            if value_of(later).dtype in (torch.bfloat16, torch.float16):
                yield from [later] if value_of(node).dtype == torch.float32 else []
                break
        yield node


def _data_users(node: Node) -> list[Node]:
    return [user for user in node.users if operation(user) is not aten.sym_size]


def read_outline(space: Space, site: Node, ending: Node) -> Outline:
    if operation(site) in FUSED_ATTENTION:
        return _fused(space, site, ending)
    output = space.whole(ending)
    product, later = _product_under(space, output, space.facts.first_equal(site))
    found = contraction(space, product, "key") if product else None
    if found is None or found.addend is not None:
        raise Refusal("the weighted sum of the values is not a plain matmul, einsum or sum")
    if found.index == 0:
        raise Declined("there is a single key, so there is nothing to fuse")
    refusals = []
    for weights, values in ((found.left, found.right), (found.right, found.left)):
        reader = _WeightReader(space, found.index)
        try:
            total = reader.weights(weights)
        except Refusal as refusal:
            refusals.append((reader.met_logits, refusal))
            continue
        return reader.outline(output, weights, values, total, later, found.factor)
    raise max(refusals, key=operator.itemgetter(0))[1]


def _product_under(
    space: Space, read: Read, site: Node, depth: int = 4
) -> tuple[Read | None, list[tuple[Read, Scaling]]]:
    """The site's product, and what multiplies or divides it afterwards."""
    read = follow_casts(space, read)
    if read.node is site:
        return read, []
    for way in scalings(read) if depth else ():
        product, later = _product_under(space, way.scaled, site, depth - 1)
        if product is not None:
            return product, [*later, (read, way)]
    return None, []


class _WeightReader:
    """Peels what the graph does to the weights after the softmax."""

    def __init__(self, space: Space, key: sympy.Expr) -> None:
        self.space, self.key = space, key
        self.softmax = Softmax(space, key)
        self.factor = Factor()
        self.cleared: tuple[Condition, ...] = ()
        self.parts: list[tuple[Read, int]] = []  # with exponents; their product is the softmax
        self.met_logits = False
        self.objection: Refusal | None = None  # to what was peeled

    def weights(self, read: Read, depth: int = 4) -> Value:
        read = follow_casts(self.space, read)
        self.softmax = Softmax(self.space, self.key)
        try:
            value = self.softmax.value(read)
            if not (value.is_exponential and value.logit):
                raise Refusal("the values are weighted by something other than a softmax")
            self.parts = [(read, 1)]
            return value
        except Refusal as refusal:
            self.met_logits |= self.softmax.base is not None
            peeled = self._peeled(read, depth - 1) if depth else None
            if peeled is None:
                raise
            self.objection = self.objection or refusal
            return peeled

    def _inner(self, read: Read, depth: int) -> Value | None:
        try:
            return self.weights(read, depth)
        except Refusal:
            return None  # the caller reports the outermost refusal

    def _peeled(self, read: Read, depth: int) -> Value | None:
        for way in scalings(read):
            if (value := self._inner(way.scaled, depth)) is not None:
                self.factor *= factor_of(self.space, read, way.argument, way.exponent)
                return value
        for choice, wanted, kept in zeroings(self.space, read):
            if (value := self._inner(kept, depth)) is not None:
                self.cleared += conditions(self.space, self.key, lift(self.space, choice), wanted)
                return value
        return None

    def _rescaled(self, total: Value, read: Read, way: Scaling) -> Value:
        """The weights times a later factor, which may be the softmax's own denominator."""
        if is_tensor(way.argument):
            part = operand(read, way.argument)
            try:
                total = total.times(self.softmax.value(part), way.exponent)
            except Refusal:
                pass  # not a part of the softmax, so an ordinary factor
            else:
                self.parts.append((part, way.exponent))
                return total
        self.factor *= factor_of(self.space, read, way.argument, way.exponent)
        return total

    def outline(
        self,
        output: Read,
        weights: Read,
        values: Read,
        total: Value,
        later: list[tuple[Read, Scaling]],
        factor: Factor,
    ) -> Outline:
        softmax = self.softmax
        for read, way in later:
            total = self._rescaled(total, read, way)
        if (weight := softmax.weight(total)) is None:
            raise Unnormalised(
                self.objection
                or "the weights are not divided by their sum over the keys in this graph; divide "
                "either the weights or their product with the values"
            )
        assert softmax.logits is not None and softmax.temperature is not None
        reader = ScoreReader(self.space, self.key, self.cleared)
        scores = reader.scaled(reader.logits(softmax.logits), Factor(softmax.temperature))
        key_axes = set(axes_of(self.key))
        rows = tuple(c for c in self.cleared if not isinstance(c, Limit))
        rows = tuple(c for c in rows if not key_axes & set(axes_in(c.term)))  # type: ignore[union-attr]
        keys = set(self.cleared) - set(rows)
        if keys and (keys != set(scores.visible) or scores.offset is not None):
            raise Refusal(
                "weights are zeroed after the softmax by another mask than the one on the scores; "
                "mask the scores only"
            )
        if any(fill > _HIGHEST_FILL for fill in scores.fills if scores.visible):
            raise Refusal("a finite fill is scaled until it may not hide; fill with minus infinity")
        if self.cleared and self._of_zeros(lambda part: softmax.value(part).if_empty) != 0:
            raise Refusal(
                "weights are zeroed before a sum that may be NaN or zero divides them; divide first"
            )
        without_sink = 0.0 if keys else total.if_empty
        has_sink = softmax.sink and not keys
        if_empty = _product(self.parts, softmax.if_only_the_sink) if has_sink else without_sink
        if (if_nan := _product(self.parts, softmax.if_nan)) != 0 and not math.isnan(if_nan):
            raise Refusal("weights that are NaN are replaced by another number than zero")
        is_zero = if_empty == 0 and (without_sink == 0 or math.isnan(without_sink))
        if not is_zero and not (math.isnan(if_empty) and math.isnan(without_sink)):
            raise Refusal("a row without keys gets weights that are neither zero nor NaN")
        features = [axis for axis in output.axes if axis not in follow(self.space, weights).axes]
        if len(features) != 1:
            raise Refusal("the values have no single feature axis, so this is not an attention")
        self.space.width(features[0].extent)
        factor = factor * self.factor * Factor(weight)
        found = output, self.key, features[0], scores, values, factor, if_empty != 0, rows
        return Outline(
            *found,
            softmax,
            guards_sink=bool(softmax.sink) and without_sink == 0,
            clears_nan=if_nan == 0,
            nan_without_keys=self._of_zeros(softmax.if_no_keys) != 0,
        )

    def _of_zeros(self, value: Callable[[Read], float]) -> float:
        """What the softmax's parts after the product with the values make of a zero."""
        return 0.0 * _product(self.parts[1:], value)


def _product(parts: list[tuple[Read, int]], value: Callable[[Read], float]) -> float:
    total = 1.0
    for part, exponent in parts:
        total = total * value(part) if exponent > 0 else divide(total, value(part))
    return total


def _fused(space: Space, site: Node, ending: Node) -> Outline:
    given: dict[str, Any] = arguments(site)
    if given["dropout_p"]:
        raise Refusal("the attention has dropout; call model.eval(), or pass dropout_p=0")
    if any(user.users for user in site.users if user is not ending):
        raise Refusal("a further output of the fused attention op is used; use only its result")
    output = space.whole(ending)
    *batch, head, token, feature = output.index
    *_, heads, tokens, width = space.shape(given["query"])
    key = space.axis("key", space.shape(given["key"])[-2])
    if key == 0 or not isinstance(feature, Axis):
        raise Declined("there is a single key or feature, so there is nothing to fuse")
    space.width(feature.extent)
    inner = space.axis("features", space.width(width))

    def shared(tensor: Node, last: sympy.Expr) -> Read:
        groups = space.shape(tensor)[-3]
        digits = space.unflatten(head, (groups, heads / groups))
        if digits is None:
            raise Refusal("the query heads do not divide evenly among the key heads")
        return operand(Read(tensor, (*batch, digits[0], key, last)), tensor)

    scale = Factor(int(width) ** -0.5 if given["scale"] is None else given["scale"])
    query = operand(Read(site, (*batch, head, token, inner)), given["query"])
    # FlashAttention's GPU op aligns the causal mask with the last key, the others with the first.
    from_the_end = operation(site) is aten._scaled_dot_product_flash_attention
    seen = token + 1 + (space.shape(given["key"])[-2] - tokens if from_the_end else 0)
    visible = (Limit(Integer(seen), True, Integer(seen)),) if given["is_causal"] else ()
    scores = Scores(
        (Product(query, shared(given["key"], inner), inner, scale, site),), visible=visible
    )
    if (bias := given.get("attn_bias") or given.get("attn_mask")) is not None:
        term = lift(space, operand(Read(site, (*batch, head, token, key)), bias))
        scores = ScoreReader(space, key).shifted(scores, term, Factor())
    found = output, key, feature, scores, shared(given["value"], feature), Factor(), False
    return Outline(*found, masks_for_cudnn=bias is not None and _masks_for_cudnn(site, term))


def _masks_for_cudnn(site: Node, bias: Term) -> bool:
    """SDPA hides keys from cuDNN with fp16's lowest number, whatever the type."""
    return (
        operation(site) is aten._scaled_dot_product_cudnn_attention
        and isinstance(bias, Apply)
        and bias.operation is aten.where
        and [constant_of(branch) for branch in bias.inputs[1:]] in ([0, -65504], [0, -65536])
    )
