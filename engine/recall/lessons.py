"""Learning what effort keeps a recall.

A *lesson* is the evidence about one kind of search, and serves every recall. An *aim* is its use for one:

1. It glances at the work of a few exact answers, and *rests* if there is too little to save.
2. From a few dozen assessed queries it guesses an effort, tries it, and rests if exact search is as quick.
3. From a few hundred it finds efforts that it is sure of, of different boldness, and tries those too.
4. It uses the quickest, and *checks* about one query in a hundred. If they change, the lesson is dropped.

A resting aim answers exactly, and much later begins again. A large batch has a lesson of its own.

Nothing is locked, so a fork leaves nothing held. Evidence is immutable, and threads that race may lose a
check or repeat a fit, but only ever use an effort that some evidence justified.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from engine.catalog.caching import RecentValues
from engine.planning.request import Effort
from engine.recall.drift import Drift
from engine.recall.evidence import NO_EVIDENCE, SHARES_FOR_BOLDNESS, Evidence
from engine.recall.work import ASSESSING, GREATEST_SHARE_WORTHWHILE, LEAST_SHARING, LEAST_WORTH_SAVING

LARGE_BATCH = 1000
_KEPT_LESSONS, _KEPT_QUERIES = 32, 2048
# How many queries it takes to compare work, to guess an effort, and to be sure of one.
_TRIED, _GUESSED_FROM, _LEAST_OF_STREAM, _LEAST_OF_BATCH = 16, 48, 300, 200
# A high recall takes more: so many that their allowed losses add up to this. The bound's margin alone is 3.3.
_LEAST_LOSSES, _LOSSES_OF_BATCH = 5, 8
# A larger sample narrows the margin, and so saves work on every other query of its batch.
_SAMPLED_PER_ROOT, _MOST_SAMPLED = 4, 1 << 16
_CHECKED, _CHECKED_IF_SUSPICIOUS = 1 / 100, 1 / 12
_CHECKS_BETWEEN_FITS, _QUERIES_OF_REST = 32, 10_000
_GREATEST_GROWTH = 4 / 3


class Sample(ABC):
    """Queries to learn from. *Picks* are the numbers of some of them."""

    count: int
    least_rows: float
    """No effort may visit fewer."""

    @abstractmethod
    def answer_to_learn(self, picks: np.ndarray) -> None:
        """Exactly, and ready to be assessed."""

    @abstractmethod
    def assess(self, picks: np.ndarray, random: np.random.Generator) -> Evidence: ...

    @abstractmethod
    def work(self, picks: np.ndarray, effort: Effort | None) -> float:
        """That of their exact answers; or that of a trial of an effort, which nobody sees."""


class Asking(Sample):
    """One call's queries, and their answers so far."""

    @abstractmethod
    def answer(self, picks: np.ndarray, effort: Effort | None) -> None:
        """Exactly, without an effort."""

    def others(self, picks: np.ndarray) -> np.ndarray:
        return np.delete(np.arange(self.count), picks)


class Lesson:
    def __init__(self, rows: int = 0, segments: tuple[Hashable, ...] = (), most: int = _KEPT_QUERIES) -> None:
        """For an index of so many rows, in these segments, of which the largest is first."""
        self.rows, self.segments, self.most = rows, segments, most
        self.evidence, self.is_dropped = NO_EVIDENCE, False
        self._aims: RecentValues[Aim] = RecentValues(_KEPT_LESSONS)

    def aim(self, recall: float, count: int) -> Aim:
        """For calls of about so many queries, since a batch's work is not a single query's."""
        needed = max(_LEAST_OF_STREAM, round(_LEAST_LOSSES / (1 - recall)))
        aim = self._aims.get((recall, count >= LEAST_SHARING), lambda: Aim(self, recall, needed))
        aim.notice_commits()
        return aim

    def suits(self, rows: int, segments: tuple[Hashable, ...]) -> bool:
        is_like = 1 / _GREATEST_GROWTH <= rows / self.rows <= _GREATEST_GROWTH
        return is_like and segments[0] == self.segments[0] and not self.is_dropped


class Lessons:
    """A handle's. They outlive its snapshots."""

    def __init__(self) -> None:
        self._lessons: RecentValues[Lesson] = RecentValues(_KEPT_LESSONS)

    def about(self, kind: Hashable, rows: int, segments: tuple[Hashable, ...]) -> Lesson:
        lesson = self._lessons.get(
            kind, lambda: Lesson(rows, segments), lambda kept: kept.suits(rows, segments)
        )
        lesson.segments = segments
        return lesson


class _Contest(NamedTuple):
    """Efforts that keep a recall, each with its share for boldness; and the work that they took."""

    efforts: dict[Effort, float]
    is_sure: bool
    trials: list[list[float]]
    """For some queries: how many they are, the work of exact search, and that of each effort."""


class Aim:
    """While `unchecked` covers a call, the caller may lower it and search with `effort` by itself."""

    def __init__(self, lesson: Lesson, recall: float, needed: int, burden: float = 0.0) -> None:
        """`burden` is the work of learning, for each query that can gain from it."""
        self.lesson, self.recall, self.needed, self._burden = lesson, recall, needed, burden
        self.effort: Effort | None = None
        self.unchecked = 0
        self._segments, self._drift, self._checks = lesson.segments, Drift(), 0
        self._share = SHARES_FOR_BOLDNESS[0]
        self._begin()

    def _begin(self) -> None:
        self._glances: list[tuple[int, float]] = []
        self._contest: _Contest | None = None

    def _rest(self) -> None:
        self._begin()
        self.effort, self.unchecked = None, _QUERIES_OF_REST

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(0)

    @property
    def is_learning(self) -> bool:
        return self.effort is None and self.unchecked <= 0 and not self.lesson.is_dropped

    def allows_one(self, effort: Effort | None) -> bool:
        """Whether the next query is simply to make this effort. It is then counted."""
        if effort is not self.effort or self.unchecked <= 0 or self.lesson.is_dropped:
            return False
        self.unchecked -= 1
        return True

    def answer(self, asking: Asking) -> None:
        """One query, or a small batch."""
        everything, effort = np.arange(asking.count), self.effort
        if self.is_learning:
            asking.answer_to_learn(everything)
            order = self._random.permutation(asking.count) if asking.count > _GUESSED_FROM else everything
            for picks in (order[:_GUESSED_FROM], order[_GUESSED_FROM : self.needed]):
                if len(picks) and self.is_learning:
                    self.learn(asking, picks)
            return
        if effort is None:
            self.unchecked -= asking.count
        elif len(picks := self._checked_among(asking.count)):
            asking.answer_to_learn(picks)
            self._check(asking, picks)
            everything = asking.others(picks)
        asking.answer(everything, None if self.lesson.is_dropped else self.effort)

    def notice_commits(self) -> None:
        """Rows that have moved into a new segment may be harder to find there."""
        if self.effort is not None and self._segments != self.lesson.segments:
            self._drift.suspect()
            self.unchecked = 0
        self._segments = self.lesson.segments

    def _gap(self) -> int:
        """Random, so that no pattern in the queries can keep in step with the checks."""
        return int(self._random.geometric(_CHECKED_IF_SUSPICIOUS if self._drift.is_suspicious else _CHECKED))

    def _checked_among(self, count: int) -> np.ndarray:
        picks, at = [], max(self.unchecked, 0)
        while at < count:
            picks.append(at)
            at += self._gap()
        self.unchecked = at - count
        return np.array(picks, np.int64)

    def _observe(self, asking: Sample, picks: np.ndarray) -> None:
        lesson, checked = self.lesson, asking.assess(picks, self._random)
        if len(checked.weights):
            if self._drift.is_alarmed_by(checked):
                lesson.is_dropped = True
            lesson.evidence = lesson.evidence.then(checked, lesson.most)
            self._checks += len(checked.weights)

    def _check(self, asking: Sample, picks: np.ndarray) -> None:
        was_suspicious = self._drift.is_suspicious
        self._observe(asking, picks)
        if self._drift.is_suspicious and not was_suspicious:
            self.unchecked = self._gap() - 1
        if self._checks >= _CHECKS_BETWEEN_FITS and not self.lesson.is_dropped:
            evidence, self._checks = self.lesson.evidence, 0
            if effort := evidence.least_effort(self.recall, asking.least_rows, self._share):
                self._drift.expect(evidence, effort)
                self.effort = effort
            else:
                self._rest()

    def _choose(self, asking: Sample) -> None:
        """Start a contest, if the evidence has become enough for one, or for a sure one."""
        evidence, contest = self.lesson.evidence, self._contest
        if self.lesson.is_dropped or len(evidence.weights) < _GUESSED_FROM:
            return
        is_sure = round(evidence.size) >= min(self.needed, self.lesson.most)
        if contest and (contest.is_sure or not is_sure):
            return
        efforts = {
            effort: share
            for share in (SHARES_FOR_BOLDNESS[::-1] if is_sure else SHARES_FOR_BOLDNESS[1:2])
            if (effort := evidence.least_effort(self.recall, asking.least_rows, share, is_sure))
        }
        if not efforts:
            return self._rest()
        self._contest, self._checks = _Contest(efforts, is_sure, []), 0
        if is_sure:
            self._drift.expect(evidence, next(iter(efforts)))

    def learn(self, asking: Sample, picks: np.ndarray) -> None:
        """From queries that have been answered exactly."""
        glances = self._glances
        if sum(count for count, _ in glances) < _TRIED:
            glances.append((len(picks), asking.work(picks, None)))
            count, work = map(sum, zip(*glances, strict=True))
            if count < _TRIED:
                return
            if work < (LEAST_WORTH_SAVING + self._burden) * count:
                return self._rest()
        # Evidence from elsewhere is fitted first, so that these queries can show whether they are like it.
        self._choose(asking)
        if self.is_learning:
            self._observe(asking, picks)
            self._choose(asking)
        if self.is_learning:
            self._try(asking, picks[:_TRIED])

    def _try(self, asking: Sample, picks: np.ndarray) -> None:
        contest = self._contest
        if not contest or sum(trial[0] for trial in contest.trials) >= _TRIED:
            return
        contest.trials.append([len(picks), *(asking.work(picks, each) for each in (None, *contest.efforts))])
        count, exact, *works = map(sum, zip(*contest.trials, strict=True))
        if count < _TRIED:
            return
        least, effort = min(zip(works, contest.efforts, strict=True))
        if least + count * self._burden * (not contest.is_sure) > GREATEST_SHARE_WORTHWHILE * exact:
            self._rest()
        elif contest.is_sure:
            self._drift.expect(self.lesson.evidence, effort)
            self._share, self.effort, self.unchecked = contest.efforts[effort], effort, self._gap() - 1


def judge(asking: Sample, recall: float, most: int) -> tuple[np.ndarray, Effort | None, Evidence]:
    """Learn from a random sample of a large batch, of at most so many queries.

    Returns those that were answered, the effort for the others, and the evidence.
    """
    most, loss = min(most, _MOST_SAMPLED), 1.0 - recall
    wanted = min(
        round(max(_LEAST_OF_BATCH, _SAMPLED_PER_ROOT * math.sqrt(asking.count), _LOSSES_OF_BATCH / loss)),
        most,
    )
    needed = max(_LEAST_OF_BATCH, round(_LEAST_LOSSES / loss))
    aim = Aim(
        Lesson(most=_MOST_SAMPLED), recall, needed, ASSESSING * wanted / max(asking.count - wanted, wanted, 1)
    )
    order, done = np.random.default_rng(0).choice(asking.count, most, replace=False), 0
    end = _GUESSED_FROM if aim.needed <= most else most + 1
    while aim.is_learning and done < end <= most:
        asking.answer_to_learn(picks := order[done:end])
        aim.learn(asking, picks)
        # Queries that have no hits tell nothing, and unequal numbers of pairs tell less.
        done, enough = end, math.ceil(end * aim.needed / max(round(aim.lesson.evidence.size), 1))
        end = wanted if done < wanted else min(2 * enough - done + _TRIED, max(most, enough))
    return order[:done], aim.effort, aim.lesson.evidence


def answer(asking: Asking, lesson: Lesson, recall: float) -> None:
    """Every query. What a large batch shows is passed on to a lesson that has yet to learn."""
    if asking.count < LARGE_BATCH:
        lesson.aim(recall, asking.count).answer(asking)
        return
    sample, effort, evidence = judge(asking, recall, asking.count // 2)
    asking.answer(asking.others(sample), effort)
    if len(lesson.evidence.weights) < min(len(evidence.weights), _LEAST_OF_STREAM):
        lesson.evidence = Evidence(*(each[: lesson.most].copy() for each in evidence))
