"""Commands that take queries: query and explain."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import engine
from engine.cli import options as shared
from engine.cli.opening import open_for_queries, open_index
from engine.cli.options import exactly_one, listed_ids, numbers, refuse_with, text_options
from engine.cli.output import has_row_per_query, progress_bars, require_named_columns, result_writer
from engine.cli.terminal import counted, print_json, print_table, say, scan_share
from engine.errors import InvalidInputError

if TYPE_CHECKING:
    import numpy as np

    from engine.formats import Source

DEFAULT_K = 10
_LEARNT_FROM = 1000  # The queries that `explain` searches first, for a recall.


def _query_opener(
    info: Any, layout: Any, file: Path | None, vector: str | None, **reading: Any
) -> Callable[[], Source]:
    """A function that starts a pass over the file, or over the one vector."""
    import numpy as np

    from engine.formats import open_queries

    dimensions = info.dimensions
    if vector is None:
        return partial(
            open_queries, file, dimensions=dimensions, layout=layout, metric=info.metric, **reading
        )
    values = numbers(vector, "--vector")
    if len(values) != dimensions:
        names = (layout or {}).get("columns") or ()
        raise InvalidInputError(
            f"--vector has {counted(len(values), 'number')}, but the index's rows have {dimensions}"
            + (f": {', '.join(names)}." if len(names) == dimensions <= 20 else ".")
        )
    return partial(open_queries, np.array([values]), dimensions=dimensions)


def _stored_queries(index: Any, ids: list[int] | None, keys: list[str] | None) -> Source:
    """Rows of the index, with what names them as their attribute."""
    import numpy as np
    import pyarrow as pa

    from engine.formats import Chunk, Source

    own = np.array(ids, np.int64) if keys is None else index.ids_of(keys)
    names = pa.table({"query_id": own} if keys is None else {"query_key": keys})
    return Source(Chunk(index.get(own), own, np.arange(len(own)), attributes=names), len(own))


def _input_rows(source: Source) -> int:
    return sum(len(chunk.vectors) for chunk in source.chunks()) + source.dropped


def query(
    index: shared.IndexPath,
    queries: shared.QueriesPath = None,
    vector: shared.Vector = None,
    id: Annotated[
        list[str] | None, Option("--id", metavar="LIST", help="Use stored rows, and leave each itself out.")
    ] = None,
    key: Annotated[
        list[str] | None, Option("--key", metavar="KEY", help="The same by a key; repeat for more.")
    ] = None,
    k: shared.K = None,
    radius: shared.Radius = None,
    max_distance: Annotated[float | None, Option(metavar="R", help="With -k: none farther.")] = None,
    where: shared.Where = None,
    param: shared.Params = None,
    group_by: Annotated[
        str | None, Option(metavar="ATTRIBUTE", help="With -k: the best hit of each of the nearest groups.")
    ] = None,
    allow: Annotated[list[str] | None, Option(metavar="LIST", help='Only these ids: "3,14,15".')] = None,
    allow_file: Annotated[Path | None, Option(metavar="FILE", help="Only these ids, one a line.")] = None,
    recall: shared.Recall = None,
    max_pages: shared.MaxPages = None,
    eps: Annotated[
        float | None, Option(min=0, metavar="E", help="Accept a k-th distance this fraction too far.")
    ] = None,
    strategy: shared.Strategy = "auto",
    cold: Annotated[bool, Option("--cold", help="First drop the index from the system's cache.")] = False,
    threads: shared.Threads = None,
    cache: shared.Cache = None,
    scheduler: shared.Scheduler = None,
    output: shared.Output = None,
    format: shared.Format = None,
    keep: shared.Keep = None,
    stats: shared.Stats = None,
    columns: shared.Columns = None,
    missing: shared.Missing = "error",
    header: shared.Header = None,
    separator: shared.Separator = None,
    decimal: shared.Decimal = None,
    quote: shared.Quote = None,
    skip: shared.Skip = None,
) -> None:
    """Find each query's k nearest rows, or all rows within a radius."""
    exactly_one({"a file of queries": queries, "--vector": vector, "--id": id, "--key": key})
    if keep is not None:
        refuse_with("--keep", {"--vector": vector, "--id": id, "--key": key})
        require_named_columns("--keep", output, format)
    if radius is not None:
        nearest = {"-k": k, "--max-distance": max_distance, "--max-pages": max_pages, "--eps": eps}
        refuse_with(
            "--radius", nearest | {"--group-by": group_by, "--recall": recall, "--id": id, "--key": key}
        )
    else:
        k = k or DEFAULT_K
    if recall is not None:
        refuse_with("--recall", {"--max-pages": max_pages, "--eps": eps})
    if scheduler is not None:
        refuse_with("--scheduler", {"--cold": cold})
    shared.refuse_replacing("--output", output, {"the queries in ": queries})
    if stats is not None:
        shared.refuse_replacing(
            "--stats", stats, {"the queries in ": queries, "the hits in ": output or Path("-")}
        )
        require_named_columns("--stats", stats, None)
    options: dict[str, Any] = {
        "where": where,
        "params": shared.parameters(param, where),
        "allow": listed_ids(allow, allow_file),
        "strategy": strategy,
        "threads": threads,
    }
    reading = text_options(header, separator, decimal, quote, skip) | {"columns": columns, "missing": missing}

    from engine.cli.batches import Batches

    shared.leave_warnings_to_description()
    opened, layout = open_for_queries(index, scheduler, cache)
    with opened:
        info = opened.info
        if id or key:
            open_queries: Callable[[], Source] = partial(_stored_queries, opened, listed_ids(id, None), key)
        else:
            open_queries = _query_opener(info, layout, queries, vector, keep=keep, **reading)
        nearest_to = opened.search_like if id or key else opened.search
        source = open_queries()
        total = source.rows
        if total is None and has_row_per_query(output, format):
            total = _input_rows(open_queries())
        most_hits = None if k is None else max(1, min(k, info.rows))
        if most_hits is None:
            search: Any = partial(opened.search_radius, radius=radius, **options)
        else:
            options |= {"max_distance": max_distance, "max_pages": max_pages, "eps": eps or 0.0}
            search = partial(nearest_to, k=most_hits, group_by=group_by, recall=recall, **options)

        def prepare(first: np.ndarray) -> None:
            """Keep the loading of code out of the time, and out of the bytes read from the device."""
            if not isinstance(opened, engine.Index):
                return
            if cold:
                search(first)
                opened.evict()
            else:
                nearest_to(first, 1, max_pages=1)

        batches = Batches(search, info.metric, most_hits, None if scheduler else opened.io)
        with (
            result_writer(output, format, k, total) as write,
            result_writer(stats, None) if stats else nullcontext() as write_reads,
            progress_bars(output, format) as report,
        ):
            for table in batches.tables(source, prepare, write_reads):
                write(table)
                if report:
                    report("searching", batches.queries, total)
    for line in (*source.describe(), *batches.summary(info)):
        say(line)


def _numbered_row(source: Source, number: int) -> np.ndarray:
    rows = 0
    for chunk in source.chunks():
        if number < rows + len(chunk.vectors):
            row: np.ndarray = chunk.vectors[number - rows]
            return row
        rows += len(chunk.vectors)
    raise InvalidInputError(f"There is no row {number}: rows count from 0, and there are {rows:,}.")


def explain(
    index: shared.IndexPath,
    queries: shared.QueriesPath = None,
    row: Annotated[int, Option(min=0, metavar="N", help="Which row of the file, from 0.")] = 0,
    vector: shared.Vector = None,
    id: Annotated[int | None, Option("--id", metavar="ID", help="Use this stored row as the query.")] = None,
    k: shared.K = None,
    radius: shared.Radius = None,
    where: shared.Where = None,
    param: shared.Params = None,
    recall: shared.Recall = None,
    max_pages: shared.MaxPages = None,
    strategy: shared.Strategy = "auto",
    as_json: shared.Json = False,
    plot: shared.Plot = None,
    columns: shared.Columns = None,
    header: shared.Header = None,
    separator: shared.Separator = None,
    decimal: shared.Decimal = None,
    quote: shared.Quote = None,
    skip: shared.Skip = None,
) -> None:
    """Show the rows that each level removes for one query, and the pages that it reads."""
    exactly_one({"a file of queries": queries, "--vector": vector, "--id": id})
    if radius is not None:
        refuse_with("--radius", {"-k": k, "--max-pages": max_pages, "--recall": recall})
    if recall is not None and queries is None:
        raise shared.UsageError("--recall needs a file of queries, to learn from them how far to go.")
    with open_index(index) as opened:
        info = opened.info
        if id is not None:
            point = opened.get([id])[0]
        else:
            reading = text_options(header, separator, decimal, quote, skip) | {"columns": columns}
            opener = _query_opener(opened.info, opened.snapshot.layout, queries, vector, **reading)
            point = _numbered_row(opener(), row)
        options: dict[str, Any] = {"where": where, "params": shared.parameters(param, where)}
        options |= {"k": k or DEFAULT_K, "recall": recall, "strategy": strategy, "max_pages": max_pages}
        if recall is not None:
            for each in islice(
                chain.from_iterable(chunk.vectors for chunk in opener().chunks()), _LEARNT_FROM
            ):
                opened.search(each, **options)
        found = opened.explain(point, radius=radius, **options)
    if plot:
        from engine import plots

        plots.save(plots.draw_explanation(found), plot)
    pages, percentage = int(found.io.pages[0]), float(found.io.retrieval_percentage[0])
    if as_json:
        levels = [level._asdict() for level in found.levels]
        figures = {"rows": found.rows, "pages": pages, "retrieval_percentage": percentage, "levels": levels}
        print_json(figures | ({"stop": found.stop} if found.stop else {}))
        return
    cells = [[level.name, *(f"{count:,}" for count in level[1:])] for level in found.levels]
    print_table(["level", "rows left", "rows removed", "pages read", "of pages"], cells, right=range(1, 5))
    retrieved = f"{percentage:.3g}% of {counted(found.rows, 'row')} retrieved"
    print(f"{counted(pages, 'page')} read; {retrieved}, {scan_share(pages, info)}")
    if found.stop:
        print(found.stop)
