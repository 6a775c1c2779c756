"""FlashInfer's MLA kernel as a contender. Its plan is made ahead of time, and is not timed."""

import importlib.util

import torch

from benchmarks import attention_models as models
from benchmarks.attention_models import LATENT, ROPE, SCALE, WIDTH

PAGE_SIZE = 64
PACKAGE = "flashinfer-python"


def installed():
    return importlib.util.find_spec("flashinfer") is not None


def on_hopper():
    return torch.cuda.get_device_capability() == (9, 0)


def planned(q, pages, table, lengths, causal=False):
    """Its wrapper, for queries of [tokens, heads, width]."""
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    steps = torch.arange(len(table) + 1, dtype=torch.int32, device=q.device)
    workspace = torch.empty(128 << 20, dtype=torch.int8, device=q.device)
    backend = "fa3" if on_hopper() else "fa2"
    wrapper = BatchMLAPagedAttentionWrapper(workspace, backend=backend)
    indices = steps * (len(q) // len(table)), steps * table.shape[1], table.flatten(), lengths
    sizes = q.shape[1], LATENT, ROPE, pages.shape[1]
    wrapper.plan(*indices, *sizes, causal, SCALE, q.dtype, pages.dtype)
    return wrapper


def contender(model, q, *cache, keeps_fp8=False):
    """A function and its arguments. Any other quantized cache is dequantized beforehand."""
    shape, scales = (*q.shape[:-1], LATENT), {}
    if model is models.gathered:  # pages of 1, with the picks as page numbers
        kv, picks = cache
        pages, table = kv.view(-1, 1, WIDTH), models.flat_picks(picks, kv.shape[1]).flatten(0, 1)
        lengths = table.new_full((len(table),), table.shape[1])
    elif keeps_fp8:
        pages, table, lengths = models.as_pages(models.decode, PAGE_SIZE, q, cache[0])
        scales = dict.fromkeys(("ckv_scale", "kpe_scale"), cache[1].item())
    else:
        pages, table, lengths = models.as_pages(model, PAGE_SIZE, q, *cache)
    q = q.view(-1, q.shape[-2], WIDTH)
    wrapper = planned(q, pages, table, lengths, causal=model is models.prefill)

    def attend(q, pages):
        parts = q[..., :LATENT], q[..., LATENT:], pages[..., :LATENT], pages[..., LATENT:]
        return wrapper.run(*parts, **scales).view(shape)

    return attend, (q, pages)


def warm_up():
    with torch.device("cuda"):
        args = models.decode_inputs(16, 1, PAGE_SIZE)
    attend, args = contender(models.decode, *args)
    attend(*args)
