"""HARP's bottom-up phase: merge the best-scoring pair of clusters under thresholds that loosen.

A merge can raise a cluster's score with a third, so nearest-neighbour chains would be wrong here.
Every pair's score is kept instead, with each cluster's best partner beside it.
"""

from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from engine.ctree.harp_space import Floats, Histograms, Integers, validate

STEPS = 32
BARRED = -np.inf
# The half variance given to a dimension that fails validation: no threshold then selects it.
REJECTED = 2.0
# Below any relevance that standardized rows can have.
ANY_RELEVANCE = -1e30


class Thresholds(NamedTuple):
    """A merge needs `dimensions` dimensions whose relevance is at least `relevance`."""

    dimensions: int
    relevance: float


class Profiles(NamedTuple):
    """What scoring reads of the clusters. Each is a column, so that the inner loop vectorizes."""

    means: NDArray[np.float32]
    half_variances: NDArray[np.float32]


class Pairs(NamedTuple):
    """Every pair's score, and each cluster's best."""

    scores: NDArray[np.float32]
    best: NDArray[np.float32]
    partner: Integers


def loosening(dimensions: int) -> list[Thresholds]:
    """From (d, 1) to (1, 0), and then no threshold at all, so that any number of clusters is reached."""
    steps = zip(np.linspace(dimensions, 1, STEPS), np.linspace(1, 0, STEPS), strict=True)
    return [*(Thresholds(round(count), float(level)) for count, level in steps), Thresholds(0, ANY_RELEVANCE)]


@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def merge_scores(profiles: Profiles, cluster: int, end: int, thresholds: Thresholds) -> NDArray[np.float32]:
    """Score `cluster` with each one before `end`: Σ R* over the dimensions where R* reaches the threshold.

    R* = 1 − (s²_A + s²_B) / 2 − Δ². A pair with too few such dimensions is barred.
    """
    totals, selected = np.zeros(end, np.float32), np.zeros(end, np.int32)
    least = np.float32(thresholds.relevance)
    for dimension in range(len(profiles.means)):
        means, half_variances = profiles.means[dimension], profiles.half_variances[dimension]
        mean, ceiling = means[cluster], np.float32(1) - half_variances[cluster]
        if ceiling < least:
            continue
        for other in range(end):
            gap = means[other] - mean
            relevance = ceiling - half_variances[other] - gap * gap
            totals[other] += relevance if relevance >= least else np.float32(0)
            selected[other] += np.int32(relevance >= least)
    for other in range(end):
        if selected[other] < thresholds.dimensions:
            totals[other] = BARRED
    return totals


@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _score_all(profiles: Profiles, thresholds: Thresholds, scores: NDArray[np.float32]) -> None:
    """Fill the lower triangle: a pair belongs to its later cluster."""
    for cluster in range(len(scores)):
        scores[cluster, :cluster] = merge_scores(profiles, cluster, cluster, thresholds)


@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _rescore(pairs: Pairs, kept: int, gone: int, fresh: NDArray[np.float32]) -> None:
    """Bring the table up to date after `gone` has joined `kept`, whose scores are now `fresh`."""
    pairs.scores[kept, :kept] = fresh[:kept]
    pairs.scores[kept + 1 :, kept] = fresh[kept + 1 :]
    pairs.scores[gone, :] = BARRED
    pairs.scores[:, gone] = BARRED
    pairs.best[gone] = BARRED
    for cluster in range(kept, len(fresh)):
        if cluster > kept and fresh[cluster] > BARRED and fresh[cluster] >= pairs.best[cluster]:
            pairs.partner[cluster], pairs.best[cluster] = kept, fresh[cluster]
        elif cluster == kept or (pairs.best[cluster] > BARRED and pairs.partner[cluster] in (kept, gone)):
            pairs.partner[cluster] = np.argmax(pairs.scores[cluster, : cluster + 1])
            pairs.best[cluster] = pairs.scores[cluster, pairs.partner[cluster]]


class Agglomeration:
    """Clusters of standardized points, one point each at first.

    `sizes`, `means` and `variances` have a slot per cluster. A cluster that was absorbed or set
    aside leaves a slot of size 0 until the thresholds next loosen. Without histograms, no dimension
    fails validation.
    """

    def __init__(self, points: Floats, histograms: Histograms | None) -> None:
        self.sizes = np.ones(len(points), np.intp)
        self.means = points.copy()
        self.variances = np.zeros_like(points)
        self._members = [[row] for row in range(len(points))]
        self._histograms = histograms
        self._steps = iter(loosening(points.shape[1]))
        self._thresholds = next(self._steps)
        self._tabulate()

    def __len__(self) -> int:
        return int(np.count_nonzero(self.sizes))

    def members(self, slots: Integers) -> list[Integers]:
        """The points of each of these clusters."""
        return [np.array(self._members[slot]) for slot in slots]

    def merge_down_to(self, count: int) -> None:
        while len(self) > count:
            cluster = int(self._pairs.best.argmax())
            if self._pairs.best[cluster] > BARRED:
                self._merge(int(self._pairs.partner[cluster]), cluster)
            else:
                self._thresholds = next(self._steps)
                self._tabulate()

    def set_aside(self, slots: NDArray[np.bool_]) -> None:
        """Take these clusters out of the merging, as outliers."""
        self.sizes[slots] = 0
        self._tabulate()

    def _tabulate(self) -> None:
        live = np.flatnonzero(self.sizes)
        self.sizes, self.means, self.variances = self.sizes[live], self.means[live], self.variances[live]
        self._members = [self._members[slot] for slot in live]
        self._profiles = self._profile(slice(None))
        scores = np.full((len(live), len(live)), BARRED, np.float32)
        _score_all(self._profiles, self._thresholds, scores)
        self._pairs = Pairs(scores, scores.max(axis=1), scores.argmax(axis=1))

    def _profile(self, slots: slice) -> Profiles:
        means, variances = self.means[slots], self.variances[slots]
        halves = variances / 2
        if self._histograms is not None and self._thresholds.dimensions:
            halves[~validate(self._histograms, means, variances)] = REJECTED
        return Profiles(np.ascontiguousarray(means.T, np.float32), np.ascontiguousarray(halves.T, np.float32))

    def _merge(self, kept: int, gone: int) -> None:
        share = self.sizes[gone] / (self.sizes[kept] + self.sizes[gone])
        gap = self.means[gone] - self.means[kept]
        within = (1 - share) * self.variances[kept] + share * self.variances[gone]
        self.variances[kept] = within + share * (1 - share) * gap**2
        self.means[kept] += share * gap
        self.sizes[kept] += self.sizes[gone]
        self.sizes[gone] = 0
        self._members[kept] += self._members[gone]

        slot = slice(kept, kept + 1)
        self._profiles.means[:, slot], self._profiles.half_variances[:, slot] = self._profile(slot)
        fresh = merge_scores(self._profiles, kept, len(self.sizes), self._thresholds)
        fresh[self.sizes == 0] = BARRED
        _rescore(self._pairs, kept, gone, fresh)
