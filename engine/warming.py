"""Compiling ahead of time."""

import importlib
from collections.abc import Iterator
from pathlib import Path

from engine.kernels.compiler import EntryPoint


def entry_points() -> Iterator[EntryPoint]:
    """All of the engine's. Most modules are imported on first use, so the source says where they are."""
    root = Path(__file__).parent
    for path in sorted(root.rglob("*.py")):
        if b"\n@EntryPoint" in path.read_bytes():
            module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
            yield from (value for value in vars(module).values() if isinstance(value, EntryPoint))


def warmup() -> None:
    """Compile every kernel into the cache now, so that no later call has to."""
    for entry_point in entry_points():
        entry_point.compiled  # noqa: B018
