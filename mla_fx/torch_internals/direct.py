"""Calls that go straight to an op's implementation: Inductor's, and plain eager ones."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor
from torch._inductor.codegen.custom_extern_kernel_codegen import (
    CUSTOM_EXTERN_KERNEL_CODEGEN,
    CustomCodegen,
)
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function

_C: Any = torch._C
_PLAIN_TYPES = {Tensor, type(None)}
# Any other key is a mode, a transform such as vmap, or a tracer.
_USUAL_KEYS = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)
_OTHER_KEYS = ~_USUAL_KEYS.raw_repr()
_CONSTANTS = type(None), int, float, str, torch.dtype


def skip_the_dispatcher(op: Any, run_at: Callable[[str | None], Callable[..., Any]]) -> None:
    """`run_at(site)` is the op's implementation. A profiler still records the op."""

    @functools.cache
    def at(site: str | None) -> Callable[..., Any]:
        run = run_at(site)
        return lambda *args: op(*args) if profiler._is_profiler_enabled else run(*args)

    def write_call(node: Any, writeline: Callable[[str], None]) -> None:
        from torch._inductor.virtualized import V

        # Under either name the wrapper writes its usual call, and does not come back here.
        node.python_kernel_name += ".__call__" if node.kwargs else f".at({_site(node)!r})"
        V.graph.wrapper_code.generate_fallback_kernel(node)

    op.at, op.directly = at, at(None)
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = CustomCodegen(python=write_call)


def _site(node: Any) -> str | None:
    """A digest of a call's layouts and numbers, if Inductor has fixed them all and asserts them."""
    if not (
        torch._inductor.config.size_asserts
        and all(isinstance(constant, _CONSTANTS) for constant in node.constant_args)
        and all(tensor.has_tensor_output() for tensor in node.inputs)
    ):
        return None
    layouts = [(t.get_dtype(), t.get_device(), *t.get_size(), *t.get_stride()) for t in node.inputs]
    if any(getattr(number, "free_symbols", None) for layout in layouts for number in layout):
        return None
    described = node.op_overload, node.unflatten_args(layouts, node.constant_args)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def is_plain_call(arguments: Sequence[Any]) -> bool:
    """Whether the dispatcher would only pass these on. It takes longer than a kernel's launch."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, arguments))
        or has_torch_function(arguments)
        or _C._dispatch_tls_local_include_set().raw_repr() & _OTHER_KEYS
        or forward_ad._current_level >= 0
        or _C._any_requires_grad(*arguments)
        or getattr(arguments[0], "is_meta", False)
        or any(map(Tensor.is_neg, [t for t in arguments if t is not None]))
    )


def call(op: Any, tensors: Sequence[Any], *others: Any) -> Any:
    return (op.directly if is_plain_call(tensors) else op)(*tensors, *others)
