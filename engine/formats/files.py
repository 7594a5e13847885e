"""Chooses a file's reader by its suffix."""

import errno
import os
import re
from dataclasses import dataclass, field
from typing import Any

from engine.errors import InvalidInputError
from engine.formats import binary
from engine.formats.pieces import Matrix, Piece

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_PARQUET = (".parquet", ".pq")
_ARROW = (".arrow", ".arrows", ".feather", ".ipc")
_HDF5 = (".hdf5", ".h5")
_JSON_LINES = (".jsonl", ".ndjson")
_COUNTED = (*binary.BIN_TYPES, *binary.TRUTH_SUFFIXES)
_ARCHIVES = {".npz": binary.open_npz, ".safetensors": binary.open_safetensors}
_BINARY = (".npy", *_ARCHIVES, *binary.VECS_TYPES, *_COUNTED, *_HDF5, *_PARQUET, *_ARROW)
_UNREAD = (".json", ".xls", ".xlsx", ".ods", ".zip", ".xz", ".tar", ".pkl", ".pt", ".pth")
# big-ann names the first rows of a file so.
_CROPPED = re.compile(r"\.crop_nb_([0-9]{1,12})$")


@dataclass(frozen=True)
class FileOptions:
    """What a file does not always say about itself."""

    dataset: str = "train"
    dimensions: int | None = None
    text: dict[str, Any] = field(default_factory=dict)
    """Arguments for the reader of delimited text."""


def open_path(path: str, options: FileOptions) -> list[Piece]:
    """Read the header of a file, or of each in a folder. Any suffix that is not known means text."""
    if not os.path.isfile(path):
        if os.path.isdir(path):
            from engine.formats.datasets import open_folder

            return [*open_folder(path)]
        if os.path.exists(path):
            raise InvalidInputError(f"{path} is not a regular file. Save a pipe's output first.")
        raise FileNotFoundError(errno.ENOENT, "No such input file", path)
    stem, suffix = os.path.splitext(_CROPPED.sub("", path.lower()))
    if compression := _COMPRESSIONS.get(suffix):
        suffix = os.path.splitext(stem)[1]
    if suffix in _UNREAD:
        raise InvalidInputError(
            f"{path}: {suffix} files are not read. Use CSV, JSON Lines, Parquet, .npy or .safetensors."
        )
    if compression and suffix in _BINARY:
        raise InvalidInputError(f"{path}: only text is read compressed. Decompress the file first.")
    if suffix in _BINARY and suffix not in _PARQUET + _ARROW:
        return [_open_arrays(path, suffix, options)]
    from engine.formats import datasets, frames

    if suffix in _BINARY:
        return [datasets.Parquet(path) if suffix in _PARQUET else datasets.open_arrow(path)]
    from engine.formats.text import Delimited, JsonLines

    if suffix in _JSON_LINES and not os.path.getsize(path):
        return [frames.Frame((), path)]  # It has no header, so this is how an empty table is written.
    if suffix in _JSON_LINES:
        return [JsonLines(path, compression)]
    return [Delimited(path, compression, **options.text)]


def _open_arrays(path: str, suffix: str, options: FileOptions) -> Piece:
    metric, seekable = None, suffix != ".npz"
    if suffix in _ARCHIVES:
        arrays = {name: array for name, array in _ARCHIVES[suffix](path).items() if array.shape}
        if len(arrays) != 1 and options.dataset not in arrays:
            from engine.formats.frames import Frame

            return Frame(arrays.items(), path)
        array = arrays.get(options.dataset, next(iter(arrays.values())))
    elif suffix in _HDF5:
        array, metric = binary.open_hdf5(path, options.dataset)
    elif suffix in binary.VECS_TYPES:
        array = binary.open_vecs(path, suffix)
    elif suffix in _COUNTED:
        cropped = _CROPPED.search(path.lower())
        array = binary.open_bin(path, suffix, int(cropped[1]) if cropped else None)
    else:
        array = binary.open_npy(path, options.dimensions)
    if array.dtype.names and len(array.shape) == 1:
        from engine.formats.frames import ArrayColumns

        return ArrayColumns(array, path, seekable)
    return Matrix(array, path, seekable, metric)
