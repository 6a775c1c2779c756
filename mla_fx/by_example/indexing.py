"""The calls that read a tensor's values or index by them: `x.item()`, `x[a:b]`, `x[mask]`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor

from mla_fx.by_example import steps
from mla_fx.by_example.numbers import Bound, Length, expr_of, hints_from
from mla_fx.by_example.recorder import Recorder, name_of
from mla_fx.by_example.signals import Unroll, Untraceable
from mla_fx.by_example.steps import storage, tensors_in
from mla_fx.torch_internals import tracing

_INDEX_TYPES = (torch.int32, torch.int64)
_SUMS = {"add": 1, "__add__": 1, "__radd__": 1, "sub": -1, "__sub__": -1}
_MOVES = ("cpu", "to", "long", "clone")


class Indexing:
    def __init__(self, recorder: Recorder, pinned: Callable[[sympy.Expr], Any]) -> None:
        """`pinned` gives a number's value in the example, and makes a condition of it."""
        self._recorder, self._numbers, self._pinned = recorder, recorder.numbers, pinned
        self.handlers: dict[str, Callable[..., Any]] = {
            "item": self.value,
            "__bool__": self._truth,
            "__int__": lambda tensor: int(self.value(tensor)),
            "__index__": lambda tensor: operator.index(self.value(tensor)),
            "__float__": lambda tensor: float(self.value(tensor)),
            "__len__": lambda tensor: int(self._numbers.shown(tensor.shape)[0]),
            "__getitem__": self._get,
            "__setitem__": self._set,
            "select": self._select,
            "narrow": self._narrow,
            "arange": self._arange,
            "squeeze": self._squeeze,
            "masked_select": lambda x, mask: self._get(x, mask) if x.ndim == 1 else NotImplemented,
        }
        self.handlers["logsumexp"] = self._logsumexp
        for name in ("max", "min", "amax", "amin", "argmax", "argmin"):
            self.handlers[name] = self._needs_elements

    def value(self, tensor: Tensor) -> Any:
        """`tensor.item()`."""
        recorder = self._recorder
        if tensor.dtype == torch.bool:
            return self._numbers.shapes.number(recorder.item(tensor)) != 0
        if not tensor.is_floating_point():
            return self._numbers.shapes.number(self.integer(tensor))
        if recorder.made[id(tensor)].scope is not recorder.top:
            raise Unroll("each iteration reads a floating-point number of its own")
        recorder.item(tensor)  # so that the loop sees this read
        with recorder.within(recorder.top):
            return self._pinned(recorder.item(tensor))

    def _truth(self, tensor: Tensor) -> bool:
        is_flag = tensor.dtype == torch.bool
        return bool(self.value(tensor if is_flag else self._recorder.call(torch.ne, tensor, 0)))

    def integer(self, number: Any) -> sympy.Expr:
        """A sum of integer tensors is taken apart, to show that `stop - start` is a length."""
        if not isinstance(number, Tensor):
            return expr_of(number if isinstance(number, torch.SymInt) else operator.index(number))
        recorder = self._recorder
        if number.is_floating_point() or number.dtype == torch.bool:
            raise Untraceable("it takes a tensor for an integer")
        step = recorder.made[id(number)].step
        tensors = [number, *step.tensors] if step else []
        is_plain = all(
            x.dtype in _INDEX_TYPES and storage(x) not in recorder.written for x in tensors
        )
        if step and is_plain and not number.ndim and not step.kwargs:
            name, (first, *others) = name_of(step.target), step.args
            if name in _SUMS and len(others) == 1:
                return self._argument(first) + _SUMS[name] * self._argument(others[0])
            if name in _MOVES and number.itemsize >= first.itemsize:
                return self.integer(first)
        return recorder.item(number)

    def _argument(self, recorded: Any) -> sympy.Expr:
        if not isinstance(recorded, sympy.Basic):
            return self.integer(recorded)
        twins = recorded.free_symbols & self._numbers.owners.keys()
        return recorded.xreplace({symbol: self._numbers.meanings[symbol] for symbol in twins})

    def _is_unknown(self, number: Any) -> bool:
        if isinstance(number, Tensor):
            return number.ndim == 0 and number.dtype in _INDEX_TYPES
        return isinstance(number, torch.SymInt) and self._numbers.is_data(expr_of(number))

    def _size(self, tensor: Tensor, dim: int) -> sympy.Expr:
        return expr_of(self._numbers.shown(tensor.shape[dim]))

    def row(self, tensor: Tensor, dim: int, index: sympy.Expr) -> Tensor:
        recorder = self._recorder
        if index.is_number and index < 0 and recorder.scope is not recorder.top:
            index += self._size(tensor, dim)

        def select() -> Tensor:
            if recorder.scope is not recorder.top:
                recorder.scope.require(index >= 0, index < self._size(tensor, dim))
            with tracing.faking(self._numbers.mode):
                result = tensor.select(dim, 0)
            return recorder.add(steps.row, (tensor, dim, index), {}, result).result

        return recorder.once(tensor, (dim, index), select, is_view=True)

    def window(self, tensor: Tensor, dim: int, start: Any, stop: Any) -> Tensor:
        recorder, size = self._recorder, self._size(tensor, dim)
        start = sympy.Integer(0) if start is None else self.integer(start)
        stop = size if stop is None else self.integer(stop)

        def cut() -> Tensor:
            first, last = (size + n if n.is_number and n < 0 else n for n in (start, stop))
            exact = Length(Bound(start, size), Bound(stop, size))
            whole = self._numbers.hint(tensor.shape[dim])
            # A prefix stays a slice, whose hint PyTorch compares with the whole's.
            hints = range(max(whole - 1, 2), 1, -1) if start == 0 else hints_from(whole // 4)
            extent = self._numbers.extent(recorder.scope, last - first, exact, hints)
            recorder.scope.facts.add(sympy.expand(expr_of(tensor.shape[dim] - extent.size)))
            sizes = [extent.size if d == dim else n for d, n in enumerate(tensor.shape)]
            with tracing.faking(self._numbers.mode), self._numbers.shapes.suppress_guards():
                result = tensor.as_strided(sizes, tensor.stride(), tensor.storage_offset())
            return recorder.add(steps.window, (tensor, dim, start, stop), {}, result).result

        if (start, stop) == (0, size):
            return tensor
        is_by_index = start.free_symbols and start.free_symbols <= recorder.indices
        if is_by_index and (count := sympy.expand(stop - start)).is_Integer and count > 0:
            return self._block(tensor, dim, sympy.expand(start), int(count))
        return recorder.once(tensor, (dim, start, stop), cut, is_view=True)

    def _block(self, tensor: Tensor, dim: int, start: sympy.Expr, count: int) -> Tensor:
        """`x[4 * i : 4 * i + 4]` is a row of a view, and its size is known."""
        recorder = self._recorder
        if count == 1:
            return recorder.call(torch.unsqueeze, self.row(tensor, dim, start), dim)
        tiles = (start / count).is_integer and tensor.shape[dim] % count == 0
        view = (torch.unflatten, dim, (-1, count)) if tiles else (Tensor.unfold, dim, count, 1)
        with recorder.within(recorder.made[id(tensor)].scope):
            make = functools.partial(recorder.call, view[0], tensor, *view[1:])
            blocks = recorder.once(tensor, view, make, is_view=True)
        if tiles:
            return self.row(blocks, dim, start / count)
        return recorder.call(torch.movedim, self.row(blocks, dim, start), -1, dim)

    def _positions(self, mask: Tensor) -> Tensor:
        recorder = self._recorder

        def find() -> Tensor:
            count = recorder.item(recorder.call(torch.sum, mask))
            hints = hints_from(self._numbers.hint(mask.shape[0]) // 2)
            extent = self._numbers.extent(recorder.scope, count, count, hints)
            with tracing.faking(self._numbers.mode):
                result = mask.new_empty([extent.size], dtype=torch.int64)
            return recorder.add(steps.positions, (mask,), {}, result).result

        return recorder.once(mask, "positions", find, is_view=False)

    def _resolved(self, tensor: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]]:
        """The view that the data-dependent indices take, and the indices that remain."""
        indices = list(index) if type(index) is tuple else [index]
        used = sum(map(_dims_of, indices))
        dim, rest = 0, []
        for part in indices:
            bounds = (part.start, part.stop) if isinstance(part, slice) else ()
            self._recorder.check(bounds)
            is_ragged = _dims_of(part) and self._numbers.is_data(self._size(tensor, dim))
            if self._is_unknown(part) or (type(part) is int and is_ragged):
                tensor = self.row(tensor, dim, self.integer(part))
                used -= 1
                continue
            is_cut = any(bound is not None for bound in bounds)
            if is_cut and (is_ragged or any(map(self._is_unknown, bounds))):
                tensor, part = self.window(tensor, dim, *bounds), slice(None, None, part.step)
            dim += tensor.ndim - used if part is ... else _dims_of(part)
            rest.append(part)
        return tensor, tuple(rest)

    def _get(self, tensor: Tensor, index: Any) -> Any:
        view, rest = self._resolved(tensor, index)
        if view is not tensor and all(part is ... or _is_all(part) for part in rest):
            return view
        if rest and _is_mask(rest[0]) and rest[0].ndim == 1 and rest[0].shape[0] == view.shape[0]:
            rest = (self._positions(rest[0]), *rest[1:])
        is_tuple = type(index) is tuple or len(rest) != 1
        return self._recorder.call(Tensor.__getitem__, view, rest if is_tuple else rest[0])

    def _set(self, tensor: Tensor, index: Any, value: Any) -> None:
        call = self._recorder.call
        view, rest = self._resolved(tensor, index)
        is_number = isinstance(value, int | float)
        if is_number and len(rest) == 1 and _is_mask(rest[0]) and rest[0].shape == view.shape:
            call(Tensor.masked_fill_, view, rest[0], value)
        elif is_number and not tensors_in(rest):
            call(Tensor.fill_, call(Tensor.__getitem__, view, rest), value)
        else:
            call(Tensor.__setitem__, view, rest if type(index) is tuple else (*rest, ...)[0], value)

    def _select(self, input: Tensor, dim: int, index: Any) -> Any:
        if not self._is_unknown(index):
            return NotImplemented
        return self.row(input, dim % input.ndim, self.integer(index))

    def _narrow(self, input: Tensor, dim: int, start: Any, length: Any) -> Any:
        if not (self._is_unknown(start) or self._is_unknown(length)):
            return NotImplemented
        first, count, dim = self.integer(start), self.integer(length), dim % input.ndim
        self._recorder.scope.require(
            first >= 0, count >= 0, first + count <= self._size(input, dim)
        )
        return self.window(input, dim, *map(self._numbers.shapes.number, (first, first + count)))

    def _arange(self, *bounds: Any, **kwargs: Any) -> Any:
        if not any(map(self._is_unknown, bounds)) or len(bounds) > 2 or "step" in kwargs:
            return NotImplemented
        number, call = self._numbers.shapes.number, self._recorder.call
        start, stop = map(self.integer, (0, *bounds)[-2:])
        counted = call(torch.arange, number(stop - start), **kwargs)
        return counted if start == 0 else call(torch.add, counted, number(start))

    def _squeeze(self, input: Tensor, dim: Any = None) -> Any:
        dims = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
        for size in (self._size(input, d) for d in dims if input.ndim):
            self._recorder.scope.require(
                sympy.Ne(size, 1) if self._numbers.is_data(size) else sympy.true
            )
        return NotImplemented

    def _logsumexp(self, *args: Any, **kwargs: Any) -> Any:
        """Dynamo can trace it only over a slice that is known not to be empty."""
        is_top = self._recorder.scope is self._recorder.top
        return self._needs_elements(args[0]) if is_top else NotImplemented

    def _needs_elements(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Eager raises an error for the maximum of nothing."""
        dim = kwargs.get("dim", args[0] if args else None)
        if not isinstance(dim, Tensor) and "other" not in kwargs and input.ndim:
            dims = [dim] if isinstance(dim, int) else dim or range(input.ndim)
            sizes = (self._size(input, d) for d in dims)
            self._recorder.scope.require(*(n >= 1 for n in sizes if self._numbers.is_data(n)))
        return NotImplemented


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


def _is_all(index: Any) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def _dims_of(index: Any) -> int:
    """How many of a tensor's dimensions one index takes."""
    if index is None or index is ... or isinstance(index, bool):
        return 0
    return index.ndim if _is_mask(index) else 1
