"""Opening and checking an index that exists."""

import os
from collections.abc import Callable

from engine import catalog
from engine.index import Index
from engine.metrics.compiling import function_of
from engine.planning.audit import search_problems


def open(
    path: str | os.PathLike[str],
    writable: bool = False,
    *,
    memory: int | str = "1GB",
    timeout: float = 10.0,
    on_damage: Callable[[str], None] | None = None,
    cache: int | str | None = None,
    metric: Callable[..., float] | None = None,
) -> Index:
    """Open an index. This costs the same at any size.

    Parameters
    ----------
    writable
        Allow changes. Other writers are held off only while one is being made.
    memory
        The private memory that writing or merging a segment may use.
    timeout
        Seconds to wait for another writer before `IndexBusyError`.
    on_damage
        For salvage through `Index.chunks`: whatever cannot be read is described to it and left out.
        Such a handle answers no query.
    cache
        Keep at most this many bytes of pages in the process. By default the system decides.
    metric
        The function that the index was built with, if any. Without it, rows can only be read out.
    """
    return Index(path, writable, memory, timeout, on_damage, cache, metric)


def verify(path: str | os.PathLike[str], *, metric: Callable[..., float] | None = None) -> catalog.Report:
    """Read a whole index and check every checksum and invariant. Damage is reported, never raised.

    A lack of memory, descriptors or permission is no damage, and raises `OSError`. Where the metric is a
    function, the tree and the sketches are checked only if it is given.
    """
    return catalog.verify(path, search_problems, function_of(metric))
