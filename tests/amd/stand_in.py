"""A strict stand-in for AITER in plain PyTorch. It shares no code and no table with the package.

It has AITER v0.1.20's signatures and computes from the arguments that it gets. Where AITER would
abort, fault or be silently wrong it raises `Abort`. What AITER leaves unwritten is NaN.
"""

import importlib.machinery
import math
import re
import sys
import types

import torch

BF16, FP32, INT32 = torch.bfloat16, torch.float32, torch.int32
FP8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
GEMM_KEYS = {
    *("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "NUM_KSPLIT", "num_warps"),
    *("num_stages", "waves_per_eu", "matrix_instr_nonkdim", "cache_modifier"),
}


READ_AHEAD = 1024  # indices past the last list must be rows of the cache too


class Abort(BaseException):
    """Not an Exception, so that `except Exception` cannot hide it."""


def require(holds, rule):
    if not holds:
        raise Abort(rule)


def require_tensor(name, tensor, shape, *dtypes):
    require(isinstance(tensor, torch.Tensor), f"{name} is missing")
    require(tuple(tensor.shape) == tuple(shape), f"{name} has the wrong shape")
    require(tensor.dtype in dtypes, f"{name} has the wrong type {tensor.dtype}")
    require(tensor.is_contiguous(), f"{name} is not contiguous")


def round_to_mxfp4(x):
    blocks = x.double().nan_to_num(0).unflatten(-1, (-1, 32))  # the format has no NaN
    mantissa, exponent = torch.frexp(blocks.abs().amax(-1, keepdim=True))
    scale = 2.0 ** (exponent - 3 + (mantissa >= 1.75 / 2)).clamp(-127, 127).double()
    sizes = (blocks.abs() / scale).clamp_max(6)
    step = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
    return ((sizes / step).round() * step * scale).copysign(blocks).flatten(-2)


class StandIn:
    def __init__(self, arch, compute_units=8, version="0.1.20", cache_limit=2**32):
        """`cache_limit` binds only the kernels with 32-bit offsets."""
        self.arch, self.compute_units, self.version = arch, compute_units, version
        self.cache_limit, self.fp8 = cache_limit, FP8[arch]
        self.plans, self.dropped = [], set()

    def modules(self):
        """What to put in `sys.modules`."""
        contents = {
            "aiter": {
                "dtypes": types.SimpleNamespace(fp8=self.fp8),
                "get_mla_metadata_info_v1": self.get_mla_metadata_info_v1,
                "get_mla_metadata_v1": self.get_mla_metadata_v1,
            },
            "aiter._version": {"__version__": self.version},
            "aiter.mla": {
                "mla_decode_fwd": self.mla_decode_fwd,
                "mla_prefill_fwd": self.mla_prefill_fwd,
            },
            "aiter.jit.utils.chip_info": {
                "get_gfx": lambda: self.arch,
                "get_cu_num": lambda: self.compute_units,
            },
            "aiter.ops.triton.gemm.basic.gemm_a16wfp4": {"gemm_a16wfp4": self.gemm_a16wfp4},
        }
        if tuple(map(int, re.findall(r"\d+", self.version)[:3])) >= (0, 1, 27):
            contents["aiter"]["get_mla_decode_shape_support"] = self.get_mla_decode_shape_support
        modules = {}
        for name, members in contents.items():
            module = modules[name] = types.ModuleType(name)
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            vars(module).update(members, __spec__=spec, __path__=[])
        return modules

    def take_over(self):
        """For the rest of this process every device is an AMD GPU, and this is its AITER."""
        from mla_fx.lowering.aiter import installation

        sys.modules.update(self.modules())
        installation.architecture = lambda device: self.arch

    def _has_lse(self, persistent, q_dtype, kv_dtype, heads, tokens):
        """Whether the decode kernel writes a log-sum-exp. There must be such a kernel."""
        new = self.arch == "gfx950"
        narrow = heads == 16 and 1 <= tokens <= 4
        wide = heads in range(32, 129, 16)
        types = q_dtype, kv_dtype
        exists = lse = False
        if types == (BF16, BF16) and not persistent:
            exists = narrow or (tokens == 1 and heads in (8, 128, 64 if new else 32))
            lse = (heads, tokens) == (16, 1)
        elif types == (BF16, BF16):
            exists, lse = narrow or (wide and 1 <= tokens <= (4 if new else 1)), new
        elif types == (BF16, self.fp8) and persistent:
            exists = narrow or (wide and tokens == 1)
        elif types == (self.fp8, self.fp8) and persistent:
            exists = narrow or (wide and tokens == 1 and (new or heads != 64))
            lse = new and (heads, tokens) in ((16, 1), (16, 3), (16, 4), (64, 1), (128, 1))
        exists = exists and not (persistent and heads in self.dropped)
        require(exists, f"no kernel for {types}, {heads} heads, {tokens} tokens, {persistent=}")
        return lse

    def _has_64_bit_offsets(self, persistent, q_dtype, kv_dtype, heads, tokens):
        if self.arch != "gfx950" or q_dtype != kv_dtype:
            return False
        if q_dtype == BF16:
            return persistent or heads == 64
        return (heads, tokens) not in ((16, 2), (32, 1))

    def get_mla_decode_shape_support(
        self, num_heads, max_seqlen_q, q_dtype, kv_dtype, *, v_head_dim, return_lse, causal
    ):
        """As vLLM 0.35 calls it. `dropped` holds head counts that this release has lost."""
        if num_heads in self.dropped and num_heads > 32:
            raise ValueError("unsupported heads")
        return types.SimpleNamespace(native=True, supported=num_heads not in self.dropped)

    def get_mla_metadata_info_v1(
        self,
        batch_size,
        max_seqlen_qo,
        num_head_qo,
        q_dtype,
        kv_dtype,
        is_sparse,
        fast_mode=True,
        num_kv_splits=32,
        intra_batch_mode=False,
        max_split_per_batch=-1,
    ):
        require(fast_mode and not is_sparse and not intra_batch_mode, "an unlisted planner")
        self._has_lse(True, q_dtype, kv_dtype, num_head_qo, max_seqlen_qo)
        tiles, units = num_head_qo // 16, self.compute_units
        return (
            (2, torch.uint64),
            (units + 1, INT32),
            (((batch_size + units - 1) * tiles, 8), INT32),
            (batch_size * tiles + 1, INT32),
            ((batch_size * tiles, 2), INT32),
            (min(batch_size + units - 1, 2 * units - 2) * tiles, INT32),
        )

    def get_mla_metadata_v1(
        self,
        seqlens_qo_indptr,
        seqlens_kv_indptr,
        kv_last_page_lens,
        num_heads_per_head_k,
        num_heads_k,
        is_causal,
        work_metadata_ptrs,
        work_info_set,
        work_indptr,
        reduce_indptr,
        reduce_final_map,
        reduce_partial_map,
        page_size=1,
        kv_granularity=16,
        max_seqlen_qo=-1,
        uni_seqlen_qo=-1,
        fast_mode=True,
        topk=-1,
        max_split_per_batch=-1,
        intra_batch_mode=False,
        is_cp_round_robin=False,
        mla_version=0,
        dtype_q_nope=None,
        dtype_q_rope=None,
        dtype_kv_nope=None,
        dtype_kv_rope=None,
        dtype_q=None,
        dtype_kv=None,
    ):
        require(page_size == 1, "page_size must be 1")
        require(num_heads_k == 1 and is_causal and topk == -1, "an unlisted attention")
        require(not is_cp_round_robin and mla_version == 0, "an unlisted attention")
        require(max_split_per_batch == -1 or max_split_per_batch > 0, "no splits are allowed")
        require((self.arch, max_split_per_batch) != ("gfx950", 16), "16 splits can give NaN")
        counts, _ = self._lengths(seqlens_qo_indptr, seqlens_kv_indptr, kv_last_page_lens)
        require(set(counts) == {max_seqlen_qo} == {uni_seqlen_qo}, "uneven or wrong query lengths")
        heads = num_heads_per_head_k
        dtypes = dtype_q_nope or dtype_q or BF16, dtype_kv_nope or dtype_kv or BF16
        require(kv_granularity & (kv_granularity - 1) == 0, "kv_granularity is no power of two")
        require(kv_granularity >= (32 if (heads, dtypes[0]) == (64, self.fp8) else 16), "too fine")
        layouts = self.get_mla_metadata_info_v1(
            len(counts), max_seqlen_qo, heads, *dtypes, False, fast_mode, 32, intra_batch_mode
        )
        work = {
            "work_metadata_ptrs": work_metadata_ptrs,
            "work_indptr": work_indptr,
            "work_info_set": work_info_set,
            "reduce_indptr": reduce_indptr,
            "reduce_final_map": reduce_final_map,
            "reduce_partial_map": reduce_partial_map,
        }
        for (name, buffer), (shape, dtype) in zip(work.items(), layouts, strict=True):
            require_tensor(name, buffer, shape if isinstance(shape, tuple) else [shape], dtype)
            buffer.view(INT32).fill_(len(self.plans))  # so the plan lives in the buffers
        offsets = seqlens_qo_indptr, seqlens_kv_indptr
        self.plans.append(self._planned_for(*offsets, heads, dtypes, work.values()))

    @staticmethod
    def _planned_for(qo_indptr, kv_indptr, heads, dtypes, work):
        return {
            "query offsets": qo_indptr.tolist(),
            "key offsets": kv_indptr.tolist(),
            "heads": heads,
            "types": dtypes,
            "buffers": [buffer.data_ptr() for buffer in work],
        }

    def mla_decode_fwd(
        self,
        q,
        kv_buffer,
        o,
        qo_indptr,
        kv_indptr,
        kv_indices,
        kv_last_page_lens,
        max_seqlen_q,
        page_size=1,
        nhead_kv=1,
        sm_scale=None,
        logit_cap=0.0,
        num_kv_splits=None,
        num_kv_splits_indptr=None,
        work_meta_data=None,
        work_indptr=None,
        work_info_set=None,
        reduce_indptr=None,
        reduce_final_map=None,
        reduce_partial_map=None,
        q_scale=None,
        kv_scale=None,
        intra_batch_mode=False,
        return_logits=False,
        return_lse=False,
        g_kv_indptr=None,
        cp_world_size=1,
        cp_rank=0,
        causal=True,
    ):
        require(page_size == 1, "page_size must be 1")
        require(nhead_kv == 1 and causal and logit_cap == 0, "an unlisted attention")
        require(g_kv_indptr is None and cp_world_size == 1, "an unlisted attention")
        counts, lengths = self._lengths(qo_indptr, kv_indptr, kv_last_page_lens)
        self._check_operands(q, kv_buffer, o, kv_indices, sum(lengths))
        require(set(counts) == {max_seqlen_q}, "uneven query lengths, or a wrong max_seqlen_q")
        require(sum(counts) == len(q), "tokens without a request")
        heads, dtypes = q.shape[1], (q.dtype, kv_buffer.dtype)
        persistent = work_meta_data is not None
        has_lse = self._has_lse(persistent, *dtypes, heads, max_seqlen_q)
        if not self._has_64_bit_offsets(persistent, *dtypes, heads, max_seqlen_q):
            require(kv_buffer.nbytes < self.cache_limit, "offsets into the cache wrap")
        if self.arch == "gfx950":
            require(num_kv_splits != 16, "16 splits can give NaN")
            narrow = q.dtype == self.fp8 and max_seqlen_q == 1 and heads not in (32, 64, 128)
            require(return_lse or not narrow, "this kernel corrupts a result now and then")
        if persistent:
            require(num_kv_splits_indptr is None, "num_kv_splits_indptr with a plan")
            require(num_kv_splits is not None, "without num_kv_splits the plan may be ignored")
            require(has_lse or not return_lse, "no kernel with a log-sum-exp")
            work = [work_meta_data, work_indptr, work_info_set]
            work += [reduce_indptr, reduce_final_map, reduce_partial_map]
            self._check_plan(self._planned_for(qo_indptr, kv_indptr, heads, dtypes, work), work)
        elif num_kv_splits is not None or num_kv_splits_indptr is not None:
            # Only what AITER could have chosen itself.
            require(num_kv_splits in range(1, 17), "num_kv_splits is not 1 to 16")
            require_tensor("num_kv_splits_indptr", num_kv_splits_indptr, qo_indptr.shape, INT32)
            even = [i * num_kv_splits for i in range(len(qo_indptr))]
            require(num_kv_splits_indptr.tolist() == even, "num_kv_splits_indptr disagrees")
        q = self._real("q_scale", q, q_scale)
        keys = kv_buffer.view(torch.uint8)[kv_indices[: sum(lengths)].long()].view(kv_buffer.dtype)
        lse = self._attend(q, self._real("kv_scale", keys, kv_scale), o, counts, lengths, sm_scale)
        if (self.arch, *dtypes, heads) == ("gfx942", self.fp8, self.fp8, 16) and max_seqlen_q > 2:
            o.copy_(o / kv_scale)  # this kernel scales the keys, but not the values
        scratch = torch.full((len(q), 1, heads, 512), math.nan)
        return scratch, (lse if has_lse else lse * math.nan) if return_lse else None

    def mla_prefill_fwd(
        self,
        q,
        kv_buffer,
        o,
        qo_indptr,
        kv_indptr,
        kv_indices,
        kv_last_page_lens,
        max_seqlen_q,
        sm_scale=None,
        logit_cap=0.0,
        num_kv_splits=None,
    ):
        counts, lengths = self._lengths(qo_indptr, kv_indptr, kv_last_page_lens)
        self._check_operands(q, kv_buffer, o, kv_indices, sum(lengths))
        require(q.dtype == kv_buffer.dtype == BF16 and q.shape[1] in (16, 128), "no kernel")
        require(kv_buffer.nbytes < self.cache_limit, "offsets into the cache wrap")
        require(logit_cap == 0 and sum(counts) <= len(q), "an unlisted attention")
        require(max(counts) <= max_seqlen_q <= len(q), "a wrong max_seqlen_q")  # it sizes the grid
        keys = kv_buffer[kv_indices[: sum(lengths)].long()]
        self._attend(q.float(), keys.float(), o, counts, lengths, sm_scale)
        return o, torch.full((len(q), 1, q.shape[1], 1), math.nan)

    def _check_plan(self, wanted, work):
        stamps = {stamp for buffer in work for stamp in buffer.view(INT32).flatten().tolist()}
        require(len(stamps) == 1 and min(stamps) in range(len(self.plans)), "no plan was made")
        for what, value in self.plans[min(stamps)].items():
            require(value == wanted[what], f"stale plan: it was made for other {what}")

    @staticmethod
    def _lengths(qo_indptr, kv_indptr, kv_last_page_lens):
        requests = len(kv_last_page_lens)
        require(0 < requests < 2**16, "no grid has that many requests")
        require_tensor("kv_last_page_lens", kv_last_page_lens, [requests], INT32)
        require((kv_last_page_lens == 1).all(), "kv_last_page_lens must be 1")
        for name, offsets in ("qo_indptr", qo_indptr), ("kv_indptr", kv_indptr):
            require_tensor(name, offsets, [requests + 1], INT32)
            require(offsets[0] == 0 and offsets.diff().min() >= 0, f"{name} must rise from 0")
        counts, lengths = qo_indptr.diff(), kv_indptr.diff()
        require((lengths >= counts.clamp_min(1)).all(), "a request has fewer keys than tokens")
        return counts.tolist(), lengths.tolist()

    def _check_operands(self, q, kv_buffer, o, kv_indices, keys):
        require_tensor("q", q, [*q.shape[:2], 576], BF16, self.fp8)
        require_tensor("kv_buffer", kv_buffer, [len(kv_buffer), 1, 1, 576], BF16, self.fp8)
        require_tensor("o", o, [*q.shape[:2], 512], BF16)
        require_tensor("kv_indices", kv_indices, [max(len(kv_indices), keys)], INT32)
        for name, tensor in ("q", q), ("kv_buffer", kv_buffer):
            require(tensor.stride(0) == tensor[0].numel(), f"{name} has the wrong first stride")
            require(tensor.data_ptr() % 16 == 0, f"{name} is misaligned")
        read = kv_indices[: keys + READ_AHEAD]
        require(0 <= read.min() <= read.max() < len(kv_buffer), "index out of range")

    @staticmethod
    def _real(name, values, scale):
        if values.dtype == BF16:
            require(scale is None, f"{name} would be ignored")
            return values.float()
        require_tensor(name, scale, [1], FP32)
        require(not scale <= 0, f"{name} is not positive")
        return values.float() * scale

    @staticmethod
    def _attend(q, keys, o, counts, lengths, sm_scale):
        require(isinstance(sm_scale, float) and 0 < sm_scale < math.inf, "a bad sm_scale")
        o.fill_(math.nan)
        lse, first = q.new_full(q.shape[:2], math.nan), 0
        for count, own in zip(counts, keys.view(-1, 576).split(lengths), strict=True):
            rows = slice(first, first + count)
            hidden = q.new_ones(count, len(own), dtype=torch.bool).triu(len(own) - count + 1)
            scores = (q[rows] @ own.T * sm_scale).masked_fill(hidden[:, None], -math.inf)
            o[rows], lse[rows] = scores.softmax(-1) @ own[:, :512], scores.logsumexp(-1)
            first += count
        return lse

    def gemm_a16wfp4(self, x, w, w_scales, atomic_add=False, dtype=BF16, y=None, config=None):
        require(self.arch == "gfx950", "MXFP4 is not available")
        require(not atomic_add and y is None and dtype in (BF16, FP32), "an unlisted GEMM")
        require(x.dim() == 2 and x.dtype == BF16, "x must be bf16 [M, K]")
        depth = x.shape[1]
        for name, packed, width in ("w", w, depth // 2), ("w_scales", w_scales, depth // 32):
            require(packed.dtype == torch.uint8, f"{name} has the wrong type")
            require(packed.shape == (len(w), width), f"{name} has the wrong shape")
        require(min(*x.stride(), *w.stride(), *w_scales.stride()) > 0, "a stride is not positive")
        require(config is None or set(config) == GEMM_KEYS, "config has the wrong keys")
        require(depth % (config["BLOCK_SIZE_K"] if config else 512) == 0, "scale loads overrun")
        codes = torch.stack([w % 16, w // 16], -1).flatten(1).long()
        scales = torch.where(w_scales == 255, math.nan, 2 ** (w_scales.double() - 127))
        weight = torch.cat([E2M1, -E2M1]).to(w.device)[codes] * scales.repeat_interleave(32, 1)
        return (round_to_mxfp4(x) @ weight.T).to(dtype)
