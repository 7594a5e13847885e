"""Files that hold one matrix. All are mapped or read by slice, never loaded whole.

=========================  ==========================================================
.fvecs .ivecs .bvecs       each row: its length as int32, then its values
.fbin .ibin .u8bin .i8bin  the numbers of rows and columns as uint32, then the values
=========================  ==========================================================

Both families are little-endian.
"""

import os
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.extras import import_extra
from engine.formats.chunk import Array

VECS_TYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
BIN_TYPES = {".fbin": "<f4", ".ibin": "<i4", ".u8bin": "u1", ".i8bin": "i1"}


def unreadable(path: str, kind: str, cause: object) -> InvalidInputError:
    """The error for a file that is not what its name says."""
    reason = str(cause).strip().partition("\n")[0].rstrip(".")
    return InvalidInputError(
        f"{path} cannot be read as {kind}: {reason}. Check its suffix, and that it is whole."
    )


def open_npy(path: str) -> Array:
    try:
        array: Array = np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call, unused-ignore]
    except (ValueError, EOFError) as error:
        raise unreadable(path, ".npy", error) from error
    return array


def open_bin(path: str, suffix: str) -> Array:
    dtype, size = np.dtype(BIN_TYPES[suffix]), os.path.getsize(path)
    if size < 8:
        raise unreadable(path, suffix, "it has no header")
    rows, width = np.fromfile(path, "<u4", 2).tolist()
    expected = 8 + rows * width * dtype.itemsize
    if size != expected:
        raise unreadable(
            path, suffix, f"{rows:,} rows of {width:,} take {expected:,} bytes, but it has {size:,}"
        )
    return np.memmap(path, mode="r")[8:].view(dtype).reshape(rows, width)


class Vecs:
    """The rows of a .fvecs, .ivecs or .bvecs file. A slice checks the length that each row states."""

    def __init__(self, path: str, suffix: str) -> None:
        self._path, self._suffix = path, suffix
        self.dtype = np.dtype(VECS_TYPES[suffix])
        size = os.path.getsize(path)
        width = int(np.fromfile(path, "<i4", 1)[0]) if size >= 4 else 0
        row_bytes = 4 + width * self.dtype.itemsize
        if width < 1 or size % row_bytes:
            raise unreadable(path, suffix, f"its {size:,} bytes are not whole rows of {width:,} values")
        self._bytes = np.memmap(path, mode="r").reshape(-1, row_bytes)
        self.shape = (len(self._bytes), width)

    def __getitem__(self, rows: slice) -> Array:
        block = self._bytes[rows]
        # Copying each row as one item is quicker than value by value.
        values = block[:, 4:].view(f"V{block.shape[1] - 4}").copy().view(self.dtype)
        wrong = block[:, :4].view("<i4")[:, 0] != self.shape[1]
        if wrong.any():
            row = (rows.start or 0) + int(wrong.argmax())
            raise unreadable(self._path, self._suffix, f"row {row} has another length than row 0")
        return values


def open_hdf5(path: str, dataset: str) -> Any:
    """The named data set, or the only one. The file closes when the data set is no longer referred to."""
    h5py = import_extra("h5py", "hdf5")
    try:
        file = h5py.File(path, "r")
    except PermissionError:
        raise
    except OSError as error:
        raise unreadable(path, "HDF5", error) from error
    if isinstance(file.get(dataset), h5py.Dataset):
        return file[dataset]
    names = [name for name in file if isinstance(file.get(name), h5py.Dataset)]
    if len(names) == 1 and dataset in ("train", "test") and names[0] not in ("train", "test"):
        return file[names[0]]
    raise InvalidInputError(
        f"{path} has no data set {dataset!r}; it has {', '.join(names) or 'none'}. "
        "Rows are read from 'train' and queries from 'test'; for another, pass the h5py data set itself."
    )
