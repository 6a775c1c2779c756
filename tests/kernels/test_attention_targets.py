"""The attention kernels compile for every supported GPU, and fit its shared memory."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SHARED_KIB = {"sm80": 163, "sm89": 99, "sm90": 227, "sm100": 227, "gfx942": 64, "gfx950": 160}


@pytest.mark.parametrize("arch", SHARED_KIB)
@pytest.mark.sweep
def test_kernels_compile_and_fit(arch):
    names = ["decode", "prefill", "fp8", "mxfp4", "float32", "picked records", "windows"]
    names += ["masked"] * (arch in ("sm89", "sm90"))
    names += ["fp8 prefill", "fp8 static cache", "mxfp4 with a table", "tree"] * (arch == "sm90")
    names += ["picked records, 64 heads", "ragged decode"] * (arch == "sm90")
    names += ["fp8 static cache, 128 heads"] * (arch == "sm90")
    limit = SHARED_KIB[arch] * 1024
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.attention_targets", arch, str(limit), *names],
        cwd=pathlib.Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    for name in names:
        assert report[name], f"no tiling of {name} fits"
        assert max(report[name]["shared_memory"]) <= limit
        assert report[name]["tensor_cores"]
    assert all(report[name]["wide_loads"] for name in names if arch.startswith("sm"))
    assert len(report["prefill"]["shared_memory"]) == 2  # attention and combine
    assert len(report["windows"]["shared_memory"]) == 3  # and a pre-pass
    assert report["decode"]["stages"] > 1  # the fall-back without a pipeline is not needed
    if arch == "sm90":
        assert {name for name in names if not report[name]["gluon"]} == {"float32", "masked"}
