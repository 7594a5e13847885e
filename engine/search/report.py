"""The I/O counter's figures, as users read them."""

from pathlib import Path

import numpy as np

from engine.kernels.compiler import EntryPoint
from engine.kernels.spans import Longs, add_atomically
from engine.search.state import (
    COUNTERS,
    DISK_ACCESSES,
    HITS,
    LEAF_PAGES,
    LEAF_ROWS,
    NODE_PAGES,
    OTHER_PAGES,
    SKETCH_PAGES,
)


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
        """For the whole call: the distinct pages of each chunk of the batch, summed."""
        return int(self.counters[:, DISK_ACCESSES].sum())

    def __repr__(self) -> str:
        if not len(self.counters):
            return "QueryIO(no queries)"
        return (
            f"QueryIO(per query: {self.pages.mean():,.1f} pages, "
            f"{self.retrieval_percentage.mean():.3g}% of rows retrieved; "
            f"{self.disk_accesses:,} disk accesses in all)"
        )


@EntryPoint
def _add_other_pages(totals: Longs, counters: Longs, pages: Longs, disk_accesses: int) -> None:
    all_pages = 0
    for query in range(len(pages)):
        counters[query * COUNTERS + OTHER_PAGES] += pages[query]
        all_pages += pages[query]
    if len(pages):
        counters[DISK_ACCESSES] += disk_accesses
    add_atomically(totals, OTHER_PAGES, all_pages)
    add_atomically(totals, DISK_ACCESSES, disk_accesses)


def _process_device_bytes() -> int | None:
    try:
        lines = Path("/proc/self/io").read_text().splitlines()
    except OSError:
        return None
    return int(dict(line.split(": ") for line in lines)["read_bytes"])


class TotalIO:
    """What an open index has read since it was opened or `reset`. Compiled code adds to it atomically."""

    def __init__(self) -> None:
        self.totals = np.zeros(COUNTERS, np.int64)
        """As a query's counters, except that the first counts queries."""
        self.stored_rows = 0
        self.reset()

    def reset(self) -> None:
        self.totals[:] = 0
        self._device_bytes_before = _process_device_bytes()

    def add(self, counters: np.ndarray, other_pages: np.ndarray, disk_accesses: int) -> None:
        """Count, here and in the queries' own counters, what each of them read after its search."""
        _add_other_pages.compiled(self.totals, counters, other_pages, disk_accesses)

    @property
    def queries(self) -> int:
        return int(self.totals[HITS])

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
    def retrieval_percentage(self) -> float:
        """The mean over the queries."""
        return 100 * int(self.totals[LEAF_ROWS]) / max(self.queries * self.stored_rows, 1)

    @property
    def device_bytes(self) -> int | None:
        """Bytes that the whole process has really read from devices. None where the OS does not tell."""
        now = _process_device_bytes()
        if now is None or self._device_bytes_before is None:
            return None
        return max(now - self._device_bytes_before, 0)  # a forked child's count starts again

    def __repr__(self) -> str:
        return (
            f"TotalIO(queries={self.queries}, pages={self.pages}, disk_accesses={self.disk_accesses}, "
            f"device_bytes={self.device_bytes})"
        )
