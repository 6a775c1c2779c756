"""The child process that holds one of AITER's kernels against Triton. Its exit status tells."""

import json
import sys

import torch

from mla_fx.lowering.aiter import releases
from mla_fx.lowering.aiter.allow_list import Cell
from mla_fx.ops.attention import attention
from mla_fx.ops.linear import linear
from mla_fx.ops.policy import with_policy
from mla_fx.selfcheck import cases, reference


def compare(device: torch.device, operation: str, choice: list) -> str | None:
    """None if they agree."""
    executors = "aiter", "triton"
    if operation == "linear":
        product, _ = reference.linear_problem(releases.GemmShape(*choice), True, device)
        pairs = [tuple(linear(*with_policy(product, name)) for name in executors)]
        tolerance = cases.BF16_TOLERANCE
    else:
        cell = Cell(*choice)
        call, _, _ = reference.attention_problem(cases.shape_of(cell, cases.fp8_of(device)), device)
        results = (attention(*with_policy(call, name))[: 1 + cell.lse] for name in executors)
        pairs, tolerance = [*zip(*results, strict=True)], cases.tolerance_of(cell)
    for got, want in pairs:
        if not (error := reference.relative_error(got, want.cpu().double())) < tolerance:
            return f"it differs from the Triton kernel by {error:.2g}"
    return None


if __name__ == "__main__":
    releases.is_being_checked = True
    torch.manual_seed(0)
    try:
        sys.exit(compare(torch.device(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])))
    except RuntimeError as error:
        if "out of memory" not in str(error):  # it is no OutOfMemoryError if no context fits
            raise
        sys.exit(releases.OUT_OF_MEMORY)
