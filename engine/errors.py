"""Every error that the engine raises on purpose."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class EngineError(Exception):
    """The base of the engine's errors."""


class InvalidInputError(EngineError, ValueError):
    """An argument, row or column is unusable. The message names it and says what to do."""


class CorruptIndexError(EngineError):
    """An index file is damaged. The message names the file and, where there is one, the page."""


class NotAnIndexError(CorruptIndexError, InvalidInputError):
    """The path exists but holds no index: it never did, or its catalog is gone."""


class FormatVersionError(EngineError):
    """The index was written by a later release."""


class IndexBusyError(EngineError):
    """Another writer held the index for longer than the wait allowed."""


class ClosedIndexError(EngineError):
    """The handle was used after `close()`."""


class ReadOnlyIndexError(EngineError):
    """A change was asked of a handle opened without `writable=True`."""


class ResultTooLargeError(EngineError):
    """An answer would not fit in memory. The message points to the forms that stream."""


class MissingExtraError(EngineError, ImportError):
    """An optional dependency is not installed. The message says how to install it."""


class OutOfMemoryError(OSError, MemoryError):
    """An index could not be read for lack of memory or address space."""


class GuessWarning(UserWarning):
    """Something that the input does not state was assumed."""


@contextmanager
def reading_index(path: Path | None) -> Iterator[None]:
    """Makes a lack of memory an `OSError`, as every other lack is."""
    try:
        yield
    except MemoryError as error:
        lack = f"There is too little memory or address space to read {path or 'the index'}"
        raise OutOfMemoryError(errno.ENOMEM, lack) from error
