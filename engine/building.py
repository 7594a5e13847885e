"""Making an index from a user's arguments."""

import os
from typing import Any

import numpy as np

from engine.arguments import one_of, parse_memory, parse_size, switch, whole_number
from engine.catalog import create_index
from engine.catalog.clusters import are_labels, labelled
from engine.catalog.intake import open_rows
from engine.errors import InvalidInputError
from engine.formats import Source
from engine.index import Index
from engine.metrics import check_layout, stated_metric
from engine.pager.geometry import choose_block_size
from engine.progress import OnProgress, reporting
from engine.segment import BuildOptions
from engine.segment.clusters import GIVEN
from engine.settings import CLUSTERINGS, METRICS, TREES, Settings
from engine.threads import thread_count


def build(
    path: str | os.PathLike[str],
    vectors: Any,
    *,
    tree: str = "ctree",
    clustering: Any = "auto",
    metric: str | None = None,
    dtype: Any = None,
    block_size: int | str | None = None,
    sketches: bool = True,
    ids: Any = None,
    keys: Any = None,
    attributes: Any = None,
    columns: Any = None,
    missing: str = "error",
    scales: Any = None,
    memory: int | str = "1GB",
    overwrite: bool = False,
    seed: int = 0,
    threads: int | None = None,
    progress: OnProgress | bool | None = None,
) -> Index:
    """Build an index in a new directory, all or nothing, and open it for reading.

    Parameters
    ----------
    vectors
        (n, d) rows: an array-like, memory map, table, file, list of files, or iterable of chunks.
    tree
        "ctree" or "vptree".
    clustering
        The top level: "auto", "harp", "spectral", "kmeans", None, a scikit-learn clusterer, or an
        integer label for each row.
    metric
        One of `engine.METRICS`. By default "euclidean", or the distance that an HDF5 file states.
    dtype
        Store the rows as this type. By default, as they are given.
    block_size
        M in bytes, a multiple of 512. A leaf holds M // S rows of S bytes.
    sketches
        False gives a plain tree, whose nodes lead straight to leaves.
    ids, keys, attributes
        Unique int64 from 0 (by default, row numbers); unique strings; and columns to filter on and
        return. Each covers the whole input, or names its columns.
    columns, missing
        For a table: which columns are coordinates, and whether a missing one is an "error", makes
        its row "drop", or is filled with the column's "mean".
    scales
        For "seuclidean": what to divide each column by. By default, its deviation.
    memory
        The private memory that the build may use. Beyond it, rows go through temporary files.
    overwrite
        Replace an index at `path`, atomically. A folder that holds anything else is never replaced.
    threads
        None for every core. The index does not depend on it.
    progress
        True for progress bars, or a function of (stage, rows done, total or None).
    """
    one_of(tree, "tree", TREES)
    if metric is not None:
        one_of(metric, "metric", METRICS)
    clusterer = clustering if hasattr(clustering, "fit_predict") else None
    if clusterer is None and clustering is not None and not are_labels(clustering):
        one_of(clustering, "clustering", CLUSTERINGS)
    budget = parse_memory(memory)
    reading = {"dtype": dtype, "columns": columns, "missing": missing, "metric": metric}
    labels = {"ids": ids, "keys": keys, "attributes": attributes}
    source = vectors if isinstance(vectors, Source) else open_rows(vectors, budget, **reading, **labels)
    metric = metric or stated_metric(source.stated_metric)
    check_layout(metric, source.dimensions, source.dtype)
    given = None
    if are_labels(clustering):
        (source, given), clustering = labelled(source, clustering), GIVEN
    requested_block_size = None if block_size is None else parse_size(block_size, "block_size")
    settings = Settings(
        dimensions=source.dimensions,
        dtype=source.dtype.name,
        block_size=choose_block_size(requested_block_size, source.dimensions * source.dtype.itemsize),
        metric=metric,
        tree=tree,
        clustering=type(clusterer).__name__ if clusterer is not None else clustering or "none",
        sketches=switch(sketches, "sketches"),
        seed=whole_number(seed, "seed", least=0) % 2**32,
        scales=_checked_scales(scales, metric, source.dimensions),
    )
    with reporting(progress) as report:
        options = BuildOptions(budget, thread_count(threads), report, clusterer, given)
        create_index(path, source, settings, options, overwrite=switch(overwrite, "overwrite"))
    return Index(path)


def _checked_scales(scales: Any, metric: str, dimensions: int) -> tuple[float, ...] | None:
    if scales is None:
        return None
    if metric != "seuclidean":
        raise InvalidInputError(f'scales go with metric="seuclidean", not {metric!r}')
    try:
        values = np.asarray(scales)
    except ValueError:  # ragged
        values = np.array(None)
    if (
        values.dtype.kind not in "fiu"
        or values.shape != (dimensions,)
        or not (np.isfinite(values) & (values > 0)).all()
    ):
        raise InvalidInputError(f"scales must be {dimensions} finite numbers above 0, one for each column")
    return tuple(values.astype(np.float64).tolist())
