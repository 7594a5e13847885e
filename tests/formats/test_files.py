import struct
import sys

import h5py
import numpy as np
import pytest

from engine.errors import InvalidInputError, MissingExtraError
from engine.formats import read_queries

ROWS = [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("name", "content", "dtype"),
    [
        ("a.fvecs", struct.pack("<i3fi3f", 3, 1, 2, 3, 3, 4, 5, 6), "float32"),
        ("a.ivecs", struct.pack("<8i", 3, 1, 2, 3, 3, 4, 5, 6), "float64"),
        ("a.bvecs", struct.pack("<i3Bi3B", 3, 1, 2, 3, 3, 4, 5, 6), "uint8"),
        ("a.fbin", struct.pack("<2I6f", 2, 3, 1, 2, 3, 4, 5, 6), "float32"),
        ("a.u8bin", struct.pack("<2I6B", 2, 3, 1, 2, 3, 4, 5, 6), "uint8"),
        ("A.I8BIN", struct.pack("<2I6b", 2, 3, 1, 2, 3, 4, 5, 6), "int8"),
    ],
)
def test_benchmark_layouts(read, save, name, content, dtype):
    path = save(content, name)
    got = read([path, str(path)], chunk_bytes=1)
    assert (got.rows, got.vectors.dtype, got.source.rows) == (ROWS * 2, dtype, 4)
    assert read(path, columns="3").rows == [[3], [6]]
    for damaged in (content[:-1], content + b"\0", content[:3], b""):
        with pytest.raises(InvalidInputError, match="cannot be read"):
            read(save(damaged, name))


def test_every_row_of_fvecs_states_the_same_length(read, save):
    with pytest.raises(InvalidInputError, match="row 1"):
        read(save(struct.pack("<ifif", 1, 1, 2, 1), "a.fvecs"))


def test_npy(read, tmp_path):
    first, second = tmp_path / "a.npy", tmp_path / "b.npy"
    np.save(first, np.asfortranarray(np.array(ROWS, ">f2")))
    np.save(second, np.array([[0, 0, 0], [0, np.nan, 0]], "f2"))
    assert read(first).rows == ROWS
    with pytest.raises(InvalidInputError, match=r"row 3 \(.*b.npy, row 1\)"):
        read([first, second])
    np.save(first, np.array(ROWS[0]))
    assert read_queries(first, dimensions=3).tolist() == ROWS[:1]
    np.save(first, np.empty((0, 3)))
    assert read(first).vectors.shape == (0, 3)
    np.save(first, np.array(ROWS, object))
    with pytest.raises(InvalidInputError, match="cannot be read"):
        read(first)


def test_hdf5_has_rows_in_train_and_queries_in_test(read, tmp_path, monkeypatch):
    path = tmp_path / "a.hdf5"
    with h5py.File(path, "w") as file:
        file["train"], file["neighbors"] = np.array(ROWS, "f4"), [[0]]
    assert read(path).rows == ROWS
    with pytest.raises(InvalidInputError, match="no data set 'test'"):
        read_queries(path, dimensions=3)
    with h5py.File(path, "a") as file:
        file["test"] = [[7, 8, 9]]
        assert read(file["neighbors"]).rows == [[0]]
    assert read_queries(path, dimensions=3).tolist() == [[7, 8, 9]]
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[hdf5\]"'):
        read(path)


@pytest.mark.parametrize("suffix", ["npy", "h5", "parquet", "arrow", "xlsx", "fvecs.gz", "csv.gz"])
@pytest.mark.parametrize("content", [b"", b"1,2\n3,4\n"])
def test_a_file_that_is_not_what_its_name_says(read, save, suffix, content):
    with pytest.raises(InvalidInputError, match=rf"a\.{suffix}"):
        read(save(content, f"a.{suffix}"))


def test_a_missing_file_is_reported_before_any_rows(save, tmp_path, read):
    with pytest.raises(FileNotFoundError):
        read([save("1,nan\n"), tmp_path / "absent.csv"])
    with pytest.raises(InvalidInputError, match="not a regular file"):
        read(tmp_path)
