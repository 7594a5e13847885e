"""The directory of a sharded index.

    shards.json                  the manifest: which build is current, and what its shards hold
    build-<token>/shard-00000    an ordinary index
    build-<token>/scratch        only during the build

Invariants:

1. Workers write only under scratch, each attempt at a task under a name of its own. So a worker
   that was given up for lost, yet runs on, harms nothing.
2. One rename publishes a build: of the whole directory if it is new, and otherwise of the manifest.
3. No token is used twice, so a shard's path names the same rows for ever, and workers may cache by it.
"""

import json
import os
import re
import secrets
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.catalog.folder import SHARDS, keep_private
from engine.catalog.publishing import FolderKind, publishing
from engine.errors import CorruptIndexError, EngineError, FormatVersionError, NotAnIndexError
from engine.system import files

MANIFEST = SHARDS
MOST_SHARDS = 10_000

_VERSION = 1
_BUILD = re.compile(r"build-[0-9a-f]{16}")
_LOCK_SECONDS = 10.0
_SCRATCH = "scratch"


def _holds_index(folder: Path) -> bool:
    """Even with its manifest lost. An unfinished build holds scratch space or a manifest."""
    builds = (set(os.listdir(folder / name)) for name in filter(_BUILD.fullmatch, os.listdir(folder)))
    return is_sharded(folder) or any(
        _shard_name(0) in names and not names & {_SCRATCH, MANIFEST} for names in builds
    )


_SHARDED = FolderKind(
    "a sharded index",
    is_ours=lambda name: name == MANIFEST or _BUILD.fullmatch(name) is not None,
    holds_index=_holds_index,
    remove=lambda path: _discard(path, path.parent),
    across_machines=True,
)


class MissingShardError(CorruptIndexError, FileNotFoundError):
    """A shard is gone, or a worker cannot see it. No answer is given without it."""


@dataclass(frozen=True)
class Shard:
    """Where a shard is, and the state in which the build left it."""

    path: Path
    rows: int
    generation: int
    cache: int | None = None
    """The bytes that a worker may keep of its build, for one handle."""

    @property
    def build(self) -> Path:
        return self.path.parent

    @property
    def root(self) -> Path:
        return self.build.parent


def is_sharded(path: str | os.PathLike[str]) -> bool:
    """Whether the path is a sharded index, sound or not."""
    return files.is_file(Path(path, MANIFEST))


def shard_paths(path: str | os.PathLike[str]) -> list[Path]:
    """The shards, each of which `engine.open` can read."""
    return [shard.path for shard in read_manifest(path)]


def read_manifest(path: str | os.PathLike[str]) -> list[Shard]:
    root = Path(os.path.abspath(path))
    if not root.exists():
        raise FileNotFoundError(f"There is no index at {root}: the path does not exist.")
    if not is_sharded(root):
        raise NotAnIndexError(
            f"{root} is not a sharded index: it holds no {MANIFEST}. Open an ordinary one without Dask."
        )
    try:
        fields = json.loads((root / MANIFEST).read_bytes())
        if fields.pop("checksum") != _checksum(fields):
            raise ValueError("its checksum is wrong")
        if fields["version"] > _VERSION:
            raise FormatVersionError(
                f"{root} was written by a later release of nearpage. Upgrade to read it."
            )
        if not _BUILD.fullmatch(fields["build"]) or not fields["shards"]:
            raise ValueError("it names no shards")
        return [
            Shard(root / fields["build"] / _shard_name(number), rows, generation)
            for number, (rows, generation) in enumerate(fields["shards"])
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CorruptIndexError(f"{root / MANIFEST} is damaged: {error}. Restore it, or rebuild.") from error


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _shard_name(number: int) -> str:
    return f"shard-{number:05d}"


def attempt_path(scratch: Path, suffix: str = "") -> Path:
    """A name in scratch space that no other task, and no other attempt at this one, will use."""
    if not scratch.is_dir():
        raise EngineError(
            f"A worker cannot see {scratch}. The client and all workers must share the index's storage, "
            "under the same path."
        )
    return scratch / f"{secrets.token_hex(8)}{suffix}"


class NewBuild:
    """A build under way, in a directory whose lock is held."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._build = folder / _new_build_name()
        self.scratch = self._build / _SCRATCH
        files.make_directory(self._build)
        keep_private(folder, self._build)
        files.make_directory(self.scratch)

    def commit(self, shards: Sequence[Shard]) -> None:
        """Move the shards out of scratch space, and make the manifest name them."""
        for number, shard in enumerate(shards):
            files.rename(shard.path, self._build / _shard_name(number))
        states = [[shard.rows, shard.generation] for shard in shards]
        fields = {"version": _VERSION, "build": self._build.name, "shards": states}
        with files.OutputFile(self._build / MANIFEST) as file:
            file.write(json.dumps(fields | {"checksum": _checksum(fields)}).encode())
            file.sync()
        _discard(self.scratch, self._folder)
        for path in self._build.rglob("*") if is_sharded(self._folder) else ():
            keep_private(self._folder, path)
        files.sync_directory(self._build)
        files.sync_directory(self._folder)
        files.rename(self._build / MANIFEST, self._folder / MANIFEST)
        files.sync_directory(self._folder)

    def tidy(self) -> None:
        """Remove what the manifest, old or new, does not need."""
        if _current_build(self._folder) != self._build:
            _discard(self._build, self._folder)
        _clear_litter(self._folder)


@contextmanager
def new_build(path: Path, overwrite: bool) -> Iterator[NewBuild]:
    """Room for a build. Unless the block commits it, the path stays as it was."""
    with publishing(path, _SHARDED, overwrite, _LOCK_SECONDS) as folder:
        _clear_litter(folder)
        build = NewBuild(folder)
        try:
            yield build
        finally:
            with suppress(OSError):
                build.tidy()


def _new_build_name() -> str:
    return f"build-{secrets.token_hex(8)}"


def _current_build(folder: Path) -> Path | None:
    try:
        return read_manifest(folder)[0].build
    except CorruptIndexError, FormatVersionError:
        return None


def _clear_litter(folder: Path) -> None:
    """Remove every build but the current one. If the manifest cannot tell which that is, all stay."""
    current = _current_build(folder)
    if current is not None or not _holds_index(folder):
        for name in filter(_BUILD.fullmatch, os.listdir(folder)):
            if folder / name != current:
                _discard(folder / name, folder)


def _discard(path: Path, folder: Path) -> None:
    """Rename before removing: a running task cannot be stopped, but fails once its paths are gone."""
    if path.exists():
        litter = folder / _new_build_name()
        # Windows allows neither while a worker holds the files. The next build clears them.
        with suppress(PermissionError):
            files.rename(path, litter)
        with suppress(OSError):
            files.remove(litter)
