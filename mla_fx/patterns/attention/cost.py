"""Whether absorbing the up-projection pays."""

import sympy

from mla_fx.patterns.attention.operands import Operands
from mla_fx.patterns.indexing import Refusal, Space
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
    if facts.hint(saving) > 0:
        if facts.may_guard:
            space.holds(saving > 0)
        return
    if facts.may_guard:
        facts.guard(saving <= 0)  # or this graph would serve short chunks too
    raise Declined(
        f"the cache stays expanded, because for a prompt of {facts.hint(queries)} tokens over "
        f"{facts.hint(keys)} keys absorbing the up-projection would cost "
        f"{float(facts.hint(absorbed) / facts.hint(expanded)):.1f} times the FLOPs; nothing to do: "
        "decode steps and short chunks are absorbed"
    )
