"""The index of a fitted estimator: where it lives, and how it is pickled."""

import math
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from engine.catalog import create_index
from engine.errors import EngineError, InvalidInputError
from engine.formats import open_source
from engine.index import Index
from engine.segment import BuildOptions
from engine.settings import Settings
from engine.sklearn.metrics import Translation
from engine.system import files
from engine.system.locks import WriterLock


class FittedRows:
    """It pickles as its path if that still holds it, or else as its rows."""

    def __init__(self, index: Index, metric: Translation, is_kept: bool) -> None:
        self.index, self.metric, self._is_kept = index, metric, is_kept

    @classmethod
    def build(cls, rows: np.ndarray, metric: Translation, path: Any = None, threads: int | None = 1) -> Self:
        if path is None:
            return cls(_temporary_index(rows, metric.settings, threads), metric, False)
        # Clones share a path. Taking turns, each opens the index that it built, and keeps that snapshot.
        with WriterLock(Path(os.path.realpath(path)).parent, math.inf):
            create_index(path, open_source(rows), metric.settings, BuildOptions(threads=threads), fitted=True)
            return cls(Index(path, metric=metric.settings.function), metric, True)

    @property
    def rows(self) -> np.ndarray:
        return self.index.get(np.arange(len(self.index)))

    @classmethod
    def reopen(cls, path: Path, contents: Any, metric: Translation) -> Self:
        index = Index(path, metric=metric.settings.function)
        if _contents(index) != contents:
            raise InvalidInputError(
                f"The index {path} has changed since this estimator was fitted. Fit again."
            )
        return cls(index, metric, True)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_kept:
            reference = (self.index.path, _contents(self.index), self.metric)
            try:
                self.reopen(*reference)
                return FittedRows.reopen, reference
            except EngineError, FileNotFoundError:
                pass
        return FittedRows.build, (self.rows, self.metric)


def _temporary_index(rows: np.ndarray, settings: Settings, threads: int | None) -> Index:
    """Mapped files outlive their names, so nothing is left behind even if the process is killed."""
    with tempfile.TemporaryDirectory(prefix="nearpage-", ignore_cleanup_errors=True) as folder:
        create_index(Path(folder, "index"), open_source(rows), settings, BuildOptions(threads=threads))
        index = Index(Path(folder, "index"), metric=settings.function)
    if os.path.exists(folder):
        # On Windows the names last as long as the maps, which the handle's attributes hold.
        weakref.finalize(index, _remove_unmapped, vars(index), Path(folder))
    return index


def _remove_unmapped(attributes: dict[str, Any], folder: Path) -> None:
    attributes.clear()
    with suppress(OSError):
        files.remove(folder)


def _contents(index: Index) -> tuple[Any, ...]:
    snapshot = index.snapshot
    checksums = [file.checksum for part in snapshot.stored for file in part.entry.files]
    return snapshot.rows, snapshot.pending_rows, snapshot.deleted_rows, checksums
