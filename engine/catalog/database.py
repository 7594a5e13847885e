"""The LMDB file of an index, as a small dictionary that is read whole and changed atomically.

LMDB trusts its file and can crash on a damaged one, so the structure is checked before it is read.
It allows a process one environment for a file and none across a fork, so handles share a `Database`,
no transaction outlives a call, and every environment is closed before a fork.
"""

import errno
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import lmdb
import lmdb.verify

from engine.catalog.folder import CATALOG, CATALOG_LOCK
from engine.errors import CorruptIndexError, IndexBusyError
from engine.system import process

# Address space, not memory or disk. It cannot grow under readers, and a catalog takes a few megabytes.
MAP_SIZE = 1 << 30
MAX_READERS = 510


class Database:
    """Safe to share among threads. Once used for writing, it stays open until the last reference goes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._writable: lmdb.Environment | None = None
        self._inodes: list[int] = []

    @staticmethod
    def of(folder: Path) -> "Database":
        """The one object for this directory. It lets go of files that have been replaced."""
        status = folder.stat()
        with _registry_lock:
            database = _registry.setdefault((status.st_dev, status.st_ino), Database())
        with database._lock:
            if database._writable is not None and database._inodes != _inodes(folder):
                database._close()
        return database

    def read(self, folder: Path) -> dict[bytes, bytes]:
        """Every entry of the latest commit, in order of key."""
        path = folder / CATALOG
        try:
            with self._lock:
                suspect = bool(_structural_problems(path))
                with self._reading(folder) as transaction:
                    # A writer may have reused pages under the first walk. It cannot while we are reading.
                    if suspect and (problems := _structural_problems(path)):
                        raise CorruptIndexError(f"{path} is damaged: {problems[0]}.")
                    return dict(transaction.cursor())
        except (lmdb.ReadersFullError, lmdb.LockError) as error:
            raise IndexBusyError(f"{folder} cannot be read just now ({error}). Try again.") from error
        except (lmdb.Error, lmdb.verify.VerifyError) as error:
            raise CorruptIndexError(f"{path} is damaged: {error}.") from error

    def holds(self, key: bytes, value: bytes) -> bool:
        """Whether an entry is known to have this value. False if the file has yet to be checked."""
        with self._lock:
            if self._writable is None:
                return False
            with self._writable.begin() as transaction:
                return bool(transaction.get(key) == value)

    def write(self, folder: Path, entries: Mapping[bytes, bytes], *, clear: bool) -> None:
        """Store entries durably, in place of all others if `clear`. Needs the writer's lock and a `read`."""
        with self._lock:
            try:
                if self._writable is None:
                    self._writable = _open(folder, readonly=False, lock=True)
                    self._inodes = _inodes(folder)
                # A killed reader would otherwise keep old pages from being reused.
                self._writable.reader_check()
                latest = self._writable.info()["last_txnid"]
                with self._writable.begin(write=True) as transaction:
                    # LMDB takes its starting point from the lock file, which has no checksum.
                    if transaction.id() != latest + 1:
                        raise IndexBusyError(f"{folder / CATALOG_LOCK} was changed from outside. Try again.")
                    if clear:
                        transaction.drop(self._writable.open_db(txn=transaction), delete=False)
                    for key, value in entries.items():
                        transaction.put(key, value)
            except BaseException as error:
                # After some failures LMDB refuses all further use of an environment.
                self._close()
                if isinstance(error, lmdb.Error):
                    raise _write_error(folder, error) from error
                raise

    @contextmanager
    def _reading(self, folder: Path) -> Iterator[lmdb.Transaction]:
        if self._writable is not None:
            with self._writable.begin() as transaction:
                yield transaction
            return
        lock_file = folder / CATALOG_LOCK
        lock = os.access(lock_file if lock_file.exists() else folder, os.W_OK)
        with _open(folder, readonly=True, lock=lock) as environment, environment.begin() as transaction:
            yield transaction

    def _close(self) -> None:
        environment, self._writable = self._writable, None
        if environment is not None:
            environment.close()


def create_database(folder: Path, entries: Mapping[bytes, bytes]) -> None:
    """Write and sync a new catalog in a directory that nobody reads."""
    try:
        with (
            _open(folder, readonly=False, lock=False) as environment,
            environment.begin(write=True) as transaction,
        ):
            transaction.cursor().putmulti(entries.items())
    except lmdb.Error as error:
        raise _write_error(folder, error) from error


def _open(folder: Path, *, readonly: bool, lock: bool) -> lmdb.Environment:
    deadline = time.monotonic() + 1
    while True:
        try:
            return lmdb.open(
                str(folder / CATALOG),
                subdir=False,
                readonly=readonly,
                lock=lock,
                mode=0o666,
                map_size=MAP_SIZE,
                max_readers=MAX_READERS,
                lib_version=0,
            )
        except lmdb.Error as error:
            # Another thread may be just closing this file's last `Database`.
            if "already open" not in str(error):
                raise
            if time.monotonic() > deadline:
                raise IndexBusyError(f"{folder / CATALOG} is open elsewhere in this process.") from error
            time.sleep(0.001)


def _inodes(folder: Path) -> list[int]:
    return [path.stat().st_ino for path in (folder / CATALOG, folder / CATALOG_LOCK) if path.exists()]


def _structural_problems(path: Path) -> list[str]:
    try:
        return list(lmdb.verify.verify(str(path), subdir=False))
    except (lmdb.verify.VerifyError, OSError):
        raise
    except Exception as error:
        # The walker is plain Python: whatever else it raises, bytes that make no sense caused it.
        return [repr(error)]


def _write_error(folder: Path, error: lmdb.Error) -> OSError:
    code = errno.ENOSPC if isinstance(error, lmdb.DiskError) else errno.EIO
    return OSError(code, f"Cannot write the catalog ({error})", str(folder / CATALOG))


_registry: WeakValueDictionary[tuple[int, int], Database] = WeakValueDictionary()
_registry_lock = threading.Lock()
_paused: list[Database] = []


def _pause() -> None:
    _registry_lock.acquire()
    for database in list(_registry.values()):
        database._lock.acquire()
        _paused.append(database)
        database._close()


def _resume() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _registry_lock.release()


process.at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
