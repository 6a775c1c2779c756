"""Declines an attention that stock Inductor runs faster."""

import torch
from torch.fx import Node

from mla_fx.algebra.facts import MEAN_SIZES, Facts, operation
from mla_fx.algebra.reads import extent_of
from mla_fx.lowering.attention_problem import describe
from mla_fx.lowering.estimate import estimate, rates
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.patterns.attention.match import Attention
from mla_fx.patterns.attention.sites import FUSED_ATTENTION
from mla_fx.patterns.refusals import Declined
from mla_fx.rewrites.rule import at_this_call
from mla_fx.rewrites.stock_time import freed_by, time_of

# Toy problems are always rewritten, so that a small test shows what a real model gets.
TOY_SCORES, TOY_KEYS = 2**16, 512
TOY_SCORES_ON_A_CPU = 2**20
GROWN_KEYS = 4096  # a dynamic length is judged at no fewer, since caches grow


def require_a_gain(
    facts: Facts, match: Attention, call: AttentionCall, replaced: list[Node], added: set[Node]
) -> None:
    """`call` is of nodes."""
    keys = extent_of(match.key)
    scores = keys * extent_of((*match.batch, *match.tokens, *match.heads))
    owner = facts.graph.owning_module
    if facts.is_data_dependent(scores) or (owner and MEAN_SIZES in owner.meta):
        return
    growth = -(-GROWN_KEYS // max(facts.hint(keys), 1))
    grown = {size: size * growth for size in keys.free_symbols}
    problem, freed = describe(at_this_call(facts, call, grown)), freed_by(replaced)
    if problem.device.type not in ("cpu", "cuda"):
        return
    machine = rates(problem.device)
    stock = time_of(facts, freed, machine, grown)
    ours = estimate(problem), time_of(facts, added, machine, grown)
    ratio = sum(map(sum, ours)) / max(sum(stock), 1e-9)
    if ratio <= 1:
        return
    on_a_cpu = problem.device.type == "cpu"
    toy = [scores <= TOY_SCORES_ON_A_CPU] if on_a_cpu else [scores <= TOY_SCORES, keys <= TOY_KEYS]
    if all(map(facts.hint, toy)):
        for claim in filter(facts.may_assume, toy):
            facts.guard(claim)
        return
    if any(operation(node) in FUSED_ATTENTION for node in freed):
        cause = "PyTorch's fused SDPA serves it already"
    elif on_a_cpu:
        cause = "on a CPU our products are plain float32 ones"
    elif torch.float32 in (problem.call.q_latent.dtype, problem.latent.dtype):
        cause = "float32 takes our kernel three products for one; bfloat16 is far faster"
    elif sum(part.launches for part in ours) > stock.work:
        cause = "it is so small that launching the kernels takes most of the time"
    else:
        cause = "our kernel is slow for this many rows, or this layout of the cache, on this GPU"
    raise Declined(f"fused, it would take about {ratio:.1f} times as long: {cause}")
