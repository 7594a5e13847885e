"""docs/catalog.md is enough to read an index. This reader follows it, and borrows only segments' ids."""

import base64
import json
import struct
import zlib
from collections import defaultdict
from hashlib import blake2b
from io import BytesIO

import lmdb
import numpy as np
import pyarrow as pa
import pytest

import engine
from tools.freeze_format import RECIPES, RELEASED, write_index


def numbers(stream, count, kind="<i8"):
    return np.frombuffer(stream.read(count * np.dtype(kind).itemsize), kind).tolist()


def schema_in(text):
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def run(stream, kind, count):
    flags = stream.read(count)
    values = iter(contents(stream, kind, sum(flags)))
    return [next(values) if flag else None for flag in flags]


def contents(stream, kind, count):
    if pa.types.is_struct(kind):
        fields = [run(stream, field.type, count) for field in kind]
        return [dict(zip(kind.names, values, strict=True)) for values in zip(*fields, strict=True)]
    if kind.num_fields:
        lengths = numbers(stream, count, "<i4")
        items = run(stream, kind.field(0).type, sum(lengths))
        items = iter([tuple(item.values()) for item in items] if pa.types.is_map(kind) else items)
        return [[next(items) for _ in range(length)] for length in lengths]
    if kind in (pa.string(), pa.binary()):
        values = [stream.read(length) for length in numbers(stream, count, "<i4")]
        return [value.decode() if kind == pa.string() else value for value in values]
    if kind == pa.bool_():
        return list(map(bool, stream.read(count)))
    return pa.Array.from_buffers(
        kind, count, [None, pa.py_buffer(stream.read(count * kind.byte_width))]
    ).tolist()


class Blocks:
    def __init__(self, folder, file):
        self.data = (folder / file[0]).read_bytes()
        magic, _, self.size, blocks, length, _ = struct.unpack("<8sIQQQI", self.data[-40:])
        footer = self.data[(blocks - (-4 * blocks // self.size)) * self.size :]
        assert (magic, len(self.data), zlib.crc32(footer)) == (b"NPBLOCKS", *file[1:])
        self.about = json.loads(self.data[-40 - length : -40])

    def at(self, block, offset=0):
        return BytesIO(self.data[block * self.size + offset :])

    def records(self, has_ids=False):
        stream, schema = self.at(0), schema_in(self.about["schema"])
        for _ in range(self.about["rows"]):
            ids, flags = numbers(stream, has_ids), stream.read(len(schema))
            values = [self._value(stream, kind, flag) for kind, flag in zip(schema.types, flags, strict=True)]
            yield *ids, dict(zip(schema.names, values, strict=True))

    def _value(self, stream, kind, is_present):
        if not kind.num_fields and kind not in (pa.string(), pa.binary()):
            (value,) = contents(stream, kind, 1)
            return value if is_present else None
        start, length = struct.unpack("<qi", stream.read(12))
        heap = self.at(self.about["heap_block"], start)
        if not is_present:
            return None
        if kind.num_fields:
            return contents(heap, kind, 1)[0]
        return heap.read(length).decode() if kind == pa.string() else heap.read(length)

    def record_of(self, key):
        digest = int.from_bytes(blake2b(key.encode(), digest_size=8).digest(), "little", signed=True)
        _, target, height, _ = self.about["by_key"]
        for _ in range(height):
            entries = struct.iter_unpack("<qq", self.at(target).read(self.size))
            target = next(target for value, target in entries if value >= digest)
        return target


def segment_rows(folder, entry, ids):
    """The id and columns at each position that has a row."""
    table = Blocks(folder, entry["table"])
    if entry.get("format", 1) == 1:
        by_id = dict(table.records(has_ids=True))
        rows = {position: {"id": id_} | by_id[id_] for position, id_ in enumerate(ids) if id_ >= 0}
    else:
        rows = {at: {"id": ids[at]} | values for at, (values,) in enumerate(table.records()) if ids[at] >= 0}
        assert all(table.record_of(row["key"]) == at for at, row in rows.items())
    for file, count, _ in entry.get("patches", []):
        patch = Blocks(folder, file)
        block = patch.about.get("positions_block")
        positions = range(count) if block is None else numbers(patch.at(block), count, "<u4")
        for position, (values,) in zip(positions, patch.records(), strict=True):
            rows.get(position, {}).update(values)
    if entry["deletions"]:
        bits = Blocks(folder, entry["deletions"]).data
        rows = {at: row for at, row in rows.items() if not bits[at // 8] >> at % 8 & 1}
    return rows


def apply(change, parts, schema, row_bytes):
    """Part 0 has the pending rows by arrival, and None for one that was deleted."""
    while (deletions := numbers(change, 1)[0]) == -1:
        number, count, length = numbers(change, 3)
        positions, values = numbers(change, count), pa.ipc.open_stream(change.read(length)).read_all()
        for position, new in zip(positions, values.to_pylist(), strict=True):
            (parts[number].get(position) or {}).update(new)
    (count,) = numbers(change, 1)
    for number, at in struct.iter_unpack("<qq", change.read(16 * deletions)):
        if not number:
            (at,) = (arrival for arrival, row in parts[0].items() if row and row["id"] == at)
        parts[number][at] = None
    ids, _ = numbers(change, count), change.read(count * row_bytes)
    added = pa.ipc.read_record_batch(pa.py_buffer(change.read()), schema).to_pylist() if count else []
    for id_, values in zip(ids, added, strict=True):
        parts[0][len(parts[0])] = {"id": id_} | values


def read(folder, ids_of):
    with (
        lmdb.open(str(folder / "catalog.mdb"), subdir=False, readonly=True, lock=False) as environment,
        environment.begin() as transaction,
    ):
        entries = dict(transaction.cursor())
    _, _, _, count, digest = struct.unpack("<IQQQI", entries.pop(b"summary"))
    del entries[b"format"]
    assert zlib.crc32(b"".join(key + value for key, value in entries.items())) == digest
    manifest, changes = json.loads(entries.pop(b"manifest")), defaultdict(bytes)
    for key, value in entries.items():
        changes[struct.unpack(">4sII", key)[1]] += value
    parts = {
        each["number"]: segment_rows(folder, each, ids_of[each["number"]]) for each in manifest["segments"]
    }
    parts[0], settings = {}, manifest["settings"]
    row_bytes = settings["dimensions"] * np.dtype(settings["dtype"]).itemsize
    for number in range(count):
        apply(BytesIO(changes[number]), parts, schema_in(manifest["schema"]), row_bytes)
    return [row for rows in parts.values() for row in rows.values() if row]


@pytest.mark.parametrize("folder", [*sorted(RELEASED.glob("format*")), None])
def test_a_reader_that_follows_the_page_finds_every_value(tmp_path, folder):
    path = (folder or tmp_path) / "grid-changed"
    if folder is None:
        write_index(path, RECIPES[path.name])
    stored = engine.open(path).snapshot.stored
    rows = read(path, {part.entry.number: part.ids_at(np.arange(part.positions)).tolist() for part in stored})
    expected = pa.ipc.open_file(path.with_suffix(".arrow")).read_all().drop_columns("vector")
    assert sorted(rows, key=lambda row: row["id"]) == expected.sort_by("id").to_pylist()
