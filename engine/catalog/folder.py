"""The names in an index's directory. No other module spells them."""

import hashlib
import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from engine.errors import NotAnIndexError
from engine.system import files
from engine.system.locks import LOCK_FILE

CATALOG = "catalog.mdb"
CATALOG_LOCK = "catalog.mdb-lock"
NOTE = "catalog.generation"
SPARE = "catalog.spare"
SHARDS = "shards.json"
"""In place of a catalog, in a directory of indexes that `engine.distributed` has built."""
SCRATCH = "nearpage-scratch"
PERMANENT = frozenset({CATALOG, CATALOG_LOCK, NOTE, SPARE, LOCK_FILE})

_NUMBERED = re.compile(r"([0-9]{6,})\.(segment|table|patch|deleted)")
_MOST_NAME_BYTES = 255


def numbered(number: int, kind: str) -> str:
    """The name of an immutable file."""
    return f"{number:06d}.{kind}"


def is_ours(name: str) -> bool:
    """Whether an index could have put this name in its directory."""
    return name in PERMANENT or name == SCRATCH or _NUMBERED.fullmatch(name) is not None


def unused_number(folder: Path) -> int:
    """A number above those of all files in the directory, and of all that is left in scratch space."""
    numbers = [found[1] for found in map(_NUMBERED.fullmatch, os.listdir(folder)) if found]
    if has_scratch(folder):
        numbers += filter(str.isdecimal, os.listdir(folder / SCRATCH))
    return 1 + max(map(int, numbers), default=0)


def beside(path: Path, purpose: str) -> Path:
    """A hidden name for use while an index is built, when its path does not exist yet."""
    name = f".{path.name}.nearpage-{purpose}"
    if len(os.fsencode(name)) > _MOST_NAME_BYTES:
        name = f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()}.nearpage-{purpose}"
    return path.with_name(name)


def keep_private(folder: Path, new: Path) -> None:
    """Give something new the permissions of the index's catalog, or of its spare if the catalog is lost."""
    for name in (CATALOG, SHARDS, SPARE):
        if (folder / name).exists() and folder / name != new:
            return files.copy_access(folder / name, new)


def is_index(path: str | os.PathLike[str]) -> bool:
    """Whether the path is a directory with a catalog."""
    return files.is_file(Path(path, CATALOG))


def require_index(path: Path) -> None:
    """Raise unless it is."""
    if is_index(path):
        return
    if not path.exists():
        raise FileNotFoundError(f"There is no index at {path}: the path does not exist.")
    if not path.is_dir():
        raise NotAnIndexError(f"{path} is a file, and an index is a directory. Build one from it first.")
    if (path / SHARDS).is_file():
        raise NotAnIndexError(f"{path} is in shards. Open it with engine.distributed.open.")
    raise NotAnIndexError(f"{path} is not an index, or has lost its catalog: it holds no {CATALOG}.")


def has_scratch(folder: Path) -> bool:
    """True from before a write makes its first file until all of its litter is gone."""
    return files.exists(f"{folder}/{SCRATCH}")


def fingerprint(folder: Path) -> tuple[int, int] | None:
    """Changes if the catalog is replaced by another file. None if that cannot be told.

    It avoids the catalog itself: asking for a file's times makes Linux keep finer ones, which slows
    the next commit.
    """
    try:
        return os.stat(folder).st_ctime_ns, os.stat(f"{folder}/{CATALOG_LOCK}").st_ino
    except FileNotFoundError:
        return None


def clear_litter(folder: Path, keep: Collection[str]) -> bool:
    """Remove scratch space and every numbered file but `keep`. Needs the writer's lock.

    False if something had to be left for later, as on Windows a file that a reader has mapped.
    """
    litter = {name for name in os.listdir(folder) if is_ours(name)}.difference(keep, PERMANENT)
    # Scratch sorts last. While it is there, a directory without a catalog is known for an unfinished build.
    for name in sorted(litter):
        with suppress(PermissionError):
            files.remove(folder / name)
            litter.remove(name)
    return not litter


def erase(folder: Path, keep: Collection[str]) -> bool:
    """As `clear_litter`, so that not even a power cut brings a file back."""
    if not (is_clean := clear_litter(folder, keep)):
        logging.getLogger("engine").warning(
            "Old files in %s cannot be removed while they are in use, and may hold deleted values. "
            "Close the other handles, and compact again.",
            folder,
        )
    files.sync_directory(folder)
    return is_clean
