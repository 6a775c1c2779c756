"""Loops that branch on their offsets, for `mla_fx.compile`, with what might spoil a trace."""

import itertools

import torch

from tests.fuzz.cases import Case, D, H

HEADS = [
    ["for i in range(len(ends) - 1):", "    a, b = ends[i].item(), ends[i + 1].item()"],
    ["for i in range(len(ends) - 1):", "    a, b = int(ends[i]), int(ends[i + 1])"],
    ["for i in range(len(ends) - 1):", "    a, b = ends[i], ends[i + 1]"],
    ["for i, (a, b) in enumerate(zip(ends.tolist(), ends.tolist()[1:])):"],
    ["for i, n in enumerate(ends.diff().tolist()):", "    a, b = end, end + n", "    end += n"],
]
KEYS = [
    *("pool[a:b]", "pool[a:b]", "pool[table[a:b]]", "pool[table][a:b]", "(pool * 2)[a:b]"),
    *("pool[:b]", "pool[a:b][-2:]", "pool[a:b][:3]", "pool[max(a, b - 2) : b]"),
    *("pool[table[table < b]]", "pool.view(-1, 3, D)[a // 3 : (b + 2) // 3].flatten(0, 1)"),
    *("pool.view(3, 3, D)[i % 3, : b - a]", "pool[a:b] if b - a < 4 else pool[a : a + 1]"),
]
BRANCHES = [
    *("pass", "if a >= b: continue", "if not len(kv): continue", "assert a >= 0"),
    *("if b - a == 1: kv = kv * 2", "if i == 1: continue", "if b > 8: break"),
]
MASKS = ["", "", "torch.arange(len(kv)) > len(kv) - 1 - ahead", "torch.arange(len(kv)) < 1"]
EFFECTS = [
    *["pass"] * 6,
    *(
        "seen[i] += 1",
        "seen[i] = b - a",
        "seen[0] += 1",
        "seen[b % 3] += 1",
        "seen[i] += seen[i - 1]",
    ),
    *("count += 1", "pool[a % 9] *= 2", "ends[-1] -= i % 2"),
]
# The loop over tokens if there is one, the queries, and how many tokens follow each.
TOKENS = [
    (None, "q[i]", "0"),
    (None, "q[i : i + 1]", "0"),
    (None, "q[c:d]", "torch.arange(d - c).flip(0)[:, None, None]"),
    (None, "q[c:d]", "(d - c - 1 - torch.arange(d - c))[:, None, None]"),
    ("for t in range(c, d):", "q[t]", "(d - 1 - t)"),
    ("for t in range(d - c):", "q[c:d][t]", "(d - c - 1 - t)"),
]


class Branches(Case):
    reads_data = by_example = True

    def keys(self):
        return [f"kv = {self.pick(KEYS)}"]

    def write(self):
        pick = self.pick
        (loop, queries, ahead), mask = pick(TOKENS), pick(MASKS)
        place = queries.replace("[c:d][t]", "[c + t]")[1:]
        collects = pick([False, True])
        inner = [
            f"s = {queries} @ kv.T * 0.4",
            f"s = s.masked_fill({mask.replace('ahead', ahead)}, -inf)" if mask else "pass",
            f"o = s.softmax(-1) @ kv[:, :C] {pick(['', '', '* seen[i]', '+ i'])}",
            pick(["pass", f"lse{place} = s.logsumexp(-1)"]),
            "outs.append(o)" if collects else f"out{place} {pick(['=', '=', '+='])} o",
        ]
        if loop and collects and pick([False, True]):
            after = pick(["torch.stack(own)", "torch.stack(own).cumsum(0)", "torch.stack(own[:1])"])
            inner[-1], ending = "own.append(o)", [f"if c < d: outs.append({after})"]
        else:
            ending = []
        body = [
            "own = []",
            "c, d = firsts[i].item(), firsts[i + 1].item()",
            *self.keys(),
            *self.random.sample([pick(BRANCHES), pick(EFFECTS)], 2),
            *([loop, *(f"    {line}" for line in inner)] if loop else inner),
            *ending,
        ]
        result = "torch.cat(outs) if outs else out" if collects else "out"
        return [
            "outs, out, lse = [], torch.ones_like(q[..., :C]), torch.zeros_like(q[..., 0])",
            "count = end = 0",
            *pick(HEADS),
            *(f"    {line}" for line in body),
            f"return {result}, lse + count, seen",
        ]

    def inputs(self, sizes):
        def offsets(*choices):
            return torch.tensor([*itertools.accumulate(self.pick(choices), initial=0)])

        return {
            "q": torch.randn(5, H, D),
            "pool": torch.randn(9, D),
            "table": torch.randperm(9),
            "ends": offsets((3, 2, 4), (1, 5, 2), (0, 6, 1), (4, 0, 0), (5, -2, 30)),
            "firsts": offsets((1, 3, 1), (2, 1, 2), (2, 0, 3), (1, 1, 1)),
            "seen": torch.rand(3),
        }


# An inner loop, and what each pass through it may collect.
PASSES = {
    "for j in range(a, b)": [
        *("pool[j]", "pool[table[j]]", "pool[table[j].item() - 9]", "pool[j - 9]", "pool[a]"),
        *("pool.T[:, j]", "pool[8 - j]", "pool[j] * j", "pool[j : j + 1]", "pool[table[table[j]]]"),
        *("pool[j].double().float()", "pool[j][None, :]", "pool[j].flip(0)", "pool[j % (b - a)]"),
    ],
    "for j in range(b - a)": [
        *("pages[own_pages[j // 3], j % 3]", "pages[own_pages.tolist()[j // 3]][j % 3].view(1, D)"),
        *("pages.transpose(0, 1)[j % 3, own_pages[j // 3]]", "pages[i, j % 3]", "pages[j % 3, 1]"),
        *("pool[own_pages[j // 3].item() * 3 + j % 3]", "pool[a:b][j]", "pool[a:b][-1 - j]"),
    ],
    "for j in range(a, b, 2)": ["pool[j]", "pages[j % 3]", "pages[:, j % 3]"],
    "for j in table[a:b]": ["pool[j]", "pages[j % 3]", "pool[j + 0]"],
    "for j in own_pages[: (b - a + 2) // 3].tolist()": ["pages[j]", "pages[j - 3]", "pages[j, :2]"],
}
BESIDES = [
    *["pass"] * 8,
    *("if j == 2: continue", "assert j >= 0", "parts.append(pool[0])", "seen[i] += 1"),
]
BY_POSITIONS = [
    "pages[own_pages[at // 3], at % 3]",
    "pool[own_pages[: (b - a + 2) // 3][at // 3] * 3 + at % 3]",
    "pool[own_pages[: (b - a + 2) // 3][-1 - at // 3] * 3 + at % 3]",
    "pool[own_pages[at % 3]]",
    "pool[table[a + at]]",
]


class Collected(Branches):
    """The keys are put together one by one, or page by page."""

    def keys(self):
        pick = self.pick
        lines = ["if not a < b <= 9: continue", "pages = pool.view(3, 3, D)"]
        lines += ["own_pages = table.view(3, 3)[i] % 3"]
        if pick([False, False, False, True]):
            return [*lines, "at = torch.arange(b - a)", f"kv = {pick(BY_POSITIONS)}"]
        loop = pick(list(PASSES))
        part, join = pick(PASSES[loop]), pick(["torch.stack", "torch.cat"])
        if pick([False, True]):
            lines += [f"parts = [{part} {loop}]"]
        else:
            lines += ["parts = []", f"{loop}:", f"    parts.append({part})", f"    {pick(BESIDES)}"]
        lines += [pick([*[""] * 8, "parts.reverse()", "parts = parts[:2]", "pool[a] += 1"])]
        cut = pick(["", "", "[: b - a]", " * len(parts)"])
        return [*lines, f"kv = {join}(parts).reshape(-1, D){cut}"]
