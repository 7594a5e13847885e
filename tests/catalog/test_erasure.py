"""After `compact` or an overwrite, no file of an index holds a deleted or replaced value."""

import shutil

import numpy as np
import pytest

import engine
from engine.catalog import commits, merging
from tests.systems import posix_only
from tools.freeze_format import RELEASED


def found_in(path, values):
    content = b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())
    return [value for value in values if value in content]


class Secrets:
    """Rows whose every value is unique, and those values' bytes."""

    def __init__(self):
        self.random, self.values = np.random.default_rng(0), []

    def texts(self, count, is_secret=True):
        texts = [self.random.bytes(8).hex() for _ in range(count)]
        self.values += [text.encode() for text in texts] * is_secret
        return texts

    def rows(self, count, is_secret=True):
        vectors, numbers = self.random.normal(size=(count, 4)), self.random.integers(2**62, size=count)
        self.values += [value.tobytes() for value in (*vectors, *numbers)] * is_secret
        attributes = {
            "text": self.texts(count, is_secret),
            "number": numbers,
            "is_secret": [is_secret] * count,
        }
        return {"vectors": vectors, "keys": self.texts(count, is_secret), "attributes": attributes}


@pytest.mark.parametrize("ending", ["compact", "compact in a transaction", "overwrite", "delete all"])
@posix_only
def test_values_are_gone_from_everywhere_that_they_have_been(path, monkeypatch, ending):
    monkeypatch.setattr(commits, "MAX_CHANGES", 5)
    monkeypatch.setattr(merging, "MAX_PENDING_ROWS", 30)
    monkeypatch.setattr(merging, "MAX_EDIT_BYTES", 2000)
    secrets = Secrets()
    engine.build(path, **secrets.rows(600, is_secret=False)).close()
    with engine.open(path, writable=True) as index, engine.open(path, writable=True) as other:
        for count in (40, *[2] * 12):
            last = index.add(**secrets.rows(count))[-1]
        for ids in (range(100), [200], [201]):
            other.update(ids, attributes={"text": secrets.texts(len(ids))})
        other.upsert(**secrets.rows(1) | {"keys": None}, ids=[300])
        del secrets.values[-1]
        reader = engine.open(path)
        assert found_in(path, secrets.values) == secrets.values
        index.update([*range(100), 200, 201], attributes={"text": None})
        index.upsert(**secrets.rows(1, is_secret=False), ids=[300])
        index.delete(where="true" if ending == "delete all" else "is_secret")
        if ending == "overwrite":
            engine.build(path, **secrets.rows(5, is_secret=False), overwrite=True).close()
        elif ending == "compact in a transaction":
            with index.transaction():
                index.compact()
                index.add(**secrets.rows(1, is_secret=False))
        else:
            index.compact()
        assert found_in(path, secrets.values) == []
        assert reader.attributes([last])["text"][0].as_py().encode() in secrets.values
        assert other.add(**secrets.rows(1, is_secret=False))[0] > (4 if ending == "overwrite" else last)
        assert index.refresh() and len(index) == len(other)
    assert found_in(path, secrets.values) == [] and engine.verify(path).ok


@pytest.mark.parametrize("rows", [0, 50])
def test_rows_that_never_reached_a_segment_are_gone(path, rows):
    secrets = Secrets()
    engine.build(path, **secrets.rows(rows, is_secret=False)) if rows else engine.build(
        path, np.empty((0, 4))
    )
    segments = list(path.glob("*.segment"))
    with engine.open(path, writable=True) as index:
        index.delete(index.add(**secrets.rows(3)))
        assert found_in(path, secrets.values) == secrets.values
        index.compact()
        assert found_in(path, secrets.values) == [] and list(path.glob("*.segment")) == segments
        commit = index.info.commit
        index.compact()
        assert index.info.commit == commit
        assert index.add(**secrets.rows(1)).tolist() == [rows + 3]


def test_values_are_gone_from_an_index_that_began_in_format_1(path):
    shutil.copytree(RELEASED / "format1" / "grid-changed", path)
    with engine.open(path, writable=True) as index:
        ids = np.append(index.snapshot.pending.ids, index.ids_of(["clé 301", "clé 365"]))
        keys = [key for key in index.keys_of(ids) if len(key) == len("clé 301")]
        values = [*(row.tobytes() for row in index.get(ids)), *(key.encode() for key in [*keys, "clé 397"])]
        assert found_in(path, values) == values
        index.delete(ids)
        index.compact()
    assert found_in(path, values) == []


def test_a_row_that_was_a_vantage_point_is_gone(path):
    def manhattan(a, b):
        return np.abs(a - b).sum()

    vectors = np.random.default_rng(0).normal(size=(300, 4))
    engine.build(path, vectors, metric=manhattan, tree="vptree").close()
    content = min(path.glob("*.segment")).read_bytes()
    first = next(number for number, row in enumerate(vectors) if content.count(row.tobytes()) > 1)
    with engine.open(path, writable=True, metric=manhattan) as index:
        index.delete([first])
        index.compact()
    assert found_in(path, [vectors[first].tobytes()]) == []
