"""Turns the op's call for one iteration into its call for all of them."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from mla_fx.algebra.facts import arguments, as_expr, is_tensor
from mla_fx.by_example.bodies import Pick
from mla_fx.by_example.rows import Rows
from mla_fx.by_example.signals import Unroll
from mla_fx.by_example.vectors import ONCE, REQUEST, TOKEN, Batch
from mla_fx.diagnosis.upstream import shape
from mla_fx.torch_internals import tracing

if TYPE_CHECKING:
    from mla_fx.by_example.batching import Batcher

_BY_TOKEN = ("q_latent", "q_rope", "row_scale", "key_starts", "key_ends", "indices")
_BY_KEY = ("bias", "keep_scores", "visible")
_POOLS = ("latent_cache", "rope_cache", "latent_scale", "rope_scale")
_OTHER_LAYOUT = "the requests' keys lie in a way that one call cannot describe"


class Keys(NamedTuple):
    """Entries `start:start + count` of the table, or of the pool's pages, cut to `length` keys."""

    pools: dict[str, Batch]
    table: Batch | None
    start: sympy.Expr | None  # None: all entries
    entries: sympy.Expr | None
    length: sympy.Expr | None


def ragged_call(batcher: "Batcher", node: Node) -> list[Batch]:
    rows, given = batcher.rows, arguments(node)
    if as_expr(given["requests"]) != 1 or given["qo_indptr"] or given["kv_indptr"]:
        raise Unroll("one iteration has several caches")
    if given["indices"] and any(given[name] for name in _BY_KEY):
        raise Unroll("one iteration has a bias on picked keys")
    keys = _keys(batcher, given)
    own = {*keys.pools, "kv_indices"}
    values = {n: batcher.value(x) for n, x in given.items() if is_tensor(x) and n not in own}
    numbers = [rows.number(n) for n in (keys.start, keys.entries, keys.length) if n is not None]
    of_keys = [*keys.pools.values(), *numbers, *filter(None, [keys.table])]
    level = max(REQUEST, *(value.level for value in (*values.values(), *of_keys)))
    is_sliced, has_bias = bool(values["q_latent"].span), any(name in values for name in _BY_KEY)
    # A loop's tokens become requests of their own where they do not just share their keys.
    is_shared = all(value.level < TOKEN for value in of_keys) and not has_bias
    unit = REQUEST if is_shared and (is_sliced or not given["causal"]) else level
    if is_sliced and unit == TOKEN:
        raise Unroll("a bias over tokens that data counts cannot follow them into one call")
    tracing.at_line(node.meta.get("stack_trace") or "")
    call = {
        n: rows.size(as_expr(x)) if isinstance(x, Node) and not is_tensor(x) else x
        for n, x in given.items()
    }
    tokens = rows.at(level, values["q_latent"]).shape[1]

    def by_token(value: Batch) -> Tensor:
        data = rows.at(level, value)
        return data.expand(-1, tokens, *data.shape[2:]).flatten(0, 1)

    for name, value in values.items():
        if name in _BY_TOKEN:
            call[name] = by_token(value)
        elif name in _BY_KEY and not value.span and keys.start is None:
            call[name] = rows.at(level, value).flatten(0, 1)
        elif name != "kv_lens" and value.level == ONCE and not value.span and name not in _BY_KEY:
            call[name] = value.data
        elif name != "kv_lens":
            raise Unroll(f"the op's `{name}` cannot differ from one request to the next like this")
    lengths = [values["kv_lens"]] if "kv_lens" in values else []
    if keys.length is not None:
        length = rows.number(keys.length)
        lengths.append(length._replace(data=length.data[..., None]))
    # A causal mask counts from the first length. The others just hide keys.
    call["kv_lens"] = (
        rows.at(unit, lengths.pop(0))[:, 0] if lengths and lengths[0].level <= unit else None
    )
    if ends := [*map(by_token, lengths), *([call["key_ends"]] if "key_ends" in values else [])]:
        call["key_ends"] = functools.reduce(torch.minimum, ends)
    call["requests"] = rows.rows(unit)
    call["qo_indptr"] = rows.tokens().offsets * tokens if unit < level else None
    call |= _cache_arguments(rows, keys, unit)
    call["torch_indexing"] &= call["kv_indices"] is not None
    results = node.target(*call.values())  # type: ignore[operator]
    span, count = values["q_latent"].span, rows.rows(level)
    return [
        Batch(x.unflatten(0, (count, tokens)), level, span)
        for x in results[: 1 + (given["return_lse"] or given["return_max_logit"])]
    ]


def _keys(batcher: "Batcher", given: dict[str, Any]) -> Keys:
    names = [name for name in _POOLS if given[name] and shape(given[name]) != [1, 1]]
    pools = {name: batcher.value(given[name], of_keys=True) for name in names}
    if len({(pool.level, pool.span) for pool in pools.values()}) > 1:
        raise Unroll(_OTHER_LAYOUT)
    span, sizes = pools["latent_cache"].span, shape(given["latent_cache"])
    table, start, entries, length = None, None, None, None
    if (indices := given["kv_indices"]) is not None:
        pick = batcher.rows.body.inputs.get(indices)
        if isinstance(pick, Pick) and pick.length is not None and pick.size == sizes[0]:
            start, entries = pick.start, pick.length
        elif (table := batcher.value(indices, of_keys=True)).span:
            start, entries = table.span.start, shape(indices)[0]
    if (
        span
        and span.dim == 1
        and span.start == 0
        and (shape(indices) if indices else sizes)[0] == 1
    ):
        length = sizes[1]
    elif span and indices is None and (span.dim == 0 or (span.dim, sizes[0]) == (1, 1)):
        start, entries = span.start, sizes[span.dim]
        if span.dim == 1:  # pages of one key
            lead = int(pools["latent_cache"].level > ONCE)
            pools = {n: x._replace(data=x.data.transpose(lead, lead + 1)) for n, x in pools.items()}
    elif span:
        raise Unroll(_OTHER_LAYOUT)
    return Keys(pools, table, start, entries, length)


def _cache_arguments(rows: Rows, keys: Keys, unit: int) -> dict[str, Any]:
    latent, table, active = keys.pools["latent_cache"], keys.table, rows.active(unit)
    is_batched = latent.level > ONCE
    found: dict[str, Any] = {n: x.data.flatten(0, int(is_batched)) for n, x in keys.pools.items()}
    pages, first = latent.data.shape[is_batched], rows.per(unit, keys.start or 0)
    if table is None and keys.start is None and latent.level != unit:
        table = Batch(torch.arange(pages, device=rows.device), ONCE)
    if is_batched:  # each request's own pages follow those of the one before
        base = rows.at(unit, Batch(rows.arange(latent.level), latent.level)) * pages
        if table is None:
            first = first + base
        else:
            page = rows.at(unit, table)
            is_valid = (page >= -pages) & (page < pages)
            total = found["latent_cache"].shape[0]
            table = Batch(torch.where(is_valid, page % pages + base[:, None], total), unit)
    if keys.start is None:
        indices = table and rows.at(unit, table)
        if indices is not None and active is not None:
            indices = torch.where(active[:, None], indices, 0)
        return found | {"kv_indices": None if indices is None else indices.flatten()}
    if table is not None and table.level > ONCE:
        first = (
            first
            + rows.at(unit, Batch(rows.arange(table.level), table.level)) * table.data.shape[1]
        )
    count = rows.per(unit, keys.entries)
    stops = first + (count if active is None else torch.where(active, count, 0))
    found["kv_indices"] = table and table.data.flatten()
    return found | {"kv_indptr": torch.cat([first, stops[-1:]]), "kv_stops": stops}
