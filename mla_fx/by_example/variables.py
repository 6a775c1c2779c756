"""The Python variables of a frame that loops: what one iteration leaves to the next."""

import ctypes
import dis
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from mla_fx.by_example.guards import MISSING
from mla_fx.by_example.sandbox import contents
from mla_fx.by_example.signals import Site, Unroll

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_ENDS = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
)
# With only these between a comprehension and a call, the call gets the whole list.
_HANDS_ON = ("LOAD_", "STORE_FAST", "END_FOR", "POP_", "SWAP", "KW_NAMES", "PRECALL", "PUSH_NULL")


class Gone:
    """In the place of what a rolled loop has not worked out. Any use unrolls the loop."""

    def __init__(self, site: Site, what: str) -> None:
        self.site, self._what = site, what

    def refuse(self, *args: Any) -> Any:
        raise Unroll(self._what, self.site)

    __getattr__ = __bool__ = __len__ = __iter__ = __getitem__ = __index__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = refuse
    __repr__ = __hash__ = refuse


class Collector(Gone):
    """In the place of a list that a rolled loop appends to."""

    kind = list

    def __init__(self, site: Site, append: Callable[["Collector", Any], None]) -> None:
        super().__init__(site, "its list of results is used for more than one `cat` or `stack`")
        self._append, self._is_used = append, False
        self.tested: set[int] | None = None  # once its loop has ended: where to note a truth test
        self.replaces: tuple[str, list[Any]] | None = None

    def append(self, item: Any) -> None:
        self._is_used = True
        self._append(self, item)

    def put_back_if_unused(self, frame: types.FrameType) -> None:
        if self.replaces and not self._is_used:
            self.replaces[1].clear()
            assign(frame, *self.replaces)

    def extend(self, items: Any) -> None:
        for item in items:
            self.append(item)

    def __iadd__(self, items: Any) -> "Collector":  # type: ignore[misc]
        self.extend(items)
        return self

    def __bool__(self) -> bool:
        """That something is appended becomes a condition."""
        if self.tested is None:
            return self.refuse()
        self.tested.add(id(self))
        return True


def lists(frame: types.FrameType, site: Site, append: Callable[..., None]) -> list[Collector]:
    """Puts a collector in the place of each empty list."""
    found = []
    for name, value in live(frame).items():
        if type(value) is list and not value:
            found.append(collector := Collector(site, append))
            collector.replaces = name, value
            value.append(Gone(site, "its list of results has a second name"))
            assign(frame, name, collector)
    return found


def in_place_of(old: list[Any], frame: types.FrameType, collector: Collector) -> Collector:
    for name in [name for name, value in frame.f_locals.items() if value is old]:
        assign(frame, name, collector)
    return collector


def _running(frame: types.FrameType) -> int:
    """The offset of its instruction. Python 3.12 may point past it, and 3.10 at its prefix."""
    code, offset = frame.f_code.co_code, frame.f_lasti
    while dis.opname[code[offset]] == "CACHE":
        offset -= 2
    while code[offset] == dis.EXTENDED_ARG:
        offset += 2
    return offset


def site_of(frame: types.FrameType) -> Site | None:
    """The `for` statement that is asking for its next element, if that is who asks."""
    code, offset = frame.f_code, _running(frame)
    is_for = dis.opname[code.co_code[offset]] == "FOR_ITER"
    return (code, offset) if is_for and not code.co_flags & _SUSPENDS else None


def live(frame: types.FrameType) -> dict[str, Any]:
    """The variables that later iterations, or the code after the loop, may read."""
    names = _live_at(frame.f_code, _running(frame))
    return {name: frame.f_locals.get(name, MISSING) for name in sorted(names)}


@functools.lru_cache(maxsize=256)
def _live_at(code: types.CodeType, offset: int) -> set[str]:
    """Dynamo's own analysis counts every variable that a body with a branch assigns."""
    instructions = list(dis.get_instructions(code))
    numbers = {instruction.offset: n for n, instruction in enumerate(instructions)}

    def is_read(name: str) -> bool:
        seen, pending = set(), [numbers[offset]]
        while pending:
            if (n := pending.pop()) in seen:
                continue
            seen.add(n)
            instruction = instructions[n]
            if (use := _use_of(name, instruction)) == "STORE":
                continue
            if use is not None:
                return True
            if instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
                pending.append(numbers[instruction.argval])
            pending += [] if instruction.opname in _ENDS else [n + 1]
        return False

    return set(filter(is_read, {*code.co_varnames, *code.co_cellvars, *code.co_freevars} - {".0"}))


def _use_of(name: str, instruction: dis.Instruction) -> str | None:
    if instruction.opcode not in (*dis.haslocal, *dis.hasfree):
        return None
    # From Python 3.13, one instruction may do two things, as STORE_FAST_LOAD_FAST does.
    names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    uses = re.findall("LOAD|STORE|DELETE", instruction.opname)
    return next((use for use, n in zip(uses, names, strict=False) if n == name), None)


def assign(frame: types.FrameType, name: str, value: Any) -> None:
    """As a debugger does."""
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def state(value: Any) -> list[Any]:
    """The value and all within it. If these are the same objects later, nothing has changed."""
    found, seen, pending = [], set(), [value]
    while pending:
        found.append(value := pending.pop())
        if id(value) not in seen:
            seen.add(id(value))
            pending += _parts(value)
    return found


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, list | tuple | dict | set):
        return contents(value)
    if kind is types.FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    if kind is types.CellType:
        return [] if value == types.CellType() else [value.cell_contents]
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [value.__self__]
    if issubclass(kind, Iterator):
        raise Unroll("an iterator lives on from one iteration to the next")
    return []


def comprehension_end(frame: types.FrameType) -> tuple[types.FrameType, int] | None:
    """If the loop is a comprehension's: the frame that gets its result, and at which offset."""
    instructions = list(dis.get_instructions(frame.f_code))
    loop = next(i for i in instructions if i.offset == _running(frame))
    body = [i for i in instructions if loop.offset < i.offset < loop.argval]
    adds = [i.opname for i in body if i.opname in ("LIST_APPEND", "SET_ADD", "MAP_ADD")]
    is_inlined = bool(adds) and body[-1].opname.startswith("JUMP") and body[-2].opname in adds
    if not frame.f_code.co_name.endswith("comp>") and not is_inlined:
        return None
    if adds != ["LIST_APPEND"] or sum(i.opname == "FOR_ITER" for i in body):
        raise Unroll("it builds a set, a dict or a nested list")
    owner: Any = frame.f_back
    return (
        (owner, owner.f_lasti + 1) if frame.f_code.co_name == "<listcomp>" else (frame, loop.argval)
    )


def is_handed_on(start: tuple[types.FrameType, int], frame: types.FrameType) -> bool:
    """Whether nothing can have touched a comprehension's list before the call that now runs."""
    between = [
        i for i in dis.get_instructions(frame.f_code) if start[1] <= i.offset <= frame.f_lasti
    ]
    names = [i.opname for i in between]
    while names and names[0] == "CALL" and sys.version_info < (3, 12):
        names.pop(0)  # of the comprehension itself
    return frame is start[0] and bool(names) and all(n.startswith(_HANDS_ON) for n in names[:-1])
