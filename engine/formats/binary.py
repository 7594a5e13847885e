"""Files of arrays, read a slice at a time. All but .npy, .npz and HDF5 are little-endian.

=========================  ==========================================================================
.fvecs .ivecs .bvecs       each row: its length as int32, then its values
.fbin .ibin .u8bin .i8bin  the numbers of rows and columns as uint32, then the values
.gt, and .ibin again       the same for int32 ids, and then as many float32 distances
.safetensors               a header's length as uint64, the header in JSON, then each tensor's values
=========================  ==========================================================================
"""

import json
import math
import os
import zipfile
import zlib
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np

from engine.errors import InvalidInputError
from engine.extras import import_extra
from engine.formats.chunk import Array
from engine.formats.pieces import LazyArray, reading, unreadable

VECS_TYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
BIN_TYPES = {".fbin": "<f4", ".ibin": "<i4", ".u8bin": "u1", ".i8bin": "i1"}
TRUTH_SUFFIXES = (".ibin", ".gt", ".bin")
_TENSOR_TYPES = {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)}
_TENSOR_TYPES |= {"BF16": "<u2", "BOOL": "?"}
# The limit that the format's own library sets.
_LONGEST_TENSOR_HEADER = 100_000_000


def _map(path: str, dtype: Any, offset: int, shape: tuple[int, ...], order: Any, rows: slice) -> Array:
    """Map only these rows where they are consecutive, since address space may be short."""
    if order == "C":
        wanted = range(shape[0])[rows]
        offset += wanted.start * math.prod(shape[1:]) * np.dtype(dtype).itemsize
        shape, rows = (len(wanted), *shape[1:]), slice(None)
    if not math.prod(shape):
        return np.empty(shape, dtype)[rows]
    return np.asarray(np.memmap(path, dtype, "r", offset, shape, order))[rows]


def _mapped(path: str, dtype: Any, offset: int, shape: tuple[int, ...], order: str = "C") -> LazyArray:
    return LazyArray(shape, np.dtype(dtype), partial(_map, path, dtype, offset, shape, order))


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether values are in Fortran's order, and their type."""
    npy: Any = np.lib.format
    major, _ = npy.read_magic(stream)
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, by_columns, dtype = read_header(stream)
    if major == 3 and dtype.names:  # It differs from version 2 only in that names are UTF-8.
        dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    return shape, by_columns, dtype


def open_npy(path: str, dimensions: int | None) -> LazyArray:
    with reading(path, ".npy"), open(path, "rb") as file:
        (shape, by_columns, dtype), start = _npy_header(file), file.tell()
        if dtype.hasobject or not 0 <= math.prod(shape) * dtype.itemsize <= os.path.getsize(path) - start:
            raise ValueError("its values are pickled" if dtype.hasobject else "it is too short")
    shape = (1, *shape) if shape == (dimensions,) and not dtype.names else shape
    return _mapped(path, dtype, start, shape, "F" if by_columns else "C")


def open_bin(path: str, suffix: str, cropped: int | None) -> LazyArray:
    """`cropped` is the rows that the name promises: a file that was cut short may keep the old header."""
    dtype, size = np.dtype(BIN_TYPES.get(suffix, "<i4")), os.path.getsize(path)
    if size < 8:
        raise unreadable(path, suffix, "it has no header")
    rows, width = np.fromfile(path, "<u4", 2).tolist()
    rows = rows if cropped is None else min(rows, cropped)
    values = rows * width * dtype.itemsize
    expected = [8 + values] * (suffix in BIN_TYPES) + [8 + 2 * values] * (suffix in TRUTH_SUFFIXES)
    if size in expected:
        return _mapped(path, dtype, 8, (rows, width))
    if suffix == ".bin":
        raise InvalidInputError(f"{path} does not say its type. Rename it to one of {', '.join(BIN_TYPES)}.")
    raise unreadable(
        path, suffix, f"{rows:,} rows of {width:,} take {expected[0]:,} bytes, but it has {size:,}"
    )


def open_vecs(path: str, suffix: str) -> LazyArray:
    dtype, size = np.dtype(VECS_TYPES[suffix]), os.path.getsize(path)
    width = int(np.fromfile(path, "<i4", 1)[0]) if size >= 4 else 0
    rows, rest = divmod(size, 4 + max(width, 0) * dtype.itemsize)
    if width < 1 or rest:
        raise unreadable(path, suffix, f"its {size:,} bytes are not whole rows of {width:,} values")
    raw = _mapped(path, np.uint8, 0, (rows, size // rows))
    return LazyArray((rows, width), dtype, partial(_read_vecs, path, suffix, raw))


def _read_vecs(path: str, suffix: str, raw: LazyArray, rows: slice) -> Array:
    records = raw[rows]
    # Copying each row as one item is quicker than value by value.
    values = records[:, 4:].view(f"V{records.shape[1] - 4}").copy().view(VECS_TYPES[suffix])
    wrong = records[:, :4].view("<i4")[:, 0] != values.shape[1]
    if wrong.any():
        raise unreadable(path, suffix, f"row {rows.start + wrong.argmax()} has another length than row 0")
    return values


def open_hdf5(path: str, dataset: str) -> tuple[LazyArray, str | None]:
    """The named data set or the only one, and the distance that the file states."""
    h5py = import_extra("h5py", "hdf5")
    with reading(path, "HDF5"), h5py.File(path, "r") as file:
        names = [name for name in file if isinstance(file.get(name), h5py.Dataset)]
        if len(names) == 1 and names[0] not in ("train", "test"):
            dataset = names[0]
        if dataset not in names:
            raise InvalidInputError(
                f"{path} has no data set {dataset!r}; it has {', '.join(names) or 'none'}. Rows are read "
                "from 'train' and queries from 'test'; for another, pass the h5py data set itself."
            )
        found = file[dataset]
        distance = found.attrs.get("distance", file.attrs.get("distance"))
        array = LazyArray(found.shape or (), found.dtype, partial(_read_hdf5, path, dataset))
    return array, None if distance is None else str(np.ravel(distance).astype(str)[0])


def _read_hdf5(path: str, dataset: str, rows: slice) -> Array:
    with reading(path, "HDF5"), import_extra("h5py", "hdf5").File(path, "r") as file:
        return np.asarray(file[dataset][rows])


def open_safetensors(path: str) -> dict[str, LazyArray]:
    tensors = {}
    with reading(path, ".safetensors", LookupError, TypeError, AttributeError), open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _LONGEST_TENSOR_HEADER)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _TENSOR_TYPES:
                raise InvalidInputError(f"{path}: {name!r} is {entry['dtype']}. Save it as float32.")
            start, stop = (8 + length + offset for offset in entry["data_offsets"])
            tensor = _mapped(path, _TENSOR_TYPES[entry["dtype"]], start, tuple(entry["shape"]))
            size = math.prod(tensor.shape) * tensor.dtype.itemsize
            if start + size != stop or stop > os.path.getsize(path):
                raise ValueError(f"it does not hold all of {name!r}")
            if entry["dtype"] == "BF16":
                tensor = replace(tensor, dtype=np.dtype(np.float32), read=partial(_read_bfloat16, tensor))
            tensors[name] = tensor
    return tensors


def _read_bfloat16(halves: LazyArray, rows: slice) -> Array:
    """A bfloat16 is the upper half of a float32."""
    return (halves[rows].astype(np.uint32) << 16).view(np.float32)


def open_npz(path: str) -> dict[str, LazyArray]:
    """The arrays. A boolean `<name>_missing` masks `<name>`, as in an export."""
    with reading(path, ".npz", zipfile.BadZipFile, zlib.error), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): _Member(path, archive, name) for name in archive.namelist()}
    for name, member in list(members.items()):
        mask = members.get(f"{name}_missing")
        if mask and name in members and mask.dtype == bool and mask.shape == member.shape:
            member.mask = members.pop(f"{name}_missing")
    return {name: LazyArray(member.shape, member.dtype, member.read) for name, member in members.items()}


class _Member:
    """An array in an archive. It may be compressed, so its stream stays open from slice to slice."""

    def __init__(self, path: str, archive: zipfile.ZipFile, name: str) -> None:
        self._path, self._name = path, name
        self._stream: IO[bytes] | None = None
        self._whole: Array | None = None
        self.mask: _Member | None = None
        with archive.open(name) as stream:
            self.shape, self._by_columns, self.dtype = _npy_header(stream)
            self._start = stream.tell()

    def read(self, rows: slice) -> Array:
        if self.dtype.hasobject:
            raise InvalidInputError(f"{self._path}: {self._name} is pickled. Save it with .astype(str).")
        wanted = range(self.shape[0])[rows]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with reading(self._path, ".npz", zipfile.BadZipFile, zlib.error):
            if self._stream is None:
                with zipfile.ZipFile(self._path) as archive:
                    self._stream = archive.open(self._name)
                # No row is complete before the last column, so such an array is loaded whole.
                self._whole = np.load(self._stream) if self._by_columns else None
            if self._whole is None:
                self._stream.seek(self._start + wanted.start * row_bytes)
                values = np.frombuffer(self._stream.read(len(wanted) * row_bytes), self.dtype)
            else:
                values = self._whole[rows]
            if wanted.stop == self.shape[0]:
                self._stream.close()
                self._stream = self._whole = None
            values = values.reshape(len(wanted), *self.shape[1:])
        return np.ma.MaskedArray(values, self.mask.read(rows)) if self.mask else values
