"""What the iterations write to tensors from outside the loop."""

import collections

import sympy
import torch
from torch import Tensor

from mla_fx.by_example.bodies import Slot
from mla_fx.by_example.rows import Rows
from mla_fx.by_example.signals import Unroll
from mla_fx.by_example.steps import storage
from mla_fx.by_example.vectors import ONCE, REQUEST, Batch

_SHARED = "its iterations may write to the same elements"


def store(values: list[tuple[Rows, Slot, Batch]], slots: list[tuple[Rows, Slot]]) -> None:
    """`slots` are all parts that the paths read or write of those tensors."""

    by_memory = collections.defaultdict(list)
    for rows, slot in slots:
        by_memory[storage(rows.body.slots[slot])].append((rows, slot))
    for group in by_memory.values():
        _require_apart(group)
    # A value may be a view of what another store changes.
    copies = [value._replace(data=value.data.clone()) for _, _, value in values]
    for (rows, slot, _), value in zip(values, copies, strict=True):
        target, contents = _update(rows, slot, value)
        target.copy_(contents)


def _index(rows: Rows, slot: Slot) -> sympy.Expr:
    if slot.pick.length is None:
        return slot.pick.start
    rows.tokens(slot.pick.length)
    return slot.pick.start + rows.token


def _require_apart(slots: list[tuple[Rows, Slot]]) -> None:
    """No iteration may see what another has written."""
    if len({slot[:2] for _, slot in slots}) > 1 or len({rows for rows, _ in slots}) < len(slots):
        raise Unroll(_SHARED)
    rows, slot = slots[0]
    whole = rows.execution.values[slot.tensor]
    if len({other.pick for _, other in slots}) == 1 and rows.as_view(
        whole, slot.dim, _index(rows, slot)
    ):
        return
    first = last = rows.per(REQUEST, 0)
    for rows, slot in slots:
        start, length = slot.pick.start, slot.pick.length or 1
        if (loop := rows.body.scope.token_loop) and start.coeff(loop.index) == 1:
            start, length = start - loop.index, loop.length
        if rows.number(start).level == ONCE:
            raise Unroll(_SHARED)
        first = torch.where(rows.is_taken, rows.per(REQUEST, start), first)
        last = torch.where(rows.is_taken, rows.per(REQUEST, start + length), last)
    request = rows.arange(REQUEST)
    overlaps = (first[:, None] < last) & (first < last[:, None]) & (first < last)
    overlaps &= (first < last)[:, None] & (request[:, None] != request)
    rows.execution.conditions.append(~overlaps.any())


def _update(rows: Rows, slot: Slot, value: Batch) -> tuple[Tensor, Tensor]:
    """A view of the tensor, and its new contents."""
    whole, index = rows.execution.values[slot.tensor], _index(rows, slot)
    places = rows.number(index)
    data, active = rows.at(places.level, value), rows.active(places.level)
    if slot.pick.length is not None:
        data = data.squeeze(slot.dim + 1)
    if (view := rows.as_view(whole, slot.dim, index)) is not None:
        target, is_new = view.data, active
    else:
        target, size = whole.movedim(slot.dim, 0), whole.shape[slot.dim]
        chosen = places.data if active is None else torch.where(active, places.data, size)
        writer = chosen.new_full([size + 1], -1)
        writer = writer.scatter(0, chosen.clamp(0, size), rows.arange(places.level))[:size]
        data, is_new = data[writer.clamp_min(0).to(data.device)], writer >= 0
    if is_new is None:
        return target, data
    is_new = is_new.to(target.device).view(-1, *[1] * (target.ndim - 1))
    return target, torch.where(is_new, data, target)
