"""An attention rewrite in words."""

import sympy
import torch

from mla_fx.algebra.facts import Facts, operation, value_of
from mla_fx.algebra.reads import Group, extent_of
from mla_fx.patterns.attention.cache import stored_types
from mla_fx.patterns.attention.match import Attention

aten = torch.ops.aten

_GATHERS = (aten.index, aten.index_select, aten.embedding, aten.gather)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def details(facts: Facts, match: Attention) -> str:
    def count(group: Group, noun: str) -> str:
        extent = extent_of(group)
        size: sympy.Expr = facts.hint(extent)
        if not size.is_number:
            return f"ragged {noun}s"
        return f"{size} {noun}{'s' * (size != 1)}{'' if extent.is_number else ' (dynamic)'}"

    operands, mask = match.operands, match.mask
    cache = operands.values
    rope = operands.rope.cache.feature.extent if operands.rope else 0
    sizes = (match.batch, "request"), (match.tokens, "token"), (match.heads, "head")
    shape = " x ".join(count(*size) for size in sizes)
    is_narrower = cache.data.dtype.itemsize < operands.dtype.itemsize
    features = {
        "up-projection absorbed": any(cache.projection for cache in operands.caches),
        f"{'MXFP4' if cache.packed else _name(cache.data.dtype)} cache": is_narrower,
        f"pages of {count(cache.slot, 'token')}": bool(cache.paging and cache.paging.indices),
        "causal": mask.causal_length is not None,
        "lengths": bool(mask.ends or mask.starts or cache.lengths),
        "mask tensor": mask.bias is not None,
        "sink": match.corrections.sink is not None,
        "log-sum-exp": bool(match.lse),
    }
    parts = [
        f"{shape} over {count(match.key, 'key')}",
        f"latent {cache.feature.extent} + rope {rope}",
        _name(operands.dtype),
    ]
    return ", ".join(parts + [feature for feature, present in features.items() if present])


def copies(match: Attention) -> tuple[str, ...]:
    """Says so where the kernel reads a copy of the cache that the graph still makes."""
    node = match.operands.values.data.node
    if operation(node) in _GATHERS:
        return ("the cache is still gathered first: this form of indexing is not fused",)
    is_wide = value_of(node).itemsize > 1
    if is_wide and any(dtype != torch.bool and dtype.itemsize == 1 for dtype in stored_types(node)):
        return ("the cache is still dequantized first: this format or scaling is not fused",)
    return ()
