"""Tells a refused product that we fuse from others, such as one with int4 or NVFP4 weights."""

import torch
from torch.fx import Node

from mla_fx.algebra.facts import Facts, operation, value_of
from mla_fx.algebra.reads import Refusal
from mla_fx.diagnosis.upstream import nearest, shape
from mla_fx.patterns.experts.match import match as routed_match
from mla_fx.patterns.linear_sites import combines
from mla_fx.patterns.refusals import Declined, Training, Unrelated

aten = torch.ops.aten

_SHIFTS = (aten.__lshift__, aten.bitwise_left_shift)
_MANTISSA_BITS = (7, 23)  # of bf16 and float32


def diagnose(facts: Facts, site: Node, refusal: Refusal) -> Refusal | None:
    unpacking = nearest(site.all_input_nodes, lambda node: not combines(node))
    if isinstance(refusal, Declined) or any(map(_decodes_e8m0, unpacking)):
        return refusal
    return None if isinstance(refusal, Training) else Unrelated(str(refusal))


def diagnose_plain_experts(facts: Facts, site: Node, refusal: Refusal) -> Refusal | None:
    """Many things are indexed and then multiplied, so nobody is warned."""
    if isinstance(refusal, Training):
        try:
            if routed_match(facts, site) is None:
                return None
        except Refusal as other:
            refusal = other
    return refusal if isinstance(refusal, Declined) else Unrelated(str(refusal))


def _decodes_e8m0(node: Node) -> bool:
    """Whether this makes powers of two, as only the scales of the MX formats are."""
    kind = operation(node)
    if kind in _SHIFTS:
        return node.args[1] in _MANTISSA_BITS
    if kind in (aten.index, aten.embedding, aten.index_select):
        return shape(node.all_input_nodes[0]) in ([255], [256])
    if kind is aten.pow:
        return node.target is not aten.pow.Tensor_Scalar
    return kind in (aten.exp2, aten.ldexp) or value_of(node).dtype == torch.float8_e8m0fnu
