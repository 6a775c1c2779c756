"""Plain PyTorch, for any device. It expands only some rows of the weight at a time."""

import torch
from torch import Tensor

from mla_fx.lowering.linear_problem import LinearProblem
from mla_fx.lowering.torch.unpacking import pair_table, unpack_mxfp4
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import Policy

WEIGHTS_AT_A_TIME = 1 << 18  # on a CPU, so that they stay in its cache
_TIMES_AS_MANY_ELSEWHERE = 32
MOST_COLUMNS = 512


def supports(problem: LinearProblem, policy: Policy) -> str | None:
    return None


def run(problem: LinearProblem, call: LinearCall) -> Tensor:
    batch, rows, columns, depth = problem.batch, problem.rows, problem.columns, problem.depth
    out = call.x.new_empty(*call.x.shape[:-1], columns, dtype=problem.out_dtype)
    if out.numel() == 0:
        return out
    x = call.x.reshape(batch, rows, depth)
    codes, scales = (t if t.dim() == 3 else t[None] for t in (call.codes, call.scales))
    bias = None if call.bias is None else call.bias.reshape(batch, columns)
    weights = WEIGHTS_AT_A_TIME * (1 if x.is_cpu else _TIMES_AS_MANY_ELSEWHERE)
    step = max(weights // max(depth, 1), 16)
    # Each product reads all of x again, so many rows want many columns at a time.
    count = min(max(step, min(rows, MOST_COLUMNS)), columns)
    entries = max(weights // max(count * depth, rows * max(count, depth)), 1)
    pairs = pair_table(call.code_table, x.device)
    for first in range(0, batch, entries):
        some = slice(first, first + entries)
        their_x = x[some].to(out.dtype)
        for start in range(0, columns, count):
            chosen = some, slice(start, start + count)
            weight = _expand(codes[chosen], scales[chosen], pairs, step, x.dtype, out.dtype)
            part = vendor_product(their_x, weight, None if bias is None else bias[chosen])
            out.view(batch, rows, columns)[some, :, chosen[1]] = part
            del weight, part  # before the next ones are made
    return out


def _expand(
    codes: Tensor,
    scales: Tensor,
    pairs: Tensor,
    step: int,
    rounded_to: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    """Weights [batch, N, K]. Only `step` rows at a time pass through float32."""
    weight = codes.new_empty(*codes.shape[:2], 2 * codes.shape[2], dtype=dtype)
    for start in range(0, weight.shape[1] if weight.numel() else 0, step):
        rows = slice(None), slice(start, start + step)
        values = unpack_mxfp4(codes[rows], scales[rows], pairs)
        weight[rows] = values if dtype == rounded_to else values.to(rounded_to)
    return weight


def vendor_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.mT + bias` for x [batch, M, K]. Passing `out` keeps autocast away."""
    out = x.new_empty(*x.shape[:2], weight.shape[-2])
    if weight.dim() == 2:
        if bias is None:
            torch.mm(x[0], weight.mT, out=out[0])
        else:
            torch.addmm(bias.to(x.dtype), x[0], weight.mT, out=out[0])
    elif bias is None:
        torch.bmm(x, weight.mT, out=out)
    else:
        torch.baddbmm(bias[:, None].to(x.dtype), x, weight.mT, out=out)
    return out
