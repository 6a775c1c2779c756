"""Has the graph rounded its own activations to MXFP4?

It may pack them and unpack them again, or round them in floating point without packing. Either way
the graph keeps that code. The answer only tells an executor that quantizing them again is exact.
"""

import functools

import sympy
import torch

from mla_fx.algebra.constants import real_tensors
from mla_fx.algebra.facts import operation
from mla_fx.algebra.formulas import Formula, Tracer, Unknown
from mla_fx.algebra.movement import cast_source, follow, operand, source_of
from mla_fx.algebra.products import before_reduction, reduced_dim
from mla_fx.algebra.reads import Group, Read, Refusal, Space, axes_of, position_in
from mla_fx.formats import E2M1, FLOAT_TYPES
from mla_fx.patterns.mxfp4 import split_into_blocks, unpacked_from

aten = torch.ops.aten

_NEAREST_NODES = 150


def is_rounded_to_mxfp4(space: Space, read: Read, k: sympy.Expr) -> bool:
    if not set(axes_of(k)) <= set(read.axes) or not _may_be_quantized(read):
        return False
    digits = split_into_blocks(space, k)
    try:
        unpacked_from(Tracer(space), read, digits)
    except Refusal:  # not packed
        return _rounds_in_place(space, read, digits.block, digits.byte + digits.nibble)
    return True


def _may_be_quantized(read: Read) -> bool:
    """Cheap: nearly all activations fail here."""
    nodes = [read.node]
    for node in nodes:
        kind = operation(node)
        if kind in (
            aten.abs,
            aten.__rshift__,
            aten.bitwise_right_shift,
            aten.embedding,
            aten.index,
        ):
            return True
        if kind not in (aten.mm, aten.addmm, aten.bmm) and len(nodes) < _NEAREST_NODES:
            own = getattr(node.target, "namespace", None) == "mla_fx"
            nodes += [] if own else [n for n in node.all_input_nodes if n not in nodes]
    return False


def _rounds_in_place(space: Space, read: Read, block: Group, within: Group) -> bool:
    """Whether an element follows from a value and its block's largest size, and is on the grid."""
    tracer = Tracer(space)
    for largest in tracer.upstream(read):
        if not isinstance(largest, Read) or {*largest.axes} & {*block, *within} != {*block}:
            continue
        for value in _values_under(space, largest, within):
            try:
                formula = tracer.formula(read, [value, largest])
            except Unknown:
                continue
            return _lands_on_the_grid(formula, value.dtype, largest.dtype)
    return False


def _values_under(space: Space, largest: Read, within: Group) -> list[Read]:
    """The reads `v` for which `largest` is `abs(v).amax()` over one block."""
    reduction = largest.node
    if reduction.args[1:] == (0,) and operation(source_of(reduction)) is aten.max:
        reduction = source_of(reduction)  # the first of (values, indices)
    if operation(reduction) not in (aten.amax, aten.max) or (dim := reduced_dim(reduction)) is None:
        return []
    if space.shape(source_of(reduction))[dim] != 32:
        return []
    sizes = _unwidened(space, before_reduction(largest, reduction, position_in(within)))[-1]
    if operation(sizes.node) is not aten.abs:
        return []
    values = _unwidened(space, operand(sizes, source_of(sizes.node)))
    return [value for value in reversed(values) if value.dtype in FLOAT_TYPES]


def _unwidened(space: Space, read: Read) -> list[Read]:
    reads = [follow(space, read)]
    while (source := cast_source(reads[-1])) and source.dtype.itemsize < reads[-1].dtype.itemsize:
        reads.append(follow(space, source))
    return reads


@functools.lru_cache(maxsize=64)
def _lands_on_the_grid(formula: Formula, value_type: torch.dtype, size_type: torch.dtype) -> bool:
    """Tries sizes throughout some octaves, each with values all the way up to it."""
    with real_tensors():
        octaves = torch.tensor([-9.0, -3.0, -1.0, 0.0, 1.0, 2.0, 3.0, 10.0]).exp2()
        largest = ((1 + torch.arange(128) / 128)[:, None] * octaves).view(-1, 1).to(value_type)
        values = (largest.float() * torch.linspace(-1, 1, 513)).to(value_type)
        try:
            sizes = formula(values, largest.to(size_type)).double().abs()
        except IndexError:
            return False
        # If any power of two puts a row on the grid, so does the one that makes its top 4 or 6.
        scales = (sizes.amax(-1, keepdim=True).log2().floor() - 2).exp2()
        return bool(torch.isin(sizes / scales, torch.tensor(E2M1, dtype=torch.float64)).all())
