"""Rows without keys or with NaN in them, under each way to fill, guard and clear."""

import torch

from tests.fuzz.cases import C, Case, H, queries_and_cache

SHIFTED = "e = (s - s.amax(-1, True)).exp()"
GUARDED = "e = (s - s.amax(-1, True).clamp_min(torch.finfo(s.dtype).min)).exp()"
TOTAL = "total = e.sum(-1, True)"
FLOORED = "e = (s - (top := s.amax(-1, True).clamp(min=-1e30))).exp()"
SUNK = "total = e.sum(-1, True) + (sink - top).exp()"
BY_THE_MASK = "e = (s - (top := s.amax(-1, True).where((~hidden).any(-1, True), 0.0))).exp()"
# The lines that make `p`, and what scales its product with the values.
SOFTMAXES = [
    (["p = s.softmax(-1)"], ""),
    (["p = s.softmax(-1)"], ""),
    (["p = (s - s.logsumexp(-1, True)).exp()"], ""),
    (["p = torch.cat([s, sink.expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1]"], ""),
    ([SHIFTED, TOTAL, "p = torch.where(total > 0, e / total, 0.0)"], ""),
    ([SHIFTED + ".nan_to_num()", TOTAL, "p = e / total.clamp_min(1e-9)"], ""),
    ([GUARDED, TOTAL, "p = e / (total + 1e-9)"], ""),
    ([SHIFTED, TOTAL, "p = e"], " / total"),
    ([GUARDED, TOTAL, "p = e"], " / total.clamp_min(1e-9)"),
    ([FLOORED, SUNK, "p = e"], " / total"),
    ([FLOORED, TOTAL, "p = e / total.clamp_min(1e-9)"], ""),
    ([FLOORED + ".masked_fill(hidden, 0)", SUNK, "p = e"], " / total"),
    ([SHIFTED + " * ~hidden", TOTAL, "p = e / total.clamp_min(1e-9)"], ""),
    ([SHIFTED + ".masked_fill(hidden, 0)", TOTAL, "p = e"], " / total"),
    ([BY_THE_MASK, SUNK, "p = e"], " / total.clamp_min(1e-30)"),
    (["p = (s - torch.logaddexp(s.logsumexp(-1, True), sink)).exp()"], ""),
    (["p = s.softmax(-1) * (s.logsumexp(-1, True) - sink).sigmoid()"], ""),
    (["p = s.softmax(-1)"], " * (s.logsumexp(-1, True) - sink).sigmoid()"),
]
CLEARINGS = [
    *("p", "p", "p.nan_to_num()", "p.nan_to_num()", "p.nan_to_num(0.5)"),
    *("p.masked_fill(hidden, 0)", "p.masked_fill(hidden, 0)", "torch.where(p == p, p, 0.0)"),
    "p.masked_fill(hidden.all(-1, True), 0)",
]


class OddRows(Case):
    def write(self):
        pick = self.pick
        self.tolerance = 1e-3  # a score beside a fill of -1e4 has few digits
        fill = pick(["-inf", "-inf", "-1e9", "-1e9", "-1e30", "-1e4", "torch.finfo(s.dtype).min"])
        added = f"s + torch.where(hidden, {fill}, 0.0)"
        masked = pick([f"s.masked_fill(hidden, {fill})", f"torch.where(hidden, {fill}, s)", added])
        self.is_added = masked == added
        lines, divisor = pick(SOFTMAXES)
        # A log-sum-exp of finfo.min overflows in base 2: docs/patterns.md.
        self.is_lowest = "finfo" in fill
        lse = pick(["", ", s.logsumexp(-1)", ", s.logsumexp(-1) * 0.5"]) * (not self.is_lowest)
        lse += pick(["", "", ", s.amax(-1)"])
        factor = pick(["", "", "", " * 0.75", " * 1e-9", " * -1" * (not self.is_lowest)])
        return [
            "hidden = torch.arange(kv.shape[2], device=q.device) >= lengths",
            f"s = q @ kv.mT * {pick(['0.4', '0.4', 'scale'])}{pick(['', '', ' + bias'])}",
            f"s = ({masked}){factor}",
            *lines,
            f"return {pick(CLEARINGS)} @ kv[..., :C]{divisor}{lse}",
        ]

    def inputs(self, sizes):
        batch, _, keys = sizes
        found = queries_and_cache(sizes) | {
            "lengths": torch.tensor([keys, 0, 2, 1, 0, 3][:batch]).view(batch, 1, 1, 1),
            "bias": torch.randn(batch, 1, 1, keys),
            "scale": torch.rand(batch, H, 1, 1),
            "sink": torch.randn(H, 1, 1),
        }
        if not all(sizes):
            return found
        # What a hidden key holds never counts, so these go where all is visible.
        spoiled = self.pick(["none", "query", "rope", "bias", "scale", "sink", "padding"])
        if spoiled == "query":
            found["q"][0, 0, 0, 1] = torch.nan
        elif spoiled == "rope":
            found["kv"][0, 0, 0, C] = torch.nan
        elif spoiled == "bias":
            found["bias"][0, 0, 0, 0] = self.pick([torch.nan, torch.inf])
        elif spoiled == "scale":
            found["scale"][0, 1] = torch.nan
        elif spoiled == "sink":
            found["sink"][0] = torch.nan if self.is_lowest else self.pick([torch.nan, -torch.inf])
        elif spoiled == "padding" and not self.is_added:
            found["q"][1:2] = torch.nan
        return found
