"""How a trace ends early. None of these is an `Exception`, which the traced code might catch."""

import contextlib
import functools
import sys
import traceback
from types import CodeType

from mla_fx.report import Report, is_foreign

Site = tuple[CodeType, int]  # a `for`, as its code and the offset of its instruction


class Untraceable(BaseException):
    """The trace could differ from eager. The message gives the cause."""

    def __init__(self, cause: str, stack: str | None = None) -> None:
        super().__init__(cause)
        self.stack = stack or current_line()


class Unroll(Untraceable):
    """One pass through a loop's body cannot stand for all of its iterations."""

    def __init__(self, cause: str, site: Site | None = None, is_of_this_call: bool = False) -> None:
        super().__init__(cause)
        self.site = site  # None: the loop that is being traced
        self.is_of_this_call = is_of_this_call  # with other values it might be rolled


class Missed(BaseException):
    """The pass has left an attention in a loop's body alone, so compiling would gain nothing."""

    def __init__(self, report: Report) -> None:
        self.report = report


class Again(BaseException):
    """The trace has learnt something, and starts over."""


def current_line() -> str:
    """The traced code's, as FX keeps it."""
    frame = sys._getframe()
    while frame.f_back and not _is_traced(frame.f_code.co_filename):
        frame = frame.f_back
    return _line(frame.f_code, frame.f_lineno)


def line_of(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [_line(f.f_code, n) for f, n in frames if _is_traced(f.f_code.co_filename)]
    return "".join(lines[-1:])


def _is_traced(file: str) -> bool:
    return is_foreign(file) and file not in (contextlib.__file__, functools.__file__)


def _line(code: CodeType, number: int) -> str:
    return f'  File "{code.co_filename}", line {number}, in {code.co_name}\n'
