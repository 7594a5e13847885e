"""nearpage and the embedded vector stores behind one interface, each called as its own manual advises.

A row has a key, a float32 vector and the attributes of `columns_of`. A call that a store lacks is None.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

import engine
from tools.benchmark.disk_peers import open_sqlite
from tools.benchmark.peers import optional
from tools.benchmark.workload import Workload
from tools.datasets import appearing

Columns = dict[str, list[Any]]

CHUNKS_PER_DOCUMENT, SOURCES, MOST_STARS = 4, 50, 5
_FILLED_AT_ONCE = 5000


def key_of(number: int) -> str:
    return f"chunk-{number}"


def columns_of(numbers: range) -> Columns:
    """The keys and attributes of these rows."""
    return {
        "key": list(map(key_of, numbers)),
        "document": [f"document-{number // CHUNKS_PER_DOCUMENT}" for number in numbers],
        "source": [f"source-{number // CHUNKS_PER_DOCUMENT % SOURCES}" for number in numbers],
        "stars": [number % MOST_STARS + 1 for number in numbers],
        "text": [f"The text of chunk {number}. " * 8 for number in numbers],
    }


class Store:
    """Opens the store in `folder`, or makes it. Searches and listings give keys, and fetch the text too."""

    name: ClassVar[str]
    module: ClassVar[str]
    is_exact: ClassVar[bool] = True
    is_durable: ClassVar[bool] = True
    """Whether a write has been synced to the device when it returns."""

    search_groups: Callable[[np.ndarray, int], list[str]] | None = None
    search_frame: Callable[[np.ndarray, int], Any] | None = None
    fill: Callable[[str, list[str], np.ndarray], None] | None = None
    """Adds an attribute, with a value for each key."""
    backup: Callable[[Path], None] | None = None

    def __init__(self, folder: Path, dimensions: int) -> None:
        self.folder = folder
        self.handle: Any = self._open(dimensions)

    def _open(self, dimensions: int) -> Any:
        raise NotImplementedError

    def add(self, vectors: np.ndarray, columns: Columns) -> None:
        raise NotImplementedError

    def set_stars(self, key: str, stars: int) -> None:
        raise NotImplementedError

    def set_each(self, keys: list[str], stars: list[int]) -> None:
        raise NotImplementedError

    def set_source(self, source: str, stars: int) -> None:
        raise NotImplementedError

    def attribute(self, key: str, name: str) -> Any:
        raise NotImplementedError

    def search(self, query: np.ndarray, k: int, source: str, least_stars: int) -> list[str]:
        raise NotImplementedError

    def search_like(self, key: str, k: int) -> list[str]:
        raise NotImplementedError

    def count(self, source: str, least_stars: int) -> int:
        raise NotImplementedError

    def select(self, document: str) -> list[str]:
        raise NotImplementedError

    def holds(self, key: str) -> bool:
        raise NotImplementedError

    def tidy(self) -> None:
        """What the store advises after a bulk load."""

    def close(self) -> None:
        self.handle.close()


class Nearpage(Store):
    name, module = "nearpage", "engine"
    _WHERE = "source = $source and stars >= $stars"

    def _open(self, dimensions: int) -> Any:
        return engine.create(self.folder, dimensions, dtype="float32", exist_ok=True)

    def add(self, vectors: np.ndarray, columns: Columns) -> None:
        attributes = dict(columns)
        self.handle.add(vectors, keys=attributes.pop("key"), attributes=attributes)

    def set_stars(self, key: str, stars: int) -> None:
        self.handle.update(keys=[key], attributes={"stars": [stars]})

    def set_each(self, keys: list[str], stars: list[int]) -> None:
        self.handle.update(keys=keys, attributes={"stars": stars})

    def set_source(self, source: str, stars: int) -> None:
        self.handle.update(where="source = $source", params={"source": source}, attributes={"stars": stars})

    def fill(self, name: str, keys: list[str], values: np.ndarray) -> None:
        self.handle.update(keys=keys, attributes={name: values})

    def attribute(self, key: str, name: str) -> Any:
        return self.handle.attributes(self.handle.ids_of([key]))[name][0].as_py()

    def backup(self, folder: Path) -> None:
        self.handle.backup(folder)

    def search(self, query: np.ndarray, k: int, source: str, least_stars: int) -> list[str]:
        params = {"source": source, "stars": least_stars}
        return _keys(self.handle.search(query, k, where=self._WHERE, params=params).to_arrow())

    def search_groups(self, query: np.ndarray, k: int) -> list[str]:
        return _keys(self.handle.search(query, k, group_by="document").to_arrow())

    def search_frame(self, query: np.ndarray, k: int) -> Any:
        return self.handle.search(query, k).to_pandas()

    def search_like(self, key: str, k: int) -> list[str]:
        return _keys(self.handle.search_like(keys=[key], k=k).to_arrow())

    def count(self, source: str, least_stars: int) -> int:
        return int(self.handle.count(self._WHERE, params={"source": source, "stars": least_stars}))

    def select(self, document: str) -> list[str]:
        return _keys(self.handle.select("document = $document", params={"document": document}))

    def holds(self, key: str) -> bool:
        return key in self.handle

    def tidy(self) -> None:
        self.handle.compact()


class SqliteVec(Store):
    """With a write-ahead log that is synced at each commit, which is SQLite's quickest durable mode."""

    name, module = "sqlite-vec", "sqlite_vec"
    _SOURCE = "source text"

    def _open(self, dimensions: int) -> Any:
        self.folder.mkdir(exist_ok=True)
        connection = open_sqlite(self.folder / "rows.db")
        connection.pragma("journal_mode", "wal")
        connection.pragma("synchronous", "full")
        connection.pragma("mmap_size", 1 << 31)
        connection.execute(
            f"create virtual table if not exists rows using vec0(key text primary key, "
            f"vector float[{dimensions}], document text, {self._SOURCE}, stars integer, +text text)"
        )
        return connection

    def _keys(self, sql: str, *values: Any) -> list[str]:
        return [row[0] for row in self.handle.execute(sql, values)]

    def add(self, vectors: np.ndarray, columns: Columns) -> None:
        rows = zip(map(np.ndarray.tobytes, vectors), *columns.values(), strict=True)
        with self.handle:
            self.handle.executemany(
                f"insert into rows(vector, {', '.join(columns)}) values (?{', ?' * len(columns)})", rows
            )

    def set_stars(self, key: str, stars: int) -> None:
        self.handle.execute("update rows set stars = ? where key = ?", (stars, key))

    def set_each(self, keys: list[str], stars: list[int]) -> None:
        with self.handle:
            self.handle.executemany("update rows set stars = ? where key = ?", zip(stars, keys, strict=True))

    def set_source(self, source: str, stars: int) -> None:
        self.handle.execute("update rows set stars = ? where source = ?", (stars, source))

    def attribute(self, key: str, name: str) -> Any:
        return self._keys(f"select {name} from rows where key = ?", key)[0]

    def backup(self, folder: Path) -> None:
        folder.mkdir()
        with (
            closing(open_sqlite(folder / "rows.db")) as copy,
            copy.backup("main", self.handle, "main") as job,
        ):
            job.step()

    def search(self, query: np.ndarray, k: int, source: str, least_stars: int) -> list[str]:
        sql = "select key, text from rows where vector match ? and k = ? and source = ? and stars >= ?"
        return self._keys(sql, query.tobytes(), k, source, least_stars)

    def search_groups(self, query: np.ndarray, k: int) -> list[str]:
        """No group's best row comes after the first k groups' rows, whose number is known here."""
        near = "select key, text, document, distance from rows where vector match ? and k = ?"
        sql = f"with near as materialized ({near}) select key, text, min(distance) from near"
        sql += " group by document order by 3 limit ?"
        return self._keys(sql, query.tobytes(), k * CHUNKS_PER_DOCUMENT, k)

    def search_like(self, key: str, k: int) -> list[str]:
        sql = (
            "select key, text from rows where vector match (select vector from rows where key = ?) and k = ?"
        )
        return _without(key, self._keys(sql, key, k + 1))

    def count(self, source: str, least_stars: int) -> int:
        return int(
            *self._keys("select count(*) from rows where source = ? and stars >= ?", source, least_stars)
        )

    def select(self, document: str) -> list[str]:
        return self._keys("select key, text from rows where document = ?", document)

    def holds(self, key: str) -> bool:
        return bool(self._keys("select key from rows where key = ?", key))


class PartitionedSqliteVec(SqliteVec):
    """The rows of each source lie together, so a search for one source reads no others."""

    name, _SOURCE = "sqlite-vec, partitioned", "source text partition key, chunk_size=128"


class LanceDB(Store):
    name, module, is_durable = "LanceDB", "lancedb", False
    # Every write leaves a fragment, and its manual advises merging them regularly.
    _WRITES_BETWEEN_MERGES = 100
    _writes = 0

    def _open(self, dimensions: int) -> Any:
        fields = {name: pa.array(values).type for name, values in columns_of(range(1)).items()}
        schema = pa.schema({"vector": pa.list_(pa.float32(), dimensions)} | fields)
        return optional("lancedb").connect(self.folder).create_table("rows", schema=schema, exist_ok=True)

    def _note_write(self) -> None:
        self._writes += 1
        if self._writes % self._WRITES_BETWEEN_MERGES == 0:
            self.handle.optimize()

    def _nearest(self, query: Any, k: int) -> Any:
        return self.handle.search(query).select(["key", "text", "_distance"]).limit(k)

    def add(self, vectors: np.ndarray, columns: Columns) -> None:
        listed = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
        self.handle.add(pa.table({"vector": listed} | columns))
        self._note_write()

    def set_stars(self, key: str, stars: int) -> None:
        self.handle.update(f"key = '{key}'", {"stars": stars})
        self._note_write()

    def set_each(self, keys: list[str], stars: list[int]) -> None:
        values = pa.table({"key": keys, "stars": stars})
        self.handle.merge_insert("key").when_matched_update_all().execute(values)
        self._note_write()

    def set_source(self, source: str, stars: int) -> None:
        self.handle.update(f"source = '{source}'", {"stars": stars})
        self._note_write()

    def fill(self, name: str, keys: list[str], values: np.ndarray) -> None:
        self.handle.merge(pa.table({"key": keys, name: values}), "key")

    def attribute(self, key: str, name: str) -> Any:
        return self.handle.search().where(f"key = '{key}'").select([name]).to_arrow()[name][0].as_py()

    def search(self, query: np.ndarray, k: int, source: str, least_stars: int) -> list[str]:
        return _keys(
            self._nearest(query, k).where(f"source = '{source}' and stars >= {least_stars}").to_arrow()
        )

    def search_frame(self, query: np.ndarray, k: int) -> Any:
        return self._nearest(query, k).to_pandas()

    def search_like(self, key: str, k: int) -> list[str]:
        (vector,) = self.handle.search().where(f"key = '{key}'").select(["vector"]).to_arrow()["vector"]
        return _without(key, _keys(self._nearest(vector.values.to_numpy(), k + 1).to_arrow()))

    def count(self, source: str, least_stars: int) -> int:
        return int(self.handle.count_rows(f"source = '{source}' and stars >= {least_stars}"))

    def select(self, document: str) -> list[str]:
        return _keys(
            self.handle.search().where(f"document = '{document}'").select(["key", "text"]).to_arrow()
        )

    def holds(self, key: str) -> bool:
        return bool(self.handle.count_rows(f"key = '{key}'"))

    def tidy(self) -> None:
        self.handle.optimize()
        for name in ("key", "document", "source"):
            self.handle.create_scalar_index(name)

    def close(self) -> None:
        """It holds nothing open."""


class Chroma(Store):
    """Its only index is a graph, so its searches are approximate."""

    name, module, is_exact = "Chroma", "chromadb", False

    def _open(self, dimensions: int) -> Any:
        chroma = optional("chromadb")
        self._client = chroma.PersistentClient(self.folder, chroma.Settings(anonymized_telemetry=False))
        return self._client.get_or_create_collection("rows", embedding_function=None)

    @staticmethod
    def _where(source: str, least_stars: int) -> dict[str, Any]:
        return {"$and": [{"source": source}, {"stars": {"$gte": least_stars}}]}

    def add(self, vectors: np.ndarray, columns: Columns) -> None:
        others = pa.table(columns).drop_columns(["key", "text"]).to_pylist()
        self.handle.add(columns["key"], vectors, others, columns["text"])

    def set_stars(self, key: str, stars: int) -> None:
        self.handle.update([key], metadatas=[{"stars": stars}])

    def set_each(self, keys: list[str], stars: list[int]) -> None:
        self.fill("stars", keys, np.array(stars))

    def set_source(self, source: str, stars: int) -> None:
        keys = self.handle.get(where={"source": source}, include=[])["ids"]
        self.set_each(keys, [stars] * len(keys))

    def fill(self, name: str, keys: list[str], values: np.ndarray) -> None:
        for start in range(0, len(keys), _FILLED_AT_ONCE):
            at = slice(start, start + _FILLED_AT_ONCE)
            self.handle.update(keys[at], metadatas=[{name: value} for value in values[at].tolist()])

    def attribute(self, key: str, name: str) -> Any:
        return self.handle.get([key], include=["metadatas"])["metadatas"][0][name]

    def search(self, query: np.ndarray, k: int, source: str, least_stars: int) -> list[str]:
        return list(
            self.handle.query(query[None], n_results=k, where=self._where(source, least_stars))["ids"][0]
        )

    def search_like(self, key: str, k: int) -> list[str]:
        vectors = self.handle.get([key], include=["embeddings"])["embeddings"]
        return _without(key, self.handle.query(vectors, n_results=k + 1)["ids"][0])

    def count(self, source: str, least_stars: int) -> int:
        return len(self.handle.get(where=self._where(source, least_stars), include=[])["ids"])

    def select(self, document: str) -> list[str]:
        return list(self.handle.get(where={"document": document})["ids"])

    def holds(self, key: str) -> bool:
        return bool(self.handle.get([key], include=[])["ids"])

    def close(self) -> None:
        self._client.close()


def _keys(table: pa.Table) -> list[str]:
    return list(table["key"].to_pylist())


def _without(key: str, keys: list[str]) -> list[str]:
    return [each for each in keys if each != key][: len(keys) - 1]


def stores() -> list[type[Store]]:
    """Ours, and then the peers that are installed."""
    os.environ["ANONYMIZED_TELEMETRY"] = "False"
    kinds: list[type[Store]] = [Nearpage, SqliteVec, PartitionedSqliteVec, LanceDB, Chroma]
    return [kind for kind in kinds if optional(kind.module)]


def filled(kind: type[Store], work: Workload, folder: Path) -> Store:
    """A store of the workload's rows, in a new folder. A peer's files are kept between runs, and copied."""

    def fill(path: Path) -> None:
        store = kind(path, work.rows.shape[1])
        for start in range(0, len(work.rows), _FILLED_AT_ONCE):
            rows = work.rows[start : start + _FILLED_AT_ONCE]
            store.add(rows, columns_of(range(start, start + len(rows))))
        store.tidy()
        store.close()

    if kind is Nearpage:
        fill(folder)
    else:
        kept = work.cache / "peers" / f"{work.key}-{kind.__name__}-{optional(kind.module).__version__}"
        if not kept.exists():
            with appearing(kept) as partial:
                fill(partial)
        shutil.copytree(kept, folder)
    return kind(folder, work.rows.shape[1])
