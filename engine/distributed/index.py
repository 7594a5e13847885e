"""The handle of a sharded index."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from engine import listing
from engine.arguments import parse_size, whole_number
from engine.distributed import jobs, merging, shards
from engine.distributed.cluster import Cluster, homes
from engine.distributed.folder import Shard, read_manifest
from engine.distributed.merging import Answer
from engine.distributed.recall import ShardedAsking
from engine.distributed.shards import ShardedInfo
from engine.errors import ClosedIndexError, InvalidInputError
from engine.formats import read_queries
from engine.formats.columns import Layout
from engine.formats.labels import as_ids, as_keys
from engine.index import Params
from engine.jobs.clustering import Clustering
from engine.jobs.methods import WholeJobs
from engine.metrics import check_rows
from engine.pager.report import TotalIO
from engine.pairs import Pairs, in_order_of_id, require_one_condition
from engine.planning.plan import MOST_HITS, too_large
from engine.planning.request import (
    Effort,
    Request,
    checked_limit,
    checked_limits,
    checked_recall,
    nearest_request,
)
from engine.progress import OnProgress
from engine.querying import frozen
from engine.recall import lessons
from engine.recall.own_rows import ROWS_PER_SAMPLED
from engine.recall.plans import LEAST_ROWS
from engine.results import GraphResult, Origin, RadiusResult, SearchResult
from engine.search.task import HITS, NEAREST, UNPROVEN
from engine.sketch.model import PRINCIPAL, SKETCHES
from engine.threads import thread_count

if TYPE_CHECKING:
    import pyarrow as pa


# A block of queries is one message, and the shards' hits for it meet in one worker's memory.
_BLOCK_BYTES = 4 << 20
_BLOCK_HITS = 1 << 22
# With fewer queries, a task's overhead outweighs a second thread.
_LEAST_BLOCK = 64
# Of a graph at a stated recall. They pass through the client.
_MOST_SAMPLED_ROWS = 4096
# Dask starts to spill at this share of a worker's memory limit, and later pauses and kills it.
_SAFE_MEMORY_SHARE = 0.6


class _ClusterIO(TotalIO):
    @property
    def device_bytes(self) -> None:
        """Unknown: the workers do the reading."""
        return None


@dataclass(frozen=True)
class _Version:
    """One build. A query sees only one, whatever another thread refreshes meanwhile."""

    shards: list[Shard]
    info: ShardedInfo
    layout: Layout | None

    @property
    def origin(self) -> Origin:
        return Origin(self.info.block_size, self.info.rows, self.info.metric)

    @property
    def may_gain(self) -> bool:
        """From a stated recall."""
        return self.info.sketch == SKETCHES[PRINCIPAL] and self.info.rows >= LEAST_ROWS * len(self.shards)

    def checked(self, queries: Any) -> np.ndarray:
        rows = read_queries(
            queries, dimensions=self.info.dimensions, layout=self.layout, metric=self.info.metric
        )
        check_rows(rows, self.info.metric)
        return rows

    def result[Result: SearchResult | RadiusResult](
        self, kind: type[Result], distances: np.ndarray, ids: np.ndarray, answer: Answer
    ) -> Result:
        result: Any = kind(distances, ids, answer.counters, self.origin)
        result.attach_columns(answer.columns, self.info.has_keys)
        return result  # type: ignore[no-any-return]


class ShardedIndex(WholeJobs):
    """An open sharded index, for reading. Get one from `open` or `build`. Threads can share it.

    Its methods take the arguments of `engine.Index`'s, and give the same answers. `threads` is for
    each task, and by default 1, since a worker runs a task on each of its threads.

    Attributes
    ----------
    io : TotalIO
        What all shards have read for this handle.
    notes : list of str
        After a build, how its input was read.
    """

    def __init__(self, path: str | os.PathLike[str], cluster: Cluster, cache: int | None = None) -> None:
        self.path = Path(os.path.abspath(path))
        self.io: TotalIO = _ClusterIO()
        self.notes: list[str] = []
        self._cluster, self._cache, self._lessons = cluster, cache, lessons.Lessons()
        self._open_version: _Version | None = self._latest()

    def _latest(self) -> _Version:
        listed = [replace(shard, cache=self._cache) for shard in read_manifest(self.path)]
        opened: list[shards.Opened] = self._on_each(listed, shards.describe)
        if self._cache is None:
            _warn_of_memory_limits(opened)
        info = shards.combine([each.info for each in opened])
        self.io.stored_rows = info.rows
        return _Version(listed, info, opened[0].layout)

    @property
    def _version(self) -> _Version:
        if (version := self._open_version) is None:
            raise ClosedIndexError(f"The index {self.path} has been closed. Open it again.")
        return version

    @property
    def info(self) -> ShardedInfo:
        return self._version.info

    @property
    def layout(self) -> Layout | None:
        """How the build read its table, for `engine.formats.open_queries`."""
        return self._version.layout

    def __len__(self) -> int:
        return self.info.rows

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
        """The k nearest rows of each query. The shards get equal parts of `max_pages`."""
        options: dict[str, Any] = {"k": k, "max_distance": max_distance, "max_pages": max_pages, "eps": eps}
        options |= {"where": where, "params": params, "group_by": group_by}
        options |= {"recall": recall, "strategy": strategy, "threads": threads}
        return self._search(self._version, queries, np.empty(0, np.int64), options, allow)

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
        options: dict[str, Any] = {"k": k, "max_distance": max_distance, "max_pages": max_pages, "eps": eps}
        options |= {"where": where, "params": params, "group_by": group_by}
        options |= {"recall": recall, "strategy": strategy, "threads": threads}
        version = self._version
        own = listing.named_ids("search_like", ids, keys, partial(self._ids_of, version))
        return self._search(version, self._get(version, own), own, options, allow)

    def _search(
        self, version: _Version, queries: Any, left_out: np.ndarray, options: dict[str, Any], allow: Any
    ) -> SearchResult:
        asked = (options[name] for name in ("k", "max_distance", "strategy", "max_pages", "eps"))
        request = nearest_request(version.info.metric, *asked)
        rows, k = version.checked(queries), request.k
        if max(len(rows), 1) * k > MOST_HITS:
            raise too_large(max(len(rows), 1) * k)
        max_pages = None if options["max_pages"] is None else request.max_pages // len(version.shards)
        options |= {"k": k, "max_pages": max_pages, "effort": None}
        if (recall := checked_recall(options["recall"], request)) < 1 and len(rows) and version.may_gain:
            asking = self._asking(version, request, rows, left_out, options, allow)
            kind = request, len(left_out) > 0, str(options["where"]), allow is None, str(options["group_by"])
            lessons.answer(
                asking, self._lessons.about(kind, version.info.rows, (version.shards[0].build,)), recall
            )
            self.io.add_queries((answer := asking.whole()).counters)
            return version.result(SearchResult, *merging.padded(answer, k), answer)
        answer = self._ask(version, shards.search, rows, left_out, options, allow)
        is_starved = ((answer.counters[:, HITS] == 0) & (answer.counters[:, UNPROVEN] > 0)).any()
        if (answer.is_refused or is_starved) and (max_pages or 0) < (least := answer.least_pages):
            raise InvalidInputError(
                f"max_pages is {request.max_pages}, and each of the {len(version.shards)} shards needs "
                f"{least} pages to reach a row: give at least {least * len(version.shards)}"
            )
        return version.result(SearchResult, *merging.padded(answer, k), answer)

    def _asking(
        self,
        version: _Version,
        request: Request,
        rows: np.ndarray,
        left_out: np.ndarray,
        options: dict[str, Any],
        allow: Any,
    ) -> ShardedAsking:
        allow, options = (
            allow if allow is None else as_ids(allow, "allow"),
            options | {"params": frozen(options["params"])},
        )

        def search(picks: np.ndarray, effort: Effort | None) -> Answer:
            own, asked = left_out[picks] if len(left_out) else left_out, options | {"effort": effort}
            return self._ask(version, shards.search, rows[picks], own, asked, allow, is_counted=False)

        def needs(picks: np.ndarray, limits: np.ndarray, ids: np.ndarray) -> list[Any]:
            task = partial(shards.needs, options=options)
            return self._on_each(version.shards, task, rows[picks], limits, ids, allow)

        return ShardedAsking(request, version.info, len(rows), search, needs)

    def _graph_effort(self, version: _Version, k: int, recall: float) -> Effort | None:
        if recall == 1 or not version.may_gain:
            return None
        count = min(version.info.rows // ROWS_PER_SAMPLED, _MOST_SAMPLED_ROWS, _BLOCK_HITS // k)
        drawn = self._on_each(version.shards, partial(shards.random_rows, share=count / version.info.rows))
        rows, own = map(np.concatenate, zip(*drawn, strict=True))
        options: dict[str, Any] = dict.fromkeys(
            ("max_distance", "max_pages", "where", "params", "group_by", "threads")
        )
        options |= {"k": k, "eps": 0.0, "strategy": "auto"}
        return lessons.judge(
            self._asking(version, Request(NEAREST, k), rows, own, options, None), recall, len(own)
        )[1]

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
        version = self._version
        options = {"where": where, "params": params, "strategy": strategy, "threads": threads}
        answer = self._ask_within(version, shards.search_radius, queries, radius, options, allow)
        return version.result(RadiusResult, answer.distances, answer.ids, answer)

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
        """How many rows `search_radius` would return for each query."""
        options = {"where": where, "params": params, "threads": threads}
        answer = self._ask_within(self._version, shards.count_radius, queries, radius, options, allow)
        return answer.counters[:, HITS].copy()

    def _ask_within(
        self,
        version: _Version,
        task: Callable[..., Answer],
        queries: Any,
        radius: Any,
        options: dict[str, Any],
        allow: Any,
    ) -> Answer:
        rows = version.checked(queries)
        limits = checked_limits(radius, "radius", version.info.metric, len(rows))
        return self._ask(version, task, rows, limits, options, allow)

    def _ask(
        self,
        version: _Version,
        task: Callable[..., Answer],
        rows: np.ndarray,
        limits: np.ndarray,
        options: dict[str, Any],
        allow: Any,
        is_counted: bool = True,
    ) -> Answer:
        """Send each block of queries to every shard, and have a worker merge their answers."""
        allow = None if allow is None else as_ids(allow, "allow")
        options = options | {"threads": 1 if options["threads"] is None else options["threads"]}
        options["params"] = frozen(options["params"])
        workers, count, k = self._cluster.workers(), len(version.shards), options.get("k")
        blocks = _block_count(rows, (k or 1) * count, -(-sum(workers.values()) // count))
        with self._cluster.job() as job:
            allowed, merged = None if allow is None else job.share(allow), []
            for number, cut in enumerate(pairwise(part * len(rows) // blocks for part in range(blocks + 1))):
                block: Any = (rows[slice(*cut)], limits[slice(*cut)])
                if len(block[0]) >= _LEAST_BLOCK:
                    block = job.share(block)
                near = homes(list(workers), count, number)
                answers = [
                    job.submit(partial(task, shard, options), block, allowed, near=home)
                    for shard, home in zip(version.shards, near, strict=True)
                ]
                merged.append(job.submit(partial(merging.merge, k, options.get("group_by")), *answers))
            arrived, hits = {}, 0
            for number, piece in job.as_completed(merged):
                arrived[number], hits = piece, hits + len(piece.ids)
                if hits > MOST_HITS:
                    raise too_large(hits)
        answer = merging.concatenate([arrived[number] for number in range(blocks)])
        if is_counted and not answer.is_refused:
            self.io.add_queries(answer.counters)
        return answer

    def _side(self, where: str | None = None, params: Any = None) -> jobs.Side:
        version = self._version
        row_bytes = version.info.dimensions * version.info.dtype.itemsize
        return jobs.Side(version.shards, row_bytes, where, frozen(params))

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
        return jobs.clustered(
            self._cluster, self._side(where, params), radius, min_samples, recall, threads, report
        )

    def join(
        self,
        radius: float,
        other: ShardedIndex | None = None,
        *,
        where: str | None = None,
        params: Params = None,
        other_where: str | None = None,
        other_params: Params = None,
        recall: float | None = None,
        threads: int | None = None,
    ) -> Iterator[Pairs]:
        """All pairs at most `radius` apart, a chunk at a time. `other` must be in shards too."""
        radius, left, right = (
            checked_limit(radius, "radius", self.info.metric),
            self._side(where, params),
            None,
        )
        self.count(where, params=params)  # a bad filter fails here, not at the first pair
        if other is None:
            require_one_condition(other_where, other_params)
        elif isinstance(other, ShardedIndex):
            has_own = other_where is not None or other_params is not None
            right = other._side(*((other_where, other_params) if has_own else (where, params)))
            self._on_each(left.shards[:1], partial(jobs.require_joinable, right=right.shards[0]))
        else:
            raise InvalidInputError(
                f"other must be an open sharded index, not {type(other).__name__}. One shard will do."
            )
        return jobs.join(
            self._cluster,
            left,
            right,
            radius,
            thread_count(1 if threads is None else threads),
            self.io,
            checked_recall(recall),
        )

    def knn_graph(self, k: int, *, recall: float | None = None, threads: int | None = None) -> GraphResult:
        """The k nearest other rows of every row, in order of id."""
        version, pieces = self._version, self.knn_graph_chunks(k, recall=recall, threads=threads)
        columns = []

        def noting_columns(piece: GraphResult) -> GraphResult:
            columns.append((piece.query_ids.repeat(piece.counts), piece.columns))
            return piece

        graph = in_order_of_id(map(noting_columns, pieces), version.info.rows, k, version.origin)
        if columns and columns[0][1] is not None:
            import pyarrow as pa

            owners, tables = zip(*columns, strict=True)
            table = pa.concat_tables(tables).take(np.concatenate(owners).argsort(kind="stable"))
            graph.attach_columns(table, version.info.has_keys)
        return graph

    def knn_graph_chunks(
        self, k: int, *, recall: float | None = None, threads: int | None = None
    ) -> Iterator[GraphResult]:
        """The same graph in pieces, in bounded memory and no particular order."""
        version, k = self._version, whole_number(k, "k")
        if k > MOST_HITS:
            raise too_large(k)

        def piece(found: tuple[np.ndarray, Answer]) -> GraphResult:
            self.io.add_queries(found[1].counters)
            result = version.result(GraphResult, *merging.padded(found[1], k), found[1])
            result.query_ids = found[0]
            return result

        threads, effort = (
            thread_count(1 if threads is None else threads),
            self._graph_effort(version, k, checked_recall(recall)),
        )
        return map(piece, jobs.graph(self._cluster, self._side(), k, threads, effort))

    def _on_each(self, listed: list[Shard], task: Callable[..., Any], *arguments: Any) -> list[Any]:
        near = homes(list(self._cluster.workers()), len(listed), 0)
        with self._cluster.job() as job:
            shared = [job.share(argument) for argument in arguments]
            pairs = zip(listed, near, strict=True)
            return job.gather([job.submit(partial(task, shard), *shared, near=home) for shard, home in pairs])

    def _call(self, method: str, **arguments: Any) -> list[Any]:
        """Every shard's answer."""
        return self._on_each(self._version.shards, partial(shards.call, method=method, arguments=arguments))

    def count(self, where: str | None = None, *, params: Params = None) -> int:
        """How many rows pass a condition."""
        return sum(self._call("count", where=where, params=frozen(params)))

    def select(
        self, where: str | None = None, *, params: Params = None, limit: int | None = None
    ) -> pa.Table:
        """The id, key and attributes of the rows that pass a condition, in order of id."""
        import pyarrow as pa

        tables = self._call("select", where=where, params=frozen(params), limit=limit)
        listing.require_room(sum(map(len, tables)), sum(table.nbytes for table in tables))
        return pa.concat_tables(tables).sort_by("id").slice(0, limit)

    def __contains__(self, key_or_id: object) -> bool:
        return any(self._call("__contains__", key_or_id=key_or_id))

    def _look_up(self, version: _Version, method: str, ids: Any) -> tuple[list[Any], np.ndarray]:
        """What each shard has for the ids, and the order that puts it all in theirs."""
        ids = as_ids(ids)
        found = self._on_each(version.shards, shards.look_up, method, ids)
        places = np.concatenate([places for places, _ in found])
        if len(places) < len(ids):
            raise InvalidInputError(f"No row has the id {np.delete(ids, places)[0]}.")
        return [values for _, values in found], places.argsort()

    def get(self, ids: Any) -> np.ndarray:
        """The stored rows, bit for bit. An unknown id is an error."""
        return self._get(self._version, ids)

    def _get(self, version: _Version, ids: Any) -> np.ndarray:
        pieces, order = self._look_up(version, "get", ids)
        rows: np.ndarray = np.concatenate(pieces)[order]
        return rows

    def attributes(self, ids: Any) -> pa.Table:
        import pyarrow as pa

        pieces, order = self._look_up(self._version, "attributes", ids)
        if not self.info.attributes:
            return pa.table({"id": order}).select([])
        return pa.concat_tables(pieces).take(order)

    def keys_of(self, ids: Any) -> np.ndarray:
        pieces, order = self._look_up(self._version, "keys_of", ids)
        keys: np.ndarray = np.concatenate(pieces)[order]
        return keys

    def ids_of(self, keys: Any) -> np.ndarray:
        return self._ids_of(self._version, keys)

    def _ids_of(self, version: _Version, keys: Any) -> np.ndarray:
        keys = as_keys(keys)
        ids: np.ndarray = np.max(self._on_each(version.shards, shards.find_keys, keys), axis=0)
        if (ids < 0).any():
            raise InvalidInputError(f"No row has the key {keys[int(ids.argmin())].as_py()!r}.")
        return ids

    def refresh(self) -> None:
        """Move to the latest build."""
        old = self._version
        self._open_version = new = self._latest()
        if new.shards != old.shards:
            self._release(old)

    def _release(self, version: _Version) -> None:
        # The cluster may have been shut down first, and then nothing is held.
        if self._cluster.client.status == "running":
            with suppress(OSError):
                self._cluster.client.run(shards.release, version.shards[0].build, on_error="ignore")

    def close(self) -> None:
        """Have the workers let go of the shards. A client that was passed in stays open."""
        version, self._open_version = self._open_version, None
        if version is not None:
            self._release(version)
            self._cluster.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._open_version is None:
            return f"<closed sharded nearpage index {str(self.path)!r}>"
        info = self.info
        return (
            f"<nearpage index {str(self.path)!r} in {info.shards:,} shards: "
            f"{info.rows:,} × {info.dimensions} {info.dtype}, {info.metric}, {info.tree}>"
        )

    def _repr_html_(self) -> str | None:
        return None if self._open_version is None else self.info._repr_html_()


def open(path: str | os.PathLike[str], *, client: Any = None, cache: int | str | None = None) -> ShardedIndex:
    """Open a sharded index on a cluster's workers.

    Parameters
    ----------
    client
        A `dask.distributed.Client`, or a scheduler's address. By default, the current client.
    cache
        As in `engine.open`, for each worker process and all the shards that it reads.
    """
    read_manifest(path)  # a wrong path is told before a scheduler is waited for
    size = None if cache is None else parse_size(cache, "cache")
    cluster = Cluster(client)
    try:
        return ShardedIndex(path, cluster, size)
    except BaseException:
        cluster.close()
        raise


def _block_count(rows: np.ndarray, hits_per_query: int, threads_per_shard: int) -> int:
    needed = max(1, -(-rows.nbytes // _BLOCK_BYTES), -(-len(rows) * hits_per_query // _BLOCK_HITS))
    even = -(-needed // threads_per_shard) * threads_per_shard
    return max(1, min(len(rows), needed), min(even, len(rows) // _LEAST_BLOCK))


def _warn_of_memory_limits(opened: list[shards.Opened]) -> None:
    mapped: Counter[str] = Counter()
    for each in opened:
        mapped[each.worker] += each.info.bytes
        if 0 < _SAFE_MEMORY_SHARE * each.memory_limit < mapped[each.worker]:
            warnings.warn(
                f"The worker {each.worker} maps at least {mapped[each.worker] / 1e9:.2g} GB of shards, "
                f"and has a memory limit of {each.memory_limit / 1e9:.2g} GB. Dask counts mapped files as "
                "memory, and may pause or kill it. Pass cache=, or start the workers with --memory-limit 0.",
                RuntimeWarning,
                stacklevel=5,
            )
            return
