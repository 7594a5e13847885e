"""Reading each format, beside the format's library alone.

Both sides stream the same cached file into C-ordered NumPy blocks and look at every value once.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from engine.formats import open_source
from tools.benchmark.race import timed
from tools.benchmark.results import Row, Target, amount, duration
from tools.benchmark.run import Run
from tools.benchmark.workload import require

BLOCK_BYTES = 16 << 20
Reader = Callable[[Path], Iterable[Any]]


def blocks(matrix: Any) -> Iterator[Any]:
    step = BLOCK_BYTES // (8 * matrix.shape[1])
    return (np.ascontiguousarray(matrix[start : start + step]) for start in range(0, len(matrix), step))


def tensors(batches: Iterable[Any]) -> Iterator[Any]:
    return (batch.to_tensor().to_numpy() for batch in batches)


def files(folder: Path, rows: Any) -> Iterator[tuple[Path, Reader]]:
    """Write each file, and pair it with the library's way to read it."""
    import h5py

    count, width = rows.shape
    step = BLOCK_BYTES // (8 * width)
    np.save(folder / "rows.npy", rows)
    yield folder / "rows.npy", lambda path: blocks(np.load(path, mmap_mode="r"))
    np.hstack([np.full((count, 1), width, "<i4").view("<f4"), rows]).tofile(folder / "rows.fvecs")
    yield folder / "rows.fvecs", lambda path: blocks(np.memmap(path, "<f4", "r").reshape(count, -1)[:, 1:])
    (folder / "rows.fbin").write_bytes(np.array(rows.shape, "<u4").tobytes() + rows.tobytes())
    yield folder / "rows.fbin", lambda path: blocks(np.memmap(path, "<f4", "r", 8, rows.shape))
    with h5py.File(folder / "rows.hdf5", "w") as file:
        file["train"] = rows
    yield folder / "rows.hdf5", lambda path: blocks(h5py.File(path)["train"])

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
    for name in ("rows.csv", "rows.csv.gz"):
        with pa.output_stream(folder / name) as stream:
            csv.write_csv(text if name == "rows.csv" else text.slice(0, count // 16), stream)
        yield folder / name, lambda path: tensors(csv.open_csv(path))
    np.savetxt(folder / "aligned.txt", rows[: count // 16], "%12.6f")
    yield folder / "aligned.txt", lambda path: [np.loadtxt(path)]


def _ours(path: Path) -> int:
    return sum(chunk.vectors.size for chunk in open_source(path).chunks())


def _library(path: Path, reader: Reader) -> int:
    values = 0
    for block in reader(path):
        block.max()
        values += block.size
    return values


def _compare(case: str, path: Path, reader: Reader) -> Row:
    times: list[tuple[float, float]] = []
    while len(times) < 2 or (len(times) < 7 and np.sum(times) < 0.4):
        (theirs, expected), (ours, values) = (
            timed(partial(_library, path, reader)),
            timed(partial(_ours, path)),
        )
        require(values == expected, f"{values} values were read, of {expected}")
        times.append((ours, theirs))
    ours, theirs = map(float, np.min(times, axis=0))
    beside = f"{duration(theirs)} for {amount(path.stat().st_size)}"
    return Row(case, duration(ours), beside, ours / theirs, Target(1.5, at_most=True))


def formats(run: Run) -> None:
    if not run.chosen("generated"):
        return
    for width in (10, 128):
        shape = (run.size(12_800_000, quick=64_000) // width, width)
        rows = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        with run.temporary() as folder:
            for path, reader in files(folder, rows):
                with run.case(case := f"{path.name}, {width} dimensions"):
                    run.add(_compare(case, path, reader))
