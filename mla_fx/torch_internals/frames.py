"""Dynamo keeps its state on code objects, where all who compile that code share it.

`Trial` compiles beside the user's own compiled functions, and then takes its state away again.
"""

import contextlib
import inspect
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch._dynamo import config, convert_frame, eval_frame, guards, pgo
from torch._dynamo.types import FrameAction, FrameExecStrategy

TRACING_ERRORS = (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError)

_RETIRED = "<mla_fx.explain>"
_NO_LIMIT = 1 << 20


def is_about_data(dynamo_message: str) -> bool:
    """Whether Dynamo stopped because the code reads a tensor's values."""
    heading = dynamo_message.strip().split("\n")[0].lower()
    return any(
        sign in heading for sign in ("item()", "tolist", "data-dependent", "tensor_variable")
    )


def uncompiled(model: Any) -> tuple[Any, dict[str, Any]]:
    """The model without its own compilation, and the keywords that `torch.compile` had for it."""
    if isinstance(model, torch._dynamo.OptimizedModule):
        return uncompiled(model._orig_mod)[0], _keywords(model.dynamo_ctx)
    if (in_place := getattr(model, "_compiled_call_impl", None)) is not None:
        return model._call_impl, uncompiled(in_place)[1]
    if isinstance(model, torch.nn.Module):
        return model, uncompiled(vars(model).get("forward"))[1]
    if inspect.isfunction(model) and (inner := eval_frame.innermost_fn(model)) is not model:
        context = _context_of(model)
        if isinstance(context, eval_frame.OptimizeContext):
            return inner, _keywords(context)
    return model, {}


def _context_of(compiled: Callable[..., Any]) -> Any:
    return inspect.getclosurevars(compiled).nonlocals.get("self")


def _backend_of(context: Any) -> Any:
    """With its mode and options. There is none where compilation is switched off."""
    return context and eval_frame.innermost_backend(context.callback)


def _keywords(context: Any) -> dict[str, Any]:
    if not isinstance(context, eval_frame.OptimizeContext):
        return {}
    backend = _backend_of(context)
    found = {"fullgraph": context.fullgraph, "dynamic": context._dynamic}
    if getattr(backend, "compiler_name", None) == "mla_fx":
        return found | backend.kwargs
    if patches := getattr(backend, "config", None):  # stock Inductor's
        return found | {"options": patches}
    return found


class _Stance(threading.local):
    """`torch.compiler.set_stance` for one thread. The others keep the stance that they had."""

    def __init__(self, others: Any) -> None:
        vars(self).update(vars(others))


class Trial:
    """One call of a function, compiled by `backend`, and what Dynamo met on the way."""

    def __init__(self, backend: Callable[..., Any], keywords: dict[str, Any]) -> None:
        self._backend, self._keywords = backend, keywords
        self.graph_breaks: list[str] = []  # each as `file:line: cause`
        self.recompile_limit: int = config.recompile_limit
        # The code that needs more compilations than that, if the user's own are counted too.
        self.over_the_limit: list[CodeType] = []

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Not for two threads at once."""
        compiled = torch.compile(function, backend=self._backend, **self._keywords)
        state: Any = eval_frame
        others = state._stance
        state._stance = stance = _Stance(others)
        vars(stance).update(vars(eval_frame.DynamoStance()))
        if not self._keywords.get("fullgraph"):
            # After a graph break, a compiled function inside would go to its own backend.
            vars(stance).update(backend=_backend_of(_context_of(compiled)))
        try:
            with self._apart():
                compiled(*args, **kwargs)
        finally:
            vars(stance).update(vars(others))  # another thread may yet put it back
            if state._stance is stance:
                state._stance = others

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        known = {id(code): code for code in _codes_seen()}
        for code in known.values():
            if _most_of_a_kind(_entries(code)) >= self.recompile_limit:
                # Dynamo may have given up on it, and will do so again when the user next calls.
                strategy = FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT)
                eval_frame.set_code_exec_strategy(code, strategy)
        breaks = len(torch._dynamo.utils.graph_break_reasons)
        counts = convert_frame.FRAME_COMPILE_COUNTER.copy()
        sizes_seen, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState)
        try:
            with config.patch(
                recompile_limit=_NO_LIMIT,
                accumulated_recompile_limit=_NO_LIMIT,
                error_on_recompile=False,
            ):
                yield
        finally:
            with convert_frame.compile_lock:
                pgo._CODE_STATE = sizes_seen
                for frame, count in counts.items():
                    convert_frame.FRAME_COMPILE_COUNTER[frame] = count
                self.graph_breaks = _described(torch._dynamo.utils.graph_break_reasons[breaks:])
                for code in _codes_seen():
                    self._withdraw_from(code, is_new=id(code) not in known)

    def _withdraw_from(self, code: CodeType, is_new: bool) -> None:
        entries = _entries(code)
        ours = [e for e in entries if getattr(e.backend, "compiler_fn", None) is self._backend]
        if not (ours or is_new):
            return
        theirs = [entry for entry in entries if entry not in ours]
        needed = max(_most_of_a_kind(ours), _most_of_a_kind(theirs) + bool(ours))
        if needed > self.recompile_limit:
            self.over_the_limit.append(code)
        # Retired entries still count towards the accumulated limit. Past it, code runs eagerly.
        if not theirs or len(entries) > config.accumulated_recompile_limit // 2:
            eval_frame.reset_code(code)
            _forget(code)
        else:
            for entry in ours:
                _retire(entry)


def _codes_seen() -> list[CodeType]:
    return [code for seen in convert_frame.input_codes.seen if (code := seen()) is not None]


def _forget(code: CodeType) -> None:
    tracker = convert_frame.input_codes
    tracker.seen[:] = [seen for seen in tracker.seen if seen() is not code]
    tracker.seen_ids.discard(id(code))


def _entries(code: CodeType) -> list[Any]:
    return list(eval_frame._debug_get_cache_entry_list(code))


def _most_of_a_kind(entries: list[Any]) -> int:
    """`recompile_limit` counts the entries apart that are tied to different objects."""
    ties = (entry.guard_manager.id_matched_objs for entry in entries)
    kinds = Counter(tuple(id(ref()) for ref in tie.values()) for tie in ties if _RETIRED not in tie)
    return max(kinds.values(), default=0)


def _retire(entry: Any) -> None:
    """One entry cannot be removed. This makes it match no call, and count for none."""
    manager: Any = entry.guard_manager
    retired = guards.DeletedGuardManagerWrapper("mla_fx.explain has finished with it")
    retired.id_matched_objs = {_RETIRED: weakref.ref(Trial)}
    if invalidate := getattr(guards, "_invalidate_cache_entry", None):
        invalidate(manager, retired)
    else:
        manager.extra_state.invalidate(manager.cache_entry, retired)


def _described(reasons: list[Any]) -> list[str]:
    found = []
    for reason in reasons:
        frame = reason.user_stack[-1] if reason.user_stack else None
        place = f"{frame.filename}:{frame.lineno}" if frame else "unknown:0"
        found.append(f"{place}: {reason.reason.strip().splitlines()[0]}")
    return list(dict.fromkeys(found))
