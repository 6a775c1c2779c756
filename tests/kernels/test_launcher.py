"""Skipping the Python of Triton's launcher changes nothing that its C function receives."""

import types

import pytest

triton = pytest.importorskip("triton")

from triton.backends.nvidia.driver import CudaLauncher, wrap_handle_tensordesc  # noqa: E402

from mla_fx.kernels.common import launch  # noqa: E402
from mla_fx.kernels.common.entries import entry_of  # noqa: E402


def launcher_that_records(calls, **changes):
    """Its constructor would need a GPU."""
    launcher = CudaLauncher.__new__(CudaLauncher)
    vars(launcher).update(
        launch=lambda *args: calls.append(args),
        num_ctas=1,
        global_scratch_size=0,
        global_scratch_align=1,
        profile_scratch_size=0,
        profile_scratch_align=1,
        launch_cooperative_grid=False,
        launch_pdl=True,
        gsan_enabled=False,
        arg_annotations=["annotations"],
        kernel_signature=b"signature",
    )
    vars(launcher).update(changes)
    return launcher


def test_a_launch_passes_what_tritons_launcher_would(monkeypatch):
    monkeypatch.setattr(triton.runtime, "driver", types.SimpleNamespace(active=None))  # no GPU
    calls, args = [], ((8, (9, 0.5)), None)
    launcher = launcher_that_records(calls)
    kernel = types.SimpleNamespace(_entry=entry_of(launcher, 77, (4, 1, 0)))
    assert kernel._entry.launch is launcher.launch and not calls
    launch.CompiledKernel.__call__(kernel, (6, 7), 123, *args)
    launcher(6, 7, 1, 123, 77, (4, 1, 0), None, None, None, *args)
    assert calls[0] == calls[1]


@pytest.mark.parametrize("encodes", [False, True], ids=["plain", "with a tensor descriptor"])
def test_a_bound_launch_passes_the_same_and_encodes_once(encodes, monkeypatch):
    monkeypatch.setattr(triton.runtime, "driver", types.SimpleNamespace(active=None))
    calls, encoded = [], []

    def encode(descriptor, *metadata):
        encoded.append(descriptor)
        return ["map", 64, 1]

    monkeypatch.setattr("triton.backends.nvidia.driver.make_tensordesc_arg", encode)
    types_of = ("i64", "i32"), "i32", "tensordesc<i32[64]>" if encodes else "i32", "constexpr"
    launcher = launcher_that_records(calls)
    launcher.launch = wrap_handle_tensordesc(launcher.launch, dict(enumerate(types_of)), [{}])
    kernel = types.SimpleNamespace(_entry=entry_of(launcher, 77, (4, 1, 0)))
    bound = launch.CompiledKernel.bind(kernel, (6, 7), 3, "descriptor", None)
    for stream, first in (123, (8, 9)), (456, (10, 11)):
        bound(stream, first)
    assert encoded == ["descriptor"] * encodes
    launcher(6, 7, 1, 456, 77, (4, 1, 0), None, None, None, (10, 11), 3, "descriptor", None)
    assert calls[0] != calls[1]
    assert [[*x] if isinstance(x, tuple) else x for x in calls[1]] == [
        [*x] if isinstance(x, tuple) else x for x in calls[2]
    ]


@pytest.mark.parametrize("need", ["global_scratch_size", "profile_scratch_size"])
def test_a_kernel_with_scratch_memory_keeps_tritons_launcher(need):
    launcher = launcher_that_records([], **{need: 128})
    assert entry_of(launcher, 77, (4, 1, 0)).launch is launcher
