"""An inner loop that only collects keys, as `[pool[page] for page in pages]` does, is a gather."""

from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from mla_fx.by_example import steps
from mla_fx.by_example.numbers import expr_of
from mla_fx.by_example.recorder import Recorder, name_of
from mla_fx.by_example.signals import Unroll
from mla_fx.by_example.steps import CASTS, Step, tensors_in, writes_of
from mla_fx.torch_internals import tracing

_RESHAPES = {"view", "reshape", "squeeze", "unsqueeze", "flatten", "unflatten"}
_BASIC = (int, slice, type(None), type(...))
_DIVISIONS = {"FloorDiv", "Mod", "PythonMod"}


class _Rows(NamedTuple):
    """`source[indices]`, kept open so that a page and a slot in it make one gather."""

    source: Tensor
    indices: dict[int, sympy.Expr]


class Gather:
    """Is made before the one pass through the loop's body."""

    def __init__(self, recorder: Recorder, index: sympy.Symbol, count: sympy.Expr) -> None:
        self._recorder, self._index, self._count = recorder, index, count
        self._scope = scope = recorder.scope
        self._first, self._known = len(scope.steps), {*scope.known}
        self._state = self._rest_of_the_scope()
        self._makers: dict[Any, Step] = {}  # of what varies: symbols, and tensors by identity
        self._vectors: dict[Any, Any] = {}
        self._end = 0

    def _rest_of_the_scope(self) -> Any:
        scope = self._scope
        return scope.questions, [*scope.parts], [*scope.extents], [*scope.integers]

    def varies(self, value: Any) -> bool:
        """From one pass to the next."""
        names = [id(tensor) for tensor in tensors_in(value)]
        names += [symbol for number in _numbers_in(value) for symbol in number.free_symbols]
        return any(name == self._index or name in self._makers for name in names)

    def take_over(self, parts: list[Tensor]) -> bool:
        """If the pass has only read those parts, its steps leave the scope."""
        scope, bounds = self._scope, set()
        own = scope.steps[self._first :]
        if self._rest_of_the_scope() != self._state or any(writes_of(own)):
            return False
        varying = []
        for step in filter(lambda step: self.varies((step.args, step.kwargs)), own):
            if not self._can_repeat(step):
                return False
            name = step.result if step.target is steps.item else id(step.result)
            self._makers.setdefault(name, step)  # a cast may return its argument
            varying.append(step)
            if step.target is steps.row:
                source, dim, index = step.args
                size = expr_of(self._recorder.numbers.shown(source.shape[dim]))
                bounds |= {index >= 0, index < size, (index >= 0) & (index < size)}
        if not all(map(self.varies, parts)):
            return False
        # A gather checks its indices itself.
        if not all(claim in bounds for claim in scope.requirements if self.varies(claim)):
            return False
        scope.requirements[:] = [claim for claim in scope.requirements if not self.varies(claim)]
        scope.steps[self._first :] = [step for step in own if step not in varying]
        for key in [key for key in scope.known if key not in self._known and type(key) is tuple]:
            del scope.known[key]
        self._end = len(scope.steps)
        return True

    def _can_repeat(self, step: Step) -> bool:
        if step.target is steps.row:
            source, _, index = step.args
            is_gathered = not self.varies(source) or self._makers[id(source)].target is steps.row
            return (is_gathered or not self.varies(index)) and self._is_arithmetic(index)
        name, others = name_of(step.target), (step.args[1:], step.kwargs)
        if step.target is steps.item or tensors_in(others) or self.varies(others):
            return step.target is steps.item
        if name in _RESHAPES:
            return step.result.dtype == step.args[0].dtype
        if name == "__getitem__" and not all(type(x) in _BASIC for x in _as_tuple(step.args[1])):
            return False
        return name in (*CASTS, "clone", "__getitem__") and not _numbers_in(others)

    def _is_arithmetic(self, expr: sympy.Expr) -> bool:
        """A division by data could stop the process, in a request that does not get there."""
        if type(expr).__name__ in _DIVISIONS and not self._recorder.numbers.is_data(expr.args[1]):
            return self._is_arithmetic(expr.args[0])
        if expr.is_Add or expr.is_Mul:
            return all(map(self._is_arithmetic, expr.args))
        return expr.is_Symbol or not self.varies(expr)

    def joined(self, part: Tensor, dim: int, stacks: bool) -> Tensor:
        """The `stack` or `cat` of that tensor of each pass. Its calls are recorded."""
        if not self.varies(part) or any(writes_of(self._scope.steps[self._end :])):
            raise Unroll("what an inner loop collects is not just a gather")
        self._scope.require(self._count >= 1)
        dim = range(part.ndim + stacks)[dim]
        whole = self._vector(id(part)).movedim(0, dim)
        whole = whole.clone(memory_format=torch.contiguous_format)
        return whole if stacks else whole.flatten(dim, dim + 1)

    def _vector(self, name: Any) -> Tensor:
        """With a first dimension over the passes."""
        if name not in self._vectors:
            self._vectors[name] = self._repeated(self._makers[name])
        return self._vectors[name]

    def _repeated(self, step: Step) -> Tensor:
        source, *others = step.args
        if step.target is steps.row and (rows := self._rows(step.result)).indices:
            return self._gathered(rows)
        vector, name = self._vector(id(source)), name_of(step.target)
        if step.target is steps.row:
            return vector.select(others[0] + 1, self._number(others[1]))
        if step.target is steps.item:
            return vector.flatten().long()
        if name in _RESHAPES:
            return vector.reshape(vector.shape[0], *step.result.shape)
        if name == "__getitem__":
            return vector[(slice(None), *_as_tuple(others[0]))]
        return step.target(vector, *others, **step.kwargs)

    def _rows(self, tensor: Tensor) -> _Rows:
        """Without indices if it is not picked from a tensor that all passes share."""
        step = self._makers.get(id(tensor))
        if step is None or step.target is not steps.row:
            return _Rows(tensor, {})
        source, indices = self._rows(step.args[0])
        if self.varies(source):
            return _Rows(tensor, {})
        dim = [dim for dim in range(source.ndim) if dim not in indices][step.args[1]]
        return _Rows(source, {**indices, dim: step.args[2]})

    def _gathered(self, rows: _Rows) -> Tensor:
        source, dims = rows.source, sorted(rows.indices)
        first = sympy.expand(rows.indices[dims[0]] - self._index)
        if len(dims) == 1 and not self.varies(first):
            if (first, self._count) != (0, expr_of(source.shape[dims[0]])):
                source = source.narrow(dims[0], self._number(first), self._number(self._count))
            return source.movedim(dims[0], 0)
        indices = tuple(self._index_tensor(rows.indices[dim], source.device) for dim in dims)
        return source.movedim(dims, [*range(len(dims))])[indices]

    def _number(self, expr: sympy.Expr) -> Any:
        return self._recorder.numbers.shapes.number(expr)

    def _index_tensor(self, expr: sympy.Expr, device: torch.device) -> Tensor:
        values = {}
        for symbol in sorted(expr.free_symbols - {self._index}, key=str):
            is_read = symbol in self._makers
            values[symbol] = self._vector(symbol).to(device) if is_read else self._number(symbol)
        # Last, so that a slice of the same length gives PyTorch its hint.
        values[self._index] = passes = torch.arange(self._number(self._count), device=device)
        found = tracing.compute(expr, values)
        return found if self.varies(expr) else passes * 0 + found


def _numbers_in(value: Any) -> list[sympy.Basic]:
    found: list[Any] = []
    steps.mapped(value, found.append)
    return [leaf for leaf in found if isinstance(leaf, sympy.Basic)]


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)
