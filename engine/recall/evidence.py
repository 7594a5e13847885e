"""What assessed queries show, and the least effort that keeps a recall with confidence."""

import bisect
import math
from typing import NamedTuple

import numpy as np

from engine.planning.request import Effort
from engine.search.assessing import BOLDEST_STEP, BOLDNESS_STEP

MOST_ASSESSED = 32
"""Of one query's hits."""
# Above the 1.64 of a normal mean at 95%, since losses are skewed, and the same sample picks the effort.
_STANDARD_ERRORS = 2.3
SHARES_FOR_BOLDNESS = (0.1, 0.3, 0.6)
"""Of the misses that a recall allows, what boldness may cause by itself. More rows must make up for them."""


class Evidence(NamedTuple):
    """A line for each query that has hits. One that they do not fill goes on with hits that need nothing."""

    rows: np.ndarray
    """For each assessed hit, the least `Effort.rows` that visits it."""
    steps: np.ndarray
    """And the boldest step at which it survives."""
    assessed: np.ndarray
    weights: np.ndarray
    """1 if recall is a mean over queries. The number of hits if it is a share of all pairs."""

    @property
    def size(self) -> float:
        """How many queries of equal weight would tell as much."""
        return float(self.weights.sum() ** 2 / (self.weights @ self.weights)) if len(self.weights) else 0.0

    def then(self, later: Evidence, most: int) -> Evidence:
        """The last `most` queries of both."""
        pairs = zip(self, later, strict=True)
        return Evidence(*(np.concatenate(pair)[-most:] for pair in pairs)) if len(self.weights) else later

    def losses(self, rows: float, step: int) -> np.ndarray:
        """For each query, the share of its hits that this effort misses."""
        return np.asarray(np.count_nonzero((self.rows > rows) | (self.steps < step), axis=1) / self.assessed)

    def mean_loss(self, rows: float, step: int) -> float:
        return float(self.losses(rows, step) @ self.weights / self.weights.sum())

    def loss_bound(self, rows: float, step: int) -> float:
        """An upper confidence bound on the mean loss.

        One more query is imagined, which loses every hit. It stands for the rare kinds that a sample lacks.
        """
        losses = np.append(self.losses(rows, step), 1.0)
        weights = np.append(self.weights, self.weights.sum() / self.size)
        weights /= weights.sum()
        mean = float(losses @ weights)
        return mean + _STANDARD_ERRORS * float(np.linalg.norm(weights * (losses - mean)))

    def least_rows(self, loss: float, step: int, is_bounded: bool) -> float:
        """That lose no more than this: by the bound, or else in the sample. Infinite if none do."""
        needs, loss_at = np.unique(self.rows), self.loss_bound if is_bounded else self.mean_loss
        at = bisect.bisect_left(needs, True, key=lambda rows: loss_at(rows, step) <= loss)
        return float(needs[at]) if at < len(needs) else math.inf

    def least_effort(
        self, recall: float, least_rows: float, share: float, is_bounded: bool = True
    ) -> Effort | None:
        """`share` is for boldness. None if there are too few queries to justify any."""
        loss = 1.0 - recall

        def is_too_bold(step: int) -> bool:
            if is_bounded and self.loss_bound(math.inf, step) > loss:
                return True
            return self.mean_loss(math.inf, step) > share * loss

        step = bisect.bisect_left(range(BOLDEST_STEP + 1), True, key=is_too_bold) - 1
        if step < 0:
            return None
        rows = max(self.least_rows(loss, step, is_bounded), least_rows)
        return Effort(rows, step * BOLDNESS_STEP, self.mean_loss(rows, step))


NO_EVIDENCE = Evidence(np.empty((0, 0)), np.empty((0, 0)), np.empty(0), np.empty(0))


def step_of(effort: Effort) -> int:
    return round(effort.boldness / BOLDNESS_STEP)


def chosen_hits(counts: np.ndarray, width: int, random: np.random.Generator) -> np.ndarray:
    """For each query, `width` ranks among its hits, or all of them and then -1. Each is as likely as any."""
    strides = np.maximum(counts / width, 1.0)[:, None]
    ranks = ((np.arange(width) + random.random((len(counts), 1))) * strides).astype(np.int64)
    return np.where(ranks < counts[:, None], ranks, -1)
