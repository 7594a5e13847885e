"""The `nearpage` command.

`app` lists the commands and turns errors into lines. Each command imports the engine when it runs, so
that `--help` and a mistyped option need neither Numba nor NumPy.
"""

from engine.cli.app import main

__all__ = ["main"]
