"""Finds an id or key that more than one shard holds. Each shard refuses its own repeats.

While a shard is built, its ids and its keys each go to scratch space as a *list* of (hash, id), sorted. A
checking task then takes one range of hashes from every list, so that its memory does not grow with the index.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from engine.distributed.folder import attempt_path
from engine.formats import Chunk
from engine.index import Index
from engine.segment.sorting import PAIR_BYTES, refuse_repeated_ids, sorted_records
from engine.segment.spool import Spool, records_of
from engine.system import files

PAIRS_AT_ONCE = 1 << 21
"""For a checking task: 100 MB, and a fifth of a second."""

# Multiplying by an odd number spreads ids evenly, and never makes two of them equal.
_SPREAD = np.int64(0x9E3779B97F4A7C15 - 2**64)


@dataclass(frozen=True)
class HashList:
    role: str
    """Either ids or keys."""
    path: Path
    shard: Path

    def between(self, least: int, end: int) -> np.ndarray:
        """The pairs whose hashes are from `least` up to `end`."""

        def hash_at(place: int) -> int:
            file.seek(place * PAIR_BYTES)
            return int(np.frombuffer(file.read(8), "<i8")[0])

        places = range(self.path.stat().st_size // PAIR_BYTES)
        with open(self.path, "rb", buffering=0) as file:
            first, stop = (bisect_left(places, bound, key=hash_at) for bound in (least, end))
        return np.fromfile(self.path, "<i8", 2 * (stop - first), offset=first * PAIR_BYTES).reshape(-1, 2)


class Lister:
    """Watches the chunks of one shard go by. `memory` is that of the shard's build."""

    def __init__(self, scratch: Path, shard: Path, memory: int) -> None:
        self._folder, self._shard, self._memory = attempt_path(scratch), shard, memory
        self.lists: list[HashList] = []

    def watch(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        files.make_directory(self._folder)
        # The spooled rows take up to half of the memory meanwhile.
        by_id, by_key = (Spool(self._folder, PAIR_BYTES, self._memory // 64) for _ in range(2))
        with closing(by_id), closing(by_key):
            for chunk in chunks:
                ids = (chunk.row_numbers if chunk.ids is None else chunk.ids).astype(np.int64)
                if chunk.ids is not None:
                    by_id.append(records_of(ids[:, None], ids * _SPREAD))
                if chunk.keys is not None:
                    from engine.attributes.table import hash_keys

                    by_key.append(records_of(ids[:, None], hash_keys(chunk.keys)))
                yield chunk
        for role, spool in (("ids", by_id), ("keys", by_key)):
            if spool.rows:
                with files.OutputFile(self._folder / role) as file:
                    for pairs in sorted_records(spool, self._memory // 4):
                        file.write(pairs)
                self.lists.append(HashList(role, file.path, self._shard))


def refuse_repeats(lists: Sequence[HashList], number: int, ranges: int) -> None:
    """Check one of so many equal ranges of hashes, in lists of one role."""
    least, end = ((each << 64) // ranges - 2**63 for each in (number, number + 1))
    pieces = [each.between(least, end) for each in lists]
    hashes, ids = np.concatenate(pieces).T
    if lists[0].role == "ids":
        return refuse_repeated_ids(np.sort(ids))
    owners = np.repeat(np.arange(len(lists)), [len(piece) for piece in pieces])
    ascending = np.sort(hashes)
    for repeated in ascending[1:][ascending[1:] == ascending[:-1]]:
        places = np.flatnonzero(hashes == repeated)
        _refuse_equal_keys([(lists[owners[place]].shard, int(ids[place])) for place in places])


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
