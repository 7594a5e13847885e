"""Commands that divide an index's rows into groups: duplicates and dbscan."""

import time
from typing import Annotated

from typer import Option

from engine.cli import options as shared
from engine.cli.opening import open_for_queries
from engine.cli.output import require_named_columns, result_writer, write_with_keys
from engine.cli.terminal import counted, duration, say


def duplicates(
    index: shared.IndexPath,
    radius: Annotated[float, Option(metavar="R", help="The longest step between two rows of a group.")],
    where: shared.Where = None,
    param: shared.Params = None,
    recall: shared.Recall = None,
    threads: shared.Threads = None,
    cache: shared.Cache = None,
    scheduler: shared.Scheduler = None,
    output: shared.Output = None,
    format: shared.Format = None,
) -> None:
    """Group the rows that chains of short steps connect, and choose one of each group to keep."""
    import numpy as np
    import pyarrow as pa

    require_named_columns("duplicates", output, format)
    params, started = shared.parameters(param, where), time.perf_counter()
    with open_for_queries(index, scheduler, cache)[0] as opened, result_writer(output, format) as write:
        found = opened.duplicates(radius, where, recall, params=params, threads=threads, progress=True)
        is_kept = found.ids == found.groups
        table = pa.table({"id": found.ids, "group": found.groups, "keep": is_kept})
        write_with_keys(write, opened, table, key="id", group_key="group")
    seconds = duration(time.perf_counter() - started)
    groups = counted(len(np.unique(found.groups[~is_kept])), "group")
    say(
        f"{counted(len(found.ids) - len(found.keep), 'duplicate')} in {groups}, which leaves "
        f"{len(found.keep):,} of {counted(len(found.ids), 'row')}; in {seconds}"
    )


def dbscan(
    index: shared.IndexPath,
    eps: Annotated[
        float, Option("--eps", "--radius", metavar="R", help="How far a row's neighbours may be.")
    ],
    min_samples: Annotated[
        int, Option(min=1, metavar="N", help="The neighbours of a core row, itself included.")
    ] = 5,
    where: shared.Where = None,
    param: shared.Params = None,
    threads: shared.Threads = None,
    cache: shared.Cache = None,
    scheduler: shared.Scheduler = None,
    output: shared.Output = None,
    format: shared.Format = None,
) -> None:
    """Cluster the rows by density, with scikit-learn's labels. Noise is -1."""
    import pyarrow as pa

    require_named_columns("dbscan", output, format)
    params, started = shared.parameters(param, where), time.perf_counter()
    with open_for_queries(index, scheduler, cache)[0] as opened, result_writer(output, format) as write:
        ids, labels = opened.dbscan(
            eps, min_samples, where=where, params=params, threads=threads, progress=True
        )
        write_with_keys(write, opened, pa.table({"id": ids, "label": labels}), key="id")
    say(
        f"{counted(int(labels.max(initial=-1)) + 1, 'cluster')} and {int((labels < 0).sum()):,} noise in "
        f"{counted(len(ids), 'row')}; in {duration(time.perf_counter() - started)}"
    )
