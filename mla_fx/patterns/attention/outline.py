"""Reads a site as `softmax(scores) @ values`, before asking where keys and values come from."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import arguments, data_users, operation, value_of
from mla_fx.algebra.integers import Integer
from mla_fx.algebra.movement import RESHAPES, follow, follow_casts, operand
from mla_fx.algebra.products import Contraction, Factor, Scaling, contraction, scalings
from mla_fx.algebra.reads import Axis, Read, Refusal, Space
from mla_fx.algebra.terms import Apply, Term, constant_of, lift
from mla_fx.patterns.attention.conditions import Limit
from mla_fx.patterns.attention.scores import Product, ScoreReader, Scores
from mla_fx.patterns.attention.sites import FUSED_ATTENTION
from mla_fx.patterns.attention.softmax import Softmax
from mla_fx.patterns.attention.weighting import Unnormalised, Weighting, WeightReader
from mla_fx.patterns.refusals import Declined

aten, prims = torch.ops.aten, torch.ops.prims

_REARRANGEMENTS = (*RESHAPES, aten.permute, aten.clone, prims.convert_element_type)


@dataclass(frozen=True, kw_only=True)
class Outline(Weighting):
    """`output = sum(weights * values over key)`."""

    output: Read
    key: sympy.Expr
    feature: Axis
    values: Read
    masks_for_cudnn: bool = False  # the offset is what PyTorch makes of a boolean mask there


def endings(site: Node) -> Iterator[Node]:
    """The nodes at which an attention around this product may end, in the order to try them."""
    if operation(site) in FUSED_ATTENTION:
        yield from (user for user in site.users if user.args[1:] == (0,))
        return
    chain = [site]
    while len(users := data_users(chain[-1])) == 1:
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
    try:
        return _weighted(space, output, found, later, trusts_masks=False)
    except Refusal as refusal:
        try:  # the scores' mask may be used again inside the softmax
            return _weighted(space, output, found, later, trusts_masks=True)
        except Unnormalised:
            raise refusal from None


def _weighted(
    space: Space,
    output: Read,
    found: Contraction,
    later: list[tuple[Read, Scaling]],
    trusts_masks: bool,
) -> Outline:
    refusals = []
    for weights, values in ((found.left, found.right), (found.right, found.left)):
        reader = WeightReader(Softmax(space, found.index, trusts_masks))
        try:
            total = reader.weights(weights)
        except Refusal as refusal:
            refusals.append((reader.met_logits, refusal))
            continue
        weighting = reader.finished(total, later)
        features = [axis for axis in output.axes if axis not in follow(space, weights).axes]
        if len(features) != 1:
            raise Refusal("the values have no single feature axis, so this is not an attention")
        space.width(features[0].extent)
        fields = vars(replace(weighting, factor=found.factor * weighting.factor))
        return Outline(output=output, key=found.index, feature=features[0], values=values, **fields)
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
    return Outline(
        scores,
        Factor(),
        output=output,
        key=key,
        feature=feature,
        values=shared(given["value"], feature),
        masks_for_cudnn=bias is not None and _masks_for_cudnn(site, term),
    )


def _masks_for_cudnn(site: Node, bias: Term) -> bool:
    """SDPA hides keys from cuDNN with fp16's lowest number, whatever the type."""
    return (
        operation(site) is aten._scaled_dot_product_cudnn_attention
        and isinstance(bias, Apply)
        and bias.operation is aten.where
        and [constant_of(branch) for branch in bias.inputs[1:]] in ([0, -65504], [0, -65536])
    )
