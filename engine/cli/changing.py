"""Commands that write an index: build, create, add, delete, compact and backup."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import engine
from engine.arguments import parse_memory
from engine.cli import options as shared
from engine.cli.metrics import MetricParam, metric_settings
from engine.cli.opening import open_index
from engine.cli.options import UsageError, exactly_one, lines_of, listed_ids, text_options
from engine.cli.terminal import byte_size, counted, duration, print_json, say
from engine.settings import CLUSTERINGS, METRICS, STORED_TYPES, TREES


def _choice(names: tuple[str, ...], lead: str = "") -> Any:
    return Option(metavar="NAME", help=f"{lead}{', '.join(names)}.")


def build(
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Files of rows, or folders of Parquet.")],
    index: Annotated[Path, Argument(metavar="INDEX", help="The folder to make.")],
    metric: Annotated[str | None, _choice(METRICS, "By default euclidean, or an HDF5 file's own: ")] = None,
    tree: Annotated[str, _choice(TREES)] = "ctree",
    clustering: Annotated[str, _choice(CLUSTERINGS, "The top level: ")] = "auto",
    dtype: Annotated[str | None, _choice(STORED_TYPES, "Store as this type: ")] = None,
    block_size: Annotated[str | None, Option(metavar="SIZE", help="A multiple of 512 bytes.")] = None,
    sketches: Annotated[bool, Option(help="Without them, a plain tree.")] = True,
    metric_param: MetricParam = None,
    scales: Annotated[str | None, Option(metavar="LIST", help="For seuclidean: each column's unit.")] = None,
    memory: shared.Memory = "1GB",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an index, atomically.")] = False,
    seed: Annotated[int, Option(min=0, metavar="N", help="For sampling and clustering.")] = 0,
    threads: shared.Threads = None,
    columns: shared.Columns = None,
    id_column: shared.IdColumn = None,
    key_column: shared.KeyColumn = None,
    attributes: shared.Attributes = None,
    missing: shared.Missing = "error",
    header: shared.Header = None,
    separator: shared.Separator = None,
    decimal: shared.Decimal = None,
    quote: shared.Quote = None,
    skip: shared.Skip = None,
    scheduler: shared.Scheduler = None,
    shards: Annotated[int | None, Option(min=1, metavar="N", help="With --scheduler: how many.")] = None,
) -> None:
    """Build an index from files."""
    shared.leave_warnings_to_description()
    if shards is not None and scheduler is None:
        raise UsageError("--shards needs --scheduler.")
    reading: dict[str, Any] = text_options(header, separator, decimal, quote, skip) | {
        "dtype": dtype,
        "columns": columns,
        "ids": id_column,
        "keys": key_column,
        "attributes": attributes,
        "missing": missing,
    }
    settings: dict[str, Any] = {
        **metric_settings(metric, metric_param, scales),
        "tree": tree,
        "clustering": clustering,
        "block_size": block_size,
        "sketches": sketches,
        "memory": memory,
        "overwrite": overwrite,
        "seed": seed,
        "threads": threads,
    }
    started = time.perf_counter()
    if scheduler is None:
        from engine.catalog.intake import open_rows

        source = open_rows(inputs, parse_memory(memory), metric=metric, **reading)
        with engine.build(index, source, progress=True, **settings) as built:
            info, description = built.info, source.describe()
    else:
        cluster: dict[str, Any] = {"client": scheduler, "shards": shards, "progress": True}
        with engine.distributed.build(index, inputs, **cluster, **reading, **settings) as sharded:
            info, description = sharded.info, [*sharded.notes, f"Shards: {sharded.info.shards:,}"]
    for line in description:
        say(line)
    say(
        f"Built {index}: {counted(info.rows, 'row')} of {info.dimensions:,} {info.dtype}, {info.metric}, "
        f"{byte_size(info.bytes)}, in {duration(time.perf_counter() - started)}"
    )


def create(
    index: Annotated[Path, Argument(metavar="INDEX", help="The folder to make.")],
    dimensions: Annotated[int, Option(min=1, metavar="D", help="The numbers in a row.")],
    metric: Annotated[str | None, _choice(METRICS, "By default euclidean: ")] = None,
    dtype: Annotated[str | None, _choice(STORED_TYPES, "Round added floats to this type: ")] = None,
    tree: Annotated[str, _choice(TREES)] = "ctree",
    clustering: Annotated[str, _choice(CLUSTERINGS, "The top level: ")] = "auto",
    block_size: Annotated[str | None, Option(metavar="SIZE", help="A multiple of 512 bytes.")] = None,
    sketches: Annotated[bool, Option(help="Without them, a plain tree.")] = True,
    metric_param: MetricParam = None,
    scales: Annotated[str | None, Option(metavar="LIST", help="For seuclidean: each column's unit.")] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="For sampling and clustering.")] = 0,
    exist_ok: Annotated[bool, Option("--exist-ok", help="Accept an index with these settings.")] = False,
) -> None:
    """Make an empty index, to add rows to."""
    with engine.create(
        index,
        dimensions,
        dtype=dtype,
        exist_ok=exist_ok,
        tree=tree,
        clustering=clustering,
        block_size=block_size,
        sketches=sketches,
        seed=seed,
        **metric_settings(metric, metric_param, scales),
    ) as opened:
        info = opened.info
    say(f"{index} has {counted(info.rows, 'row')} of {info.dimensions:,} {info.dtype}, {info.metric}")


def add(
    index: shared.IndexPath,
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Read with the columns of the build.")],
    upsert: Annotated[bool, Option("--upsert", help="Replace rows whose id or key exists.")] = False,
    memory: shared.Memory = "1GB",
    timeout: shared.Timeout = 10.0,
    columns: shared.Columns = None,
    id_column: shared.IdColumn = None,
    key_column: shared.KeyColumn = None,
    attributes: shared.Attributes = None,
    missing: shared.Missing = "error",
    header: shared.Header = None,
    separator: shared.Separator = None,
    decimal: shared.Decimal = None,
    quote: shared.Quote = None,
    skip: shared.Skip = None,
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="The index's type, to allow rounding values to it.")
    ] = None,
) -> None:
    """Add rows from files, all or none."""
    from engine.catalog.intake import open_additions

    shared.leave_warnings_to_description()
    with open_index(index, writable=True, memory=memory, timeout=timeout) as opened:
        info = opened.info
        if dtype not in (None, info.dtype.name):
            raise UsageError(f"--dtype must be the index's type, {info.dtype}, not {dtype!r}.")
        source = open_additions(
            opened.snapshot,
            inputs,
            parse_memory(memory),
            exact=dtype is None,
            columns=columns,
            ids=id_column,
            keys=key_column,
            attributes=attributes,
            missing=missing,
            **text_options(header, separator, decimal, quote, skip),
        )
        # The count is taken inside the transaction, where no other writer can change it.
        with opened.transaction():
            before = len(opened)
            ids = opened.put(source, replace=upsert)
            added = len(opened) - before
        for line in source.describe():
            say(line)
        replaced = f" and replaced {len(ids) - added:,}" if upsert else ""
        ends = " to ".join(map(str, sorted({ids.min(), ids.max()}))) if len(ids) and not upsert else ""
        span = f" ({'id' if len(ids) == 1 else 'ids'} {ends})" if ends else ""
        say(f"Added {counted(added, 'row')}{span}{replaced}; {index} has {len(opened):,}")


def delete(
    index: shared.IndexPath,
    ids: Annotated[list[str] | None, Option("--ids", metavar="LIST", help='Such as "3,14,15".')] = None,
    ids_file: Annotated[Path | None, Option(metavar="FILE", help="Text with one id a line.")] = None,
    key: Annotated[list[str] | None, Option("--key", metavar="KEY", help="One key; repeat for more.")] = None,
    keys_file: Annotated[Path | None, Option(metavar="FILE", help="Text with one key a line.")] = None,
    where: shared.Where = None,
    param: shared.Params = None,
    timeout: shared.Timeout = 10.0,
) -> None:
    """Delete rows by id, by key or by a condition."""
    exactly_one(
        {"--ids": ids, "--ids-file": ids_file, "--key": key, "--keys-file": keys_file, "--where": where}
    )
    numbered, keys = listed_ids(ids, ids_file), lines_of(keys_file) if keys_file else key
    params = shared.parameters(param, where)
    with open_index(index, writable=True, timeout=timeout) as opened:
        deleted = opened.delete(numbered, keys=keys, where=where, params=params)
        absent = len(set(numbered or keys or ())) - deleted
        note = f" ({absent:,} not found)" if absent > 0 else ""
        say(f"Deleted {counted(deleted, 'row')}{note}; {index} has {len(opened):,}")


def compact(
    index: shared.IndexPath,
    as_json: shared.Json = False,
    memory: shared.Memory = "1GB",
    timeout: shared.Timeout = 10.0,
) -> None:
    """Rewrite an index as one segment, and erase what was deleted or replaced."""
    with open_index(index, writable=True, memory=memory, timeout=timeout) as opened:
        before = opened.info
        opened.compact(progress=True)
        after = opened.info
    if as_json:
        print_json(after.to_dict() | {"before": before.to_dict()})
    else:
        say(
            f"Compacted {index}: {counted(after.rows, 'row')} in {byte_size(after.bytes)}, "
            f"from {byte_size(before.bytes)}"
        )


def backup(
    index: shared.IndexPath,
    target: Annotated[Path, Argument(metavar="COPY", help="A new folder, or an earlier backup.")],
    timeout: shared.Timeout = 10.0,
) -> None:
    """Copy an index's latest commit, without holding up its writers."""
    with open_index(index, timeout=timeout) as opened:
        opened.backup(target)
        info = opened.info
    say(f"Copied commit {info.commit:,} of {index} to {target}: {counted(info.rows, 'row')}")
