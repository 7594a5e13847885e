"""Machine code on disk: a file for each entry point and fingerprint.

1. A file appears whole, and starts with a digest of its name and contents. One that differs is ignored.
2. Reading needs no right to write, so one user can warm the cache for all.
3. A cache that cannot be read or written costs a compilation, no more.
"""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from numba import config

from engine.system import files

VERSIONS_KEPT = 16
"""Of each entry point. Other CPUs and other installations may share a folder."""
_SEAL_BYTES = 32


class CacheFile:
    def __init__(self, entry_point: str, fingerprint: str) -> None:
        self._entry_point, self._name = entry_point, f"{entry_point}-{fingerprint}.nbc"
        self._writable: Path | None = None

    def read(self) -> bytes | None:
        """The code, from the first folder that has it. The search ends at the one that `write` will use."""
        for folder in _folders():
            with suppress(OSError):
                sealed = (folder / self._name).read_bytes()
                if sealed[:_SEAL_BYTES] == self._seal(code := sealed[_SEAL_BYTES:]):
                    return code
            with suppress(OSError):
                # Only trying tells: Windows calls every folder writable.
                folder.mkdir(parents=True, exist_ok=True)
                _new_file(folder).unlink()
                self._writable = folder
                break
        return None

    def write(self, code: bytes) -> None:
        """After a `read` that found nothing."""
        if self._writable is None:
            return
        with suppress(OSError):
            draft = _new_file(self._writable)
            try:
                draft.write_bytes(self._seal(code) + code)
                files.rename(draft, self._writable / self._name)
            finally:
                draft.unlink(missing_ok=True)
            versions = self._writable.glob(f"{self._entry_point}-*.nbc")
            for old in sorted(versions, key=lambda path: path.stat().st_mtime_ns)[:-VERSIONS_KEPT]:
                old.unlink()

    def _seal(self, code: bytes) -> bytes:
        return hashlib.sha256(self._name.encode() + code).digest()


def _new_file(folder: Path) -> Path:
    path = folder / f"{uuid.uuid4().hex}.tmp"
    path.touch(exist_ok=False)
    return path


def _folders() -> Iterator[Path]:
    if config.CACHE_DIR:
        yield Path(config.CACHE_DIR, "nearpage")
    yield Path(__file__).parent / "__pycache__"
    import platformdirs  # few processes come this far

    # A container's user may have no home. platformdirs then raises, or in older releases leaves the "~".
    with suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("nearpage", appauthor=False)).is_absolute():
            yield folder
