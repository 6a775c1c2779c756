"""Benchmark results as Markdown tables and as a chart."""

import statistics

from benchmarks.rows import OURS, notice


def _groups(results):
    groups = {}
    for row in results["rows"]:
        groups.setdefault(row["group"], []).append(row)
    return groups


def _peers(rows):
    return [
        name
        for name in dict.fromkeys(n for row in rows for n in row["microseconds"])
        if name != OURS
    ]


def _ratio(row, peer):
    times = row["microseconds"]
    return times[peer] / times[OURS] if peer in times else None


def _mean_ratio(rows, peer):
    return statistics.geometric_mean(filter(None, (_ratio(row, peer) for row in rows)))


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _markdown(lines):
    heading, *body = lines
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in (heading, ["---"] * len(heading), *body)
    )


def _table_by_contender(rows):
    each = [(row, name, figures) for row in rows for name, figures in row["figures_of"].items()]
    columns = list(dict.fromkeys(column for *_, figures in each for column in figures))
    lines = [["shape", "contender", "time", *columns]]
    for row, name, figures in each:
        time = _number(row["microseconds"][name]) + f" ({_ratio(row, name):.2f}x)" * (name != OURS)
        cells = [_number(figures[column]) if column in figures else "" for column in columns]
        lines.append([row["shape"] if name == OURS else "", name, time, *cells])
    return _markdown(lines)


def _table(rows, copy_rate):
    if rows[0]["figures_of"]:
        return _table_by_contender(rows)
    peers = _peers(rows)
    figures = list(dict.fromkeys(name for row in rows for name in row["figures"]))
    rated = bool(copy_rate) and any(row["bytes_moved"] for row in rows)
    lines = [["shape", OURS, *peers, *["of copy rate"] * rated, *figures]]
    for row in rows:
        times = row["microseconds"]
        cells = [row["shape"], _number(times[OURS])]
        cells += [
            f"{_number(times[p])} ({_ratio(row, p):.2f}x)" if p in times else "" for p in peers
        ]
        cells += [f"{(row['bytes_moved'] or 0) / times[OURS] / copy_rate:.0%}"] if rated else []
        cells += [
            _number(row["figures"][name]) if name in row["figures"] else "" for name in figures
        ]
        lines.append(cells)
    if len(rows) > 1:
        means = [f"**{_mean_ratio(rows, peer):.2f}x**" for peer in peers]
        lines.append(["geometric mean", "", *means, *[""] * (rated + len(figures))])
    return _markdown(lines)


def machine(results):
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    rate = results.get("copy_rate")
    return f"{results['device']}; {versions}" + (
        f"; copy rate {rate / 1e6:.2f} TB/s" if rate else ""
    )


def tables(results):
    rate = results.get("copy_rate")
    parts = [f"{machine(results)}. Times in microseconds; in brackets, that time over ours."]
    parts += [f"### {group}\n\n{_table(rows, rate)}" for group, rows in _groups(results).items()]
    return "\n\n".join(parts)


def chart(results, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        notice("no chart: matplotlib is not installed")
        return
    bars = {
        f"{group}, against {peer}": _mean_ratio(rows, peer)
        for group, rows in _groups(results).items()
        for peer in _peers(rows)
        if peer != "eager" and not peer.startswith(OURS)
    }
    figure = Figure(figsize=(9, 1 + 0.27 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in bars.values()]
    drawn = axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2f}x" for ratio in bars.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    ratios = [1, *bars.values()]
    axes.set(xscale="log", xlim=(min(ratios) / 2, max(ratios) * 2), title=results["device"])
    axes.set_xlabel("their time over ours, geometric mean")
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)
