"""Refuses a torch that is too old or lacks a name, and warns of one newer than any tested."""

import importlib
import warnings

import torch

from mla_fx.errors import MlaFxWarning

OLDEST, NEWEST = (2, 11), (2, 16)
_TESTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)


def check(version: str) -> None:
    release = tuple(int(part) for part in version.split(".")[:2])
    if release < OLDEST:
        raise ImportError(f"mla_fx supports torch {_TESTED}, and this is {version}: upgrade torch.")
    if release > NEWEST:
        warnings.warn(
            f"mla_fx is tested on torch {_TESTED}, and this is {version}. It relies on Inductor's "
            "internals: check what mla_fx.explain reports.",
            MlaFxWarning,
            stacklevel=2,
        )


def import_internals() -> None:
    try:
        for module in "autograd", "compilation", "frames", "names":
            importlib.import_module(f"mla_fx.torch_internals.{module}")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"mla_fx needs a private name that torch {torch.__version__} has moved ({error}); use "
            f"torch {_TESTED}, or a later mla_fx."
        ) from error


check(torch.__version__)
import_internals()
