"""FlashInfer's MLA kernel as a contender. Its plan is made ahead of time, and is not timed."""

import importlib.util

import torch

from benchmarks import attention_models as models
from benchmarks.attention_models import LATENT, ROPE, SCALE, WIDTH

PAGE_SIZE = 64


def installed():
    return importlib.util.find_spec("flashinfer") is not None


def contender(model, q, *cache):
    """A function and its arguments. A quantized cache is dequantized for it beforehand."""
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    batch, heads, shape = len(q), q.shape[-2], (*q.shape[:-1], LATENT)
    if model is models.decode_paged:
        pages, table, lengths = cache
    else:
        read = {models.decode_fp8: models.from_fp8, models.decode_mxfp4: models.from_mxfp4}
        kv = read[model](q, *cache) if model in read else cache[0]
        pages = kv.view(-1, PAGE_SIZE, WIDTH)
        table = torch.arange(len(pages), dtype=torch.int32, device=q.device).view(batch, -1)
        lengths = torch.full((batch,), kv.shape[1], dtype=torch.int32, device=q.device)
    q = q.view(-1, heads, WIDTH)
    steps = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    workspace = torch.empty(128 << 20, dtype=torch.int8, device=q.device)
    backend = "fa3" if torch.cuda.get_device_capability() == (9, 0) else "fa2"
    wrapper = BatchMLAPagedAttentionWrapper(workspace, backend=backend)
    indices = steps * (len(q) // batch), steps * table.shape[1], table.flatten(), lengths
    causal = model is models.prefill
    wrapper.plan(*indices, heads, LATENT, ROPE, pages.shape[1], causal, SCALE, q.dtype, q.dtype)

    def attend(q, pages):
        parts = q[..., :LATENT], q[..., LATENT:], pages[..., :LATENT], pages[..., LATENT:]
        return wrapper.run(*parts).view(shape)

    return attend, (q, pages)


def warm_up():
    with torch.device("cuda"):
        args = models.decode_inputs(16, 1, PAGE_SIZE)
    attend, args = contender(models.decode, *args)
    attend(*args)
