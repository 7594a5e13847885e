"""Marks for tests of what only some systems have."""

import sys

import pytest

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals or POSIX files")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or Linux's limits")
