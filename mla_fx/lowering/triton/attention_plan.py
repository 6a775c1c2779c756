"""Chooses a tiling: the best by the rules or by timing, among those that work on this machine."""

import dataclasses
import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from mla_fx.errors import ExecutorError
from mla_fx.formats import BLOCK
from mla_fx.kernels.attention.arguments import Tiling
from mla_fx.kernels.attention.tilings import search_space, tilings
from mla_fx.kernels.common import trials
from mla_fx.lowering.attention_problem import AttentionProblem, describe
from mla_fx.lowering.device import Gpu
from mla_fx.lowering.torch import attention as torch_executor
from mla_fx.lowering.triton.attention_kernels import FORMATS, workload_of
from mla_fx.lowering.triton.attention_launch import Launches, addresses_of, layouts_of, prepare
from mla_fx.lowering.triton.autotune import fastest
from mla_fx.ops.attention_call import AttentionCall


@dataclasses.dataclass(eq=False)
class Plan:
    problem: AttentionProblem
    gpu: Gpu
    preferred: Tiling | None = None  # over the rules' choice, where it suits the tensors' layout
    searching: bool = False  # for a preferred tiling, at the next call that allows it

    def run(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        launches = self.launches(call)
        if launches is None:
            return torch_executor.run(None, call)
        return launches.start(call, addresses_of(call))

    def launches(self, call: AttentionCall) -> Launches | None:
        """None if there is nothing for a kernel to read."""
        table = call.latent_cache if call.kv_indices is None else call.kv_indices
        if 0 in (call.requests, *call.q_latent.shape, *call.latent_cache.shape, len(table)):
            return None
        if call.qo_indptr is None and (tokens := len(call.q_latent)) % call.requests:
            raise ValueError(f"{call.requests} requests cannot share {tokens} tokens equally")
        work = workload_of(self.problem, layouts_of(call))
        with torch.cuda.device(call.q_latent.get_device()):  # the CPU's -1 changes nothing
            if self.searching:
                self._search(search_space(self.gpu.arch, work), call)
            candidates = list(tilings(self.gpu.arch, work))
            if self.preferred and (work.suits_gluon or not self.preferred.gluon):
                candidates.insert(0, self.preferred)
            return self._first_usable(candidates, call)

    def _first_usable(self, candidates: Iterable[Tiling], call: AttentionCall) -> Launches:
        for tiling in candidates:
            if launches := self._prepare(tiling, call):
                return launches
        raise ExecutorError(
            f"no attention kernel fits the {self.gpu.shared_memory} bytes of shared memory of "
            f"this {self.gpu.arch}; use the torch executor"
        )

    def _prepare(self, tiling: Tiling, call: AttentionCall) -> Launches | None:
        p = self.problem
        build = functools.partial(prepare, p, self.gpu, tiling, call)
        if not tiling.gluon:
            return build()
        cache = FORMATS.get(p.cache_dtype, "16-bit")
        name = f"the Gluon attention kernel for {tiling.rows} rows over a {cache} cache"
        subject = trials.Subject(name, "the portable one", "attention")
        trial = functools.partial(_try_tiling, tiling, p.cache_dtype, self.gpu, p.device)
        return trials.tuned(subject, trials.Place(p.device, self.gpu.arch), trial, build)

    def _search(self, space: list[Tiling], call: AttentionCall) -> None:
        ready = {t: launches for t in space if (launches := self._prepare(t, call))}
        fitting, addresses = list(ready), addresses_of(call)
        device = self.problem.device
        best = fastest(self.problem, fitting, lambda t: ready[t].start(call, addresses), device)
        if best is not None:
            self.preferred, self.searching = fitting[best], False


def _try_tiling(tiling: Tiling, cache: torch.dtype, gpu: Gpu, device: torch.device) -> None:
    """Against the portable kernel. With few CTAs, each takes many tiles and a request is split."""
    call = _small_call(tiling.rows // 16, cache, device)
    plan = Plan(describe(call), gpu._replace(multiprocessors=3))
    work = workload_of(plan.problem, layouts_of(call))._replace(suits_gluon=False)
    portable = plan._first_usable(tilings(gpu.arch, work), call)
    tuned = prepare(plan.problem, plan.gpu, tiling._replace(group_size=1), call)
    if tuned is None:
        raise MemoryError("it takes more shared memory than the GPU has")
    trials.require_agreement(*(run.start(call, addresses_of(call))[0] for run in (tuned, portable)))


def _small_call(tokens: int, cache: torch.dtype, device: torch.device) -> AttentionCall:
    """Two causal requests of DeepSeek's widths, on shuffled pages."""
    dice, pages, widths = torch.Generator().manual_seed(0), 96, [512, 64]

    def normal(dtype: torch.dtype, *shape: int) -> list[Tensor]:
        return [torch.randn(*shape, n, generator=dice).to(dtype).to(device) for n in widths]

    def uniform(low: int, high: int, values_each: int) -> list[Tensor]:
        shapes = [(pages, 16, n // values_each) for n in widths]
        return [torch.randint(low, high, s, generator=dice).byte().to(device) for s in shapes]

    packed = cache == torch.uint8
    q_latent, q_rope = normal(torch.bfloat16 if cache in FORMATS else cache, 2 * tokens, 16)
    latent, rope = uniform(0, 256, 2) if packed else normal(cache, pages, 16)
    latent_scale, rope_scale = uniform(123, 127, BLOCK) if packed else (None, None)
    return AttentionCall(
        *(q_latent, q_rope, latent, rope, 2),
        kv_indices=torch.randperm(pages, generator=dice).to(device),
        kv_lens=torch.tensor([700, 130], device=device),
        latent_scale=latent_scale,
        rope_scale=rope_scale,
        scale=sum(widths) ** -0.5,
        causal=True,
    )
