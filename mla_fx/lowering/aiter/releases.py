"""What a release of AITER that we have not read must show before one of its kernels is used.

Its functions may keep their signatures while the kernels behind them change.
"""

import json
import os
import signal
import subprocess
import sys
from typing import Any, NamedTuple

import torch

from mla_fx.kernels.aiter import LATENT
from mla_fx.kernels.common import trials
from mla_fx.lowering.aiter.allow_list import Cell
from mla_fx.lowering.aiter.installation import USE_TRITON, Aiter, is_newer_than_read
from mla_fx.lowering.device import gpu

# The child that checks kernels must be let through to them.
is_being_checked = False
OUT_OF_MEMORY = 75  # its exit status where it could not find out
MOST_SECONDS = 3600  # AITER builds its kernels at their first call


class GemmShape(NamedTuple):
    rows: int
    columns: int
    depth: int

    def __str__(self) -> str:
        return f"GEMM of {self.rows} x {self.columns} x {self.depth}"


def is_offered(aiter: Aiter, cell: Cell, types: tuple[torch.dtype, torch.dtype]) -> bool:
    """From v0.1.27 AITER says which persistent decodes it has. `supported` is None if unsure."""
    if aiter.get_mla_decode_shape_support is None or cell.mode != "persistent":
        return True
    try:
        answer = aiter.get_mla_decode_shape_support(
            cell.heads, cell.tokens, *types, v_head_dim=LATENT, return_lse=cell.lse, causal=True
        )
    except (RuntimeError, ValueError):  # its other way to say no
        return False
    # To fold the heads of several tokens into requests, it rebinds the output.
    return answer.supported is not False and (answer.native or cell.tokens == 1)


def why_untrusted(aiter: Aiter, choice: Cell | GemmShape, device: torch.device) -> str | None:
    if is_being_checked or not is_newer_than_read(aiter.version):
        return None
    name = f"AITER {aiter.version}'s {choice}"
    operation = "attention" if isinstance(choice, Cell) else "linear"
    subject = trials.Subject(name, "the triton executor", operation)
    place = trials.Place(device, gpu(device).arch)
    try:
        passed = trials.passes(subject, place, lambda: _try_in_a_child(operation, choice, device))
    except torch.OutOfMemoryError:
        return f"the GPU had no memory left to check {name}; leave it 2 GB for the first call"
    if passed is None:
        return f"{name} cannot be checked during a graph capture; call the model once before it"
    return None if passed else f"{name} failed its check against Triton; {USE_TRITON}"


def child(module: str, *arguments: str) -> dict[str, Any]:
    """How to start one of our modules. AITER aborts the process on a call that it dislikes."""
    return {
        "args": [sys.executable, "-m", module, *arguments],
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "errors": "replace",
        "env": {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    }


def how_it_ended(code: int) -> str:
    how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
    return f"the process ended with {how}"


def _try_in_a_child(operation: str, choice: tuple, device: torch.device) -> None:
    command = child("mla_fx.selfcheck.trial", str(device), operation, json.dumps(choice))
    done = subprocess.run(**command, timeout=MOST_SECONDS)
    if done.returncode == OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(done.stdout)
    if done.returncode:
        last_words = done.stdout.strip().splitlines()[-1:]
        raise ChildProcessError(": ".join([how_it_ended(done.returncode), *last_words]))
