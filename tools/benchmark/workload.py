"""Rows, held-out queries and a metric, with the checks that every timed answer must pass.

An answer may cover only the first queries. Its distances must be the true least ones, and its ids
distinct rows that really lie at those distances, so that any choice among ties is accepted.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmark.truth import BruteForce, Space
from tools.datasets import cached_array

TOLERANCE = 1e-9
_PAIRS_AT_ONCE = 1 << 12


class WrongAnswerError(Exception):
    """An answer differs from brute force."""


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise WrongAnswerError(problem)


def require_close(found: np.ndarray, true: np.ndarray, problem: str, tolerance: float = TOLERANCE) -> None:
    require(found.shape == true.shape and np.allclose(found, true, rtol=tolerance, atol=1e-11), problem)


def _digest(array: np.ndarray) -> str:
    """Cheap for gigabytes: a sample, and column sums that depend on every value."""
    sample, sums = array[:: len(array) // 1000 + 1], array.sum(axis=0, dtype=np.float64)
    return hashlib.sha256(
        f"{array.shape}{array.dtype}".encode() + sample.tobytes() + sums.tobytes()
    ).hexdigest()[:16]


def stacked(answers: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The (distances, ids) of several calls as one."""
    distances, ids = zip(*answers, strict=True)
    return np.concatenate(distances), np.concatenate(ids)


@dataclass(frozen=True, eq=False)
class Workload:
    """`ids` ascend, and are the row numbers if None. `cache` keeps truths and peers' files."""

    rows: np.ndarray
    queries: np.ndarray
    cache: Path
    metric: str = "euclidean"
    ids: np.ndarray | None = None
    _passed: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict, init=False)

    @cached_property
    def key(self) -> str:
        """Names the rows and metric, whatever the queries."""
        return f"{self.metric}-{_digest(self.rows)}"

    @cached_property
    def space(self) -> Space:
        return Space(self.metric, self.rows)

    def where(self, mask: np.ndarray) -> Workload:
        return replace(self, rows=self.rows[mask], ids=np.flatnonzero(mask))

    def sample(self, rows: int) -> Workload:
        return replace(self, rows=self.rows[np.random.default_rng(1).permutation(len(self.rows))[:rows]])

    def _truth_file(self, question: str) -> Path:
        return self.cache / "truth" / f"{self.key}-{_digest(self.queries)}-{question}.npy"

    def nearest(self, k: int) -> np.ndarray:
        """Each query's k least distances."""
        file = self._truth_file(f"nearest{k}")
        return cached_array(file, lambda: BruteForce(self.space, self.queries, k).add(self.rows).distances)

    def counts(self, radius: float) -> np.ndarray:
        file = self._truth_file(f"within{radius:.12g}")
        return cached_array(
            file, lambda: BruteForce(self.space, self.queries, 1, radius).add(self.rows).counts
        )

    def typical_radius(self, k: int) -> float:
        """Holds k rows for half of the queries. Nudged, so that no row lies on it within rounding."""
        return float(np.median(self.nearest(k)[:, -1])) * (1 + 1e-6)

    def distances_to(self, queries: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The true distance of each pair of a query's number and an id. No pair may come twice."""
        places = ids if self.ids is None else self.ids.searchsorted(ids)
        require(((places >= 0) & (places < len(self.rows))).all(), "an id is not among the rows")
        require(self.ids is None or np.array_equal(self.ids[places], ids), "an id is not among the rows")
        require(np.diff(np.sort(queries * len(self.rows) + places)).all(), "a row was returned twice")
        found = np.empty(len(ids))
        for start in range(0, len(ids), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            found[part] = self.space.between(self.rows[places[part]], self.queries[queries[part]])
        return found

    def _distances_to_table(self, ids: np.ndarray) -> np.ndarray:
        return self.distances_to(np.arange(len(ids)).repeat(ids.shape[1]), ids.ravel()).reshape(ids.shape)

    def check_nearest(self, answers: Sequence[Any], k: int = 10, tolerance: float = TOLERANCE) -> None:
        """`tolerance` is for the distances as returned. The ids are always held to the strict one."""
        distances, ids = stacked(answers)
        true = self.nearest(k)[: len(ids)]
        require_close(distances, true, "the distances are not the least", tolerance)
        # Later rounds return the ids that have just passed.
        if ids.shape not in self._passed or not np.array_equal(ids, self._passed[ids.shape]):
            require_close(self._distances_to_table(ids), true, "the ids are not the nearest rows")
            self._passed[ids.shape] = ids

    def recall(self, ids: np.ndarray) -> float:
        """The share of places filled by rows within the true k-th distance."""
        queries, k = np.nonzero(ids >= 0)[0], ids.shape[1]
        limits = self.nearest(k)[queries, -1] * (1 + TOLERANCE)
        return float((self.distances_to(queries, ids[ids >= 0]) <= limits).sum() / ids.size)

    def check_approximate(self, answers: Sequence[Any]) -> None:
        distances, ids = stacked(answers)
        true = self.distances_to(np.nonzero(ids >= 0)[0], ids[ids >= 0])
        require_close(distances[ids >= 0], true, "a distance is not that of its row")

    def check_counts(self, answers: Sequence[np.ndarray], radius: float) -> None:
        counts = np.concatenate(answers)
        require(np.array_equal(counts, self.counts(radius)[: len(counts)]), "a count is wrong")

    def _check_hits(self, queries: np.ndarray, ids: np.ndarray, distances: np.ndarray, radius: float) -> None:
        require_close(distances, self.distances_to(queries, ids), "a distance is not that of its row")
        require((distances <= radius).all(), "a row lies outside the radius")

    def check_within(self, answers: Sequence[Any], radius: float) -> None:
        counts = np.concatenate([np.diff(each.offsets) for each in answers])
        self.check_counts([counts], radius)
        distances, ids = stacked([(each.distances, each.ids) for each in answers])
        self._check_hits(np.arange(len(counts)).repeat(counts), ids, distances, radius)

    def check_join(self, answers: Sequence[Any], radius: float) -> None:
        """For a workload whose queries are its rows."""
        (chunks,) = answers
        left, right, distances = map(np.concatenate, zip(*chunks, strict=True))
        require((left < right).all(), "a pair is not in order")
        self.check_counts([np.bincount(np.append(left, right), minlength=len(self.rows)) + 1], radius)
        self._check_hits(left, right, distances, radius)

    def check_graph(self, answers: Sequence[Any], k: int) -> None:
        """For a workload whose queries are its rows: each row and its neighbours are its k + 1 nearest."""
        distances, ids = stacked(answers)
        with_itself = np.pad(distances, ((0, 0), (1, 0))), np.column_stack([np.arange(len(self.rows)), ids])
        self.check_nearest([with_itself], k + 1)
