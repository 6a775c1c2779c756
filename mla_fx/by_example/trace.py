"""Traces one call, as often as it takes to find which loops can be rolled."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mla_fx.by_example.example import Example, Input
from mla_fx.by_example.indexing import Indexing
from mla_fx.by_example.loops import Lessons, Loops
from mla_fx.by_example.recorder import Made, Recorder
from mla_fx.by_example.rolled import Rolled
from mla_fx.by_example.sandbox import Sandbox, is_traced
from mla_fx.by_example.signals import Again, Missed, Untraceable, line_of
from mla_fx.by_example.stand_ins import StandIns
from mla_fx.by_example.variables import Gone
from mla_fx.options import Options
from mla_fx.torch_internals import tracing

# The function, its arguments and its keywords.
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
# Which dimensions of the tensor at a place to trace as dynamic.
Dynamic = Callable[[int, Tensor], list[int]]


class Trace:
    def __init__(self, options: Options, dynamic: Dynamic, lessons: Lessons) -> None:
        self.recorder, self.lessons, self._dynamic = Recorder(), lessons, dynamic
        self.example = Example(self.recorder)
        roll = functools.partial(Rolled, self.recorder, options)
        self.loops = Loops(self.recorder, self.example, lessons, roll)
        self.recorder.handlers |= Indexing(self.recorder, self.example.pinned).handlers
        self.recorder.handlers["_scaled_mm"] = self._scaled_mm
        self.recorder.numbers.are_aligned = lessons.aligns_lengths
        self.stand_ins = StandIns(self.recorder, self.loops)
        self.sandbox = Sandbox(self._input, self.stand_ins.table)
        self.result: Any = None
        self.failure: Untraceable | Missed | None = None

    def run(self, call: Call) -> None:
        recorder = self.recorder
        if tracing.is_transformed() or any(isinstance(m, type) for m in tracing.function_modes()):
            recorder.object("it runs under autocast, a transform or a mode")
        function, args, kwargs = (
            self.sandbox.enter(call, 0, operator.itemgetter(n)) for n in range(3)
        )
        is_grad_enabled = torch.is_grad_enabled()
        with (
            tracing.printing_values(is_traced),
            tracing.without_logged_errors(),
            torch.inference_mode(False),
            torch.set_grad_enabled(is_grad_enabled),
            recorder,
        ):
            self.result = function(*args, **dict(kwargs))
        self.loops.require_all_closed()
        self.sandbox.require_no_changes()
        self._check_result(self.result)

    def _scaled_mm(self, *args: Any, **kwargs: Any) -> Any:
        """On a GPU it takes only multiples of 16, which then becomes a condition."""
        if not self.lessons.aligns_lengths:
            self.lessons.aligns_lengths = True
            raise Again
        return NotImplemented

    def _check_result(self, value: Any) -> None:
        kind = type(value)
        if self.sandbox.owns(value):
            raise Untraceable(f"it returns a {kind.__name__} that it was given")
        if kind is dict or kind is list or issubclass(kind, tuple):
            for part in (*value, *value.values()) if kind is dict else value:
                self._check_result(part)
        elif isinstance(value, Tensor):
            self.recorder.check(value)
        elif kind not in (type(None), bool, int, float, str, torch.SymInt, torch.dtype):
            if isinstance(value, Gone):
                value.refuse()
            raise Untraceable(f"it returns a {kind.__name__}")

    def _input(self, real: Tensor, place: int) -> Tensor:
        recorder = self.recorder
        with recorder.paused():
            extras = [name for name in vars(real) if not name.startswith("_")]
            is_plain = type(real) in (Tensor, torch.nn.Parameter) and real.layout == torch.strided
            if extras or not is_plain or real.is_nested or real.is_quantized or real.is_meta:
                raise Untraceable(f"it takes a special kind of tensor, a {type(real).__name__}")
            for other in self.example.inputs:
                if _is_first_columns(real, other.real, width := real.shape[-1] if real.ndim else 0):
                    test = functools.partial(_is_first_columns, width=width)
                    self.sandbox.guards.relate(place, other.place, test)
                    with recorder.within(recorder.top):
                        return recorder.call(torch.narrow, other.fake, -1, 0, width)
            wanted = self._dynamic(place, real) if real.is_contiguous() else []
            dims = [dim for dim in wanted if real.shape[dim] > 1]
            symbols = {dim: recorder.numbers.input_size(real.shape[dim]) for dim in dims}
            sizes = [
                recorder.numbers.sizes.get(symbols.get(d), n) for d, n in enumerate(real.shape)
            ]
            like: Mapping[str, Any] = {"dtype": real.dtype, "device": real.device}
            with tracing.faking(recorder.numbers.mode), torch.inference_mode(False):
                if dims:
                    fake = torch.empty(sizes, **like)
                else:
                    fake = torch.empty_strided(sizes, real.stride(), **like)
                fake.requires_grad_(real.requires_grad)
            self.sandbox.guards.require(place, _tensor_test(real, dims))
        recorder.adopt(fake, Made(None, recorder.top))
        self.example.inputs.append(Input(place, fake, real, symbols))
        return fake


def _is_first_columns(part: Tensor, whole: Tensor, width: int) -> bool:
    """As `values = keys[..., :512]` are. That they are is what makes the attention latent."""
    kinds = ((x.data_ptr(), x.dtype, x.device, x.stride(), x.requires_grad) for x in (part, whole))
    is_alike = len(set(kinds)) == 1 and part.shape == (*whole.shape[:-1], width)
    return is_alike and 0 < width < whole.shape[-1]


def _tensor_test(real: Tensor, dims: list[int]) -> Callable[[Tensor], bool]:
    """The sizes are tested together, later."""
    kind, strides = (real.dtype, real.device, real.requires_grad, real.ndim), real.stride()
    if dims:
        return lambda x: (x.dtype, x.device, x.requires_grad, x.ndim) == kind and x.is_contiguous()
    return lambda x: (x.dtype, x.device, x.requires_grad, x.ndim) == kind and x.stride() == strides


def trace(call: Call, options: Options, dynamic: Dynamic) -> Trace:
    lessons = Lessons()
    while True:
        attempt = Trace(options, dynamic, lessons)
        try:
            attempt.run(call)
        except Again:
            continue
        except Missed as missed:
            attempt.failure = missed
        except Untraceable as error:
            attempt.failure = error
        except Exception as error:  # the code's own, or one that only a stand-in raises
            heading = str(error).strip().partition("\n")[0]
            attempt.failure = Untraceable(
                f"it raises {type(error).__name__}({heading})", line_of(error)
            )
            attempt.failure.__cause__ = error
        lessons.reads_data |= attempt.recorder.reads_data
        attempt.recorder.numbers.shapes.decide = None
        attempt.example.forget()
        if not (isinstance(attempt.failure, Untraceable) and attempt.loops.learn(attempt.failure)):
            return attempt
