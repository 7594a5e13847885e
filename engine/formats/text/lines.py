"""A text file as blocks of numbered records. A record is a line, or several that a quoted cell joins."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.errors import InvalidInputError
from engine.formats.pieces import Batches, Table, Wanted, reading

MAX_RECORD = 16 << 20
# Smaller blocks cost more calls for each column, and larger ones more page faults.
BLOCK_BYTES = 2 << 20
# What a core's cache holds, beside the results of working on it.
_CACHED_BYTES = 1 << 18
BOM = "\ufeff".encode()


@dataclass
class Records:
    """Record i is `data[offsets[i]:offsets[i + 1]]`, with its line end, and starts on `lines[i]`."""

    data: bytes | bytearray
    known_offsets: np.ndarray | None
    """None for `plain_lines`, until they are needed."""
    lines: np.ndarray

    @property
    def offsets(self) -> np.ndarray:
        if self.known_offsets is None:
            self.known_offsets = line_offsets(self.data)
        return self.known_offsets

    @cached_property
    def has_quotes(self) -> bool:
        return b'"' in self.data

    def text(self, record: int) -> str:
        if self.known_offsets is None and record == len(self.lines) - 1:
            return self.data[self.data.rfind(b"\n", 0, -1) + 1 :].decode().rstrip("\r\n")
        return self.data[self.offsets[record] : self.offsets[record + 1]].decode().rstrip("\r\n")

    def texts(self) -> list[str]:
        return [self.data[a:b].decode().rstrip("\r\n") for a, b in pairwise(self.offsets.tolist())]

    def rewritten(self, texts: list[str]) -> Records:
        encoded = [f"{text}\n".encode() for text in texts]
        return Records(b"".join(encoded), np.cumsum([0, *map(len, encoded)]), self.lines)

    def cut(self, start: int, stop: int) -> Records:
        if (start, stop) == (0, len(self.lines)):
            return self
        offsets = self.offsets[start : stop + 1]
        return Records(self.data[offsets[0] : offsets[-1]], offsets - offsets[0], self.lines[start:stop])

    def only(self, kept: np.ndarray) -> Records:
        if kept.all():
            return self
        sizes = np.diff(self.offsets)
        data = np.frombuffer(self.data, np.uint8)[kept.repeat(sizes)].tobytes()
        return Records(data, np.append(0, sizes[kept].cumsum()), self.lines[kept])

    def made_of(self, characters: str) -> np.ndarray:
        """Which records hold nothing but these ASCII characters."""
        if self.known_offsets is None and characters.isspace():
            return np.zeros(len(self.lines), bool)
        codes = f"{characters}\r\n\x1a".encode()
        found = is_among(np.frombuffer(self.data, np.uint8).take(self.offsets[:-1]), codes)
        if not found.any():
            return found
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        texts = pa.Array.from_buffers(pa.large_binary(), len(self.lines), buffers)
        pattern = "".join(rf"\x{code:02x}" for code in codes)
        matches = pc.match_substring_regex(texts, f"^[{pattern}]*$").cast(pa.uint8())
        return np.frombuffer(matches.buffers()[1], bool, len(matches))


Join = Callable[[Records, bool], Records]


def is_among(codes: np.ndarray, characters: bytes) -> np.ndarray:
    table = np.zeros(256, bool)
    table[list(characters)] = True
    return table.take(codes)


def plain_lines(data: bytearray) -> int:
    """The number of lines if each ends with an LF and none starts blank, and otherwise 0."""
    if not data.endswith(b"\n") or data[0] <= ord(" "):
        return 0
    codes, count, returns = np.frombuffer(data, np.uint8), 1, b"\r" in data
    for start in range(0, len(codes), _CACHED_BYTES):
        part = codes[start : start + _CACHED_BYTES + 1]
        ends = part == ord("\n")
        lone_return = returns and ((part[:-1] == ord("\r")) & ~ends[1:]).any()
        if lone_return or (ends[:-1] & (part[1:] <= ord(" "))).any():
            return 0
        count += int(np.count_nonzero(ends[:-1]))
    return count


def line_offsets(data: bytes | bytearray) -> np.ndarray:
    """0, and the place after each LF, CR LF or CR."""
    codes = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(codes == ord("\n"))
    if b"\r" in data:
        returns = np.flatnonzero(codes == ord("\r"))
        alone = returns[codes.take(returns + 1, mode="clip") != ord("\n")]
        ends = np.union1d(ends, alone) if len(alone) else ends
    return np.append(0, ends + 1)


def _cut_at_line_end(data: bytearray, filled: int, more: bool) -> bytearray:
    """Leave only whole lines, and return the rest. A last CR waits, since its LF may follow."""
    end = data.rfind(b"\n") + 1
    end = max(end, data.rfind(b"\r", end, -1) + 1) if more else filled
    rest = data[end:filled]
    del data[end:]
    if not more and not data.endswith((b"\n", b"\r")):
        data += b"\n"
    return rest


def read_ahead(blocks: Iterator[Records]) -> Iterator[Records]:
    """The same blocks, each made by another thread while the one before it is parsed."""
    with ThreadPoolExecutor(1) as pool:
        block = next(blocks, None)
        while block:
            # A short block is usually the last, and not worth a thread.
            later = pool.submit(next, blocks, None) if len(block.data) > BLOCK_BYTES // 2 else None
            yield block
            block = later.result() if later else next(blocks, None)


class TextTable(Table):
    """A table in UTF-8 text, which can be read any number of times. `compression` is Arrow's name for it."""

    file: str
    notes: list[str]
    doubtful_title: int | None = None
    """A skipped line that would be a row, of missing values, if the first column were text."""

    def __init__(self, file: str, compression: str | None) -> None:
        self.file, self._compression, self.notes = file, compression, []
        self._plain: dict[tuple[int, int], int] = {}
        """By first line and size, the lines of each block in which an earlier pass found nothing to do."""

    def note(self, guess: str) -> None:
        if (note := f"{self.file}: {guess}") not in self.notes:
            self.notes.append(note)

    def refusal(self, line: int, complaint: str) -> InvalidInputError:
        return InvalidInputError(f"{self.file}, line {line} {complaint}")

    def blocks(self, start: int = 1, join: Join | None = None, size: int = BLOCK_BYTES) -> Iterator[Records]:
        """The lines from `start` on. `join` makes them records, and may leave some for later if told so."""
        # A small file, even a compressed one, needs no large buffer.
        size, rest, line, more = min(size, 16 * os.path.getsize(self.file) + 1), bytearray(), 1, True
        with reading(self.file, "text"), pa.input_stream(self.file, compression=self._compression) as stream:
            rest += stream.read(len(BOM)).removeprefix(BOM)
            while more:
                data = bytearray(len(rest) + size)
                data[: len(rest)] = rest
                filled = len(rest) + stream.readinto(memoryview(data)[len(rest) :])
                more = filled == len(data)
                if filled > MAX_RECORD and np.diff(line_offsets(data), append=filled).max() > MAX_RECORD:
                    raise self.refusal(line, f"is over {MAX_RECORD:,} bytes long. Put one row on a line.")
                rest = _cut_at_line_end(data, filled, more)
                if count := self._plain.get((line, len(data)), 0):
                    block = Records(data, None, np.arange(line, line + count))
                else:
                    block, count, still_open = self._block(data, line, start, join, more)
                    rest[:0] = still_open
                line += count
                yield block

    def _block(
        self, data: bytearray, line: int, start: int, join: Join | None, more: bool
    ) -> tuple[Records, int, bytes | bytearray]:
        """The records in these lines, how many lines are done with, and the text of one that is open."""
        offsets = None if (count := plain_lines(data)) else line_offsets(data)
        count = count if offsets is None else len(offsets) - 1
        above = min(count, max(0, start - line))
        lines = Records(data, offsets, np.arange(line, line + count)).cut(above, count)
        self._check_encoding(lines)
        block = join(lines, more) if join else lines
        if still_open := lines.data[len(block.data) :]:
            count = above + int(lines.offsets.searchsorted(len(block.data)))
        elif join and block is lines and offsets is None and not above:
            self._plain[line, len(data)] = count
        return block, count, still_open

    def _check_encoding(self, block: Records) -> None:
        # UTF-16 and binary numbers can pass for UTF-8, but have zero bytes from the start.
        place = block.data.find(0, 0, block.offsets[1]) if block.lines[:1].tolist() == [1] else -1
        try:
            if not block.data.isascii():
                block.data.decode()
        except UnicodeDecodeError as error:
            place = error.start
        if place >= 0:
            raise self.refusal(
                block.lines[np.searchsorted(block.offsets, place, "right") - 1],
                f"is not UTF-8 text (it has the byte 0x{block.data[place]:02x}). "
                "Save the file as UTF-8 or, if it is a binary format, give it that format's suffix.",
            )

    def locate(self, row: int) -> str:
        for block in self._rows():
            if row < len(block.lines):
                return f"{self.file}, line {block.lines[row]}"
            row -= len(block.lines)
        return self.file

    def read(self, wanted: Wanted, most_rows: int, most_bytes: int) -> Batches:
        """A block is small already, so `most_bytes` is not needed."""
        columns = None
        for rows, columns in self._columns(wanted):
            for start in range(0, rows, most_rows):
                yield columns if rows <= most_rows else [each.slice(start, most_rows) for each in columns]
        if columns is None:
            yield [pa.nulls(0, kind) for _, kind in wanted]

    @abstractmethod
    def _rows(self) -> Iterator[Records]:
        """The records that are rows."""

    @abstractmethod
    def _columns(self, wanted: Wanted) -> Iterator[tuple[int, list[pa.Array]]]:
        """For each block that has rows: their number, and their columns."""

    def _accounted(self, table: pa.Table, block: Records) -> Any:
        if len(table) != len(block.lines):
            raise self.refusal(
                block.lines[0],
                f"starts {len(block.lines):,} lines that read as {len(table):,} rows. Put one row on a line.",
            )
        return table.combine_chunks().to_batches()[0]
