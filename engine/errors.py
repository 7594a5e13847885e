"""Every error that the engine raises on purpose."""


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
