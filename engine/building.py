"""Making an index from a user's arguments."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from engine.arguments import one_of, parse_memory, parse_size, seconds, switch, whole_number
from engine.catalog import create_index
from engine.catalog.clusters import are_labels, labelled
from engine.catalog.folder import is_index
from engine.catalog.intake import AWAITED_LAYOUT, open_rows
from engine.errors import InvalidInputError
from engine.formats import Source
from engine.formats.values import stored_type
from engine.index import Index
from engine.metrics import packs_bits, parameters_of, stated_metric, usual_name, with_parameters
from engine.metrics.compiling import function_of
from engine.pager.geometry import choose_block_size
from engine.progress import OnProgress, reporting
from engine.segment import BuildOptions
from engine.segment.clusters import GIVEN
from engine.settings import CLUSTERINGS, MAX_DIMENSIONS, METRICS, TREES, Settings
from engine.threads import thread_count
from engine.trees.dispatch import check_takes_function


def build(
    path: str | os.PathLike[str],
    vectors: Any,
    *,
    tree: str = "ctree",
    clustering: Any = "auto",
    metric: str | Callable[..., float] | None = None,
    metric_params: Mapping[str, Any] | None = None,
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
        Or a function of two rows that Numba can compile, with `tree="vptree"`.
    metric_params
        {"p": 3} for "minkowski", {"VI": matrix} for "mahalanobis", or {"period": lengths} for "euclidean".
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
    clusterer = clustering if hasattr(clustering, "fit_predict") else None
    _check_choices(tree, metric, None if clusterer is not None or are_labels(clustering) else clustering)
    budget = parse_memory(memory)
    reading = {"dtype": dtype, "columns": columns, "missing": missing, "metric": metric}
    labels = {"ids": ids, "keys": keys, "attributes": attributes}
    source = vectors if isinstance(vectors, Source) else open_rows(vectors, budget, **reading, **labels)
    metric = metric or stated_metric(source.stated_metric)
    given = None
    if are_labels(clustering):
        (source, given), clustering = labelled(source, clustering), GIVEN
    named = type(clusterer).__name__ if clusterer is not None else clustering
    settings = settings_for(source, metric, metric_params, scales, tree, named, block_size, sketches, seed)
    with reporting(progress) as report:
        options = BuildOptions(budget, thread_count(threads), report, clusterer, given)
        create_index(path, source, settings, options, overwrite=switch(overwrite, "overwrite"))
    return Index(path, metric=settings.function)


def create(
    path: str | os.PathLike[str],
    dimensions: int,
    *,
    dtype: Any = None,
    exist_ok: bool = False,
    metric: str | Callable[..., float] | None = None,
    metric_params: Mapping[str, Any] | None = None,
    tree: str = "ctree",
    clustering: str | None = "auto",
    block_size: int | str | None = None,
    sketches: bool = True,
    scales: Any = None,
    seed: int = 0,
    memory: int | str = "1GB",
    timeout: float = 10.0,
    cache: int | str | None = None,
) -> Index:
    """Make an empty index, and open it for writing. The other arguments are those of `build` and `open`.

    Parameters
    ----------
    dtype
        Store rows as this type, and round to it the floats that are added. By default float64.
    exist_ok
        Open the index at `path`, if there is one. It must have these settings.
    """
    _check_choices(tree, metric, clustering)
    if whole_number(dimensions, "dimensions") > MAX_DIMENSIONS:
        raise InvalidInputError(f"dimensions must be at most {MAX_DIMENSIONS:,}, not {dimensions:,}")
    stored = stored_type(("uint8" if packs_bits(metric) else "float64") if dtype is None else dtype)
    source = open_rows(np.empty((0, dimensions), stored), budget := parse_memory(memory))
    settings = settings_for(
        source, metric or "euclidean", metric_params, scales, tree, clustering, block_size, sketches, seed
    )
    source.layout = AWAITED_LAYOUT
    settings = replace(settings, rounds=dtype is not None and stored.kind == "f")
    exist_ok, size = switch(exist_ok, "exist_ok"), None if cache is None else parse_size(cache, "cache")
    if not is_index(path):
        try:
            create_index(path, source, settings, BuildOptions(budget), timeout=seconds(timeout, "timeout"))
        except FileExistsError:
            if not is_index(path):
                raise
        else:
            exist_ok = True
    if not exist_ok:
        raise FileExistsError(f"There is an index at {path} already. Pass exist_ok=True to use it.")
    index = Index(path, True, memory, timeout, cache=size, metric=settings.function)
    # What was left to be chosen, or to be taken from the rows, agrees with anything.
    unstated = ["rounds", "function"] + ["block_size"] * (block_size is None) + ["scales"] * (scales is None)
    unstated += ["metric_params"] * (settings.metric == "mahalanobis" and not settings.metric_params)
    found, stated = (
        vars(each) | {"metric_params": parameters_of(each)} for each in (index.snapshot.settings, settings)
    )
    for name, wanted in stated.items():
        if name not in unstated and found[name] != wanted:
            index.close()
            raise InvalidInputError(
                f"The index at {path} has {name}={found[name]!r:.80}, not {wanted!r:.80}. "
                "Give the settings that it has, or choose another path."
            )
    return index


def _check_choices(tree: str, metric: Any, clustering: str | None) -> None:
    one_of(tree, "tree", TREES)
    if metric is not None and not callable(metric):
        one_of(usual_name(metric), "metric", METRICS)
    if clustering is not None:
        one_of(clustering, "clustering", CLUSTERINGS)


def settings_for(
    source: Source,
    metric: Any,
    metric_params: Any = None,
    scales: Any = None,
    tree: str = "ctree",
    clustering: str | None = "auto",
    block_size: int | str | None = None,
    sketches: bool = True,
    seed: int = 0,
) -> Settings:
    if callable(metric):
        check_takes_function(tree)
    requested_block_size = None if block_size is None else parse_size(block_size, "block_size")
    settings = Settings(
        dimensions=source.dimensions,
        dtype=source.dtype.name,
        block_size=choose_block_size(requested_block_size, source.dimensions * source.dtype.itemsize),
        metric="function" if callable(metric) else usual_name(metric),
        tree=tree,
        clustering=clustering or "none",
        sketches=switch(sketches, "sketches"),
        seed=whole_number(seed, "seed", least=0) % 2**32,
        function=function_of(metric) if callable(metric) else None,
    )
    return with_parameters(settings, scales, metric_params)
