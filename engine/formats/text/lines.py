"""A text file as blocks of numbered records. A record is a line, or several that a quoted cell joins."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.errors import InvalidInputError

MAX_RECORD = 16 << 20
# Smaller blocks cost more calls for each column, and larger ones more page faults.
BLOCK_BYTES = 2 << 20
# What a core's cache holds, beside the results of working on it.
CACHED_BYTES = 1 << 19
BOM = "\ufeff".encode()


class Records(NamedTuple):
    """Record i is `data[offsets[i]:offsets[i + 1]]`, with its line end, and starts on `lines[i]`."""

    data: bytes
    offsets: np.ndarray
    lines: np.ndarray

    def text(self, record: int) -> str:
        return self.data[self.offsets[record] : self.offsets[record + 1]].decode().rstrip("\r\n")

    def texts(self) -> list[str]:
        return [self.data[a:b].decode().rstrip("\r\n") for a, b in pairwise(self.offsets.tolist())]

    def rewritten(self, texts: list[str]) -> "Records":
        encoded = [f"{text}\n".encode() for text in texts]
        return Records(b"".join(encoded), np.cumsum([0, *map(len, encoded)]), self.lines)

    def cut(self, start: int, stop: int) -> "Records":
        if (start, stop, self.offsets[-1]) == (0, len(self.lines), len(self.data)):
            return self
        offsets = self.offsets[start : stop + 1]
        return Records(self.data[offsets[0] : offsets[-1]], offsets - offsets[0], self.lines[start:stop])

    def only(self, kept: np.ndarray) -> "Records":
        if kept.all():
            return self
        sizes = np.diff(self.offsets)
        data = np.frombuffer(self.data, np.uint8)[kept.repeat(sizes)].tobytes()
        return Records(data, np.append(0, sizes[kept].cumsum()), self.lines[kept])

    def made_of(self, characters: str) -> np.ndarray:
        """Which records hold nothing but these ASCII characters."""
        codes = f"{characters}\r\n\x1a".encode()
        found = is_among(np.frombuffer(self.data, np.uint8).take(self.offsets[:-1]), codes)
        if not found.any():
            return found
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        texts = pa.Array.from_buffers(pa.large_binary(), len(self.lines), buffers)
        pattern = "".join(rf"\x{code:02x}" for code in codes)
        matches = pc.match_substring_regex(texts, f"^[{pattern}]*$").cast(pa.uint8())
        return np.frombuffer(matches.buffers()[1], bool, len(matches))


def is_among(codes: np.ndarray, characters: bytes) -> np.ndarray:
    table = np.zeros(256, bool)
    table[list(characters)] = True
    return table.take(codes)


def places(codes: np.ndarray, character: str) -> np.ndarray:
    """Where a character is. A whole block's mask would fall out of the cache, and take twice as long."""
    starts = range(0, len(codes) + 1, CACHED_BYTES)
    return np.concatenate([np.flatnonzero(codes[i : i + CACHED_BYTES] == ord(character)) + i for i in starts])


def line_offsets(data: bytes) -> np.ndarray:
    """0, and the place after each LF, CR LF or CR."""
    codes = np.frombuffer(data, np.uint8)
    ends = places(codes, "\n")
    if b"\r" in data:
        returns = places(codes, "\r")
        alone = returns[codes.take(returns + 1, mode="clip") != ord("\n")]
        ends = np.union1d(ends, alone) if len(alone) else ends
    return np.append(0, ends + 1)


def read_ahead(blocks: Iterator[Records]) -> Iterator[Records]:
    """The same blocks, each made by another thread while the one before it is parsed."""
    with ThreadPoolExecutor(1) as pool:
        block = next(blocks, None)
        while block:
            # A short block is usually the last, and not worth a thread.
            later = pool.submit(next, blocks, None) if len(block.data) > BLOCK_BYTES // 2 else None
            yield block
            block = later.result() if later else next(blocks, None)


class TextTable:
    """A table in UTF-8 text, which can be read any number of times. `compression` is Arrow's name for it.

    `notes` has what was guessed, and `key_column` is where a vocabulary has its tokens.
    """

    names: list[str]
    types: list[pa.DataType]
    named = True
    key_column: int | None = None
    doubtful_title: int | None = None
    """A skipped line that would be a row, of missing values, if the first column were text."""

    def __init__(self, file: str, compression: str | None) -> None:
        self.file, self._compression, self.notes = file, compression, list[str]()

    def note(self, guess: str) -> None:
        if (note := f"{self.file}: {guess}") not in self.notes:
            self.notes.append(note)

    def refusal(self, line: int, complaint: str) -> InvalidInputError:
        return InvalidInputError(f"{self.file}, line {line} {complaint}")

    def blocks(
        self, start: int = 1, join: Callable[[Records, bool], Records] | None = None, size: int = BLOCK_BYTES
    ) -> Iterator[Records]:
        """The lines from `start` on. `join` makes them records, and may leave some for later if told so."""
        rest, line = b"", 1
        for number, piece in enumerate(self._pieces(size)):
            more, piece = len(piece) == size, piece if number else piece.removeprefix(BOM)
            # Ending at a line's end now saves copying the block later.
            end = (more and piece.rfind(b"\n") + 1) or len(piece)
            data = rest + memoryview(piece)[:end]
            if not more and not data.endswith((b"\n", b"\r")):
                data += b"\n"
            offsets = line_offsets(data)
            if np.diff(offsets, append=len(data)).max() > MAX_RECORD:
                raise self.refusal(line, f"is over {MAX_RECORD:,} bytes long. Put one row on a line.")
            # The last line waits, since its LF may be in the next piece.
            count = max(0, len(offsets) - 1 - (more and data.endswith(b"\r")))
            above = min(count, max(0, start - line))
            lines = block = Records(data, offsets[: count + 1], np.arange(line, line + count)).cut(
                above, count
            )
            self._check_encoding(lines)
            if join:
                block = join(lines, more)
            done = above + int(np.searchsorted(lines.offsets, len(block.data)))
            rest, line = data[offsets[done] :] + piece[end:], line + done
            yield block

    def _pieces(self, size: int) -> Iterator[bytes]:
        """Only the last is short."""
        try:
            with pa.input_stream(self.file, compression=self._compression) as stream:
                while len(piece := stream.read(size)) == size:
                    yield piece
        except OSError as error:
            if error.errno:  # The system's trouble, not the file's.
                raise
            raise InvalidInputError(
                f"{self.file} cannot be read as text: {error}. Check its suffix, and that it is whole."
            ) from error
        yield piece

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

    def read(self, wanted: list[tuple[int, pa.DataType]], batch_rows: int) -> Iterator[list[pa.Array]]:
        """At least one batch, with an array for each position and type."""
        columns = None
        for rows, columns in self._columns(wanted):
            for start in range(0, rows, batch_rows):
                yield columns if rows <= batch_rows else [each.slice(start, batch_rows) for each in columns]
        if columns is None:
            yield [pa.nulls(0, kind) for _, kind in wanted]

    def _rows(self) -> Iterator[Records]:
        """The records that are rows."""
        raise NotImplementedError

    def _columns(self, wanted: list[tuple[int, pa.DataType]]) -> Iterator[tuple[int, list[pa.Array]]]:
        """For each block that has rows: their number, and their columns."""
        raise NotImplementedError

    def _accounted(self, table: pa.Table, block: Records) -> Any:
        if len(table) != len(block.lines):
            raise self.refusal(
                block.lines[0],
                f"starts {len(block.lines):,} lines that read as {len(table):,} rows. Put one row on a line.",
            )
        return table.combine_chunks().to_batches()[0]
