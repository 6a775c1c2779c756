"""FlashMLA, in SGLang's build for Hopper, as a contender. Its planning is not timed."""

import importlib.util

from benchmarks import attention_models as models
from benchmarks.attention_models import LATENT, PICKS, SCALE, WIDTH

PAGE_SIZE = 64
PACKAGE = "sgl-flash-mla"


def installed():
    return importlib.util.find_spec("flash_mla") is not None


def contender(model, q, *cache):
    """A function and its arguments. A cache that it cannot read is dequantized beforehand."""
    import flash_mla

    shape, plan = (*q.shape[:-1], LATENT), flash_mla.get_mla_metadata()[0]
    settings = {"softmax_scale": SCALE, "causal": model is models.prefill, "use_legacy": True}

    def paged(q, pages, table=None, lengths=None, **more):
        q = q.view(len(q), -1, *q.shape[-2:])
        arguments = q, pages[:, :, None], table, lengths, LATENT, plan
        return flash_mla.flash_mla_with_kvcache(*arguments, **settings, **more)[0].view(shape)

    def records(q, pages, slots):
        return paged(q, pages, indices=slots, is_fp8_kvcache=True)

    def sparse(q, kv, slots):
        arguments = q.flatten(0, 1), kv.view(-1, 1, WIDTH), slots.view(-1, 1, PICKS), SCALE
        return flash_mla.flash_mla_sparse_fwd(*arguments, use_legacy=True)[0].view(shape)

    def after_top_k(q, kv, relevance):
        return sparse(q, kv, models.flat_picks(relevance.topk(PICKS).indices, kv.shape[1]))

    if model is models.top_k_masked:
        return after_top_k, (q, *cache)
    if model not in (models.gathered, models.gathered_records):
        return paged, (q, *models.as_pages(model, PAGE_SIZE, q, *cache))
    kv, slots = cache[0], models.flat_picks(cache[1], cache[0].shape[1])
    if model is models.gathered:
        return sparse, (q, kv, slots)
    return records, (q, kv.view(-1, PAGE_SIZE, kv.shape[-1]), slots)
