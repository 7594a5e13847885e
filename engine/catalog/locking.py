"""One writer at a time: an advisory lock on the index's directory.

The system drops the lock when its holder dies. Each acquisition opens the directory anew, so threads
and handles exclude each other just as processes do.
"""

import fcntl
import os
import time
from pathlib import Path
from types import TracebackType
from typing import Self

from engine.errors import IndexBusyError
from engine.system import process

# A writer that commits without pause leaves only short gaps, so a rival has to look often.
POLL_SECONDS = 0.0005

_held: set["WriterLock"] = set()


class WriterLock:
    """Waits up to `timeout` seconds on entry, then raises `IndexBusyError`."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self._folder = folder
        self._timeout = timeout
        self._descriptor = -1

    @property
    def held(self) -> bool:
        """False in a forked child: the lock stays with the parent."""
        return self._descriptor >= 0

    def __enter__(self) -> Self:
        deadline = time.monotonic() + self._timeout
        self._descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        _held.add(self)
        try:
            waited = False
            while not self._try():
                waited = True
                if time.monotonic() >= deadline:
                    raise IndexBusyError(
                        f"Another writer held {self._folder} for over {self._timeout:g} s. "
                        "Try again when it is done, or open the index with a longer timeout."
                    )
                time.sleep(POLL_SECONDS)
            if waited:
                self.require_in_place()
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self.held:
            # Closing alone would leave it locked while a child that is just starting has the descriptor.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self._close()

    def require_in_place(self) -> None:
        """Raise if the directory was moved or removed. The lock does not cover whatever has its name now."""
        if not os.path.samestat(os.fstat(self._descriptor), os.stat(self._folder)):
            raise IndexBusyError(f"Another writer replaced {self._folder} meanwhile. Try again.")

    def _try(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _close(self) -> None:
        _held.discard(self)
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)


def _disown_in_child() -> None:
    """Or a child would keep the index locked after its parent was killed."""
    for lock in list(_held):
        lock._close()


process.at_fork(after_in_child=_disown_in_child)
