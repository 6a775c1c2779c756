"""Layers of routed experts, indexed or sorted, in which a step may compute something else."""

import torch

from tests.fuzz.cases import Case
from tests.linear_cases import E2M1, packed

COUNT, WIDTH = 4, 32
UNPACK = (
    f"unpack = lambda c, s: (torch.tensor({E2M1}, device=x.device)"
    "[torch.stack([c & 15, c >> 4], -1).flatten(-2).long()]"
    " * torch.exp2(s - 127.0).repeat_interleave(32, -1)).to(x.dtype)"
)
# Each step has its usual spellings, and then look-alikes.
NUMBERS = (
    ["ids = ids.flatten()", "ids = ids.int().reshape(-1)", "ids = ids.flatten().clamp(0, 3)"],
    ["ids = ids.flatten().clamp(1, 2)", "ids = ids.T.flatten()", "ids = ids.flatten() // 2"],
)
INDEXED = [
    (
        [
            "rows, of = x.repeat_interleave(2, 0), ids",
            "rows, of = x[:, None].expand(-1, 2, -1).flatten(0, 1), ids",
            "rows, of = x[torch.arange(len(ids), device=x.device) // 2], ids",
        ],
        ["rows, of = x.repeat(2, 1), ids", "rows, of = x.repeat_interleave(2, 0), ids - 4"],
    ),
    (
        [
            "w = lambda n: plain[:, :n][of]",
            "w = lambda n: plain.mT.index_select(0, of % 4)[..., :n].mT",
            "w = lambda n: unpack(codes[of], scales[of])[:, :n]",
            "w = lambda n: unpack(codes, scales)[of, :n]",
        ],
        [
            "w = lambda n: unpack(codes[of], scales[of.flip(0)])[:, :n]",
            "w = lambda n: unpack(codes[of], scales[:1])[:, :n]",
            "w = lambda n: plain[of, :n].flip(0)",
        ],
    ),
    (
        [
            "project = lambda r, n: torch.bmm(w(n), r[..., None])[..., 0]",
            "project = lambda r, n: (r[:, None] @ w(n).mT).squeeze(1)",
            "project = lambda r, n: torch.einsum('snk,sk->sn', w(n), r)",
        ],
        ["project = lambda r, n: torch.einsum('snk,k->sn', w(n), r.sum(0))"],
    ),
]
SORTED = [
    (
        ["of, order = ids.sort(stable=True)", "order = ids.argsort(stable=True); of = ids[order]"],
        ["of, order = ids.sort(stable=True, descending=True)"],
    ),
    (
        [f"ends = torch.histc({n}.float(), 4, 0, 3).cumsum(0).int()" for n in ("of", "ids")],
        ["ends = torch.histc(ids.float(), 4, -1, 3).cumsum(0).int()"],
    ),
    (
        ["rows = x[order // 2]", "rows = x.repeat_interleave(2, 0)[order]"],
        ["rows = x[order // 3]", "rows = x.repeat_interleave(2, 0)", "rows = x[of % len(x)]"],
    ),
    (
        ["project = lambda r, n: torch._grouped_mm(r, unpack(codes, scales)[:, :n].mT, ends)"],
        ["project = lambda r, n: torch._grouped_mm(r, unpack(codes, scales)[:, -n:].mT, ends)"],
    ),
]
LAYER = [
    (
        ["y = project(rows, 64)", "y = project(rows, 64) + bias[of]"],
        ["y = project(rows, 64) + bias[ids]", "y = project(rows, 64) - bias[of]"],
    ),
    (
        ["y = y", "y = y.masked_fill(of[:, None] >= 4, 0)"],
        ["y = y.masked_fill(of[:, None] >= 3, 0)", "y = y.masked_fill(of[:, None] < 4, 0) + 1"],
    ),
    (
        ["g, u = y.chunk(2, -1)", "g, u = y[:, ::2], y[:, 1::2]"],
        ["u, g = y.chunk(2, -1)", "g, u = y[:, 1::2], y[:, ::2]", "g, u = y[:, :32], y[:, 1:33]"],
    ),
    (
        ["g = g", "g, u = g.clamp(max=1), u.clamp(-1, 1)"],
        ["g, u = g.clamp(-1, 1), u.clamp(-1, 1)", "u = u.clamp(-1, 1)", "g = g.clamp(max=1)"],
    ),
    (
        ["h = F.silu(g) * u", "h = (u + 1) * (g * torch.sigmoid(g * 1.702))"],
        ["h = F.silu(g + 1) * u", "h = F.silu(g) * (1 - u)", "h = g * u / (2 + (-g).exp())"],
    ),
    (["y = project(h, 32)"], ["y = project(h.flip(0), 32)"]),
]
RESTORE = (
    ["y = y[order.argsort()]", "y = torch.empty_like(y).index_copy_(0, order, y)"],
    ["y = y[order]", "y = y"],
)
TOTAL = (
    [
        "return (y.view(-1, 2, 32) * shares[..., None]).sum(1)",
        "return torch.einsum('ten,te->tn', y.view(-1, 2, 32), shares.to(y.dtype))",
    ],
    [
        "return (y.view(-1, 2, 32) * shares[..., None]).sum(0)",
        "return (y.view(-1, 2, 32) * shares[..., None]).sum(1), y",
        "return (y.view(-1, 2, 32) / shares[..., None]).sum(1)",
    ],
)


class Routed(Case):
    def write(self):
        is_sorted = self.random.random() < 0.4
        # `_grouped_mm` compiles only for bf16.
        self.dtype = torch.bfloat16 if is_sorted else self.pick([torch.bfloat16, torch.float16])
        self.tolerance = 3e-2 if self.dtype == torch.bfloat16 else 4e-3
        middle = [*SORTED, *LAYER, RESTORE] if is_sorted else [*INDEXED, *LAYER]
        steps = [NUMBERS, *middle, TOTAL]
        wrong = self.random.randrange(len(steps) * 4 // 3)
        lines = [self.pick(step[number == wrong]) for number, step in enumerate(steps)]
        return [UNPACK, "shares, ids = scores.topk(2)", *lines]

    def inputs(self, sizes):
        codes, scales = packed(COUNT, 2 * WIDTH, WIDTH, device=torch.get_default_device())
        return {
            "x": (torch.randn(sizes.batch, WIDTH) / 4).to(self.dtype),
            "scores": torch.rand(sizes.batch, COUNT) + 0.5,
            "plain": torch.randn(COUNT, 2 * WIDTH, WIDTH).to(self.dtype),
            "codes": codes,
            "scales": scales,
            "bias": torch.randn(COUNT, 2 * WIDTH).to(self.dtype),
        }
