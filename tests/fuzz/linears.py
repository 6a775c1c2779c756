"""MXFP4 linears in many spellings, of which some have one step changed into another format."""

import torch

from tests.fuzz.cases import Case
from tests.linear_cases import E2M1

N, K = 6, 64
# Each step has its right spellings, and then its wrong ones.
STEPS = [
    (
        ["low, high = codes & 15, codes >> 4", "low, high = codes % 16, codes // 16"],
        ["high, low = codes & 15, codes >> 4", "low, high = codes & 7, codes >> 4"],
    ),
    (
        [
            "n = torch.stack([low, high], -1).flatten(-2).long()",
            "n = torch.cat([low[..., None], high[..., None]], -1).flatten(-2).int()",
        ],
        ["n = torch.cat([low, high], -1).long()"],
    ),
    (
        [
            f"w = torch.tensor({E2M1}, device=x.device)[n]",
            "w = table[n]",
            "w = unsigned[n & 7] * (1 - 2 * (n >> 3))",
        ],
        [f"w = torch.tensor({[*E2M1[:7], 8.0, *E2M1[8:]]}, device=x.device)[n]", "w = n - 8.0"],
    ),
    (
        [
            "f = torch.exp2(scales.float() - 127)",
            "f = (scales.int() << 23).view(torch.float32)",
            "f = 2.0 ** (scales.long() - 127)",
        ],
        [
            "f = torch.exp2((scales - 127).to(torch.int8).float().clamp(-3, 3))",
            "f = torch.exp2(scales.float() - 128)",
            "f = torch.exp2(scales.float() - 127).half().float()",
        ],
    ),
    (
        [
            "w = w * f.repeat_interleave(32, -1)",
            "w = (w.unflatten(-1, (-1, 32)) * f[..., None]).flatten(-2)",
            "w = w * f[..., torch.arange(64, device=x.device) // 32]",
        ],
        [
            "w = w * f.repeat(1, 1, 32)",
            "w = w * f[..., 1 - torch.arange(64, device=x.device) // 32]",
            "w = w * f[..., (torch.arange(64, device=x.device).int() * 2**26) // 2**30]",
        ],
    ),
]
PRODUCTS = [
    "F.linear(x, w[0], bias)",
    "x @ w[1].T + bias",
    "(w[0] @ x.flatten(0, 1).T).T",
    "(x[:, :, None] * w[0]).float().sum(-1)",
    "torch.addmm(bias, x[0], w[0].T, beta=0.5, alpha=-2)",
    "torch.einsum('btk,enk->ebtn', x, w)",
    "torch.einsum('btk,bnk->btn', x, w[chosen])",
    "x[..., 32:] @ w[1, 2:, 32:].T",
    "(x.float() @ w[0].float().T + bias.float()).to(x.dtype)",
    "x @ w[0].T, x @ w[0].T",
    "(x @ w[0].T).as_strided([2], [1], 1)",
]


class Linear(Case):
    def write(self):
        pick = self.pick
        self.dtype = pick([torch.float32, torch.bfloat16, torch.float16])
        self.tolerance = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3}[
            self.dtype
        ]
        wrong = self.random.randrange(3 * len(STEPS))
        lines = [pick(step[number == wrong]) for number, step in enumerate(STEPS)]
        return [*lines, "w = w.to(x.dtype)", f"return {pick(PRODUCTS)}"]

    def inputs(self, sizes):
        exponent = self.pick([0, 0, -6, 6] if self.dtype == torch.float16 else [0, -60, 20, 60])
        x = torch.randn(sizes.batch, sizes.tokens, K + 3) * 2.0**-exponent
        return {
            "x": x.to(self.dtype)[..., 3:],
            "codes": torch.randint(256, (2, N, K // 2), dtype=torch.uint8),
            "scales": (torch.randint(124, 129, (2, N, K // 32)) + exponent).to(torch.uint8),
            "table": self.pick([torch.tensor(E2M1), torch.arange(16.0) - 5]),
            "unsigned": torch.tensor(E2M1[:8]),
            "bias": torch.randn(N).to(self.dtype),
            "chosen": torch.randint(-2, 2, (sizes.batch,)),
        }
