"""Measured rows, kept as one JSON file for each section."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tools.datasets import appearing


class Target(NamedTuple):
    must: float | None = None
    goal: float | None = None
    at_most: bool = False


NO_TARGET = Target()
NO_SLOWER = Target(1)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{figure(seconds / size)} {unit}"


def amount(count: float) -> str:
    unit, size = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{figure(count / size)} {unit}"


@dataclass
class Row:
    """A line of a table. Without a value, the case failed and `ours` says why."""

    case: str
    ours: str
    beside: str
    value: float | None
    target: Target = NO_TARGET
    unit: str = "×"
    details: dict[str, Any] = field(default_factory=dict)

    def margin(self, bar: float | None) -> float | None:
        """1 or more where the value reaches the bar."""
        if bar is None or self.value is None:
            return None
        return bar / max(self.value, 1e-12) if self.target.at_most else self.value / bar

    @property
    def verdict(self) -> str:
        must, goal = self.margin(self.target.must), self.margin(self.target.goal)
        if self.value is None:
            return "**failed**"
        if must is None:
            return ""
        return "**missed**" if must < 1 else "goal met" if goal is not None and goal >= 1 else "met"

    def cells(self) -> list[str]:
        sign = "≤ " if self.target.at_most else ""
        bars = ["" if bar is None else f"{sign}{figure(bar)}{self.unit}" for bar in self.target[:2]]
        measured = "" if self.value is None else figure(self.value) + self.unit
        return [self.case, self.ours, self.beside, measured, *bars, self.verdict]


class Results:
    """Every row is printed and saved as it comes, so that a later failure loses nothing."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.failures = folder, 0
        self._section = self._machine = ""
        self._rows: dict[str, Row] = {}
        self._fresh: dict[str, Row] = {}

    def _saved(self, section: str) -> dict[str, Any]:
        path = self.folder / f"{section}.json"
        return dict(json.loads(path.read_text())) if path.exists() else {"machine": "", "rows": []}

    def rows(self, section: str) -> list[Row]:
        return [Row(**row | {"target": Target(*row["target"])}) for row in self._saved(section)["rows"]]

    def machine(self, section: str) -> str:
        return str(self._saved(section)["machine"])

    def _save(self, rows: dict[str, Row]) -> None:
        saved = {"machine": self._machine, "rows": [asdict(row) for row in rows.values()]}
        with appearing(self.folder / f"{self._section}.json") as partial:
            partial.write_text(json.dumps(saved, indent=1))

    @contextmanager
    def section(self, name: str, machine: str, whole: bool) -> Iterator[None]:
        """New rows replace those of the same case. A whole section, once finished, replaces them all."""
        self._section, self._machine, self._fresh = name, machine, {}
        self._rows = {row.case: row for row in self.rows(name)}
        yield
        if whole:
            self._save(self._fresh)

    def add(self, row: Row) -> None:
        case, ours, beside, measured, must, _, verdict = row.cells()
        outcome = f" (must {must}: {verdict})" if must else f" {verdict}"
        print(f"{case:<52} {measured:>8}{outcome:<26} {ours} | {beside}", flush=True)
        self.keep(row)

    @property
    def fresh(self) -> list[Row]:
        """What this run has measured in the current section."""
        return list(self._fresh.values())

    def keep(self, row: Row) -> None:
        self.failures += row.value is None
        self._rows[row.case] = self._fresh[row.case] = row
        self._save(self._rows)

    def clear_failure(self, case: str) -> None:
        """Forget that the case failed in an earlier run."""
        if case in self._rows and self._rows[case].value is None:
            del self._rows[case]
