"""Every write, sync, rename and removal goes through here, so that tests can make any of them fail.

Call these as `files.rename(...)`, not by importing the name, or a test cannot stand in between.
"""

import errno
import os
import shutil
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

# On Windows a file cannot be replaced while it is open, nor opened while it is being removed.
_PATIENCE_SECONDS, _RETRY_SECONDS = 1.0 if sys.platform == "win32" else 0.0, 0.005

if sys.platform == "win32":
    _WRITING = os.O_WRONLY | os.O_CREAT | os.O_BINARY
    _seeking = threading.Lock()

    def _write_at(descriptor: int, data: memoryview, offset: int) -> int:
        with _seeking:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data)

else:
    import fcntl

    _WRITING = os.O_WRONLY | os.O_CREAT

    def _write_at(descriptor: int, data: memoryview, offset: int) -> int:
        return os.pwrite(descriptor, data, offset)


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
        self._descriptor = os.open(path, _WRITING | os.O_EXCL, 0o666)

    def write(self, data: Any) -> None:
        """Append a contiguous buffer to what `write` has written so far."""
        view = _as_bytes(data)
        self.write_at(self.position, view)
        self.position += len(view)

    def write_at(self, offset: int, data: Any) -> None:
        """Write all of a contiguous buffer at `offset`."""
        view = _as_bytes(data)
        while len(view):
            written = _write_at(self._descriptor, view, offset)
            offset += written
            view = view[written:]

    def sync(self) -> None:
        """Make the contents durable. The name needs `sync_directory` too."""
        sync(self._descriptor)

    def close(self) -> None:
        """Close the file. A second call does nothing."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_bytes(data: Any) -> memoryview:
    # A memoryview cannot be cast when it is empty, or holds float16 or records.
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
    return memoryview(data).cast("B")


def overwrite(path: Path | str, data: bytes) -> None:
    """Put a few bytes at the start of a file that exists, without syncing."""
    descriptor = os.open(path, _WRITING & ~os.O_CREAT)
    try:
        _write_at(descriptor, memoryview(data), 0)
    finally:
        os.close(descriptor)


def reserve(path: Path, size: int) -> None:
    """Create a file if need be, and where the system can, give its first bytes room on disk. None changes."""
    descriptor = os.open(path, _WRITING, 0o666)
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


def patiently[T](call: Callable[..., T], *arguments: Any) -> T:
    """Make a call that Windows refuses during another process's brief use of the file."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return call(*arguments)
        time.sleep(_RETRY_SECONDS)
    return call(*arguments)


def os_error(code: int, message: str, path: Path) -> OSError:
    """The error for a C library's code, which is the system's own if it is above 0."""
    if code > 0 and sys.platform == "win32":
        return OSError(0, message, str(path), code)
    return OSError(code if code > 0 else errno.EIO, message, str(path))


def is_file(path: Path) -> bool:
    """Unlike `os.path.isfile`, this raises if it cannot tell, as for lack of permission."""
    try:
        return stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError, NotADirectoryError:
        return False


def sync(descriptor: int) -> None:
    """Make an open file's contents durable."""
    if sys.platform == "darwin":
        # There fsync leaves the data in the drive's cache. Some network file systems offer nothing better.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def exists(path: str) -> bool:
    """Quicker than `os.path.exists` where the answer is no."""
    return os.access(path, os.F_OK)


def can_write(path: Path) -> bool:
    """Whether this process may change a file, or the names in a folder."""
    return os.access(path, os.W_OK)


def copy_access(model: Path, path: Path) -> None:
    """Give a new file or folder to those who may use the file `model`, and to no others."""
    if sys.platform == "win32":
        return  # There a new file inherits from its folder.
    wanted, actual = model.stat(), path.stat()
    mode = wanted.st_mode & 0o666
    if stat.S_ISDIR(actual.st_mode):
        mode |= stat.S_IRWXU | (mode & 0o444) >> 2 | actual.st_mode & stat.S_ISGID
    if wanted.st_gid != actual.st_gid:
        try:
            os.chown(path, -1, wanted.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # Our own group gets what anyone gets.
    # A file system such as FAT shows the same permissions for all of its files, and refuses to change them.
    if mode & 0o666 != actual.st_mode & 0o666:
        os.chmod(path, mode)
    if wanted.st_uid != actual.st_uid:
        with suppress(OSError):  # Only root can, and its change must not lock the owner out.
            os.chown(path, wanted.st_uid, -1)


def rename(source: Path, target: Path) -> None:
    """Give a file or folder a new name, atomically. It is durable after `sync_directory`."""
    patiently(os.replace, source, target)


def sync_directory(path: Path) -> None:
    """Make the names in a folder durable."""
    if sys.platform == "win32":
        return  # It has no such call. NTFS journals names in order, and the next sync flushes the journal.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    """Create a folder whose parent exists."""
    os.mkdir(path)


def let_go(error: BaseException) -> None:
    """Unmap what only the frames of a failed call still hold, where that would prevent its removal."""
    if sys.platform == "win32":
        traceback.clear_frames(error.__traceback__)


def remove(path: Path) -> None:
    """Remove a file, or a folder with all that it holds. A missing one is no error.

    Windows raises `PermissionError` while any process has a file open or mapped.
    """
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
