"""HARP's bottom-up phase: merge the best-scoring pair of clusters under thresholds that loosen.

A merge can raise a cluster's score with a third, so nearest-neighbour chains would be wrong here.
Every pair's score is kept instead, with each cluster's best partner beside it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.ctree.harp_space import Histograms, validate
from engine.kernels import spans
from engine.kernels.compiler import EntryPoint, inline, kernel
from engine.kernels.lanes import LANES, at_most, load, only, padded, splat, store
from engine.kernels.scalars import greater, lesser
from engine.kernels.spans import Longs, as_bytes, copy, subspan
from engine.kernels.structs import Struct
from engine.trees.sampling import Floats, Integers

STEPS = 32  # Of loosening. Each scores every pair again.
BARRED = -np.inf
# The half variance given to a dimension that fails validation: no threshold then selects it.
REJECTED = 2.0
# Below any relevance that standardized rows can have.
ANY_RELEVANCE = -1e30


class Thresholds(NamedTuple):
    """A merge needs `dimensions` dimensions whose relevance is at least `relevance`."""

    dimensions: int
    relevance: float


class Profiles(Struct):
    """What scoring reads of the clusters, in a line for each dimension, and its work space."""

    means: spans.Floats
    half_variances: spans.Floats
    least_dimensions: int
    least_relevance: float
    totals: spans.Floats
    selected: spans.Floats

    def __init__(self, clusters: int, dimensions: int, thresholds: Thresholds) -> None:
        means, half_variances = np.zeros((2, dimensions, padded(clusters)), np.float32)
        totals, selected = np.zeros((2, padded(clusters)), np.float32)
        super().__init__(means=means, half_variances=half_variances, totals=totals, selected=selected)
        self.least_dimensions, self.least_relevance = thresholds

    def describe(self, places: slice, means: Floats, half_variances: Floats) -> None:
        self.array("means")[:, places], self.array("half_variances")[:, places] = means.T, half_variances.T


class Pairs(NamedTuple):
    """Every pair's score, and each cluster's best. A pair belongs to its later cluster."""

    scores: NDArray[np.float32]
    best: NDArray[np.float32]
    partner: NDArray[np.int64]


def loosening(dimensions: int) -> list[Thresholds]:
    """From (d, 1) to (1, 0), and then no threshold at all, so that any number of clusters is reached."""
    steps = zip(np.linspace(dimensions, 1, STEPS), np.linspace(1, 0, STEPS), strict=True)
    return [*(Thresholds(round(count), float(level)) for count, level in steps), Thresholds(0, ANY_RELEVANCE)]


@kernel
def _score(profiles: Profiles, cluster: int, end: int, scores: spans.Floats) -> None:
    """Score `cluster` with each one before `end`: Σ R* over the dimensions where R* reaches the threshold.

    R* = 1 − (s²_A + s²_B) / 2 − Δ². A pair with too few such dimensions is barred.
    """
    totals, selected, room = profiles.totals, profiles.selected, len(profiles.totals)
    zero, one, least = splat(0.0), splat(1.0), splat(profiles.least_relevance)
    for first in range(0, end, LANES):
        store(totals, first, zero)
        store(selected, first, zero)
    for line in range(0, len(profiles.means), room):
        means, half_variances = (
            subspan(profiles.means, line, room),
            subspan(profiles.half_variances, line, room),
        )
        mean, ceiling = splat(means[cluster]), one - splat(half_variances[cluster])
        if not at_most(least, ceiling):
            continue
        for first in range(0, end, LANES):
            gaps = load(means, first) - mean
            relevances = ceiling - load(half_variances, first) - gaps * gaps
            relevant = at_most(least, relevances)
            store(totals, first, load(totals, first) + only(relevances, relevant, zero))
            store(selected, first, load(selected, first) + only(one, relevant, zero))
    for first in range(0, end, LANES):
        allowed = at_most(splat(profiles.least_dimensions), load(selected, first))
        store(totals, first, only(load(totals, first), allowed, splat(BARRED)))
    copy(as_bytes(subspan(totals, 0, end)), as_bytes(scores))


@inline
def _choose_partner(scores: spans.Floats, best: spans.Floats, partner: Longs, cluster: int) -> None:
    row, chosen, highest = subspan(scores, cluster * len(best), cluster), 0, BARRED
    for other in range(cluster):
        if row[other] > highest:
            chosen, highest = other, row[other]
    partner[cluster], best[cluster] = chosen, highest


@EntryPoint
def score_all(profiles: Profiles, count: int, scores: spans.Floats) -> None:
    """Fill the lower triangle."""
    for cluster in range(count):
        _score(profiles, cluster, cluster, subspan(scores, cluster * count, count))


@EntryPoint
def _rescore(
    profiles: Profiles,
    scores: spans.Floats,
    best: spans.Floats,
    partner: Longs,
    sizes: Longs,
    kept: int,
    gone: int,
) -> None:
    """Bring the table up to date after `gone` has joined `kept`."""
    count = len(sizes)
    # Nothing reads the row of a cluster that has gone, so it can hold the new scores.
    fresh = subspan(scores, gone * count, count)
    _score(profiles, kept, count, fresh)
    best[gone] = BARRED
    for cluster in range(count):
        if sizes[cluster] and cluster > gone:
            scores[cluster * count + gone] = BARRED
        if sizes[cluster] and cluster != kept:
            scores[greater(cluster, kept) * count + lesser(cluster, kept)] = fresh[cluster]
    for cluster in range(kept, count):
        if not sizes[cluster]:
            continue
        is_stale = (partner[cluster] == kept) | (partner[cluster] == gone)
        if cluster > kept and fresh[cluster] > BARRED and fresh[cluster] >= best[cluster]:
            partner[cluster], best[cluster] = kept, fresh[cluster]
        elif cluster == kept or (best[cluster] > BARRED and is_stale):
            _choose_partner(scores, best, partner, cluster)


class Agglomeration:
    """Clusters of standardized points, one point each at first.

    `sizes`, `means` and `variances` have a place per cluster. A cluster that was absorbed or set
    aside leaves a place of size 0 until the thresholds next loosen. Without histograms, no dimension
    fails validation.
    """

    def __init__(self, points: Floats, histograms: Histograms | None) -> None:
        self.sizes = np.ones(len(points), np.int64)
        self.means = points.copy()
        self.variances = np.zeros_like(points)
        self._members = [[row] for row in range(len(points))]
        self._histograms = histograms
        self._steps = iter(loosening(points.shape[1]))
        self._thresholds = next(self._steps)
        self._tabulate()

    def __len__(self) -> int:
        return int(np.count_nonzero(self.sizes))

    def members(self, places: Integers) -> list[Integers]:
        """The points of each of these clusters."""
        return [np.array(self._members[place]) for place in places]

    def merge_down_to(self, count: int) -> None:
        while len(self) > count:
            cluster = int(self._pairs.best.argmax())
            if self._pairs.best[cluster] > BARRED:
                self._merge(int(self._pairs.partner[cluster]), cluster)
            else:
                self._thresholds = next(self._steps)
                self._tabulate()

    def set_aside(self, places: NDArray[np.bool_]) -> None:
        """Take these clusters out of the merging, as outliers."""
        self.sizes[places] = 0
        self._tabulate()

    def _tabulate(self) -> None:
        live = np.flatnonzero(self.sizes)
        self.sizes, self.means, self.variances = self.sizes[live], self.means[live], self.variances[live]
        self._members = [self._members[place] for place in live]
        self._profiles = Profiles(len(live), self.means.shape[1], self._thresholds)
        self._describe(slice(len(live)))
        scores = np.full((len(live), len(live)), BARRED, np.float32)
        score_all(self._profiles, len(live), scores)
        self._pairs = Pairs(scores, scores.max(axis=1), scores.argmax(axis=1))

    def _describe(self, places: slice) -> None:
        means, variances = self.means[places], self.variances[places]
        halves = variances / 2
        if self._histograms is not None and self._thresholds.dimensions:
            halves[~validate(self._histograms, means, variances)] = REJECTED
        self._profiles.describe(places, means, halves)

    def _merge(self, kept: int, gone: int) -> None:
        share = self.sizes[gone] / (self.sizes[kept] + self.sizes[gone])
        gap = self.means[gone] - self.means[kept]
        within = (1 - share) * self.variances[kept] + share * self.variances[gone]
        self.variances[kept] = within + share * (1 - share) * gap**2
        self.means[kept] += share * gap
        self.sizes[kept] += self.sizes[gone]
        self.sizes[gone] = 0
        self._members[kept] += self._members[gone]

        self._describe(slice(kept, kept + 1))
        _rescore(self._profiles, *self._pairs, self.sizes, kept, gone)
