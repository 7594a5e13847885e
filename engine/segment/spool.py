"""Records on their way into a segment, in memory or in a temporary file."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from engine.system import files

ID_BYTES = 8

_names = itertools.count()


def records_of(vectors: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """A record is a row of bytes: an id, then its payload. Copied, as a source may reuse its buffers."""
    payload = np.ascontiguousarray(vectors).view(np.uint8)
    records = np.empty((len(vectors), ID_BYTES + payload.shape[1]), np.uint8)
    ids_of(records)[:] = ids
    records[:, ID_BYTES:] = payload
    return records


def ids_of(records: np.ndarray) -> np.ndarray:
    return records[:, :ID_BYTES].view("<i8")[:, 0]


class Spool:
    """Append records, then read them once. It moves to a file when it outgrows `memory`. One thread."""

    def __init__(self, scratch: Path, record_bytes: int, memory: int) -> None:
        self.scratch, self.record_bytes, self.rows = scratch, record_bytes, 0
        self._memory = memory
        self._pieces: list[np.ndarray] = []
        self._file: files.OutputFile | None = None

    @property
    def is_on_disk(self) -> bool:
        return self._file is not None

    @contextmanager
    def siblings(self, count: int) -> Iterator[list[Spool]]:
        """Empty spools for these records to be dealt to, kept where they are, and closed afterwards."""
        memory = 0 if self.is_on_disk else self._memory
        with ExitStack() as stack:
            yield [
                stack.enter_context(closing(Spool(self.scratch, self.record_bytes, memory)))
                for _ in range(count)
            ]

    def append(self, records: np.ndarray) -> None:
        self.rows += len(records)
        self._pieces.append(records)
        if self.rows * self.record_bytes > self._memory:
            if self._file is None:
                self._file = files.OutputFile(self.scratch / f"spool-{next(_names)}")
            while self._pieces:
                self._file.write(self._pieces.pop(0))

    def close(self) -> None:
        """Stop appending."""
        if self._file is not None:
            self._file.close()

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Records drawn from the whole spool, so that a sorted input misleads nothing, in random order."""
        picks = np.sort(random.choice(self.rows, min(count, self.rows), replace=False))
        if self._file is not None:
            records = np.empty((len(picks), self.record_bytes), np.uint8)
            with open(self._file.path, "rb", buffering=0) as file:
                for record, pick in zip(records, picks.tolist(), strict=True):
                    file.seek(pick * self.record_bytes)
                    file.readinto(record.data)
            return random.permutation(records)
        starts = np.cumsum([0] + [len(piece) for piece in self._pieces])
        cuts = np.searchsorted(picks, starts)
        taken = [piece[picks[cuts[at] : cuts[at + 1]] - starts[at]] for at, piece in enumerate(self._pieces)]
        return random.permutation(np.concatenate(taken))

    def drain(self, rows: int) -> Iterator[np.ndarray]:
        """The records in order, `rows` at a time, giving up their room as they go."""
        yield from self._read(rows)
        self.remove()

    def remove(self) -> None:
        """Give up the room on disk."""
        if self._file is not None:
            files.remove(self._file.path)

    def _read(self, rows: int) -> Iterator[np.ndarray]:
        self.close()
        if self._file is not None:
            with open(self._file.path, "rb") as file:
                for start in range(0, self.rows, rows):
                    size = min(rows, self.rows - start) * self.record_bytes
                    yield np.fromfile(file, np.uint8, size).reshape(-1, self.record_bytes)
        self._pieces.reverse()
        while self._pieces:
            gathered, count = [], 0
            while self._pieces and count < rows:
                piece = self._pieces.pop()
                if len(piece) > rows - count:
                    self._pieces.append(piece[rows - count :])
                gathered.append(piece[: rows - count])
                count += len(gathered[-1])
            whole = gathered[0] if len(gathered) == 1 else np.concatenate(gathered)
            del gathered, piece
            yield whole

    def take_all(self) -> np.ndarray:
        """`remove` is left to the caller: it can wait long for the device."""
        (records,) = self._read(self.rows)
        return records


def deal(records: np.ndarray, order: np.ndarray, counts: np.ndarray, spools: list[Spool]) -> None:
    """Give each spool its count of the records, taken in this order."""
    for spool, picks in zip(spools, np.split(order, np.cumsum(counts)[:-1]), strict=True):
        if len(picks):
            spool.append(records.take(picks, axis=0))
