"""What the plans of linears and of routed products share: choosing a tiling that works."""

import abc
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_fx.kernels.common import trials
from mla_fx.kernels.linear.tilings import Tiling
from mla_fx.lowering.device import Gpu
from mla_fx.lowering.triton import autotune
from mla_fx.lowering.triton.linear_kernels import Launch
from mla_fx.torch_internals.names import current_gpu, current_raw_stream

TILINGS_SEARCHED = 8


class Schedule(NamedTuple):
    tiling: Any
    launches: tuple[Launch, ...]
    sizes: tuple[int, ...]
    operands: Any = None  # of the specialized kernel
    new_partials: Any = None  # an allocator, for a linear with splits


def _is_specialized(tiling: Tiling | None) -> bool:
    return tiling is not None and tiling.kernel == "specialized"


class GemmPlan(abc.ABC):
    name: str  # of the work, in messages

    def __init__(self, device: torch.device, gpu: Gpu, search: bool) -> None:
        self.device, self.gpu, self.search = device, gpu, search
        self.is_interpreted = device.type != "cuda"
        self.schedule: Schedule | None = None

    @abc.abstractmethod
    def tilings(self, gluon: bool) -> Sequence[Tiling | None]:
        """Best first."""

    @abc.abstractmethod
    def compile(self, tiling: Any) -> Schedule:
        """This needs no GPU."""

    @abc.abstractmethod
    def launch(self, schedule: Schedule, call: Any) -> Tensor: ...

    @abc.abstractmethod
    def search_key(self) -> Hashable:
        """Problems with the same key share the result of a search."""

    @abc.abstractmethod
    def trial_call(self, tiling: Tiling) -> tuple["GemmPlan", Any]:
        """A plan and its call, with sizes off the tile and more steps than stages."""

    def candidates(self) -> list[Tiling | None]:
        """Only a search needs more than one."""
        count = TILINGS_SEARCHED if self.search else 1
        found = self.tilings(gluon=True)
        if not all(map(self._is_usable, filter(_is_specialized, found[:count]))):
            found = [tiling for tiling in found if not _is_specialized(tiling)]
        found = found[:count]
        return list(found if all(map(self._is_usable, found)) else self.tilings(False)[:count])

    def prepare(self, tiling: Tiling | None) -> Schedule:
        """Compiles the kernels, and loads them onto the current device."""
        schedule = self.compile(tiling)
        for launch in schedule.launches:
            launch.kernel.load()
        return schedule

    def run(self, call: Any) -> Tensor:
        if not self.is_interpreted and self.device.index != current_gpu():
            with torch.cuda.device(self.device):
                return self.run(call)
        return self.launch(self.schedule or self._choose(call), call)

    def pointers(self, *tensors: Tensor | None) -> list[Any]:
        if self.is_interpreted:
            return list(tensors)
        return [None if tensor is None else tensor.data_ptr() for tensor in tensors]

    def stream(self) -> int:
        return 0 if self.is_interpreted else current_raw_stream(self.device.index)

    def _is_usable(self, tiling: Tiling | None) -> bool:
        if tiling is None or tiling.kernel == "portable":
            return True

        def trial() -> None:
            plan, call = self.trial_call(tiling)
            both = tiling, next(filter(None, plan.tilings(gluon=False)))
            trials.require_agreement(*(plan.launch(plan.prepare(t), call) for t in both))

        name = f"the Gluon kernel for {self.name} ({tiling.kernel})"
        stand_in = "pipelined" if _is_specialized(tiling) else "portable"
        subject = trials.Subject(name, f"the {stand_in} one", "linear")
        place = trials.Place(self.device, self.gpu.arch)
        return trials.tuned(subject, place, trial, lambda: self.prepare(tiling)) is not None

    def _choose(self, call: Any) -> Schedule:
        candidates = self.candidates()
        best = autotune.fastest(
            self.search_key(),
            candidates,
            lambda tiling: self.launch(self.prepare(tiling), call),
            self.device,
        )
        schedule = self.prepare(candidates[best or 0])
        if not trials.is_capturing(self.device):  # else a later call can search and try
            self.schedule = schedule
        return schedule
