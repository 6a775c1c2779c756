"""Conditions on keys, in a normal form that shows lengths and causality."""

from typing import Any, NamedTuple

import sympy
import torch

from mla_fx.algebra.integers import Integer, as_sum, fits
from mla_fx.algebra.reads import ZERO, Space, axes_of
from mla_fx.algebra.terms import (
    COMPARISONS,
    Apply,
    Constant,
    Position,
    Term,
    apply,
    axes_in,
    constant_of,
    folded,
    term_at,
)

aten, prims = torch.ops.aten, torch.ops.prims

# a OP b, as `sign * (a - b) + margin < 0`
_ORDERINGS = {aten.lt: (1, 0), aten.le: (1, -1), aten.gt: (-1, 0), aten.ge: (-1, -1)}


class Limit(NamedTuple):
    """`key < bound` for an end, and `key >= bound` for a start."""

    bound: Integer  # its tensors are computed as the graph computes them, so they wrap alike
    is_end: bool
    as_sum: Integer  # the bound if nothing wraps, which shows how it relates to others


class Test(NamedTuple):
    """Any other boolean, which must equal `wanted`."""

    term: Term
    wanted: bool


Condition = Limit | Test


def conditions(space: Space, key: sympy.Expr, term: Term, wanted: bool) -> tuple[Condition, ...]:
    """Conditions that all hold exactly where the boolean `term` equals `wanted`."""

    def parts(term: Term, wanted: bool) -> tuple[Condition, ...]:
        if constant_of(term) is not None and bool(constant_of(term)) == wanted:
            return ()
        if not isinstance(term, Apply):
            return (Test(term, wanted),)
        kind, inputs = term.operation, term.inputs
        booleans = all(getattr(x, "dtype", None) == torch.bool for x in inputs)
        both = aten.logical_and, aten.bitwise_and, aten.mul
        either = aten.logical_or, aten.bitwise_or
        if booleans and kind in (aten.logical_not, aten.bitwise_not):
            return parts(inputs[0], not wanted)
        if booleans and kind in (both if wanted else either):
            return parts(inputs[0], wanted) + parts(inputs[1], wanted)
        if booleans and kind in (either if wanted else both):
            for part, other in (inputs, inputs[::-1]):  # `ones.triu()` is `mask & ones`
                if constant_of(other) == (not wanted):
                    return parts(part, wanted)
        if booleans and kind is aten.where:
            for branch, other, taken in ((1, 2, True), (2, 1, False)):
                if constant_of(inputs[other]) == (not wanted):
                    return parts(inputs[0], taken) + parts(inputs[branch], wanted)
        if (decided := _decided_by(term)) is not None:
            return parts(decided.term, decided.wanted == wanted)
        return (_limit(space, key, term, wanted) or Test(term, wanted),)

    return parts(term, wanted)


def _decided_by(term: Apply) -> Test | None:
    """The boolean behind a test of a two-valued number, as in `ones.tril() == 0`."""
    if term.operation not in (prims.convert_element_type, *COMPARISONS):
        return None
    choice = term.inputs[0]
    while isinstance(choice, Apply) and choice.dtype != torch.bool:
        if choice.operation not in (aten.where, prims.convert_element_type):
            return None
        choice = choice.inputs[0]
    if choice.dtype != torch.bool:
        return None
    # By running it, since the two values are compared in the tensor's type and not in Python's.
    results = [folded(term, {choice: value}) for value in (True, False)]
    return None if None in results or results[0] == results[1] else Test(choice, results[0])


def _limit(space: Space, key: sympy.Expr, term: Apply, wanted: bool) -> Limit | None:
    if term.operation not in _ORDERINGS:
        return None
    sums: list[Any] = [as_sum(space, side) for side in term.inputs]
    if None in sums:
        return None
    if not isinstance(term.inputs[1], Term):  # a number is compared in the tensor's type
        sums[1] = sums[1] if fits(space, sums[1].position, term.inputs[0].dtype) else None
    sides: list[Any] = [n and _exactly(key, x, n) for x, n in zip(term.inputs, sums, strict=True)]
    if None in sides:
        return None

    def bound(left: Integer, right: Integer, is_end: bool) -> Integer:
        sign, margin = _ORDERINGS[term.operation]
        negative = Integer(sympy.Integer(margin)).plus(left.plus(right, -1), sign)
        if not wanted:
            negative = Integer(sympy.Integer(-1)).plus(negative, -1)
        return Integer(key).plus(negative, -1) if is_end else Integer(key + 1).plus(negative)

    for is_end in (True, False):
        if not set((exact := bound(sides[0], sides[1], is_end)).axes) & set(axes_of(key)):
            return Limit(exact, is_end, bound(sums[0], sums[1], is_end))
    return None


def _exactly(key: sympy.Expr, side: Any, total: Integer) -> Integer | None:
    """One side of a comparison, with what it computes from tensors left as it is written.

    `key + tensor` wraps within a row where the tensor says "no limit" by its largest value, so it
    is no limit. The distance `tensor - key` is taken not to wrap within a row.
    """
    if not total.tensors:
        return total
    keys = set(axes_of(key))
    if not keys & set(axes_in(side)):
        return Integer.of(side)
    if keys & set(total.plus(Integer(key)).axes):
        return None
    return Integer.of(term_at(side, dict.fromkeys(keys, ZERO))).plus(Integer(key), -1)


def as_term(key: sympy.Expr, found: tuple[Condition, ...]) -> Term:
    """A boolean that is true where all of the conditions hold."""
    total: Term | None = None
    for condition in found:
        term: Term
        if isinstance(condition, Limit):
            compare = aten.lt.Tensor if condition.is_end else aten.ge.Tensor
            term = apply(compare, torch.bool, Position(key, torch.int64), condition.bound.term)
        elif condition.wanted:
            term = condition.term
        else:
            term = apply(aten.logical_not.default, torch.bool, condition.term)
        total = term if total is None else apply(aten.logical_and.default, torch.bool, total, term)
    return Constant(True, torch.bool) if total is None else total
