"""Where output goes. A file appears whole or not at all."""

import errno
import gzip
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import pyarrow as pa

from engine.errors import InvalidInputError
from engine.system import files

Destination = str | os.PathLike[str] | IO[bytes] | None
"""A path, an open binary file, or None or "-" for standard output."""

_ALIASES = {"ndjson": "jsonl", "pq": "parquet", "feather": "arrow", "bin": "gt"}
_TEXT_FORMATS = ("csv", "tsv", "jsonl")


@dataclass
class Target:
    """An open destination, written from start to end."""

    file: IO[bytes]
    format: str
    _folder: Path | None
    cleanup: ExitStack
    """Is unwound before the file closes, after an error too."""
    k: int | None = None
    queries: int | None = None

    def spool(self) -> IO[bytes]:
        """A nameless temporary file. It is beside the output, since the system's folder may be in memory."""
        return self.cleanup.enter_context(tempfile.TemporaryFile(dir=self._folder))


@dataclass
class Encoder:
    """Takes tables of one schema, none of them empty, and then `finish`."""

    target: Target
    schema: pa.Schema

    def write(self, table: pa.Table) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Write whatever follows the last row."""


@contextmanager
def open_target(destination: Destination, format: str | None, known: Collection[str]) -> Iterator[Target]:
    """Open a destination in `format`, or else in the one that its suffix names; a stream's is CSV."""
    path = None
    if destination is None or destination == "-":
        sys.stdout.flush()
        destination = sys.stdout.buffer
    elif isinstance(destination, str | os.PathLike):
        path = Path(destination)
    # A device or a pipe cannot be replaced.
    device = path is not None and path.exists() and not (path.is_file() or path.is_dir())
    compressed = path is not None and path.suffix.lower() == ".gz"
    if format is None and path is not None:
        format = (Path(path.stem) if compressed else path).suffix.lower()[1:]
    format = format or ("csv" if path is None or device else "")
    format = _ALIASES.get(format, format)
    if format not in known or (compressed and format not in _TEXT_FORMATS):
        raise InvalidInputError(
            f"Cannot write {path or format}: the format is unknown. "
            f"Use one of .{', .'.join(known)}; text may add .gz."
        )
    with ExitStack() as stack:
        if path is None:
            file = cast(IO[bytes], destination)
        else:
            file = stack.enter_context(path.open("wb") if device else _replacing(path))
        if compressed:
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0)))
        yield Target(file, format, None if path is None or device else path.resolve().parent, stack)
        file.flush()


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    real = path.resolve()
    if real.is_dir():
        raise IsADirectoryError(errno.EISDIR, "The output must be a file, not a folder", str(path))
    if real.exists() and not files.can_write(real):
        raise PermissionError(errno.EACCES, "The output file is read-only", str(path))
    temporary = real.with_name(f".{real.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        file = temporary.open("xb")
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    try:
        with file:
            if real.exists():
                shutil.copymode(real, temporary)
            yield file
            file.flush()
            files.sync(file.fileno())
        files.rename(temporary, real)
    finally:
        temporary.unlink(missing_ok=True)
