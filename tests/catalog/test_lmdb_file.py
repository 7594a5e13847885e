"""Our reader of the LMDB file, against LMDB's own."""

import struct

import lmdb
import numpy as np
import pytest

import engine
from engine.catalog import lmdb_file


def opened(file):
    return lmdb.open(str(file), subdir=False, sync=False, lock=False, map_size=1 << 25, lib_version=0)


def test_it_reads_what_lmdb_wrote(tmp_path, rng):
    file, expected = tmp_path / "file", {}
    with opened(file) as environment:
        for _ in range(30):
            with environment.begin(write=True) as transaction:
                for _ in range(60):
                    key = rng.bytes(rng.integers(1, 400))
                    expected[key] = rng.bytes(rng.choice([0, 30, 1500, 4080, 4081, 9000]))
                    transaction.put(key, expected[key])
                transaction.delete(key := min(expected))
                del expected[key]
            assert list(lmdb_file.read(file, dict).items()) == sorted(expected.items())
        assert environment.stat()["depth"] >= 3


@pytest.mark.parametrize("page_size", [4096, 16384])
def test_a_file_has_the_page_size_of_the_machine_that_made_it(tmp_path, page_size):
    """LMDB goes on with the size in an empty file's two meta pages."""
    opened(tmp_path / "empty").close()
    empty = (tmp_path / "empty").read_bytes()
    meta = bytearray(empty[:152].ljust(page_size, b"\0"))
    struct.pack_into("<I", meta, 40, page_size)
    (tmp_path / "file").write_bytes(meta + b"\1" + meta[1:])
    expected = {b"%03d" % number: bytes([number]) * 300 * number for number in range(100)}
    with opened(tmp_path / "file") as environment, environment.begin(write=True) as transaction:
        assert environment.stat()["psize"] == page_size
        transaction.cursor().putmulti(expected.items())
    assert lmdb_file.read(tmp_path / "file", dict) == expected


@pytest.mark.parametrize("moment", range(1, 9))
def test_a_writer_may_reuse_pages_at_any_moment_of_a_read(path, monkeypatch, moment):
    engine.build(path, np.ones((1, 600))).close()
    writer, reads, real = engine.open(path, writable=True), [], lmdb_file._bytes_at
    writer.add(np.ones((3, 600)))

    def disturbed(*arguments):
        reads.append(arguments)
        if len(reads) == moment:
            writer.compact()
            for _ in range(6):
                writer.add(np.full(600, 2.0))
        return real(*arguments)

    monkeypatch.setattr(lmdb_file, "_bytes_at", disturbed)
    reader = engine.open(path)
    assert len(writer) == 10
    assert reader.get(range(len(reader)))[:, 0].tolist() in ([1] * 4, [1] * 4 + [2] * 6)


def test_damage_to_the_list_of_free_pages_stops_only_changes(line, path):
    for number in range(3):
        line.delete([number])
    line.close()
    data = bytearray((path / "catalog.mdb").read_bytes())
    (page_size,) = struct.unpack_from("<I", data, 40)
    for meta in (0, page_size):
        struct.pack_into("<Q", data, meta + 80, 1 << 30)
    (path / "catalog.mdb").write_bytes(data)
    with engine.open(path, writable=True) as index:
        assert index.search([0.0], k=1).ids.tolist() == [[3]]
        with pytest.raises(engine.CorruptIndexError, match=r"catalog\.mdb"):
            index.delete([3])
    assert "cannot be changed" in engine.verify(path).problems[0]
    assert len(engine.build(path, np.eye(2), overwrite=True)) == 2
