"""A handle on an index: the snapshot that it reads, and its transactions."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from engine.arguments import seconds
from engine.arrays import IntArray
from engine.catalog.commits import Commit, is_latest, is_still_latest, read_commit
from engine.catalog.create import back_up
from engine.catalog.database import Database
from engine.catalog.draft import Draft
from engine.catalog.folder import clear_litter, erase, fingerprint, has_scratch, require_index, unused_number
from engine.catalog.intake import Mode
from engine.catalog.manifest import Summary
from engine.catalog.part import OnDamage
from engine.catalog.snapshot import Snapshot
from engine.errors import ClosedIndexError, EngineError, InvalidInputError, ReadOnlyIndexError
from engine.formats.labels import as_ids, as_keys
from engine.metrics.compiling import Function
from engine.pager.cache import Cache
from engine.progress import OnProgress
from engine.segment import BuildOptions
from engine.system import files, process
from engine.system.locks import WriterLock

if TYPE_CHECKING:
    from engine.formats import Source


class Store:
    """Safe to share among threads, and to use after a fork.

    Parameters
    ----------
    path
        The index's directory.
    writable
        Allow changes. The index is locked only while one is being made.
    memory
        Bytes that writing or merging a segment may use.
    timeout
        Seconds to wait for another writer.
    on_damage
        For salvage: told of each file that cannot be opened, whose contents are then left out.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        writable: bool = False,
        memory: int = 1 << 30,
        timeout: float = 10.0,
        on_damage: OnDamage | None = None,
        cache: Cache | None = None,
        function: Function | None = None,
    ) -> None:
        if writable and on_damage is not None:
            raise InvalidInputError(
                "An index opened for salvage cannot be changed. Export it and build anew."
            )
        if on_damage is not None and not callable(on_damage):
            raise InvalidInputError(f"on_damage must be a function, such as print, not {on_damage!r}.")
        self.path = Path(os.path.abspath(path))
        self.writable = writable
        self._options = BuildOptions(memory=memory)
        self._timeout = seconds(timeout, "timeout")
        self._on_damage, self._cache, self._function = on_damage, cache, function
        self._commit: Commit | None = read_commit(self.path, None, on_damage, cache, function)
        if writable and not files.can_write(self.path):
            raise PermissionError(f"{self.path} is read-only. Open it without writable=True.")
        self._commit_lock = threading.Lock()
        """Keeps a slow refresh from replacing a later commit, or reopening a closed handle."""
        self._draft: Draft | None = None
        self._database: Database | None = None
        self._cleared_at: Summary | None = None
        """The commit that this handle last left without litter."""
        self._has_litter = False
        self._seen: tuple[int, int] | None = None
        self._refreshed_at: tuple[int, int] | None = None
        _stores.add(self)

    @property
    def snapshot(self) -> Snapshot:
        """The commit last read or made, or the calling thread's own transaction."""
        commit = self._commit
        if commit is None:
            raise self._closed()
        draft = self._draft
        if draft is not None and draft.thread == threading.get_ident():
            return draft.snapshot
        return commit.snapshot

    def refresh(self) -> bool:
        """Move to the latest commit, and return whether that is another."""
        before, seen = self._commit, fingerprint(self.path)
        if before and seen and seen == self._refreshed_at and not self._on_damage and is_still_latest(before):
            return False
        moved, self._refreshed_at = self._refresh() is not before, seen
        return moved

    def backup(self, path: str | os.PathLike[str]) -> None:
        """Copy the commit last read or made."""
        if (commit := self._commit) is None:
            raise self._closed()
        if self._on_damage is not None:
            raise InvalidInputError(
                "An index opened for salvage cannot be backed up. Export it and build anew."
            )
        back_up(commit.snapshot, path, self._timeout)

    def close(self) -> None:
        """Let go of the files. A transaction that is still open will not commit."""
        with self._commit_lock:
            database, self._commit, self._database = self._database, None, None
        if database is not None:
            database.close()
        if self._has_litter:
            with suppress(OSError, EngineError), WriterLock(self.path, 0) as lock:
                self._recover(lock)

    def add(self, source: Source) -> IntArray:
        """Add rows whose ids and keys are new, and return their ids."""
        with self._drafting() as draft:
            return draft.put(source, Mode.ADD)

    def upsert(self, source: Source) -> IntArray:
        """Add or replace rows by id or key, keeping attributes that are not given, and return their ids."""
        with self._drafting() as draft:
            return draft.put(source, Mode.UPSERT)

    def delete(self, ids: Any = None, keys: Any = None, where: str | None = None, params: Any = None) -> int:
        """Delete rows by one of id, key or condition, and return how many there were."""
        if (ids is not None) + (keys is not None) + (where is not None) != 1:
            raise InvalidInputError("delete takes exactly one of ids, keys= and where=.")
        with self._drafting() as draft:
            if where is not None or params:
                return draft.delete_selected(draft.snapshot.select(where, None, params))
            if keys is None:
                return draft.delete(as_ids(ids))
            return draft.delete(draft.snapshot.find_keys(as_keys(keys)))

    def update(self, ids: Any, keys: Any, where: str | None, params: Any, attributes: Any) -> int:
        """Change attributes of rows named by one of id, key or condition, and return how many rows."""
        from engine.catalog.updating import update

        if (ids is not None) + (keys is not None) + (where is not None) != 1:
            raise InvalidInputError("update takes exactly one of ids, keys= and where=.")
        if params and where is None:
            raise InvalidInputError("params gives values to a condition. Pass where too.")
        with self._drafting() as draft:
            return update(draft, ids, keys, where, params, attributes)

    def compact(self, progress: OnProgress | None = None) -> None:
        """Rewrite the index as one segment, and erase what was deleted or replaced."""
        with self._drafting() as draft:
            draft.maker.options = replace(self._options, progress=progress)
            try:
                draft.compact()
            finally:
                draft.maker.options = self._options

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the calling thread's changes together, or none if the block raises. These nest."""
        with self._drafting():
            yield

    @contextmanager
    def _drafting(self) -> Iterator[Draft]:
        if self._commit is None:
            raise self._closed()
        if not self.writable:
            raise ReadOnlyIndexError(f"This handle only reads. Open {self.path} with writable=True.")
        draft = self._draft
        if draft is not None and draft.thread == threading.get_ident():
            draft.lock.require_in_place()
            with draft.savepoint():
                yield draft
            return
        with WriterLock(self.path, self._timeout) as lock:
            database, draft = self._begin(lock)
            try:
                self._draft = draft
                with draft.savepoint():
                    yield draft
                if not lock.held:
                    raise EngineError("A transaction cannot be committed by a process forked inside it.")
                lock.require_in_place()
                self._publish(draft, database)
            except BaseException:
                if lock.held:
                    self._recover(lock)
                raise
            finally:
                self._draft = None

    def _begin(self, lock: WriterLock) -> tuple[Database, Draft]:
        database, base = self._catch_up()
        first_file = base.manifest.next_file
        # With no commit since our last, litter can only come from a write that began with scratch space.
        if base.summary is not self._cleared_at or has_scratch(self.path):
            self._clear_litter(base)
            if self._has_litter:
                first_file = max(first_file, unused_number(self.path))
        return database, Draft(base, first_file, self._options, lock, self._cache)

    def _catch_up(self) -> tuple[Database, Commit]:
        """The latest commit, for the holder of the writer's lock."""
        commit, database, seen = self._commit, self._database, fingerprint(self.path)
        if commit and database and seen and seen == self._seen and is_latest(database, commit):
            return database, commit
        require_index(self.path)
        database = Database.of(self.path)
        if commit is None or not is_latest(database, commit):
            commit = self._refresh()
        self._database, self._seen = database, seen
        return database, commit

    def _publish(self, draft: Draft, database: Database) -> None:
        with self._commit_lock:
            if self._commit is None:
                raise self._closed()
            manifest = self._commit.manifest
            commit = self._commit = draft.commit(database)
        if draft.erases:
            self._has_litter = not erase(self.path, commit.snapshot.file_names)
        elif draft.made_files or commit.manifest is not manifest:
            with suppress(OSError):  # The commit stands, and the next write tries again.
                self._clear_litter(commit)
        elif not self._has_litter:
            self._cleared_at = commit.summary

    def _clear_litter(self, latest: Commit) -> None:
        self._cleared_at = None
        self._has_litter = not clear_litter(self.path, latest.snapshot.file_names)
        if not self._has_litter:
            self._cleared_at = latest.summary

    def _recover(self, lock: WriterLock) -> None:
        """A commit that raised may have taken effect, so only the catalog can say which files are litter."""
        with suppress(OSError, EngineError):
            lock.require_in_place()
            self._clear_litter(read_commit(self.path) if self._commit is None else self._catch_up()[1])

    def _refresh(self) -> Commit:
        with self._commit_lock:
            if self._commit is None:
                raise self._closed()
            self._commit = read_commit(self.path, self._commit, self._on_damage, self._cache, self._function)
            return self._commit

    def _closed(self) -> ClosedIndexError:
        return ClosedIndexError(f"This handle is closed. Open {self.path} again.")


_stores: WeakSet[Store] = WeakSet()


def _reset_in_child() -> None:
    """Transactions and locks belong to the parent's threads."""
    for store in _stores:
        store._commit_lock = threading.Lock()
        store._draft = None


process.at_fork(after_in_child=_reset_in_child)
