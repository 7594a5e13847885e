"""The shards that a worker keeps open, and what it runs on them. Any of it may be run twice."""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from engine import opening
from engine.catalog import Report
from engine.distributed.cluster import this_worker
from engine.distributed.folder import MissingShardError, Shard, is_sharded, read_manifest
from engine.distributed.merging import Answer
from engine.errors import CorruptIndexError
from engine.formats.columns import Layout
from engine.index import Index
from engine.info import Info
from engine.pager.cache import Cache
from engine.pager.report import TotalIO
from engine.planning.plan import NOTHING
from engine.planning.request import Request
from engine.querying import Querier
from engine.recall.plans import Plans
from engine.search.task import COUNT, COUNTERS, NEAREST

# A replaced build takes up disk space for as long as it is mapped, even if its client has died.
_REPLACED_BUILD_IDLE_SECONDS = 600


@dataclass
class _Held:
    index: Index
    querier: Querier
    last_used: float = 0.0


_held: dict[Shard, _Held] = {}
_caches: WeakValueDictionary[tuple[Path, int], Cache] = WeakValueDictionary()
_lock = threading.Lock()


def _missing(shard: Shard) -> MissingShardError:
    if _is_replaced(shard):
        return MissingShardError(f"{shard.root} has been rebuilt since it was opened. Call refresh().")
    return MissingShardError(
        f"The shard {shard.path} is missing. Restore it or rebuild the index, and check that every worker "
        "sees the storage under this path."
    )


def _is_replaced(shard: Shard) -> bool:
    return is_sharded(shard.root) and read_manifest(shard.root)[0].build != shard.build


def _open(shard: Shard) -> Index:
    try:
        cache = shard.cache and _caches.setdefault((shard.build, shard.cache), Cache(shard.cache))
        index = Index(shard.path, cache=cache)
    except FileNotFoundError:
        raise _missing(shard) from None
    if (len(index), index.snapshot.generation) != (shard.rows, shard.generation):
        raise CorruptIndexError(
            f"The shard {shard.path} has been changed since the build. Restore it, or rebuild the index."
        )
    return index


def _hold(shard: Shard) -> _Held:
    if not shard.path.is_dir() and not (shard in _held and _is_replaced(shard)):
        raise _missing(shard)
    with _lock:
        now = time.monotonic()
        if shard not in _held:
            for other, held in list(_held.items()):
                if now - held.last_used > _REPLACED_BUILD_IDLE_SECONDS and not other.path.exists():
                    del _held[other]
            index = _open(shard)
            _held[shard] = _Held(index, Querier(index.snapshot, index.io))
        _held[shard].last_used = now
        return _held[shard]


def querier_of(shard: Shard, io: TotalIO | None = None) -> Querier:
    """With `io`, one that counts its reads there."""
    querier = _hold(shard).querier
    return querier if io is None else Querier(querier.snapshot, io)


def release(build: Path) -> None:
    """Let go of a build's shards. Tasks under way finish, and a later one opens its shard again."""
    with _lock:
        for shard in [shard for shard in _held if shard.build == build]:
            del _held[shard]


@dataclass(frozen=True)
class Opened:
    """A shard, as seen by the worker that has opened it."""

    info: Info
    layout: Layout | None
    worker: str
    memory_limit: int


def describe(shard: Shard) -> Opened:
    index = _hold(shard).index
    return Opened(index.info, index.snapshot.layout, *this_worker())


Block = tuple[np.ndarray, np.ndarray]
"""Some queries, and for each a radius or an id to leave out, if they need one."""


def search(shard: Shard, options: dict[str, Any], block: Block, allow: np.ndarray | None) -> Answer:
    # The padding is dropped anyway, and k may be as large as all shards together.
    k, (rows, left_out), least = max(1, min(options["k"], shard.rows)), block, 0
    querier, chosen = _hold(shard).querier, (options["where"], options["params"], options["group_by"])
    if options["max_pages"] is not None:
        filter_pages, least = querier.least_pages(k, allow, *chosen)
        if options["max_pages"] < max(filter_pages, 1):
            answer = Answer(np.empty(0), np.empty(0, np.int64), np.zeros((len(rows), COUNTERS), np.int64))
            return replace(answer, least_pages=least, is_refused=True)
    asked = (
        int,
        len(left_out) > 0,
        *chosen,
        options["effort"],
        k,
        options["max_distance"],
        options["strategy"],
        options["max_pages"],
        options["eps"],
    )
    result = querier.search(rows, asked, allow, options["threads"], left_out if len(left_out) else NOTHING)
    return replace(Answer.of(result), least_pages=least)


def needs(
    shard: Shard,
    queries: np.ndarray,
    limits: np.ndarray,
    ids: np.ndarray,
    allow: Any,
    options: dict[str, Any],
) -> tuple[np.ndarray, np.ndarray]:
    """`Plans.needs` for a line of ids for each query. Another shard's need nothing here."""
    request = Request(NEAREST, max(1, min(options["k"], shard.rows)))
    plan = _hold(shard).querier.plan(
        request, options["where"], allow, None, options["params"], options["group_by"]
    )
    places = plan.segments[0].positions_of(ids.ravel()) if plan.segments else np.full(ids.size, -1)
    return Plans(plan).needs(queries, limits, places.reshape(ids.shape))


def random_rows(shard: Shard, share: float) -> tuple[np.ndarray, np.ndarray]:
    """About this share of the shard's rows, and their ids."""
    index = _hold(shard).index
    if not shard.rows:
        return index.get(none := np.empty(0, np.int64)), none
    segment, random = index.snapshot.parts[0].segment, np.random.default_rng(0)
    ids = segment.ids_at(random.choice(segment.positions, round(share * segment.positions), replace=False))
    return index.get(ids[ids >= 0]), ids[ids >= 0]


def search_radius(shard: Shard, options: dict[str, Any], block: Block, allow: np.ndarray | None) -> Answer:
    return Answer.of(_hold(shard).index.search_radius(*block, allow=allow, **options))


def count_radius(shard: Shard, options: dict[str, Any], block: Block, allow: np.ndarray | None) -> Answer:
    plan = _hold(shard).querier.plan(Request(COUNT), options["where"], allow, params=options["params"])
    return Answer(np.empty(0), np.empty(0, np.int64), plan.count(*block, options["threads"]))


def look_up(shard: Shard, method: str, ids: np.ndarray) -> tuple[np.ndarray, Any]:
    """Where the shard's own are among the ids, and its `get` or `attributes` of them."""
    index = _hold(shard).index
    places = np.flatnonzero(index.snapshot.holds(ids))
    return places, getattr(index, method)(ids[places])


def call(shard: Shard, method: str, arguments: dict[str, Any]) -> Any:
    """One of the shard's own methods."""
    return getattr(_hold(shard).index, method)(**arguments)


def find_keys(shard: Shard, keys: Any) -> np.ndarray:
    return _hold(shard).index.snapshot.find_keys(keys)


@dataclass(frozen=True)
class ShardedInfo(Info):
    """Rows, bytes and segments are totals. The height and the sketch are those of the largest shard."""

    shards: int = 1


def combine(infos: Sequence[Info]) -> ShardedInfo:
    largest = ShardedInfo(**vars(max(infos, key=lambda each: each.rows)), shards=len(infos))
    return replace(
        largest,
        rows=sum(each.rows for each in infos),
        bytes=sum(each.bytes for each in infos),
        segments=sum(each.segments for each in infos),
    )


def info(path: str | os.PathLike[str]) -> ShardedInfo:
    """Describe a sharded index, without a cluster."""
    return combine([_open(shard).info for shard in read_manifest(path)])


def verify(path: str | os.PathLike[str]) -> Report:
    """`engine.verify` for the manifest and every shard, in this process. Damage is reported, never raised."""
    try:
        shards = read_manifest(path)
    except CorruptIndexError as error:
        return Report([str(error)])
    problems: list[str] = []
    for shard in shards:
        try:
            _open(shard).close()
            problems += opening.verify(shard.path).problems
        except CorruptIndexError as error:
            problems.append(str(error))
    return Report(problems)
