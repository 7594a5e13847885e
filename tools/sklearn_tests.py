"""Run the installed scikit-learn's own neighbours tests, with our estimators in place of its own.

    python -m tools.sklearn_tests [PYTEST OPTIONS]

Only the cases that make one of ours are counted. The status is 1 if a test fails that `DIFFERENCES` lacks.
"""

import os
import sys
from collections import Counter
from collections.abc import Generator
from functools import wraps
from pathlib import Path
from typing import Any

import pytest
from sklearn import neighbors

import engine.sklearn

FILES = ("test_neighbors.py", "test_graph.py", "test_neighbors_pipeline.py", "test_lof.py")
UNSUPERVISED = {"NearestNeighbors", "KNeighborsTransformer", "RadiusNeighborsTransformer"}
_UNSORTED = "it expects a radius query's hits in order of sample; ours are nearest first"
DIFFERENCES = {
    "test_k_and_radius_neighbors_train_is_not_query": _UNSORTED,
    "test_k_and_radius_neighbors_duplicates": _UNSORTED,
    "test_auto_algorithm": "it expects a private attribute to name a tree of scikit-learn's; none is built",
}
"""By test: why some of its cases fail."""


class Substitution:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.made: dict[str, set[str]] = {}
        self.outcomes: dict[str, str] = {}
        self._running = ""
        for name in set(engine.sklearn.__all__) & set(neighbors.__all__):
            setattr(neighbors, name, self._watched(getattr(engine.sklearn, name)))

    def _watched(self, kind: Any) -> Any:
        initialize = kind.__init__

        @wraps(initialize)
        def noting(*arguments: Any, **named: Any) -> None:
            self.made.setdefault(self._running, set()).add(kind.__name__)
            initialize(*arguments, **named)

        kind.__init__ = noting
        return kind

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        self._running = item.nodeid
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or report.failed:
            self.outcomes[report.nodeid] = report.outcome

    def summary(self, cases: list[str]) -> str:
        counts = Counter(self.outcomes[case] for case in cases)
        return f"{counts['passed']} of {counts['passed'] + counts['failed']}"


def main() -> int:
    os.environ["SKLEARN_RUN_FLOAT32_TESTS"] = "1"
    folder, plugin = Path(neighbors.__file__).parent / "tests", Substitution()
    options = [
        "-q",
        "--tb=no",
        "-p",
        "no:cacheprovider",
        "-c",
        os.devnull,
        "--rootdir",
        str(folder.parents[1]),
    ]
    status = pytest.main([*options, *sys.argv[1:], *(str(folder / name) for name in FILES)], [plugin])
    reached = [case for case in plugin.outcomes if case in plugin.made]
    first = [case for case in reached if plugin.made[case] & UNSUPERVISED and "test_lof" not in case]
    print(f"Passed: {plugin.summary(reached)} that reach our estimators.")
    print(f"Of those that reach {', '.join(sorted(UNSUPERVISED))}: {plugin.summary(first)}.")
    failed = Counter(
        case.partition("::")[2].partition("[")[0]
        for case, outcome in plugin.outcomes.items()
        if outcome == "failed"
    )
    for test, count in failed.items():
        print(f"{count} of {test}: {DIFFERENCES.get(test, 'UNEXPECTED')}")
    has_run = reached and status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    return 0 if has_run and failed.keys() <= DIFFERENCES.keys() else 1


if __name__ == "__main__":
    sys.exit(main())
