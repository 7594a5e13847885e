"""Commands for a first run: demo and warmup."""

import time
from typing import Annotated

from typer import Option

import engine
from engine.cli.terminal import duration, say
from engine.progress import reporting


def demo(
    rows: Annotated[
        int, Option(min=100, max=500_000, metavar="N", help="How many patches to index.")
    ] = 200_000,
) -> None:
    """Index patches of two photographs, query them, and compare with a full scan."""
    from engine.cli.photographs import run_demo

    run_demo(rows)


def warmup() -> None:
    """Compile every kernel now, so that no later command has to."""
    started = time.perf_counter()
    with reporting(True) as report:
        if report:
            report("compiling", 0, None)
        engine.warmup()
    say(f"The kernels are ready, after {duration(time.perf_counter() - started)}")
