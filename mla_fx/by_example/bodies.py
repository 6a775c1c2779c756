"""One path through a loop's body as a graph of its own, which the usual pass can rewrite.

It is an ordinary graph with dynamic sizes. `x[i]` and `x[start:stop]` are gathers there, by
inputs that stand for those positions, so the matcher sees through to the cache. A part of a
tensor that the body writes to is an input and an output.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from mla_fx import torch_internals
from mla_fx.by_example import steps
from mla_fx.by_example.numbers import Bound, expr_of
from mla_fx.by_example.recorder import Recorder, name_of
from mla_fx.by_example.signals import Unroll
from mla_fx.by_example.steps import CASTS, Replay, Scope, Step, storage, tensors_in, writes_of
from mla_fx.torch_internals import tracing

aten = torch.ops.aten

_DERIVING = (steps.positions, steps.expand_over_tokens)
_SCALINGS = {"mul", "__mul__", "__rmul__", "div", "__truediv__"}
_VIEWS = {
    *("view", "reshape", "squeeze", "unsqueeze", "flatten", "unflatten", "transpose", "permute"),
    *("T", "mT", "t", "__getitem__", "split", "narrow", "select", "expand", "detach"),
}


class Pick(NamedTuple):
    """Positions `start` onwards, in a dimension of `size`. Without a length, just that one."""

    start: sympy.Expr
    length: sympy.Expr | None
    size: sympy.Expr


class Slot(NamedTuple):
    """What an iteration may write of a tensor from outside the loop."""

    tensor: int  # the identity of the fake one
    dim: int
    pick: Pick


class Outer(NamedTuple):
    tensor: int


class Derived(NamedTuple):
    """The result of a step that no graph can hold. Its argument is the output of the same name."""

    step: Step


Load = Callable[[Replay], Tensor]


class Body:
    def __init__(self, recorder: Recorder, scope: Scope, written: set[StorageWeakRef]) -> None:
        """`written` is the memory from outside the loop that any of its paths writes to."""
        self.scope, self._recorder, self._written = scope, recorder, written
        self._inputs: dict[Any, Any] = dict(recorder.numbers.symbols(scope))
        self._before: dict[Step, None] = {}  # from outside the loop, to be seen through
        self._loads: dict[Step, Load] = {}
        self.slots: dict[Slot, Tensor] = {}
        for number, step in enumerate(scope.steps):
            self._plan(number, step)
        for part, _ in scope.parts.values():
            self._need(part)
            if storage(part) in written:
                raise Unroll("it appends a tensor that it also writes to")
        self._check_the_token_loop()
        names: list[Any] = []
        function = torch.func.functionalize(functools.partial(self._run, names))
        inputs, table = list(self._inputs.values()), torch_internals.decompositions()
        self.module = tracing.trace(lambda *x: function(*x), recorder.numbers.mode, inputs, table)
        self.module.graph.eliminate_dead_code()
        nodes = self.module.graph.find_nodes(op="placeholder")
        self.inputs: dict[Node, Any] = dict(zip(nodes, self._inputs, strict=True))
        self._names = names

    @property
    def outputs(self) -> dict[Any, Node]:
        return dict(zip(self._names, self.module.graph.output_node().args[0], strict=True))  # type: ignore[arg-type]

    @property
    def picks(self) -> list[Pick]:
        found = (name.pick if isinstance(name, Slot) else name for name in self._inputs)
        return [pick for pick in found if isinstance(pick, Pick)]

    def _run(self, names: list[Any], *values: Any) -> list[Tensor]:
        given = dict(zip(self._inputs, values, strict=True))
        replay, outputs = Replay(given), dict[Any, Tensor]()
        replay.values = {name.tensor: x for name, x in given.items() if isinstance(name, Outer)}
        for step in (*self._before, *self.scope.steps):
            tracing.at_line(step.stack)
            if step.target in _DERIVING:
                outputs[Derived(step)] = replay.resolved(step.args[0]).clone()
            if step in self._loads:
                replay.bind(step, self._loads[step](replay))
            else:
                replay.run(step)
        changed = set(writes_of(self.scope.steps))
        outputs |= {s: replay.resolved(x) for s, x in self.slots.items() if storage(x) in changed}
        outputs |= {name: replay.resolved(part) for name, (part, _) in self.scope.parts.items()}
        outputs |= replay.items
        names += outputs
        return list(outputs.values())

    def _input(self, name: Any, like: Tensor, *sizes: Any, **changes: Any) -> Load:
        if name not in self._inputs:
            with tracing.faking(self._recorder.numbers.mode):
                fresh = like.new_empty(sizes, **changes) if sizes else torch.empty_like(like)
            self._inputs[name] = fresh
        return lambda replay: replay.symbols[name]

    def _is_outer(self, tensor: Tensor) -> bool:
        return self._recorder.made[id(tensor)].scope is not self.scope

    def _need(self, tensor: Tensor) -> None:
        """Casts and views from before the loop are taken in, to show what the cache really is."""
        if not self._is_outer(tensor):
            return
        if storage(tensor) in self._written:
            raise Unroll("it reads more of a tensor than each iteration writes")
        if any(self._recorder.numbers.is_data(expr_of(size)) for size in tensor.shape):
            raise Unroll("it uses a tensor that was sliced by data before the loop")
        maker = self._unchanged_maker(tensor)
        name = maker and name_of(maker.target)
        if maker and (name in (*CASTS, *_SCALINGS) or (name in _VIEWS and len(maker.tensors) == 1)):
            for source in maker.tensors:
                self._need(source)
            self._before.setdefault(maker)
        else:
            self._inputs.setdefault(Outer(id(tensor)), tensor)

    def _unchanged_maker(self, tensor: Tensor) -> Step | None:
        recorder, step = self._recorder, self._recorder.made[id(tensor)].step
        if step is None or any(storage(x) in recorder.written for x in (tensor, *step.tensors)):
            return None
        numbers: list[Any] = []
        steps.mapped((step.args, step.kwargs), numbers.append)
        reads_data = any(
            isinstance(n, sympy.Basic) and recorder.numbers.is_data(n) for n in numbers
        )
        return None if reads_data and self._is_outer(tensor) else step

    def _plan(self, number: int, step: Step) -> None:
        if step.target in _DERIVING:
            given = self._input(Derived(step), step.result)
            is_new = step.target is steps.expand_over_tokens  # and so may be written to
            self._loads[step] = (lambda replay: given(replay).clone()) if is_new else given
        if step.target not in (steps.row, steps.window):
            for tensor in step.tensors:
                self._need(tensor)
            return
        source, dim, pick = *step.args[:2], self._pick(step)
        if self._is_outer(source) and storage(source) in self._written:
            maker = self._recorder.made[id(source)].step
            if maker and name_of(maker.target) in ("unfold", "expand"):
                raise Unroll("its iterations may write to the same elements")
            slot = Slot(id(source), dim, pick)
            self.slots[slot], given = step.result, self._input(slot, step.result)
            self._loads[step] = lambda replay: given(replay).clone()
        else:
            self._loads[step] = self._read(source, dim, pick, self._is_written(number))

    def _read(self, source: Tensor, dim: int, pick: Pick, is_written: bool) -> Load:
        def prefix(replay: Replay) -> Tensor:
            return aten.slice(replay.resolved(source), dim, 0, replay.scalar(pick.length))

        load: Load = prefix
        if pick.length is not None and pick.start == 0:
            self._need(source)
        else:
            load = self._gather(source, dim, pick)
        if pick.length is None:
            return lambda replay: load(replay).squeeze(dim)
        return (lambda replay: load(replay).clone()) if is_written else load

    def _is_written(self, number: int) -> bool:
        """The part that a step takes. It becomes a copy, so the whole must not be used again."""
        part, *later = self.scope.steps[number:]
        if (memory := storage(part.result)) not in writes_of(later):
            return False
        made = self._recorder.made
        used = [*(x for step in later for x in step.tensors), *tensors_in(self.scope.parts)]
        views = {id(part.result)}
        for step in later:
            if all(id(x) in views for x in step.tensors if storage(x) == memory):
                views |= {id(x) for x in tensors_in(step.result) if made[id(x)].step is step}
        if memory in self._written or any(
            storage(x) == memory and id(x) not in views for x in used
        ):
            raise Unroll("it writes to a part of a tensor that data selects within the iteration")
        return True

    def _pick(self, step: Step) -> Pick:
        source, dim, start = step.args[:3]
        size = expr_of(self._recorder.numbers.shown(source.shape[dim]))
        if step.target is steps.row:
            return Pick(sympy.expand(start), None, size)
        return Pick(Bound(start, size), expr_of(step.result.shape[dim]), size)

    def _gather(self, tensor: Tensor, dim: int, pick: Pick) -> Load:
        """Taken as early as it can be: before a cast, and from the indices of another gather."""
        maker = self._unchanged_maker(tensor)
        name = name_of(maker.target) if maker else ""
        source, *others = maker.args if maker and maker.args else (tensor,)
        if maker and name in (*CASTS, *_SCALINGS) and len(maker.tensors) == 1:
            inner = self._gather(source, dim, pick)
            return lambda r: maker.target(inner(r), *r.resolved(others), **maker.kwargs)
        if maker and maker.target is steps.window and others[0] == dim:
            start, size = self._pick(maker)[::2]
            if pick.length is None:  # the same expression as in `out[start + token]`
                self.scope.require(others[1] >= 0)
                start = others[1]
            return self._gather(
                source, dim, Pick(sympy.expand(start + pick.start), pick.length, size)
            )
        if maker and (table := _table_of(maker, dim)) is not None:
            self._need(source)
            inner = self._gather(table, 0, pick)
            return lambda replay: _index(replay.resolved(source), dim, inner(replay))
        self._need(tensor)
        count = 1 if pick.length is None else tracing.compute(pick.length, self._inputs)
        places = self._input(pick, tensor, count, dtype=torch.int64)
        return lambda replay: _index(replay.resolved(tensor), dim, places(replay))

    def _check_the_token_loop(self) -> None:
        """One pass stands for all tokens, so it may write only to what is the token's own."""
        if (loop := self.scope.token_loop) is None:
            return
        inside = [self.scope.steps[number] for number in loop.steps]
        own = {storage(x) for step in inside for x in tensors_in(step.result)}
        earlier = (
            x for step in self.scope.steps[: loop.steps.start] for x in tensors_in(step.result)
        )
        own -= {*map(storage, earlier), *self._written}
        own |= {storage(x) for slot, x in self.slots.items() if slot.pick.start.has(loop.index)}
        if not own.issuperset(writes_of(inside)):
            raise Unroll("the loop over tokens writes to something that they share")


def _table_of(step: Step, dim: int) -> Tensor | None:
    """The indices, if the step gathers along `dim` by a vector."""
    name, (_, *others) = name_of(step.target), step.args or [None]
    is_gather = (name == "index_select" and others[:1] == [dim]) or (name, dim) == (
        "__getitem__",
        0,
    )
    table = others[-1] if is_gather and not step.kwargs else None
    is_vector = isinstance(table, Tensor) and table.ndim == 1
    return table if is_vector and table.dtype in (torch.int32, torch.int64) else None  # type: ignore[union-attr]


def _index(tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
    return aten.index(tensor, [None] * dim + [indices])
