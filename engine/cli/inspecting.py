"""Commands that read a whole index, or its description: info, verify and export."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import engine
from engine.cli import options as shared
from engine.cli.metrics import FUNCTION
from engine.cli.opening import open_index
from engine.cli.output import destination, is_on_screen, require_named_columns, result_writer, write_with_keys
from engine.cli.terminal import byte_size, counted, print_json, print_table, printable, say
from engine.errors import CorruptIndexError, NotAnIndexError
from engine.progress import OnProgress, reporting

if TYPE_CHECKING:
    from engine.formats import Chunk
    from engine.info import Info


def _facts(info: Info, coordinates: list[str] | None) -> dict[str, str]:
    from engine.formats.columns import listing

    sketch = f"{info.sketch}, {info.sketch_bytes:.3g} bytes a row" if info.sketch_bytes else "none"
    return {
        "rows": f"{info.rows:,}",
        "dimensions": f"{info.dimensions:,}",
        "coordinates": listing(coordinates or ()),
        "dtype": info.dtype.name,
        "metric": info.metric,
        "scales": listing([f"{scale:.6g}" for scale in info.scales or ()]),
        "p": f"{info.metric_params['p']:g}" if "p" in info.metric_params else "",
        "period": listing([f"{period:g}" for period in info.metric_params.get("period", ())]),
        "keys": "yes" if info.has_keys else "no",
        "attributes": listing(info.attributes),
        "tree": f"{info.tree}, height {info.height}",
        "clustering": info.clustering or "none",
        "sketch": sketch,
        "block size": counted(info.block_size, "byte"),
        "page size": counted(info.page_size, "row"),
        "shards": str(getattr(info, "shards", "")),
        "segments": f"{info.segments:,}",
        "pending rows": f"{info.pending_rows:,}",
        "deleted rows": f"{info.deleted_rows:,}",
        "on disk": byte_size(info.bytes),
        "format": str(info.format_version),
        "commit": "" if hasattr(info, "shards") else f"{info.commit:,}",
    }


def info(index: shared.IndexPath, as_json: shared.Json = False, plot: shared.Plot = None) -> None:
    """Describe an index."""
    found: Info
    if engine.distributed.is_sharded(index) and not plot:
        found, layout = engine.distributed.info(index), None
    else:
        with open_index(index) as opened:
            found, layout = opened.info, opened.snapshot.layout
            if plot:
                from engine import plots

                plots.save(plots.draw_index(opened), plot)
    if as_json:
        print_json(found.to_dict())
    else:
        print_table(None, [fact for fact in _facts(found, (layout or {}).get("columns")).items() if fact[1]])


def verify(index: shared.IndexPath, as_json: shared.Json = False) -> None:
    """Check every checksum and invariant. The status is 1 if there is damage."""
    with reporting(True) as progress:
        if progress:
            progress("verifying", 0, None)
        is_sharded = engine.distributed.is_sharded(index)
        report = (
            engine.distributed.verify(index) if is_sharded else engine.verify(index, metric=FUNCTION.get())
        )
    if as_json:
        print_json({"ok": report.ok, "problems": report.problems})
    else:
        for line in report.problems or [f"{index}: ok"]:
            print(printable(line))
    if not report.ok:
        say(f"nearpage: found {counted(len(report.problems), 'problem')}")
        raise Exit(1)


def _reported(chunks: Iterable[Chunk], report: OnProgress | None, total: int) -> Iterator[Chunk]:
    done = 0
    for chunk in chunks:
        yield chunk
        done += len(chunk.vectors)
        if report:
            report("exporting", done, total)


def export(
    index: shared.IndexPath,
    output: Annotated[
        Path | None,
        Argument(metavar="FILE", help="Its suffix names the format. By default, standard output."),
    ] = None,
    format: shared.Format = None,
    where: shared.Where = None,
    param: shared.Params = None,
    salvage: Annotated[
        bool, Option("--salvage", help="Save what can be read of a damaged index, and say what was lost.")
    ] = False,
    clusters: Annotated[
        bool, Option("--clusters", help="Write each row's top-level cluster, in place of its values.")
    ] = False,
) -> None:
    """Write every row, or those that pass a condition, with its id, key and attributes."""
    from engine.formats.output import write_rows

    if clusters:
        shared.refuse_with("--clusters", {"--salvage": salvage})
        require_named_columns("--clusters", output, format)
        with open_index(index) as opened, result_writer(output, format) as write:
            write_with_keys(write, opened, opened.clusters(), key="id")
        return
    if salvage:
        shared.refuse_with("--salvage", {"--where": where})
    params = shared.parameters(param, where)
    losses: list[str] = []
    try:
        with (
            open_index(index, on_damage=losses.append if salvage else None) as opened,
            reporting(not is_on_screen(output)) as report,
        ):
            settings = opened.snapshot.settings
            total = len(opened) if where is None else opened.count(where, params=params)
            exported = write_rows(
                destination(output, format),
                _reported(opened.chunks(where, params=params), report, total),
                dimensions=settings.dimensions,
                dtype=settings.dtype,
                layout=opened.snapshot.layout,
                format=format,
            )
    except CorruptIndexError as error:
        if salvage or isinstance(error, NotAnIndexError):
            raise
        raise CorruptIndexError(
            f"{str(error).rstrip('.')}. --salvage saves the rows that can be read."
        ) from error
    for loss in losses:
        say(f"Damage: {loss}")
    say(f"Exported {counted(exported.rows, 'row')}{' from a damaged index' if losses else ''}")
    if exported.omitted:
        say(f"Left out of this format: {', '.join(exported.omitted)}. Parquet and CSV keep them.")
