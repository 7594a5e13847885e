"""Chooses a file's reader by its suffix."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from engine.errors import InvalidInputError
from engine.formats import binary
from engine.formats.parts import ArrayPart, Part

PARQUET_SUFFIXES = (".parquet", ".pq")
ARROW_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
_HDF5_SUFFIXES = (".hdf5", ".h5")
_ARRAY_SUFFIXES = (".npy", *binary.VECS_TYPES, *binary.BIN_TYPES, *_HDF5_SUFFIXES)
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_UNREAD_SUFFIXES = (".npz", ".json", ".jsonl", ".xls", ".xlsx", ".ods", ".zip", ".xz", ".tar", ".pkl", ".bin")


@dataclass(frozen=True)
class FileOptions:
    """What a file does not always say about itself. None leaves it to be worked out."""

    dataset: str = "train"
    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None


def open_file(path: str, options: FileOptions, dimensions: int | None = None) -> Part:
    """Read a file's header. Any suffix that is not known means text."""
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "No such input file", path)
    if not os.path.isfile(path):
        raise InvalidInputError(
            f"{path} is not a regular file. Name the files in a folder, or save a pipe's output first."
        )
    name = Path(path.lower())
    compressed = name.suffix in COMPRESSIONS
    suffix = Path(name.stem).suffix if compressed else name.suffix
    binary_suffixes = (*_ARRAY_SUFFIXES, *PARQUET_SUFFIXES, *ARROW_SUFFIXES)
    if suffix in _UNREAD_SUFFIXES:
        raise InvalidInputError(
            f"{path}: {suffix} files are not read. Use CSV or one of {', '.join(binary_suffixes)}."
        )
    if suffix not in binary_suffixes:
        from engine.formats.text import TextPart

        return TextPart(path, options)
    if compressed:
        raise InvalidInputError(f"{path}: only text is read compressed. Decompress the file first.")
    if suffix in _ARRAY_SUFFIXES:
        if suffix in _HDF5_SUFFIXES:
            return ArrayPart(binary.open_hdf5(path, options.dataset), path)
        if suffix != ".npy":
            reader = binary.Vecs if suffix in binary.VECS_TYPES else binary.open_bin
            return ArrayPart(reader(path, suffix), path)
        array = binary.open_npy(path)
        if array.dtype.names is None:
            return ArrayPart(array.reshape(1, -1) if array.shape == (dimensions,) else array, path)
    from engine.formats import frames

    if suffix == ".npy":
        return frames.ArrayColumns(array, path)
    return frames.ParquetPart(path) if suffix in PARQUET_SUFFIXES else frames.ArrowFilePart(path)
