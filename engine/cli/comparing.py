"""The command that measures indexes on a user's own file: compare."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import engine
from engine.cli import options as shared
from engine.cli.metrics import MetricParam, metric_settings
from engine.cli.options import UsageError, refuse_with, text_options
from engine.cli.output import is_standard_output, require_named_columns, result_writer
from engine.cli.terminal import byte_size, duration, percentage, print_table, printable, say

if TYPE_CHECKING:
    import pyarrow as pa

_VARIED = "Settings: give several, between commas, to run every combination"
_USUAL_RECALL = 0.95
_SWITCHES = {"yes": True, "no": False, "true": True, "false": False}
_READERS: dict[str, Callable[[str], Any]] = {
    "sketches": _SWITCHES.__getitem__,
    "batch": _SWITCHES.__getitem__,
}
_READERS |= dict.fromkeys(("k", "max_pages", "threads", "seed"), int) | dict.fromkeys(
    ("recall", "eps"), float
)
_NONE = ("none", "exact")


def _list(help: str, *names: str) -> Any:
    return Option(*names, metavar="LIST", help=help, rich_help_panel=_VARIED)


def _values(name: str, text: str) -> Any:
    """One value, or a list of several."""
    values = []
    for item in map(str.strip, text.split(",")):
        try:
            values.append(None if item in _NONE else _READERS.get(name, str)(item))
        except KeyError, ValueError:
            kind = "yes or no" if name in ("sketches", "batch") else "a number of the right kind"
            raise UsageError(f"--{name.replace('_', '-')}: {item!r} is not {kind}.") from None
    return values if len(values) > 1 else values[0]


def compare(
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Files of rows, or folders of Parquet.")],
    queries: Annotated[Path | None, Option(metavar="FILE", help="By default, 200 rows are held out.")] = None,
    sample: Annotated[
        str, Option(metavar="N|SIZE", help="Index at most this many rows, or as many as take this size.")
    ] = "1GB",
    k: Annotated[str, _list("How many neighbours.", "-k", "--k")] = "10",
    tree: Annotated[str | None, _list("ctree, vptree.")] = None,
    clustering: Annotated[str | None, _list("auto, harp, spectral, kmeans, none.")] = None,
    sketches: Annotated[str | None, _list("yes, no.")] = None,
    no_sketches: Annotated[
        bool, Option("--no-sketches", help="The papers' plain trees.", rich_help_panel=_VARIED)
    ] = False,
    block_size: Annotated[str | None, _list("Such as 4KiB,16KiB.")] = None,
    metric: Annotated[str | None, _list("As for build.")] = None,
    dtype: Annotated[str | None, _list("The types to store.")] = None,
    strategy: Annotated[str | None, _list("auto, best-first, mds, ads, ods.")] = None,
    recall: Annotated[
        str | None, _list("Such as exact,0.95, which is the default if nothing varies.")
    ] = None,
    max_pages: Annotated[str | None, _list("Budgets for each query, or none.")] = None,
    eps: Annotated[str | None, _list("How much too far a k-th distance may be.")] = None,
    cache: Annotated[str | None, _list("Sizes such as 64MB, or none.")] = None,
    batch: Annotated[str | None, _list("yes, or no to send the queries one at a time.")] = None,
    threads: Annotated[str | None, _list("By default, every core.")] = None,
    seed: Annotated[str | None, _list("For the builds.")] = None,
    memory: Annotated[str | None, _list("What each build may use.")] = None,
    metric_param: MetricParam = None,
    scales: Annotated[str | None, Option(metavar="LIST", help="For seuclidean: each column's unit.")] = None,
    output: shared.Output = None,
    format: shared.Format = None,
    plot: shared.Plot = None,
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
) -> None:
    """Measure time and pages on your own rows, for any settings and for a plain scan."""
    if no_sketches:
        refuse_with("--no-sketches", {"--sketches": sketches})
    for source in (*inputs, queries):
        shared.refuse_replacing("--output", output, {"": source})
    require_named_columns("compare", output, format)
    lists = {"tree": tree, "clustering": clustering, "sketches": "no" if no_sketches else sketches}
    lists |= {"metric": metric, "dtype": dtype, "block_size": block_size, "seed": seed, "memory": memory}
    lists |= {"strategy": strategy, "recall": recall, "max_pages": max_pages, "eps": eps, "cache": cache}
    lists |= {"batch": batch, "threads": threads, "k": k}
    settings = {name: _values(name, text) for name, text in lists.items() if text is not None}
    is_varied = any(isinstance(value, list) for value in settings.values())
    if not is_varied and not settings.keys() & {"recall", "strategy", "max_pages", "eps"}:
        settings["recall"] = [None, _USUAL_RECALL]
    settings |= text_options(header, separator, decimal, quote, skip) | {
        "columns": columns,
        "missing": missing,
    }
    settings |= {"ids": id_column, "keys": key_column, "attributes": attributes}
    settings |= metric_settings(settings.get("metric"), metric_param, scales)

    from engine import plots

    shared.leave_warnings_to_description()
    with ExitStack() as stack:
        # A name that cannot be written is refused before the work.
        if plot:
            plots.require_drawable(plot)
        write = stack.enter_context(result_writer(output, format)) if output or format else None
        most = int(sample) if sample.isdecimal() else sample
        table = engine.compare(inputs, queries, sample=most, progress=True, **settings)
        for line in table.schema.metadata[b"notes"].decode().splitlines():
            say(line)
        if write:
            write(table)
    if write is None or not is_standard_output(output):
        print_comparison(table)
    if plot:
        plots.save(plots.draw_comparison(table), plot)
    require_right(table)


def print_comparison(table: pa.Table) -> None:
    from engine.comparing.settings import in_words
    from engine.comparing.table import SCAN, Comparison

    comparison = Comparison.of(table)
    varied, lines = comparison.varied, []
    failures: dict[str, list[str]] = {}
    for row in comparison.rows + comparison.scans:
        names = [
            "" if row["tree"] == SCAN and row[name] is None else in_words(name, row[name]) for name in varied
        ]
        if row.get("error"):
            failures.setdefault(row["error"], []).append(", ".join(names))
        if row["seconds"] is None:
            lines.append([*names, "failed"])
            continue
        scan = comparison.scan_beside(row)
        cost = duration(row["build_seconds"]), byte_size(row["index_bytes"]), duration(row["seconds"])
        reads = f"{row['pages']:,.1f}", percentage(100 * row["bytes"] / scan["bytes"])
        # Rounded down, so that an answer with a mistake never shows as 1.
        shares = (
            percentage(row["retrieval_percentage"]),
            f"{int(1000 * row['measured_recall'] + 1e-9) / 1000:.3f}",
        )
        lines.append([*names, *cost, f"{scan['seconds'] / row['seconds']:,.1f}×", *reads, *shares])
    print(printable(comparison.workload), end="\n\n")
    header = ["build", "size", "time", "speed", "pages", "bytes", "rows", "found"]
    header = [*(name.replace("_", " ") for name in varied), *header]
    print_table(header, lines, right=range(len(varied), len(header)), is_tight=True)
    print("\nFrom time on, means for one query. Speed, bytes and rows are beside the scan's.")
    for error, (first, *others) in failures.items():
        print(printable(f"{first}{f' and {len(others)} more' if others else ''}: {error}"))


def require_right(table: pa.Table) -> None:
    from engine.comparing.trials import WRONG

    if any(row.get("error") == WRONG for row in table.to_pylist()):
        raise engine.EngineError(WRONG)
