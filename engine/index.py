"""The handle that users hold."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from engine import listing
from engine.arguments import one_of, parse_memory, parse_size, switch, whole_number
from engine.catalog import Snapshot, Store
from engine.catalog.groups import Grouper
from engine.catalog.intake import open_additions
from engine.errors import ClosedIndexError, InvalidInputError
from engine.formats import Chunk, Source
from engine.formats.labels import as_ids
from engine.info import Explanation, Info, describe, explanation
from engine.jobs.clustering import Clustering, Job, Tasks
from engine.jobs.members import Members
from engine.jobs.methods import WholeJobs
from engine.metrics.compiling import function_of
from engine.pager.cache import Cache
from engine.pager.report import TotalIO
from engine.pairs import Pairs, cross_join, graph_pieces, require_one_condition, self_join, whole_graph
from engine.planning.radius import within
from engine.planning.request import Request, checked_limit, checked_limits, checked_recall, nearest_request
from engine.progress import OnProgress, reporting
from engine.querying import Lasting, Querier, frozen
from engine.recall.lessons import Lessons
from engine.recall.searches import as_learnt
from engine.results import GraphResult, RadiusResult, SearchResult
from engine.search.finding.strategies import STRATEGIES
from engine.search.task import COUNT, HITS, WITHIN
from engine.threads import thread_count

if TYPE_CHECKING:
    import pyarrow as pa

Params = Mapping[str, Any] | None


class Index(WholeJobs):
    """An open index. Get one from `engine.open`, `engine.build` or `engine.create`.

    It can be shared by threads, used after a fork, and pickled, which reopens the latest commit.
    It sees the commit that it opened until `refresh` is called or it makes a change itself.

    Attributes
    ----------
    io : TotalIO
        What has been read since opening, or since `io.reset()`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        writable: bool = False,
        memory: int | str = "1GB",
        timeout: float = 10.0,
        on_damage: Callable[[str], None] | None = None,
        cache: Cache | int | str | None = None,
        metric: Any = None,
    ) -> None:
        if not isinstance(cache, Cache | None):
            cache = Cache(parse_size(cache, "cache"))
        function = function_of(metric)
        self._arguments = (writable, memory, timeout, None, cache and cache.size, function)
        self._store = Store(
            path,
            writable=switch(writable, "writable"),
            memory=parse_memory(memory),
            timeout=timeout,
            on_damage=on_damage,
            cache=cache,
            function=function,
        )
        self._memory = parse_memory(memory)
        self._on_damage = on_damage
        self._latest_querier: Querier | None = None
        self._lasting = Lasting(Grouper(), {}, Lessons())
        self.io = TotalIO()

    @property
    def path(self) -> Path:
        return self._store.path

    @property
    def snapshot(self) -> Snapshot:
        """The catalog's view of what this thread sees. For the engine's own modules; it may change."""
        return self._store.snapshot

    @property
    def info(self) -> Info:
        return describe(self.snapshot)

    def __len__(self) -> int:
        return self.snapshot.rows

    def __contains__(self, key_or_id: object) -> bool:
        return listing.holds(self._queried(), key_or_id)

    def _queried(self) -> Snapshot:
        """The snapshot, for anything but reading all rows out."""
        if self._on_damage is not None:
            raise InvalidInputError(
                "A handle opened with on_damage= may lack rows or deletions, so it answers no query. "
                "Read the rows out with chunks() and build a new index, or open it without on_damage=."
            )
        return self._store.snapshot

    def _querier(self) -> Querier:
        snapshot, querier = self._store.snapshot, self._latest_querier
        if querier is None or querier.snapshot is not snapshot:
            querier = self._latest_querier = Querier(self._queried(), self.io, self._lasting)
        return querier

    def search(
        self,
        queries: Any,
        k: int = 10,
        *,
        max_distance: float | None = None,
        where: str | None = None,
        params: Params = None,
        allow: Any = None,
        group_by: str | None = None,
        recall: float | None = None,
        strategy: str = "auto",
        max_pages: int | None = None,
        eps: float = 0.0,
        threads: int | None = None,
    ) -> SearchResult:
        """The k nearest rows of each query, ordered by (distance, id).

        Parameters
        ----------
        queries
            (m, d) rows, a table or a file; or one (d,) row, which counts as m = 1.
        max_distance
            Leave out rows farther than this.
        where, params
            A SQL condition on attributes, `id` and `key`, such as `"year >= $first"`; and the value of each
            $name in it, such as `{"first": 1990}`.
        allow
            Return only these ids.
        group_by
            An attribute. Return the best hit of each of the k nearest groups of rows that share its value.
        recall
            Return at least this share of the true hits, as a mean over queries, with 95% confidence. The
            handle answers some queries exactly, and learns from them how far the others must go.
        strategy
            "auto" may share work among the queries. "best-first", "mds", "ads" and "ods" run each
            alone, with reproducible page counts. All give the same answer.
        max_pages
            Read at most this many pages per query. Distances are true, but nearer rows may be missed.
        eps
            Accept a k-th distance of up to d + eps·|d|, where d is the true one.
        threads
            None for every core.
        """
        params = params if params is None else frozen(params)
        options = (type(k), False, where, params, group_by, recall, k, max_distance, strategy, max_pages, eps)
        return self._querier().search(queries, options, allow, threads)

    def search_like(
        self,
        ids: Any = None,
        k: int = 10,
        *,
        keys: Any = None,
        max_distance: float | None = None,
        where: str | None = None,
        params: Params = None,
        allow: Any = None,
        group_by: str | None = None,
        recall: float | None = None,
        strategy: str = "auto",
        max_pages: int | None = None,
        eps: float = 0.0,
        threads: int | None = None,
    ) -> SearchResult:
        """`search` with stored rows as the queries, by id or key. No row is a hit of its own."""
        querier = self._querier()
        own = listing.named_ids("search_like", ids, keys, querier.snapshot.ids_of)
        options = (
            type(k),
            True,
            where,
            frozen(params),
            group_by,
            recall,
            k,
            max_distance,
            strategy,
            max_pages,
            eps,
        )
        return querier.search(querier.snapshot.get(own), options, allow, threads, own)

    def search_radius(
        self,
        queries: Any,
        radius: Any,
        *,
        where: str | None = None,
        params: Params = None,
        allow: Any = None,
        strategy: str = "auto",
        threads: int | None = None,
    ) -> RadiusResult:
        """Every row at most `radius` from each query: one number, or one per query."""
        querier = self._querier()
        rows, limits = self._rows_and_limits(querier, queries, radius)
        request = Request(WITHIN, strategy=one_of(strategy, "strategy", STRATEGIES))
        plan = querier.plan(request, where, allow, params=params)
        distances, ids, places, counters = within(
            plan, rows, limits, threads, with_places=querier.has_columns
        )
        return querier.with_columns(RadiusResult(distances, ids, counters, querier.origin), places)

    def count_radius(
        self,
        queries: Any,
        radius: Any,
        *,
        where: str | None = None,
        params: Params = None,
        allow: Any = None,
        threads: int | None = None,
    ) -> np.ndarray:
        """How many rows `search_radius` would return for each query, in bounded memory."""
        querier = self._querier()
        rows, limits = self._rows_and_limits(querier, queries, radius)
        plan = querier.plan(Request(COUNT), where, allow, params=params)
        return plan.count(rows, limits, threads)[:, HITS].copy()

    @staticmethod
    def _rows_and_limits(querier: Querier, queries: Any, radius: Any) -> tuple[np.ndarray, np.ndarray]:
        rows = querier.checked(queries)
        return rows, checked_limits(radius, "radius", querier.snapshot.settings.metric, len(rows))

    @staticmethod
    def _one_row(querier: Querier, query: Any) -> np.ndarray:
        rows = querier.checked(query)
        if len(rows) != 1:
            raise InvalidInputError(f"this takes one query, not {len(rows)}")
        return rows.copy()

    def nearest(
        self, query: Any, *, where: str | None = None, params: Params = None, allow: Any = None
    ) -> Iterator[tuple[float, int]]:
        """Every row as (distance, id), nearest first, found as they are asked for."""
        querier = self._querier()
        allow = None if allow is None else as_ids(allow, "allow")
        querier.snapshot.select(where, allow, params)  # a bad filter fails here, not at the first hit
        return querier.nearest(self._one_row(querier, query), where, allow, frozen(params))

    def join(
        self,
        radius: float,
        other: Index | None = None,
        *,
        where: str | None = None,
        params: Params = None,
        other_where: str | None = None,
        other_params: Params = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Iterator[Pairs]:
        """All pairs at most `radius` apart, as arrays (left ids, right ids, distances), a chunk at a time.

        Left ids are this index's, and right ids the other's. Without `other`, each pair of this
        index's rows comes once, the lesser id on the left. Chunks are in no particular order.
        Indexes that were built from tables have their coordinates matched by name.
        Both rows of a pair must pass `where`, unless the other index's have `other_where` instead.
        With `recall`, at least that share of the pairs comes back, as judged by a sample of the rows.
        """
        querier = self._querier()
        radius = checked_limit(radius, "radius", querier.snapshot.settings.metric)
        threads, share = thread_count(threads), checked_recall(recall)
        querier.snapshot.select(where, None, params)  # a bad filter fails here, not at the first pair
        ours, theirs = (where, frozen(params)), (other_where, frozen(other_params))
        has_other_condition = theirs != (None, None)
        if other is None:
            require_one_condition(other_where, other_params)
            return self_join(querier, radius, threads, *ours, share)
        if not isinstance(other, Index):
            raise InvalidInputError(
                f"other must be an open index, not {type(other).__name__}: use engine.open"
            )
        return cross_join(
            querier, other._querier(), radius, threads, (ours, theirs if has_other_condition else ours), share
        )

    def knn_graph(self, k: int, *, recall: float | None = None, threads: int | None = None) -> GraphResult:
        """The k nearest other rows of every row, in order of id. `recall` is as in `search`."""
        return whole_graph(self._querier(), whole_number(k, "k"), threads, checked_recall(recall))

    def knn_graph_chunks(
        self, k: int, *, recall: float | None = None, threads: int | None = None
    ) -> Iterator[GraphResult]:
        """The same graph in pieces, in bounded memory and no particular order."""
        querier = self._querier()
        return map(
            querier.with_columns, graph_pieces(querier, whole_number(k, "k"), threads, checked_recall(recall))
        )

    def _clustered(
        self,
        radius: float,
        min_samples: int,
        recall: float,
        where: str | None,
        params: Any,
        threads: int | None,
        report: OnProgress | None,
    ) -> Clustering:
        members = Members(self._querier(), where, params)
        return Job([lambda: members], radius, min_samples, threads, report, recall=recall).run(Tasks())

    def explain(
        self,
        query: Any,
        k: int = 10,
        *,
        radius: float | None = None,
        where: str | None = None,
        params: Params = None,
        recall: float | None = None,
        strategy: str = "auto",
        max_pages: int | None = None,
    ) -> Explanation:
        """Run one query, and report the rows and pages that each level of the cascade removed.

        With `recall`, it goes as far as this handle's single queries do by now, and teaches it nothing.
        """
        querier = self._querier()
        request = nearest_request(querier.snapshot.settings.metric, k, radius, strategy, max_pages, 0.0)
        share, note = checked_recall(recall, request), ""
        if share < 1 and radius is not None:
            raise InvalidInputError("A radius search is always exact: give only one of radius and recall.")
        plan = querier.plan(
            request if radius is None else replace(request, goal=WITHIN), where, params=params
        )
        if share < 1:
            plan, note = as_learnt(querier.stated(plan, share, where))
        counters, touched = plan.pages_touched(self._one_row(querier, query))
        return explanation(plan.segments, touched, querier.origin.io(counters), note)

    def count(self, where: str | None = None, *, params: Params = None) -> int:
        """How many rows pass a condition. No vector is read."""
        return sum(self._queried().select(where, None, params).counts)

    def select(
        self, where: str | None = None, *, params: Params = None, limit: int | None = None
    ) -> pa.Table:
        """The id, key and attributes of the rows that pass a condition, in order of id. No vector is read."""
        snapshot = self._queried()
        return listing.select(snapshot, snapshot.select(where, None, params), limit)

    def get(self, ids: Any) -> np.ndarray:
        """The stored rows, bit for bit. An unknown id is an error."""
        return self._queried().get(ids)

    def attributes(self, ids: Any) -> pa.Table:
        """The attributes of these ids, a row for each."""
        return self._queried().attributes(ids)

    def keys_of(self, ids: Any) -> np.ndarray:
        """The keys of these ids, as an array of Python strings."""
        keys: np.ndarray = np.array(self._queried().keys_of(ids).to_pylist(), object)
        return keys

    def ids_of(self, keys: Any) -> np.ndarray:
        """The ids of these keys. An unknown key is an error."""
        return self._queried().ids_of(keys)

    def chunks(self, where: str | None = None, *, params: Params = None) -> Iterator[Chunk]:
        """The rows, with their ids, keys and attributes, in bounded memory and no particular order.

        With `where`, only those that pass; and a chunk's vectors are read when they are first used.
        """
        if where is None and not params:
            return self.snapshot.chunks(self._on_damage)
        snapshot = self._queried()
        return snapshot.chunks(selection=snapshot.select(where, None, params))

    def clusters(self) -> pa.Table:
        """Every row's `id`, ascending, and its top-level `cluster`, or null if it is in none."""
        return listing.clusters_of(self._queried())

    def evict(self) -> None:
        """Drop the index from the caches, so that the next query reads from the device.

        Pages that another handle or process has mapped stay cached.
        """
        snapshot = self.snapshot
        for pages in (*(part.segment.pages for part in snapshot.stored), *snapshot.column_pages):
            pages.evict()

    def add(
        self,
        vectors: Any,
        ids: Any = None,
        keys: Any = None,
        attributes: Any = None,
        *,
        columns: Any = None,
        missing: str = "error",
    ) -> np.ndarray:
        """Add rows, durably, and return their ids. An id or key that exists is an error.

        The arguments are those of `engine.build`. A table is read with the build's columns by default.
        """
        source = open_additions(self.snapshot, vectors, self._memory, ids, keys, attributes, columns, missing)
        return self.put(source)

    def upsert(
        self,
        vectors: Any,
        ids: Any = None,
        keys: Any = None,
        attributes: Any = None,
        *,
        columns: Any = None,
        missing: str = "error",
    ) -> np.ndarray:
        """Add or replace rows by id or key, and return their ids. Attributes that are not given are kept."""
        source = open_additions(self.snapshot, vectors, self._memory, ids, keys, attributes, columns, missing)
        return self.put(source, replace=True)

    def put(self, source: Source, replace: bool = False) -> np.ndarray:
        """`add`, or `upsert` if `replace`, for an input opened with `open_additions`."""
        self._latest_querier = None
        return self._store.upsert(source) if replace else self._store.add(source)

    def delete(
        self, ids: Any = None, *, keys: Any = None, where: str | None = None, params: Params = None
    ) -> int:
        """Delete rows by id, key or condition, and return how many. Unknown ones are ignored."""
        self._latest_querier = None
        return self._store.delete(ids, keys, where, params)

    def update(
        self,
        ids: Any = None,
        *,
        keys: Any = None,
        where: str | None = None,
        params: Params = None,
        attributes: Any,
    ) -> int:
        """Change attributes of rows named by id, key or condition, and return how many rows.

        `attributes` has a value for each row (with `where`, in order of id), or one for all. A new name
        adds a column. No vector is rewritten. An unknown id or key is an error.
        """
        self._latest_querier = None
        return self._store.update(ids, keys, where, params, attributes)

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """Commit this thread's changes in the block together, or none of them if it raises."""
        try:
            with self._store.transaction():
                yield self
        finally:
            self._latest_querier = None

    def compact(self, progress: OnProgress | bool | None = None) -> None:
        """Rewrite the index as one segment, and erase whatever was deleted or replaced."""
        self._latest_querier = None
        with reporting(progress) as report:
            self._store.compact(report)

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy this handle's commit to a new path, or atomically over an earlier backup. No writer waits."""
        self._store.backup(path)

    def refresh(self) -> bool:
        """Move to the latest commit, and return whether that is another."""
        if moved := self._store.refresh():
            self._latest_querier = None
        return moved

    def close(self) -> None:
        """Let go of the files. Results stay usable, and queries under way finish."""
        self._store.close()
        self._latest_querier, self._lasting = None, Lasting(Grouper(), {}, Lessons())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.path, *self._arguments)

    def __repr__(self) -> str:
        try:
            info = self.info
        except ClosedIndexError:
            return f"<closed nearpage index {str(self.path)!r}>"
        return (
            f"<nearpage index {str(self.path)!r}: {info.rows:,} × {info.dimensions} {info.dtype}, "
            f"{info.metric}, {info.tree}>"
        )

    def _repr_html_(self) -> str | None:
        try:
            return self.info._repr_html_()
        except ClosedIndexError:
            return None
