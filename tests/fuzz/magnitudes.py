"""fp16 attentions in which all that the graph computes is in range, though its factors are not."""

import torch

from tests.fuzz.cases import Case, H, R, Sizes

WIDTH, HEAD = 64, 8
LARGEST = {torch.float8_e5m2: 57344, torch.float8_e4m3fn: 448, torch.int8: 127}
LARGEST |= {torch.float16: 6e4, torch.bfloat16: 1e7}


class Magnitudes(Case):
    def write(self):
        pick = self.pick
        self.tolerance, self.sizes = 2e-2, Sizes(3, pick([1, 1, 2]), 23)
        self.stored = pick([None, *LARGEST])
        self.absorbs, has_rope = pick([True, True, False]), pick([True, False])
        self.latent = pick([1.0, 1.0, 100.0] + [0.002] * (self.stored is None))
        self.key = pick([0.5, 30.0, 1000.0]) if self.absorbs else self.latent
        self.query = pick([0.02, 1.0, 300.0, 8000.0])
        width = HEAD if self.absorbs else WIDTH
        softness = 1 / (self.query * self.key * width**0.5)
        scaled = ["(stored.float() * scale).half()"]
        scaled += ["stored.half() * scale.half()"] * (self.stored != torch.bfloat16)
        lines = [f"k = v = ({pick(scaled) if self.stored else 'stored'})[:, None]"]
        if self.absorbs:
            lines.append(
                "k, v = (k[:, 0] @ up.T).unflatten(2, (H, -1)).transpose(1, 2).chunk(2, -1)"
            )
        scores = f"q[..., :{width}].float() @ k.float().mT"
        scores += " + q[..., -R:].float() @ rope[:, None].float().mT" * has_rope
        return [*lines, f"return (({scores}) * {softness}).softmax(-1).half() @ v"]

    def inputs(self, sizes):
        batch, tokens, keys = sizes
        latent = torch.randn(batch, keys, WIDTH).clamp(-4, 4) * self.latent
        scale = torch.tensor(4 * self.latent / LARGEST[self.stored] if self.stored else 1.0)
        weight = min(self.key / self.latent / WIDTH**0.5, 1e4)
        return {
            "q": (torch.randn(batch, H, tokens, WIDTH + R) * self.query).half(),
            "stored": (latent / scale).to(self.stored or torch.float16),
            "scale": scale,
            "rope": (torch.randn(batch, keys, R) * self.key).half(),
            "up": (torch.randn(H * 2 * HEAD, WIDTH) * weight).half(),
        }
