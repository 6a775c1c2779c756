"""A product in which each row has a weight of its own choice: `W[ids]`, or `grouped_mm`."""

import functools
from dataclasses import dataclass

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, arguments, value_of
from mla_fx.algebra.formulas import Tracer
from mla_fx.algebra.movement import follow, lookup
from mla_fx.algebra.products import Contraction, Factor, contraction
from mla_fx.algebra.reads import (
    Group,
    Read,
    Refusal,
    Space,
    axes_of,
    extent_of,
    position_in,
)
from mla_fx.formats import FLOAT_TYPES
from mla_fx.patterns.experts.epilogue import ENDS, WITHIN, Epilogue, Gate
from mla_fx.patterns.experts.picks import Picks
from mla_fx.patterns.experts.sorting import Sorting, sorting_behind
from mla_fx.patterns.experts.weights import Stack, stack_behind
from mla_fx.patterns.linear import before_bias, before_widening, longest_match, operands
from mla_fx.patterns.linear_sites import factors, is_grouped, regions


@dataclass(frozen=True)
class RoutedMatch:
    """As `ExpertLinearCall`; then `factor * out + beta * addend`, cast to the result's type."""

    result: Read
    x: Read
    stack: Stack
    experts: Read | None
    group_ends: Node | None
    sorting: Sorting | None  # the graph sorted its rows, and the op gets them as they were
    sorted_row: Group | None  # along which the result is still sorted
    tokens: Group
    top: Group
    is_summed: bool  # over `top`
    shares: Read | None  # of that sum
    bias: Read | None
    gate: Gate | None
    dtype: torch.dtype  # in which the operands meet
    factor: Factor
    addend: Read | None
    beta: float
    guards: tuple[sympy.Basic, ...]


def match(facts: Facts, site: Node, is_packed: bool = False) -> RoutedMatch | None:
    """None where nothing is routed, as for rows of an embedding."""
    candidates = regions(site, ENDS, WITHIN)
    # Unsorting fails for rows that the graph changes while they are sorted.
    for unsorts in (True, False) if is_grouped(site) else (False,):
        attempt = functools.partial(_match, is_packed=is_packed, unsorts=unsorts)
        if found := longest_match(facts, site, candidates, attempt):
            return found
    return None


def _match(
    space: Space, region: list[Node], weight_side: int, is_packed: bool, unsorts: bool
) -> RoutedMatch | None:
    site, result, picks = region[0], space.whole(region[-1]), Picks(space)
    ends = _group_ends(site) if is_grouped(site) else None
    sorting = sorting_behind(space, ends) if ends and unsorts else None
    if unsorts and sorting is None:
        return None
    epilogue = Epilogue(space, region, sorting)
    peeled = epilogue.peel(result)
    if peeled is None or (found := before_bias(space, peeled, site)) is None:
        return None
    read, added = found
    product = _grouped(read, picks, weight_side) if ends else contraction(space, read, "depth")
    if product is None or (added and product.addend):
        return None
    x, weight, dtype = operands(space, product, site, weight_side)
    summed, row = axes_of(product.index), read.index[1 - weight_side] if ends else None
    if ends and not _is_whole(row, space.shape(site)[1 - weight_side]):
        return None
    if sorting:
        unsorted = sorting.unsorted(x, row, summed) if _is_whole(row, sorting.rows) else None
        if unsorted is None or epilogue.restored_row not in (None, row):
            return None
        x = unsorted
        picks.take_unsorted(sorting, row)
    if (stack := stack_behind(picks, weight, summed, dtype, is_packed, bool(ends))) is None:
        return None

    x = _shared_rows(space, x, stack.depth)
    routing = picks.experts.axes if picks.experts else axes_of(row)
    stack.check(space, {*read.axes} - {*x.axes, *routing})
    # `einsum("tek,tenk->tn")` sums over the picks by itself, before anything else is applied.
    top = tuple(axis for axis in summed if axis not in stack.depth)
    is_sorted = bool(ends) and epilogue.restored_row is None
    if not epilogue.fits(read, stack.columns, () if is_sorted else routing, dtype):
        return None
    addend, bias = added or product.addend, None
    is_plain = product.factor == Factor() and product.beta == 1
    if addend and is_plain and picks.experts and not top:
        bias = _bias(picks, addend, stack)
    if len(region) > 1 and (top or not is_plain or (addend and not bias)):
        return None

    top = top or epilogue.summed
    is_summed = bool(top)
    if not is_summed and picks.experts:
        top = tuple(axis for axis in routing if axis not in x.axes)
    tokens = tuple(axis for axis in result.axes if axis not in (*top, *stack.columns))
    return RoutedMatch(
        result=result,
        x=x,
        stack=stack,
        experts=picks.experts,
        group_ends=None if sorting else ends,
        sorting=sorting,
        sorted_row=axes_of(row) if sorting and is_sorted else None,
        tokens=tokens if picks.experts else routing,
        top=top,
        is_summed=is_summed,
        shares=epilogue.shares,
        bias=bias,
        gate=epilogue.gate,
        dtype=dtype,
        factor=product.factor,
        addend=None if bias else addend,
        beta=product.beta,
        guards=tuple(space.guards),
    )


def _is_whole(index: sympy.Expr, size: sympy.Expr) -> bool:
    return index == position_in(axes_of(index)) and extent_of(axes_of(index)) == size


def _group_ends(site: Node) -> Node:
    given = arguments(site)
    ranks = sorted(value_of(factor).ndim for factor in factors(site))
    if ranks != [2, 3] or given.get("bias") is not None:
        raise Refusal("this grouped product is not of rows [M, K] and weights [E, K, N]; use bmm")
    return given["offs"]


def _grouped(read: Read, picks: Picks, weight_side: int) -> Contraction:
    space, (first, second), (row, column) = picks.space, factors(read.node), read.index
    index = space.axis("depth", space.shape(first)[-1])
    pair = [Read(first, (row, index)), Read(second, (index, column))]
    stack = pair[weight_side]
    pair[weight_side] = Read(stack.node, (picks.which(space.shape(stack.node)[0]), *stack.index))
    return Contraction(pair[0], pair[1], index)


def _shared_rows(space: Space, x: Read, depth: Group) -> Read:
    """Before a token's row is repeated for each of its experts."""
    x = follow(space, x, keep=depth)
    return x if lookup(x) is None else Tracer(space).origin(x)


def _bias(picks: Picks, addend: Read, stack: Stack) -> Read | None:
    """The addend as a read of all the experts' biases, if it is one."""
    bias = before_widening(picks.space, addend)
    bias = before_widening(picks.space, picks.through(bias) or bias)
    fits = bias.dtype in FLOAT_TYPES and {*bias.axes} <= {*stack.among, *stack.columns}
    return bias if fits else None
