"""Opens an index of either kind: ordinary, or in shards on a cluster."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import engine
from engine.cli.metrics import FUNCTION
from engine.errors import InvalidInputError, NotAnIndexError

if TYPE_CHECKING:
    from engine.distributed import ShardedIndex


def open_index(path: Path, **options: Any) -> engine.Index:
    """An ordinary index. `options` are those of `engine.open`."""
    try:
        return engine.open(path, metric=FUNCTION.get(), **options)
    except NotAnIndexError:
        if not engine.distributed.is_sharded(path):
            raise
        raise InvalidInputError(
            f"{path} is in shards, which only verify, info without --plot, and the commands that take "
            "--scheduler can read."
        ) from None


def open_for_queries(
    path: Path, scheduler: str | None, cache: str | None
) -> tuple[engine.Index | ShardedIndex, Any]:
    """The index, and the layout of the table that it was built from."""
    if scheduler is None:
        index = open_index(path, cache=cache)
        return index, index.snapshot.layout
    sharded = engine.distributed.open(path, client=scheduler, cache=cache)
    return sharded, sharded.layout
