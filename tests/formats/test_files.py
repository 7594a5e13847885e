import json
import struct
import sys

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
    del got  # Windows cannot rewrite a file that is mapped.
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
    h5py = pytest.importorskip("h5py")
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


@pytest.mark.parametrize("suffix", ["npy", "h5", "parquet", "arrow", "npz", "xlsx", "fvecs.gz", "csv.gz"])
@pytest.mark.parametrize("content", [b"", b"1,2\n3,4\n"])
def test_a_file_that_is_not_what_its_name_says(read, save, suffix, content):
    if suffix == "h5":
        pytest.importorskip("h5py")
    with pytest.raises(InvalidInputError, match=rf"a\.{suffix}"):
        read(save(content, f"a.{suffix}"))


def test_a_missing_file_is_reported_before_any_rows(save, tmp_path, read):
    with pytest.raises(FileNotFoundError):
        read([save("1,nan\n"), tmp_path / "absent.csv"])
    with pytest.raises(InvalidInputError, match="folder of Parquet files"):
        read(tmp_path)


@pytest.mark.parametrize("stated", [2, 1000])
def test_the_first_rows_of_a_big_ann_file(read, save, stated):
    content = struct.pack("<2I6f", stated, 3, 1, 2, 3, 4, 5, 6)
    assert read(save(content, "base.fbin.crop_nb_2")).rows == ROWS
    with pytest.raises(InvalidInputError, match="cannot be read"):
        read(save(content[:-12], "base.fbin.crop_nb_2"))


@pytest.mark.parametrize("suffix", ["ibin", "gt", "bin"])
def test_ground_truth_gives_its_ids(read, save, suffix):
    assert read(save(struct.pack("<8I6f", 2, 3, *range(1, 7), *range(6)), f"a.{suffix}")).rows == ROWS


def safetensors(**tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, (kind, values) in tensors.items():
        offsets = [len(data), len(data := data + values.tobytes())]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def test_safetensors(read, save):
    halves = np.array([[0x3F80, 0xC020], [0x7180, 0x0000]], "<u2")
    content = safetensors(weight=("BF16", halves))
    got = read(save(content, "a.safetensors"), chunk_bytes=1)
    assert (got.rows, got.vectors.dtype) == ([[1, -2.5], [2.0**100, 0]], "float32")
    several = safetensors(n=("I64", np.array([7, 9])), v=("F16", np.array(ROWS, "f2")))
    got = read(save(several, "b.safetensors"), ids="n")
    assert (got.rows, got.ids, got.vectors.dtype) == (ROWS, [7, 9], "float16")
    for damaged in (content[:-1], content[:20], b"", struct.pack("<Q", 2) + b"[]"):
        with pytest.raises(InvalidInputError, match="cannot be read"):
            read(save(damaged, "c.safetensors"))


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_npz(read, tmp_path, write, order):
    path, rows = tmp_path / "a.npz", np.array(ROWS, "f4", order=order)
    write(path, rows)
    assert read([path, path], chunk_bytes=1, missing="mean").rows == ROWS * 2
    write(path, train=rows, test=rows[1:])
    assert (read(path).rows, read_queries(path, dimensions=3).tolist()) == (ROWS, ROWS[1:])
    write(path, a=rows, b=rows[1:], name=["x", "y"], n=[5, 0], n_missing=[False, True])
    got = read(path, columns="a", keys="name", attributes="n", chunk_bytes=1)
    assert (got.rows, got.keys, got.attributes) == (ROWS, ["x", "y"], {"n": [5, None]})
    for options, message in (({}, "several vector columns"), ({"columns": "b", "keys": "name"}, "in length")):
        with pytest.raises(InvalidInputError, match=message):
            read(path, **options)
    write(path, a=rows, name=np.array(["x", "y"], object))
    with pytest.raises(InvalidInputError, match="pickled"):
        read(path, keys="name")


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_npy_fields_may_have_any_name(read, tmp_path):
    np.save(tmp_path / "a.npy", np.array([(1, 2)], [("λ", "f4"), ("φ", "f4")]))
    assert read(tmp_path / "a.npy", columns="φ,λ").rows == [[2, 1]]


def test_text_may_follow_a_typed_table(read, save):
    first = {"x": [1.0], "n": np.int16([5]), "s": ["a"]}
    got = read([first, save("s,n,x\n7,6,2\n"), save("x,n,s\n", "empty.csv")], attributes="n,s")
    assert (got.rows, got.attributes) == ([[1], [2]], {"n": [5, 6], "s": ["a", "7"]})


def test_a_first_file_with_only_a_header_decides_nothing(read, save):
    got = read([save("k,v\n", "a.csv"), save('k,v\na,"[1, 2]"\n', "b.csv")], keys="k")
    assert (got.rows, got.keys) == ([[1, 2]], ["a"])


def test_many_files_hold_few_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    np.save(tmp_path / "a.npy", ROWS)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert read_queries([tmp_path / "a.npy"] * 300, dimensions=3).tolist() == ROWS * 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
