"""The I/O counter's figures, as users read them."""

from typing import TYPE_CHECKING

import numpy as np

from engine.kernels.compiler import EntryPoint, kernel
from engine.kernels.scalars import quotient
from engine.kernels.spans import Longs, add_atomically
from engine.pager.counter import (
    CACHE_MISSES,
    DISK_ACCESSES,
    IO_COUNTERS,
    LEAF_PAGES,
    LEAF_ROWS,
    NODE_PAGES,
    OTHER_PAGES,
    SKETCH_PAGES,
)
from engine.system.process import device_bytes

if TYPE_CHECKING:
    import pyarrow as pa

QUERIES = IO_COUNTERS
"""The column that totals have beyond a query's."""


class QueryIO:
    """What a call read. Each attribute has one value per query, except `disk_accesses`.

    A page counts once for a query that needs it, whether it came from the device or from a cache.
    """

    def __init__(self, counters: np.ndarray, block_size: int, stored_rows: int) -> None:
        self.counters, self.block_size, self.stored_rows = counters, block_size, stored_rows

    @property
    def node_pages(self) -> np.ndarray:
        return self.counters[:, NODE_PAGES]

    @property
    def sketch_pages(self) -> np.ndarray:
        """Sketches, and the model that places the query among them."""
        return self.counters[:, SKETCH_PAGES]

    @property
    def leaf_pages(self) -> np.ndarray:
        return self.counters[:, LEAF_PAGES]

    @property
    def other_pages(self) -> np.ndarray:
        """Ids, keys and attributes."""
        return self.counters[:, OTHER_PAGES]

    @property
    def pages(self) -> np.ndarray:
        pages: np.ndarray = self.counters[:, NODE_PAGES : OTHER_PAGES + 1].sum(axis=1)
        return pages

    @property
    def bytes(self) -> np.ndarray:
        """The size of `pages`."""
        return np.asarray(self.pages * self.block_size)

    @property
    def retrieval_percentage(self) -> np.ndarray:
        """100 × the rows in the leaves read / all rows stored."""
        return np.asarray(100 * self.counters[:, LEAF_ROWS] / max(self.stored_rows, 1))

    @property
    def disk_accesses(self) -> int:
        """For the whole call: the sum of `pages`, but pages that its queries read together count once."""
        return int(self.counters[:, DISK_ACCESSES].sum())

    @property
    def cache_misses(self) -> np.ndarray:
        """Those of `pages` that had to be fetched. A page that queries share counts for the first."""
        return self.counters[:, CACHE_MISSES]

    def to_arrow(self) -> pa.Table:
        """A row for each query: its number, and every attribute that has a value for each."""
        import pyarrow as pa

        names = ("pages", "node_pages", "sketch_pages", "leaf_pages", "other_pages", "bytes")
        columns = {name: getattr(self, name) for name in (*names, "retrieval_percentage", "cache_misses")}
        return pa.table({"query": np.arange(len(self.counters))} | columns)

    def __repr__(self) -> str:
        if not len(self.counters):
            return "QueryIO(no queries)"
        return (
            f"QueryIO(per query: {self.pages.mean():,.1f} pages, "
            f"{self.retrieval_percentage.mean():.3g}% of rows retrieved; "
            f"{self.disk_accesses:,} disk accesses in all)"
        )


@kernel
def add_to_totals(totals: Longs, counters: Longs, width: int, queries: int) -> None:
    """Add rows of `width` counters, from any thread."""
    for column in range(IO_COUNTERS):
        total = 0
        for at in range(column, len(counters), width):
            total += counters[at]
        if total:
            add_atomically(totals, column, total)
    add_atomically(totals, QUERIES, queries)


@EntryPoint
def _add(totals: Longs, counters: Longs, width: int, more: Longs) -> None:
    if not len(more) and len(counters):
        add_to_totals(totals, counters, width, quotient(len(counters), width))
        return
    for row in range(quotient(len(more), IO_COUNTERS)):
        for column in range(IO_COUNTERS):
            counters[row * width + column] += more[row * IO_COUNTERS + column]
    add_to_totals(totals, more, IO_COUNTERS, 0)


class TotalIO:
    """What an open index has read since it was opened or `reset`. Compiled code adds to it atomically."""

    def __init__(self) -> None:
        self.totals = np.zeros(IO_COUNTERS + 1, np.int64)
        self.stored_rows = 0
        self.reset()

    def reset(self) -> None:
        self.totals[:] = 0
        self._device_bytes_before = device_bytes()

    def add_queries(self, counters: np.ndarray) -> None:
        _add.compiled(self.totals, counters, counters.shape[1], b"")

    def add_reads(self, counters: np.ndarray, more: np.ndarray) -> None:
        """Count rows of IO_COUNTERS for the first queries, which are counted already, and for the totals."""
        _add.compiled(self.totals, counters, counters.shape[1], more)

    @property
    def queries(self) -> int:
        return int(self.totals[QUERIES])

    @property
    def node_pages(self) -> int:
        return int(self.totals[NODE_PAGES])

    @property
    def sketch_pages(self) -> int:
        return int(self.totals[SKETCH_PAGES])

    @property
    def leaf_pages(self) -> int:
        return int(self.totals[LEAF_PAGES])

    @property
    def other_pages(self) -> int:
        return int(self.totals[OTHER_PAGES])

    @property
    def pages(self) -> int:
        return int(self.totals[NODE_PAGES : OTHER_PAGES + 1].sum())

    @property
    def disk_accesses(self) -> int:
        return int(self.totals[DISK_ACCESSES])

    @property
    def cache_misses(self) -> int:
        return int(self.totals[CACHE_MISSES])

    @property
    def retrieval_percentage(self) -> float:
        """The mean over the queries."""
        return 100 * int(self.totals[LEAF_ROWS]) / max(self.queries * self.stored_rows, 1)

    @property
    def device_bytes(self) -> int | None:
        """Bytes that the whole process has really read from devices. None where the OS does not tell."""
        now = device_bytes()
        if now is None or self._device_bytes_before is None:
            return None
        return max(now - self._device_bytes_before, 0)  # a forked child's count starts again

    def __repr__(self) -> str:
        return (
            f"TotalIO(queries={self.queries}, pages={self.pages}, disk_accesses={self.disk_accesses}, "
            f"cache_misses={self.cache_misses}, device_bytes={self.device_bytes})"
        )
