"""Writes down the tensor calls of the traced code, and runs them on fake tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mla_fx.algebra.facts import SYMBOLIC
from mla_fx.by_example import steps
from mla_fx.by_example.numbers import Numbers, expr_of
from mla_fx.by_example.signals import Unroll, Untraceable, current_line
from mla_fx.by_example.steps import Scope, Step, mapped, storage, tensors_in
from mla_fx.torch_internals import tracing

# Each read outside a rolled loop costs compile time, as it does under `torch.compile`.
MOST_READS, _MOST_READS_IN_A_BODY = 128, 24

_SIZES = {"shape", "size", "numel", "nelement"}
_PROPERTIES = {
    *("dtype", "device", "layout", "ndim", "dim", "ndimension", "itemsize", "element_size"),
    *("is_cuda", "is_cpu", "is_floating_point", "is_complex", "is_contiguous", "result_type"),
    *("promote_types", "requires_grad", "_set_grad_enabled"),
}
_ON_NUMBERS = {"sym_int", "sym_float", "sym_min", "sym_max", "sym_not", "sym_ite"}
_TAKE_SIZES = {
    *("zeros", "ones", "empty", "full", "arange", "new_zeros", "new_ones", "new_empty"),
    *("new_full", "expand", "broadcast_to", "expand_over_tokens"),
}
_FIXED_BY_STRIDES = {"as_strided", "as_strided_", "set_", "resize_", "requires_grad_"}


class Made(NamedTuple):
    step: Step | None  # None for an input
    scope: Scope


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


class Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.numbers = Numbers()
        self.top = self.scope = Scope()
        self.made: dict[int, Made] = {}  # by the identity of the fake tensor
        self.written: set[StorageWeakRef] = set()
        self.items: dict[sympy.Symbol, Scope] = {}
        self.indices: set[sympy.Symbol] = set()  # of the rolled loops
        self.handlers: dict[str, Callable[..., Any]] = {}  # for the calls that depend on data
        self.objection: Untraceable | None = None  # to going on; it counts once data is read
        self.interruption: Untraceable | None = None  # from where it could not be raised
        self.reads_data = False
        self._modes = tracing.function_modes()
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        was, self._is_paused = self._is_paused, is_paused
        try:
            yield
        finally:
            self._is_paused = was

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Within a handler, for which PyTorch has taken the mode off its stack."""
        with self, self.paused(False):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        if self._is_paused or name in _PROPERTIES or name in _ON_NUMBERS:
            return func(*args, **kwargs)
        if tracing.function_modes() != self._modes:
            raise Untraceable("it changes the default device")
        with self.paused():
            self.check(args, kwargs)
            if name in _SIZES:
                return self.numbers.shown(func(*args, **kwargs))
            result = NotImplemented
            if name in self.handlers:
                result = self.handlers[name](*args, **kwargs)
            return self.call(func, *args, **kwargs) if result is NotImplemented else result

    def check(self, *arguments: Any) -> None:
        if self.interruption:
            raise self.interruption
        for tensor in tensors_in(arguments):
            if id(tensor) not in self.made:
                raise Untraceable("it uses a tensor from where no guard can follow")
            if self.made[id(tensor)].scope not in (self.top, self.scope):
                raise Untraceable("a tensor of one iteration outlives it")
            if tensor.requires_grad and torch.is_grad_enabled():
                self.object("it records gradients; call it under torch.no_grad()")

    def object(self, cause: str) -> None:
        self.objection = self.objection or Untraceable(cause)
        if self.reads_data:
            raise self.objection

    def call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name, numbers = name_of(func), self.numbers
        own = mapped((args, kwargs), lambda x: expr_of(x) if isinstance(x, SYMBOLIC) else x)

        def for_torch(value: Any, is_size: bool) -> Any:
            def convert(x: Any) -> Any:
                is_number = isinstance(x, sympy.Basic)
                return numbers.for_torch(self.scope, x, is_size) if is_number else x

            return mapped(value, convert)

        fill = len(args) - 1 if name.endswith("full") and "fill_value" not in kwargs else None
        theirs = (
            tuple(for_torch(x, name in _TAKE_SIZES and n != fill) for n, x in enumerate(own[0])),
            {key: for_torch(x, key == "size") for key, x in own[1].items()},
        )
        replay = steps.Replay(numbers.symbols(self.scope))
        replay.values = {id(tensor): tensor for tensor in tensors_in(theirs)}
        given, named = replay.resolved(theirs)
        with tracing.faking(numbers.mode), tracing.Effects() as effects:
            result = func(*given, **named)
        is_tensors = all(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
        if not (is_tensors or name == "__setitem__") or name in _FIXED_BY_STRIDES:
            raise Untraceable(f"it calls `{name}`")
        if effects.reads_data:
            raise Untraceable(f"a tensor's values decide what `{name}` does")
        if effects.reshapes_in_place and name != "tensor":
            raise Untraceable(f"`{name}` changes a tensor's shape in place")
        if effects.is_random:
            self.object("it draws random numbers")
        kept = own if self.scope is self.top else theirs
        step = self.add(func, kept[0], kept[1], result)
        step.writes = frozenset(map(storage, effects.written))
        self.written |= step.writes
        return result

    def add(self, target: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Step:
        self.scope.steps.append(step := Step(target, args, kwargs, result, current_line()))
        for tensor in tensors_in(result):
            self.adopt(tensor, Made(step, self.scope))
        return step

    def adopt(self, fake: Tensor, made: Made) -> None:
        self.made.setdefault(id(fake), made)
        vars(fake)["tolist"] = functools.partial(Tensor.tolist, fake)  # a fake's own has a loop

    def once(self, tensor: Tensor, what: Any, read: Callable[[], Any], is_view: bool) -> Any:
        """Equal reads give one result, so that equal bounds are seen to be equal."""
        writes = 0 if is_view else sum(storage(tensor) in s.writes for s in self._all_steps())
        key = id(tensor), what, writes
        if key not in self.scope.known:
            self.scope.known[key] = read()
        return self.scope.known[key]

    def _all_steps(self) -> list[Step]:
        return self.top.steps + (self.scope.steps if self.scope is not self.top else [])

    def item(self, tensor: Tensor) -> sympy.Symbol:
        return self.once(tensor, "item", functools.partial(self._item, tensor), is_view=False)

    def _item(self, tensor: Tensor) -> sympy.Symbol:
        self.reads_data = True
        if self.objection:
            raise self.objection
        if tensor.numel() != 1 or tensor.is_complex():
            raise Untraceable("it reads a tensor that is not one real number")
        reads = sum(scope is self.scope for scope in self.items.values())
        if self.scope is not self.top and reads >= _MOST_READS_IN_A_BODY:
            raise Unroll("one iteration reads too many numbers")
        if reads >= MOST_READS:
            raise Untraceable(f"it reads more than {MOST_READS} numbers one by one")
        symbol = self.numbers.shapes.unknown()
        if tensor.is_floating_point():
            symbol = sympy.Symbol(f"{symbol}f")
        self.items[symbol] = self.scope
        self.add(steps.item, (tensor,), {}, symbol)
        return symbol

    @contextlib.contextmanager
    def within(self, other: Scope) -> Iterator[None]:
        scope, self.scope = self.scope, other
        try:
            yield
        finally:
            self.scope = scope
