"""A dictionary that stands for an index, and seeded changes to apply to both.

The crash and damage tools, and the tests, use it to know what an index must answer.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import engine
from engine.catalog import Store
from engine.catalog.folder import PERMANENT
from engine.catalog.merging import MAX_PENDING_ROWS, MAX_RECENT_DELETIONS

Change = Callable[[Path], object]

# Keys and notes look like this, so that they can be found among a file's bytes.
_LABEL = re.compile(rb"<[0-9a-f]{8}-[0-9]+>")


class Row(NamedTuple):
    """Coordinates are small integers, so distances are exact and ties are many."""

    vector: tuple[float, ...]
    key: str
    year: int
    note: str | None = None


class WrongAnswerError(Exception):
    """The index and the model disagree."""


@dataclass
class Model:
    """What an index with keys, years and notes should hold. Each method returns the same change for it."""

    dimensions: int
    rows: dict[int, Row] = field(default_factory=dict)
    next_id: int = 0

    def copy(self) -> Model:
        """One that later changes do not affect."""
        return Model(self.dimensions, dict(self.rows), self.next_id)

    def build(self, random: np.random.Generator, count: int, **options: Any) -> Change:
        """Replace everything, with ids that are not consecutive."""
        self.rows = {}
        ids = 3 * random.permutation(count)
        vectors, labels = self._invent(random, ids)
        self.next_id = 3 * count - 2
        return lambda path: engine.build(path, vectors, ids=ids, overwrite=True, **labels, **options).close()

    def add(self, random: np.random.Generator, count: int) -> Callable[[Any], object]:
        """Rows with automatic ids."""
        vectors, labels = self._invent(random, np.arange(self.next_id, self.next_id + count))
        self.next_id += count
        return lambda index: index.add(vectors, **labels)

    def upsert(self, random: np.random.Generator, count: int) -> Callable[[Any], object]:
        """New coordinates for some rows, by key."""
        ids = self._choose(random, count)
        vectors = self._vectors(random, len(ids))
        for id_, vector in zip(ids, vectors.tolist(), strict=True):
            self.rows[id_] = self.rows[id_]._replace(vector=tuple(vector))
        keys = [self.rows[id_].key for id_ in ids]
        return lambda index: index.upsert(vectors, keys=keys)

    def update(self, random: np.random.Generator, count: int) -> Callable[[Any], object]:
        """New years, notes or both for some rows, by id or key. The first note adds a column."""
        ids = self._choose(random, count)
        notes = [note if random.random() < 0.8 else None for note in _labels(random, ids)]
        values = {"year": random.integers(2000, 2030, len(ids)).tolist(), "note": notes}
        values.pop(("year", "note", "neither")[random.integers(3)], None)
        for number, id_ in enumerate(ids):
            self.rows[id_] = self.rows[id_]._replace(**{name: new[number] for name, new in values.items()})
        rows = {"ids": ids} if random.integers(2) else {"keys": [self.rows[id_].key for id_ in ids]}
        return lambda index: index.update(**rows, attributes=values)

    def update_where(self, random: np.random.Generator) -> Callable[[Any], object]:
        """One year for all rows of a span of years."""
        first, last, year = *sorted(random.integers(2000, 2030, 2).tolist()), int(random.integers(2000, 2030))
        for id_, row in self.rows.items():
            self.rows[id_] = row._replace(year=year) if first <= row.year <= last else row
        params = {"first": first, "last": last}
        return lambda index: index.update(
            where="year between $first and $last", params=params, attributes={"year": year}
        )

    def delete(self, random: np.random.Generator, count: int) -> Callable[[Any], object]:
        """Some rows, by id. One always stays."""
        ids = self._choose(random, min(count, len(self.rows) - 1))
        for id_ in ids:
            del self.rows[id_]
        return lambda index: index.delete(ids)

    def random_change(self, random: np.random.Generator) -> Change:
        """A backup, or one commit: mostly small, sometimes one that writes, merges or replaces segments."""
        small, large = int(random.integers(1, 20)), MAX_PENDING_ROWS + 1
        choices: list[tuple[int, Callable[[], Change]]] = [
            (6, lambda: committed(self.add(random, small))),
            (3, lambda: committed(self.upsert(random, small))),
            (3, lambda: committed(self.delete(random, small))),
            (3, lambda: committed(self.delete(random, 3), self.add(random, small), self.upsert(random, 2))),
            (1, lambda: committed(self.add(random, large))),
            (1, lambda: committed(self.delete(random, min(len(self.rows) // 2, MAX_RECENT_DELETIONS + 1)))),
            (3, lambda: committed(self.update(random, small))),
            (2, lambda: committed(self.update(random, 3 * large), self.update_where(random))),
            (2, lambda: committed(lambda index: index.compact())),
            (3, lambda: back_up),
            (1, lambda: self.build(random, 300)),
        ]
        weights = np.array([weight for weight, _ in choices])
        return choices[random.choice(len(choices), p=weights / weights.sum())][1]()

    def checks(self) -> Iterator[Callable[[Any], None]]:
        """Questions for an open index. Each raises `WrongAnswerError` on a wrong answer."""
        ids = np.array(sorted(self.rows))
        rows = [self.rows[id_] for id_ in ids.tolist()]
        vectors = np.array([row.vector for row in rows], np.float32)
        keys, years = [row.key for row in rows], [row.year for row in rows]
        yield partial(_expect, "the number of rows", len, len(ids))
        yield partial(_expect, "the rows", lambda index: index.get(ids).tobytes(), vectors.tobytes())
        yield partial(_expect, "the keys' ids", lambda index: index.ids_of(keys).tolist(), ids.tolist())
        yield partial(
            _expect, "the attributes", lambda index: index.attributes(ids)["year"].to_pylist(), years
        )
        yield partial(
            _expect, "the notes", lambda index: _notes(index.attributes(ids)), [row.note for row in rows]
        )
        queries = vectors[:: 1 + len(ids) // 4] + 1
        for where, passing in ((None, np.array(years) > 0), ("year >= 2015", np.array(years) >= 2015)):
            distances = np.sqrt(np.square(vectors[passing] - queries[:, None], dtype=np.float64).sum(axis=2))
            order = np.argsort(distances, axis=1, kind="stable")[:, :5]
            nearest = ids[passing][order].tolist()
            names = [[self.rows[id_].key for id_ in found] for found in nearest]
            expected = np.take_along_axis(distances, order, axis=1).tolist(), nearest, names
            yield partial(_expect, f"a search with {where=}", partial(_search, queries, where), expected)

    def check(self, index: Any) -> None:
        """Raise `WrongAnswerError` unless an open index holds exactly these rows."""
        for check in self.checks():
            check(index)

    def describes(self, path: Path) -> bool:
        """Whether the index at this path holds exactly these rows."""
        with engine.open(path) as index:
            try:
                self.check(index)
            except WrongAnswerError:
                return False
        return True

    def remains(self, path: Path) -> set[str]:
        """The keys and notes that are in a file of this index, and in no row."""
        found = {
            label.decode()
            for file in path.rglob("*")
            if file.is_file()
            for label in _LABEL.findall(file.read_bytes())
        }
        return found.difference(*((row.key, row.note) for row in self.rows.values()))

    def _vectors(self, random: np.random.Generator, count: int) -> Any:
        # Later columns vary less, which gives sketches something to work with.
        spread = np.maximum(40 // np.arange(1, self.dimensions + 1), 1)
        return random.integers(-spread, spread + 1, (count, self.dimensions)).astype(np.float32)

    def _invent(self, random: np.random.Generator, ids: Any) -> tuple[Any, dict[str, Any]]:
        vectors, years = self._vectors(random, len(ids)), random.integers(2000, 2030, len(ids))
        keys = _labels(random, ids.tolist())
        self.rows.update(
            zip(
                ids.tolist(),
                map(Row, map(tuple, vectors.tolist()), keys, years.tolist(), strict=True),
                strict=True,
            )
        )
        return vectors, {"keys": keys, "attributes": {"year": years}}

    def _choose(self, random: np.random.Generator, count: int) -> list[int]:
        return list(random.permutation(list(self.rows))[:count].tolist())


def committed(*steps: Callable[[Any], object]) -> Change:
    """Open the index, and take these steps in one transaction."""

    def change(path: Path) -> None:
        with engine.open(path, writable=True) as index, index.transaction():
            for step in steps:
                step(index)

    return change


def backup_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.backup")


def back_up(path: Path) -> None:
    with engine.open(path) as index:
        index.backup(backup_of(path))


def rows_in(chunks: Iterable[Any]) -> dict[int, Row]:
    """What an index's chunks hold."""
    rows: dict[int, Row] = {}
    for chunk in chunks:
        labels = chunk.keys.to_pylist(), chunk.attributes["year"].to_pylist(), _notes(chunk.attributes)
        rows.update(
            zip(
                chunk.ids.tolist(),
                map(Row, map(tuple, chunk.vectors.tolist()), *labels, strict=True),
                strict=True,
            )
        )
    return rows


def litter(path: Path) -> list[str]:
    """The names in an index's directory that its latest commit does not need."""
    needed = PERMANENT | Store(path).snapshot.file_names
    return sorted(entry.name for entry in path.iterdir() if entry.name not in needed)


def _labels(random: np.random.Generator, ids: list[int]) -> list[str]:
    tag = random.integers(1 << 30)
    return [f"<{tag:08x}-{id_}>" for id_ in ids]


def _notes(attributes: Any) -> list[Any]:
    return (
        list(attributes["note"].to_pylist())
        if "note" in attributes.column_names
        else [None] * len(attributes)
    )


def _search(queries: Any, where: str | None, index: Any) -> tuple[Any, Any, Any]:
    result = index.search(queries, k=5, where=where)
    hits = int((result.ids[0] >= 0).sum())
    return tuple(
        np.asarray(values)[:, :hits].tolist() for values in (result.distances, result.ids, result.keys)
    )


def _expect(what: str, ask: Callable[[Any], object], expected: object, index: Any) -> None:
    try:
        answer = ask(index)
    except engine.InvalidInputError as error:
        raise WrongAnswerError(f"asking for {what} gave: {error}") from error
    if answer != expected:
        raise WrongAnswerError(f"wrong answer for {what}")
