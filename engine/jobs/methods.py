"""The jobs as methods, which an index and a sharded index both have."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from engine.arguments import whole_number
from engine.info import Info
from engine.jobs.clustering import Clustering, Duplicates
from engine.planning.request import checked_limit, checked_recall
from engine.progress import OnProgress, reporting
from engine.threads import thread_count


class WholeJobs(ABC):
    @property
    @abstractmethod
    def info(self) -> Info: ...

    @abstractmethod
    def _clustered(
        self,
        radius: float,
        min_samples: int,
        recall: float,
        where: str | None,
        params: Any,
        threads: int | None,
        report: OnProgress | None,
    ) -> Clustering: ...

    def duplicates(
        self,
        radius: float,
        where: str | None = None,
        recall: float | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        threads: int | None = None,
        progress: OnProgress | bool | None = None,
    ) -> Duplicates:
        """Group the rows that chains of steps of at most `radius` connect, without listing their pairs.

        Rows that fail `where` take no part. With `recall`, at least that share of the pairs within the
        radius end in one group; a group may then be split, but none is joined wrongly.
        """
        recall = checked_recall(recall)
        radius, threads = checked_limit(radius, "radius", self.info.metric), _checked(threads)
        with reporting(progress) as report:
            return self._clustered(radius, 1, recall, where, params, threads, report).as_duplicates()

    def dbscan(
        self,
        eps: float,
        min_samples: int = 5,
        *,
        where: str | None = None,
        params: Mapping[str, Any] | None = None,
        threads: int | None = None,
        progress: OnProgress | bool | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids, ascending, and the labels that scikit-learn's DBSCAN gives rows in that order.

        A core row has `min_samples` rows within `eps`, itself included. Noise is -1.
        """
        eps, min_samples = (
            checked_limit(eps, "eps", self.info.metric),
            whole_number(min_samples, "min_samples"),
        )
        with reporting(progress) as report:
            ids, labels, _ = self._clustered(eps, min_samples, 1.0, where, params, _checked(threads), report)
        return ids, labels


def _checked(threads: int | None) -> int | None:
    return None if threads is None else thread_count(threads)
