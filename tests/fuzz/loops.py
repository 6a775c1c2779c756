"""Loops over requests: what becomes of their results, and slices that data may leave empty."""

import itertools

import torch

from tests.fuzz.cases import Case, D, H, queries_and_cache

USES = [
    *("out", "out", "out.mT", "out[1:]", "out.mul_(2)", "out.flatten()"),
    *("out.as_strided([2], [3])", "out.as_strided([2], [1], 1) + 0"),
]
ENDS = ["outs", "outs", "torch.stack(outs)", "torch.cat(outs), outs[-1]", "outs[1:]"]


class Results(Case):
    """Each result of eager code is a fresh tensor, which the program may write to or re-stride."""

    keeps_strides = True

    def write(self):
        pick = self.pick
        request = pick(["i", "i", "i", "0", "2 - i"])
        query = pick(["q[i]", "q[i]", "q[0]", "q[i].sin()", "q[i] + lse[..., None]"])
        cache = pick(
            [f"kv[{request}]"] * 3 + ["kv[0, :, i : i + 4]", "kv[0, :, 2 * i : 2 * i + 3]"]
        )
        second = pick(["", "", "lse", "lse, lse[None]", "lse, s.logsumexp(-1)"])
        return [
            "outs, others, lse = [], [], q[0, ..., 0]",
            "for i in range(3):",
            f"    s = ({query}) @ {cache}.mT * 0.4",
            f"    out, lse = s.softmax(-1) @ {cache}[..., :C], s.logsumexp(-1)",
            f"    outs.append({pick(USES)})",
            f"    others += [{second}]",
            f"return {pick(ENDS)}, others",
        ]

    def inputs(self, sizes):
        return queries_and_cache(sizes._replace(batch=3, keys=7))


PARTS = [
    "pool[ends[i].item() : ends[i + 1].item()]",
    "pool[ends[i].item() : ends[i + 1].item()]",
    "pool[table[ends[i].item() : ends[i + 1].item()]]",
    "pool.index_select(0, table[ends[i].item() : ends[i + 1].item()])",
    "pool[: ends[i].item()]",
    "pool[: ends[i + 1].item() + 1]",
    "pool.split(ends.diff().tolist())[i]",
    "pool[table >= ends[i + 1]]",
]
WEIGHTED = [
    "s.softmax(-1) @ v",
    "s.softmax(-1) @ v",
    "s.masked_fill(torch.arange(s.shape[1], device=s.device) < 1, -inf).softmax(-1) @ v",
    "s.exp() @ v / s.exp().sum(-1, True)",
    "(s + kv[:, 0].sin()).softmax(-1) @ v",
]


class Ragged(Case):
    reads_data = True

    def write(self):
        self.part = self.pick(PARTS)
        self.stored = self.pick([torch.float32, torch.float32, torch.int8, torch.bfloat16])
        return [
            "outs = []",
            "for i in range(2):",
            f"    kv = {self.part}.float() * {0.02 if self.stored == torch.int8 else 1}",
            "    s, v = q[i] @ kv.mT * 0.4, kv[:, :C]",
            f"    outs.append({self.pick(WEIGHTED)})",
            f"return {self.pick(['outs', 'torch.stack(outs)'])}",
        ]

    def inputs(self, sizes):
        counts = self.pick([(3, 6), (0, 9), (9, 0), (1, 8), (8, 1)])
        ends, table = list(itertools.accumulate(counts, initial=0)), torch.randperm(9)
        if "table[" in self.part:
            table = torch.cat([table, torch.tensor([self.pick([0, -1, 99])])])  # never read
        elif "item" in self.part:
            ends[2] = self.pick([9, 9, -2, 2**63 - 2])
        pool = torch.randn(9, D) * (30 if self.stored == torch.int8 else 1)
        return {
            "q": torch.randn(2, H, D),
            "pool": pool.to(self.stored),
            "table": table,
            "ends": torch.tensor(ends),
        }
