"""What differs between systems is called from engine/system/ alone."""

import ast
from pathlib import Path

import pytest

import engine

ROOT = Path(engine.__path__[0])
MODULES = {"fcntl", "resource", "mmap", "msvcrt", "winreg", "pwd", "grp", "termios", "pty", "psutil"}
# These only spell paths or look at names, and do so alike everywhere.
PORTABLE = {"path", "PathLike", "fspath", "fsencode", "fsdecode", "sep", "listdir", "stat", "walk"}
PORTABLE |= {"environ", "getpid"}


def system_calls(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from {alias.name for alias in node.names} & MODULES
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            yield node.module
        elif isinstance(node, ast.ImportFrom) and node.module == "os":
            yield from {alias.name for alias in node.names} - PORTABLE
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "os":
            yield from {node.attr} - PORTABLE
        elif isinstance(node, ast.Constant) and str(node.value).startswith(("/proc/", "/sys/")):
            yield node.value


@pytest.mark.parametrize(
    "source", ["import fcntl", "from mmap import mmap", "from os import fsync", "os.open(a)", "'/proc/1/io'"]
)
def test_a_call_is_noticed(source):
    assert len(list(system_calls(source))) == 1


def test_no_other_package_calls_the_system():
    found = {
        name: calls
        for path in ROOT.rglob("*.py")
        if not (name := path.relative_to(ROOT).as_posix()).startswith("system/")
        if (calls := set(system_calls(path.read_text("utf-8"))))
    }
    assert found == {}
