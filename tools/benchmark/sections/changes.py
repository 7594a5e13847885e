"""Durable writes, and queries on an index that has changed."""

from pathlib import Path

import lmdb
import numpy as np

import engine
from tools.benchmark.race import race, timed
from tools.benchmark.results import Row, Target, duration, figure
from tools.benchmark.run import BATCHES, Run, searcher
from tools.benchmark.workload import Workload, require

ROUNDS, ARRIVAL_BATCH = 5, 100


def _single_adds(run: Run, work: Workload, folder: Path) -> Row:
    rows = work.rows[: run.size(2000, quick=50)]
    engine.build(folder / "adds", rows[:0]).close()
    ours = theirs = 0.0
    with (
        engine.open(folder / "adds", writable=True) as index,
        lmdb.open(str(folder / "bare"), map_size=1 << 30) as bare,
    ):

        def commit(number: int) -> None:
            with bare.begin(write=True) as transaction:
                transaction.put(number.to_bytes(8), rows[number].tobytes())

        for part in np.array_split(np.arange(len(rows)), ROUNDS):
            numbers = part.tolist()
            ours += timed(lambda: [index.add(rows[number : number + 1]) for number in numbers])[0]  # noqa: B023
            theirs += timed(lambda: list(map(commit, numbers)))[0]  # noqa: B023
    with engine.open(folder / "adds") as index:
        require(np.array_equal(index.get(np.arange(len(rows))), rows), "the rows added did not come back")
    mine, bare_rate = (f"{figure(len(rows) / seconds)} a second" for seconds in (ours, theirs))
    return Row("single-row adds: rate", mine, f"bare LMDB commits {bare_rate}", theirs / ours, Target(0.5))


def surviving(work: Workload) -> np.ndarray:
    return np.random.default_rng(3).permutation(len(work.rows)) >= len(work.rows) // 10


def _after_changes(run: Run, work: Workload, folder: Path) -> None:
    arrivals, threads = run.size(100_000, quick=1000), run.most_threads
    kept = surviving(work)
    left = work.where(kept)
    engine.build(folder / "changed", work.rows[:-arrivals]).close()
    with engine.open(folder / "changed", writable=True) as index:
        batches = np.split(work.rows[-arrivals:], arrivals // ARRIVAL_BATCH)
        adding = timed(lambda: list(map(index.add, batches)))[0]
        deleting = timed(lambda: index.delete(np.flatnonzero(~kept)))[0]
        building, fresh = run.built(left)
        ours = f"adds {duration(adding)}, deletion {duration(deleting)}; {index.info.segments} segments"
        beside = f"a fresh build {duration(building)}"
        run.add(Row("making the changes: time", ours, beside, (adding + deleting) / building))
        both = [searcher(index, left, threads, name="changed"), searcher(fresh, left, threads, name="fresh")]
        for call, batch in BATCHES.items():
            changed, rebuilt = race(both, [], work.queries, threads, batch).ours.values()
            beside, target = f"a fresh build {duration(rebuilt)}", Target(1.5, at_most=True)
            run.add(
                Row(f"{call} queries afterwards: time", duration(changed), beside, changed / rebuilt, target)
            )


def changes(run: Run) -> None:
    if not run.chosen("sift"):
        return
    work = run.data("sift")
    with run.case("single-row adds"), run.temporary() as folder:
        run.add(_single_adds(run, work, folder))
    with run.case("queries after changes"), run.temporary() as folder:
        _after_changes(run, work, folder)
