"""One writer at a time. The system drops a lock when its holder dies.

Each acquisition opens what it locks anew, so threads and handles exclude each other just as processes do.
"""

import logging
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from engine.errors import IndexBusyError
from engine.system import files, process

LOCK_FILE = "nearpage-lock"
# A writer that commits without pause leaves only short gaps, so a rival has to look often.
POLL_SECONDS = 0.0005

if sys.platform == "win32":
    import msvcrt

    _CAN_LOCK_FOLDERS = False

    def _try_lock(descriptor: int) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def _release(descriptor: int, file: Path | None) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
        os.close(descriptor)
        if file is not None:
            with suppress(OSError):  # It stays while a rival has it open.
                file.unlink()

else:
    import fcntl

    _CAN_LOCK_FOLDERS = True

    def _try_lock(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _release(descriptor: int, file: Path | None) -> None:
        if file is not None:
            with suppress(OSError):
                file.unlink()
        # Closing alone would leave it locked while a child that is just starting has the descriptor.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


_held: set[WriterLock] = set()


class WriterLock:
    """A lock on a folder. It waits up to `timeout` seconds on entry, and then raises `IndexBusyError`.

    Parameters
    ----------
    across_machines
        A network file system keeps the lock on a folder to each machine, and shares that on a file.
        So lock a file as well. Windows can lock nothing else.
    file
        That file, which exists only meanwhile. By default it lies in the folder.
    """

    def __init__(
        self, folder: Path, timeout: float, *, across_machines: bool = False, file: Path | None = None
    ) -> None:
        self._folder, self._timeout = folder, timeout
        self._file = (file or folder / LOCK_FILE) if across_machines or not _CAN_LOCK_FOLDERS else None
        self._locked: list[tuple[int, Path | None]] = []

    @property
    def held(self) -> bool:
        """False in a forked child: the lock stays with the parent."""
        return bool(self._locked)

    def __enter__(self) -> Self:
        deadline, self._has_waited = time.monotonic() + self._timeout, False
        _held.add(self)
        try:
            if _CAN_LOCK_FOLDERS:
                self._locked.append((descriptor := os.open(self._folder, os.O_RDONLY), None))
                self._status = os.fstat(descriptor)
                while not _try_lock(descriptor):
                    self._pause(deadline)
            else:
                self._status = os.stat(self._folder)
            while self._file is not None and not self._try_file(self._file):
                self._pause(deadline)
            if self._has_waited:
                self.require_in_place()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        _held.discard(self)
        while self._locked:
            _release(*self._locked.pop())

    def require_in_place(self) -> None:
        """Raise if the directory was moved or removed. The lock does not cover whatever has its name now."""
        if not os.path.samestat(self._status, os.stat(self._folder)):
            raise IndexBusyError(f"Another writer replaced {self._folder} meanwhile. Try again.")

    def _try_file(self, file: Path) -> bool:
        descriptor, is_ours = files.patiently(os.open, file, os.O_RDWR | os.O_CREAT, 0o666), False
        try:
            # The last holder may have removed the file since it was opened.
            with suppress(FileNotFoundError):
                is_ours = _try_lock(descriptor) and os.path.samestat(os.fstat(descriptor), os.stat(file))
        finally:
            if is_ours:
                self._locked.append((descriptor, file))
            else:
                os.close(descriptor)
        return is_ours

    def _pause(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            raise IndexBusyError(
                f"Another writer held {self._folder} for over {self._timeout:g} s. "
                "Try again when it is done, or open the index with a longer timeout."
            )
        if not self._has_waited:
            self._has_waited = True
            logging.getLogger("engine").info("Waiting for another writer of %s", self._folder)
        time.sleep(POLL_SECONDS)


def _disown_in_child() -> None:
    """Or a child would keep the index locked after its parent was killed."""
    while _held:
        locked = _held.pop()._locked
        while locked:
            os.close(locked.pop()[0])


process.at_fork(after_in_child=_disown_in_child)
