"""Launches the kernels before and after AITER's attention. Importing this imports Triton."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mla_fx.formats import Format
from mla_fx.kernels.aiter import LATENT, ROW
from mla_fx.kernels.aiter.arguments import MOST_MASKED_PARTS, Given, Made, Sizes, Variant
from mla_fx.kernels.aiter.finish import Results, finish_kernel
from mla_fx.kernels.aiter.prepare import COUNTERS, prepare_kernel
from mla_fx.kernels.common.launch import Value, compiled, pointer
from mla_fx.lowering.aiter.buffers import CACHE, current_stream
from mla_fx.lowering.aiter.listing import Listing
from mla_fx.lowering.aiter.routes import Route
from mla_fx.lowering.attention_problem import AttentionProblem
from mla_fx.lowering.device import Gpu
from mla_fx.lowering.layouts import Layout, row_alignment
from mla_fx.ops.attention_call import AttentionCall
from mla_fx.torch_internals import allocator
from mla_fx.torch_internals.names import assert_async

KEYS_A_STEP = 1024
CTAS_AN_SM = 4
_REMEDY = "set mla_fx.executor to 'triton'"
_given = operator.attrgetter(*Given._fields)


def _declare(layout: Layout | None) -> tuple[Any, Any, Any]:
    """Its pointer, its strides as declared, and as given. Only queries are read in wide loads."""
    if layout is None:
        return None, None, None
    unit, wide = layout.dtype.itemsize, layout.shape[-1] > 1 and len(layout.shape) == 3
    alignment = row_alignment(layout) if wide else unit
    declared: list[Any] = [Value("i64", alignment // unit)] * (len(layout.shape) - 1)
    declared.append(1 if wide and layout.strides[-1] == 1 else Value("i64"))
    given = (stride * (size > 1) for size, stride in zip(layout.shape, layout.strides, strict=True))
    return pointer(layout.dtype, alignment), tuple(declared), tuple(given)


def _addresses(tensors: Sequence[Tensor | None]) -> tuple:
    return tuple([None if t is None else t.data_ptr() for t in tensors])


class Launches:
    """They serve every call of one layout. A kernel is compiled when it is first needed."""

    def __init__(
        self, p: AttentionProblem, listing: Listing, route: Route, gpu: Gpu, query_scale: float
    ) -> None:
        self.problem, self.listing, self.route, self.gpu = p, listing, route, gpu
        call, kernel, fixed = p.call, route.kernel, listing.keys_each is not None
        self.variant = v = self._variant()
        self.sizes = sizes = self._sizes(query_scale)
        self.pointers = _addresses if p.device.type == "cuda" else tuple  # as the interpreter wants

        several, listed = listing.tokens_each != 1, not listing.is_constant
        moves = several and not fixed
        scales_out = call.latent_scale is not None
        self.in_place = not moves and route.heads == listing.heads and p.out_dtype == torch.bfloat16
        # A result that must be NaN needs no second kernel: its query is made NaN.
        zeroes = call.qo_indptr is not None or not (fixed or call.nan_if_empty)
        self.finishes = not self.in_place or zeroes or scales_out or call.return_lse
        self.only_joins = kernel.cache == "bf16" and not (
            listed
            or any((call.row_scale, call.latent_scale, call.rope_scale))
            or query_scale != 1
            or route.heads != listing.heads
            or {v.q_latent_element, v.q_rope_element} != {v.element}
        )

        def wanted(is_needed: Any, size: int = 1, dtype: torch.dtype = torch.int32) -> Any:
            return ((size,), dtype) if is_needed else None

        self.made = Made(
            q=((listing.tokens, route.heads, ROW), route.q_dtype),
            q_scale=wanted(kernel.queries == "fp8", dtype=torch.float32),
            kv_scale=wanted(kernel.cache == "fp8", dtype=torch.float32),
            qo_indptr=wanted(v.ragged, listing.lists + 1),
            kv_indptr=wanted(not fixed, listing.lists + 1),
            kv_indices=wanted(listed, sizes.room),
            out_scale=wanted(scales_out, dtype=torch.float32),
            places=wanted(listed and self.finishes, listing.tokens),
            lists_fit=wanted(listing.may_overflow),
            lengths_fit=wanted(several and call.kv_lens),
            counts=wanted(v.masked, listing.lists * sizes.parts),
            counters=wanted(v.masked or v.quantizes, COUNTERS.value),
        )
        self.allocators = [
            layout and allocator(layout[0], layout[1], p.device) for layout in self.made[:-1]
        ]
        self.out = allocator(call.q_latent.shape, p.out_dtype, p.device)
        self.lse = allocator(
            call.q_latent.shape[:2] if call.return_lse else (0,), torch.float32, p.device
        )
        self.aiter_out = allocator((listing.tokens, route.heads, LATENT), torch.bfloat16, p.device)

    def _variant(self) -> Variant:
        call, listing, route = self.problem.call, self.listing, self.route
        types = call.q_latent.dtype, call.q_rope.dtype, route.q_dtype
        q_latent, q_rope, element = (Format.of(dtype).element for dtype in types)
        return Variant(
            heads=self.problem.heads,
            folded_heads=listing.heads,
            padded_heads=route.heads,
            by_token=listing.by_token,
            ragged=listing.tokens_each is None,
            masked=bool(call.visible or call.indices),
            causal=call.causal,
            torch_indexing=call.torch_indexing,
            nan_if_empty=call.nan_if_empty,
            q_latent_element=q_latent,
            q_rope_element=q_rope,
            element=element,
            keeps_fp8=route.keeps_fp8,
            quantizes=route.kernel.queries == "fp8" and not route.keeps_fp8,
            scales_values=route.kernel.scales_values,
            rows=128 if self.gpu.arch == "interpreter" else 16,  # its time goes by CTAs
            keys=KEYS_A_STEP,
        )

    def _sizes(self, query_scale: float) -> Sizes:
        p, listing, v = self.problem, self.listing, self.variant
        pages, page_size, _ = p.call.latent_cache.shape
        entries_each = p.entries // p.call.requests
        row_steps = -(-listing.tokens * v.padded_heads // (listing.lists * v.rows))
        key_steps = (
            0 if listing.is_constant else -(-(p.picks or entries_each * page_size) // v.keys)
        )
        parts = min(
            max(row_steps, key_steps), -(-CTAS_AN_SM * self.gpu.multiprocessors // listing.lists)
        )
        padding = listing.tokens + listing.lists if listing.keys_each is None else 0
        return Sizes(
            requests=p.call.requests,
            lists=listing.lists,
            parts=min(parts, MOST_MASKED_PARTS.value) if v.masked else parts,
            tokens=listing.tokens,
            tokens_each=listing.tokens_each or 0,
            request_tokens=p.tokens_per_request or 0,
            picks=p.picks or 0,
            entries=p.entries,
            entries_each=entries_each,
            pages=pages,
            page_size=page_size,
            page_step=listing.page_step,
            slot_step=listing.slot_step,
            slots=listing.slots,
            room=listing.slots + padding,
            query_scale=query_scale,
        )

    def compile_prepare(self) -> tuple[Any, tuple]:
        """The kernel, and the strides to pass."""
        pointers, declared, strides = zip(*map(_declare, _given(self.problem.call)), strict=True)
        sizes = Sizes(*[Value("i32")] * len(Sizes._fields))._replace(query_scale=Value("fp32"))
        made = Made(*(layout and pointer(layout[1], 16) for layout in self.made))
        arguments = Given(*pointers), Given(*declared), sizes, made, self.variant
        return compiled(prepare_kernel, arguments, self.problem.device, self.gpu.arch), strides

    def compile_finish(self) -> Any:
        p, floats = self.problem, pointer(torch.float32, 4)
        results = Results(
            aiter_out=None if self.in_place else pointer(torch.bfloat16, 16),
            aiter_lse=floats if p.call.return_lse else None,
            out_scale=self.made.out_scale and floats,
            places=self.made.places and pointer(torch.int32, 4),
            out=pointer(p.out_dtype, 16),
            lse=floats if p.call.return_lse else None,
        )
        return compiled(
            finish_kernel, (results, Value("i32"), self.variant), p.device, self.gpu.arch
        )

    @functools.cached_property
    def _prepare(self) -> tuple[Any, tuple]:
        kernel, strides = self.compile_prepare()
        kernel.load()
        return kernel, strides

    @functools.cached_property
    def _finish(self) -> Any:
        (kernel := self.compile_finish()).load()
        return kernel

    def prepare(self, call: AttentionCall) -> Made:
        if self.only_joins and _are_joined(call.q_latent, call.q_rope):
            shape = self.made.q[0]
            return Made(call.q_latent.as_strided(shape, (shape[1] * ROW, ROW, 1)))
        (kernel, strides), sizes, device = self._prepare, self.sizes, self.problem.device
        ctas, counters = sizes.lists * sizes.parts, None
        if self.made.counters:
            layouts, ctas = [self.made.counters], 2 * ctas
            (counters,) = CACHE.get("counters", device, lambda: layouts, _zero, constant=False)
        made = Made._make([*(allocate and allocate() for allocate in self.allocators), counters])
        arguments = self.pointers(_given(call)), strides, sizes, self.pointers(made)
        kernel((ctas, 1), current_stream(device), *arguments, None)
        if made.lists_fit is not None:
            assert_async(
                made.lists_fit,
                f"mla_fx: AITER cannot take this many keys that requests share; {_REMEDY}",
            )
        if made.lengths_fit is not None:  # AITER aligns the causal mask with the last key listed
            assert_async(
                made.lengths_fit,
                f"mla_fx: AITER cannot mask causally by a length beyond the cache's; {_REMEDY}",
            )
        return made

    def finish(self, made: Made, found: Tensor, found_lse: Tensor | None) -> tuple[Tensor, Tensor]:
        shape, lse = self.problem.call.q_latent.shape, self.lse()
        out = (
            self.out()
            if not self.in_place
            else found
            if found.shape == shape
            else found.view(shape)
        )
        if self.finishes:
            results = found, found_lse, made.out_scale, made.places, out, lse
            grid = -(-shape[0] * shape[1] // self.variant.rows), 1
            stream = current_stream(self.problem.device)
            self._finish(grid, stream, self.pointers(results), self.sizes.tokens, None)
        return out, lse


def _zero(buffers: Sequence[Tensor]) -> None:
    buffers[0].zero_()


def _are_joined(latent: Tensor, rope: Tensor) -> bool:
    """Whether they are the two parts of one aligned, contiguous tensor."""
    address, (tokens, heads, _) = latent.data_ptr(), latent.shape
    if address % 16 or rope.data_ptr() - address != 2 * LATENT:
        return False
    wanted = heads * ROW, ROW, 1
    return latent.untyped_storage() is rope.untyped_storage() and all(
        (a == wanted[0] or tokens == 1) and (b == ROW or heads == 1) and c == 1
        for a, b, c in (latent.stride(), rope.stride())
    )
