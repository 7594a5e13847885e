"""The steps of a build: survey the input, build the shards, look for repeats, publish."""

import os
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from engine import building
from engine.arguments import parse_memory, switch, whole_number
from engine.catalog.clusters import are_labels
from engine.distributed import inputs, repeats
from engine.distributed.cluster import Cluster, Job
from engine.distributed.folder import MOST_SHARDS, Shard, attempt_path, new_build
from engine.distributed.index import ShardedIndex
from engine.errors import InvalidInputError
from engine.formats import Chunk, GuessWarning, UnusedColumnsWarning, open_source
from engine.formats.chunk import chunk_bytes_for
from engine.formats.columns import Layout
from engine.formats.inputs import open_input
from engine.formats.labels import as_keys, names_columns, new_ids
from engine.formats.source import TEXT_OPTIONS, file_options
from engine.metrics import metric_of, parameters_of, stated_metric
from engine.metrics.standardized import check_spread
from engine.progress import OnProgress, reporting


def build(
    path: str | os.PathLike[str],
    source: Any,
    *,
    client: Any = None,
    shards: int | None = None,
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
    metric_params: dict[str, Any] | None = None,
    memory: int | str = "1GB",
    overwrite: bool = False,
    seed: int = 0,
    threads: int | None = None,
    progress: OnProgress | bool | None = None,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    quote: str | None = None,
    skip: int | None = None,
) -> ShardedIndex:
    """Build a sharded index on a cluster's workers, all or nothing, and open it.

    Arguments that are not described here are those of `engine.build`.

    Parameters
    ----------
    path
        A directory on storage that the client and all workers see under the same name.
    source
        A file, a folder or a list of those on that storage, or an (n, d) Dask array.
    client
        A `dask.distributed.Client`, or a scheduler's address. By default, the current client.
    shards
        How many, each a consecutive range of rows. By default, one per worker. Never more than rows.
    memory
        For each shard that is being built.
    threads
        For each shard. By default, its share of its worker's.
    header, separator, decimal, quote, skip
        For text files, where their first lines leave a doubt.
    """
    if shards is not None and whole_number(shards, "shards") > MOST_SHARDS:
        raise InvalidInputError(f"shards is {shards:,}, and the most is {MOST_SHARDS:,}. Use larger shards.")
    if are_labels(clustering):
        raise InvalidInputError("Each shard finds its own clusters, so clustering cannot be labels here.")
    source, overwrite = _checked_source(source), switch(overwrite, "overwrite")
    named, given = _split_labels({"ids": ids, "keys": keys, "attributes": attributes})
    reading = named | {"dtype": dtype, "columns": columns, "missing": missing, "metric": metric}
    reading |= {"header": header, "separator": separator, "decimal": decimal, "quote": quote, "skip": skip}
    reading["chunk_bytes"] = chunk_bytes_for(parse_memory(memory))
    options = {"tree": tree, "clustering": clustering, "metric": metric, "block_size": block_size}
    options |= {"sketches": sketches, "scales": scales, "memory": memory, "seed": seed, "threads": threads}
    options["metric_params"] = metric_params
    if callable(metric):
        raise InvalidInputError("Shards take only a named metric. For a function, use engine.build.")
    root, cluster = Path(os.path.realpath(path)), Cluster(client)
    try:
        with reporting(progress) as report, new_build(root, overwrite) as new, cluster.job() as job:
            workers = cluster.workers()
            paths = source if isinstance(source, list) else _save_blocks(job, source, new.scratch)
            survey: _Survey = job.submit(
                partial(_survey, paths, reading, given, options, new.scratch)
            ).result()
            for warning in survey.warnings:
                warnings.warn(warning, stacklevel=2)
            count = max(1, min(int(shards or len(workers)), survey.input.rows))
            options |= survey.metric
            if threads is None:
                options["threads"] = max(1, min(workers.values()) // -(-count // len(workers)))
            built = _build_shards(job, list(workers), count, survey, given, options, new.scratch, report)
            _refuse_repeats(job, built)
            new.commit([each.shard for each in built])
        index = ShardedIndex(root, cluster)
    except BaseException:
        cluster.close()
        raise
    index.notes = survey.notes
    if missing == "drop" and isinstance(survey.input, inputs.FilesInPlace):
        index.notes.append(f"Rows dropped for missing values: {survey.input.rows - len(index):,}")
    return index


def _checked_source(source: Any) -> Any:
    """A Dask array, or a list of paths that mean the same in any working directory."""
    if hasattr(source, "__dask_graph__") and hasattr(source, "rechunk"):
        if source.ndim != 2:
            raise InvalidInputError(f"Rows must have the shape (n, d), but the array has {source.shape}.")
        return source
    paths = source if isinstance(source, list | tuple | Iterator) else [source]
    paths = [os.path.abspath(path) if isinstance(path, str | os.PathLike) else None for path in paths]
    if not paths or None in paths:
        raise InvalidInputError(
            "Workers read the rows themselves, so source must be a file, a list of files or a Dask array. "
            "Save the rows on shared storage first, or use engine.build."
        )
    return paths


def _split_labels(labels: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that name columns, and those that give a value for each row."""
    from engine.formats.arrow import sequence

    named, given = {}, {}
    for role, value in labels.items():
        if value is None:
            continue
        if names_columns(role, value, table=True):
            named[role] = value
            continue
        value = value.compute() if hasattr(value, "__dask_graph__") else value
        if role == "attributes":
            from engine.formats.tables import GivenAttributes

            table = GivenAttributes(value).take(slice(None), None, str)
            given[role] = table if table.num_columns else None
        else:
            given[role] = new_ids(value) if role == "ids" else as_keys(sequence(value, "keys"))
    return named, {role: value for role, value in given.items() if value is not None}


def _save_blocks(job: Job, array: Any, scratch: Path) -> list[str]:
    import dask

    save = dask.delayed(inputs.save_block, pure=False)
    blocks = (array if array.numblocks[1] == 1 else array.rechunk({1: -1})).to_delayed().ravel()
    return job.gather(job.compute([save(block, scratch) for block in blocks]))


@dataclass(frozen=True)
class _Survey:
    """What all shards must agree on."""

    input: inputs.FilesInPlace | inputs.CopiedRows
    layout: Layout | None
    metric: dict[str, Any]
    """It and its parameters, as `build` takes them."""
    notes: list[str]
    warnings: list[Warning]


def _survey(
    paths: list[str], reading: dict[str, Any], given: dict[str, Any], options: dict[str, Any], scratch: Path
) -> _Survey:
    """Open the input as `engine.build` would. It is read through only for means, a metric or a copy."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        survey = _surveyed(paths, reading, given, options, scratch)
    told = [each.message for each in caught if isinstance(each.message, UnusedColumnsWarning | GuessWarning)]
    return replace(survey, warnings=[*told])


def _surveyed(
    paths: list[str], reading: dict[str, Any], given: dict[str, Any], options: dict[str, Any], scratch: Path
) -> _Survey:
    files = open_input(
        paths, file_options("train", None, None, {name: reading[name] for name in TEXT_OPTIONS})
    )
    source, trial = open_source(files, **reading | given), attempt_path(scratch)
    options = options | {"metric": options["metric"] or stated_metric(source.stated_metric)}
    # An index of no rows finds a bad option before any work is done. It cannot show a covariance.
    is_learnt = options["metric"] == "mahalanobis" and not options["metric_params"]
    tried: dict[str, Any] = options | ({"metric": "euclidean"} if is_learnt else {})
    with building.build(trial, np.empty((0, source.dimensions), source.dtype), **tried) as index:
        settings = index.snapshot.settings
    metric = metric_of(replace(settings, metric="mahalanobis") if is_learnt else settings)
    metric.check_layout()
    needs_rows = not metric.is_settled

    def measure(chunk: Chunk) -> Chunk:
        if needs_rows and len(chunk.vectors):
            metric.observe(chunk.vectors)
        return chunk

    chunks = map(measure, source.chunks())
    rows: inputs.FilesInPlace | inputs.CopiedRows
    if not files.seekable:
        rows, notes = inputs.CopiedRows.write(chunks, scratch), source.describe()
    else:
        if needs_rows:
            deque(chunks, 0)
        means = {name: value for name, value in (source.layout or {}).items() if name == "means"}
        found = {"dimensions": source.dimensions, "dtype": source.dtype, "exact": reading["dtype"] is None}
        rows = inputs.FilesInPlace(files, reading | found | {"layout": means})
        # The last line counts dropped or filled values, of rows that have not been read.
        notes = source.describe()[: None if reading["missing"] == "error" else -1]
    settings = metric.settled()
    if metric.rows and 1.0 in (settings.scales or ()):
        check_spread(chunk.vectors for chunk in rows.chunks(0, rows.rows, {}))
    chosen = {"metric": settings.metric, "scales": settings.scales, "metric_params": parameters_of(settings)}
    return _Survey(rows, source.layout, chosen, notes, [])


@dataclass(frozen=True)
class _Built:
    shard: Shard
    lists: list[repeats.HashList]


def _build_shards(
    job: Job,
    workers: list[str],
    count: int,
    survey: _Survey,
    given: dict[str, Any],
    options: dict[str, Any],
    scratch: Path,
    report: OnProgress | None,
) -> list[_Built]:
    total = survey.input.rows
    ranges = list(pairwise(number * total // count for number in range(count + 1)))
    if isinstance(survey.input, inputs.CopiedRows):
        given = {}
    futures = []
    for number, (start, stop) in enumerate(ranges):
        # A slice of an Arrow array would be pickled with the whole of its buffers.
        labels = {role: values.take(np.arange(start, stop)) for role, values in given.items()}
        task = partial(_build_shard, survey, start, stop, labels, options, scratch)
        futures.append(job.submit(task, near=workers[number % len(workers)]))
    built, done = {}, 0
    if report:
        report("building shards", 0, total)
    for number, result in job.as_completed(futures):
        built[number] = result
        done += len(range(*ranges[number]))
        if report:
            report("building shards", done, total)
    return [built[number] for number in range(count)]


def _build_shard(
    survey: _Survey, start: int, stop: int, labels: dict[str, Any], options: dict[str, Any], scratch: Path
) -> _Built:
    path = attempt_path(scratch)
    lister = repeats.Lister(scratch, path, parse_memory(options["memory"]))
    source = inputs.source_of(lister.watch(survey.input.chunks(start, stop, labels)), survey.layout)
    with building.build(path, source, **options) as index:
        return _Built(Shard(path, len(index), index.snapshot.generation), lister.lists)


def _refuse_repeats(job: Job, built: list[_Built]) -> None:
    ranges = 1 + sum(each.shard.rows for each in built) // repeats.PAIRS_AT_ONCE
    checks = []
    for role in ("ids", "keys") if len(built) > 1 else ():
        if lists := [one for each in built for one in each.lists if one.role == role]:
            shared = job.share(lists)
            checks += [job.submit(repeats.refuse_repeats, shared, number, ranges) for number in range(ranges)]
    job.gather(checks)
