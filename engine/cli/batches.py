"""Runs a stream of queries in batches whose hits fit in memory, and adds up what they read."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from engine.attributes.buffers import arrow_integers
from engine.cli.terminal import byte_size, counted, duration, scan_share
from engine.errors import ResultTooLargeError
from engine.formats import Source
from engine.info import Info
from engine.metrics import check_rows
from engine.pager.report import TotalIO
from engine.results import RadiusResult, SearchResult

HITS_AT_ONCE = 1 << 20
_FIRST_RADIUS_BATCH = 16
_PAGE_KINDS = ("node", "sketch", "leaf", "other")

Result = SearchResult | RadiusResult


def _with_kept(hits: pa.Table, kept: pa.Table, owners: np.ndarray) -> pa.Table:
    """With each hit's row of the queries' columns. One whose name is taken gets `query_` before it."""
    for name, column in zip(kept.column_names, kept.take(arrow_integers(owners)).columns, strict=True):
        while name.lower() in map(str.lower, hits.column_names):
            name = f"query_{name}"
        hits = hits.append_column(name, column)
    return hits


class Batches:
    """One pass of `search` over some queries.

    Parameters
    ----------
    k
        The most hits that a query can have, or None if only searching will tell.
    device
        The counter to ask for bytes read from the device, if the searches run in this process.
    """

    def __init__(
        self, search: Callable[[Any], Result], metric: str, k: int | None, device: TotalIO | None
    ) -> None:
        self._search, self._metric, self._k, self._device = search, metric, k, device
        self._size = max(1, HITS_AT_ONCE // k) if k else _FIRST_RADIUS_BATCH
        self.queries = self._hits = self._unproven = self._disk_accesses = self._misses = 0
        self._seconds = self._percentages = self._expected_loss = 0.0
        self._pages = dict.fromkeys(_PAGE_KINDS, 0)
        self._device_bytes: int | None = None

    def tables(
        self,
        source: Source,
        prepare: Callable[[np.ndarray], None],
        write_reads: Callable[[pa.Table], None] | None,
    ) -> Iterator[pa.Table]:
        """The hits, with queries numbered as in the input. `prepare` gets the first query, untimed.

        Queries that have ids are stored rows, and `search` gets those ids. Their attributes are copied.
        """
        for chunk in source.chunks():
            # Checked here, since a search would count rows from the start of its batch.
            check_rows(chunk.vectors, self._metric, chunk.row_numbers)
            queries = chunk.vectors if chunk.ids is None else chunk.ids
            if len(queries) and not self.queries:
                prepare(queries[:1])
            start = 0
            while True:
                result = self._next(queries[start:])
                if write_reads:
                    numbers = arrow_integers(chunk.row_numbers[start : start + len(result.counts)])
                    write_reads(result.io.to_arrow().set_column(0, "query", numbers))
                owners = np.repeat(np.arange(start, start := start + len(result.counts)), result.counts)
                table = result.to_arrow().set_column(0, "query", arrow_integers(chunk.row_numbers[owners]))
                yield table if chunk.attributes is None else _with_kept(table, chunk.attributes, owners)
                if start == len(chunk.vectors):
                    break

    def _next(self, rows: np.ndarray) -> Result:
        """Search as many of the rows as make a batch."""
        while True:
            batch = rows[: self._size]
            if self._device:
                self._device.reset()
            started = time.perf_counter()
            try:
                result = self._search(batch)
            except ResultTooLargeError:
                if len(batch) <= 1:
                    raise
                self._size = max(1, len(batch) // 8)
                continue
            self._seconds += time.perf_counter() - started
            self._count(result)
            if self._k is None and len(batch):
                self._size = max(1, min(4 * self._size, len(batch) * HITS_AT_ONCE // (len(result.ids) + 1)))
            return result

    def _count(self, result: Result) -> None:
        if self._device and (read := self._device.device_bytes) is not None:
            self._device_bytes = (self._device_bytes or 0) + read
        self.queries += len(result.counts)
        self._hits += int(result.counts.sum())
        self._unproven += int((~result.exact).sum())
        self._expected_loss += len(result.counts) * (1 - (result.recall or 1))
        self._disk_accesses += result.io.disk_accesses
        self._misses += int(result.io.cache_misses.sum())
        self._percentages += float(result.io.retrieval_percentage.sum())
        for kind in _PAGE_KINDS:
            self._pages[kind] += int(getattr(result.io, f"{kind}_pages").sum())

    def summary(self, info: Info) -> Iterator[str]:
        proof = f"{self._unproven:,} not proven exact" if self._unproven else "exact"
        if self._expected_loss:
            proof += f", at an estimated recall of {1 - self._expected_loss / self.queries:.3f}"
        queries = counted(self.queries, "query", "queries")
        yield f"{queries}, {counted(self._hits, 'hit')}, {proof}, in {duration(self._seconds)}"
        if not self.queries:
            return
        kinds = ", ".join(f"{pages / self.queries:,.1f} {kind}" for kind, pages in self._pages.items())
        yield (
            f"Per query: {sum(self._pages.values()) / self.queries:,.1f} pages ({kinds}), "
            f"{self._percentages / self.queries:.3g}% of rows retrieved, "
            f"{scan_share(sum(self._pages.values()) / self.queries, info)}"
        )
        device = (
            "" if self._device_bytes is None else f", {byte_size(self._device_bytes)} read from the device"
        )
        accesses = counted(self._disk_accesses, "disk access", "disk accesses")
        yield f"In all: {accesses}, {counted(self._misses, 'cache miss', 'cache misses')}{device}"
