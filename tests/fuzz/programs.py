"""A seeded generator of latent attentions in many spellings, and of one-step mutations of them.

Logits are always brought to [batch, head, token, key]; everything around that varies.
"""

import math
import random

import torch
import torch.nn.functional as F

from tests.fuzz.cases import Case
from tests.patterns.latent import TOLERANCE

NEG = float("-inf")
MUTATIONS = (
    "softmax axis",
    "value slice",
    "shifted keys",
    "transposed weights",
    "mask off by one",
    "mask after the softmax",
    "mask on one product",
    "scale after the mask",
    "scale of one product",
    "extra consumer",
    "cache written in place",
    "scores written in place",
    "values of other requests",
    "sum over the heads",
)
CHOICES = {
    "dtype": (torch.float32, torch.float32, torch.float32, torch.bfloat16, torch.float16),
    "storage": (
        *("joint", "split", "concatenated", "longer", "key-major"),
        *("paged", "slots", "picked", "fp8"),
    ),
    "absorb": (False, False, False, True),
    "biased": (False, True),
    "query layout": ("bhtd", "bthd", "tbhd", "flat", "joined heads", "cut"),
    "product": ("einsum", "matmul", "bmm", "expanded", "keys first", "sum", "sdpa"),
    "two products": (False, True),
    "scale on": ("queries", "keys", "scores", "both", "divisor", "tensor", "after the mask"),
    "mask": ("none", "none", "lengths", "causal", "both", "window", "tensor", "bias"),
    "masking": ("masked_fill", "where", "add", "in place", "lowest", "assigned", "floored"),
    "softmax": (
        "method",
        "float32",
        "written out",
        "divided last",
        "base 2",
        "log",
        "flat",
        "transposed",
        "epsilon",
        "sink column",
        "sink term",
        "sink by logaddexp",
    ),
    "mix": ("einsum", "matmul", "bmm", "transposed", "sum"),
    "lse": (None, None, None, "e", "2"),
    "result": ("as it is", "token-major", "flat"),
}


class Program:
    def __init__(self, seed, mutated):
        pick = random.Random(seed).choice
        self.choice = {name: pick(options) for name, options in CHOICES.items()}
        self.mutation = pick(MUTATIONS) if mutated else None
        # Equal sizes let a swapped axis go unnoticed by shape checks.
        self.sizes = pick(
            [(2, 4, 1, 24), (1, 3, 2, 16), (3, 8, 3, 40), (3, 1, 1, 16), (8, 8, 8, 8)]
        )
        if self.mutation in ("transposed weights", "softmax axis", "sum over the heads"):
            self.sizes = 8, 8, 8, 8
        if self.mutation in ("mask off by one", "mask after the softmax", "mask on one product"):
            self.choice["mask"] = "lengths"
        if (
            self.mutation in ("softmax axis", "sum over the heads")
            and self.choice["softmax"] == "divided last"
        ):
            self.choice["softmax"] = "written out"  # that sum would not fit the result's shape
        self.choice["absorb"] &= self.sizes[2] < 3  # more tokens would rightly stay expanded
        # Beside these, a bias on the keys would not cancel.
        self.choice["biased"] &= not (self.choice["lse"] or "sink" in self.choice["softmax"])
        self.choice["biased"] &= self.choice["dtype"] != torch.float16
        self.latent, self.rope = pick([(64, 16), (64, 0), (32, 32), (96, 8)])
        self.seed, self.skipped = seed, 5

    def __repr__(self):
        parts = self.seed, self.mutation, self.sizes, f"{self.latent}+{self.rope}", self.choice
        return f"Program{parts}"

    def inputs(self):
        (b, h, t, length), dtype = self.sizes, self.choice["dtype"]
        width = self.latent + self.rope
        head = 8 + self.rope if self.choice["absorb"] else width
        shape = {"bhtd": (b, h, t), "bthd": (b, t, h), "tbhd": (t, b, h), "flat": (b * t, h)}
        shape |= {"joined heads": (b, t * h), "cut": (b, h, t + 5)}
        pages = b * length // 4
        stored = {
            "longer": (b + 1, length + 5),
            "key-major": (length, b),
            "paged": (pages + 2, 4),
            "slots": (b * length + 3,),
        }.get(self.choice["storage"], (b, length))
        cache = torch.randn(*stored, width).to(dtype)
        fp8 = self.choice["storage"] == "fp8"
        return {
            "q": torch.randn(*shape[self.choice["query layout"]], head).to(dtype),
            "cache": (cache * 4).to(torch.float8_e4m3fn) if fp8 else cache,
            "latent": cache[..., : self.latent].clone(),
            "rope": cache[..., self.latent :].clone(),
            "table": torch.randperm(pages + 2)[:pages].view(b, -1),
            "slots": torch.randperm(b * length).view(b, -1),
            "quarter": torch.tensor(0.25),
            "up": (torch.randn(h, 8 + 12, self.latent) / 6).to(dtype),
            "lengths": torch.randint(t + 1, length + 2, (b, 1, 1, 1)).clamp(max=length),
            "allowed": (torch.rand(b, 1, t, length) > 0.5).index_fill(3, torch.tensor(1), True),
            "bias": torch.randn(1, h, 1, length).to(dtype),
            "up bias": torch.randn(h, 1, 8 + 12).to(dtype),
            "picks": torch.randint(length, (b, length, 1)),
            "sinks": torch.randn(h, 1, 1) + 2,
        }

    def _cache(self, x):
        """The latent, the rope part, and both together: [batch, key, width]."""
        (b, _, _, length), storage, cache = self.sizes, self.choice["storage"], x["cache"]
        if storage == "split":
            return x["latent"], x["rope"], torch.cat([x["latent"], x["rope"]], -1)
        if storage == "concatenated":
            cache = torch.cat([x["latent"], x["rope"]], 2)
        elif storage == "longer":
            cache = cache[1:, :length]
        elif storage == "key-major":
            cache = cache.transpose(0, 1)
        elif storage == "paged":
            cache = cache[x["table"]].reshape(b, length, -1)
        elif storage == "slots":
            cache = cache.index_select(0, x["slots"].flatten()).view(b, length, -1)
        elif storage == "picked":
            cache = cache.gather(1, x["picks"].expand_as(cache))
        elif storage == "fp8":
            cache = (cache.float() * x["quarter"]).to(x["q"].dtype)
        return *cache.split([self.latent, self.rope], -1), cache

    def _queries(self, q):
        b, h, t, _ = self.sizes
        layout = self.choice["query layout"]
        if layout == "flat":
            return q.view(b, t, h, -1).transpose(1, 2)
        if layout == "joined heads":
            return q.view(b, -1, h, q.shape[-1]).transpose(1, 2)
        if layout == "cut":
            return q[:, :, self.skipped :]
        return q.permute(*(layout.index(axis) for axis in "bhtd"))

    def _dot(self, q, k):
        """k is [batch, 1 or head, key, width]."""
        (b, h, t, length), product = self.sizes, self.choice["product"]
        if product == "einsum":
            shared = k.shape[1] == 1
            return (
                torch.einsum("bhtd,bkd->bhtk", q, k[:, 0])
                if shared
                else torch.einsum("bhtd,bhkd->bhtk", q, k)
            )
        if product == "bmm":
            groups = b * k.shape[1]
            return torch.bmm(q.reshape(groups, -1, q.shape[-1]), k.flatten(0, 1).mT).view(
                b, h, t, length
            )
        if product == "expanded":
            return q @ k.expand(b, h, -1, -1).contiguous().transpose(2, 3)
        if product == "keys first":
            return (k @ q.mT).mT
        if product == "sum":
            return (q.float()[:, :, :, None] * k.float()[:, :, None]).sum(-1).to(q.dtype)
        return torch.matmul(q, k.transpose(-1, -2))

    def _allowed(self, x):
        (_, _, t, length), mask = self.sizes, self.choice["mask"]
        key, token = (torch.arange(n, device=x["q"].device) for n in (length, t))
        token = token[:, None]
        lengths = x["lengths"] - int(self.mutation == "mask off by one")
        if mask == "lengths":
            return key < lengths
        if mask == "causal":
            return torch.ones(t, length, dtype=torch.bool).tril(length - t)
        if mask == "both":
            return (key < lengths) & ~(key > lengths - t + token)
        if mask == "window":
            return (key <= token + length - t) & (key + 5 > token + length - t)
        return x["allowed"] if mask == "tensor" else None

    def _masked(self, scores, allowed):
        masking = self.choice["masking"]
        if allowed is None:
            return scores
        if masking == "where":
            return torch.where(allowed, scores, NEG)
        if masking == "add":
            return scores + torch.zeros(allowed.shape, dtype=scores.dtype).masked_fill(
                ~allowed, NEG
            )
        if masking == "assigned":
            scores = scores.clone()
            scores[~allowed.expand_as(scores)] = NEG
            return scores
        if masking == "floored":
            return scores.float().masked_fill(~allowed, NEG).clamp_min(-1e35)
        if masking == "in place":
            return scores.clone().masked_fill_(allowed == 0, NEG)
        return scores.masked_fill(
            ~allowed, torch.finfo(scores.dtype).min if masking == "lowest" else NEG
        )

    def _weights(self, s, sinks):
        """The weights, and what their product with the values is still to be divided by."""
        softmax, dim = self.choice["softmax"], 2 if self.mutation == "softmax axis" else 3
        if softmax == "method":
            return s.softmax(dim), None
        if softmax == "float32":
            return F.softmax(s, dim=dim - 4, dtype=torch.float32), None
        if softmax == "flat" and dim == 3:
            return s.reshape(-1, s.shape[-1]).softmax(1).view(s.shape), None
        if softmax == "transposed":
            return s.transpose(1, dim).softmax(1).transpose(1, dim), None
        s = s.float()
        if softmax == "log":
            return s.log_softmax(dim).exp(), None
        if softmax == "sink column" and dim == 3:
            return torch.cat([s, sinks.expand(*s.shape[:3], 1)], 3).softmax(3)[..., :-1], None
        if softmax == "sink term":
            top = s.amax(dim, keepdim=True).maximum(sinks)
            return (e := (s - top).exp()) / (e.sum(dim, keepdim=True) + (sinks - top).exp()), None
        if softmax == "sink by logaddexp":
            return (s - torch.logaddexp(s.logsumexp(dim, True), sinks)).exp(), None
        shifted = s - s.max(dim, keepdim=True).values
        e = torch.exp2(shifted / math.log(2)) if softmax == "base 2" else shifted.exp()
        total = e.sum(1 if self.mutation == "sum over the heads" else dim, keepdim=True)
        total = total + 1e-8 if softmax == "epsilon" else total
        return (e, total) if softmax == "divided last" else (e / total, None)

    def _mix(self, p, v):
        (b, h, t, length), mix = self.sizes, self.choice["mix"]
        if mix == "einsum":
            return torch.einsum("bhtk,bhkc->bhtc", p, v.expand(-1, h, -1, -1))
        if mix == "bmm":
            return torch.bmm(p.reshape(b * v.shape[1], -1, length), v.flatten(0, 1)).view(
                b, h, t, -1
            )
        if mix == "transposed":
            return (v.mT @ p.mT).mT
        if mix == "sum":
            return (p.float()[..., None] * v.float()[:, :, None]).sum(3).to(p.dtype)
        return p @ v

    def _logits(self, x, q, parts, keys, allowed):
        where, scale, mutation = self.choice["scale on"], 0.25, self.mutation
        on_queries = {"queries": scale, "both": scale**0.5}.get(where)
        on_keys = {"keys": scale, "both": scale**0.5}.get(where)

        def dot(q, k):
            return self._dot(q * on_queries if on_queries else q, k * on_keys if on_keys else k)

        apart = mutation in ("mask on one product", "scale of one product")
        if self.rope and (self.choice["two products"] or apart):
            first, second = dot(q[..., : -self.rope], parts[0]), dot(q[..., -self.rope :], parts[1])
            if mutation == "mask on one product":
                first, allowed = first.masked_fill(~allowed, -3.0), None
            s = first + (second * -2 if mutation == "scale of one product" else second)
        else:
            s = dot(q, keys)
        s = s * scale if where == "scores" else s / 4 if where == "divisor" else s
        s = s * x["quarter"] if where == "tensor" else s
        s = s + x["bias"] if self.choice["mask"] == "bias" else s
        s = s if mutation == "mask after the softmax" else self._masked(s, allowed)
        s = s * scale if where == "after the mask" else s
        if mutation == "scores written in place":
            s = s.clone()
            s[..., 0] = 2.0
        return s * -0.5 if mutation == "scale after the mask" else s

    def _biased(self, projected, bias):
        return projected + bias if self.choice["biased"] else projected

    def __call__(self, x):
        (b, h, t, _), mutation, dtype = self.sizes, self.mutation, x["q"].dtype
        q, allowed = self._queries(x["q"]), self._allowed(x)
        latent, rope, keys = (part[:, None] for part in self._cache(x))
        parts, values = (latent, rope), latent
        if mutation == "value slice":
            values = keys[..., 4 : self.latent + 4] if self.rope else keys.flip(-1)
        if self.choice["absorb"]:
            parts = (self._biased(latent @ x["up"][:, :8].mT, x["up bias"][..., :8]), rope)
            keys = torch.cat([parts[0], rope.expand(-1, h, -1, -1)], -1)
            values = torch.einsum("bkc,hdc->bhkd", values[:, 0], x["up"][:, 8:])
            values = self._biased(values, x["up bias"][..., 8:])
        if mutation == "shifted keys":
            values = torch.cat([values[:, :, 1:], values[:, :, :1]], 2)
        if mutation == "values of other requests":
            values = values[:1].expand(b, -1, -1, -1)
        extras = []
        if self.choice["product"] == "sdpa" and mutation is None:
            mask = x["bias"] if self.choice["mask"] == "bias" else allowed
            out = F.scaled_dot_product_attention(q, keys, values, mask, scale=0.25, enable_gqa=True)
        else:
            s = self._logits(x, q, parts, keys, allowed)
            p, total = self._weights(s, x["sinks"])
            p = p.mT if mutation == "transposed weights" else p
            p = p * allowed if mutation == "mask after the softmax" else p
            if mutation == "cache written in place":
                values.mul_(0.5)
            extras += [p.float().square().sum(1)] if mutation == "extra consumer" else []
            if self.choice["lse"]:
                extras.append(
                    s.float().logsumexp(-1) / (1 if self.choice["lse"] == "e" else math.log(2))
                )
            out = self._mix(p.to(dtype), values)
            out = out if total is None else (out / total).to(dtype)
        if self.choice["result"] != "as it is":
            out = out.transpose(1, 2).contiguous()
        return out.view(b * t, -1) if self.choice["result"] == "flat" else out, *extras


class Spelling(Case):
    rewrites = 1

    def write(self):
        self.program = Program(self.random.getrandbits(32), mutated=not self.rewrites)
        self.tolerance = TOLERANCE[self.program.choice["dtype"]]
        return [repr(self.program)]

    def inputs(self, sizes):
        return self.program.inputs()

    def function(self):
        program, names = self.program, list(self.program.inputs())
        return lambda *tensors: program({name: tensors[n] for n, name in enumerate(names)})


class Mutation(Spelling):
    rewrites = None
