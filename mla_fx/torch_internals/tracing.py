"""What tracing by example takes from PyTorch's tracers."""

import contextlib
import functools
import inspect
import logging
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FrameType
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.code_context import code_context
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, has_free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

_C: Any = torch._C

CompilationError = torch._dynamo.exc.TorchDynamoException
_BINDINGS = (_C._VariableFunctions, _C._nn, _C._linalg, _C._special)
_NO_GRAD_WRAPPER = torch.no_grad()(lambda: None).__code__


class Shapes(ShapeEnv):
    """Where Python asks for the value of a number that data decides, `decide` answers."""

    decide: Callable[[sympy.Basic], Any] | None = None

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        if self.decide and any(map(self.is_unbacked_symint, sym_node.expr.free_symbols)):
            return self.decide(sym_node.expr)
        return super().evaluate_sym_node(sym_node, *args, **kwargs)

    def size(self, hint: int, may_be_negative: bool = False) -> torch.SymInt:
        """A new symbol, at whose hint PyTorch settles its own questions."""
        source = ConstantSource(f"size{len(self.var_to_range)}")
        create = self.create_unspecified_symbol if may_be_negative else self.create_symbol
        return self.create_symintnode(create(hint, source, DimDynamic.DYNAMIC), hint=hint)  # type: ignore[return-value]

    def unknown(self) -> sympy.Symbol:
        with self.ignore_fresh_unbacked_symbols():
            return self.create_unbacked_symint().node.expr

    def number(self, expr: sympy.Expr) -> Any:
        return int(expr) if expr.is_number else self.create_symintnode(expr, hint=None)


class _Python(PythonReferenceAnalysis):
    int_truediv = staticmethod(operator.truediv)  # PyTorch's own returns sympy's


def compute(expr: sympy.Basic, values: Mapping[sympy.Symbol, Any]) -> Any:
    """By Python's operators, so that a tracer records the work on symbolic values."""
    if not expr.free_symbols:
        kind = int if expr.is_integer else float if expr.is_number else bool
        return kind(expr)
    return sympy_interp(_Python, dict(values), expr)


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    with mode, enable_python_dispatcher():
        yield


class Effects(TorchDispatchMode):
    """What the ATen calls under it write to, and whether they draw random numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[torch.Tensor] = []
        self.is_random = self.reshapes_in_place = self.reads_data = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = dict(zip((formal.name for formal in op._schema.arguments), args, strict=False))
        given |= kwargs
        self.is_random |= torch.Tag.nondeterministic_seeded in op.tags and (
            "dropout_p" not in str(op._schema) or bool(given.get("dropout_p"))
        )
        self.reshapes_in_place |= torch.Tag.inplace_view in op.tags
        self.written += written_by(op, args, kwargs)
        result = op(*args, **kwargs)
        sizes = (getattr(leaf, "shape", leaf) for leaf in tree_leaves(result))
        self.reads_data |= any(map(has_free_unbacked_symbols, filter(_is_numeric, sizes)))
        return result


def _is_numeric(value: Any) -> bool:
    return isinstance(value, torch.Size | torch.SymInt | torch.SymFloat | torch.SymBool)


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    formals = op._schema.arguments if hasattr(op, "_schema") else ()
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | dict(kwargs)
    written = [given.get(f.name) for f in formals if f.alias_info and f.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if leaf is not None]


def trace(
    function: Callable[..., Any], mode: FakeTensorMode, inputs: Sequence[Any], table: Any = None
) -> GraphModule:
    with faking(mode), traceback.preserve_node_meta(), torch.no_grad():
        return make_fx(function, table)(*inputs)


def assume(claim: Any) -> None:
    """Tells the tracers, this one and the next, what a condition has already checked."""
    if isinstance(claim, torch.SymBool):
        torch._check(claim)
        torch.ops.aten._assert_scalar(claim, "mla_fx: a condition does not hold")


@contextlib.contextmanager
def printing_values(is_traced: Callable[[FrameType], bool]) -> Iterator[None]:
    """In traced code a symbolic number prints as its value, as in `f"layer{i}"`."""

    def as_text(kind: type, usual: Callable[..., str], number: Any) -> str:
        return repr(kind(number)) if is_traced(sys._getframe(2)) else usual(number)

    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    with contextlib.ExitStack() as stack:
        for symbolic, kind in kinds.items():
            stack.callback(setattr, symbolic, "__repr__", usual := symbolic.__repr__)
            symbolic.__repr__ = lambda x, k=kind, usual=usual: as_text(k, usual, x)  # type: ignore[method-assign, misc, assignment]
        yield


def at_line(stack: str) -> None:
    """The source line of the nodes that are traced next."""
    traceback.set_stack_trace([stack])


@contextlib.contextmanager
def without_logged_errors() -> Iterator[None]:
    """A fake tensor logs the traceback of each error that it raises. Ours end in the report."""

    def keeps(record: logging.LogRecord) -> bool:
        return record.exc_info is None

    logger = logging.getLogger(FakeTensorMode.__module__)
    logger.addFilter(keeps)
    try:
        yield
    finally:
        logger.removeFilter(keeps)


def compile_module(module: GraphModule, **keywords: Any) -> Callable[..., Any]:
    """With the source lines of its nodes, and with a limit on recompilation of its own."""
    module.recompile()
    code_context.get_context(module.forward.__code__)["orig_graphmodule"] = weakref.ref(module)
    return torch.compile(module.forward, fullgraph=True, **keywords)


def with_dynamic_sizes(tensor: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    """An alias, so that the user's tensor carries no mark away."""
    alias = tensor.detach().requires_grad_(tensor.requires_grad) if dims else tensor
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(alias, dim)
    return alias


def settings() -> tuple[Any, ...]:
    """The state of this thread that changes what tensor code does."""
    recording = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return *recording, torch.get_default_dtype(), function_modes(), is_transformed()


def function_modes() -> list[Any]:
    """A default device is one."""
    modes = torch.overrides._get_current_function_mode_stack()
    return [getattr(mode, "device", type(mode)) for mode in modes]


def is_transformed() -> bool:
    """Whether autocast, `vmap` or a dispatch mode would have to see each op."""
    return bool(
        _C._is_any_autocast_enabled()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_switched_off() -> bool:
    stance = torch._dynamo.eval_frame._stance.stance
    return stance == "force_eager" or torch._dynamo.config.disable


def is_tensor_function(function: Any) -> bool:
    """Whether a `TorchFunctionMode` sees its calls."""
    if isinstance(function, BuiltinFunctionType):
        return any(getattr(place, function.__name__, None) is function for place in _BINDINGS)
    return inspect.isroutine(function) and function in _overridable()


@functools.cache
def _overridable() -> set[Any]:
    return {f for group in torch.overrides.get_overridable_functions().values() for f in group}


def grad_decorator(function: Any) -> Any:
    """The `no_grad` or `inference_mode` whose wrapper this is."""
    # Newer releases give each wrapper a copy of the code, under another name.
    if len({(c.co_filename, c.co_code) for c in (function.__code__, _NO_GRAD_WRAPPER)}) > 1:
        return None
    return getattr(inspect.getclosurevars(function).nonlocals["ctx_factory"], "__self__", None)


def has_hooks(module: torch.nn.Module) -> bool:
    everyones = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or everyones._global_forward_hooks
        or everyones._global_forward_pre_hooks
    )
