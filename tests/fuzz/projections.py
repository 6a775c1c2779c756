"""Up-projections drawn from a grammar of linear maps, in which a step may not be linear."""

import torch

from tests.fuzz.cases import C, Case, H, Sizes

HEAD = 4
WIDE = 2 * H * HEAD
SCALES = ["{x} * 0.7", "{x} / {row}", "{row} * {x}", "-{x}", "{x} * one", "{x}.double().float()"]
SCALES += ["{x} + {row}", "{row} - {x}", "{x} + 0.5", "{x} * by_request"]
SPOILERS = [
    "{x}.relu()",
    "{x} * by_key",
    "{x} + by_key",
    "{x} * {x}",
    "{x}.flip(1)",
    "1 / {x}.exp()",
]
SPOILERS += ["{x}.flip(2)", "{x}.roll(1, 0)", "{x} * (by_key + {row})", "{x} + other[..., :1]"]


class Projected(Case):
    def write(self):
        self.sizes, self.shapes, self.lines = Sizes(3, self.pick([1, 2]), 60), {}, []
        self.spoils = self.random.random() < 0.4
        self.tolerance = 1e-3
        both = self.map("latent", C, WIDE, depth=3)
        return [
            *self.lines,
            f"k, v = {both}.unflatten(2, (H, {2 * HEAD})).transpose(1, 2).split({HEAD}, -1)",
            "hidden = torch.arange(k.shape[2], device=q.device) >= lengths",
            f"p = (q @ k.mT * 0.3).masked_fill(hidden, -inf).softmax(-1){self.pick(['', ' * 2'])}",
            f"return p{self.pick(['', '.nan_to_num()'])} @ v",
        ]

    def tensor(self, *shape):
        self.shapes[name := f"w{len(self.shapes)}"] = shape
        return name

    def named(self, code):
        self.lines.append(f"x{len(self.lines)} = {code}")
        return f"x{len(self.lines) - 1}"

    def map(self, x, before, after, depth):
        kind = self.pick(["product", "sum", "sum", "chain", "scaled", "scaled"]) if depth else ""
        if kind == "sum":
            a, b = (self.map(x, before, after, depth - 1) for _ in range(2))
            return self.named(self.pick([f"{a} + {b}", f"{a} - {b}", f"{a}.add({b}, alpha=0.5)"]))
        if kind == "chain":
            inner = self.pick([2, 2, C, 12])
            x = self.map(x, before, inner, depth - 1)
            if inner == C and self.pick([True, False]):
                x = self.named(f"{x} + {self.map(x, C, C, 0)}")
            return self.map(x, inner, after, depth - 1)
        if kind == "scaled" and self.pick([True, False]):
            return self.scaled(self.map(x, before, after, depth - 1), after)
        if kind == "scaled":
            return self.map(self.scaled(x, before), before, after, depth - 1)
        weight = self.weight(after, before)
        ways = [f"{x} @ {weight}.T", f"F.linear({x}, {weight}, {self.tensor(after)})"]
        ways += [
            f"torch.einsum('bki,oi->bko', {x}, {weight})",
            f"({x}[:, :, None] * {weight}).sum(3)",
        ]
        return self.named(self.pick(ways))

    def weight(self, *shape):
        base, kind = self.tensor(*shape), self.pick(["plain", "plain", "int8", "merged"])
        if kind == "int8":
            return f"(({base} * 40).to(torch.int8).float() / 40)"
        if kind == "plain":
            return base
        product = f"{self.tensor(shape[0], 2)} @ {self.tensor(2, shape[1])}"
        scale = self.pick(
            ["2", self.tensor(shape[1]), self.tensor(shape[0], 1), self.tensor(*shape)]
        )
        return f"({base} {self.pick('+-')} {product} * {scale})"

    def scaled(self, x, width):
        forms = SPOILERS if self.spoils and self.pick([True, False]) else SCALES
        return self.named(self.pick(forms).format(x=x, row=f"({self.tensor(width)}.abs() + 0.5)"))

    def inputs(self, sizes):
        batch, tokens, keys = sizes
        return {
            "q": torch.randn(batch, H, tokens, HEAD),
            "latent": torch.randn(batch, keys, C),
            "other": torch.randn(batch, keys, C),
            "lengths": torch.tensor([keys, 0, 9, 1, 0, 3][:batch]).view(batch, 1, 1, 1),
            "by_key": torch.rand(batch, keys, 1),
            "by_request": torch.rand(batch, 1, 1),
            "one": torch.tensor(1.3),
        } | {name: torch.randn(shape) / 3 for name, shape in self.shapes.items()}
