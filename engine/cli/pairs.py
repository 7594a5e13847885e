"""Commands whose queries are an index's own rows: join and graph."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import engine
from engine.cli import options as shared
from engine.cli.opening import open_for_queries
from engine.cli.output import has_row_per_query, progress_bars, result_writer, with_keys
from engine.cli.querying import DEFAULT_K
from engine.cli.terminal import counted, duration, say

if TYPE_CHECKING:
    import numpy as np

EDGES_SORTED = 1 << 22
"""A graph with more edges is written as it is found, unless its order is asked for."""


def _summary(found: str, started: float, pages: int, rows: int) -> str:
    seconds = time.perf_counter() - started
    return f"{found} in {duration(seconds)}; {pages / max(rows, 1):,.1f} pages for each row"


def _conditions(where: str | None, other_where: str | None, params: dict[str, Any]) -> dict[str, Any]:
    """Each condition gets the parameters that it names, and the first also those that neither does."""

    def names(condition: str | None, name: str) -> bool:
        return re.search(rf"\${name}\b", condition or "", re.IGNORECASE) is not None

    theirs = {name: value for name, value in params.items() if names(other_where, name)}
    ours = {name: value for name, value in params.items() if names(where, name) or name not in theirs}
    return {
        "where": where,
        "params": ours or None,
        "other_where": other_where,
        "other_params": theirs or None,
    }


def join(
    index: shared.IndexPath,
    radius: Annotated[float, Option(metavar="R", help="The greatest distance within a pair.")],
    other: Annotated[
        Path | None,
        Argument(metavar="OTHER", help="A second index. Without it, each pair of rows comes once."),
    ] = None,
    where: shared.Where = None,
    other_where: Annotated[
        str | None, Option(metavar="SQL", help="For the rows of OTHER, in place of --where.")
    ] = None,
    param: shared.Params = None,
    recall: shared.Recall = None,
    threads: shared.Threads = None,
    cache: shared.Cache = None,
    scheduler: shared.Scheduler = None,
    output: shared.Output = None,
    format: shared.Format = None,
) -> None:
    """Find all pairs of rows within a radius, in one index or across two."""
    import numpy as np
    import pyarrow as pa

    if other_where is not None and other is None:
        raise shared.UsageError("--other-where needs a second index.")
    conditions = _conditions(where, other_where, shared.parameters(param, where, other_where) or {})
    with ExitStack() as stack:
        left: Any = stack.enter_context(open_for_queries(index, scheduler, cache)[0])
        right: Any = stack.enter_context(open_for_queries(other, scheduler, cache)[0]) if other else left

        def table_of(lefts: np.ndarray, rights: np.ndarray, distances: np.ndarray) -> pa.Table:
            table = pa.table({"left": lefts, "right": rights, "distance": distances})
            return with_keys(with_keys(table, left, left_key="left"), right, right_key="right")

        started, count = time.perf_counter(), 0
        found = left.join(radius, right if other else None, recall=recall, threads=threads, **conditions)
        with result_writer(output, format) as write, progress_bars(output, format) as report:
            # An empty table first, so that a join without pairs still has its columns.
            write(table_of(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)))
            for pairs in found:
                write(table_of(*pairs))
                count += len(pairs[0])
                if report:
                    report("joining", min(right.io.queries, len(left)), len(left))
        say(_summary(counted(count, "pair"), started, right.io.pages, len(left)))


def graph(
    index: shared.IndexPath,
    k: shared.K = None,
    in_order: Annotated[
        bool, Option("--sorted", help="In order of id at any size, which holds the graph in memory.")
    ] = False,
    recall: shared.Recall = None,
    threads: shared.Threads = None,
    cache: shared.Cache = None,
    scheduler: shared.Scheduler = None,
    output: shared.Output = None,
    format: shared.Format = None,
) -> None:
    """Find the k nearest other rows of every row."""
    k = k or DEFAULT_K
    with open_for_queries(index, scheduler, cache)[0] as opened:
        started, rows, done, edges = time.perf_counter(), len(opened), 0, 0
        most_hits = max(1, min(k, rows - 1))
        # A row for each query only makes sense where ids are row numbers.
        queries = rows if has_row_per_query(output, format) and _ids_count_up(opened) else None
        with result_writer(output, format, k, queries) as write, progress_bars(output, format) as report:
            if report:
                report("searching", 0, rows)
            pieces: Iterable[engine.GraphResult]
            if in_order or queries or rows * most_hits <= EDGES_SORTED:
                pieces = [opened.knn_graph(most_hits, recall=recall, threads=threads)]
            else:
                pieces = opened.knn_graph_chunks(most_hits, recall=recall, threads=threads)
            for piece in pieces:
                table = piece.to_arrow()
                write(with_keys(table, opened, query_key="query"))
                done, edges = done + len(piece.query_ids), edges + len(table)
                if report:
                    report("searching", done, rows)
        say(_summary(f"{counted(edges, 'edge')} from {counted(rows, 'row')}", started, opened.io.pages, rows))


def _ids_count_up(index: Any) -> bool:
    import numpy as np

    if isinstance(index, engine.Index):
        return bool(index.snapshot.holds(np.arange(len(index))).all())
    return np.array_equal(index.select()["id"], np.arange(len(index)))
