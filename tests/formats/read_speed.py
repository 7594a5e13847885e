"""Times `open_source` on each format beside the format's library alone.

Run it as `python tests/formats/read_speed.py`. pytest does not collect it.
Both sides stream the same cached file into C-ordered NumPy blocks and look at every value once.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from engine.formats import open_source

BLOCK_BYTES = 16 << 20
Reader = Callable[[Path], Iterable[Any]]


def blocks(matrix: Any) -> Iterator[Any]:
    step = BLOCK_BYTES // (8 * matrix.shape[1])
    return (np.ascontiguousarray(matrix[start : start + step]) for start in range(0, len(matrix), step))


def tensors(batches: Iterable[Any]) -> Iterator[Any]:
    return (batch.to_tensor().to_numpy() for batch in batches)


def files(folder: Path, rows: Any) -> Iterator[tuple[Path, Reader]]:
    """Write each file, and pair it with the library's way to read it."""
    count, width = rows.shape
    step = BLOCK_BYTES // (8 * width)
    np.save(folder / "a.npy", rows)
    yield folder / "a.npy", lambda path: blocks(np.load(path, mmap_mode="r"))
    np.hstack([np.full((count, 1), width, "<i4").view("<f4"), rows]).tofile(folder / "a.fvecs")
    yield folder / "a.fvecs", lambda path: blocks(np.memmap(path, "<f4", "r").reshape(count, -1)[:, 1:])
    (folder / "a.fbin").write_bytes(np.array(rows.shape, "<u4").tobytes() + rows.tobytes())
    yield folder / "a.fbin", lambda path: blocks(np.memmap(path, "<f4", "r", 8, rows.shape))
    with h5py.File(folder / "a.hdf5", "w") as file:
        file["train"] = rows
    yield folder / "a.hdf5", lambda path: blocks(h5py.File(path)["train"])

    lists = pa.table({"vector": pa.FixedSizeListArray.from_arrays(rows.reshape(-1), width)})
    columns = pa.table({f"x{number}": column for number, column in enumerate(rows.T)})
    pq.write_table(lists, folder / "list.parquet")
    yield (
        folder / "list.parquet",
        lambda path: (b.column(0).flatten().to_numpy() for b in pq.ParquetFile(path).iter_batches(step)),
    )
    pq.write_table(columns, folder / "columns.parquet")
    yield folder / "columns.parquet", lambda path: tensors(pq.ParquetFile(path).iter_batches(step))
    with pa.ipc.new_file(folder / "list.arrow", lists.schema) as writer:
        writer.write_table(lists, step)
    yield (
        folder / "list.arrow",
        lambda path: (
            chunk.flatten().to_numpy()
            for chunk in pa.ipc.open_file(pa.memory_map(str(path))).read_all()[0].chunks
        ),
    )

    text = columns.slice(0, count // 4)
    for name in ("a.csv", "a.csv.gz"):
        with pa.output_stream(folder / name) as stream:
            csv.write_csv(text if name == "a.csv" else text.slice(0, count // 16), stream)
        yield folder / name, lambda path: tensors(csv.open_csv(path))
    np.savetxt(folder / "aligned.txt", rows[: count // 16], "%12.6f")
    yield folder / "aligned.txt", lambda path: [np.loadtxt(path)]


def ours(path: Path) -> None:
    for _ in open_source(path).chunks():
        pass


def library(path: Path, reader: Reader) -> None:
    for block in reader(path):
        block.max()


def seconds(job: Callable[..., None], *arguments: Any) -> float:
    start = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - start


def main(values: int = 12_800_000) -> None:
    print("| file | dimensions | MB | library, ms | nearpage, ms | ratio |\n|---|---|---|---|---|---|")
    for width in (10, 128):
        rows = np.random.default_rng(0).standard_normal((values // width, width), dtype=np.float32)
        with tempfile.TemporaryDirectory() as folder:
            for path, reader in files(Path(folder), rows):
                runs = [(seconds(library, path, reader), seconds(ours, path)) for _ in range(5)]
                theirs, mine = 1e3 * np.min(runs, axis=0)
                size, ratio = path.stat().st_size / 1e6, mine / theirs
                print(f"| {path.name} | {width} | {size:.0f} | {theirs:.1f} | {mine:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
