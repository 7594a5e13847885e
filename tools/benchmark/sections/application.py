"""The calls of a document search, and its whole loop, beside the embedded vector stores."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmark.race import timed
from tools.benchmark.results import NO_SLOWER, NO_TARGET, Row, duration
from tools.benchmark.run import Run
from tools.benchmark.store_peers import (
    CHUNKS_PER_DOCUMENT,
    MOST_STARS,
    SOURCES,
    Nearpage,
    Store,
    columns_of,
    filled,
    key_of,
    stores,
)
from tools.benchmark.workload import Workload, require, require_close

K = 10
# Each store's turns at one call, which alternate with the others'.
ROUNDS, TURN_SECONDS = 2, 0.04
# After so long, a peer is stopped if it is behind by this factor. Later steps are slower, since it grows.
LEAST_LOOP_SECONDS, FAR_BEHIND = 4, 1.5
# A brute force for every search of the loop would take longer than the loop.
CHECKED_EVERY = 50


class Truth:
    """The rows that a store should hold, by number."""

    def __init__(self, work: Workload, count: int) -> None:
        self.work, self.count, numbers = work, count, np.arange(len(work.rows))
        self.documents, self.stars = numbers // CHUNKS_PER_DOCUMENT, numbers % MOST_STARS + 1

    def passing(self, source: int, least_stars: int) -> np.ndarray:
        passes = (self.documents % SOURCES == source) & (self.stars >= least_stars)
        return np.flatnonzero(passes[: self.count])

    def distances(self, query: np.ndarray, numbers: Any) -> np.ndarray:
        return np.asarray(np.linalg.norm(self.work.rows[numbers] - query.astype(np.float64), axis=1))

    def check(self, keys: Any, query: np.ndarray, allowed: np.ndarray, grouped: bool = False) -> None:
        """The peers sum in float32, so a near tie may go either way."""
        found, true = [int(key.partition("-")[2]) for key in keys], self.distances(query, allowed)
        require(np.isin(found, allowed).all(), "a hit does not pass the filter")
        groups = self.documents if grouped else np.arange(self.count)
        require(len(set(groups[found])) == len(found), "a row or group was returned twice")
        order = true.argsort()
        firsts = np.sort(np.unique(groups[allowed[order]], return_index=True)[1])
        require_close(
            self.distances(query, found), true[order[firsts[:K]]], "the hits are not the nearest", 1e-5
        )


def _condition(step: int) -> tuple[int, int]:
    """A source and the least stars. They come round again only after more steps than any store remembers."""
    return step % SOURCES, step // SOURCES % MOST_STARS + 1


def _calls(truth: Truth) -> Iterator[tuple[str, str, Callable[[int], Any], Callable[[int, Any], None]]]:
    """Each call's name, the method, its arguments at a step, and a check of that step's answer."""
    queries, count, everything = truth.work.queries, truth.count, np.arange(truth.count)

    def query(step: int) -> np.ndarray:
        return np.asarray(queries[step % len(queries)])

    def row(step: int) -> int:
        return step * 7919 % count

    def values(step: int) -> tuple[str, int]:
        return f"source-{_condition(step)[0]}", _condition(step)[1]

    def same_document(step: int, keys: list[str]) -> None:
        wanted = np.flatnonzero(truth.documents[:count] == truth.documents[row(step)])
        require(set(keys) == set(map(key_of, wanted.tolist())), "the rows are not the document's")

    yield (
        "search with new params",
        "search",
        lambda step: (query(step), K, *values(step)),
        lambda step, keys: truth.check(keys, query(step), truth.passing(*_condition(step))),
    )
    yield (
        "group_by",
        "search_groups",
        lambda step: (query(step), K),
        lambda step, keys: truth.check(keys, query(step), everything, grouped=True),
    )
    yield (
        "search_like",
        "search_like",
        lambda step: (key_of(row(step)), K),
        lambda step, keys: truth.check(keys, truth.work.rows[row(step)], np.delete(everything, row(step))),
    )
    yield (
        "search, to_pandas",
        "search_frame",
        lambda step: (query(step), K),
        lambda step, frame: truth.check(frame["key"], query(step), everything),
    )
    yield (
        "count",
        "count",
        values,
        lambda step, found: require(found == len(truth.passing(*_condition(step))), "a count is wrong"),
    )
    yield (
        "select a document",
        "select",
        lambda step: (f"document-{truth.documents[row(step)]}",),
        same_document,
    )
    yield (
        "in",
        "holds",
        lambda step: (key_of(row(step)),),
        lambda _, found: require(found, "a key is missing"),
    )


def _row(case: str, seconds: dict[type[Store], float]) -> Row:
    """Times faster than the fastest peer that promises as much, with every peer's time beside it."""
    ours = seconds.pop(Nearpage)
    beside = "; ".join(f"{kind.name} {duration(each)}" for kind, each in seconds.items())
    rivals = [
        each
        for kind, each in seconds.items()
        if (kind.is_exact or "search" not in case) and (kind.is_durable or case != "create")
    ]
    details = {"ours": ours, "peers": {kind.name: each for kind, each in seconds.items()}}
    return Row(case, duration(ours), beside, min(rivals, default=ours) / ours, details=details)


def _time_calls(run: Run, work: Workload, folder: Path) -> None:
    truth = Truth(work, len(work.rows))
    with ExitStack() as stack:
        opened = [
            stack.enter_context(closing(filled(kind, work, folder / kind.__name__))) for kind in stores()
        ]
        for name, method, arguments, check in _calls(truth):
            offering = {store: itertools.count() for store in opened if getattr(store, method)}
            best: dict[type[Store], float] = {}
            for turn, (store, steps) in itertools.product(range(1 + ROUNDS), offering.items()):
                call, seconds, calls = getattr(store, method), 0.0, 0
                while seconds < TURN_SECONDS:
                    given = arguments(step := next(steps))
                    start, answer = time.perf_counter(), call(*given)
                    seconds, calls = seconds + time.perf_counter() - start, calls + 1
                if turn:
                    best[type(store)] = min(best.get(type(store), np.inf), seconds / calls)
                elif store.is_exact or not method.startswith("search"):
                    check(step, answer)
            run.add(_row(f"{name}, {len(work.rows):,} rows", best))


def _time_creating(run: Run, dimensions: int, folder: Path) -> None:
    def create(kind: type[Store], number: int) -> float:
        return timed(lambda: kind(folder / f"new-{kind.__name__}-{number}", dimensions).close())[0]

    run.add(_row("create", {kind: min(create(kind, n) for n in range(3)) for kind in stores()}))


def loop(store: Store, truth: Truth, writes: int, stops: Callable[[float, int], bool]) -> tuple[float, int]:
    """Add a document, change one row's stars, and search; again and again. Returns seconds and writes."""
    seconds, work, random = 0.0, truth.work, np.random.default_rng(0)
    for step in range(writes // 2):
        added = range(truth.count, truth.count + CHUNKS_PER_DOCUMENT)
        vectors, columns = work.rows[added.start : added.stop], columns_of(added)
        changed, stars = int(random.integers(added.stop)), int(random.integers(MOST_STARS)) + 1
        query, (source, least_stars) = work.queries[step % len(work.queries)], _condition(step)
        start = time.perf_counter()
        store.add(vectors, columns)
        store.set_stars(key_of(changed), stars)
        keys = store.search(query, K, f"source-{source}", least_stars)
        seconds += time.perf_counter() - start
        truth.count, truth.stars[changed] = added.stop, stars
        if store.is_exact and step % CHECKED_EVERY == CHECKED_EVERY - 1:
            truth.check(keys, query, truth.passing(source, least_stars))
        if stops(seconds, 2 * (step + 1)):
            break
    return seconds, 2 * (step + 1)


def _time_loop(run: Run, work: Workload, folder: Path, first: int, writes: int) -> None:
    start, ours = replace(work, rows=work.rows[:first]), np.inf

    def is_far_behind(seconds: float, done: int) -> bool:
        return seconds > run.size(LEAST_LOOP_SECONDS, quick=1) and seconds / done > FAR_BEHIND * ours / writes

    for kind in stores():
        with closing(filled(kind, start, folder / kind.__name__)) as store:
            seconds, done = loop(store, Truth(work, first), writes, is_far_behind)
        if kind is Nearpage:
            ours = seconds
            continue
        whole, note = seconds * writes / done, f", from its first {done:,} writes" * (done < writes)
        beside = f"{kind.name} {duration(whole)}{note}{'' if kind.is_durable else '; it does not sync'}"
        case, target = (
            f"a loop of {writes:,} writes from {first:,} rows, beside {kind.name}",
            (NO_TARGET, NO_SLOWER)[kind.is_durable],
        )
        run.add(Row(case, duration(ours), beside, whole / ours, target))


def application(run: Run) -> None:
    if not run.chosen("glosses"):
        return
    work = run.data("glosses")
    with run.case("create"), run.temporary() as folder:
        _time_creating(run, work.rows.shape[1], folder)
    for rows, writes in ((1000, 10_000), (90_000, 2000)) if not run.quick else ((200, 100),):
        with run.case(f"calls, {rows:,} rows"), run.temporary() as folder:
            _time_calls(run, replace(work, rows=work.rows[:rows]), folder)
        with run.case(f"the loop from {rows:,} rows"), run.temporary() as folder:
            _time_loop(run, work, folder, rows, writes)
