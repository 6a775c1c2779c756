"""The indexer in plain PyTorch, a tile of scores at a time."""

import itertools

import torch
from torch import Tensor

from mla_fx.lowering.indexer_problem import IndexerProblem
from mla_fx.ops.indexer import SWAMPING, IndexerCall, new_relevance
from mla_fx.ops.policy import Policy

# The float32 scores and keys of one tile. On a CPU they should stay in its cache.
TILE_ELEMENTS = {"cpu": 1 << 20}
LARGE_TILE_ELEMENTS = 1 << 26
TILE_KEYS = 2048


def supports(problem: IndexerProblem, policy: Policy) -> str | None:
    return None


def run(problem: IndexerProblem, call: IndexerCall) -> Tensor:
    p, out = problem, new_relevance(call)
    rows = TILE_ELEMENTS.get(p.device.type, LARGE_TILE_ELEMENTS) // _within(p.length, TILE_KEYS)
    tokens = _within(p.tokens, rows // max(p.heads, 1))
    requests = _within(p.batch, rows // max(tokens * p.heads + p.width, 1))
    cuts = _slices(p.batch, requests), _slices(p.length, TILE_KEYS), _slices(p.tokens, tokens)
    with torch.autocast(p.device.type, enabled=False):
        for b, k, q in itertools.product(*cuts):
            out[b, q, k] = _tile(call, b, q, k)
    return out


def _within(size: int, most: int) -> int:
    return max(min(size, most), 1)


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _tile(call: IndexerCall, b: slice, q: slice, k: slice) -> Tensor | float:
    fill = -torch.inf if call.fill is None else call.fill
    shown = _shown(call, b, q, k)
    if shown is not None and shown.is_cpu and not shown.any():  # a GPU would have to wait
        return fill
    probes = call.probes[b, q].float()
    scores = (probes.flatten(1, 2) @ call.keys[b, k].float().mT).unflatten(1, probes.shape[1:3])
    if call.probe_scales is not None:
        scores *= call.probe_scales[b, q, :, None]
    if call.key_scales is not None:
        scores *= call.key_scales[b, None, None, k]
    total = (call.weights[b, q, None].float() @ scores.relu_()).squeeze(2)
    if call.key_weights is not None:
        total *= call.key_weights[b, None, k]
    if call.bias is not None:
        bias = call.bias[b, q, k].float()
        total = torch.where(bias <= SWAMPING, bias, total + bias)
    return total if shown is None else total.where(shown, fill)


def _shown(call: IndexerCall, b: slice, q: slice, k: slice) -> Tensor | None:
    shown = None if call.visible is None else call.visible[b, q, k]
    for bound, compare in ((call.starts, torch.ge), (call.ends, torch.lt)):
        if bound is not None:
            inside = compare(torch.arange(k.start, k.stop, device=bound.device), bound[b, q, None])
            shown = inside if shown is None else shown & inside
    return shown
