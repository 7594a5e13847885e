"""Noticing that queries have become harder than those that were learnt from, by cumulative sums (CUSUM).

Each check adds the log of how much likelier its loss is among harder queries: those of the evidence,
reweighted toward their losses. While nothing changes, at most a share exp(-s) of the sums are above s.
"""

import numpy as np

from engine.planning.request import Effort
from engine.recall.evidence import Evidence, step_of

_SUSPICION, _ALARM = 2.5, 6.5
# The harder queries lose about so many standard deviations more.
_SHIFT = 0.6
# What one query that loses everything may add. It takes three to raise an alarm.
_GREATEST_TILT = 3.0
# A high recall loses too seldom to show a change soon. So the rows that would lose this much are watched too.
_TELLING_LOSS = 0.25


class Drift:
    def __init__(self) -> None:
        self._watched: list[tuple[float, int, float, float]] = []
        self._sums = [0.0, 0.0]

    def expect(self, evidence: Evidence, effort: Effort) -> None:
        """Take these queries as the usual ones."""
        watched = []
        for rows, step in ((effort.rows, step_of(effort)), (evidence.least_rows(_TELLING_LOSS, 0, False), 0)):
            losses = np.append(evidence.losses(rows, step), 1.0)
            tilt = _SHIFT / max(float(losses.std()), _SHIFT / _GREATEST_TILT)
            watched.append((rows, step, tilt, float(np.log(np.exp(tilt * losses).mean()))))
        self._watched = watched

    @property
    def is_suspicious(self) -> bool:
        return max(self._sums) > _SUSPICION

    def suspect(self) -> None:
        self._sums = [max(each, _SUSPICION + 1) for each in self._sums]

    def is_alarmed_by(self, checked: Evidence) -> bool:
        for number, (rows, step, tilt, usual) in enumerate(self._watched):
            for loss in checked.losses(rows, step).tolist():
                self._sums[number] = max(self._sums[number] + tilt * loss - usual, 0.0)
                if self._sums[number] > _ALARM:
                    return True
        return False
