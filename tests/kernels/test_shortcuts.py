"""Numba's private names stay in one file, and the engine gives the same answers without them."""

import re

import numba
import pytest

from engine.kernels import compiler, shortcuts
from tests.kernels.sample import ANSWER, answer
from tests.kernels.test_cache import ROOT, Installation, python

WITHOUT_PRIVATE_NAMES = """
import builtins, sys

def hide(name, globals=None, locals=None, fromlist=(), level=0, original=builtins.__import__):
    if name.startswith("numba.core") and fromlist and globals["__name__"].startswith("engine"):
        raise ImportError(name)
    return original(name, globals, locals, fromlist, level)

builtins.__import__ = hide
from tests.kernels import sample
from engine.pager.checksum import block_checksums
import numpy as np
assert "engine.kernels.shortcuts" not in sys.modules
print(sample.answer(), block_checksums(np.zeros(32, np.uint8), 32))
"""


def test_one_file_uses_private_names():
    private = re.compile(r"\bnumba\.(core|_[a-z])|from numba(\.extending)? import .*\b(core|_\w+)\b")
    users = [path.name for path in (ROOT / "engine").rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert users == ["shortcuts.py"]


def test_only_the_compiler_calls_numbas_decorators():
    """Anything else would have a cache of its own, and escape `warmup`."""
    jit = re.compile(r"\b(n?jit|cfunc|guvectorize)\b")
    users = [path.name for path in (ROOT / "engine").rglob("*.py") if jit.search(path.read_text("utf-8"))]
    assert sorted(users) == ["compiler.py", "compiling.py"]
    # The second compiles a user's own function, which is never cached.
    assert "cache" not in (ROOT / "engine/metrics/compiling.py").read_text("utf-8")


def test_the_installed_numba_has_them():

    assert (answer(), compiler._takes_shortcuts) == (ANSWER, True)


def test_where_they_cannot_be_imported(tmp_path):
    expected = f"{ANSWER} [{0x8A9136AA}]"  # the CRC32C of 32 zeros, from RFC 3720
    assert python(WITHOUT_PRIVATE_NAMES, NUMBA_CACHE_DIR=str(tmp_path)) == expected
    emptied, *_ = sorted(tmp_path.rglob("*.nbi"))  # the other entry point is loaded
    emptied.write_bytes(b"")
    assert python(WITHOUT_PRIVATE_NAMES, NUMBA_CACHE_DIR=str(tmp_path)) == expected


@pytest.mark.parametrize("name", ["compiler", "codegen", "serialize"])
def test_where_one_fails_in_use(tmp_path, monkeypatch, name):
    installed = Installation(tmp_path, monkeypatch)
    monkeypatch.setattr(compiler, "_takes_shortcuts", True)
    monkeypatch.setattr(shortcuts, name, object())
    with pytest.warns(RuntimeWarning, match=f"more slowly with Numba {numba.__version__}"):
        assert installed.answer() == ANSWER
