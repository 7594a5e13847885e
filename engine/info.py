"""Descriptions of an index, and of the work that one query does in it."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from engine.catalog import Snapshot
from engine.display import html_table
from engine.metrics import parameters_of
from engine.pager.geometry import page_size
from engine.pager.report import QueryIO
from engine.search.task import CANDIDATES, DISTANCES, HITS, RUN_ROWS, SCAN_SURVIVORS, VANTAGE_DISTANCES
from engine.segment import Segment
from engine.sketch.model import SKETCHES

_LONG = ("scales", "metric_params")


@dataclass(frozen=True)
class Info:
    """`clustering`, `height` and the sketch are those of the largest segment."""

    rows: int
    dimensions: int
    dtype: np.dtype
    metric: str
    tree: str
    clustering: str | None
    block_size: int
    page_size: int
    height: int
    bytes: int
    sketches: bool
    sketch: str
    sketch_bytes: float
    """Per row."""
    segments: int
    pending_rows: int
    deleted_rows: int
    has_keys: bool
    attributes: tuple[str, ...]
    scales: tuple[float, ...] | None
    metric_params: dict[str, Any] = field(hash=False)
    format_version: int
    commit: int

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        return asdict(self) | {"dtype": self.dtype.name}

    def _repr_html_(self) -> str:
        return html_table(
            "nearpage index", [], [item for item in self.to_dict().items() if item[0] not in _LONG]
        )


def describe(snapshot: Snapshot) -> Info:
    settings, dtype = snapshot.settings, np.dtype(snapshot.settings.dtype)
    largest = max((part.segment for part in snapshot.stored), key=lambda segment: segment.rows, default=None)
    shape = largest.header.shape if largest else None
    return Info(
        rows=snapshot.rows,
        dimensions=settings.dimensions,
        dtype=dtype,
        metric=settings.metric,
        tree=settings.tree,
        clustering=None if snapshot.clustering == "none" else snapshot.clustering,
        block_size=settings.block_size,
        page_size=page_size(settings.block_size, settings.dimensions * dtype.itemsize),
        height=largest.height if largest else 0,
        bytes=snapshot.bytes,
        sketches=settings.sketches,
        sketch=SKETCHES[shape.sketch if shape else 0],
        sketch_bytes=shape.run_bytes / shape.run_rows if shape and shape.sketch else 0.0,
        segments=len(snapshot.stored),
        pending_rows=snapshot.pending_rows,
        deleted_rows=snapshot.deleted_rows,
        has_keys=snapshot.has_keys,
        attributes=snapshot.attribute_names,
        scales=settings.scales,
        metric_params=parameters_of(settings),
        format_version=snapshot.format_version,
        commit=snapshot.generation,
    )


class Level(NamedTuple):
    """One level of the cascade: the rows that it passed on, the pages that it read, and all its pages."""

    name: str
    rows_left: int
    rows_removed: int
    pages_read: int
    pages_stored: int


class SegmentPages(NamedTuple):
    """One segment's regions, as ranges of pages, and the pages that the query needed."""

    regions: dict[str, range]
    touched: np.ndarray


@dataclass(frozen=True)
class Explanation:
    """How one query went down the cascade."""

    rows: int
    levels: tuple[Level, ...]
    segments: tuple[SegmentPages, ...]
    io: QueryIO
    distances: int
    """How many were computed: to rows, and for a function to vantage points. So these are its calls."""
    stop: str = ""
    """At a stated recall: where the query stopped, and why."""

    def _table(self) -> tuple[list[str], list[list[Any]]]:
        header = ["level", "rows left", "rows removed", "pages read", "of pages"]
        return header, [[level.name, *(f"{count:,}" for count in level[1:])] for level in self.levels]

    def __str__(self) -> str:
        header, rows = self._table()
        lines = (f"{row[0]:<16}" + "".join(f"{cell:>14}" for cell in row[1:]) for row in (header, *rows))
        return "\n".join([*lines, f"distances computed: {self.distances:,}", self.stop]).rstrip()

    def _repr_html_(self) -> str:
        title = f"One query among {self.rows:,} rows: {self.distances:,} distances. {self.stop}"
        return html_table(title.removesuffix(". "), *self._table())


def _regions(segment: Segment) -> dict[str, range]:
    """The first plane counts as a sketch, the others as fine sketches, and centres and origins as nodes."""
    at = segment.regions
    planes = segment.view.array("planes")["offset"] // segment.header.block_size
    later = int(planes[1]) if len(planes) > 1 else at.leaves
    return {
        "nodes": range(at.centres, at.checksums),
        "sketches": range(at.model, later),
        "fine sketches": range(later, at.leaves),
        "leaves": at.pages("leaves"),
        "ids": at.pages("ids"),
    }


def explanation(segments: list[Segment], touched: list[np.ndarray], io: QueryIO, stop: str) -> Explanation:
    rows = io.stored_rows
    pages = tuple(
        SegmentPages(_regions(segment), each) for segment, each in zip(segments, touched, strict=True)
    )
    counters = io.counters[0].tolist()
    # Rows with no sketch, such as pending ones, pass straight to the leaves.
    unsketched = max(counters[DISTANCES] - counters[CANDIDATES], 0)
    left = {
        "nodes": counters[RUN_ROWS],
        "sketches": counters[SCAN_SURVIVORS] + unsketched,
        "fine sketches": counters[DISTANCES],
        "leaves": counters[HITS],
        "ids": counters[HITS],
    }
    levels, before = [], rows
    has_fine = any(each.regions["fine sketches"] for each in pages)
    for name, rows_left in left.items():
        if name == "fine sketches" and not has_fine:
            continue
        rows_left = counters[DISTANCES] if name == "sketches" and not has_fine else rows_left
        rows_left = min(max(rows_left, counters[HITS]), before)
        read = sum(
            int(np.ptp(each.touched.searchsorted([each.regions[name].start, each.regions[name].stop])))
            for each in pages
        )
        levels.append(
            Level(name, rows_left, before - rows_left, read, sum(len(each.regions[name]) for each in pages))
        )
        before = rows_left
    return Explanation(
        rows, tuple(levels), pages, io, counters[DISTANCES] + counters[VANTAGE_DISTANCES], stop
    )
