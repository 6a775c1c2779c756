"""What executors plan an indexer and a top-k for."""

from typing import Any, NamedTuple

import torch

from mla_fx.lowering.layouts import layouts_of
from mla_fx.ops.indexer import IndexerCall, TopKCall, check_indexer, check_top_k


class IndexerProblem(NamedTuple):
    device: torch.device
    batch: int
    tokens: int
    heads: int
    width: int
    length: int
    layouts: Any  # the call, with a `Layout` for each tensor


class TopKProblem(NamedTuple):
    device: torch.device
    rows: int
    length: int
    k: int
    dtype: torch.dtype


def describe_indexer(call: IndexerCall) -> IndexerProblem:
    check_indexer(call)
    batch, tokens, heads, width = call.probes.shape
    sizes = batch, tokens, heads, width, call.keys.shape[1]
    return IndexerProblem(call.probes.device, *sizes, layouts_of(call))


def describe_top_k(call: TopKCall) -> TopKProblem:
    check_top_k(call)
    x = call.x
    return TopKProblem(x.device, x.shape[:-1].numel(), x.shape[-1], call.k, x.dtype)
