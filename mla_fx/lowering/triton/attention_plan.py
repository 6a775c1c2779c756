"""Chooses a tiling: the best by the rules or by timing, among those that work on this machine."""

import dataclasses
import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from mla_fx.errors import ExecutorError
from mla_fx.formats import BLOCK, MXFP4, Format
from mla_fx.kernels.attention.arguments import Tiling
from mla_fx.kernels.attention.tilings import search_space
from mla_fx.kernels.common import trials
from mla_fx.lowering.attention_problem import AttentionProblem, describe
from mla_fx.lowering.device import Gpu
from mla_fx.lowering.torch import attention as torch_executor
from mla_fx.lowering.triton.attention_kernels import tilings_for, variant_of
from mla_fx.lowering.triton.attention_launch import Launches, prepare
from mla_fx.lowering.triton.autotune import fastest
from mla_fx.ops.attention_call import AttentionCall


@dataclasses.dataclass(eq=False)
class Plan:
    problem: AttentionProblem
    gpu: Gpu
    searching: bool = False
    launches: Launches | None = None

    def run(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        if (launches := self.launches) is None:
            p = self.problem
            if 0 in (
                call.requests,
                p.entries,
                p.picks,
                *call.q_latent.shape,
                *call.latent_cache.shape,
            ):
                return torch_executor.run(None, call)  # there is nothing for a kernel to read
            if call.qo_indptr is None and (tokens := len(call.q_latent)) % call.requests:
                raise ValueError(f"{call.requests} requests cannot share {tokens} tokens equally")
            with torch.cuda.device(call.q_latent.get_device()):  # the CPU's -1 changes nothing
                launches = self._choose(call)
            if not trials.is_capturing(p.device):  # else a later call can search and try
                self.launches = launches
        return launches.start(call)

    def _choose(self, call: AttentionCall) -> Launches:
        p, by_rule = self.problem, tilings_for(self.problem, self.gpu.arch)
        if not self.searching:
            return self._first_usable(by_rule)
        space = search_space(by_rule)
        usable = functools.cache(lambda tiling: self._first_usable([tiling, *by_rule]))
        kind = variant_of(p, self.gpu.arch), p.requests, p.tokens, p.keys
        return usable(space[fastest(kind, space, lambda t: usable(t).start(call), p.device) or 0])

    def _first_usable(self, candidates: Iterable[Tiling]) -> Launches:
        for launches in filter(None, map(self._prepare, candidates)):
            return launches
        raise ExecutorError(
            f"no attention kernel fits the {self.gpu.shared_memory} bytes of shared memory of "
            f"this {self.gpu.arch}; use the torch executor"
        )

    def _prepare(self, tiling: Tiling) -> Launches | None:
        p = self.problem
        build = functools.partial(prepare, p, self.gpu, tiling)
        if not tiling.gluon:
            return build()
        name = f"the Gluon attention kernel for {tiling.rows} rows over a {p.latent} cache"
        subject = trials.Subject(name, "the portable one", "attention")
        trial = functools.partial(_try_tiling, tiling, p.latent, self.gpu, p.device)
        return trials.tuned(subject, trials.Place(p.device, self.gpu.arch), trial, build)


def _try_tiling(tiling: Tiling, cache: Format, gpu: Gpu, device: torch.device) -> None:
    """Against the portable kernel. With few CTAs, each takes many tiles and a request is split."""
    call = _small_call(tiling.rows // 16, cache, device)
    plan = Plan(describe(call), gpu._replace(multiprocessors=3))
    portable = plan._first_usable(t for t in tilings_for(plan.problem, gpu.arch) if not t.gluon)
    if (tuned := prepare(plan.problem, plan.gpu, tiling._replace(group_size=1))) is None:
        raise MemoryError("it takes more shared memory than the GPU has")
    trials.require_agreement(tuned.start(call)[0], portable.start(call)[0])


def _small_call(tokens: int, cache: Format, device: torch.device) -> AttentionCall:
    """Two causal requests of DeepSeek's widths, on shuffled pages."""
    dice, pages, widths = torch.Generator().manual_seed(0), 96, [512, 64]

    def normal(dtype: torch.dtype, *shape: int) -> list[Tensor]:
        return [torch.randn(*shape, n, generator=dice).to(dtype).to(device) for n in widths]

    def uniform(low: int, high: int, values_each: int) -> list[Tensor]:
        shapes = [(pages, 16, n // values_each) for n in widths]
        return [torch.randint(low, high, s, generator=dice).byte().to(device) for s in shapes]

    packed = cache == MXFP4
    q_latent, q_rope = normal(torch.bfloat16 if cache.bits < 16 else cache.dtype, 2 * tokens, 16)
    latent, rope = uniform(0, 256, 2) if packed else normal(cache.dtype, pages, 16)
    latent_scale, rope_scale = uniform(123, 127, BLOCK) if cache.block else (None, None)
    return AttentionCall(
        *(q_latent, q_rope, latent, rope, 2),
        kv_indices=torch.randperm(pages, generator=dice).to(device),
        kv_lens=torch.tensor([700, 130], device=device),
        latent_scale=latent_scale,
        rope_scale=rope_scale,
        scale=sum(widths) ** -0.5,
        causal=True,
    )
