"""Finds AITER, and checks that it is one that we know how to call."""

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mla_fx.lowering.aiter.allow_list import FP8_OF
from mla_fx.lowering.device import gpu

OLDEST = (0, 1, 20)
NEWEST_READ = (0, 1, 20)
TAG = "v" + ".".join(map(str, OLDEST))
INSTALL = f"install AITER {TAG} from source, with its tags (https://github.com/ROCm/aiter)"
USE_TRITON = "use the triton executor"
# Each of these reroutes calls on the allow-list to kernels that are not on it.
SWITCHES = ("AITER_ENABLE_EXPERIMENTAL", "AITER_MLA_USE_OPUS", "AITER_MLA_REDUCE_FLYDSL")


class Signature(NamedTuple):
    module: str
    positional: str  # the leading parameters, which we pass by position
    keywords: str  # those that we pass by name
    defaults: dict[str, Any]  # those that we leave out and rely on


_ATTEND = "q kv_buffer o qo_indptr kv_indptr kv_indices kv_last_page_lens max_seqlen_q"
SIGNATURES = {
    "mla_decode_fwd": Signature(
        "aiter.mla",
        _ATTEND,
        "sm_scale num_kv_splits num_kv_splits_indptr work_meta_data work_indptr work_info_set "
        "reduce_indptr reduce_final_map reduce_partial_map q_scale kv_scale return_lse",
        {"page_size": 1, "nhead_kv": 1, "logit_cap": 0, "cp_world_size": 1, "causal": True},
    ),
    "mla_prefill_fwd": Signature("aiter.mla", _ATTEND, "sm_scale", {"logit_cap": 0}),
    "get_mla_metadata_info_v1": Signature(
        "aiter",
        "batch_size max_seqlen_qo num_head_qo q_dtype kv_dtype",
        "is_sparse",
        {"fast_mode": True, "intra_batch_mode": False},
    ),
    "get_mla_metadata_v1": Signature(
        "aiter",
        "seqlens_qo_indptr seqlens_kv_indptr kv_last_page_lens num_heads_per_head_k num_heads_k "
        "is_causal work_metadata_ptrs work_info_set work_indptr reduce_indptr reduce_final_map "
        "reduce_partial_map",
        "kv_granularity max_seqlen_qo uni_seqlen_qo max_split_per_batch dtype_q dtype_kv",
        {"page_size": 1, "fast_mode": True, "topk": -1, "intra_batch_mode": False},
    ),
    "gemm_a16wfp4": Signature(
        "aiter.ops.triton.gemm.basic.gemm_a16wfp4",
        "x w w_scales",
        "dtype config",
        {"atomic_add": False},
    ),
}


class Aiter(NamedTuple):
    version: str
    # The GPU that AITER takes itself to be on.
    arch: str
    compute_units: int
    fp8: torch.dtype
    mla_decode_fwd: Callable[..., Any]
    mla_prefill_fwd: Callable[..., Any]
    get_mla_metadata_info_v1: Callable[..., Any]
    get_mla_metadata_v1: Callable[..., Any]
    gemm_a16wfp4: Callable[..., Any]
    get_mla_decode_shape_support: Callable[..., Any] | None


def architecture(device: torch.device) -> str | None:
    """A name such as "gfx950", or None unless the device is an AMD GPU."""
    return gpu(device).arch if device.type == "cuda" and torch.version.hip else None


def aiter_for(device: torch.device) -> Aiter | str:
    """AITER, or the cause and the remedy if it cannot run on the device."""
    arch = architecture(device)
    if arch is None:
        place = "an NVIDIA GPU" if device.type == "cuda" else device.type
        return (
            f"AITER needs an AMD GPU, and the tensors are on {place}; use another executor, or a "
            "ROCm build of torch with an MI300X or MI355X"
        )
    if arch not in FP8_OF:
        return f"AITER's kernels are for {' and '.join(FP8_OF)}, not {arch}; {USE_TRITON}"
    if reason := why_switched_off():
        return reason
    found = find()
    if isinstance(found, str):
        return found
    # AITER sizes its buffers by what it assumes, and its kernels fill them by what is there.
    actual = arch, gpu(device).multiprocessors, FP8_OF[arch]
    if (assumed := (found.arch, found.compute_units, found.fp8)) != actual:
        describe = "{} with {} compute units and {}".format
        return (
            f"AITER is set up for {describe(*assumed)}, but this GPU is {describe(*actual)}; "
            "unset GPU_ARCHS and CU_NUM, and show the process only one kind of GPU"
        )
    return found


def why_switched_off() -> str | None:
    for name in SWITCHES:
        if os.environ.get(name, "").strip().lower() not in ("", "0", "false"):
            return f"{name} makes AITER run kernels that are off our allow-list; unset it"
    return None


@functools.cache
def find() -> Aiter | str:
    if importlib.util.find_spec("aiter") is None:
        return f"AITER is not installed; {INSTALL}"
    try:
        return _load()
    except Exception as error:  # importing AITER runs a compiler and rocminfo, so anything goes
        return f"AITER fails to load ({type(error).__name__}: {error}); {INSTALL}"


def _load() -> Aiter | str:
    package = importlib.import_module("aiter")
    if not hasattr(package, "__path__") or importlib.util.find_spec("aiter.mla") is None:
        place = getattr(package, "__file__", None) or next(iter(package.__path__))
        return (
            f"the `aiter` at {place} is not AMD's AITER (PyPI's package of that name is an "
            f"unrelated library of async iterators); run `pip uninstall aiter`, then {INSTALL}"
        )
    version = _version()
    if not is_recent(version):
        return f"AITER {version} is too old: {TAG} is the first that we can call; {INSTALL}"
    functions = {}
    for name, wanted in SIGNATURES.items():
        function = getattr(importlib.import_module(wanted.module), name, None)
        if change := "it is gone" if function is None else _change(function, wanted):
            return f"AITER {version} has changed {wanted.module}.{name}: {change}; {INSTALL}"
        functions[name] = function
    functions["get_mla_decode_shape_support"] = getattr(
        package, "get_mla_decode_shape_support", None
    )
    chip = importlib.import_module("aiter.jit.utils.chip_info")
    return Aiter(version, chip.get_gfx(), chip.get_cu_num(), package.dtypes.fp8, **functions)  # type: ignore[arg-type]


def _version() -> str:
    if importlib.util.find_spec("aiter._version") is not None:
        return importlib.import_module("aiter._version").__version__
    return importlib.metadata.version("amd-aiter")


def _release(version: str) -> tuple[tuple[int, ...], bool]:
    """Its numbers, and whether it comes before the release of those numbers."""
    parts = re.match(r"(\d+)\.(\d+)\.(\d+)(\.dev|a|b|rc)?", version)
    return (tuple(map(int, parts.groups()[:3])), parts[4] is not None) if parts else ((), False)


def is_recent(version: str) -> bool:
    release, is_early = _release(version)
    return release > OLDEST or (release == OLDEST and not is_early)


def is_newer_than_read(version: str) -> bool:
    return _release(version)[0] > NEWEST_READ


def _change(function: Callable[..., Any], wanted: Signature) -> str | None:
    parameters = inspect.signature(function).parameters
    positional, keywords = wanted.positional.split(), wanted.keywords.split()
    if (leading := list(parameters)[: len(positional)]) != positional:
        return f"its parameters start with ({', '.join(leading)}), not ({', '.join(positional)})"
    for name in (*keywords, *wanted.defaults):
        if name not in parameters:
            return f"it has no parameter {name}"
    for name, parameter in parameters.items():
        if name in wanted.defaults and parameter.default != wanted.defaults[name]:
            return f"the default of {name} is no longer {wanted.defaults[name]}"
        gathers = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not (gathers or name in positional + keywords):
            return f"it has a new required parameter {name}"
    return None
