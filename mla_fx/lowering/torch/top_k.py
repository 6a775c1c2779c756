"""The top-k in plain PyTorch. It gives the kernel's picks, but is slower than `torch.topk`."""

from torch import Tensor

from mla_fx.lowering.indexer_problem import TopKProblem
from mla_fx.ops.indexer import TopKCall, new_picks
from mla_fx.ops.policy import Policy

SORTED_AT_ONCE = 1 << 24


def supports(problem: TopKProblem, policy: Policy) -> str | None:
    return None


def run(problem: TopKProblem, call: TopKCall) -> tuple[Tensor, Tensor]:
    p, (_, indices) = problem, new_picks(call)
    step = max(SORTED_AT_ONCE // max(p.length, 1), 1)
    rows, picks = call.x.reshape(p.rows, p.length), indices.view(p.rows, p.k)
    for some, out in zip(rows.split(step), picks.split(step), strict=True):
        # Some of PyTorch's sorts go by the bits, and put a NaN with a sign bit last.
        order = some.masked_fill(some.isnan(), float("nan")).argsort(descending=True, stable=True)
        out.copy_(order[:, : p.k].sort().values)
    return call.x.gather(-1, indices), indices
