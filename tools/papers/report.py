"""Tables and plots of the measurements, written into the docs page."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator
from PIL import Image

from tools.papers.experiments import Sweep
from tools.papers.results import Record

Measured = list[tuple[Sweep, list[Record]]]

MEASURES = {
    "retrieval": "retrieval percentage",
    "pages": "all pages read",
    "accuracy": "accuracy, %",
    "kilobytes": "space, kB",
    "rate": "true positive rate, %",
    "microseconds": "µs per query",
}
PERCENT_RIGHT = ("accuracy", "rate")
LOGARITHMIC = ("kilobytes", "microseconds")
# Colour, marker and line. Markers are hollow and distinct, because lines often coincide.
STYLES = {
    "SR-tree": ("#D55E00", "s", "-"),
    "DBIN": ("#E69F00", "D", "-"),
    "optimal": ("#000000", "x", ":"),
    "plain MDS": ("#0072B2", "^", "-"),
    "plain ADS": ("#56B4E9", "v", "-"),
    "plain ODS": ("#CC79A7", "o", "-"),
    "plain best-first": ("#777777", "+", "-"),
    "default MDS": ("#0072B2", "^", "--"),
    "default ADS": ("#56B4E9", "v", "--"),
    "default ODS": ("#CC79A7", "o", "--"),
    "default best-first": ("#009E73", "*", "--"),
    "LSH": ("#D55E00", "s", "-"),
    "ISSCE": ("#E69F00", "D", "-"),
    "SC-VPTI": ("#0072B2", "o", "-"),
    "default VP-tree": ("#009E73", "*", "--"),
}


def publish(name: str, measured: Measured, page: Path) -> None:
    """Draw the experiment's figure, and replace what stands between its two marks in the page."""
    figure = page.parent / "figures" / f"{name}.png"
    figure.parent.mkdir(parents=True, exist_ok=True)
    plot(measured, figure)
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    before, _, rest = text.partition(opening)
    after = rest.partition(closing)[2] if rest else "\n"
    titles = "; ".join(sweep.title for sweep, _ in measured)
    parts = [opening, f"![{titles}](figures/{figure.name})", *(table(*pair) for pair in measured), closing]
    page.write_text(before + "\n\n".join(parts) + after, encoding="utf-8")


def _by_method(records: list[Record]) -> dict[str, list[Record]]:
    series = {method: [record for record in records if record["method"] == method] for method in STYLES}
    return {method: points for method, points in series.items() if points}


def _measures(records: list[Record]) -> list[str]:
    return [measure for measure in MEASURES if measure in records[0]]


def _number(value: str | float) -> str:
    return f"{value:,.0f}" if float(value) >= 100 else f"{value:.3g}"


def _cell(record: Record) -> str:
    right = next(float(record[measure]) for measure in PERCENT_RIGHT if measure in record)
    costs = " / ".join(_number(record[name]) for name in _measures([record]) if name not in PERCENT_RIGHT)
    # Rounded down, so that an answer with a mistake never shows as 100.
    return costs if right == 100 else f"{costs} ({int(10 * right + 1e-9) / 10}%)"


def table(sweep: Sweep, records: list[Record]) -> str:
    """A line per method and a column per step of the sweep."""
    steps = sorted({float(record[sweep.axis]) for record in records})
    costs = " / ".join(MEASURES[name] for name in _measures(records) if name not in PERCENT_RIGHT)
    lines = [[sweep.axis, *map(_number, steps)], ["---", *["---:"] * len(steps)]]
    for method, points in _by_method(records).items():
        cells = {float(point[sweep.axis]): _cell(point) for point in points}
        lines.append([method, *(cells.get(step, "not run") for step in steps)])
    return f"{sweep.title} ({costs}):\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(measured: Measured, path: Path) -> None:
    """A row of panels per sweep, and a panel per measure."""
    figure = Figure(figsize=(13, 3.5 * len(measured)), dpi=90, layout="constrained")
    for panels, (sweep, records) in zip(
        figure.subplots(len(measured), 3, squeeze=False), measured, strict=True
    ):
        for panel, measure in zip(panels, _measures(records), strict=True):
            _draw(panel, sweep, records, measure)
        panels[1].set_title(sweep.title)
    lines, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside right center", frameon=False, handlelength=3)
    figure.savefig(path)
    # A palette makes the file a third of the size.
    with Image.open(path) as image:
        small = image.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
    small.save(path, optimize=True)


def _draw(panel: Any, sweep: Sweep, records: list[Record], measure: str) -> None:
    for method, points in _by_method(records).items():
        colour, marker, line = STYLES[method]
        across, up = ([point[name] for point in points] for name in (sweep.axis, measure))
        panel.plot(across, up, color=colour, marker=marker, ls=line, lw=1.2, mfc="none", label=method)
    panel.set(xlabel=sweep.axis, ylabel=MEASURES[measure])
    ticks = sorted({float(record[sweep.axis]) for record in records})
    # Evenly spaced steps stay linear; the others grow by factors.
    if len(ticks) <= 6 and sweep.axis != "dimensions":
        panel.set_xscale("log")
    if len(ticks) <= 6:
        panel.set_xticks(ticks)
    panel.xaxis.set_major_formatter(EngFormatter(sep="", places=0))
    panel.xaxis.set_minor_locator(NullLocator())

    values = [float(record[measure]) for record in records]
    if measure in PERCENT_RIGHT:
        panel.set_ylim(min(90, min(values) - 1), 100.5)
    elif measure in LOGARITHMIC:
        panel.set_yscale("log")
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_minor_locator(NullLocator())
    else:
        panel.set_ylim(0, 1.08 * max(values))
    panel.yaxis.set_major_formatter("{x:,g}")
    panel.grid(alpha=0.25)
