"""Facts about a device that plans depend on."""

import functools
import importlib.util
import os
from typing import Any, NamedTuple

import torch

from mla_fx.kernels.common import trials

COMPILER = trials.Subject("Triton's compiler interface", "plain PyTorch", None)


class Gpu(NamedTuple):
    arch: str  # "sm90", "gfx942", ...; "interpreter" for Triton's interpreter on the CPU
    multiprocessors: int
    shared_memory: int  # bytes that one CTA may use


@functools.cache
def gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu("interpreter", 8, 227 * 1024)  # few multiprocessors: small tests still split
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch, shared = properties.gcnArchName.split(":")[0], properties.shared_memory_per_block
    else:
        arch = f"sm{properties.major}{properties.minor}"
        shared = properties.shared_memory_per_block_optin
    arch = os.environ.get("TRITON_OVERRIDE_ARCH") or arch
    return Gpu(arch, properties.multi_processor_count, shared)


def cuda_arch(arch: str) -> int:
    """90 for sm90, and 0 where there is no PTX."""
    return int(arch[2:]) if arch.startswith("sm") else 0


def why_no_triton(device: torch.device, forced: bool) -> str | None:
    """None if Triton kernels can run on the device. The interpreter runs only when forced."""
    interpreted = forced and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not interpreted:
        return f"Triton needs a GPU, and the tensors are on {device.type}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; install a GPU build of torch, which brings it"
    arch = gpu(device).arch
    if 0 < cuda_arch(arch) < 80:
        return f"the kernels need the tensor cores of sm80 or later, and this GPU is {arch}"
    place = trials.Place(device, arch)
    if not interpreted and trials.passes(COMPILER, place, lambda: _compile_and_run(place)) is False:
        return "this Triton cannot compile and launch our kernels; see `python -m mla_fx check`"
    return None


def _compile_and_run(place: trials.Place) -> None:
    from mla_fx.kernels.common.launch import probe

    probe(place, fast=False)
