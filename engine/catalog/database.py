"""Changes the catalog atomically, through LMDB. Every call needs the writer's lock.

LMDB allows a process one environment for a file, and none across a fork. So handles share a `Database`,
and every environment is closed before a fork. It also allows one for each process id, which containers
share. So an environment is closed as soon as it is idle.
"""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from weakref import WeakValueDictionary

import lmdb

from engine.catalog import lmdb_file
from engine.catalog.folder import CATALOG, CATALOG_LOCK, keep_private
from engine.errors import IndexBusyError
from engine.system import files, process

# Opening takes about as long as a commit, which nobody notices after a pause of this length.
IDLE_SECONDS = 0.2
# How long another environment may take to be closed for idleness, on a busy machine.
_RIVAL_SECONDS = 25 * IDLE_SECONDS
# The map doubles when it is full. It starts small, since on Windows the file is as long as the map.
_LEAST_MAP_BYTES = 1 << 17
# The size of the lock file, and the readers that fit in it. Release 0.1.0 reads through that file.
_LOCK_FILE_BYTES, _MOST_READERS = 1 << 15, 510


class Database:
    """Safe to share among threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._environment: lmdb.Environment | None = None
        self._inodes: list[int] = []
        """Of the files that were last checked and opened."""
        self._used_at = 0.0

    @staticmethod
    def of(folder: Path) -> Database:
        """The one object for this directory. It lets go of files that have been replaced."""
        status = folder.stat()
        with _registry_lock:
            database = _registry.setdefault((status.st_dev, status.st_ino), Database())
        if database._environment is None or database._inodes != _inodes(folder):
            database.close()
        return database

    def holds(self, folder: Path, key: bytes, value: bytes) -> bool:
        """Whether an entry is known to have this value. False if it would take opening the file to tell."""
        if self._environment is None and self._inodes != _inodes(folder):
            return False
        return self._transact(folder, lambda _, transaction: bool(transaction.get(key) == value))

    def write(self, folder: Path, entries: Mapping[bytes, bytes], *, clear: bool) -> None:
        """Store entries durably, in place of all others if `clear`."""

        def store(environment: lmdb.Environment, transaction: lmdb.Transaction) -> None:
            # LMDB takes its starting point from the lock file, which has no checksum.
            if transaction.id() != environment.info()["last_txnid"] + 1:
                raise IndexBusyError(f"{folder / CATALOG_LOCK} was changed from outside. Try again.")
            if clear:
                # A killed reader would otherwise keep old pages from being reused for ever.
                environment.reader_check()
                transaction.drop(environment.open_db(txn=transaction), delete=False)
            for key, value in entries.items():
                transaction.put(key, value)

        self._transact(folder, store)

    def close(self) -> None:
        """Let go of the files until the next call, which checks them again. This needs no writer's lock."""
        with self._lock:
            self._close()
            self._inodes = []

    def _transact[T](self, folder: Path, work: Callable[[lmdb.Environment, lmdb.Transaction], T]) -> T:
        with self._lock:
            least_bytes = 0
            while True:
                try:
                    environment = self._environment or self._open(folder, least_bytes)
                    with environment.begin(write=True) as transaction:
                        result = work(environment, transaction)
                    self._used_at = time.monotonic()
                    return result
                except lmdb.MapFullError, lmdb.MapResizedError:
                    least_bytes = 2 * environment.info()["map_size"]
                    self._close()
                except BaseException as error:
                    # After some failures LMDB refuses all further use of an environment.
                    self._close()
                    self._inodes = []
                    if isinstance(error, lmdb.Error):
                        raise _write_error(folder, error) from error
                    raise

    def _open(self, folder: Path, least_bytes: int) -> lmdb.Environment:
        if self._inodes != _inodes(folder):
            lmdb_file.check(folder / CATALOG)
        is_new = not (folder / CATALOG_LOCK).exists()
        # LMDB writes to its lock file through a map, which on a full disk would kill the process.
        files.reserve(folder / CATALOG_LOCK, _LOCK_FILE_BYTES)
        if is_new:
            keep_private(folder, folder / CATALOG_LOCK)
        map_bytes, deadline = max(least_bytes, (folder / CATALOG).stat().st_size), None
        while self._environment is None:
            try:
                self._environment = _environment(folder, map_bytes, lock=True)
            except lmdb.Error as error:
                if not isinstance(error, lmdb.LockError) and "already open" not in str(error):
                    raise
                deadline = deadline or time.monotonic() + _RIVAL_SECONDS
                if time.monotonic() > deadline:
                    raise IndexBusyError(
                        f"{folder / CATALOG} is held open by a process with this one's id, perhaps in "
                        "another container. Close the index there, and try again."
                    ) from error
                time.sleep(IDLE_SECONDS / 10)
        self._inodes = _inodes(folder)
        _closer.watch(self, self._environment)
        return self._environment

    def _close(self) -> None:
        environment, self._environment = self._environment, None
        if environment is not None:
            environment.close()


def create_database(folder: Path, entries: Mapping[bytes, bytes]) -> None:
    """Write and sync a new catalog in a directory that nobody reads."""
    # A value may take a little over twice its size, in pages that are half full.
    map_bytes = 4 * sum(map(len, entries.values())) + _LEAST_MAP_BYTES // 2
    try:
        with (
            _environment(folder, map_bytes, lock=False) as environment,
            environment.begin(write=True) as transaction,
        ):
            transaction.cursor().putmulti(entries.items())
    except lmdb.Error as error:
        raise _write_error(folder, error) from error


def _environment(folder: Path, map_bytes: int, *, lock: bool) -> lmdb.Environment:
    """Its commits are durable everywhere: on macOS, LMDB asks for F_FULLFSYNC after both of its writes."""
    return lmdb.open(
        str(folder / CATALOG),
        subdir=False,
        lock=lock,
        mode=0o666,
        map_size=1 << (max(map_bytes, _LEAST_MAP_BYTES) - 1).bit_length(),
        max_readers=_MOST_READERS,
        lib_version=0,
    )


def _inodes(folder: Path) -> list[int]:
    return [path.stat().st_ino for path in (folder / CATALOG, folder / CATALOG_LOCK) if path.exists()]


def _write_error(folder: Path, error: lmdb.Error) -> OSError:
    return files.os_error(error.code, f"Cannot write the catalog ({error})", folder / CATALOG)


class _IdleCloser:
    """One thread for the process, started by its first change."""

    def __init__(self) -> None:
        self._open: SimpleQueue[tuple[Database, lmdb.Environment]] = SimpleQueue()
        self._is_running = False

    def watch(self, database: Database, environment: lmdb.Environment) -> None:
        self._open.put((database, environment))
        if not self._is_running:
            with suppress(RuntimeError):  # No thread is to be had. The change can go on without.
                threading.Thread(target=self._run, name="nearpage-catalog", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while True:
            database, environment = self._open.get()
            with database._lock:
                if database._environment is not environment:
                    continue
                if (left := database._used_at + IDLE_SECONDS - time.monotonic()) <= 0:
                    database._close()
                    continue
            self._open.put((database, environment))
            time.sleep(left)


_closer = _IdleCloser()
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


def _resume_in_child() -> None:
    global _closer
    _closer = _IdleCloser()
    _resume()


process.at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_in_child)
