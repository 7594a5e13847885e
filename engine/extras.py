"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType

from engine.errors import MissingExtraError


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise `MissingExtraError` with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name or module}, which is not installed. "
            f'In the nearpage checkout, run: pip install ".[{extra}]"'
        ) from error
