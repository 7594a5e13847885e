"""A comparison's results as an Arrow table, and read back from one for printing or drawing.

The table's last row is the first scan. Its metadata has them all: one for each value of `OF_SCANS`.
"""

import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from engine.comparing.rows import Workload
from engine.comparing.settings import cell

SCAN = "scan"
"""The `tree` of a plain scan's row."""
OF_SCANS = ("metric", "metric_params", "scales", "dtype", "k", "batch", "threads")
"""The settings that change a scan's answers or its time."""
FIGURES = (
    "build_seconds",
    "index_bytes",
    "seconds",
    "pages",
    "bytes",
    "retrieval_percentage",
    "measured_recall",
)

type Row = dict[str, Any]


def table_of(rows: list[Row], scans: list[Row], varied: list[str], work: Workload) -> pa.Table:
    columns, everything = {}, rows + scans
    for name in varied:
        cells = [cell(name, row[name]) if name in row else None for row in everything]
        if {type(each) for each in cells if each is not None} not in ({bool}, {int}, {float}, {int, float}):
            cells = [None if each is None else str(each) for each in cells]
        columns[name] = pa.array(cells)
    for name in FIGURES:
        kind = "int64" if name == "index_bytes" else "float64"
        columns[name] = pa.array([row.get(name) for row in everything], kind)
    if any("error" in row for row in rows):
        columns["error"] = pa.array([str(row["error"]) if "error" in row else None for row in everything])
    (count, dimensions), scan = work.rows.vectors.shape, scans[0]
    facts = [f"{count:,} rows of {dimensions:,} {work.rows.vectors.dtype}", f"{len(work.queries):,} queries"]
    facts += [] if "metric" in varied else [cell("metric", scan["metric"] or work.default_metric)]
    facts += [] if "k" in varied else [f"k = {scan['k']:,}"]
    table = pa.table(columns)
    metadata = {
        "workload": ", ".join(facts),
        "notes": "\n".join(work.notes),
        "scans": json.dumps(table.slice(len(rows)).to_pylist()),
    }
    return table.slice(0, len(rows) + 1).replace_schema_metadata(metadata)


@dataclass(frozen=True)
class Comparison:
    workload: str
    varied: list[str]
    rows: list[Row]
    scans: list[Row]

    @classmethod
    def of(cls, table: pa.Table) -> Comparison:
        rows, metadata = table.to_pylist(), table.schema.metadata or {}
        return cls(
            metadata.get(b"workload", b"").decode(),
            table.column_names[: table.column_names.index(FIGURES[0])],
            [row for row in rows if row["tree"] != SCAN],
            json.loads(metadata.get(b"scans", "[]")) or [row for row in rows if row["tree"] == SCAN],
        )

    def scan_beside(self, row: Row) -> Row:
        return max(self.scans, key=lambda scan: all(scan.get(name) == row.get(name) for name in OF_SCANS))
