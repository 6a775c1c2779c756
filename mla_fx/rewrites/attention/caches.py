"""The op's arguments that describe the cache: pools, page tables and scales."""

from typing import Any

import sympy
import torch
from torch.fx import Node

from mla_fx.algebra.facts import value_of
from mla_fx.algebra.integers import Integer
from mla_fx.algebra.products import Factor
from mla_fx.algebra.reads import Group, Read
from mla_fx.formats import MXFP4
from mla_fx.patterns.attention.cache import Cache
from mla_fx.patterns.attention.match import Attention
from mla_fx.patterns.attention.paging import Paging, Window
from mla_fx.rewrites.builder import Builder, Layout

aten = torch.ops.aten


def cache_arguments(b: Builder, match: Attention) -> dict[str, Any]:
    operands, scales = match.operands, match.scales
    latent = operands.values
    slots = (latent.paging.page, latent.slot) if latent.paging else (match.batch, latent.key)

    def part(name: str, cache: Cache, factor: Factor) -> dict[str, Any]:
        format = match.format_of(cache, factor)
        pool, scale = b.arrange(cache.data, [*slots, cache.columns], expand=True), None
        if cache.packed:
            scale = b.arrange(cache.packed.scales, [*slots, cache.packed.scale_axes], expand=True)
            if format == MXFP4 and cache.data.dtype != torch.uint8:
                pool = b.call(aten.view.dtype, pool, torch.uint8)
        else:
            pool = b.cast(pool, format.dtype)
            if format.scale:
                layout = (*slots, ()) if format.block else slots
                scale = factor_tensor(b, factor, layout, format.group != "tensor")
        return {f"{name}_cache": pool, f"{name}_scale": scale, f"{name}_format": format.name}

    found = part("latent", latent, scales.latent)
    found["code_table"] = latent.packed and latent.packed.code_table
    if operands.rope:
        found |= part("rope", operands.rope.cache, scales.rope)
    else:
        found |= part("rope", latent, Factor())
        found["rope_cache"] = no_features(b, found["rope_cache"])
        found["rope_scale"] = latent.packed and no_features(b, found["rope_scale"])
    if latent.paging:
        pages = latent.key[: len(latent.key) - len(latent.slot)]
        found |= _page_arguments(b, latent.paging, match.batch, pages)
    return found


def no_features(b: Builder, tensor: Node) -> Node:
    return b.call(aten.slice.Tensor, tensor, 2, 0, 0)


def factor_tensor(b: Builder, factor: Factor, layout: Layout, expand: bool = False) -> Node:
    """In float32, unless the factor is one tensor, which then needs no kernel."""
    if factor.constant == 1 and len(factor.powers) == 1:
        base, exponent = factor.powers[0]
        if isinstance(base, Read) and exponent == 1 and base.dtype.is_floating_point:
            tensor = value_of(base.node)
            if tensor.device == b.device and base.dtype.itemsize in (2, 4):
                return b.arrange(base, layout, expand)
    return b.evaluate(factor.term, layout, expand)


def _page_arguments(b: Builder, paging: Paging, batch: Group, pages: Group) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if paging.window:
        found["kv_indptr"], found["kv_stops"] = window_bounds(b, paging.window, batch)
    if paging.indices:
        layout = [paging.entry] if paging.window else [(*batch, *pages)]
        tables = [b.evaluate(index, layout, expand=True) for index in paging.indices]
        single = len(tables) == 1 and paging.wraps
        found["kv_indices"] = tables[0] if single else _page_numbers(b, tables, paging)
        found["torch_indexing"] = True
    return found


def _page_numbers(b: Builder, tables: list[Node], paging: Paging) -> Node:
    """One page number for several indices. It is out of range if any of them is."""
    total, valid = b.full([1], 0, torch.int64), b.full([1], True, torch.bool)
    for table, size in zip(tables, paging.sizes, strict=True):
        index = from_the_end(b, table, size) if paging.wraps else table
        inside = b.call(aten.ge.Scalar, index, 0), b.call(aten.lt.Scalar, index, size)
        valid = b.call(aten.logical_and.default, valid, b.call(aten.logical_and.default, *inside))
        total = b.call(aten.add.Tensor, b.call(aten.mul.Tensor, total, size), index)
    return b.where(valid, total, b.full([1], sympy.Mul(*paging.sizes), torch.int64))


def from_the_end(b: Builder, index: Node, size: sympy.Expr | Node) -> Node:
    return b.where(b.call(aten.lt.Scalar, index, 0), b.call(aten.add.Tensor, index, size), index)


def slice_bound(b: Builder, bound: Integer, size: sympy.Expr, layout: Layout) -> Node:
    """A bound as Python's slices resolve it."""
    index = from_the_end(b, b.cast(b.evaluate(bound.term, layout, expand=True), torch.int64), size)
    limit = b.full([1], size, torch.int64)
    return b.call(aten.minimum.default, b.call(aten.clamp_min.default, index, 0), limit)


def window_bounds(b: Builder, window: Window, batch: Group) -> tuple[Node, Node]:
    """The requests' starts followed by the last stop, and their stops."""
    start, stop = (slice_bound(b, x, window.size, [batch]) for x in (window.start, window.stop))
    stop = b.call(aten.maximum.default, start, stop)
    return b.call(aten.cat.default, [start, b.call(aten.slice.Tensor, stop, 0, -1, None)]), stop


def token_offsets(b: Builder, window: Window, batch: Group) -> Node:
    """Slices that follow one another. They overlap only if one runs backwards, which is refused."""
    offsets, stops = window_bounds(b, window, batch)
    differs = b.call(aten.ne.Tensor, b.call(aten.slice.Tensor, offsets, 0, 1, None), stops)
    in_order = b.call(aten.logical_not.default, b.call(aten.any.default, differs))
    b.call(aten._assert_async.msg, in_order, "mla_fx: the offsets of the queries decrease")
    return offsets
