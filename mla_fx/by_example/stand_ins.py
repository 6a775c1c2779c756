"""The builtins and sequences of the traced code. Python's own would force a number's value."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mla_fx.by_example.loops import Loops
from mla_fx.by_example.numbers import expr_of
from mla_fx.by_example.recorder import Recorder
from mla_fx.by_example.sandbox import Alternative, Watched
from mla_fx.by_example.signals import Untraceable
from mla_fx.by_example.variables import Collector, Gone

_JOINS = (torch.cat, torch.concat, torch.concatenate, torch.stack)


class Lazy:
    """A sequence whose length, and the index of an element, may be symbolic."""

    def __init__(self, loops: Loops, length: Any, get: Callable[[Any], Any], kind: type) -> None:
        self.loops, self.length, self.get, self.kind = loops, length, get, kind
        self._is_spent = False

    def __iter__(self) -> Iterator[Any]:
        if self._is_spent:
            raise Untraceable("it runs through one iterator twice")
        self._is_spent = issubclass(self.kind, Iterator)
        return self.loops.iterate(self.length, self.get)

    def __len__(self) -> int:
        return int(self.length)

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def __eq__(self, other: object) -> bool:
        raise Untraceable(f"it compares a {self.kind.__name__} of a tensor's values")

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            start, stop = self.bounds(index)
            return Lazy(self.loops, stop - start, lambda n: self.get(start + n), self.kind)
        index = index + self.length if type(index) is int and index < 0 else index
        self.loops.require((index >= 0) & (index < self.length))
        return self.get(index)

    def bounds(self, cut: slice) -> tuple[Any, Any]:
        if cut.step is not None:
            raise Untraceable("it slices a tensor's values with a step")
        start, stop = cut.start or 0, self.length if cut.stop is None else cut.stop
        start, stop = (n + self.length if type(n) is int and n < 0 else n for n in (start, stop))
        self.loops.require((start >= 0) & (start <= stop) & (stop <= self.length))
        return start, stop


class Values(Lazy):
    """`tensor.tolist()`."""

    def __init__(self, loops: Loops, tensor: Tensor) -> None:
        super().__init__(loops, tensor.shape[0], lambda n: tensor[n].tolist(), list)
        self.tensor = tensor

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Values(self.loops, self.tensor[slice(*self.bounds(index))])
        return super().__getitem__(index)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """PyTorch's parser then lets it pass, on to the recorder."""
        raise Untraceable(f"it passes a tensor's values to `{func.__name__}`")


class _Converter(Alternative):
    """`int` or `float`."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __call__(self, value: Any = 0, *args: Any) -> Any:
        value = value.item() if isinstance(value, Tensor) else value
        if self.kind is int and isinstance(value, torch.SymInt | torch.SymFloat):
            return torch.sym_int(value)
        return self.kind(value, *args)


class StandIns:
    def __init__(self, recorder: Recorder, loops: Loops) -> None:
        self._recorder, self._loops = recorder, loops
        self.needs_inference_mode = False
        handlers: dict[str, Any] = {
            "tolist": self._tolist,
            "unbind": self._unbind,
            "split": self._split,
        }
        handlers |= {"tensor_split": self._tensor_split, "split_with_sizes": self._split}
        recorder.handlers |= {name: self._as_code(f) for name, f in handlers.items()}
        self.table: dict[Any, Any] = {
            int: _Converter(int),
            float: _Converter(float),
            len: _length,
            sum: _sum,
            isinstance: _is_instance,
            min: functools.partial(_extreme, min, torch.sym_min),
            max: functools.partial(_extreme, max, torch.sym_max),
            range: self._range,
            zip: self._zip,
            enumerate: self._enumerate,
            iter: lambda sequence: iter(_unrolled(sequence)),
            itertools.pairwise: self._pairwise,
            torch.inference_mode: self._inference_mode,
            torch._check: _check,
            **{join: functools.partial(self._join, join) for join in _JOINS},
        }

    def _as_code(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        """Its tensor calls are recorded, as the traced code's are."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with self._recorder.resumed():
                return handler(*args, **kwargs)

        return run

    def _inference_mode(self, mode: bool = True) -> Any:
        if mode is not True:
            raise Untraceable("it leaves inference mode")
        self.needs_inference_mode = True
        return torch.no_grad()

    def _lazy(self, sequence: Any) -> Lazy | None:
        if isinstance(sequence, Tensor):
            return self._unbind(sequence)
        is_lazy = isinstance(sequence, Lazy) and not issubclass(sequence.kind, Iterator)
        return sequence if is_lazy else None

    def _range(self, *bounds: Any) -> Lazy:
        given = [n.item() if isinstance(n, Tensor) else n for n in bounds]
        if not all(isinstance(n, int | torch.SymInt) for n in given) or not 0 < len(given) < 4:
            raise TypeError("range takes up to three integers")
        start, stop, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
        step = int(step)
        count = stop - start if step == 1 else -((start - stop) // step)
        if not self._recorder.numbers.is_data(expr_of(count)) and count < 0:
            count = 0
        return Lazy(self._loops, count, lambda n: start + n * step, range)

    def _zip(self, *sequences: Any, strict: bool = False) -> Any:
        parts: list[Any] = [self._lazy(sequence) for sequence in sequences]
        if not parts or any(part is None for part in parts):
            return zip(*map(_unrolled, sequences), strict=strict)
        lengths = [part.length for part in parts]
        if strict and any(length != lengths[0] for length in lengths):
            raise ValueError("zip() has arguments of different lengths")
        return Lazy(self._loops, min(lengths), lambda n: tuple(p.get(n) for p in parts), zip)

    def _enumerate(self, sequence: Any, start: int = 0) -> Any:
        lazy = sequence if isinstance(sequence, Lazy) else self._lazy(sequence)
        if lazy is None:
            return enumerate(sequence, start)
        iter(lazy)  # which spends an iterator
        return Lazy(self._loops, lazy.length, lambda n: (start + n, lazy.get(n)), enumerate)

    def _pairwise(self, sequence: Any) -> Any:
        lazy = self._lazy(sequence)
        return (
            itertools.pairwise(_unrolled(sequence))
            if lazy is None
            else self._zip(lazy[:-1], lazy[1:])
        )

    def _tolist(self, tensor: Tensor) -> Any:
        return Values(self._loops, tensor.clone()) if tensor.ndim else tensor.item()

    def _unbind(self, input: Tensor, dim: int = 0) -> Lazy:
        return Lazy(self._loops, input.shape[dim], lambda n: input.select(dim, n), tuple)

    def _tensor_split(self, input: Tensor, indices: Any, dim: int = 0) -> Any:
        if isinstance(indices, Values):
            indices = indices.tensor
        elif not (isinstance(indices, Tensor) and indices.ndim == 1 and indices.is_cpu):
            return NotImplemented
        first, last = (indices.new_full([1], n) for n in (0, input.shape[dim]))
        return self._pieces(input, dim, torch.cat([first, indices, last]))

    def _split(self, tensor: Tensor, sizes: Any = None, dim: int = 0, **others: Any) -> Any:
        if not isinstance(sizes, Values):
            return NotImplemented
        counts = sizes.tensor
        is_whole = (counts >= 0).all() & (counts.sum() == tensor.shape[dim])
        self._loops.require(is_whole.item())
        return self._pieces(tensor, dim, torch.cat([counts.new_zeros(1), counts]).cumsum(0))

    def _pieces(self, tensor: Tensor, dim: int, bounds: Tensor) -> Lazy:
        def piece(n: Any) -> Tensor:
            cut = slice(bounds[n].item(), bounds[n + 1].item())
            return tensor[(slice(None),) * (dim % tensor.ndim) + (cut,)]

        return Lazy(self._loops, bounds.shape[0] - 1, piece, tuple)

    def _join(self, join: Any, tensors: Any, dim: int = 0, **kwargs: Any) -> Tensor:
        collector = self._loops.collector_for(tensors, sys._getframe(1))
        if collector is None or kwargs:
            return join(_unrolled(tensors), dim, **kwargs)
        with self._recorder.paused():
            return self._loops.join(collector, dim, stacks=join is torch.stack)


def _unrolled(sequence: Any) -> Any:
    """For one of Python's iterators, whose own state a rolled loop would not see."""
    return list(sequence) if isinstance(sequence, Lazy | Tensor) else sequence


def _length(sequence: Any) -> Any:
    if isinstance(sequence, Tensor):
        return sequence.shape[0]
    if isinstance(sequence, list) and any(isinstance(item, Gone) for item in sequence):
        sequence[0].refuse()
    if isinstance(sequence, Lazy):
        return torch.sym_max(sequence.length, 0) if sequence.kind is range else sequence.length
    return len(sequence)


def _are_integers(sequence: Any) -> bool:
    is_vector = isinstance(sequence, Values) and sequence.tensor.ndim == 1
    return is_vector and not sequence.tensor.is_floating_point()


def _sum(sequence: Any, start: Any = 0) -> Any:
    return start + sequence.tensor.sum().item() if _are_integers(sequence) else sum(sequence, start)


def _extreme(builtin: Any, symbolic: Any, *args: Any, **kwargs: Any) -> Any:
    """Of integers it is no branch."""
    if len(args) > 1 and not kwargs and all(type(n) in (int, torch.SymInt) for n in args):
        return functools.reduce(symbolic, args)
    if len(args) == 1 and not kwargs and _are_integers(args[0]):
        return getattr(args[0].tensor, builtin.__name__)().item()
    return builtin(*args, **kwargs)


def _check(condition: Any, message: Any = None) -> None:
    if not condition:
        raise RuntimeError("torch._check failed")


def _is_instance(value: Any, kinds: Any) -> bool:
    if isinstance(kinds, tuple):
        return any(_is_instance(value, kind) for kind in kinds)
    if kinds is None:
        return value is None
    if isinstance(kinds, _Converter):
        kinds = kinds.kind
    elif isinstance(kinds, Watched):
        kinds = kinds._watched
    kind = {torch.SymInt: int, torch.SymBool: bool, torch.SymFloat: float}.get(type(value))
    if isinstance(value, Watched):
        kind = type(value._watched)
    elif isinstance(value, Lazy | Collector):
        kind = value.kind
    elif isinstance(value, Tensor) and kinds is not Tensor and issubclass(kinds, Tensor):
        raise Untraceable("it asks for a tensor's class")
    return issubclass(kind, kinds) if kind else isinstance(value, kinds)
