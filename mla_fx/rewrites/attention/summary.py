"""An attention rewrite in words."""

import operator

import sympy
import torch

from mla_fx.algebra.facts import Facts, operation, value_of
from mla_fx.algebra.reads import Group, extent_of
from mla_fx.patterns.attention.cache import stored_types
from mla_fx.patterns.attention.match import Attention

aten = torch.ops.aten

_GATHERS = (aten.index, aten.index_select, aten.embedding, aten.gather)
_SAME_BYTES = (aten.view, aten.slice, aten.clone, aten.split_with_sizes, operator.getitem)


def details(facts: Facts, match: Attention) -> str:
    def count(group: Group, noun: str) -> str:
        extent = extent_of(group)
        size: sympy.Expr = facts.hint(extent)
        if not size.is_number:
            return f"ragged {noun}s"
        return f"{size} {noun}{'s' * (size != 1)}{'' if extent.is_number else ' (dynamic)'}"

    operands, mask = match.operands, match.parts[-1].mask if match.parts else match.mask
    cache = operands.values
    rope = operands.rope.cache.feature.extent if operands.rope else 0
    sizes = (match.batch, "request"), (match.tokens, "token"), (match.heads, "head")
    shape = " x ".join(count(*size) for size in sizes)
    format = match.format_of(cache, match.scales.latent)
    features = {
        "up-projection absorbed": any(cache.projection for cache in operands.caches),
        f"{format} cache": format.bits < 8 * operands.dtype.itemsize,
        f"pages of {count(cache.slot, 'token')}": bool(cache.paging and cache.paging.indices),
        f"sparse with {count(mask.picks.nth if mask.picks else (), 'pick')}": bool(mask.picks),
        f"{len(match.parts)} joined parts": bool(match.parts),
        "causal": mask.causal_length is not None,
        "lengths": bool(mask.ends or mask.starts or cache.lengths),
        "mask tensor": mask.bias is not None,
        "sink": match.corrections.sink is not None,
        "log-sum-exp": any(not found.is_largest for found in match.lse),
        "largest logit": any(found.is_largest for found in match.lse),
    }
    parts = [
        f"{shape} over {count(match.key, 'key')}",
        f"latent {cache.feature.extent} + rope {rope}",
        str(operands.dtype).removeprefix("torch."),
    ]
    return ", ".join(parts + [feature for feature, present in features.items() if present])


def copies(match: Attention) -> tuple[str, ...]:
    """Says so where the kernel reads a copy of the cache that the graph still makes."""
    data = match.operands.values.data
    node = data.node
    while operation(node) in _SAME_BYTES:
        node = node.all_input_nodes[0]
    if operation(node) in _GATHERS:
        return ("the cache is still gathered first: this form of indexing is not fused",)
    is_wide = data.dtype.itemsize > 1 and value_of(node).itemsize > 1
    if is_wide and any(dtype != torch.bool and dtype.itemsize == 1 for dtype in stored_types(node)):
        return ("the cache is still dequantized first: this format or scaling is not fused",)
    return ()
