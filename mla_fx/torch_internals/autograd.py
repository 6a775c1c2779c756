"""An op's kernel for the dispatcher's autograd key."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C

# The gradient of one argument, from all arguments by name, its name, and the results' gradients.
Backward = Callable[..., Tensor]


def kernel(op: Any, run: Callable[..., Any], backward: Backward) -> Callable[..., Any]:
    """`register_autograd` would drop tangents in silence, and enter Python twice at each call."""
    formals = op._schema.arguments
    names = [formal.name for formal in formals]

    def below(keys: Any, args: Sequence[Any]) -> Any:
        if _only_the_device_is_left(keys.raw_repr()):
            return run(*args)
        with _C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & _C._after_autograd_keyset, *args)

    class Recorded(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, keys: Any, *args: Any) -> Any:
            given = dict(zip(names, args, strict=False))
            ctx.tensors = [name for name in given if isinstance(given[name], Tensor)]
            ctx.save_for_backward(*(given.pop(name) for name in ctx.tensors))
            ctx.others = {formal.name: formal.default_value for formal in formals} | given
            return below(keys, args)

        @staticmethod
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            given = ctx.others | dict(zip(ctx.tensors, ctx.saved_tensors, strict=True))
            needs = dict(zip(names, ctx.needs_input_grad[1:], strict=False))
            return None, *(backward(given, n, *gradients) if needs[n] else None for n in needs)

    def differentiate(keys: Any, *args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise NotImplementedError(
                f"{op.name()} has no forward-mode gradient; use plain PyTorch under jvp"
            )
        if torch.is_grad_enabled() and _C._any_requires_grad(*args):
            return Recorded.apply(keys, *args)
        return below(keys, args)

    return differentiate


@functools.cache
def _only_the_device_is_left(keys: int) -> bool:
    rest = _C.DispatchKeySet.from_raw_repr(keys) & _C._after_autograd_keyset
    return rest.highestPriorityTypeId() in (_C.DispatchKey.CPU, _C.DispatchKey.CUDA)


def _has_tangent(argument: Any) -> bool:
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None
