"""A product with a dequantized MXFP4 weight, and the bias and cast that follow it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, is_tensor, operation, value_of
from mla_fx.algebra.formulas import Tracer
from mla_fx.algebra.movement import RESHAPES, Keep, cast_source, follow, lookup, operand
from mla_fx.algebra.products import Contraction, Factor, contraction
from mla_fx.algebra.reads import Group, Read, Refusal, Space, axes_of, position_in
from mla_fx.formats import FLOAT_TYPES, TABLE_SHAPES
from mla_fx.patterns.linear_sites import regions, sides
from mla_fx.patterns.mxfp4 import Dequantized, dequantization
from mla_fx.patterns.mxfp4_activations import is_rounded_to_mxfp4

aten = torch.ops.aten

T = TypeVar("T")


@dataclass(frozen=True)
class Gather:
    """The weights are `all_weights[indices]`, and `axes` run over all of them."""

    indices: Read
    axes: Group


@dataclass(frozen=True)
class LinearMatch:
    """`result = factor * sum(x * weight over depth) + beta * addend`, cast to the result's type."""

    result: Read
    x: Read
    weight: Dequantized
    gather: Gather | None
    batch: Group  # both operands vary along these
    rows: Group
    columns: Group
    depth: Group
    dtype: torch.dtype  # in which the operands meet
    factor: Factor
    addend: Read | None
    beta: float
    quantized_activations: bool
    guards: tuple[sympy.Basic, ...]
    why_not_routed: str | None = None  # where the graph picks among weights


def match(facts: Facts, site: Node) -> LinearMatch | None:
    return longest_match(facts, site, regions(site, (aten.add,)), _match)


def longest_match(
    facts: Facts,
    site: Node,
    candidates: list[list[Node]],
    attempt: Callable[[Space, list[Node], int], T | None],
) -> T | None:
    """Tries the longest run of following ops first, and each operand as the weight."""
    refusal = None
    for region in reversed(candidates):
        for weight_side in sides(facts, site):
            space = Space(facts)
            try:
                found = space.solve(functools.partial(attempt, space, region, weight_side))
            except Refusal as error:
                refusal = refusal or error
                continue
            if found is None:
                break
            return found
    if refusal is not None:
        raise refusal
    return None


def _match(space: Space, region: list[Node], weight_side: int) -> LinearMatch | None:
    site, result = region[0], space.whole(region[-1])
    if (found := before_bias(space, result, site)) is None:
        return None
    read, bias = found
    if (product := contraction(space, read, "depth")) is None:
        return None
    if bias is not None:
        # A residual is left to Inductor, which fuses it with what follows.
        if product.addend is not None or (len(bias.axes) > 1 and {*bias.axes} >= {*read.axes}):
            return None
        product = product._replace(addend=bias, beta=1.0)
    x, weight, dtype = operands(space, product, site, weight_side)
    weight, gather = _before_gather(space, weight, axes_of(product.index))
    depth = depth_of(weight, axes_of(product.index))
    packed = dequantization(space, weight, position_in(depth), Tracer(space, TABLE_SHAPES))

    own = (*(gather.indices.axes if gather else ()), *packed.codes.axes, *packed.scales.axes)
    varying = [axis for axis in dict.fromkeys(own) if axis in result.axes]
    other = product.left if weight_side else product.right
    batch = tuple(axis for axis in varying if axis in other.axes)
    return LinearMatch(
        result=result,
        x=x,
        weight=packed,
        gather=gather,
        batch=batch,
        rows=tuple(axis for axis in result.axes if axis not in varying),
        columns=tuple(axis for axis in varying if axis not in batch),
        depth=depth,
        dtype=dtype,
        factor=product.factor,
        addend=product.addend,
        beta=product.beta,
        quantized_activations=is_rounded_to_mxfp4(space, x, position_in(depth)),
        guards=tuple(space.guards),
    )


def operands(
    space: Space, product: Contraction, site: Node, weight_side: int
) -> tuple[Read, Read, torch.dtype]:
    """x, the weight, and the type in which they meet."""
    pair = product.left, product.right
    weight, x = before_widening(space, pair[weight_side]), pair[1 - weight_side]
    narrow_x = before_widening(space, x, keep=axes_of(product.index))
    dtype = _meeting_type(narrow_x.dtype, weight.dtype, site)
    x = follow(space, x, keep=x.axes) if dtype == x.dtype else narrow_x
    return x, pair[weight_side] if weight.dtype == torch.float16 != dtype else weight, dtype


def depth_of(weight: Read, summed: Group) -> Group:
    """In the weight's order: an einsum may flatten the blocks and their values in either."""
    depth = tuple(axis for axis in weight.axes if axis in summed)
    if len(depth) != len(summed):
        raise Refusal("the weight is the same along the summed dimension")
    return depth


def before_bias(space: Space, read: Read, site: Node) -> tuple[Read, Read | None] | None:
    """The read of the site and the bias, if `read` is at most their sum with a narrowing cast."""
    bias, narrowed = None, False
    while (read := follow(space, read)).node is not space.facts.first_equal(site):
        node = read.node
        if (source := cast_source(read)) is not None and bias is None and not narrowed:
            if source.dtype != torch.float32 or read.dtype not in FLOAT_TYPES:
                return None
            read, narrowed = source, True
        elif operation(node) is aten.add and bias is None and not node.kwargs:
            terms = [operand(read, arg) for arg in node.all_input_nodes if is_tensor(arg)]
            if [term.dtype for term in terms] != [read.dtype] * 2:
                return None
            bias, read = sorted(terms, key=lambda term: _is_view_of(term.node, site))
            if _is_view_of(bias.node, site):
                return None
        else:
            return None
    return read, bias


def _is_view_of(node: Node, site: Node) -> bool:
    while node is not site and operation(node) in (aten.permute, aten.select, *RESHAPES):
        node = node.all_input_nodes[0]
    return node is site


def before_widening(space: Space, read: Read, keep: Keep = ()) -> Read:
    """Upstream through movement, and through casts that lose nothing."""
    read = follow(space, read, keep)
    while (source := cast_source(read)) is not None and source.dtype in FLOAT_TYPES:
        if source.dtype.itemsize >= read.dtype.itemsize:
            break
        read = follow(space, source, keep)
    return read


def _meeting_type(x: torch.dtype, weight: torch.dtype, site: Node) -> torch.dtype:
    """bf16 holds every MXFP4 value that float32 does. fp16 does not."""
    if not {x, weight, value_of(site).dtype} <= set(FLOAT_TYPES):
        other = next(t for t in (x, weight, value_of(site).dtype) if t not in FLOAT_TYPES)
        raise Refusal(f"the product is in {other}; use bf16, fp16 or float32")
    return x if x == weight or (x, weight) == (torch.bfloat16, torch.float32) else torch.float32


def _before_gather(space: Space, read: Read, depth: Group) -> tuple[Read, Gather | None]:
    """Through `dequantized_experts[chosen]`. The same choice is then made among the packed ones."""
    found = lookup(read)
    if found is None or len(found.indices) != 1 or {*found.indices[0].axes} & {*depth}:
        return read, None
    if {*found.indices[0].axes} & {*axes_of(*found.before, *found.after)}:
        return read, None  # `gather`, which chooses again for each row
    which = space.axis("gathered", space.shape(found.source)[len(found.before)])
    source = before_widening(space, Read(found.source, (*found.before, which, *found.after)))
    return source, Gather(found.indices[0], axes_of(which))
