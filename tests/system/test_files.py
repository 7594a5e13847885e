import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.system import files
from tests.systems import posix_only


def test_threads_write_bytes_unchanged_at_their_own_offsets(tmp_path):
    pieces = [bytes([number]) + b"\n\r\n\x1a" * 100 for number in range(200)]
    with files.OutputFile(tmp_path / "file") as file, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: file.write_at(401 * number, pieces[number]), range(200)))
        file.sync()
    assert (tmp_path / "file").read_bytes() == b"".join(pieces)


@posix_only
@pytest.mark.parametrize(
    ("refusal", "expected"), [(None, ["full"]), (errno.ENOTSUP, ["full", "plain"]), (errno.EIO, None)]
)
def test_macos_empties_the_drives_cache(tmp_path, monkeypatch, refusal, expected):
    calls = []

    def control(descriptor, command):
        calls.append({51: "full"}[command])
        if refusal:
            raise OSError(refusal, os.strerror(refusal))

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(files.fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(files.fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
    with files.OutputFile(tmp_path / "file") as file:
        for sync in (file.sync, lambda: files.sync_directory(tmp_path)):
            calls.clear()
            if expected:
                sync()
            else:
                with pytest.raises(OSError, match=os.strerror(refusal)):
                    sync()
            assert calls == (expected or ["full"])
