"""A bounded cache of device buffers that is safe under threads, streams and graph capture."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from mla_fx.kernels.common.trials import is_capturing
from mla_fx.torch_internals.names import current_raw_stream

Buffers = tuple[Tensor, ...]
Layouts = Sequence[tuple[Any, torch.dtype]]  # a shape and a type for each buffer


def current_stream(device: torch.device) -> int:
    return 0 if device.index is None else current_raw_stream(device.index)


def _bytes(buffers: Buffers) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def _allocate(layouts: Layouts, device: torch.device) -> Buffers:
    return tuple(torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts)


def _allocate_to_keep(layouts: Layouts, device: torch.device) -> Buffers:
    """On another thread, for the caller's stream.

    While `mode="reduce-overhead"` warms up, this thread allocates from the graphs' own pool, where
    nothing may outlive the call. Under `inference_mode` it makes tensors that later calls could
    not write to.
    """
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def allocate() -> Buffers:
        if stream is None:
            return _allocate(layouts, device)
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return _allocate(layouts, device)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(allocate).result()


class BufferCache:
    """Each thread and stream has its own buffers, so the stream orders all their uses and reuse.

    A captured graph holds addresses, and does not say when it dies. Constant buffers that a capture
    finds are therefore pinned for good, within bounds of their own. In every other case the capture
    gets new buffers from the graph's pool, and records the work that fills them.
    """

    def __init__(self, most_entries: int, most_bytes: int) -> None:
        self.most_entries, self.most_bytes = most_entries, most_bytes
        self.recent: OrderedDict[tuple, Buffers] = OrderedDict()
        self.pinned: dict[tuple, Buffers] = {}
        self._lock = threading.Lock()

    def get(
        self,
        name: Hashable,
        device: torch.device,
        layouts: Callable[[], Layouts],
        fill: Callable[[Buffers], Any] | None,
        constant: bool,
    ) -> Buffers:
        """`fill` runs once on new buffers. `constant`: nothing writes to them after that."""
        key = name, device, current_stream(device), threading.get_ident()
        capturing = is_capturing(device)
        with self._lock:
            if capturing and constant:  # a capture rarely runs on the stream of its warm-up
                key = next((k for k in (*self.pinned, *self.recent) if k[:2] == key[:2]), key)
            found = self.pinned.get(key)
            if found is None and key in self.recent:
                self.recent.move_to_end(key)
                if not capturing or (constant and self._pin(key)):
                    found = self.recent.get(key) or self.pinned[key]
        if found is not None:
            return found
        buffers = (_allocate if capturing else _allocate_to_keep)(layouts(), device)
        if fill is not None:
            fill(buffers)
        if not capturing and _bytes(buffers) <= self.most_bytes:
            with self._lock:
                self.recent[key] = buffers
                while not self._within_bounds([*self.recent.values()]):
                    self.recent.popitem(last=False)
        return buffers

    def _pin(self, key: tuple) -> bool:
        if not self._within_bounds([*self.pinned.values(), self.recent[key]]):
            return False
        self.pinned[key] = self.recent.pop(key)
        return True

    def _within_bounds(self, entries: list[Buffers]) -> bool:
        return len(entries) <= self.most_entries and sum(map(_bytes, entries)) <= self.most_bytes


CACHE = BufferCache(most_entries=128, most_bytes=256 << 20)
