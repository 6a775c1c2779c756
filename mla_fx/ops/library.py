"""Registers our ops with PyTorch.

Exported programs store calls to these ops, so a schema may only gain trailing arguments with
defaults.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mla_fx.torch_internals import autograd, skip_the_dispatcher

# Library.define costs 4 us a call; torch.library.custom_op costs three to eight times that.
_library = torch.library.Library("mla_fx", "DEF")


def no_gradient(given: dict[str, Any], name: str, gradient: Tensor, *others: Tensor) -> Tensor:
    """Raises only if the backward runs: `torch.compile` also traces one that never will."""
    return _refuse_gradient(gradient, given[name], name)


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    backward: autograd.Backward = no_gradient,
) -> Any:
    """Register `run` for every device and `fake` for tracing, and return the op."""
    name = _library.define(schema, tags=(torch.Tag.needs_fixed_stride_order,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mla_fx::{name}", fake, lib=_library)
    op = getattr(torch.ops.mla_fx, name).default
    _library.impl(name, autograd.kernel(op, run, backward), "Autograd", with_keyset=True)
    skip_the_dispatcher(op, run)
    return op


def _refuse(gradient: Tensor, argument: Tensor, name: str) -> Tensor:
    raise NotImplementedError(
        f"mla_fx's fused op has no gradient for {name}; train the model that was not rewritten"
    )


_refuse_gradient = define(
    "refuse_gradient(Tensor gradient, Tensor argument, str name) -> Tensor",
    _refuse,
    lambda gradient, argument, name: argument.new_empty(argument.shape),
)
