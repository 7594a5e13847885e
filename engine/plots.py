"""Pictures of an index, of one query's work, and of a comparison. They need the `plot` extra."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.catalog import Part, masks
from engine.catalog.clusters import cluster_ranges
from engine.errors import InvalidInputError
from engine.extras import import_extra
from engine.metrics import packs_bits
from engine.segment.clusters import GIVEN
from engine.segment.layout import PADDING_ID
from engine.settings import Settings
from engine.trees.nodes import END, LINK, START, UNUSED, entries_of

if TYPE_CHECKING:
    import pyarrow as pa
    from matplotlib.figure import Figure

    from engine.index import Index
    from engine.info import Explanation

FORMATS = (".png", ".svg", ".pdf")

_INK, _FAINT, _PALE = (0.12, 0.37, 0.66), (0.55, 0.69, 0.86), "#e3e7ec"
_MARKERS = "os^Dv<>pP"  # Hollow, and one fewer than the colours, so that ninety series differ.
_MEASURES = (
    ("pages", 1, "Disk accesses", "pages for one query"),
    ("seconds", 1e6, "Time", "µs for one query"),
    ("measured_recall", 100, "Recall", "true neighbours found (%)"),
)
_STRIPES = 500  # About one to a pixel.
_MOST_SAMPLED, _MOST_SAMPLED_VALUES = 5000, 4_000_000  # More points would hide each other, or take long.
_COUNTED_AT_ONCE = 1 << 20


def require_drawable(path: str | os.PathLike[str]) -> None:
    import_extra("matplotlib", "plot")
    if Path(path).suffix.lower() not in FORMATS:
        raise InvalidInputError(f"Cannot draw {path}: its name must end in one of {', '.join(FORMATS)}.")


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write a figure in the format that the path's suffix names."""
    require_drawable(path)
    figure.savefig(path)


def _panels(widths: list[float], height: float) -> tuple[Figure, Any]:
    figure = import_extra("matplotlib.figure", "plot").Figure(
        (sum(widths), height), 100, layout="constrained"
    )
    panels = figure.subplots(1, len(widths), width_ratios=widths)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def draw_comparison(table: pa.Table) -> Figure:
    """Pages and time against the setting that varies, with a series for the others. See `engine.compare`.

    Recall gets a third panel if any answer was incomplete.
    """
    from engine.comparing.settings import in_words
    from engine.comparing.table import OF_SCANS, SCAN, Comparison

    comparison = Comparison.of(table)
    rows, names = [row for row in comparison.rows if row["seconds"] is not None], comparison.varied
    values = {name: list(dict.fromkeys(row[name] for row in rows)) for name in names}
    is_number = {name: all(type(each) in (int, float, type(None)) for each in values[name]) for name in names}
    across = max(names, key=lambda name: (len(values[name]) > 1, is_number[name], len(values[name])))
    steps = values[across]
    if is_number[across]:
        steps.sort(key=lambda step: math.inf if step is None else step)
    is_to_scale = is_number[across] and across != "recall" and all(steps)
    places = {step: step if is_to_scale else number for number, step in enumerate(steps)}

    def series(rows: list[dict[str, Any]], others: list[str]) -> dict[str, list[dict[str, Any]]]:
        found: dict[str, list[dict[str, Any]]] = {}
        for row in rows:
            words = (f"{name.replace('_', ' ')} {in_words(name, row[name])}" for name in others)
            found.setdefault(", ".join([row["tree"]] * (across != "tree") + [*words]), []).append(row)
        return found

    others = [name for name in names if name not in ("tree", across) and len(values[name]) > 1]
    lines = series(rows, others)
    scans = series(comparison.scans, [name for name in others if name in OF_SCANS])
    is_lossy = any(row["measured_recall"] < 1 for row in rows)
    figure, panels = _panels(
        [4.2] * 3 if is_lossy else [5.0] * 2, 4.2 + (len(lines) + len(scans)) // 3 * 0.25
    )
    for panel, (measure, factor, title, unit) in zip(panels, _MEASURES, strict=False):
        for number, (label, points) in enumerate(lines.items()):
            points.sort(key=lambda row: places[row[across]])
            # Side by side where no line joins them, so that none hides another.
            shift = 0 if is_number[across] else 0.4 * (number - (len(lines) - 1) / 2) / len(lines)
            panel.plot(
                [places[row[across]] + shift for row in points],
                [factor * row[measure] for row in points],
                marker=_MARKERS[number % len(_MARKERS)],
                markerfacecolor="none",
                linestyle="-" if is_number[across] else "",
                label=label or "index",
            )
        for number, (label, points) in enumerate(scans.items()):
            by_step = [next((row for row in points if row[across] == step), points[0]) for step in steps]
            heights = [factor * row[measure] for row in by_step]
            if (across, measure) == ("block_size", "pages"):
                heights = [math.ceil(points[0]["bytes"] / step) for step in steps]
            style = {"linestyle": ("--", ":", "-.")[number % 3], "marker": "_", "markersize": 14}
            panel.plot([*places.values()], heights, color="#555", label=label or SCAN, **style)
        panel.set(xscale="log" if is_to_scale else "linear", xlabel=across.replace("_", " "))
        panel.set(title=title, ylabel=unit)
        panel.set_xticks([*places.values()], [in_words(across, step) for step in steps])
        if sum(len(in_words(across, step)) + 1 for step in steps) > (40 if is_lossy else 50):
            panel.tick_params("x", labelrotation=45)
        if measure != "measured_recall":
            _mark_plainly(panel)
        panel.minorticks_off()
        panel.margins(x=0.12)
        panel.grid(axis="y", alpha=0.3)
    figure.suptitle(comparison.workload, parse_math=False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _mark_plainly(panel: Any) -> None:
    """Numbers in full up a logarithmic axis, and enough of them however short it is."""
    panel.set_yscale("log")
    ticker, (low, high) = import_extra("matplotlib.ticker", "plot"), panel.get_ylim()
    panel.set_ylim(low / 1.3, high * 1.3)
    panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1,) if high > 2000 * low else (1, 2, 5)))
    panel.yaxis.set_major_formatter("{x:,.10g}")


def draw_explanation(explanation: Explanation) -> Figure:
    """The rows left by each level of the cascade, beside the pages that it read. See `Index.explain`."""
    figure, (funnel, strips) = _panels([4.5, 5.5], 3.2)
    # Ids are only looked up: they remove no rows.
    levels = [level for level in explanation.levels if level.name != "ids"]
    left = [explanation.rows, *(level.rows_left for level in levels)]
    labels = [f"{explanation.rows:,}", *(f"{each.rows_left:,}  (−{each.rows_removed:,})" for each in levels)]
    bars = funnel.barh(["all rows", *(level.name for level in levels)], left, 0.6, color=_INK)
    funnel.bar_label(bars, labels, padding=4, fontsize=9)
    funnel.set_xscale("symlog", linthresh=1, linscale=0.3)
    funnel.set(xlim=(0, max(explanation.rows, 10) ** 1.7), title="Rows left (and removed)", xticks=[])
    funnel.set_xlabel("logarithmic scale")
    funnel.minorticks_off()
    funnel.invert_yaxis()

    levels = [level for level in explanation.levels if level.pages_stored]
    for place, level in enumerate(levels):
        stripes = touched_stripes(explanation, level.name, _STRIPES)
        width = 100 / len(stripes)
        strips.barh(place, 100, 0.6, color=_PALE)
        spans = [(stripe * width, width) for stripe in np.flatnonzero(stripes)]
        shares = np.minimum(stripes[stripes > 0] / (level.pages_stored // len(stripes)), 1)
        inks = _FAINT + (np.array(_INK) - _FAINT) * shares[:, None]
        strips.broken_barh(spans, (place - 0.3, 0.6), color=inks, linewidth=0.4)
    names = [f"{level.name}\n{level.pages_read:,} of {level.pages_stored:,}" for level in levels]
    strips.set_yticks(range(len(levels)), names)
    strips.set(
        xlim=(0, 100),
        title="Pages read (darker where more are)",
        xlabel="place among the pages of that kind (%)",
    )
    strips.invert_yaxis()
    return figure


def touched_stripes(explanation: Explanation, region: str, most: int) -> np.ndarray:
    """The pages read in each of at most `most` equal stripes of a region, one segment after another."""
    places, total = [], 0
    for regions, touched in explanation.segments:
        pages = regions[region]
        places.append(touched[(touched >= pages.start) & (touched < pages.stop)] - pages.start + total)
        total += len(pages)
    stripes = min(total, most)
    return np.bincount(np.concatenate(places).astype(np.int64) * stripes // total, minlength=stripes)


def draw_index(index: Index) -> Figure:
    """The top-level clusters of the largest segment, and how full the pages of all segments are."""
    snapshot = index.snapshot
    if not snapshot.stored:
        raise InvalidInputError("There is no tree to draw: the index is empty, or needs compact to get one.")
    figure, (scatter, sizes, fullness) = _panels([4.2, 2.6, 3.7], 3.8)
    part = max(snapshot.stored, key=lambda each: each.rows)
    labels, starts, ends = (ranges if len(ranges := cluster_ranges(part)) else _root_entries(part)).T
    palette = import_extra("matplotlib", "plot").colormaps["tab20"].colors
    colours = np.resize(palette[0::2] + palette[1::2], (len(starts), 3))

    positions = _sampled_positions(part, snapshot.settings.dimensions)
    points, (across, up) = _flattened(part.segment.rows_at(positions), snapshot.settings)
    clusters = np.searchsorted(starts, positions, "right") - 1
    scatter.scatter(
        *points.T, s=np.clip(4000 / max(len(points), 1), 4, 30), c=colours[clusters], linewidths=0
    )
    top, unit = (f"Top level ({snapshot.clustering})", "cluster") if len(ranges) else ("The root", "entry")
    scatter.set(title=f"{top}: {len(points):,} rows drawn", xlabel=across, ylabel=up)

    rows = [_live_rows(part, start, end) for start, end in zip(starts, ends, strict=True)]
    sizes.bar(range(len(starts)), rows, color=colours)
    # As `Index.clusters` numbers those of a single segment.
    labels = labels if snapshot.settings.clustering == GIVEN else np.arange(len(starts))
    marked = np.unique(np.linspace(0, len(starts) - 1, 4 if len(starts) <= 4 else 2).round().astype(int))
    sizes.set(title=f"Rows in each {unit}", xlabel=unit, xticks=marked, xticklabels=labels[marked])
    sizes.locator_params(axis="y", integer=True)
    sizes.yaxis.set_major_formatter("{x:,.0f}")

    use = page_use(index)
    names = [f"{kind}\n{pages:,} page{'s' * (pages > 1)}" for kind, (pages, _) in use.items()]
    shares = [100 * share for _, share in use.values()]
    fullness.barh(names, 100, 0.6, color=_PALE)
    fullness.bar_label(fullness.barh(names, shares, 0.6, color=_INK), fmt="%.0f%%", padding=3)
    fullness.set(
        xlim=(0, 120), xticks=[0, 50, 100], title="How full the pages are", xlabel="bytes in use (%)"
    )
    fullness.invert_yaxis()
    return figure


def _root_entries(part: Part) -> np.ndarray:
    """The tree's own first cuts, in the form of `cluster_ranges`."""
    top = entries_of(part.segment.nodes())[part.segment.header.root]
    top = top[top[:, LINK] != UNUSED]
    return np.column_stack([np.arange(len(top)), top[:, START], top[:, END]])


def page_use(index: Index) -> dict[str, tuple[int, float]]:
    """For each kind of page: how many there are, and the share of their bytes in use by what is live."""
    totals: dict[str, np.ndarray] = {}
    for part in index.snapshot.stored:
        shape, nodes = part.segment.header.shape, part.segment.nodes()
        used = {
            "nodes": nodes.nbytes * np.mean(entries_of(nodes)[..., LINK] != UNUSED),
            "sketches": part.rows * shape.run_bytes / shape.run_rows,
            "leaves": part.rows * shape.row_bytes,
            "ids": part.rows * 8,
        }
        pages = {kind: len(part.segment.regions.pages(kind)) for kind in used}
        for kind in filter(pages.__getitem__, pages):
            totals[kind] = totals.get(kind, 0) + np.array([pages[kind], used[kind]])
    block_size = index.snapshot.settings.block_size
    return {kind: (int(count), size / count / block_size) for kind, (count, size) in totals.items()}


def _sampled_positions(part: Part, dimensions: int) -> np.ndarray:
    """Of live rows, shuffled so that no cluster is painted over another."""
    segment = part.segment
    count = min(segment.positions, _MOST_SAMPLED, _MOST_SAMPLED_VALUES // dimensions)
    positions = np.random.default_rng(0).choice(segment.positions, count, replace=False)
    live: np.ndarray = positions[_is_live(part, positions)]
    return live


def _is_live(part: Part, positions: np.ndarray) -> np.ndarray:
    is_row = np.asarray(part.segment.ids_at(positions) != PADDING_ID)
    return is_row if part.live is None else is_row & masks.contains(part.live, positions)


def _live_rows(part: Part, start: int, end: int) -> int:
    chunks = (np.arange(at, min(at + _COUNTED_AT_ONCE, end)) for at in range(start, end, _COUNTED_AT_ONCE))
    return sum(int(np.count_nonzero(_is_live(part, positions))) for positions in chunks)


def _flattened(rows: np.ndarray, settings: Settings) -> tuple[np.ndarray, tuple[str, str]]:
    """Rows as points on a plane, as their metric sees them, and the names of its axes."""
    points = (np.unpackbits(rows, axis=1) if packs_bits(settings.metric) else rows).astype(np.float64)
    if settings.metric == "haversine":
        return points[:, ::-1], ("longitude", "latitude")
    if points.shape[1] == 1:
        return np.column_stack([points, np.arange(len(points))]), ("coordinate 1", "place in the sample")
    if points.shape[1] == 2 or len(points) < 2:
        return points[:, :2], ("coordinate 1", "coordinate 2")
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    if settings.metric == "correlation":
        points -= points.mean(axis=1, keepdims=True)
    points = (
        normalize(points)
        if settings.metric in ("cosine", "correlation")
        else points / (settings.scales or 1.0)
    )
    directions, lengths, _ = randomized_svd(points - points.mean(axis=0), 2, random_state=0)
    return directions * lengths, ("first principal axis", "second principal axis")
