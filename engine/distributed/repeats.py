"""Finds an id or key that more than one shard holds. Each shard refuses its own repeats.

While a shard is built, its ids and keys go to scratch space as sorted *runs* of (hash, id). A checking task
then takes one range of hashes from every run, so that its memory does not grow with the index.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from engine.distributed.folder import attempt_path
from engine.errors import InvalidInputError
from engine.formats import Chunk
from engine.index import Index

PAIRS_AT_ONCE = 1 << 21

# Multiplying by an odd number spreads ids evenly, and never makes two of them equal.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Run:
    role: str
    """Either ids or keys."""
    path: Path
    shard: Path


class RunWriter:
    """Watches the chunks of one shard go by."""

    def __init__(self, scratch: Path, shard: Path) -> None:
        self._scratch, self._shard = scratch, shard
        self._pending: dict[str, list[np.ndarray]] = {}
        self.runs: list[Run] = []

    def watch(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        waiting = 0
        for chunk in chunks:
            ids = (chunk.row_numbers if chunk.ids is None else chunk.ids).astype(np.uint64)
            if chunk.ids is not None:
                self._pending.setdefault("ids", []).append(np.stack([ids * _SPREAD, ids]))
            if chunk.keys is not None:
                from engine.attributes.table import hash_keys

                hashes = hash_keys(chunk.keys).view(np.uint64)
                self._pending.setdefault("keys", []).append(np.stack([hashes, ids]))
            waiting += len(ids)
            if waiting >= PAIRS_AT_ONCE:
                self._flush()
                waiting = 0
            yield chunk
        self._flush()

    def _flush(self) -> None:
        while self._pending:
            role, pieces = self._pending.popitem()
            pairs, path = np.hstack(pieces), attempt_path(self._scratch, ".npy")
            np.save(path, pairs.take(pairs[0].argsort(), axis=1))
            self.runs.append(Run(role, path, self._shard))


def refuse_repeats(runs: Sequence[Run], number: int, ranges: int) -> None:
    """Check one of so many equal ranges of hashes, in runs of one role."""
    least, greatest = np.uint64((number << 64) // ranges), np.uint64(((number + 1) << 64) // ranges - 1)
    pieces = []
    for run in runs:
        pairs = np.load(run.path, mmap_mode="r")
        wanted = slice(pairs[0].searchsorted(least), pairs[0].searchsorted(greatest, "right"))
        pieces.append(np.array(pairs[:, wanted]))
    hashes, ids = np.hstack(pieces)
    owners = np.repeat(np.arange(len(runs)), [piece.shape[1] for piece in pieces])
    ascending = np.sort(hashes)
    for repeated in ascending[1:][ascending[1:] == ascending[:-1]]:
        places = np.flatnonzero(hashes == repeated)
        if runs[0].role == "ids":
            raise InvalidInputError(f"id {ids[places[0]]} is given more than once: ids must be unique")
        _refuse_equal_keys([(runs[owners[place]].shard, int(ids[place])) for place in places])


def _refuse_equal_keys(rows: list[tuple[Path, int]]) -> None:
    """Among a billion distinct keys, two have the same 64-bit hash once in forty builds."""
    from engine.attributes.writer import repeated_key_error

    seen = set()
    for shard, row_id in rows:
        with Index(shard) as index:
            key = index.keys_of([row_id])[0]
        if key in seen:
            raise repeated_key_error(key)
        seen.add(key)
