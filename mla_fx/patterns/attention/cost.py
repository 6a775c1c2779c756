"""Whether absorbing the up-projection pays."""

import sympy

from mla_fx.algebra.reads import Refusal, Space
from mla_fx.patterns.attention.operands import Operands
from mla_fx.patterns.refusals import Declined


def require_absorption_to_pay(
    space: Space, operands: Operands, queries: sympy.Expr, keys: sympy.Expr
) -> None:
    """Compares multiply-adds for one head of one request. The rope part costs the same both ways.

    Expanding projects every key; absorbing projects every query, but widens both products.
    """
    latent = operands.values.feature.extent
    absorbed = expanded = sympy.Integer(0)
    for cache in (operands.latent.cache, operands.values):
        if cache.projection is not None:
            head = cache.projection.feature.extent
            absorbed += queries * head * latent + queries * keys * latent
            expanded += keys * head * latent + queries * keys * head
    saving, facts = sympy.expand(expanded - absorbed), space.facts
    if not facts.hint(saving).is_number:
        raise Refusal(
            "the number of keys or queries depends on data, so whether absorbing the up-projection "
            "pays is unknown; absorb it in the model, or mask the keys instead of slicing them"
        )
    # The choice is one of speed alone, so within a declared range this call decides for all.
    saving = saving.xreplace({size: facts.hint(size) for size in facts.declared})
    if facts.hint(saving) > 0:
        if facts.may_guard:
            space.holds(saving > 0)
        return
    if facts.may_guard:
        facts.guard(saving <= 0)  # or this graph would serve short chunks too
    is_decode = facts.hint(queries) == 1
    raise Declined(
        f"the cache stays expanded, because for {'a step' if is_decode else 'a prompt'} of "
        f"{facts.hint(queries)} token{'s' * (not is_decode)} over {facts.hint(keys)} keys "
        "absorbing the up-projection would cost "
        f"{float(facts.hint(absorbed) / facts.hint(expanded)):.1f} times the FLOPs"
        + "; a decode step is another graph, with a report of its own"
        * (not is_decode)
    )
