"""Registers our ops with PyTorch. An op's schema is made from its typed call.

Exported programs store calls to these ops, so a call may only gain trailing fields with defaults.
"""

import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_fx.torch_internals import autograd, direct

# Library.define costs 4 us a call; torch.library.custom_op costs three to eight times that.
_library = torch.library.Library("mla_fx", "DEF")
_backwards: dict[Any, autograd.Backward] = {}
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    tuple[Tensor, Tensor]: "(Tensor, Tensor)",
    torch.dtype | None: "ScalarType?",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
    str | None: "str?",
}


def no_gradient(given: dict[str, Any], name: str, gradient: Tensor, *others: Tensor) -> Tensor:
    """Raises only if the backward runs: `torch.compile` also traces one that never will."""
    return _refuse_gradient(gradient, given[name], name)


def tensor_fields(call: Any) -> list[str]:
    return [name for name, kind in call.__annotations__.items() if kind in (Tensor, Tensor | None)]


def schema_of(name: str, call: Any, returns: Any) -> str:
    def argument(field: str, kind: Any) -> str:
        default = f"={call._field_defaults[field]!r}" if field in call._field_defaults else ""
        return f"{_SCHEMA_TYPES[kind]} {field}{default}"

    arguments = [argument(*item) for item in typing.get_type_hints(call).items()]
    return f"{name}({', '.join(arguments)}) -> {_SCHEMA_TYPES[returns]}"


def define(
    name: str,
    call: Any,
    fake: Callable[[Any], Any],
    backward: autograd.Backward = no_gradient,
    tags: tuple[torch.Tag, ...] = (),
) -> Any:
    """Returns the op. `fake` takes a call while tracing, and is annotated with the op's results."""
    schema = schema_of(name, call, typing.get_type_hints(fake)["return"])
    _library.define(schema, tags=(torch.Tag.needs_fixed_stride_order, *tags))
    torch.library.register_fake(f"mla_fx::{name}", lambda *args: fake(call(*args)), lib=_library)
    op = getattr(torch.ops.mla_fx, name).default
    _backwards[op] = backward
    return op


def implement(op: Any, run: Callable[..., Any]) -> None:
    """For every device. `run` takes the call's fields, less any defaults at their end."""
    implement_by_site(op, lambda site: run)


def implement_by_site(op: Any, run_at: direct.RunAt) -> None:
    """Calls with one `site` have the same layouts and numbers. None promises nothing."""
    run = run_at(None)
    _library.impl(op, run, "CompositeExplicitAutograd")
    _library.impl(op, autograd.kernel(op, run, _backwards[op]), "Autograd", with_keyset=True)
    direct.skip_the_dispatcher(op, run_at)


class _Refusal(NamedTuple):
    gradient: Tensor
    argument: Tensor
    name: str


def _like_the_argument(call: _Refusal) -> Tensor:
    return call.argument.new_empty(call.argument.shape)


def _refuse(gradient: Tensor, argument: Tensor, name: str) -> Tensor:
    raise NotImplementedError(
        f"mla_fx's fused op has no gradient for {name}; train the model that was not rewritten"
    )


_refuse_gradient = define("refuse_gradient", _Refusal, _like_the_argument)
implement(_refuse_gradient, _refuse)
