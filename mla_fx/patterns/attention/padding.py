"""Is a gather's only mask the one that hides its padding, as `picks >= 0` does?"""

from typing import Any

import torch

from mla_fx.algebra.integers import WIDE
from mla_fx.algebra.reads import Read
from mla_fx.algebra.terms import Apply, Term, constant_of

aten, prims = torch.ops.aten, torch.ops.prims

# A comparison with a number, and its result for the picks that are not padding.
_SIGN_TESTS = {(aten.ge, 0): True, (aten.gt, -1): True, (aten.lt, 0): False, (aten.le, -1): False}


def padded_picks(index: Term, visible: Term) -> Read | None:
    """The picks, if just the negative ones are hidden, and the others index as they are."""
    picks, is_shown = _sign_test(visible)
    index = _unwidened(index)
    if isinstance(index, Apply) and index.operation is aten.where:
        tested, if_true = _sign_test(index.inputs[0])
        index = index.inputs[1 if if_true else 2] if tested == picks else index
    elif isinstance(index, Apply) and index.operation is aten.clamp_min:
        index = index.inputs[0] if constant_of(index.inputs[1]) == 0 else index
    return picks if is_shown and _unwidened(index) == picks else None


def _sign_test(term: Term) -> tuple[Read | None, bool]:
    if not isinstance(term, Apply):
        return None, False
    if term.operation in (aten.logical_not, aten.bitwise_not):
        picks, result = _sign_test(term.inputs[0])
        return picks, not result
    tested, test = _unwidened(term.inputs[0]), (term.operation, constant_of(term.inputs[-1]))
    if test in _SIGN_TESTS and isinstance(tested, Read) and tested.dtype in WIDE:
        return tested, _SIGN_TESTS[test]
    return None, False


def _unwidened(term: Any) -> Any:
    is_cast = isinstance(term, Apply) and term.operation is prims.convert_element_type
    return term.inputs[0] if is_cast and term.dtype == torch.int64 else term
