"""A latent attention, described by the choices that its author made."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.attention_models import from_fp8, from_mxfp4
from mla_fx.formats import BLOCK, E2M1

Inputs = dict[str, Tensor]

CACHES = ("plain", "fp8", "fp8_by_token", "mxfp4")
LAYOUTS = ("joint", "split", "paged", "length_first")
SPELLINGS = ("matmul", "einsum", "sdpa", "sdpa_gqa")
# The pass can read the first three. The others reach it as tensors, with a row for each token.
MASKS = ("lengths", "causal", "window", "boolean", "tree", "additive", "bias")


@dataclasses.dataclass(frozen=True)
class Attention:
    family: str
    requests: int
    tokens: int
    heads: int
    keys: int
    latent: int = 512
    rope: int = 64
    dtype: torch.dtype = torch.bfloat16
    cache: str = "plain"
    layout: str = "joint"
    page: int = 1  # divides `keys`
    mask: str = "unmasked"
    spelling: str = "matmul"
    head: int = 0  # if not 0, the latent is projected up to keys and values of this width

    @property
    def name(self) -> str:
        parts = [
            self.family,
            f"{self.requests}x{self.tokens}x{self.heads}_over_{self.keys}",
            f"latent{self.latent}_rope{self.rope}" + f"_head{self.head}" * bool(self.head),
            str(self.dtype).removeprefix("torch."),
            self.cache,
            f"pages{self.page}" if self.layout == "paged" else self.layout,
            self.mask,
            self.spelling,
        ]
        return "-".join(part for part in parts if part not in ("plain", "joint"))

    @property
    def width(self) -> int:
        return self.latent + self.rope

    @property
    def value_width(self) -> int:
        return self.head or self.latent

    def flops(self) -> int:
        # A fused SDPA fills a whole tile of rows for each head.
        rows = max(self.tokens, 32) if self.spelling == "sdpa" else self.tokens
        each = rows * (2 * self.value_width + self.rope) + 2 * self.head * self.latent
        return 2 * self.requests * self.heads * self.keys * each

    def bytes(self) -> int:
        """A generous estimate of what the program holds when it runs eagerly."""
        size, slots = self.dtype.itemsize, self.requests * self.keys
        rows = self.requests * self.tokens * self.heads
        copies = 1 + (self.layout != "joint")
        stored = {"plain": copies * size, "mxfp4": 20}.get(self.cache, 12) * self.width
        by_head = size * (4 * self.head + self.rope) if self.head else 0
        aligned = self.value_width % 8 == 0 and self.rope % 8 == 0
        if self.spelling == "sdpa_gqa" or (self.spelling == "sdpa" and not aligned):
            by_head += 12 * (self.value_width + self.rope)  # unfused, it repeats keys in float32
        return slots * (stored + self.heads * by_head) + rows * (14 * self.keys + 16 * self.width)

    def halved(self) -> "Attention":
        if self.requests > 1:
            return dataclasses.replace(self, requests=self.requests // 2)
        keys = max(self.keys // 2 // self.page, 1) * self.page
        return dataclasses.replace(self, keys=keys, tokens=min(self.tokens, keys))

    def tiny(self) -> "Attention":
        return dataclasses.replace(
            self,
            requests=min(self.requests, 2),
            tokens=16 if self.tokens == self.keys else min(self.tokens, 3),
            heads=min(self.heads, 4),
            keys=16,
            page=min(self.page, 4),
        )

    def inputs(self) -> tuple[Tensor, Inputs, Inputs]:
        """The queries, the cache's tensors and the rest, on the default device."""
        shape = self.requests, self.tokens, self.heads, self.value_width + self.rope
        rest = self._mask_inputs()
        if self.layout == "paged":
            pages = self.requests * self.keys // self.page
            rest["pages"] = torch.randperm(pages, dtype=torch.int32).view(self.requests, -1)
        if self.cache == "fp8":
            rest["scale"] = torch.tensor([1 / 64])
        if self.cache == "mxfp4":
            rest["table"] = torch.tensor(E2M1)
        if self.head:
            up = torch.randn(self.heads * 2 * self.head, self.latent, dtype=self.dtype)
            rest["up"] = up * self.latent**-0.5
        return torch.randn(shape, dtype=self.dtype), self._cache_inputs(), rest

    def _cache_inputs(self) -> Inputs:
        slots = {
            "paged": (self.requests * self.keys // self.page, self.page),
            "length_first": (self.keys, self.requests),
        }.get(self.layout, (self.requests, self.keys))
        if self.cache == "mxfp4":
            return {
                "codes": torch.randint(0, 256, (*slots, self.width // 2), dtype=torch.uint8),
                "scales": torch.randint(124, 127, (*slots, self.width // BLOCK), dtype=torch.uint8),
            }
        if self.layout == "split":
            widths = {"latent": self.latent, "rope": self.rope}
            return {name: torch.randn(*slots, n, dtype=self.dtype) for name, n in widths.items()}
        kv = torch.randn(*slots, self.width, dtype=self.dtype)
        if self.cache == "plain":
            return {"kv": kv}
        scale = {"scale": (torch.rand(*slots, 1) + 0.5) / 64} if self.cache != "fp8" else {}
        return {"kv": kv.mul_(64).to(torch.float8_e4m3fn), **scale}

    def _mask_inputs(self) -> Inputs:
        """Every token sees at least one key."""
        shape, past = (self.requests, self.tokens, self.keys), self.keys - self.tokens
        if self.mask == "lengths":
            least = max(self.tokens, self.keys // 4)
            return {"lengths": torch.randint(least, self.keys + 1, (self.requests,))}
        if self.mask == "bias":
            return {"mask": torch.randn(shape, dtype=self.dtype)}
        if self.mask not in ("boolean", "tree", "additive"):
            return {}
        key, own = torch.arange(self.keys), torch.arange(past, self.keys)[:, None]
        if self.mask == "additive":  # causal with left padding, as transformers makes it
            padding = torch.randint(0, past // 2 + 1, (self.requests, 1, 1))
            hidden = (key > own) | (key < padding)
            return {"mask": hidden.to(self.dtype) * torch.finfo(self.dtype).min}
        visible = (torch.rand(shape) < 0.5) | (key == own)
        return {"mask": (visible & (key <= own)) | (key < past) if self.mask == "tree" else visible}

    def run(self, q: Tensor, cache: Inputs, rest: Inputs) -> Tensor:
        """The program: queries [requests, tokens, heads, width] give values in that layout."""
        cache = {name: self._by_request(stored, rest) for name, stored in cache.items()}
        if self.layout == "split" and self.spelling == "einsum" and not self.head:
            latent, rope = q.split([self.latent, self.rope], -1)
            scores = torch.einsum("bqhc,bkc->bqhk", latent, cache["latent"])
            scores = scores + torch.einsum("bqhr,bkr->bqhk", rope, cache["rope"])
            return torch.einsum("bqhk,bkc->bqhc", self._weights(scores, rest), cache["latent"])
        kv = self._unpacked(q, {**rest, **cache})
        if self.head:
            return self._by_head(q, *self._projected(kv, rest["up"]), rest)
        if self.spelling == "matmul":
            scores = (q.flatten(1, 2) @ kv.mT).unflatten(1, q.shape[1:3])
            out = self._weights(scores, rest).flatten(1, 2) @ kv[..., : self.latent]
            return out.unflatten(1, q.shape[1:3])
        if self.spelling == "einsum":
            weights = self._weights(torch.einsum("bqhd,bkd->bqhk", q, kv), rest)
            return torch.einsum("bqhk,bkc->bqhc", weights, kv[..., : self.latent])
        k = kv[:, None].expand(-1, self.heads if self.spelling == "sdpa" else 1, -1, -1)
        return self._by_head(q, k, k[..., : self.latent], rest)

    def _by_request(self, stored: Tensor, rest: Inputs) -> Tensor:
        if self.layout == "paged":
            return stored[rest["pages"]].flatten(1, 2)
        return stored.transpose(0, 1) if self.layout == "length_first" else stored

    def _unpacked(self, q: Tensor, given: Inputs) -> Tensor:
        if self.cache == "mxfp4":
            return from_mxfp4(q, given["codes"], given["scales"], given["table"])
        if self.layout == "split":
            return torch.cat([given["latent"], given["rope"]], -1)
        return given["kv"] if self.cache == "plain" else from_fp8(q, given["kv"], given["scale"])

    def _projected(self, kv: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        both = F.linear(kv[..., : self.latent], up).unflatten(-1, (self.heads, -1))
        k, v = both.transpose(1, 2).split(self.head, -1)
        if self.rope:
            k = torch.cat([k, kv[:, None, :, self.latent :].expand(-1, self.heads, -1, -1)], -1)
        return k, v

    def _by_head(self, q: Tensor, k: Tensor, v: Tensor, rest: Inputs) -> Tensor:
        q = q.transpose(1, 2)
        if self.spelling in ("matmul", "einsum"):
            return (self._weights(q @ k.mT, rest, heads_at=1) @ v).transpose(1, 2)
        causal = self.mask == "causal" and self.tokens == self.keys
        mask = None if causal else self._mask(rest, q.device, heads_at=1)
        grouped = k.shape[1] != self.heads
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
        return out.transpose(1, 2)

    def _weights(self, scores: Tensor, rest: Inputs, heads_at: int = 2) -> Tensor:
        logits = scores.float() * (self.value_width + self.rope) ** -0.5
        mask = self._mask(rest, scores.device, heads_at)
        if mask is not None and mask.dtype == torch.bool:
            logits = logits.masked_fill(~mask, float("-inf"))
        elif mask is not None:
            logits = logits + mask
        return logits.softmax(-1).to(scores.dtype)

    def _mask(self, rest: Inputs, device: torch.device, heads_at: int) -> Tensor | None:
        if self.mask == "unmasked":
            return None
        if "mask" in rest:
            return rest["mask"].unsqueeze(heads_at)
        end = rest["lengths"][:, None, None] if self.mask == "lengths" else self.keys
        key = torch.arange(self.keys, device=device)
        own = torch.arange(self.tokens, device=device)[None, :, None] + (end - self.tokens)
        visible = key <= own
        if self.mask == "window":
            visible = visible & (key > own - self.keys // 4)
        return visible.unsqueeze(heads_at)
