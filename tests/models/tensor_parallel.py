"""One rank of a DeepSeek model whose attention is sharded over heads."""

import copy

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mla_fx
from tests.models.families import CACHE, small_model
from tests.numerics import relative_error


@torch.no_grad()
def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = small_model("deepseek_v3", first_k_dense_replace=2)
    cache = transformers.StaticCache(model.config, 40)
    model(torch.randint(128, (2, 30)), **{CACHE: cache})
    token = torch.randint(128, (2, 1))

    def step(cache):
        return model(token, **{CACHE: cache}).logits

    want = step(copy.deepcopy(cache))
    plan = {
        "q_b_proj": ColwiseParallel(),
        "kv_b_proj": ColwiseParallel(),
        "o_proj": RowwiseParallel(),
    }
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        parallelize_module(layer.self_attn, mesh, plan)
    report = mla_fx.explain(step)(copy.deepcopy(cache))
    assert all("2 heads" in rewrite.details for rewrite in report.rewrites), report
    error = relative_error(torch.compile(step, backend="mla_fx")(cache), want)
    print(
        f"rank {dist.get_rank()}: {len(report.rewrites)} rewritten, relative error {error:.1e}",
        flush=True,
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
