"""The kept results as tables and plots. A table stands between `<!-- name -->` and `<!-- /name -->`."""

import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from tools.benchmark.results import Results, Row, figure
from tools.benchmark.sections import SECTIONS

HEADER = ["case", "nearpage", "beside", "measured", "must", "goal", "verdict"]
BLUE, ORANGE = "#0072B2", "#D55E00"
_COLOURS = {
    "nearpage": BLUE,
    "HNSW32": ORANGE,
    "IVF-RaBitQ": "#009E73",
    "IVF-RaBitQ with rows": "#E69F00",
    "SymphonyQG": "#CC79A7",
}


def _table(header: list[str], lines: list[list[str]]) -> str:
    """Without the columns that are empty."""
    used = [column for column in range(len(header)) if any(line[column] for line in lines)]
    cells = [
        [line[column].replace("|", "\\|") for column in used]
        for line in (header, ["---"] * len(header), *lines)
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells) if lines else "Not measured."


def _summary(sections: dict[str, list[Row]]) -> str:
    rows = [(name, row) for name, rows in sections.items() for row in rows]
    judged = [
        (margin, name, row) for name, row in rows if (margin := row.margin(row.target.must)) is not None
    ]
    judged.sort(key=lambda each: each[0])
    counts = f"{sum(margin >= 1 for margin, _, _ in judged)} of {len(judged)} cases with a must meet it."
    if failed := [f"{name}: {row.case}" for name, row in rows if row.value is None]:
        counts += f" Failed: {'; '.join(failed)}."
    if missing := [name for name, rows in sections.items() if not rows]:
        counts += f" Not measured: {', '.join(missing)}."
    worst = [[name, *row.cells()[:5], f"{margin:.0%}"] for margin, name, row in judged[:5]]
    return f"{counts}\n\n{_table(['section', *HEADER[:5], 'share of must'], worst)}"


def _plot_ratios(rows: list[Row]) -> Figure:
    threads = max(row.details["threads"] for row in rows)
    drawing = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, call in zip(drawing.subplots(1, 2, sharey=True), ("batch", "single"), strict=True):
        shown = [row for row in rows if (row.details["call"], row.details["threads"]) == (call, threads)][
            ::-1
        ]
        names, values = [row.details["data"] for row in shown], [row.value or 0 for row in shown]
        musts = [row.target.must or 0 for row in shown]
        axes.barh(names, values, color=[ORANGE if row.verdict == "**missed**" else BLUE for row in shown])
        axes.scatter(musts, names, marker="|", s=220, color="black", zorder=3, label="must")
        for name, value, must in zip(names, values, musts, strict=True):
            axes.text(max(value, must), name, f"  {figure(value)}×", va="center")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(title="a batch in one call" if call == "batch" else "one query a call")
        axes.set_xlabel("times faster than the fastest peer")
    axes.legend(frameon=False, loc="best")
    drawing.suptitle(f"Exact 10-NN from a warm index, threads: {threads}")
    return drawing


def _plot_recall(rows: list[Row]) -> Figure:
    drawing = Figure(figsize=(6, 3.6), layout="constrained")
    axes = drawing.subplots()
    for (name, points), colour in zip(rows[0].details["curves"].items(), (BLUE, ORANGE), strict=True):
        axes.plot(*zip(*sorted(points), strict=True), marker="o", markersize=4, color=colour, label=name)
    axes.axhline(0.95, color="grey", linestyle=":")
    axes.set(xscale="log", xlabel="pages read per query", ylabel="recall@10", title="sift")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return drawing


def _plot_times(rows: list[Row]) -> Figure:
    drawing = Figure(figsize=(2 + 2.6 * len(rows), 3.6), layout="constrained")
    for axes, row in zip(drawing.subplots(1, len(rows), sharey=True, squeeze=False)[0], rows, strict=True):
        for name, points in row.details["times"].items():
            times, recalls = [1e6 * each[0] for each in points], [each[1] for each in points]
            axes.plot(times, recalls, "o-", markersize=4, color=_COLOURS[name], label=name)
        axes.set(xscale="log", xlabel="µs a query, in a batch", title=row.details["data"])
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
    drawing.axes[0].set_ylabel("measured recall@10")
    drawing.legend(*drawing.axes[0].get_legend_handles_labels(), frameon=False, loc="outside right center")
    return drawing


PLOTS = {
    "recall": ("benchmark-stated-recall.png", "Recall against time", "times", _plot_times),
    "warm": ("benchmark-ratios.png", "Times faster than the fastest peer", "call", _plot_ratios),
    "pages": ("benchmark-recall.png", "Recall against pages read", "curves", _plot_recall),
}


def publish(results: Results, text: str, page: Path) -> str:
    """Write `text` to the page with its tables renewed, and the plots beside it. Returns the summary.

    A section with no kept results leaves its table as it is.
    """
    sections = {name: results.rows(name) for name in SECTIONS}
    parts = {name: _table(HEADER, [row.cells() for row in rows]) for name, rows in sections.items() if rows}
    for name, (file, caption, detail, plot) in PLOTS.items():
        if rows := [row for row in sections[name] if detail in row.details]:
            (page.parent / "figures").mkdir(exist_ok=True)
            plot(rows).savefig(page.parent / "figures" / file, dpi=100)
            parts[name] = f"![{caption}](figures/{file})\n\n{parts[name]}"
    summary = _summary(sections)
    if parts:
        parts |= {"machine": "\n\n".join(sorted({results.machine(name) for name in parts})), "worst": summary}

    def renewed(marked: re.Match[str]) -> str:
        name = marked[1]
        return f"<!-- {name} -->\n\n{parts[name]}\n\n<!-- /{name} -->" if name in parts else marked[0]

    page.write_text(
        re.sub(r"<!-- (\w+) -->.*?<!-- /\1 -->", renewed, text, flags=re.DOTALL), encoding="utf-8"
    )
    return summary
