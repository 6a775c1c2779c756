"""Refuses a torch that is too old, and warns of one that is newer than any tested."""

import warnings

import torch

from mla_fx.errors import MlaFxWarning

OLDEST, NEWEST = (2, 11), (2, 16)


def check(version: str) -> None:
    release = tuple(int(part) for part in version.split(".")[:2])
    tested = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if release < OLDEST:
        raise ImportError(f"mla_fx supports torch {tested}, and this is {version}: upgrade torch.")
    if release > NEWEST:
        warnings.warn(
            f"mla_fx is tested on torch {tested}, and this is {version}. It relies on Inductor's "
            "internals: check what mla_fx.explain reports.",
            MlaFxWarning,
            stacklevel=2,
        )


check(torch.__version__)
