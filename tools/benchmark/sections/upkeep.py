"""Updating attributes and taking backups, beside the embedded vector stores."""

import itertools
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tools.benchmark.race import timed
from tools.benchmark.results import NO_SLOWER, NO_TARGET, Row, Target, duration
from tools.benchmark.run import Run
from tools.benchmark.store_peers import (
    CHUNKS_PER_DOCUMENT,
    MOST_STARS,
    SOURCES,
    LanceDB,
    Nearpage,
    PartitionedSqliteVec,
    Store,
    filled,
    key_of,
    stores,
)
from tools.benchmark.workload import Workload, require

# A store has at most so many turns at one call, and no more once they have taken this long.
MOST_TURNS, TURNS_SECONDS = 15, 0.5
CHECKED_ROWS = 3
NEW_ATTRIBUTE = Target(2, 1, at_most=True)

type Trial = Callable[[Store, int], float]
"""Times a store's turn, and checks what it did."""


def _check(store: Store, name: str, keys: list[str], values: list[object]) -> None:
    for place in range(0, len(keys), len(keys) // CHECKED_ROWS + 1):
        require(store.attribute(keys[place], name) == values[place], f"{store.name} lost an update")


def _by_key(count: int, rows: int, store: Store, turn: int) -> float:
    keys = list(map(key_of, np.random.default_rng(turn).choice(rows, count, replace=False).tolist()))
    stars = [MOST_STARS + 1 + turn + place for place in range(count)]
    seconds, _ = timed(
        lambda: store.set_each(keys, stars) if count > 1 else store.set_stars(keys[0], stars[0])
    )
    _check(store, "stars", keys, [*stars])
    return seconds


def _by_condition(rows: int, store: Store, turn: int) -> float:
    seconds, _ = timed(partial(store.set_source, f"source-{turn}", -turn))
    numbers = np.flatnonzero(np.arange(rows) // CHUNKS_PER_DOCUMENT % SOURCES == turn)
    _check(store, "stars", list(map(key_of, numbers.tolist())), [-turn] * len(numbers))
    return seconds


def _new_attribute(rows: int, store: Store, turn: int) -> float:
    assert store.fill is not None
    random = np.random.default_rng(turn)
    keys, values = list(map(key_of, random.permutation(rows).tolist())), random.integers(1000, size=rows)
    seconds, _ = timed(partial(store.fill, f"new{turn}", keys, values))
    _check(store, f"new{turn}", keys, values.tolist())
    return seconds


def _backup(work: Workload, store: Store, turn: int) -> float:
    assert store.backup is not None
    folder, key = store.folder.with_suffix(".copy"), key_of(len(work.rows) - 1)
    seconds, _ = timed(partial(store.backup, folder))
    with closing(type(store)(folder, work.rows.shape[1])) as copy:
        _check(copy, "stars", [key], [store.attribute(key, "stars")])
    shutil.rmtree(folder)
    return seconds


def _trials(work: Workload) -> Iterator[tuple[str, str, Trial]]:
    """Each case, the method that a store must offer, and the trial."""
    rows = len(work.rows)
    yield "backup", "backup", partial(_backup, work)
    yield "update one key", "set_stars", partial(_by_key, 1, rows)
    yield "update 1 key in 100", "set_each", partial(_by_key, rows // 100, rows)
    yield "update by a condition", "set_source", partial(_by_condition, rows)
    yield "fill a new attribute", "fill", partial(_new_attribute, rows)


def _medians(opened: list[Store], trial: Trial) -> dict[type[Store], float]:
    """The stores take turns. Each one's first only warms up, unless that alone takes too long."""
    seconds: dict[Store, list[float]] = {store: [] for store in opened}
    for turn, store in itertools.product(range(MOST_TURNS), opened):
        if sum(seconds[store][1:]) < TURNS_SECONDS and sum(seconds[store]) < 10 * TURNS_SECONDS:
            seconds[store].append(trial(store, turn))
    return {type(store): float(np.median(each[1:] or each)) for store, each in seconds.items()}


def _row(case: str, seconds: dict[type[Store], float]) -> Row:
    """Times faster than the fastest peer that is as durable, or else than the fastest."""
    ours = seconds.pop(Nearpage)
    beside = "; ".join(f"{kind.name} {duration(each)}" for kind, each in seconds.items())
    durable = [each for kind, each in seconds.items() if kind.is_durable]
    fastest = min(durable or seconds.values(), default=ours)
    return Row(case, duration(ours), beside, fastest / ours, NO_SLOWER if durable else NO_TARGET)


def _opened(stack: ExitStack, kinds: list[type[Store]], work: Workload, folder: Path) -> list[Store]:
    return [stack.enter_context(closing(filled(kind, work, folder / kind.__name__))) for kind in kinds]


def upkeep(run: Run) -> None:
    if not run.chosen("glosses"):
        return
    work = run.data("glosses")
    kinds = [kind for kind in stores() if kind is not PartitionedSqliteVec]
    for rows in (run.size(1000, quick=200), run.size(90_000, quick=1000)):
        some = replace(work, rows=work.rows[:rows])
        with run.case(f"{rows:,} rows"), run.temporary() as folder, ExitStack() as stack:
            opened = _opened(stack, kinds, some, folder)
            for name, method, trial in _trials(some):
                offering = [store for store in opened if getattr(store, method)]
                run.add(_row(f"{name}, {rows:,} rows", _medians(offering, trial)))
    if LanceDB in kinds:
        case = "fill a new attribute of all glosses: time"
        with run.case(case), run.temporary() as folder, ExitStack() as stack:
            opened = _opened(stack, [Nearpage, LanceDB], work, folder)
            ours, theirs = _medians(opened, partial(_new_attribute, len(work.rows))).values()
            run.add(Row(case, duration(ours), f"LanceDB {duration(theirs)}", ours / theirs, NEW_ATTRIBUTE))
