"""Compiles a kernel for a declared signature, and launches it without Triton's per-call work.

Triton's own launcher inspects every argument at every call, which takes longer than a small
kernel runs, and compiles again whenever an integer changes its divisibility. Here the caller
declares what the kernel may assume, once.
"""

import dataclasses
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mla_fx.formats import Format
from mla_fx.kernels.common import trials
from mla_fx.kernels.common.entries import Entry, entry_of

# FP8 and boolean tensors arrive as bytes.
_ELEMENTS = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
}
_compiling = threading.Lock()
FAST_LAUNCHER = trials.Subject("Triton's private launcher", "its public one", None)


@dataclasses.dataclass(frozen=True)
class Value:
    """A run-time argument. A pointer's `multiple_of` counts bytes."""

    type: str
    multiple_of: int = 1


@dataclasses.dataclass(frozen=True)
class _Constants:
    """A dataclass whose attributes the compiler sees as constexpr."""

    fields: Any

    @property
    def cache_key(self) -> str:
        """For Triton's disk cache, which must notice a changed property too."""
        return (
            repr(self.fields) + _source_of(self.fields.__module__) + _source_of(Format.__module__)
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return tl.constexpr(_as_constant(getattr(self.fields, name)))


@functools.cache
def _source_of(module: str) -> str:
    return inspect.getsource(sys.modules[module])


def _as_constant(value: Any) -> Any:
    return _Constants(value) if dataclasses.is_dataclass(value) else value


def pointer(dtype: torch.dtype, alignment: int) -> Value:
    return Value("*" + ("u8" if dtype.itemsize == 1 else _ELEMENTS[dtype]), alignment)


def target_of(arch: str) -> GPUTarget:
    if triton.knobs.runtime.override_arch:  # that architecture's code, assembled for this GPU
        return triton.runtime.driver.active.get_current_target()
    if arch.startswith("sm"):
        return GPUTarget("cuda", int(arch[2:]), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def _source_type(function: Any) -> Any:
    if not function.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource


def _like(template: tuple, items: list) -> tuple:
    return type(template)(*items) if hasattr(template, "_fields") else tuple(items)


class CompiledKernel:
    """`declared` has a `Value` or a constant for each argument, in tuples nested like them."""

    def __init__(self, function: Any, declared: tuple, arch: str, **options: Any) -> None:
        constants, attributes = {}, {}

        def type_of(item: Any, path: tuple[int, ...]) -> Any:
            if isinstance(item, tuple):
                return _like(item, [type_of(x, (*path, i)) for i, x in enumerate(item)])
            if not isinstance(item, Value):
                constants[path] = _as_constant(item)
                return "constexpr"
            if item.multiple_of > 1:
                attributes[path] = [["tt.divisibility", item.multiple_of]]
            return item.type

        signature = dict(zip(function.arg_names, type_of(declared, ()), strict=True))
        source = _source_type(function)(function, signature, constants, attributes)
        options["enable_fp_fusion"] = True  # no longer the default from Triton 3.10
        with _compiling:
            self.binary = triton.compile(source, target=target_of(arch), options=options)
        self.shared_memory: int = self.binary.metadata.shared
        self._arch = arch
        self._entry: Entry | None = None

    def load(self, fast: bool | None = None) -> int:
        """Load onto the current device, and return the registers that a CTA takes."""
        if fast is None:
            place = trials.Place(torch.device("cuda", torch.cuda.current_device()), self._arch)
            fast = trials.passes(FAST_LAUNCHER, place, lambda: probe(place, fast=True))
        with _compiling:
            self.binary[1, 1, 1]  # asking for a launcher loads it
        binary = self.binary
        self._entry = (
            entry_of(binary.run, binary.function, binary.packed_metadata) if fast else None
        )
        threads = self.binary.metadata.num_warps * self.binary.metadata.target.warp_size
        return -(-self.binary.n_regs // 8) * 8 * threads

    def __call__(self, grid: tuple[int, int], stream: int, *args: Any) -> None:
        """Pointers are addresses or tensors. What stands in a constant's place is ignored."""
        if (entry := self._entry) is None:
            self.binary[(*grid, 1)](*args, stream=stream)
        else:
            launch, fixed, takes_a_tuple = entry
            launch(*grid, 1, stream, *fixed, *((args,) if takes_a_tuple else args))

    def bind(self, grid: tuple[int, int], *last: Any) -> Callable[[int, Any], None]:
        """A launch from a stream and the first argument. Tensor descriptors are encoded here."""
        if self._entry is None:
            return lambda stream, first: self(grid, stream, first, *last)
        (launch, fixed, takes_a_tuple), last = self._entry.encoded(last)
        if takes_a_tuple:
            return lambda stream, first: launch(*grid, 1, stream, *fixed, (first, *last))
        return lambda stream, first: launch(*grid, 1, stream, *fixed, first, *last)


class InterpretedKernel:
    """The same interface on Triton's interpreter, where pointers are tensors."""

    shared_memory = 0

    def __init__(self, function: Any, declared: tuple) -> None:
        self.function, self.declared = function, declared

    def load(self) -> int:
        return 0

    def __call__(self, grid: tuple[int, int], stream: int, *args: Any) -> None:
        def convert(declared: Any, given: Any) -> Any:
            if isinstance(declared, tuple):
                return _like(declared, list(map(convert, declared, given)))
            if not isinstance(declared, Value):
                return declared
            return given.view(torch.uint8) if declared.type == "*u8" else given

        import numpy  # the interpreter needs it, and nothing else here does

        with _compiling, numpy.errstate(all="ignore"):  # it patches Triton while it runs
            self.function[grid](*convert(self.declared, args))


@functools.cache
def compiled(
    function: Any, declared: tuple, device: torch.device, arch: str, **options: Any
) -> Any:
    """A kernel is loaded onto one device, so each has its own."""
    if arch == "interpreter":
        return InterpretedKernel(function, declared)
    return CompiledKernel(function, declared, arch, **options)


@triton.jit
def _probe_kernel(arguments: tl.tuple, WIDTH: tl.constexpr) -> None:
    out, numbers = arguments
    step, factor = numbers
    place = tl.program_id(0) * WIDTH + tl.program_id(1)
    tl.store(out + place, (place + step).to(tl.float32) * factor)


def probe(place: trials.Place, fast: bool) -> None:
    """Raises unless a kernel gets the grid, the constant and the nested arguments that we pass."""
    out = torch.zeros(6, dtype=torch.float32, device=place.device)
    declared = (pointer(out.dtype, 4), (Value("i64"), Value("fp32"))), 3
    kernel = CompiledKernel(_probe_kernel, declared, place.arch)
    kernel.load(fast)
    kernel((2, 3), torch.cuda.current_stream().cuda_stream, (out.data_ptr(), (7, 0.5)), None)
    if out.tolist() != [(n + 7) / 2 for n in range(6)]:
        raise ArithmeticError(f"a test kernel wrote {out.tolist()}")
