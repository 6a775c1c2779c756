"""What an AITER call costs beside AITER, on any GPU: its functions here return at once.

Run it as `python -m benchmarks.around_aiter`.
"""

import functools
from unittest import mock

import torch

from benchmarks.timing import graph_microseconds, wall_microseconds
from mla_fx.lowering.aiter import attention as executor
from mla_fx.lowering.aiter.installation import Aiter
from mla_fx.lowering.device import gpu
from mla_fx.ops.attention import attention
from mla_fx.ops.policy import with_policy
from mla_fx.selfcheck.timing import decode_call

KEYS, PAGE_SIZE, PICKS = 8192, 64, 2048
SHAPES = (16, 4), (16, 64), (16, 256), (128, 64)  # heads and requests
CALLS_A_GRAPH = 20


def idle_aiter(device):
    def nothing(*args, **keywords):
        return None, None

    def buffers(*args, **keywords):
        return [(2, torch.int32)] * 6

    facts = "0.1.20", "gfx950", gpu(device).multiprocessors, torch.float8_e4m3fn
    return Aiter(*facts, nothing, nothing, buffers, nothing, nothing, None)


def calls(heads, requests, device):
    bf16, fp8 = (decode_call(cache, heads, requests, KEYS, device)[0] for cache in ("bf16", "FP8"))
    yield "bf16", bf16
    yield "FP8", fp8
    yield "FP8, fast", fp8._replace(precision="fast")
    latent, rope = (pool.view(-1, PAGE_SIZE, pool.shape[2]) for pool in fp8[2:4])
    numbers = functools.partial(torch.randint, KEYS, dtype=torch.int32, device=device)
    table = torch.randperm(len(latent), dtype=torch.int32, device=device)
    paged = fp8._replace(latent_cache=latent, rope_cache=rope, kv_indices=table)
    yield "FP8, paged, lengths", paged._replace(kv_lens=numbers((requests,)))
    visible = numbers((requests, 1, 1, KEYS)) > 100
    yield "FP8, mask", fp8._replace(visible=visible, bias=visible.float().log())
    yield "FP8, paged, picks", paged._replace(indices=numbers((requests, PICKS)))


def main():
    device, rows = torch.device("cuda", 0), {}
    with mock.patch.object(executor, "aiter_for", idle_aiter):
        for shape in SHAPES:
            for name, call in calls(*shape, device):
                call = with_policy(call, "aiter", call.precision)
                host = wall_microseconds(attention.directly, call)
                replay = graph_microseconds(attention, [call] * CALLS_A_GRAPH)
                rows.setdefault(name, []).append(f"{replay:.1f} / {host:.0f}")
    print("| µs: in a graph / eager |", *(f"{heads} heads, {n} requests |" for heads, n in SHAPES))
    for name, cells in rows.items():
        print(f"| {name} |", *(f"{cell} |" for cell in cells))


if __name__ == "__main__":
    main()
