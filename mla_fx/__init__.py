"""Fused multi-head latent attention and MXFP4 linears for `torch.compile`."""

import importlib

from mla_fx import torch_version  # noqa: F401  # first: it explains why the rest would fail

# isort: split
from mla_fx import lowering as lowering  # it implements the ops
from mla_fx import nn, ops, torch_internals
from mla_fx.backend import backend as _backend
from mla_fx.backend import inductor_options
from mla_fx.by_example.compiled import compile
from mla_fx.errors import ExecutorError, MlaFxWarning, NothingRewritten
from mla_fx.explanation import explain
from mla_fx.exporting import rewrite_exported
from mla_fx.ledger import summary
from mla_fx.report import Miss, Report, Rewrite

__version__ = "0.1.0"

__all__ = [
    "ExecutorError",
    "Miss",
    "MlaFxWarning",
    "NothingRewritten",
    "Report",
    "Rewrite",
    "compile",
    "explain",
    "inductor_options",
    "nn",
    "ops",
    "rewrite_exported",
    "summary",
]

torch_internals.register_backend("mla_fx", _backend)


def __getattr__(name: str) -> object:
    if name == "hf":  # on first use, because it imports transformers
        return importlib.import_module("mla_fx.hf")
    raise AttributeError(f"module 'mla_fx' has no attribute {name!r}")
