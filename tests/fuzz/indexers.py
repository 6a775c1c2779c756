"""Sparse indexers in many spellings, in which a step may compute something else."""

import torch

from tests.fuzz.cases import Case, D

HEADS = 3
# Each step has its usual spellings, and then look-alikes.
STEPS = [
    (
        [
            "p, k = probes.float(), keys.float()",
            "p, k = probes.float() * weights[..., None], keys.float() * scales[..., None]",
            "p, k = probes.float()[..., 2:], keys.float()[..., :-2] / 2",
            "p, k = probes.float(), keys[:1].float().expand(keys.shape)",
        ],
        ["p, k = probes.float() + 1, keys.float() * keys[:, :1]"],
    ),
    (
        [
            "s = p @ k.mT[:, None]",
            "s = torch.einsum('bqhd,bkd->bqhk', p, k)",
            "s = (k[:, None] @ p.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)",
        ],
        ["s = p @ k.mT[:, None] - 1", "s = (p @ k.mT[:, None]).flip(2)"],
    ),
    (
        ["s = s", "s = s * 0.3", "s = s / -2", "s = s * scales[:, None, None]"],
        ["s = s * s", "s = s * mask[:, :, None]", "s = s / (1 + s.abs())"],
    ),
    (
        ["s = s.relu()", "s = s.clamp(min=0) * 0.5", "s = s.relu() * scales[:, None, None]"],
        ["s = s.clamp(min=0.5)", "s = s.clamp(0, 2)", "s = F.leaky_relu(s)", "s = s.relu() * s"],
    ),
    (
        [
            "r = (weights[:, :, None] @ s)[:, :, 0]",
            "r = (s * weights[..., None]).sum(2)",
            "r = torch.einsum('bqhk,bqh->bqk', s, weights)",
            "r = s.mean(2)",
        ],
        ["r = (s * weights[..., None]).amax(2)", "r = s[:, :, 1:].sum(2)", "r = s.sum(1)[:, :1]"],
    ),
]
ENDINGS = [
    "r = r * scales[:, None]",
    "r = r + key / 8",
    "r = r - key",
    "r = torch.add(r, mask, alpha=2)",
    "r = r.masked_fill(key > token + 2, -inf)",
    "r = r.masked_fill(key < token - 1, -inf)",
    "r = r.where(key < mask.sum(-1, keepdim=True), -inf)",
    "r = r.where(mask, -inf)",
    "r = r.masked_fill(mask | (key == token), -5.0)",
    "r = r + torch.where(mask, 0.0, -inf)",
    "r = r + torch.where(mask, -3.0, 0.0)",
    "r = r.where(r > 0, -inf)",
    "r = r.flip(-1)",
    "r = (r.mT + 1).mT",
]
RESULTS = ["return r", "return r.mT.contiguous()", "return r[..., :1] + 1", "return r, s"]


class Indexer(Case):
    def write(self):
        self.dtype = self.pick([torch.bfloat16, torch.float16, torch.float32])
        wrong = self.random.randrange(len(STEPS) * 2)
        lines = [self.pick(step[number == wrong]) for number, step in enumerate(STEPS)]
        lines += [
            "key = torch.arange(mask.shape[2], device=mask.device)",
            "token = torch.arange(mask.shape[1], device=mask.device)[:, None]",
        ]
        endings = self.random.sample(ENDINGS, self.random.randrange(4))
        return [*lines, *endings, self.pick(RESULTS[:1] * 4 + RESULTS)]

    def inputs(self, sizes):
        batch, tokens, keys = sizes
        return {
            "probes": torch.randn(batch, tokens, HEADS, D).to(self.dtype),
            "keys": torch.randn(batch, keys, D).to(self.dtype),
            "weights": torch.randn(batch, tokens, HEADS),
            "scales": torch.randn(batch, keys),
            "mask": torch.rand(batch, tokens, keys) < 0.7,
        }
