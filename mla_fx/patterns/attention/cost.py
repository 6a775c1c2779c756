"""Whether absorbing the up-projection pays."""

import itertools

import sympy

from mla_fx.algebra.reads import Refusal, Space, extent_of
from mla_fx.patterns.attention.linear_maps import Matrix, matrices_in
from mla_fx.patterns.attention.operands import Operands
from mla_fx.patterns.refusals import Declined


def require_absorption_to_pay(
    space: Space, operands: Operands, queries: sympy.Expr, keys: sympy.Expr, attended: sympy.Expr
) -> None:
    """Compares multiply-adds for one head of one request. The rope part costs the same all ways.

    Expanding projects every key; absorbing projects every query, but widens both products. Where
    keys and values begin with the same layers, the graph may also keep those alone. Under a
    top-k mask, only an expansion reads more keys than the `attended`.
    """
    sides = [cache.projection for cache in (operands.latent.cache, operands.values)]
    layers = [side.layers if side else () for side in sides]
    heads = {axis for side in sides if side for axis in side.weight_axes}
    deepest = max(map(len, layers))

    def size(matrix: Matrix) -> sympy.Expr:
        return extent_of((*matrix.before, *matrix.after))

    def cost(kept: int) -> sympy.Expr:
        """If the graph keeps so many layers."""
        total, expansions = sympy.Integer(0), []
        for side in layers:
            width = side[:kept][-1].width if side[:kept] else operands.values.feature.extent
            absorbed = (matrix for layer in side[kept:] for matrix in matrices_in(layer.chain))
            total += queries * (
                (keys if kept == deepest else attended) * width + sum(map(size, absorbed))
            )
            expansions += [m for layer in side[:kept] for m in matrices_in(layer.chain, False)]
        return total + keys * sum(size(m) / extent_of(heads - set(m.heads)) for m in {*expansions})

    _require_less(space, cost(0), cost(deepest), queries, keys)
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*layers, strict=False))
    for kept, _ in enumerate(shared, 1):
        if sympy.expand(cost(kept) - cost(0)) != 0:  # a layer that only scales is always absorbed
            _require_less(space, cost(0), cost(kept), queries, keys)


def _require_less(
    space: Space, absorbed: sympy.Expr, expanded: sympy.Expr, queries: sympy.Expr, keys: sympy.Expr
) -> None:
    saving, facts = sympy.expand(expanded - absorbed), space.facts
    saving = saving.as_numer_denom()[0]  # a guard is on integers
    if not facts.typical(saving).is_number:
        raise Refusal(
            "the number of keys or queries depends on data, so whether absorbing the up-projection "
            "pays is unknown; absorb it in the model, or mask the keys instead of slicing them"
        )
    # The choice is one of speed alone, so within a declared range this call decides for all.
    saving = saving.xreplace({size: facts.typical(size) for size in facts.declared})
    if facts.typical(saving) > 0:
        if facts.may_guard:
            space.holds(saving > 0)
        return
    if facts.may_guard:
        facts.guard(saving <= 0)  # or this graph would serve short chunks too
    is_decode = facts.typical(queries) == 1
    raise Declined(
        f"the cache stays expanded, because for {'a step' if is_decode else 'a prompt'} of "
        f"{facts.typical(queries)} token{'s' * (not is_decode)} over {facts.typical(keys)} keys "
        "absorbing the up-projection would cost "
        f"{float(facts.typical(absorbed) / facts.typical(expanded)):.1f} times the FLOPs"
        + "; a decode step is another graph, with a report of its own"
        * (not is_decode)
    )
