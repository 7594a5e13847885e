"""Reads a text file as lines, and lines as records of cells."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from engine.errors import InvalidInputError
from engine.formats.binary import unreadable
from engine.formats.files import COMPRESSIONS

BLANKS = " "
"""The separator that stands for any run of spaces and tabs."""

MAX_LINE = 16 << 20


class Record(NamedTuple):
    line: int
    """Where it starts, from 1."""
    cells: list[str]


def open_bytes(path: str) -> pa.NativeFile:
    return pa.input_stream(path, compression=COMPRESSIONS.get(Path(path).suffix.lower()))


@contextmanager
def open_lines(path: str) -> Iterator[Iterator[str]]:
    """The file's lines with their endings, and with the byte-order mark if there is one."""
    try:
        with io.TextIOWrapper(open_bytes(path), encoding="utf-8", newline="") as file:
            yield _bounded(file, path)
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"{path} is not UTF-8 text (it has the byte 0x{error.object[error.start]:02x}). "
            "Save it as UTF-8 or, if it is a binary format, give it that format's suffix."
        ) from error
    except PermissionError:
        raise
    except OSError as error:
        raise unreadable(path, "text", error) from error


def _bounded(file: io.TextIOBase, path: str) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise InvalidInputError(
                f"{path} has a line of over {MAX_LINE:,} characters. Put one row on a line."
            )
        yield line


def records(lines: Iterable[str], separator: str, first: int = 1, padded: bool = False) -> Iterator[Record]:
    """Split lines, numbered from `first`. Broken quoting raises `csv.Error(line, cause)`."""
    number = first
    try:
        if separator == BLANKS:
            for number, line in enumerate(lines, first):
                if '"' in line:
                    spaced = line.strip().replace("\t", " ")
                    cells = next(csv.reader([spaced], delimiter=" ", skipinitialspace=True, strict=True))
                    yield Record(number, cells)
                else:
                    yield Record(number, line.split())
            return
        # Blanks may follow a closing quote at the end of a padded line.
        lines = (line.rstrip("\r\n").rstrip(" ") + "\n" for line in lines) if padded else lines
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
        for cells in reader:
            yield Record(number, [cell.strip() for cell in cells] if padded else cells)
            number = first + reader.line_num
    except csv.Error as error:
        raise csv.Error(number, str(error)) from None
