"""Writes the table and the chart of the performance page."""

import re
from pathlib import Path

from bench.rows import ROWS

DOCS = Path(__file__).parents[1] / "docs"
HEADER = """\
| Row | Work | fastnn | Fastest peer | Ratio | Must | Goal | Floor / fastnn | Other peers |
|---|---|---|---|---|---|---|---|---|"""


def hardware(limits):
    return (
        f"{limits['processor']}, {limits['threads']} threads, {limits['target']}. Peak "
        f"{limits['peak'] / 1e9:.0f} GFLOP/s; copy {limits['copy'] / 1e9:.0f} GB/s."
    )


def ranked_peers(figures):
    return sorted((name for name in figures if name != "fastnn"), key=figures.get)


def ratio(figures):
    peers = ranked_peers(figures)
    return figures[peers[0]] / figures["fastnn"] if peers else float("nan")


def line(row, figures, limits):
    def shown(library):
        figure = figures[library]
        number = f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"
        return f"{number} {'MB' if row.memory else 'ms'}"

    peers = [f"{peer} {shown(peer)}" for peer in ranked_peers(figures)]
    floor = 1000 * max(row.flops / limits["peak"], row.bytes / limits["copy"])
    missed = " (missed)" if row.must and ratio(figures) < row.must else ""
    cells = [row.name, row.title, shown("fastnn"), "".join(peers[:1]), f"**{ratio(figures):.2f}**"]
    cells += [f"{row.must or ''}{missed}", row.goal or ""]
    cells += [f"{floor / figures['fastnn']:.0%}" if floor else "", ", ".join(peers[1:])]
    return f"| {' | '.join(map(str, cells))} |"


def replace_section(name, text):
    """Rewrites what stands between the page's two comments of that name."""
    page = DOCS / "performance.md"
    pattern = rf"(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)"
    page.write_text(re.sub(pattern, lambda _: text + "\n", page.read_text(), flags=re.S))


def write(results, limits):
    lines = [line(ROWS[name], figures, limits) for name, figures in results.items()]
    replace_section(f"rows {limits['target']}", "\n".join([hardware(limits), "", HEADER, *lines]))


def draw(results):
    from matplotlib.figure import Figure

    figure = Figure((9, 1 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    ratios = [ratio(figures) for figures in results.values()]
    limit = min(max(ratios), 8)  # a longer bar is cut, and its label gives the figure
    titles = [f"{name}  {ROWS[name].title}" for name in results]
    bars = axes.barh(titles, [min(value, limit) for value in ratios], color="#2b7bba")
    labels = [f"{ratio(f):.1f}x {ranked_peers(f)[0]}" for f in results.values()]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.45 * limit), ylim=(len(results) - 0.4, -0.6))
    axes.set_xlabel("times as fast as the fastest peer (M1: times less memory)", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images/speed.png", dpi=110)
