"""Commands that find rows by a condition alone: count and select."""

from __future__ import annotations

from typing import Annotated

from typer import Option

import engine
from engine.cli import options as shared
from engine.cli.opening import open_for_queries
from engine.cli.output import require_named_columns, result_writer
from engine.cli.terminal import counted, say


def count(
    index: shared.IndexPath,
    where: shared.Where = None,
    param: shared.Params = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """Count the rows that pass a condition."""
    params = shared.parameters(param, where)
    with open_for_queries(index, scheduler, None)[0] as opened:
        print(opened.count(where, params=params))


def select(
    index: shared.IndexPath,
    where: shared.Where = None,
    param: shared.Params = None,
    limit: Annotated[int | None, Option(min=0, metavar="N", help="Only the first so many.")] = None,
    scheduler: shared.Scheduler = None,
    output: shared.Output = None,
    format: shared.Format = None,
) -> None:
    """List the id, key and attributes of the rows that pass a condition, in order of id."""
    from engine.listing import selected_pieces

    params, rows = shared.parameters(param, where), 0
    require_named_columns("select", output, format)
    with open_for_queries(index, scheduler, None)[0] as opened, result_writer(output, format) as write:
        if isinstance(opened, engine.Index):
            pieces = selected_pieces(opened.snapshot, opened.snapshot.select(where, None, params), limit)
        else:
            pieces = iter([opened.select(where, params=params, limit=limit)])
        for piece in pieces:
            write(piece)
            rows += len(piece)
    say(f"Selected {counted(rows, 'row')}")
