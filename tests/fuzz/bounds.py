"""Masks from integer arithmetic that wraps, narrows or is spelled twice, and from thresholds."""

import torch

from tests.fuzz.cases import Case, queries_and_cache

TOP, TOP32 = 2**63 - 1, 2**31 - 1
LARGE = {torch.int64: [(7 << 32) + 4, -(1 << 40) + 2, 1 << 35], torch.int32: [1 << 28, -(1 << 28)]}
EXTREME = {
    torch.int64: [TOP, TOP - 3, -TOP, -TOP - 1, 1 << 62],
    torch.int32: [TOP32, TOP32 - 3, -TOP32, -TOP32 - 1],
}
RESPELLED = {"<": "<= {} - 1", "<=": "< {} + 1", ">": ">= {} + 1", ">=": "> {} - 1"}
OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}


class Bounds(Case):
    def write(self):
        # Within a row of tokens or of distances, arithmetic is taken not to wrap: docs/patterns.md.
        self.is_extreme = self.pick([True, False])
        mask = " & ".join(self._conditions())
        return [
            "T, L = q.shape[2], kv.shape[2]",
            f"keys = torch.arange(L, dtype=torch.{self.pick(['int64', 'int64', 'int32'])}, "
            "device=q.device)",
            "tokens = torch.arange(T, device=q.device)[:, None]",
            f"s = (q @ kv.mT * 0.4).masked_fill(~({mask}), -inf)",
            "return s.softmax(-1) @ kv[..., :C]",
        ]

    def _conditions(self):
        pick = self.pick
        if self.random.random() < 0.15:
            yield self._threshold()
            return
        key, order, terms = self._key(), pick(["<", "<", "<=", "<=", ">", ">="]), self._terms()
        value = " + ".join(terms)
        yield pick([f"({key} {order} {value})", f"~({key} {OPPOSITE[order]} {value})"])
        further = pick(["none", "none", "respelled", "causal", "another"])
        if further == "respelled":
            yield f"({key} {RESPELLED[order].format(' + '.join(reversed(terms)))})"
        elif further == "causal" and not self.is_extreme:
            yield f"(keys <= tokens + {value} - T)"
        elif further == "another":
            yield f"({self._key()} {pick(list(OPPOSITE))} {' + '.join(self._terms())})"

    def _key(self):
        plain = ["keys"] * 8 + ["keys + 1", "keys.int()", "-keys", "2 * keys", "keys.short()"]
        extreme = ["keys + a", "keys + c", "keys - b", "keys + (2**31 - 4)", "keys.long() + MAX"]
        return self.pick(plain + (extreme if self.is_extreme else ["a - keys", "c - keys"] * 2))

    def _terms(self):
        options = ["a", "b", "c", "z", "a", "b", "a.int()", "c.long()", "(a - b)", "(c + c)", "1"]
        options += ["L", "(L + T - 2)", "int(L * 0.7)", "L // 2", "a.to(torch.uint8)"]
        options += ["3 * c", "a * b", "-a"] if self.is_extreme else ["tokens", "(tokens + L - T)"]
        return self.random.sample(options, self.pick([1, 1, 2, 3]))

    def _threshold(self):
        pick = self.pick
        level = pick([-1e30, 0.1, -1e9 - 1, 1e-50, 2049.0, -1e4 - 1])
        values = f"torch.where(keys < a, 0.0, {level})"
        values += pick(["", "", ".bfloat16()", ".half()", ".double()"])
        bound = pick([level, level, f"torch.full([], {level}, dtype=torch.float64)"])
        return f"({values} {pick(['>=', '>', '==', '!=', '<='])} {bound})"

    def inputs(self, sizes):
        def integers(dtype, *shape):
            wild = LARGE[dtype] + (EXTREME[dtype] * 2 if self.is_extreme else [])
            count = torch.Size(shape).numel()
            drawn = [self.pick(self.pick([range(-1, 6), range(1, 9), wild])) for _ in range(count)]
            return torch.tensor(drawn, dtype=dtype).view(shape)

        each = sizes.batch, 1, 1, 1
        return queries_and_cache(sizes) | {
            "a": integers(torch.int64, *each),
            "b": integers(torch.int64, *each),
            "c": integers(torch.int32, *each),
            "z": integers(torch.int64),
        }
