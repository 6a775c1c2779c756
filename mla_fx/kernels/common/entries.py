"""Finds the C function under Triton's launcher, whose Python takes longer than the launch."""

import copy
import types
from collections.abc import Callable
from typing import Any, NamedTuple

_HEAD = 2, 3, 1, 5  # a grid and a stream, for calls that go nowhere


class Entry(NamedTuple):
    """`launch` takes the grid, the stream, `fixed`, and the kernel's arguments."""

    launch: Callable[..., None]
    fixed: tuple
    takes_a_tuple: bool = False

    def encoded(self, last: tuple) -> tuple["Entry", tuple]:
        """An entry, and what it takes for `last`: all of a kernel's arguments but the first.

        For a kernel with tensor descriptors, `launch` is a closure that encodes them and calls on.
        A copy of it that returns what it would pass on does so once and for all.
        """
        wrapper = self.launch
        if not isinstance(wrapper, types.FunctionType):
            return self, last
        cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
        if "launcher" not in cells:
            return self, last
        inner = self._replace(launch=cells["launcher"].cell_contents)
        cells["launcher"] = types.CellType(lambda *passed: passed)
        encode = types.FunctionType(
            wrapper.__code__, wrapper.__globals__, closure=(*cells.values(),)
        )
        if self.takes_a_tuple:
            return inner, tuple(encode(*_HEAD, *self.fixed, (None, *last))[-1][1:])
        return inner, encode(*_HEAD, *self.fixed, None, *last)[len(_HEAD + self.fixed) + 1 :]


def entry_of(launcher: Any, function: int, metadata: Any) -> Entry:
    """Past the launcher's own Python, where that only adds constant arguments.

    Their order changes between releases, so it is read from a call that goes nowhere.
    """
    whole = Entry(launcher, (function, metadata, None, None, None))
    varies = "global_scratch_size", "profile_scratch_size", "gsan_enabled"
    if not hasattr(launcher, "launch") or any(getattr(launcher, name, 0) for name in varies):
        return whole
    passed: list[Any] = []
    args, dry = (object(), object()), copy.copy(launcher)
    dry.launch = lambda *given: passed.extend(given)
    dry(*_HEAD, *whole.fixed, *args)
    if tuple(passed[:4]) == _HEAD and tuple(passed[-2:]) == args:
        return Entry(launcher.launch, tuple(passed[4:-2]))
    if tuple(passed[:4]) == _HEAD and passed[-1] == args:
        return Entry(launcher.launch, tuple(passed[4:-1]), takes_a_tuple=True)
    return whole
