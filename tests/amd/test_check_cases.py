"""The cases of `python -m mla_fx check` are the kernels that their names say, and pass."""

import pytest
import torch

from mla_fx.lowering.aiter import settings
from mla_fx.lowering.aiter.allow_list import cells
from mla_fx.selfcheck.cases import cases_for
from mla_fx.selfcheck.running import run_case
from tests.amd.cases import kernel_of


@pytest.mark.sweep
def test_they_cover_the_allow_list_and_the_settings(amd):
    device = torch.device("cpu" if amd.device == "cpu" else "cuda:0")
    for case in cases_for("aiter", device)[1:]:
        if amd.is_real or "replay" not in case.name:  # the stand-in reads tensors on the host
            result = run_case(case, "aiter", device)
            assert result.passed, result
    ran = {(*kernel_of(call), call.get("return_lse", False)) for call in amd.attentions}
    assert ran == {cell._replace(tokens=cell.tokens or 9) for cell in cells(amd.arch)}
    planned = {(plan["kv_granularity"], plan["max_split_per_batch"]) for plan in amd.plans}
    assert planned == {row[2:4] for row in settings.DECODE}
    gemms = len(settings.GEMM) if amd.arch == "gfx950" else 0
    assert len(amd.calls("gemm_a16wfp4")) == gemms
