"""The ops' implementations: each takes a call to its executor.

Without CUDA graphs this path costs more than a small kernel, so it is written for speed.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any

from mla_fx.lowering import attention_problem, experts_problem, indexer_problem, linear_problem
from mla_fx.lowering.registry import Executor, make_plan, planned
from mla_fx.lowering.torch.experts import packed_backward
from mla_fx.ops import attention, experts, indexer, linear, quantize
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.ops.experts_call import ExpertLinearCall
from mla_fx.ops.library import implement, implement_by_site, tensor_fields
from mla_fx.ops.linear_call import LinearCall
from mla_fx.ops.policy import policy_of
from mla_fx.torch_internals.direct import getter


def dispatch(
    op: Any,
    typed_call: Any,
    describe: Callable[[Any], Any],
    aliasing: Callable[[Any], Hashable] | None = None,
) -> None:
    """`aliasing` gives what else than layouts and numbers the problem depends on."""
    operation = op.name().removeprefix("mla_fx::")
    places = [*map(typed_call._fields.index, tensor_fields(typed_call))]
    numbers = operator.itemgetter(*(n for n in range(len(typed_call._fields)) if n not in places))

    defaults = tuple(map(typed_call._field_defaults.get, typed_call._fields))

    def plan_of(call: Any) -> tuple[Executor, Any]:
        layouts = [
            (n, t.dtype, t.shape, t.stride(), t.get_device(), t.data_ptr() & 15)
            for n in places
            if (t := call[n]) is not None
        ]
        known = planned((operation, numbers(call), aliasing and aliasing(call), *layouts))
        if not known:
            known.append(make_plan(operation, describe(call), policy_of(call)))
        return known[0]

    def run_anywhere(*args: Any) -> Any:
        call = tuple.__new__(typed_call, args + defaults[len(args) :])
        executor, plan = plan_of(call)
        return executor.run(plan, call)

    def run_at(site: Hashable) -> Callable[..., Any]:
        present = None  # a site's calls all have the same tensors absent

        def run(*args: Any) -> Any:
            nonlocal present
            call = tuple.__new__(typed_call, args + defaults[len(args) :])
            present = present or getter([n for n in places if call[n] is not None])
            tensors = present(args)
            alignments = [t.data_ptr() & 15 for t in tensors]
            device = tensors[0].get_device()
            known = planned((site, device, aliasing and aliasing(call), *alignments))
            if not known:
                known.append(plan_of(call))
            executor, plan = known[0]
            return executor.run(plan, call)

        return run_anywhere if site is None else run

    implement_by_site(op, run_at)


dispatch(attention.attention, AttentionCall, attention_problem.describe, attention_problem.aliasing)
dispatch(linear.linear, LinearCall, linear_problem.describe)
dispatch(experts.routed_product, ExpertLinearCall, experts_problem.describe)
dispatch(indexer.indexer, indexer.IndexerCall, indexer_problem.describe_indexer)
dispatch(indexer.top_k, indexer.TopKCall, indexer_problem.describe_top_k)
dispatch(quantize.quantize, quantize.QuantizeCall, quantize.checked_device)
implement(experts.packed_backward, lambda *args: packed_backward(experts.PackedBackwardCall(*args)))
