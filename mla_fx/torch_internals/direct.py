"""Calls that go straight to an op's implementation: Inductor's, and plain eager ones."""

import functools
import hashlib
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch._inductor.config
from torch import Tensor
from torch._inductor.codegen.custom_extern_kernel_codegen import (
    CUSTOM_EXTERN_KERNEL_CODEGEN,
    CustomCodegen,
)
from torch.autograd import forward_ad, profiler

_C: Any = torch._C
_PLAIN_TYPES = {Tensor, type(None)}
# Any other key is a mode, a transform such as vmap, or a tracer.
_USUAL_KEYS = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)
_OTHER_KEYS = ~_USUAL_KEYS.raw_repr()
_CONSTANTS = type(None), int, float, str, torch.dtype
GROUPS_KEPT = 256  # of calls with the same types and numbers
LAYOUTS_KEPT = 16  # in a group. Each costs the older ones a comparison.

RunAt = Callable[[Hashable], Callable[..., Any]]
Repeat = Callable[[tuple], Any]  # from a call's tensors to its results


def skip_the_dispatcher(op: Any, run_at: RunAt) -> None:
    """`run_at(site)` is the op's implementation. A profiler still records the op."""

    @functools.cache
    def at(site: str | None) -> Callable[..., Any]:
        run = run_at(site)
        return lambda *args: op(*args) if profiler._is_profiler_enabled else run(*args)

    def write_call(node: Any, writeline: Callable[[str], None]) -> None:
        from torch._inductor.virtualized import V

        # Under either name the wrapper writes its usual call, and does not come back here.
        node.python_kernel_name += ".__call__" if node.kwargs else f".at({_site(node)!r})"
        V.graph.wrapper_code.generate_fallback_kernel(node)

    op.at, op.directly, op.seen = at, at(None), SeenCalls(run_at)
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = CustomCodegen(python=write_call)


def _site(node: Any) -> str | None:
    """A digest of a call's layouts and numbers, if Inductor has fixed them all and asserts them."""
    if not (
        torch._inductor.config.size_asserts
        and all(isinstance(constant, _CONSTANTS) for constant in node.constant_args)
        and all(tensor.has_tensor_output() for tensor in node.inputs)
    ):
        return None
    layouts = [(t.get_dtype(), t.get_device(), *t.get_size(), *t.get_stride()) for t in node.inputs]
    if any(getattr(number, "free_symbols", None) for layout in layouts for number in layout):
        return None
    described = node.op_overload, node.unflatten_args(layouts, node.constant_args)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def is_plain_context() -> bool:
    """Whether no compiler, mode, transform or profiler wants to see this thread's calls."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or _C._is_torch_function_mode_enabled()
        or _C._dispatch_tls_local_include_set().raw_repr() & _OTHER_KEYS
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def is_plain_call(arguments: Sequence[Any]) -> bool:
    """Whether the dispatcher would only pass these on. It takes longer than a kernel's launch."""
    return is_plain_context() and not (
        not _PLAIN_TYPES.issuperset(map(type, arguments))
        or _C._any_requires_grad(*arguments)
        or getattr(arguments[0], "is_meta", False)
        or any(map(Tensor.is_neg, [t for t in arguments if t is not None]))
    )


def getter(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """As `itemgetter`, but one place gives a sequence too."""
    return operator.itemgetter(*places if len(places) > 1 else [slice(places[0], places[0] + 1)])


class _Seen(NamedTuple):
    matches: Callable[..., bool]  # dtypes, devices, sizes, strides, requires_grad and dispatch keys
    distinct: Callable[[tuple], tuple]  # `matches` refuses to see a tensor twice
    twins: list[tuple[int, int]]  # the places that held one tensor
    repeat: Repeat


class SeenCalls:
    """Recognises a plain call like one that passed its checks, at one look at its tensors.

    It holds no tensor. Threads need no lock, since a group is replaced and never changed.
    """

    def __init__(self, run_at: RunAt) -> None:
        self._run_at = run_at
        self._groups: dict[tuple, tuple[_Seen, ...]] = {}

    def find(self, tensors: tuple, numbers: tuple) -> Repeat | None:
        """Only in a plain context. The arguments may be anything."""
        try:
            group = self._groups[(*map(type, tensors + numbers), numbers)]
        except (KeyError, TypeError):
            return None
        for tensor in tensors:
            if tensor is not None and tensor.is_nested:  # `matches` would abort the process
                return None
        for matches, distinct, twins, repeat in group:
            if matches(*distinct(tensors)):
                for first, second in twins:
                    if tensors[first] is not tensors[second]:
                        break
                else:
                    return repeat
        return None

    def add(self, tensors: tuple, numbers: tuple, args: tuple, places: Sequence[int]) -> None:
        """A plain call that ran. The op's `args` follow from its layouts and numbers alone.

        At `places` they hold its tensors, or what the caller makes of them at each call.
        """
        if not all(isinstance(number, _CONSTANTS) for number in numbers):
            return
        firsts: dict[int, int] = {}
        pairs = [(firsts.setdefault(id(t), n), n) for n, t in enumerate(tensors) if t is not None]
        distinct = getter([*firsts.values()])
        guards = _C._dynamo.guards.TensorGuards(
            *distinct(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        others, order = [*args], [*range(len(tensors), len(tensors) + len(args))]
        for n, place in enumerate(places):
            others[place], order[place] = None, n
        run, arrange, rest = self._run_at(object()), getter(order), tuple(others)
        twins = [(first, second) for first, second in pairs if first != second]
        seen = _Seen(guards.check, distinct, twins, lambda given: run(*arrange(given + rest)))
        if len(self._groups) >= GROUPS_KEPT:
            self._groups.clear()
        key = *map(type, tensors + numbers), numbers
        self._groups[key] = seen, *self._groups.get(key, ())[: LAYOUTS_KEPT - 1]


def call(op: Any, tensors: Sequence[Any], *others: Any) -> Any:
    """Not through `op.seen`, which saves a linear little, and loses more when its rows vary."""
    return (op.directly if is_plain_call(tensors) else op)(*tensors, *others)
