"""The exact peers that search files, and the means to drop files from the OS's cache."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tools.benchmark.peers import faiss_file, faiss_index, optional
from tools.benchmark.workload import Workload
from tools.datasets import appearing

Search = Callable[[np.ndarray], Any]
"""Gives the ids of the ten rows nearest to one query."""


class DiskPeer(NamedTuple):
    name: str
    path: Path
    open: Callable[[Path], Search]


def evict(path: Path) -> None:
    for file in (path, *path.rglob("*")):
        if file.is_file():
            with file.open("rb") as stream:
                os.fsync(stream)
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _open_faiss(path: Path) -> Search:
    faiss = optional("faiss")
    index = faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC)
    return lambda query: index.search(query[None], 10)[1][0]


def _write_lance(path: Path, rows: np.ndarray) -> None:
    import pyarrow as pa

    vectors = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])
    optional("lancedb").connect(path).create_table(
        "rows", pa.table({"id": np.arange(len(rows)), "vector": vectors})
    )


def _open_lance(path: Path) -> Search:
    table = optional("lancedb").connect(path).open_table("rows")
    return lambda query: table.search(query).select(["id", "_distance"]).limit(10).to_arrow()["id"].to_numpy()


def open_sqlite(path: Path) -> Any:
    """Through APSW, because Python's own sqlite3 is often built unable to load extensions."""
    connection = optional("apsw").Connection(str(path))
    connection.enable_load_extension(True)
    connection.load_extension(optional("sqlite_vec").loadable_path())
    return connection


def _write_sqlite(path: Path, rows: np.ndarray) -> None:
    with closing(open_sqlite(path)) as connection, connection:
        connection.execute(f"create virtual table items using vec0(vector float[{rows.shape[1]}])")
        numbered = ((number, row.tobytes()) for number, row in enumerate(rows))
        connection.executemany("insert into items(rowid, vector) values (?, ?)", numbered)


def _open_sqlite(path: Path) -> Search:
    connection, select = open_sqlite(path), "select rowid from items where vector match ? and k = 10"
    return lambda query: np.ravel(connection.execute(select, [query.tobytes()]).fetchall())


def disk_peers(work: Workload) -> Iterator[DiskPeer]:
    """Their files are kept between runs."""
    if optional("faiss"):
        file = faiss_file(work, "flat", lambda: faiss_index(work.rows, "Flat"))
        yield DiskPeer("Faiss Flat, mapped", Path(file), _open_faiss)
    for name, module, write, opener in (
        ("LanceDB", "lancedb", _write_lance, _open_lance),
        ("sqlite-vec", "sqlite_vec", _write_sqlite, _open_sqlite),
    ):
        if optional(module):
            path = work.cache / "peers" / f"{work.key}-{module}-{optional(module).__version__}"
            if not path.exists():
                with appearing(path) as partial:
                    write(partial, work.rows)
            yield DiskPeer(name, path, opener)
