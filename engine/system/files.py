"""Every write, sync, rename and removal goes through here, so that tests can make any of them fail.

Call these as `files.rename(...)`, not by importing the name, or a test cannot stand in between.
"""

import os
import shutil
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np


class OutputFile:
    """A new file, written without buffering. Leaving the `with` block closes it but does not sync it.

    `write_at` may be called from several threads at once; `write` may not.

    Parameters
    ----------
    path
        Must not exist: a published file is never changed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0
        """Where the next `write` goes. `write_at` does not move it."""
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def write(self, data: Any) -> None:
        """Append a contiguous buffer to what `write` has written so far."""
        view = _as_bytes(data)
        self.write_at(self.position, view)
        self.position += len(view)

    def write_at(self, offset: int, data: Any) -> None:
        """Write all of a contiguous buffer at `offset`."""
        view = _as_bytes(data)
        while len(view):
            written = os.pwrite(self._descriptor, view, offset)
            offset += written
            view = view[written:]

    def sync(self) -> None:
        """Make the contents durable. The name needs `sync_directory` too."""
        os.fsync(self._descriptor)

    def close(self) -> None:
        """Close the file. A second call does nothing."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()


def _as_bytes(data: Any) -> memoryview:
    # A memoryview cannot be cast when it is empty, or holds float16 or records.
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
    return memoryview(data).cast("B")


def overwrite(path: Path | str, data: bytes) -> None:
    """Put a few bytes at the start of a file, creating it if need be, without syncing."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.pwrite(descriptor, data, 0)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """Give a file or folder a new name, atomically. It is durable after `sync_directory`."""
    os.replace(source, target)


def sync_directory(path: Path) -> None:
    """Make the names in a folder durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    """Create a folder whose parent exists."""
    os.mkdir(path)


def remove(path: Path) -> None:
    """Remove a file, or a folder with all that it holds. A missing one is no error."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
