"""Runs the user's own bytecode where it can reach nothing unseen.

Whatever the code takes from outside (arguments, globals, closures, attributes) passes through
`enter`, which guards on it and hands over a stand-in. What is not known to be pure cannot be
called. So a trace has no side effect, and holds for each call that passes its guards.
"""

import builtins
import dis
import enum
import functools
import inspect
import math
import numbers
import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from mla_fx.by_example.guards import MISSING, Guards
from mla_fx.by_example.signals import Untraceable
from mla_fx.torch_internals import tracing

_CONSTANTS = (
    *(type(None), type(...), str, bytes, numbers.Number, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
_PURE = (
    *(abs, all, any, bool, dict, divmod, getattr, hasattr, list, pow, reversed, round, slice),
    *(sorted, str, tuple, torch.device, torch.finfo, torch.iinfo, torch.Size, torch.no_grad),
    *(torch.get_default_dtype, torch.is_tensor, operator.index),
)
_SEQUENCES, _MAPPINGS = (list, tuple, torch.Size), (dict, OrderedDict)
_PLAIN_GETTERS = (object, types.ModuleType, types.SimpleNamespace, torch.nn.Module, type)
_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR")


class Sandbox:
    def __init__(
        self, tensor: Callable[[torch.Tensor, int], torch.Tensor], stand_ins: Mapping[Any, Any]
    ) -> None:
        """`tensor` makes the stand-in for the tensor at a place."""
        self.guards = Guards()
        self._tensor = tensor
        self._stand_ins: dict[int, Any] = {id(f): f for f in _PURE}
        self._stand_ins |= {id(f): g for f, g in stand_ins.items()}
        self._seen: dict[int, tuple[Any, int, Any]] = {}  # the object, its place, its stand-in
        self._copies: list[tuple[Any, list[Any]]] = []

    def enter(self, owner: Any, parent: int, fetch: Callable[[Any], Any]) -> Any:
        """The stand-in for `fetch(owner)`, where `owner` lies at the place `parent`."""
        value, place = fetch(owner), self.guards.add(parent, fetch)
        kind = type(value)
        if isinstance(value, _CONSTANTS):
            self.guards.require(place, lambda x: x is value or _is_equal(x, value))
            return value
        if value is MISSING or id(value) in self._stand_ins or _is_pure(value):
            self.guards.require(place, lambda x: x is value)
            return self._stand_ins.get(id(value), value)
        if id(value) in self._seen and not isinstance(value, tuple):
            self.guards.relate(place, self._seen[id(value)][1], operator.is_)
            return self._seen[id(value)][2]
        self.guards.require(place, lambda x: type(x) is kind)
        if kind is types.FunctionType:
            return self._function(value, place)
        stand_in = self._stand_in(value, place)
        self._seen[id(value)] = value, place, stand_in
        return stand_in

    def _stand_in(self, value: Any, place: int) -> Any:
        kind = type(value)

        def part(name: str) -> Any:
            return self.enter(value, place, operator.attrgetter(name))

        if isinstance(value, torch.Tensor):
            self.guards.require_distinct(place)
            return self._tensor(value, place)
        if kind in (*_SEQUENCES, *_MAPPINGS) or _is_named_tuple(kind):
            return self._container(value, place)
        if kind is types.MethodType:
            return types.MethodType(part("__func__"), part("__self__"))
        if kind is functools.partial:
            return functools.partial(part("func"), *part("args"), **part("keywords"))
        if isinstance(value, type | types.ModuleType):
            self.guards.require(place, lambda x: x is value)
        return Watched(self, value, place)

    def _container(self, value: Any, place: int) -> Any:
        kind, count = type(value), len(value)
        if kind in _MAPPINGS:
            keys = list(value)
            if not all(isinstance(key, _CONSTANTS) for key in keys):
                return Watched(self, value, place)
            self.guards.require(place, lambda x: list(x) == keys)
            copy = kind((key, self.enter(value, place, operator.itemgetter(key))) for key in keys)
        else:
            self.guards.require(place, lambda x: len(x) == count)
            items = [self.enter(value, place, operator.itemgetter(n)) for n in range(count)]
            copy = kind._make(items) if _is_named_tuple(kind) else kind(items)
        if not isinstance(copy, tuple):
            self._copies.append((copy, contents(copy)))
        return copy

    def _function(self, function: Any, place: int) -> Any:
        code = function.__code__
        self.guards.require(place, lambda x: x.__code__ is code)
        decorator = tracing.grad_decorator(function)
        if type(decorator) in (torch.no_grad, torch.inference_mode):
            self.guards.require(place, lambda x: x is function)
            kind, mode = type(decorator), getattr(decorator, "mode", None)
            context = kind() if mode is None else self._stand_ins[id(kind)](mode)
            return context(self.enter(function, place, operator.attrgetter("__wrapped__")))
        if (cause := _why_impure(code)) is not None:
            return functools.partial(_refuse, f"`{code.co_name}` {cause}")
        cells = tuple(types.CellType() for _ in code.co_freevars)
        copy = types.FunctionType(code, _Globals(self, function, place), closure=cells)
        self._seen[id(function)] = function, place, copy  # first, for one that calls itself
        for n, cell in enumerate(cells):
            if (value := self.enter(function, place, _cell_reader(n))) is not MISSING:
                cell.cell_contents = value
        for name in ("__defaults__", "__kwdefaults__"):
            setattr(copy, name, self.enter(function, place, operator.attrgetter(name)))
        return copy

    def attribute(self, owner: Any, place: int, name: str) -> Any:
        kind = type(owner)
        hooks = (c for c in kind.__mro__ if {"__getattr__", "__getattribute__"} & vars(c).keys())
        if any(c not in _PLAIN_GETTERS for c in hooks):
            raise Untraceable(f"it uses `{name}` of a {kind.__name__}")
        defined = inspect.getattr_static(kind, name, None)
        if isinstance(defined, property):
            getter = self.enter(owner, place, lambda x: getattr(type(x), name).fget)
            return getter(self._seen[id(owner)][2])
        if isinstance(defined, functools.cached_property) and name not in vars(owner):
            raise Untraceable(f"it fills the cached property `{name}`")
        if (value := self.enter(owner, place, lambda x: getattr(x, name, MISSING))) is MISSING:
            raise AttributeError(name)
        return value

    def module(self, name: str, _: Any, __: Any, parts: Any, level: int) -> Any:
        """`__import__`, of what is already loaded."""
        if level or name not in sys.modules:
            raise Untraceable(f"it imports `{name}`")
        name = name if parts else name.partition(".")[0]
        return self.enter(None, 0, lambda _: sys.modules.get(name))

    def require_no_changes(self) -> None:
        for copy, before in self._copies:
            if not is_unchanged(contents(copy), before):
                raise Untraceable(f"it changes a {type(copy).__name__} that outlives the call")

    def owns(self, container: Any) -> bool:
        return any(container is copy for copy, _ in self._copies)


def is_traced(frame: types.FrameType) -> bool:
    return isinstance(frame.f_globals, _Globals)


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: Sandbox, function: Any, place: int) -> None:
        super().__init__(__builtins__={"__import__": sandbox.module})
        self._enter = functools.partial(sandbox.enter, function, place)

    def __missing__(self, name: str) -> Any:
        builtin = getattr(builtins, name, MISSING)
        if (value := self._enter(lambda f: f.__globals__.get(name, builtin))) is MISSING:
            raise NameError(name)
        self[name] = value
        return value


class Alternative:
    """`A | B`, in an annotation or for `isinstance`."""

    def __or__(self, other: Any) -> Any:
        return _Alternatives((self, other))

    __ror__ = __or__


class _Alternatives(Alternative, tuple[Any, ...]):
    pass


class Watched(Alternative):
    """Any other object. Its attributes can be read, and its methods in Python can be called."""

    def __init__(self, sandbox: Sandbox, watched: Any, place: int) -> None:
        self._sandbox, self._watched, self._place = sandbox, watched, place
        self._found: dict[str, Any] = {}

    def __getattribute__(self, name: str) -> Any:
        """The traced code sees none of this class's own attributes."""
        is_theirs = is_traced(sys._getframe(1))
        return Watched._attribute(self, name) if is_theirs else object.__getattribute__(self, name)

    def _attribute(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = self._sandbox.attribute(self._watched, self._place, name)
        return self._found[name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        watched = self._watched
        if type(watched).__call__ is not torch.nn.Module.__call__:
            return self._special("__call__", *args, **kwargs)
        if tracing.has_hooks(watched):
            raise Untraceable(f"a {type(watched).__name__} has forward hooks")
        self._sandbox.guards.require(self._place, lambda x: not tracing.has_hooks(x))
        return self._attribute("forward")(*args, **kwargs)

    def __bool__(self) -> bool:
        if hasattr(type(self._watched), "__bool__"):
            return self._special("__bool__")
        return not hasattr(type(self._watched), "__len__") or len(self) > 0  # type: ignore[arg-type]

    def _special(self, name: str, *args: Any, **kwargs: Any) -> Any:
        watched = self._watched
        if name == "__getitem__" and type(watched).__module__ == "typing":
            return self  # an annotation
        if not inspect.isfunction(getattr(type(watched), name, None)):
            called = getattr(watched, "__name__", None) if name == "__call__" else None
            what = f"calls `{called}`" if called else f"uses `{name}` of a {type(watched).__name__}"
            raise Untraceable(f"it {what}")
        method = self._sandbox.enter(watched, self._place, lambda x: getattr(type(x), name))
        return method(self, *args, **kwargs)


for _name in ("len", "iter", "getitem", "contains", "eq", "ne", "hash", "repr", "str", "format"):
    setattr(Watched, f"__{_name}__", functools.partialmethod(Watched._special, f"__{_name}__"))


def contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def is_unchanged(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _is_equal(a: Any, b: Any) -> bool:
    """0.0 is not -0.0, and NaN is NaN."""
    return type(a) is type(b) and (repr(a) == repr(b) if isinstance(b, float) else bool(a == b))


def _is_named_tuple(kind: Any) -> bool:
    """One without methods or properties of its own, which would run outside the sandbox."""
    if not (isinstance(kind, type) and kind.__bases__ == (tuple,) and hasattr(kind, "_fields")):
        return False
    return all(name.startswith("_") or name in kind._fields for name in vars(kind))


def _is_pure(value: Any) -> bool:
    is_math = isinstance(value, types.BuiltinFunctionType) and value.__self__ is math
    return is_math or _is_named_tuple(value) or tracing.is_tensor_function(value)


def _cell_reader(n: int) -> Callable[[Any], Any]:
    def read(function: Any) -> Any:
        try:
            return function.__closure__[n].cell_contents
        except ValueError:  # not assigned yet
            return MISSING

    return read


def _refuse(cause: str, *args: Any, **kwargs: Any) -> None:
    raise Untraceable(cause)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=256)
def _why_impure(function: types.CodeType) -> str | None:
    for code in _codes(function):
        instructions = list(dis.get_instructions(code))
        for this, following in zip(instructions, instructions[1:], strict=False):  # noqa: RUF007
            is_outer = this.opname.endswith("_DEREF") and this.argval in code.co_freevars
            if this.opname in _STORES or (is_outer and not this.opname.startswith("LOAD")):
                return f"assigns to `{this.argval}`"
            # It might catch an error that only a stand-in raises.
            is_bare = (this.opname, following.opname) == ("PUSH_EXC_INFO", "POP_TOP")
            if is_bare or this.opname.endswith(("EXC_MATCH", "EG_MATCH")):
                return "catches exceptions"
    return None
