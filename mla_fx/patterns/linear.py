"""A product with a dequantized MXFP4 weight, and the bias and cast that follow it."""

from collections.abc import Iterator
from dataclasses import dataclass

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, is_tensor, operation, value_of
from mla_fx.algebra.movement import RESHAPES, Keep, cast_source, follow, lookup, operand
from mla_fx.algebra.products import MATMULS, Contraction, Factor, contraction
from mla_fx.algebra.reads import Group, Read, Refusal, Space, axes_of, position_in
from mla_fx.formats import CODE_TYPES, FLOAT_TYPES, TABLE_SHAPES
from mla_fx.patterns.mxfp4 import Dequantized, dequantization
from mla_fx.patterns.mxfp4_activations import is_rounded_to_mxfp4

aten, prims = torch.ops.aten, torch.ops.prims

# One of these must lie between the bytes and the product, or the bytes are not packed nibbles.
_SHIFTS = (aten.__rshift__, aten.bitwise_right_shift)
_UNPACKING = (
    *_SHIFTS,
    *(aten.__and__, aten.bitwise_and, aten.remainder, aten.fmod, aten.floor_divide, aten.floor),
    *(aten.index, aten._unsafe_index, aten.embedding, aten.gather, aten.index_select),
)
_COMBINING = (*MATMULS, aten.mean, aten.amax, aten.var_mean, aten.convolution)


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


def sites(facts: Facts) -> list[Node]:
    """The products that have an operand unpacked from integers."""
    unpacked = _unpacked(facts)
    return [node for node in facts.graph.nodes if unpacked.intersection(_factors(node))]


def _factors(node: Node) -> list[Node]:
    kind = operation(node)
    if kind in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
        return list(node.args[-2:])  # type: ignore[arg-type]
    if kind is aten.sum and is_tensor(node) and value_of(node).is_floating_point():
        product = node.all_input_nodes[0]
        while operation(product) in (prims.convert_element_type, aten.permute, *RESHAPES):
            product = product.all_input_nodes[0]
        factors = product.all_input_nodes if operation(product) is aten.mul else []
        return [factor for factor in factors if is_tensor(factor)]
    return []


def _unpacked(facts: Facts) -> set[Node]:
    """One pass over the graph. Unpacked values stop counting where they meet activations."""
    from_bytes: set[Node] = set()
    unpacked: set[Node] = set()
    activations: set[Node] = set()
    for node in facts.graph.nodes:
        inputs, kind = node.all_input_nodes, operation(node)
        dtype = value_of(node).dtype if is_tensor(node) else None
        combines = kind in _COMBINING or getattr(node.target, "namespace", None) == "mla_fx"
        if dtype not in CODE_TYPES and (combines or activations.intersection(inputs)):
            activations.add(node)
            continue
        if dtype in CODE_TYPES or from_bytes.intersection(inputs):
            from_bytes.add(node)
        splits = kind in _SHIFTS or (kind in _UNPACKING and node in from_bytes)
        if splits or unpacked.intersection(inputs):
            unpacked.add(node)
    return unpacked


def match(facts: Facts, site: Node) -> LinearMatch | None:
    """Tries the longest run of following ops first, and each operand as the weight."""
    refusal = None
    for end in reversed(list(_possible_ends(site))):
        for weight_side in _sides(facts, site):
            space = Space(facts)
            try:
                found = space.solve(lambda: _match(space, site, end, weight_side))  # noqa: B023
            except Refusal as error:
                refusal = refusal or error
                continue
            if found is None:
                break
            return found
    if refusal is not None:
        raise refusal
    return None


def _possible_ends(site: Node) -> Iterator[Node]:
    """The product, and the additions and casts that are all that uses it."""
    yield site
    node = site
    while len(node.users) == 1:
        (node,) = node.users
        if operation(node) in (aten.add, prims.convert_element_type):
            yield node
        elif operation(node) not in (aten.permute, *RESHAPES):
            return


def _sides(facts: Facts, site: Node) -> list[int]:
    """Those made from packed integers first, and of two such the larger."""

    def promise(side: int) -> tuple[bool, sympy.Expr]:
        node = _factors(site)[side]
        size = facts.hint(sympy.Mul(*Space(facts).shape(node)))
        return _comes_from_bytes(node), size if size.is_number else sympy.Integer(0)

    return sorted(range(len(_factors(site)))[::-1], key=promise, reverse=True)


def _comes_from_bytes(node: Node) -> bool:
    nodes = [node]
    for node in nodes:
        if operation(node) in _UNPACKING and operation(node) is not aten.embedding:
            return True
        if is_tensor(node) and value_of(node).dtype in CODE_TYPES:
            return True
        if operation(node) not in _COMBINING and len(nodes) < 100:
            nodes += [n for n in node.all_input_nodes if n not in nodes]
    return False


def _match(space: Space, site: Node, end: Node, weight_side: int) -> LinearMatch | None:
    result = space.whole(end)
    if (product := _product_behind(space, result, site)) is None:
        return None
    sides = product.left, product.right
    weight, x = _before_widening(space, sides[weight_side]), sides[1 - weight_side]
    narrow_x = _before_widening(space, x, keep=axes_of(product.index))
    dtype = _meeting_type(narrow_x.dtype, weight.dtype, site)
    x = follow(space, x, keep=x.axes) if dtype == x.dtype else narrow_x
    if weight.dtype == torch.float16 != dtype:
        weight = sides[weight_side]

    weight, gather = _before_gather(space, weight, axes_of(product.index))
    # An einsum may flatten the blocks and their values in either order.
    depth = tuple(axis for axis in weight.axes if axis in axes_of(product.index))
    if len(depth) != len(axes_of(product.index)):
        raise Refusal("the weight is the same along the summed dimension, so it is not MXFP4")
    packed = dequantization(space, weight, position_in(depth), TABLE_SHAPES)

    own = (*(gather.indices.axes if gather else ()), *packed.codes.axes, *packed.scales.axes)
    varying = [axis for axis in dict.fromkeys(own) if axis in result.axes]
    batch = tuple(axis for axis in varying if axis in sides[1 - weight_side].axes)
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


def _product_behind(space: Space, read: Read, site: Node) -> Contraction | None:
    """The site's contraction, if `read` is that with at most a bias added and a narrowing cast."""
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
    product = contraction(space, read, "depth")
    if product is None or bias is None:
        return product
    # A residual is left to Inductor, which fuses it with what follows.
    is_residual = len(bias.axes) > 1 and {*bias.axes} >= {*read.axes}
    if product.addend is not None or is_residual:
        return None
    return product._replace(addend=bias, beta=1.0)


def _is_view_of(node: Node, site: Node) -> bool:
    while node is not site and operation(node) in (aten.permute, *RESHAPES):
        node = node.all_input_nodes[0]
    return node is site


def _before_widening(space: Space, read: Read, keep: Keep = ()) -> Read:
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
    source = _before_widening(space, Read(found.source, (*found.before, which, *found.after)))
    return source, Gather(found.indices[0], axes_of(which))
