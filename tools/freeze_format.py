"""Freeze the current format: `python -m tools.freeze_format` writes tests/released/formatN/.

Each small index there has an Arrow file beside it with the rows that it must give back, so the
tests of an old format depend neither on this tool nor on NumPy's random streams.
"""

import argparse
import datetime
import json
import tempfile
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa

import engine
from engine.catalog import merging
from engine.catalog.folder import CATALOG_LOCK
from engine.settings import FORMAT_VERSION

RELEASED = Path(__file__).parents[1] / "tests" / "released"

# These limits are policy, not format. Lowered, they let a few hundred rows reach every kind of file.
_SMALL_LIMITS: dict[str, Any] = {"MAX_PENDING_ROWS": 20, "MAX_RECENT_DELETIONS": 20}


@dataclass(frozen=True)
class Recipe:
    metric: str
    tree: str
    dtype: str
    shape: tuple[int, int]
    options: dict[str, Any] = field(default_factory=dict)
    has_keys: bool = False
    has_attributes: bool = False
    has_gaps_in_ids: bool = False
    is_changed: bool = False
    is_noise: bool = False
    is_wild: bool = False


# Metrics and stored types are kept as numbers, so each of them occurs.
RECIPES = {
    "plain": Recipe("euclidean", "ctree", "float64", (400, 3), {"sketches": False}),
    "plain-shells": Recipe("chebyshev", "vptree", "int8", (400, 20), {"sketches": False}, is_changed=True),
    "grid": Recipe("haversine", "ctree", "float32", (400, 2), has_keys=True, has_attributes=True),
    "grid-changed": Recipe(
        "seuclidean",
        "vptree",
        "float32",
        (400, 5),
        {"scales": [0.5, 1.0, 3.0, 0.1, 7.0]},
        has_keys=True,
        has_attributes=True,
        has_gaps_in_ids=True,
        is_changed=True,
    ),
    "grid-wide": Recipe("manhattan", "ctree", "uint8", (600, 19), has_gaps_in_ids=True),
    "principal": Recipe("sqeuclidean", "ctree", "int8", (600, 40), has_attributes=True, is_changed=True),
    "principal-lifted": Recipe("inner_product", "vptree", "float16", (400, 24)),
    "principal-fine": Recipe("cosine", "ctree", "float32", (300, 120), {"block_size": 4096}, has_keys=True),
    "principal-unrotated": Recipe("euclidean", "ctree", "int8", (200, 130), is_noise=True),
    "principal-wild": Recipe("euclidean", "ctree", "float32", (1500, 24), is_wild=True),
    "bits": Recipe("hamming", "vptree", "uint8", (600, 10), has_gaps_in_ids=True),
    "bits-counted": Recipe("jaccard", "ctree", "uint8", (300, 12)),
    "powers": Recipe("minkowski", "vptree", "float32", (200, 4), {"metric_params": {"p": 3.0}}),
    "centred": Recipe("correlation", "ctree", "float32", (200, 6)),
    "whitened": Recipe(
        "mahalanobis", "ctree", "float32", (200, 2), {"metric_params": {"VI": [[2, 1], [1, 3]]}}
    ),
    "box": Recipe("euclidean", "ctree", "float32", (200, 3), {"metric_params": {"period": [3.0, 2.0, 1.0]}}),
    "empty": Recipe("euclidean", "ctree", "float32", (0, 4)),
}


def _vectors(recipe: Recipe, random: np.random.Generator) -> np.ndarray:
    """Blobs with a few leading axes, or noise. Some are outliers, and in few dimensions many are equal."""
    rows, columns = recipe.shape
    blobs = 2 * random.normal(size=(6, columns))[random.integers(6, size=rows)]
    latent = (blobs + random.normal(size=recipe.shape)) / (1 + np.arange(columns))
    values = latent @ np.linalg.qr(random.normal(size=(columns, columns)))[0]
    if recipe.is_noise:
        values = random.normal(size=recipe.shape)
    values[5::150] *= 20
    if recipe.is_wild:  # two far clusters, and a fill value
        values[::2] += 1e4
        values[7, 0] = 1e36
    if columns <= 3:
        values[::3] = values[:1]
    if np.dtype(recipe.dtype).kind != "f":
        limits = np.iinfo(recipe.dtype)
        values = np.clip(50 * values + limits.min + 128, limits.min, limits.max)
    elif recipe.metric == "haversine":
        values = np.clip(values * (20, 40), (-90, -180), (90, 180))
    return np.asarray(values, recipe.dtype)


def _attributes(rows: int) -> pa.Table:
    start = datetime.datetime(1999, 12, 31, tzinfo=datetime.UTC)
    numbers = range(rows)
    return pa.table(
        {
            "year": pa.array([1980 + row % 40 for row in numbers], pa.int16()),
            "depth": [None if row % 7 == 0 else row / 8 for row in numbers],
            "is_open": [None if row % 11 == 0 else row % 3 == 0 for row in numbers],
            "site": [("east", "", "Ærø 東", None)[row % 4] for row in numbers],
            "seen": [start + datetime.timedelta(hours=row) for row in numbers],
            "price": pa.array([Decimal(row) / 100 for row in numbers], pa.decimal128(9, 2)),
            "raw": [bytes(range(row % 5)) for row in numbers],
            "tags": [[row, -row] if row % 50 == 0 else None for row in numbers],
            "owner": [
                {"name": ("Åse", None)[row % 2], "visits": [{"is_paid": row % 3 == 0}, None][: row % 3]}
                if row % 5 == 0
                else None
                for row in numbers
            ],
            "counts": pa.array(
                [{"a": row, "b": None} if row % 60 == 0 else {} for row in numbers],
                pa.map_(pa.string(), pa.int32()),
            ),
        }
    )


def _build_and_change(
    path: Path, vectors: np.ndarray, labels: dict[str, Any], options: dict[str, Any]
) -> np.ndarray:
    """Leave two segments, pending rows, deletions and updates of every kind. Returns which rows are live."""
    ids, rows = labels["ids"], len(vectors)
    first, second, pending = slice(rows - 40), slice(rows - 40, rows - 10), slice(rows - 10, rows)
    on_file, recent, replaced = np.arange(0, 240, 8), np.array([1, 2, rows - 20, rows - 3]), [3, rows - 19]
    stale = vectors.copy()
    stale[replaced] = vectors[4]

    def labels_of(part: slice) -> dict[str, Any]:
        return {name: values[part] for name, values in labels.items()}

    engine.build(path, stale[first], **labels_of(first), **options).close()
    with mock.patch.multiple(merging, **_SMALL_LIMITS), engine.open(path, writable=True) as index:
        index.add(stale[second], **labels_of(second))
        index.delete(ids[on_file])
        index.add(stale[pending], **labels_of(pending))
        index.delete(ids[recent])
        index.upsert(vectors[replaced], ids=ids[replaced])
        live = ~np.isin(np.arange(rows), [*on_file, *recent])
        # In a whole patch, in a sparse one, and as edits. Each hides a wrong value.
        for name, step, most_bytes in (("year", 1, 0), ("site", 20, 0), ("depth", 3, 1 << 18)):
            if "attributes" in labels:
                changed = np.flatnonzero(live)[::-step]
                with mock.patch.object(merging, "MAX_EDIT_BYTES", most_bytes):
                    for source in (changed[::-1], changed):
                        index.update(
                            ids[changed], attributes=labels["attributes"].select([name]).take(source)
                        )
    return live


def write_index(path: Path, recipe: Recipe) -> None:
    random, (rows, columns) = np.random.default_rng(0), recipe.shape
    vectors = _vectors(recipe, random)
    ids = random.permutation(rows) * (2**33 + 1) if recipe.has_gaps_in_ids else np.arange(rows)
    labels: dict[str, Any] = {"ids": ids}
    expected = {"id": ids, "vector": pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), columns)}
    if recipe.has_keys:
        labels["keys"] = expected["key"] = [f"clé {row}" for row in range(rows)]
    if recipe.has_attributes:
        table = labels["attributes"] = _attributes(rows)
        expected |= dict(zip(table.column_names, table.columns, strict=True))
    options: dict[str, Any] = {"metric": recipe.metric, "tree": recipe.tree, "block_size": 512}
    options |= recipe.options
    live = np.ones(rows, bool)
    if recipe.is_changed:
        live = _build_and_change(path, vectors, labels, options)
    else:
        engine.build(path, vectors, **labels, **options).close()
    (path / CATALOG_LOCK).unlink(missing_ok=True)
    table = pa.table(expected, metadata={"info": json.dumps(options)}).filter(live).combine_chunks()
    compressed = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(path.with_suffix(".arrow"), table.schema, options=compressed) as file:
        file.write_table(table)


def freeze(parent: Path) -> Path:
    """Write the folder for the current format inside `parent`, whole or not at all."""
    folder = parent / f"format{FORMAT_VERSION}"
    if folder.exists():
        raise FileExistsError(
            f"{folder} is frozen already. To change a released format, raise FORMAT_VERSION. "
            "If this one was never released, remove the folder first."
        )
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        draft = Path(scratch) / folder.name
        draft.mkdir()
        for name, recipe in RECIPES.items():
            write_index(draft / name, recipe)
        draft.rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parent", nargs="?", type=Path, default=RELEASED, help="where to put formatN/")
    try:
        print(f"wrote {freeze(parser.parse_args().parent)}")
    except FileExistsError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
