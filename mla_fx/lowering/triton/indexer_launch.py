"""Plans and launches the indexer and the top-k. Making a plan needs no GPU."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from mla_fx.formats import Format
from mla_fx.kernels.common.launch import Value, compiled, pointer
from mla_fx.kernels.indexer import tilings
from mla_fx.kernels.indexer.relevance import Arguments, Strided, relevance_kernel
from mla_fx.kernels.indexer.tilings import Round, Tiling, Variant, padded
from mla_fx.kernels.indexer.top_k import top_k_kernel
from mla_fx.lowering.device import Gpu, cuda_arch
from mla_fx.lowering.indexer_problem import IndexerProblem, TopKProblem
from mla_fx.lowering.layouts import Layout, has_aligned_rows
from mla_fx.lowering.torch import indexer as torch_executor
from mla_fx.lowering.triton.indexer import product_type
from mla_fx.ops.indexer import IndexerCall, TopKCall, new_picks, new_relevance
from mla_fx.torch_internals.names import current_gpu, current_raw_stream

GUESSES = 16  # smooth data takes about ten
MOST_CANDIDATES = 1 << 24  # between the rounds of a top-k; each takes up to 8 bytes
_TENSORS = Arguments._fields[: Arguments._fields.index("out")]
_ABSENT = Strided(None, None, None, None)
_TRITON_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class IndexerPlan:
    def __init__(
        self, problem: IndexerProblem, gpu: Gpu, precision: str, tiling: Tiling | None = None
    ) -> None:
        p = self.problem = problem
        self.is_empty = 0 in (p.batch, p.tokens, p.heads, p.width, p.length)
        if self.is_empty:
            return
        itemsize = product_type(p).itemsize
        reads_a_mask = bool(p.layouts.visible or p.layouts.bias)
        sizes = p.tokens, p.heads, p.width, itemsize
        t = tiling or tilings.tiling_for(*sizes, reads_a_mask, gpu.shared_memory)
        token_blocks = p.batch * -(-p.tokens // t.tokens)
        span = tilings.span_for(t, token_blocks, p.length, gpu.multiprocessors)
        self.grid = token_blocks, -(-p.length // span)
        fill = p.layouts.fill
        self.numbers = p.tokens, p.length, span, -math.inf if fill is None else fill

        layouts = dict(zip(_TENSORS, p.layouts, strict=False))
        self.copied = [name for name, layout in layouts.items() if _needs_a_copy(name, layout)]
        layouts |= {name: _contiguous(layouts[name]) for name in self.copied}
        self.strides = [layout and _strides(name, layout) for name, layout in layouts.items()]
        tensors = [
            _declare(name, layout) if layout else _ABSENT for name, layout in layouts.items()
        ]
        numbers = Value("i32"), Value("i32"), Value("i32", t.keys), Value("fp32")
        declared = Arguments._make([*tensors, pointer(torch.float32, 16), *numbers])
        constants = _variant(p, t, gpu.arch, precision)
        options = {"num_warps": t.warps, "num_stages": t.stages, **_pdl(gpu.arch)}
        self.kernel = compiled(
            relevance_kernel, (declared, constants), p.device, gpu.arch, **options
        )

    def run(self, call: IndexerCall) -> Tensor:
        if self.is_empty:
            return torch_executor.run(self.problem, call)
        for name in self.copied:
            copy = getattr(call, name).clone(memory_format=torch.contiguous_format)
            call = call._replace(**{name: copy})  # type: ignore[arg-type]
        out = new_relevance(call)
        pairs: Any = zip(call, self.strides, strict=False)
        tensors = [
            (_address(tensor), *strides) if strides else _ABSENT for tensor, strides in pairs
        ]
        _launch(self.kernel, self.grid, out, (*tensors, _address(out), *self.numbers), None)
        return out


def _variant(p: IndexerProblem, tiling: Tiling, arch: str, precision: str) -> Variant:
    elements = [Format.of(layout.dtype).element for layout in p.layouts[:2]]
    # The interpreter has no bf16 arithmetic.
    product = "fp32" if arch == "interpreter" else _TRITON_NAMES[product_type(p)]
    # FP8 tensor cores sum with fewer bits than float32 has.
    is_fp8 = set(elements) == {"float8_e4m3fn"} and p.layouts.probe_scales is None
    if is_fp8 and precision == "fast" and cuda_arch(arch) >= 89 and p.width >= 32:
        product = "fp8e4nv"
    input_precision = "tf32x3" if product == "fp32" and cuda_arch(arch) else "ieee"
    sizes = tiling.tokens, tiling.keys, p.heads, padded(p.heads), p.width, padded(p.width)
    return Variant(*sizes, elements[0], elements[1], product, input_precision, cuda_arch(arch))


def _needs_a_copy(name: str, layout: Layout | None) -> bool:
    if layout and name in ("probes", "keys"):
        return not has_aligned_rows(layout)
    return layout is not None and name in ("visible", "bias") and layout.strides[-1] != 1


def _contiguous(layout: Layout) -> Layout:
    strides = torch.empty(layout.shape, device="meta").stride()
    return layout._replace(strides=strides, misalignment=0)


def _strides(name: str, layout: Layout) -> tuple[int, ...]:
    """As `Strided` has them."""
    strides = [stride * (n > 1) for n, stride in zip(layout.shape, layout.strides, strict=True)]
    if name.startswith("key"):
        strides.insert(1, 0)
    return (*strides, 0)[:3]


def _declare(name: str, layout: Layout) -> Strided:
    if name in ("probes", "keys"):
        alignment = math.gcd(16, layout.shape[-1] * layout.dtype.itemsize)
        stride = Value("i64", alignment // layout.dtype.itemsize)
        return Strided(pointer(layout.dtype, alignment), stride, stride, stride)
    return Strided(pointer(layout.dtype, 1), *[Value("i64")] * 3)


class TopKPlan:
    def __init__(self, problem: TopKProblem, gpu: Gpu) -> None:
        p = self.problem = problem
        rounds = tilings.rounds_for(p.length, p.k) if p.rows and p.k else []
        self.rows_at_once = max(MOST_CANDIDATES // rounds[0].kept, 1) if rounds[1:] else p.rows
        self.rounds = [
            (each, _top_k_kernel(p, each, gpu.arch, each is rounds[0], each is rounds[-1]))
            for each in rounds
        ]

    def run(self, call: TopKCall) -> tuple[Tensor, Tensor]:
        p, picks = self.problem, new_picks(call)
        x = call.x.reshape(p.rows, p.length)
        if p.rows <= self.rows_at_once:
            self._pick(x, *picks)
        else:
            tensors = x, *(tensor.view(p.rows, p.k) for tensor in picks)
            for some in zip(*(t.split(self.rows_at_once) for t in tensors), strict=True):
                self._pick(*some)
        return picks

    def _pick(self, x: Tensor, *picks: Tensor) -> None:
        rows, k, origins = len(x), self.problem.k, None
        if x.stride(1) != 1:
            x = x.contiguous()
        for (length, chunk, kept), kernel in self.rounds:
            values, indices = picks
            if length > chunk:
                values = x.new_empty(rows, kept)
                indices = x.new_empty(rows, kept, dtype=torch.int32)
            tensors = map(_address, (x, origins, values, indices))
            numbers, constants = (x.stride(0), length, k, kept), (None,) * 5
            _launch(kernel, (rows, -(-length // chunk)), x, *tensors, *numbers, *constants)
            x, origins = values, indices


def _top_k_kernel(p: TopKProblem, each: Round, arch: str, is_first: bool, is_last: bool) -> Any:
    lanes = 64 if arch.startswith("gfx9") else 32
    warps = min(each.chunk // 8, tilings.MOST_THREADS) // lanes
    values, origins = pointer(p.dtype, 1), None if is_first else pointer(torch.int32, 1)
    tensors = values, origins, values, pointer(torch.int64 if is_last else torch.int32, 1)
    numbers = Value("i64"), Value("i32"), Value("i32"), Value("i32")
    constants = warps, lanes, each.chunk // (warps * lanes), GUESSES, cuda_arch(arch)
    declared = *tensors, *numbers, *constants
    return compiled(top_k_kernel, declared, p.device, arch, num_warps=warps, **_pdl(arch))


def _pdl(arch: str) -> dict[str, bool]:
    return {"launch_pdl": True} if cuda_arch(arch) >= 90 else {}


def _address(tensor: Tensor | None) -> Any:
    """The interpreter takes tensors for pointers."""
    return tensor.data_ptr() if tensor is not None and tensor.is_cuda else tensor


@functools.cache
def _loaded(kernel: Any) -> Any:
    kernel.load()
    return kernel


def _launch(kernel: Any, grid: tuple[int, int], beside: Tensor, *args: Any) -> None:
    device = beside.get_device()
    if beside.is_cuda and device != current_gpu():
        with torch.cuda.device(device):
            return _launch(kernel, grid, beside, *args)
    return _loaded(kernel)(grid, current_raw_stream(device) if beside.is_cuda else 0, *args)
