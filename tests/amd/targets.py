"""Compiles the kernels around AITER without a GPU, and prints the shared memory of each."""

import sys

import torch

from mla_fx.lowering.aiter import attention, installation
from mla_fx.lowering.attention_problem import describe
from mla_fx.lowering.device import Gpu
from mla_fx.ops.policy import Policy
from tests.amd.cases import make_call, with_visible
from tests.amd.stand_in import FP8, StandIn


def calls(fp8):
    """Between them they take every branch of both kernels."""
    scaled = {"cache": fp8, "scales": "shared"}
    yield "fast", make_call([9, 9], **scaled)
    yield "fast", with_visible(make_call([9, 4], paging="table", **scaled), torch.rand(2, 16) < 0.5)
    yield "fast", make_call([9, 4], 2, picks=8, causal=True, paging="table", **scaled)
    yield "full", make_call([9, 4], [1, 2], picks=8, index_dtype=torch.int64)
    drafts = make_call([9, 4], 4, dtype=fp8, causal=True, paging="table", **scaled)
    yield "full", drafts._replace(row_scale=torch.ones(1, 1), torch_indexing=True)
    yield "full", make_call([9, 4], [9, 3], heads=12, paging="indptr", causal=True)
    by_token = make_call([9, 4], [1, 1], paging="indptr", index_dtype=torch.int64, causal=True)
    bounds = dict.fromkeys(["kv_stops", "key_starts", "key_ends"], torch.ones(2, dtype=torch.int32))
    yield "full", by_token._replace(**bounds, return_lse=True, out_dtype=torch.float32)
    q_latent, q_rope = make_call([1, 1], layout="columns first")[:2]
    yield "full", make_call([9, 4], nan_if_empty=True)._replace(q_latent=q_latent, q_rope=q_rope)


for target in sys.argv[1:] or FP8:
    arch = target if target in FP8 else "gfx942"
    StandIn(arch).take_over()
    installation.find.cache_clear()
    attention.gpu = lambda device, target=target: Gpu(target, 256, 64 * 1024)
    for precision, call in calls(FP8[arch]):
        launches = attention.plan(describe(call), Policy("aiter", precision)).launches
        print(launches.compile_prepare()[0].shared_memory)
        if launches.finishes:
            print(launches.compile_finish().shared_memory)
