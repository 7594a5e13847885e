"""Timing contenders in turn on the same queries."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from tools.benchmark.results import NO_TARGET, Row, Target, duration

WHOLE_BATCH = 1 << 62
PROBE_SECONDS, TURN_SECONDS, RACE_SECONDS = 0.012, 0.1, 0.4
LEAST_TURN_SECONDS = 0.03
FEWEST_QUERIES, SAMPLE_QUERIES, PROBE_QUERIES = 8, 64, 128
FEWEST_ROUNDS, MOST_ROUNDS = 2, 6
# How much slower than the best a peer may be, and stay: after its probe, and after a round.
PROBE_MARGIN, ROUND_MARGIN = 3.0, 1.25
# The peers' idle threads spin for a while, on the cores that the next contender needs.
SETTLING_SECONDS = 0.01


@dataclass(frozen=True)
class Contender:
    """`call` answers some queries, and `check` takes the answers of a turn's calls.

    One that gains from a large batch is given at least `fair_batch` queries in a call. One that is
    not `divisible` ignores its argument and does the whole job.
    """

    name: str
    call: Callable[[np.ndarray], Any]
    check: Callable[[Sequence[Any]], None] | None = None
    fair_batch: int = WHOLE_BATCH
    divisible: bool = True


class Outcome(NamedTuple):
    """Seconds per query, by name."""

    ours: dict[str, float]
    peers: dict[str, float]
    fastest_peer: str

    def row(self, case: str, target: Target = NO_TARGET, ours: str | None = None) -> Row:
        """Times faster than the fastest peer."""
        mine, theirs = self.ours[ours or next(iter(self.ours))], self.peers[self.fastest_peer]
        beside = f"{self.fastest_peer} {duration(theirs)}"
        return Row(
            case, duration(mine), beside, theirs / mine, target, details={"ours": mine, "peers": self.peers}
        )


def timed[T](job: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


class _Entry:
    """A contender's share of the queries, and its best time per query."""

    def __init__(self, contender: Contender, queries: np.ndarray, batch: int) -> None:
        self.contender, self._queries, self._batch = contender, queries, batch
        self._fewest = min(max(min(contender.fair_batch, batch), FEWEST_QUERIES), len(queries))
        self.count = min(self._fewest, PROBE_QUERIES) if contender.divisible else len(queries)
        self.best = self.probed = np.inf

    def _turn(self) -> float:
        queries, call = self._queries[: self.count], self.contender.call
        calls = [queries[start : start + self._batch] for start in range(0, len(queries), self._batch)]
        seconds, answers = timed(lambda: [call(each) for each in calls])
        if self.contender.check:
            self.contender.check(answers)
        return seconds / len(queries)

    def probe(self) -> None:
        """Warm up, and find how many queries fill a turn."""
        if self.contender.divisible:
            self.contender.call(self._queries[:1])
        self.probed = self._turn()
        if self.probed * self.count < TURN_SECONDS / 2:  # so that one hiccup does not drop a peer
            self.probed = min(self.probed, self._turn())
        while self.probed * self.count < PROBE_SECONDS and self.count < len(self._queries):
            self.count = min(4 * self.count, len(self._queries))
            self.probed = min(self.probed, self._turn())
        if self.contender.divisible:
            # Queries differ in cost, so a turn is stretched to hold a fair sample of them.
            sample = min(SAMPLE_QUERIES, int(RACE_SECONDS / self.probed))
            count = max(int(TURN_SECONDS / self.probed), sample, self._fewest)
            whole_calls = count - count % self._batch
            self.count = min(whole_calls or count, len(self._queries))

    def take_turn(self) -> None:
        """A very short turn is repeated, or it would mostly time the waking of idle cores."""
        until = time.perf_counter() + LEAST_TURN_SECONDS
        self.best = min(self.best, self._turn())
        while time.perf_counter() < until:
            self.best = min(self.best, self._turn())


def race(
    ours: Sequence[Contender],
    peers: Sequence[Contender],
    queries: np.ndarray,
    threads: int,
    batch: int | None = None,
) -> Outcome:
    """Alternate between the contenders, `batch` queries a call, and keep each one's best turn."""
    mine, theirs = ([_Entry(each, queries, batch or len(queries)) for each in side] for side in (ours, peers))
    with threadpool_limits(threads):
        for entry in (*mine, *theirs):
            entry.probe()
        if batch == 1:  # our own variants are compared on the same queries
            for entry in mine:
                entry.count = min(each.count for each in mine)
        left = [each for each in theirs if each.probed <= PROBE_MARGIN * min(peer.probed for peer in theirs)]
        start = time.perf_counter()
        for rounds in range(1, MOST_ROUNDS + 1):
            time.sleep(SETTLING_SECONDS)
            for entry in (*mine, *left):
                entry.take_turn()
            left = [each for each in left if each.best <= ROUND_MARGIN * min(peer.best for peer in left)]
            if rounds >= FEWEST_ROUNDS and time.perf_counter() - start > RACE_SECONDS:
                break
    return Outcome(
        {each.contender.name: each.best for each in mine},
        {each.contender.name: each.best if each.best < np.inf else each.probed for each in theirs},
        min(left, key=lambda each: each.best).contender.name if left else "",
    )
