"""Masks made from picks, with padding, fills and further masks; and block-scaled caches."""

import torch

from tests.fuzz.cases import Case, H, queries_and_cache

PICKS = [
    "picks",
    "picks.sort(-1).values",
    "relevance.topk(2).indices",
    "relevance.argsort(-1)[..., :2]",
    "relevance.topk(2).indices // 2",
    "torch.where(picks[..., :1] < 0, -1, relevance.topk(2).indices)",
]
# Each makes `picked`, from `p` with -1 as padding.
MASKS = [
    "blank(n + 1, False).scatter(-1, torch.where(p < 0, n, p), True)[..., :n]",
    "~blank(n + 1, True).scatter(-1, p + 1, False)[..., 1:]",
    "blank(n + 2, 0.0).scatter(-1, p + 2, 1.0)[..., 1:-1] > 0",
    "blank(n + 1, -inf).scatter(-1, p + 1, 0.0)[..., 1:] == 0",
    "blank(n + 1, True).scatter(-1, p + 1, False)[..., 1:]",
    "(p[..., None] == key).any(-2)",
    "(p[..., None] <= key).any(-2)",
    "(p[..., None] == key).sum(-2) > 0",
    "(p[..., None] == key).sum(-2) == 1",
    "blank(n, 0).scatter_add(-1, p.clamp_min(0), (p >= 0).long()) >= 1",
    "blank(n, 0).scatter_add(-1, p.clamp_min(0), (p > 1).long()) > 1",
    "blank(n, 0).scatter_add(-1, p.clamp_min(0), p.sign()) > 0",
    "blank(n + 1, False).scatter(-1, p + 1, p % 2 == 0)[..., 1:]",
]
OTHERS = ["", "", " & (key < lengths)", " & (key <= token + n - q.shape[2])", " & keep", " | keep"]


class Picked(Case):
    def write(self):
        pick = self.pick
        fill = pick(["-inf", "-inf", "-1e9", "-1e30", "torch.finfo(s.dtype).min"])
        masked = [f"s.masked_fill(~seen, {fill})", f"s + torch.where(seen, 0.0, {fill})"]
        # Added to scores, a moderate fill rounds them away in a row that it fills wholly.
        masked = pick(masked[:1] if fill == "-1e9" else masked)
        return [
            "n = kv.shape[2]",
            "key, token = (torch.arange(x.shape[2], device=q.device) for x in (kv, q))",
            "token = token[:, None]",
            f"p = {pick(PICKS)}",
            "blank = lambda size, x: torch.full((*p.shape[:3], size), x, device=q.device)",
            f"seen = ({pick(MASKS)}){pick(OTHERS)}",
            f"s = q @ kv.mT * 0.4{pick(['', '', ' + bias'])}",
            f"s = {masked}",
            f"return s.softmax(-1){pick(['', '.nan_to_num()'])} @ kv[..., :C]",
        ]

    def inputs(self, sizes):
        batch, tokens, keys = sizes
        picks = torch.randint(-1, keys, (batch, 1, tokens, 3))
        picks[1:2, :, :1] = -1
        return queries_and_cache(sizes) | {
            "picks": picks,
            "relevance": torch.randn(batch, 1, tokens, keys),
            "lengths": torch.randint(keys + 1, (batch, 1, 1, 1)),
            "keep": torch.rand(batch, 1, tokens, keys) < 0.7,
            "bias": torch.randn(batch, H, 1, keys),
        }


INDICES = ["p", "p.clamp_min(0)", "p.clamp_min(1)", "p.abs()", "torch.where(p < 0, 0, p)"]
OWNERS = ["kv[request, 0, i]", "kv[request.flip(0), 0, i]", "kv[0, 0][i]"]


class Gathered(Picked):
    def write(self):
        shown = self.pick(["p >= 0", "p > -1", "p > 0", "p != -1", "~(p < 0)", "p.flip(-1) >= 0"])
        return [
            "p, request = picks[:, 0], torch.arange(q.shape[0], device=q.device)[:, None, None]",
            f"i = {self.pick(INDICES)}",
            f"rows = {self.pick(OWNERS)}",
            f"s = (q.transpose(1, 2) @ rows.mT).masked_fill(~({shown})[:, :, None], -inf)",
            "return s.softmax(-1) @ rows[..., :C]",
        ]


SCALES = [
    "scales[table]",
    "(exponents[table].float() - 127).exp2()",
    "(exponents[table].float() - 126).exp2()",
    "(exponents[table].int() << 23).view(torch.float32)",
    "records[table][..., 128:136].contiguous().view(torch.float32)",
    "scales[table].flip(-1)",
    "scales[table.flip(0)]",
]
CODES = ["codes[table]", "records[table][..., :128].view(torch.float8_e4m3fn)"]
PRODUCTS = [
    "(c.unflatten(-1, (2, 64)) * z[..., None]).flatten(-2)",
    "c * z.repeat_interleave(64, -1)",
    "c * z.repeat_interleave(32, -1).repeat(1, 1, 1, 2)",
    "c * z.repeat(1, 1, 1, 64)",
    "c * z[..., :1]",
]


class Blocks(Case):
    def write(self):
        return [
            f"c, z = {self.pick(CODES)}.float(), {self.pick(SCALES)}",
            f"latent = ({self.pick(PRODUCTS)}){self.pick(['', '', ' * 0.5'])}",
            "kv = torch.cat([latent, rope[table].float()], -1).flatten(1, 2)[:, None]",
            "return (q @ kv.mT * 0.1).softmax(-1) @ kv[..., :128]",
        ]

    def inputs(self, sizes):
        batch, tokens, pages = sizes
        codes, scales = torch.randn(9, 2, 128).to(torch.float8_e4m3fn), torch.rand(9, 2, 2) + 0.5
        return {
            "q": torch.randn(batch, H, tokens, 128 + 16),
            "codes": codes,
            "scales": scales,
            "exponents": torch.randint(125, 128, (9, 2, 2), dtype=torch.uint8),
            "records": torch.cat([codes.view(torch.uint8), scales.view(torch.uint8)], -1),
            "rope": torch.randn(9, 2, 16).bfloat16(),
            "table": torch.randint(9, (batch, pages)),
        }
