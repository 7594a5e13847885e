"""DBIN (Bennett, Fayyad and Geiger, 1999): scan whole components of a Gaussian mixture.

Rows are stored by component. A search scans components, the query's likeliest first, until the
model gives a probability of 1 − δ that no other component holds a nearer row.
"""

import math
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.utils import gen_batches

from tools.papers.compiled import compiled
from tools.papers.data import Floats, Integers, Rows
from tools.papers.results import Neighbours

SAMPLE = 10_000
ITERATIONS = 10
CHUNK_ROWS = 2_000
# As a share of δ.
NEGLIGIBLE = 1e-4


class DBIN:
    """An approximate index. The model counts as pages that every query reads."""

    def __init__(self, rows: Rows, components: int, block_size: int) -> None:
        sample = rows[np.random.default_rng(0).permutation(len(rows))[:SAMPLE]].astype(np.float64)
        mixture = GaussianMixture(
            components, covariance_type="diag", reg_covar=1e-4, max_iter=ITERATIONS, random_state=0
        )
        with warnings.catch_warnings():
            # It starts from k-means, and the components are described again from all their rows below.
            warnings.simplefilter("ignore", ConvergenceWarning)
            mixture.fit(sample)
        labels = np.concatenate(
            [mixture.predict(rows[chunk]) for chunk in gen_batches(len(rows), CHUNK_ROWS)]
        )
        self._ids = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        self._rows = [rows[ids].astype(np.float64) for ids in self._ids]
        self._norms = [np.einsum("ij,ij->i", part, part) for part in self._rows]
        self._sizes = np.array([len(ids) for ids in self._ids])
        self._means = np.array([part.mean(axis=0) for part in self._rows])
        self._variances = np.array([part.var(axis=0) for part in self._rows]) + mixture.reg_covar
        self._pages = -(-self._sizes // (block_size // rows[0].nbytes))
        self._model_pages = -(-len(self._ids) * (2 * rows[0].nbytes + 8) // block_size)

    def search(self, queries: Rows, count: int, delta: float) -> Neighbours:
        ids = np.full((len(queries), count), -1)
        scanned = np.array([self._search(*pair, delta) for pair in zip(queries, ids, strict=True)])
        percentage = 100 * (scanned @ self._sizes) / self._sizes.sum()
        return Neighbours(ids, percentage, scanned @ self._pages + self._model_pages)

    def _search(self, row: Rows, ids: Integers, delta: float) -> Integers:
        """Fill `ids`. Return 1 for each component scanned."""
        query = row.astype(np.float64)
        gaps = (self._means - query) ** 2
        likelihood = np.log(self._sizes) - (gaps / self._variances + np.log(self._variances)).sum(axis=1) / 2
        # Nearer rows are rare, so a component's count of them is Poisson with this mean.
        expected = self._sizes.astype(np.float64)
        squares, scanned = np.full(len(ids), np.inf), np.zeros(len(self._ids), np.int64)
        component = likelihood.argmax()
        while True:
            scanned[component], expected[component] = 1, 0
            fresh = self._norms[component] - 2 * (self._rows[component] @ query) + query @ query
            nearer = fresh < squares[-1]
            if nearer.any():
                merged = np.concatenate([squares, fresh[nearer]])
                best = np.argpartition(merged, len(ids) - 1)[: len(ids)]
                best = best[np.argsort(merged[best])]
                squares, ids[:] = merged[best], np.concatenate([ids, self._ids[component][nearer]])[best]
                # The radius only shrinks, so a count that is negligible stays so.
                open_ = expected > delta * NEGLIGIBLE
                chances = ball_probabilities(gaps[open_], self._variances[open_], squares[-1])
                expected[open_] = self._sizes[open_] * chances
            if np.isinf(squares[-1]) and not scanned.all():
                component = np.where(scanned, -np.inf, likelihood).argmax()
            elif expected.sum() > -math.log1p(-delta):
                component = expected.argmax()
            else:
                return scanned


@compiled
def ball_probabilities(gaps: Floats, variances: Floats, square: float) -> Floats:
    """Per Gaussian, the chance that ‖x − q‖² ≤ `square`; `gaps` holds (mean − q)² by axis.

    The saddlepoint approximation stays accurate far into the lower tail, where the search stops.
    Near the mean it is singular, and from there up the answer is 1: such a component is always read.
    """
    chances, square = np.ones(len(gaps)), max(square, 1e-30)
    for component in range(len(gaps)):
        gap, variance = gaps[component], variances[component]
        if square > 0.95 * (gap.sum() + variance.sum()):
            continue
        # Solve K′(t) = square for the cumulant function K, by Newton's method on 1 / K′.
        t = 0.0
        for _ in range(100):
            slope = curvature = 0.0
            for axis in range(len(gap)):
                shrink = 1 / (1 - 2 * t * variance[axis])
                slope += shrink * (variance[axis] + gap[axis] * shrink)
                curvature += 2 * variance[axis] * shrink**2 * (variance[axis] + 2 * gap[axis] * shrink)
            if abs(slope - square) < 1e-4 * square:
                break
            t = min(t - (slope - square) / curvature * slope / square, t / 10)
        cumulant = 0.0
        for axis in range(len(gap)):
            stretch = 1 - 2 * t * variance[axis]
            cumulant += t * gap[axis] / stretch - math.log(stretch) / 2
        w = -math.sqrt(2 * (t * slope - cumulant))
        chances[component] = math.erfc(-(w + math.log(t * math.sqrt(curvature) / w) / w) / math.sqrt(2)) / 2
    return chances
