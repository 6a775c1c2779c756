"""The `mla_fx.*` options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mla_fx.kernels.common.trials import gluon_is_on
from mla_fx.ops.policy import EXECUTORS, PRECISIONS, Policy

_CHOICES: dict[str, tuple[Any, ...]] = {
    "mla_fx.executor": ("auto", *EXECUTORS),
    "mla_fx.precision": PRECISIONS,
    "mla_fx.strict": (False, True),
}


@dataclass(frozen=True)
class Options:
    policy: Policy
    strict: bool
    gluon: bool  # it changes what is worth rewriting, so the disk caches must key on it


def split_options(given: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Our options, checked, and the rest, which are Inductor's."""
    ours = {name: choices[0] for name, choices in _CHOICES.items()}
    rest = {}
    for name, value in given.items():
        if name in _CHOICES:
            choices = _CHOICES[name]
            if type(value) is not type(choices[0]) or value not in choices:
                listed = ", ".join(map(repr, choices))
                raise ValueError(f"{name}={value!r} is not valid. Choices: {listed}.")
            ours[name] = value
        elif name.startswith(("mla_fx", "mla-fx")) or f"mla_fx.{name}" in _CHOICES:
            raise ValueError(f"Unknown option {name!r}. Choices: {', '.join(_CHOICES)}.")
        else:
            rest[name.replace("-", "_")] = value
    autotune = bool(rest.get("max_autotune"))
    policy = Policy(ours["mla_fx.executor"], ours["mla_fx.precision"], autotune)
    return Options(policy, ours["mla_fx.strict"], gluon_is_on()), rest
